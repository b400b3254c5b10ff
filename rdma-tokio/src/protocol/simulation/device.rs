//! A queue pair as strict as mlx5: only a polled completion frees a slot, and a frame must find a
//! posted receive that holds it.

use crate::protocol::{Posting, Terms, sizing};
use bytes::Bytes;
use std::{collections::VecDeque, rc::Weak};

#[derive(Clone)]
pub(super) struct Frame {
    pub header: u32,
    pub payload: Bytes,
    /// The messages that have ended, up to and including this frame.
    pub messages: u64,
}

pub(super) enum Completion {
    Sent(u64),
    Received(Frame),
}

pub(super) struct Request {
    pub posting: Posting,
    /// `None` for a one-sided request.
    pub frame: Option<Frame>,
    /// `None` if the bytes are inline.
    pub memory: Option<Weak<()>>,
}

pub(super) struct Device {
    terms: Terms,
    completes_early: bool,
    posted: u64,
    /// The requests up to the latest that is not inline.
    posted_with_memory: u64,
    delivered: u64,
    completed: u64,
    freed: u64,
    undelivered: VecDeque<Option<Frame>>,
    incomplete: VecDeque<Request>,
    /// The length of each receive that no frame has filled.
    receives: VecDeque<usize>,
    unpolled_receives: usize,
    completions: VecDeque<Completion>,
    pub completed_messages: u64,
    pub destroyed: bool,
}

impl Device {
    pub fn new(terms: Terms, completes_early: bool) -> Self {
        Self {
            terms,
            completes_early,
            posted: 0,
            posted_with_memory: 0,
            delivered: 0,
            completed: 0,
            freed: 0,
            undelivered: VecDeque::new(),
            incomplete: VecDeque::new(),
            receives: VecDeque::new(),
            unpolled_receives: 0,
            completions: VecDeque::new(),
            completed_messages: 0,
            destroyed: false,
        }
    }

    pub fn post_receive(&mut self, length: usize) {
        self.receives.push_back(length);
        self.unpolled_receives += 1;
        let slots = sizing::receive_slots(self.terms.recv_depth);
        assert!(
            self.unpolled_receives <= slots as usize,
            "the receive queue overran"
        );
    }

    pub fn post_send(&mut self, request: Request) {
        assert_eq!(request.posting.sequence, self.posted);
        self.posted += 1;
        if request.memory.is_some() {
            self.posted_with_memory = self.posted;
        }
        let slots = sizing::send_slots(self.terms.send_depth, self.terms.read_depth.into());
        assert!(
            self.posted - self.freed <= slots.into(),
            "the send queue overran"
        );
        self.undelivered.push_back(request.frame.clone());
        self.incomplete.push_back(request);
    }

    pub fn can_deliver(&self) -> bool {
        !self.undelivered.is_empty()
    }

    pub fn deliver(&mut self, peer: &mut Self) {
        self.delivered += 1;
        let Some(frame) = self.undelivered.pop_front().unwrap() else {
            return;
        };
        let room = peer.receives.pop_front().expect("receiver not ready");
        let header = if self.terms.immediate { 0 } else { 4 };
        let length = header + frame.payload.len();
        assert!(
            length <= room,
            "a frame of {length} bytes met a receive of {room}"
        );
        peer.completions.push_back(Completion::Received(frame));
    }

    pub fn can_complete(&self) -> bool {
        self.incomplete.front().is_some_and(|request| {
            self.completed < self.delivered || (self.completes_early && request.frame.is_some())
        })
    }

    pub fn complete(&mut self) {
        let Request {
            posting,
            frame,
            memory,
        } = self.incomplete.pop_front().unwrap();
        assert!(
            memory.is_none_or(|memory| memory.strong_count() > 0),
            "memory was freed while the device had it"
        );
        self.completed += 1;
        if let Some(frame) = frame {
            self.completed_messages = frame.messages;
        }
        if posting.signaled {
            self.completions
                .push_back(Completion::Sent(posting.sequence));
        }
    }

    pub fn can_poll(&self) -> bool {
        !self.completions.is_empty()
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let completion = self.completions.pop_front()?;
        match completion {
            Completion::Sent(sequence) => self.freed = sequence + 1,
            Completion::Received(_) => self.unpolled_receives -= 1,
        }
        Some(completion)
    }

    pub fn holds_memory(&self) -> bool {
        self.freed < self.posted_with_memory
    }

    /// What has completed still arrives, and the rest is lost.
    pub fn destroy(&mut self) {
        let under_way = self.completed.saturating_sub(self.delivered);
        self.undelivered.truncate(under_way as usize);
        self.incomplete.clear();
        self.completions.clear();
        self.destroyed = true;
    }
}
