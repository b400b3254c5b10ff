//! A queue pair as strict as mlx5: only a polled completion frees a slot, and a frame must find a
//! posted receive that holds it.

use crate::protocol::{Terms, Tuning, Verb, sizing};
use bytes::Bytes;
use std::{collections::VecDeque, sync::Weak};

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
    pub sequence: u64,
    pub signaled: bool,
    /// A request has either a verb or a frame.
    pub verb: Option<Verb>,
    pub frame: Option<Frame>,
    /// `None` if the bytes are inline.
    pub memory: Option<Weak<()>>,
}

pub(super) struct Device {
    terms: Terms,
    tuning: Tuning,
    /// The verbs of the requests whose slots are not free.
    occupied: VecDeque<Option<Verb>>,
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
    pub fn new(terms: Terms, tuning: Tuning) -> Self {
        Self {
            terms,
            tuning,
            occupied: VecDeque::new(),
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
        assert_eq!(request.sequence, self.posted);
        let is_read = |verb: &Option<Verb>| *verb == Some(Verb::Read);
        assert!(
            !self.tuning.reads_need_own_queue
                || (self.occupied.back())
                    .is_none_or(|latest| is_read(latest) == is_read(&request.verb)),
            "a READ is beside another request"
        );
        assert!(
            !self.tuning.binds_need_idle_queue
                || request.verb != Some(Verb::Bind)
                || self.occupied.is_empty(),
            "a bind is behind another request"
        );
        self.occupied.push_back(request.verb);
        let fetches = self.occupied.iter().flatten().filter(|verb| verb.fetches());
        assert!(
            request.verb.is_none() || fetches.count() <= self.terms.read_depth.max(1).into(),
            "more READs than the read depth"
        );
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
        let header = if self.terms.has_immediate_data() {
            0
        } else {
            4
        };
        let length = header + frame.payload.len();
        assert!(
            length <= room,
            "a frame of {length} bytes met a receive of {room}"
        );
        peer.completions.push_back(Completion::Received(frame));
    }

    pub fn can_complete(&self) -> bool {
        self.incomplete.front().is_some_and(|request| {
            self.completed < self.delivered
                || !(self.tuning.acknowledged_sends || request.verb.is_some_and(Verb::fetches))
        })
    }

    pub fn complete(&mut self) {
        let Request {
            sequence,
            signaled,
            frame,
            memory,
            ..
        } = self.incomplete.pop_front().unwrap();
        assert!(
            memory.is_none_or(|memory| memory.strong_count() > 0),
            "memory was freed while the device had it"
        );
        self.completed += 1;
        if let Some(frame) = frame {
            self.completed_messages = frame.messages;
        }
        if signaled {
            self.completions.push_back(Completion::Sent(sequence));
        }
    }

    pub fn can_poll(&self) -> bool {
        !self.completions.is_empty()
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let completion = self.completions.pop_front()?;
        match completion {
            Completion::Sent(sequence) => {
                self.occupied.drain(..(sequence + 1 - self.freed) as usize);
                self.freed = sequence + 1;
            }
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
