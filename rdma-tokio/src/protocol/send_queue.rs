//! Counts the send queue's slots, apart from the peer's credits: on some adapters a slot is free
//! only once a completion for it or for a later request has been polled.

use super::{CONTROL_SLOTS, Verb};
use std::collections::VecDeque;

/// WRITEs borrow data slots up to this many bytes in flight. More would fill no link better, and
/// would keep the keepalive's probe waiting.
const MOST_BORROWED: usize = 4 << 20;

/// Whose slot a request takes. Each purpose has slots of its own, so none starves another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Data,
    Control,
    OneSided,
}

pub(super) struct Request<H> {
    pub purpose: Purpose,
    /// The messages that are sent once this request is.
    pub messages: u64,
    /// The bytes of a WRITE.
    pub written: u32,
    /// A frame has none.
    pub verb: Option<Verb>,
    /// Whatever else the device may still touch.
    pub _held: H,
}

impl<H> Request<H> {
    #[inline]
    fn fetches(&self) -> bool {
        self.verb.is_some_and(Verb::fetches)
    }
}

pub(super) struct SendQueue<H> {
    outstanding: VecDeque<Request<H>>,
    room: [u32; 3],
    writing: usize,
    retired: u64,
    /// One past the latest request that has completed.
    completed: u64,
    sent_messages: u64,
    signal_interval: u32,
    /// The requests since the last signalled one.
    unsignaled: u32,
    /// The messages that the latest signalled request vouches for.
    signaled_messages: u64,
    acknowledged_sends: bool,
}

impl<H> SendQueue<H> {
    pub fn new(data: u32, one_sided: u32, signal_interval: u32, acknowledged_sends: bool) -> Self {
        Self {
            outstanding: VecDeque::new(),
            room: [data, CONTROL_SLOTS, one_sided],
            writing: 0,
            retired: 0,
            completed: 0,
            sent_messages: 0,
            signal_interval,
            unsignaled: 0,
            signaled_messages: 0,
            acknowledged_sends,
        }
    }

    #[inline]
    pub fn has_room(&self, purpose: Purpose) -> bool {
        self.room[purpose as usize] > 0
    }

    /// The slot for a WRITE, which the read depth does not bound.
    pub fn slot_for_write(&self) -> Option<Purpose> {
        let may_borrow = self.has_room(Purpose::Data) && self.writing < MOST_BORROWED;
        (self
            .has_room(Purpose::OneSided)
            .then_some(Purpose::OneSided))
        .or(may_borrow.then_some(Purpose::Data))
    }

    pub fn shrink(&mut self) {
        self.outstanding.shrink_to_fit();
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding.is_empty()
    }

    /// Whether the latest outstanding request is a READ.
    #[inline]
    pub fn is_reading(&self) -> bool {
        (self.outstanding.back()).is_some_and(|latest| latest.verb == Some(Verb::Read))
    }

    /// Every request below this sequence number has succeeded.
    #[inline]
    pub fn retired(&self) -> u64 {
        self.retired
    }

    #[inline]
    pub fn next_sequence(&self) -> u64 {
        self.retired + self.outstanding.len() as u64
    }

    #[inline]
    pub fn sent_messages(&self) -> u64 {
        self.sent_messages
    }

    /// Says whether the signal interval has run out with this request.
    #[inline]
    pub fn push(&mut self, request: Request<H>) -> bool {
        self.room[request.purpose as usize] -= 1;
        self.writing += request.written as usize;
        self.outstanding.push_back(request);
        self.unsignaled += 1;
        self.unsignaled >= self.signal_interval
    }

    /// The requests since the last signalled one.
    #[inline]
    pub fn unsignaled(&self) -> u32 {
        self.unsignaled
    }

    /// Records that the latest request is signalled.
    #[inline]
    pub fn note_signaled(&mut self) {
        self.unsignaled = 0;
        if let Some(latest) = self.outstanding.back() {
            self.signaled_messages = latest.messages;
        }
    }

    /// Whether completions that are on their way cover the first `messages`.
    #[inline]
    pub fn will_report(&self, messages: u64) -> bool {
        messages <= self.signaled_messages
    }

    /// Whether a later data frame can still be posted to bring the latest one's slot back.
    #[inline]
    pub fn can_put_off_signal(&self) -> bool {
        let latest = self.outstanding.back();
        self.has_room(Purpose::Data) && latest.is_some_and(|latest| latest.purpose == Purpose::Data)
    }

    /// Takes a request's success, and frees all that it vouches for. Says whether the peer had a
    /// part in it, or gives `None` if no such request is outstanding.
    ///
    /// Without acknowledgements a send or a WRITE completes once it has left, even ahead of an
    /// earlier READ, whose buffer the device is then still to fill.
    #[inline]
    pub fn complete(&mut self, sequence: u64) -> Option<bool> {
        let index = usize::try_from(sequence.checked_sub(self.retired)?).ok()?;
        let is_answer = self.outstanding.get(index)?.fetches() || self.acknowledged_sends;
        self.completed = self.completed.max(sequence + 1);
        while self.retired < self.completed
            && let Some(oldest) = self.outstanding.front()
            && (!oldest.fetches() || (is_answer && self.retired <= sequence))
        {
            self.room[oldest.purpose as usize] += 1;
            self.writing -= oldest.written as usize;
            (self.retired, self.sent_messages) = (self.retired + 1, oldest.messages);
            self.outstanding.pop_front();
        }
        Some(is_answer)
    }

    /// Gives up what the outstanding requests hold, once the queue pair is gone.
    pub fn release(&mut self) -> VecDeque<Request<H>> {
        std::mem::take(&mut self.outstanding)
    }
}
