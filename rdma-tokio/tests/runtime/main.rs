//! Connections as users see them, on the device under test.
//!
//! Tests that need another adapter's limits, a fault or the device's own counters make a test
//! device, whichever device is under test.

mod addresses;
mod bad_input;
mod cancellation;
mod closing;
#[path = "../common/mod.rs"]
mod common;
mod foreign;
mod listening;
mod messages;
mod negotiation;
mod runtimes;
mod support;
