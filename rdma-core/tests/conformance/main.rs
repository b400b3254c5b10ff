//! What every device must do, checked through the public API alone.
//!
//! `RDMA_TEST_DEVICE` names the device; the default is `shm`. Where a device's attributes say that
//! it lacks something, the tests expect an `Unsupported` error. `.ci/test-vm` runs the suite on
//! Soft-RoCE and Soft-iWARP.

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
