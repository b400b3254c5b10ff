//! Stands between a session and its device, as a connection's data path does.

use super::{
    Seen,
    device::{Completion, Device, Frame, Request},
    scenario::{Plan, Pool},
};
use crate::protocol::{DataFrame, Kind, Posting, Role, Session, Size, Stall, Terms, sizing};
use bytes::{Buf, BufMut, Bytes};
use fastrand::Rng;
use std::{collections::VecDeque, rc::Rc};

const LONGEST_CHAIN: usize = 16;

/// What a request holds, unless it is inline.
type Memory = Option<Rc<()>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    Everything,
    FullFrames,
}

pub(super) struct Host {
    pub session: Session<Memory>,
    pub device: Device,
    pub seen: Seen,
    pub failed: bool,
    /// Messages whose last frame has been posted, as read from the frames.
    pub posted_messages: u64,
    /// Payload that has been polled, with two bytes for each message that it ends.
    pub arrived_cost: usize,
    pub arrived_messages: u64,
    /// What the message in progress lacks.
    unposted_bytes: usize,
    terms: Terms,
    pool: Pool,
    inline_limit: usize,
    rng: Rng,
    receives: VecDeque<Size>,
    spare: Vec<Size>,
    /// The one send buffer that needs no pool.
    own_buffer: Rc<()>,
    chain: Vec<Request>,
}

impl Host {
    pub fn new(role: Role, plan: &Plan, completes_early: bool, rng: Rng) -> Self {
        let mut host = Self {
            session: Session::new(role, &plan.terms, plan.tuning),
            device: Device::new(plan.terms, completes_early),
            seen: Seen::default(),
            failed: false,
            posted_messages: 0,
            arrived_cost: 0,
            arrived_messages: 0,
            unposted_bytes: 0,
            terms: plan.terms,
            pool: plan.pool,
            inline_limit: plan.inline_limit,
            rng,
            receives: VecDeque::new(),
            spare: Vec::new(),
            own_buffer: Rc::default(),
            chain: Vec::new(),
        };
        for _ in 0..sizing::receive_slots(sizing::initial_window(plan.terms.recv_depth)) {
            host.post_receive(Size::Small);
        }
        host.pump(Pace::Everything);
        host
    }

    pub fn poll(&mut self, batch: usize) {
        for _ in 0..batch {
            match self.device.poll() {
                Some(Completion::Sent(sequence)) => {
                    self.session
                        .handle_sent(sequence)
                        .expect("it is outstanding");
                }
                Some(Completion::Received(frame)) => self.receive(frame),
                None => break,
            }
        }
        self.pump(Pace::Everything);
    }

    fn receive(&mut self, frame: Frame) {
        self.spare.extend(self.receives.pop_front());
        let ended = (frame.messages - self.arrived_messages) as usize;
        self.arrived_messages = frame.messages;
        self.arrived_cost += match frame.header >> 28 {
            kind if kind == Kind::Packed as u32 => frame.payload.len(),
            kind if kind == Kind::First as u32 => frame.payload.len() - 4,
            _ => frame.payload.len() + 2 * ended,
        };
        let handled = self.session.handle_frame(frame.header, frame.payload);
        handled.expect("an honest peer breaks no rule");
    }

    pub fn take_message(&mut self) -> Option<Bytes> {
        let message = self.session.take_message()?;
        if !self.spare.is_empty() && self.session.next_receive().is_some() {
            self.seen.note("credit that was withheld");
            self.pump(Pace::FullFrames);
        }
        Some(message)
    }

    pub fn pump(&mut self, pace: Pace) {
        if self.failed {
            return;
        }
        while let Some(size) = self.session.next_receive().and_then(|size| self.find(size)) {
            self.session.posted_receive(size);
            self.post_receive(size);
        }
        self.spare.truncate(self.session.vacant_receives());
        while pace == Pace::Everything || self.session.fills_a_frame() {
            match self.stage_data() {
                Ok(true) if self.chain.len() == LONGEST_CHAIN => self.post_chain(),
                Ok(true) => {}
                Ok(false) => break,
                Err(stall) => {
                    self.seen.note(match stall {
                        Stall::Credit => "a credit stall",
                        Stall::SendQueue => "a send queue stall",
                        Stall::Pool => "a pool stall",
                    });
                    break;
                }
            }
        }
        while let Some(kind) = self.session.next_control() {
            let (header, posting) = self.session.send_control(kind, None);
            self.seen.control_frames += 1;
            self.stage(posting, Some((header, Bytes::new())), &None);
        }
        self.post_chain();
        if self.session.needs_completion() && self.session.has_one_sided_room() {
            self.seen.note("a request that only asks for a completion");
            self.post_one_sided();
        }
    }

