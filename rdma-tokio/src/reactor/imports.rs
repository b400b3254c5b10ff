//! What the driver and its queue take from other crates. The loom models compile both files a
//! second time, beside stand-ins for these.

pub(super) use super::watchdog::Watched;
pub(super) use futures::task::AtomicWaker;
pub(super) use rdma_core::{BriefMutex as Mutex, CompletionChannel, CompletionQueue};
pub(super) use std::sync::{OnceLock, atomic::AtomicBool};
pub(super) use tokio::{io::unix::AsyncFd, runtime::Handle};
