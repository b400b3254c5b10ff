//! The switches and counters of a device made for a test. The standard device has none.

use super::model::Model;
use crate::SendRequest;
use parking_lot::Mutex;
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

/// A kind of object that the device creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Object {
    Context,
    Domain,
    Region,
    Window,
    Address,
    Channel,
    CompletionQueue,
    SharedQueue,
    QueuePair,
    CmChannel,
    CmId,
}

const KINDS: usize = Object::CmId as usize + 1;

/// What the device has been asked to do so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Calls that posted to a send queue.
    pub posts: u64,
    /// The requests that they posted.
    pub requests: u64,
    /// Those that were signalled.
    pub signaled: u64,
    /// Those that were inline.
    pub inline: u64,
    /// Posts that found a send queue full.
    pub send_queue_overflows: u64,
    /// Sends that found no receive.
    pub receiver_not_ready: u64,
    /// Completion queues that overran.
    pub overruns: u64,
    /// Calls that polled a completion queue.
    pub polls: u64,
    /// Calls that armed one.
    pub arms: u64,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Shared by the devices of one fabric.
    pub(super) black_hole: Arc<AtomicBool>,
    pub(super) hold_send_completions: AtomicBool,
    pub(super) complete_just_before_arm: AtomicBool,
    /// The next longer chain stops after this many requests.
    pub(super) partial_post: Mutex<Option<usize>>,
    /// The kind, how many creations succeed first, and the `errno`.
    pub(super) failing_creation: Mutex<Option<(Object, usize, i32)>>,
    pub(super) live: [AtomicUsize; KINDS],
    pub(super) registered_bytes: AtomicU64,
    pub(super) counters: Mutex<Counters>,
}

impl Model {
    /// Counts a new object for as long as the result lives.
    pub(super) fn admit(&self, kind: Object) -> io::Result<Alive> {
        if let Some(faults) = self.faults() {
            let mut failing = faults.failing_creation.lock();
            match &mut *failing {
                Some((failing_kind, 0, code)) if *failing_kind == kind => {
                    let cause = io::Error::from_raw_os_error(*code);
                    *failing = None;
                    return Err(cause);
                }
                Some((failing_kind, left, _)) if *failing_kind == kind => *left -= 1,
                _ => {}
            }
            faults.live[kind as usize].fetch_add(1, SeqCst);
        }
        Ok(Alive(self.faults().cloned(), kind))
    }

    #[inline]
    pub(super) fn count(&self, count: impl FnOnce(&mut Counters)) {
        if let Some(faults) = self.faults() {
            count(&mut faults.counters.lock());
        }
    }

    #[inline]
    pub(super) fn count_post(&self, requests: &[SendRequest<'_>]) {
        self.count(|counters| {
            counters.posts += 1;
            for request in requests {
                counters.requests += 1;
                counters.signaled += u64::from(request.signaled);
                counters.inline += u64::from(request.inline);
            }
        });
    }

    #[inline]
    pub(super) fn is_switched(&self, switch: impl FnOnce(&Faults) -> &AtomicBool) -> bool {
        self.faults()
            .is_some_and(|faults| switch(faults).load(SeqCst))
    }

    #[inline]
    pub(super) fn is_black_hole(&self) -> bool {
        self.is_switched(|faults| &faults.black_hole)
    }

    /// Where a chain of `length` requests is to be cut short.
    #[inline]
    pub(super) fn partial_post(&self, length: usize) -> Option<usize> {
        let mut partial = self.faults()?.partial_post.lock();
        partial.take_if(|accepted| *accepted < length)
    }
}

pub(super) struct Alive(Option<Arc<Faults>>, Object);

impl Drop for Alive {
    fn drop(&mut self) {
        if let Some(faults) = &self.0 {
            faults.live[self.1 as usize].fetch_sub(1, SeqCst);
        }
    }
}