    pub fn post_one_sided(&mut self) {
        let memory = Some(Rc::default());
        let posting = self.session.send_one_sided(memory.clone());
        self.stage(posting, None, &memory);
        self.post_chain();
    }

    /// Learns that the peer is gone, after taking what had arrived.
    pub fn fail(&mut self) {
        self.poll(usize::MAX);
        self.failed = true;
        self.session.handle_failure();
        self.device.destroy();
    }

    fn find(&mut self, size: Size) -> Option<Size> {
        match self.spare.iter().rposition(|spare| *spare == size) {
            Some(index) => Some(self.spare.swap_remove(index)),
            None if self.pool.has(size, &mut self.rng) => Some(size),
            None => self.spare.pop(),
        }
    }

    fn post_receive(&mut self, size: Size) {
        self.receives.push_back(size);
        let capacity = sizing::capacity(size, self.terms.buffer_size);
        self.device.post_receive(capacity + sizing::FRAME_OVERHEAD);
    }

    fn stage_data(&mut self) -> Result<bool, Stall> {
        let Some(mut frame) = self.session.next_data(Size::Large)? else {
            return Ok(false);
        };
        let mut memory = (frame.length > self.inline_limit).then(Rc::default);
        if memory.is_some() && !self.pool.has(Size::Large, &mut self.rng) {
            frame = self.session.next_data(Size::Small)?.unwrap();
            if Rc::strong_count(&self.own_buffer) == 1 {
                memory = Some(self.own_buffer.clone());
            } else if !self.pool.has(Size::Small, &mut self.rng) {
                return Err(Stall::Pool);
            }
        }
        let header = self.session.begin_data(&frame);
        let mut payload = Vec::with_capacity(frame.length + 4);
        if let Some(length) = frame.announced {
            payload.put_u32(length);
        }
        match self.session.peek(&frame) {
            Some(_) if self.rng.bool() => payload.put_slice(&self.session.take(&frame)),
            _ => self.session.take_into(&frame, &mut payload),
        }
        self.count_messages(&frame, &payload);
        let posting = self.session.send_data(memory.clone());
        self.stage(posting, Some((header, payload.into())), &memory);
        Ok(true)
    }

    fn count_messages(&mut self, frame: &DataFrame, mut payload: &[u8]) {
        self.seen.data_frames += 1;
        if self.seen.data_frames > 4096 {
            self.seen.note("a counter that wrapped");
        }
        if frame.length > 4096 {
            self.seen.note("a large frame");
        }
        match frame.kind {
            Kind::Packed => {
                self.seen.note("a packed frame");
                while !payload.is_empty() {
                    let length = payload.get_u16();
                    payload.advance(length.into());
                    self.posted_messages += 1;
                }
                return;
            }
            Kind::First => self.unposted_bytes = payload.get_u32() as usize,
            Kind::More => self.seen.note("a message in pieces"),
            _ => self.unposted_bytes = payload.len(),
        }
        assert_eq!(payload.len(), frame.length);
        self.unposted_bytes -= payload.len();
        self.posted_messages += u64::from(self.unposted_bytes == 0);
    }

    fn stage(&mut self, posting: Posting, frame: Option<(u32, Bytes)>, memory: &Memory) {
        let messages = self.posted_messages;
        self.chain.push(Request {
            posting,
            frame: frame.map(|(header, payload)| Frame {
                header,
                payload,
                messages,
            }),
            memory: memory.as_ref().map(Rc::downgrade),
        });
    }

    fn post_chain(&mut self) {
        let holds_memory = self.chain.iter().any(|request| request.memory.is_some());
        if let Some(last) = self.chain.last_mut()
            && (holds_memory || !self.session.may_end_chain_quietly())
        {
            last.posting.signaled = true;
            self.session.end_chain();
        }
        for request in self.chain.drain(..) {
            self.device.post_send(request);
        }
    }
}
