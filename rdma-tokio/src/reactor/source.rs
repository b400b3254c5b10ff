//! Registers a descriptor of rdma-core with tokio.

use crate::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
};

/// An rdma-core object that keeps one descriptor open for its whole life.
pub(super) trait EventSource: AsFd {}

impl EventSource for rdma_core::CompletionChannel {}
impl EventSource for rdma_core::CmChannel {}
impl EventSource for rdma_core::Device {}

pub(super) struct Source<T>(pub T);

impl<T: AsFd> AsRawFd for Source<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

pub(super) fn register<T: EventSource>(runtime: &Handle, object: T) -> Result<AsyncFd<Source<T>>> {
    let _context = runtime.enter();
    // SAFETY: an `EventSource` keeps the same descriptor open until it is dropped, and the
    // `AsyncFd` owns it until then.
    let registered = unsafe { AsyncFd::register_with_interest(Source(object), Interest::READABLE) };
    registered.map_err(|cause| Error::io("register a descriptor with tokio", cause.into()))
}

/// Waits for the next event that `take` finds on `source`.
pub(super) async fn next_event<T: EventSource, E>(
    source: &AsyncFd<Source<T>>,
    take: impl Fn(&T) -> rdma_core::Result<Option<E>>,
) -> Result<E> {
    loop {
        tokio::task::coop::consume_budget().await;
        let mut ready = source.readable().await.map_err(|_| Error::runtime_gone())?;
        match take(&source.get_ref().0)? {
            Some(event) => return Ok(event),
            None => ready.clear_ready(),
        }
    }
}
