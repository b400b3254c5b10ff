//! Raw queue pairs, on the device in `RDMA_TEST_DEVICE` and on `shm` with other devices' limits.

#[path = "../common/mod.rs"]
mod common;

mod completion_queues;
mod datagrams;
mod failures;
mod handshakes;
mod messages;
mod one_sided;
mod rping;
mod settings;
mod shared_queues;
mod support;
