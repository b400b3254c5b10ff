//! What every device must do, checked through the public API alone.
//!
//! `RDMA_TEST_DEVICE` names the device; the default is `shm`. `.ci/test-vm` runs the suite on
//! Soft-RoCE and Soft-iWARP, but for the tests in `.ci/skipped-tests`.

mod allocations;
mod completions;
mod connections;
mod devices;
mod failures;
mod handshakes;
mod lifetimes;
mod messages;
mod one_sided;
mod posting;
mod shared_queues;
mod support;
mod unmanaged;
