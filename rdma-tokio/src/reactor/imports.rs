//! What the driver and its queue take from other crates. The loom models compile both files a
//! second time, beside stand-ins for these.

pub(super) use futures::task::AtomicWaker;
pub(super) use parking_lot::Mutex;
pub(super) use rdma_core::{CompletionChannel, CompletionQueue};
pub(super) use std::sync::{OnceLock, atomic::AtomicBool};
pub(super) use tokio::{io::unix::AsyncFd, runtime::Handle, task::yield_now};

pub(super) fn is_single_threaded(runtime: &Handle) -> bool {
    runtime.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread
}
