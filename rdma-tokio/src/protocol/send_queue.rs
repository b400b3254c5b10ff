//! Counts the send queue's slots, apart from the peer's credits: on some adapters a slot is free
//! only once a completion for it or for a later request has been polled.

use super::CONTROL_SLOTS;
use std::collections::VecDeque;

/// What a request is for. Each purpose has slots of its own, so none starves another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Data,
    Control,
    OneSided,
}

/// A request's place in the send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Posting {
    pub sequence: u64,
    /// The signal interval has run out. The last request of a chain may need a signal too.
    pub signaled: bool,
}

struct Outstanding<H> {
    purpose: Purpose,
    /// The messages that are sent once this request is.
    messages: u64,
    _held: H,
}

/// Outstanding requests, each holding `H`: whatever the device may still touch.
pub(super) struct SendQueue<H> {
    outstanding: VecDeque<Outstanding<H>>,
    room: [u32; 3],
    retired: u64,
    sent_messages: u64,
    signal_interval: u32,
    /// The requests since the last signalled one.
    unsignaled: u32,
    /// The messages that the latest signalled request vouches for.
    signaled_messages: u64,
}

impl<H> SendQueue<H> {
    pub fn new(data: u32, one_sided: u32, signal_interval: u32) -> Self {
        Self {
            outstanding: VecDeque::new(),
            room: [data, CONTROL_SLOTS, one_sided],
            retired: 0,
            sent_messages: 0,
            signal_interval,
            unsignaled: 0,
            signaled_messages: 0,
        }
    }

    #[inline]
    pub fn has_room(&self, purpose: Purpose) -> bool {
        self.room[purpose as usize] > 0
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding.is_empty()
    }

    /// Every request below this sequence number has succeeded.
    pub fn retired(&self) -> u64 {
        self.retired
    }

    pub fn next_sequence(&self) -> u64 {
        self.retired + self.outstanding.len() as u64
    }

    pub fn sent_messages(&self) -> u64 {
        self.sent_messages
    }

    #[inline]
    pub fn push(&mut self, purpose: Purpose, messages: u64, held: H) -> Posting {
        let sequence = self.next_sequence();
        self.room[purpose as usize] -= 1;
        self.outstanding.push_back(Outstanding {
            purpose,
            messages,
            _held: held,
        });
        self.unsignaled = (self.unsignaled + 1) % self.signal_interval;
        if self.unsignaled == 0 {
            self.signaled_messages = messages;
        }
        Posting {
            sequence,
            signaled: self.unsignaled == 0,
        }
    }

    /// Records that the latest request was signalled.
    pub fn end_chain(&mut self) {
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
        self.has_room(Purpose::Data)
            && self
                .outstanding
                .back()
                .is_some_and(|latest| latest.purpose == Purpose::Data)
    }

    /// Frees the request with this sequence number and all before it, and gives its purpose.
    /// `None` if no such request is outstanding.
    #[inline]
    pub fn retire(&mut self, sequence: u64) -> Option<Purpose> {
        let index = usize::try_from(sequence.checked_sub(self.retired)?).ok()?;
        let &Outstanding {
            purpose, messages, ..
        } = self.outstanding.get(index)?;
        for request in self.outstanding.drain(..=index) {
            self.room[request.purpose as usize] += 1;
        }
        (self.retired, self.sent_messages) = (sequence + 1, messages);
        Some(purpose)
    }

    /// Gives up what the outstanding requests hold, once the queue pair is gone.
    pub fn release(&mut self) -> impl Sized + use<H> {
        std::mem::take(&mut self.outstanding)
    }
}
