//! Nothing lost, nothing hung and nothing leaked, when devices, links, limits and peers fail.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod send_queue;
mod wakeups;
