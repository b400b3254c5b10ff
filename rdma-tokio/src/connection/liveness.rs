//! What a completion proves: that the peer's device is alive, and that earlier requests are done.

use std::collections::VecDeque;

pub(super) struct Liveness {
    /// On iWARP a send or a WRITE completes without any word from the peer.
    sends_are_acknowledged: bool,
    /// There, the sequence numbers of the outstanding requests that do need an answer.
    questions: VecDeque<u64>,
    /// There, one past the latest request that has completed.
    furthest: u64,
    heard: bool,
    /// The keepalive's probe waits for a slot, and gets the next one.
    pub probe_is_due: bool,
}

impl Liveness {
    pub fn new(sends_are_acknowledged: bool) -> Self {
        Self {
            sends_are_acknowledged,
            questions: VecDeque::new(),
            furthest: 0,
            heard: true,
            probe_is_due: false,
        }
    }

    /// Records a READ or an atomic.
    pub fn asked(&mut self, sequence: u64) {
        if !self.sends_are_acknowledged {
            self.questions.push_back(sequence);
        }
    }

    #[inline]
    pub fn received(&mut self) {
        self.heard = true;
    }

    /// Takes a request's success, and gives the number below which all have succeeded.
    ///
    /// Soft-iWARP completes a send or a WRITE once it has left, even ahead of an earlier READ, whose
    /// buffer the device is then still to fill.
    #[inline]
    pub fn completed(&mut self, sequence: u64) -> u64 {
        if self.sends_are_acknowledged {
            self.heard = true;
            return sequence + 1;
        }
        if self.questions.front() == Some(&sequence) {
            self.questions.pop_front();
            self.heard = true;
        }
        self.furthest = self.furthest.max(sequence + 1);
        (self.questions.front()).map_or(self.furthest, |&open| open.min(self.furthest))
    }

    /// Whether there has been a sign since the last call.
    pub fn take_heard(&mut self) -> bool {
        std::mem::take(&mut self.heard)
    }
}
