//! The one awaitable queue pair under `raw` and under a connection's RDMA link: its slot on a
//! completion queue, its first cause, its connection manager events and its teardown.

mod events;
mod objects;
mod status;
mod windows;

pub(crate) use events::{Path, established, unexpected};
pub(crate) use objects::QueuePair;
pub(crate) use status::{Status, peer_gone};
pub(crate) use windows::{Window, Windows};

use crate::{
    Error,
    reactor::{AfterUnlock, Handler, Monitor, Monitored},
};
use rdma_core::Completion;
use std::io;

/// Set in the tags of receives, since a failed completion does not say what it completes.
pub(crate) const RECEIVE_TAG: u32 = 1 << 31;

/// The state of whatever posts to a queue pair. It holds what the device may touch.
pub(crate) trait Requests: Monitored {
    /// How a completion that matches no request is reported.
    const UNEXPECTED: io::ErrorKind;

    fn status(&mut self) -> &mut Status;

    /// Takes a completion, and says whether it matches a request.
    fn complete(&mut self, completion: &Completion) -> bool;

    /// Whether what follows from the latest completions is too much for the completion queue's lock.
    fn has_long_work(&self) -> bool {
        false
    }

    /// Does a bounded turn of that work.
    fn take_turn(&mut self) {}

    /// The driver has come for a turn that was deferred.
    fn note_resumed(&mut self) {}

    /// The last call before the cause is settled.
    fn before_failure(&mut self) {}

    /// Gives up what the device could touch. Unless the queue pair `was_destroyed`, the result is leaked.
    fn release(&mut self, was_destroyed: bool) -> Box<dyn Send>;

    /// Settles the first cause, which is `cause` if there is none yet.
    #[cold]
    fn fail(&mut self, cause: Error) {
        if !self.status().has_failed() {
            self.before_failure();
            self.status().settle(cause);
        }
    }
}

impl<S: Requests> Monitor<S> {
    /// Fails at once.
    pub fn fail(&self, cause: Error) {
        self.update(|state| state.fail(cause));
    }

    /// Fails once the completion queue has been drained: it may hold what the peer sent before it
    /// went, or a failed request that says more than `cause`.
    pub fn drain_and_fail(&self, cause: Error) {
        self.drain();
        Self::fail(self, cause);
    }

    /// Follows the destruction of the queue that the requests were posted to.
    pub fn release(&self, was_destroyed: bool) {
        let held = self.update(|state| {
            state.status().note_released();
            state.release(was_destroyed)
        });
        if !was_destroyed {
            tracing::warn!("leaking buffers that the device may still use");
            std::mem::forget(held);
        }
    }
}

impl<S: Requests> Handler for Monitor<S> {
    #[inline]
    fn complete(&self, completions: &[Completion], after: &mut AfterUnlock) -> bool {
        self.update_later(after, |state| {
            for completion in completions {
                if !state.complete(completion) {
                    note_unexpected(state, completion);
                }
            }
            let is_long = state.has_long_work();
            if !is_long {
                state.take_turn();
            }
            is_long
        })
    }

    fn resume(&self, was_deferred: bool, after: &mut AfterUnlock) -> bool {
        self.update_later(after, |state| {
            let is_long = state.has_long_work();
            if was_deferred {
                state.note_resumed();
            }
            state.take_turn();
            is_long
        })
    }

    fn fail(&self, error: &Error, after: &mut AfterUnlock) {
        self.update_later(after, |state| state.fail(error.clone()));
    }
}

#[cold]
fn note_unexpected<S: Requests>(state: &mut S, completion: &Completion) {
    if state.status().ignores_unexpected {
        return tracing::warn!(?completion, "ignoring an unexpected completion");
    }
    let message = format!("an unexpected completion matches no request: {completion:?}");
    state.fail(Error::new(S::UNEXPECTED, message));
}
