//! Connections as users see them, on the device under test.

#[path = "../common/mod.rs"]
mod common;
mod messages;
