//! Finds memory for each frame that the session wants to send.

use super::{
    RECEIVE_TAG, Session, Shelves, Wire,
    chain::{Body, Chain, EMPTY_SCRATCH},
};
use crate::{
    Params, Result, Stats,
    adapter::Adapter,
    memory::{Lease, Turn, TurnTaker},
    protocol::{DataFrame, HEADER_LENGTH, Kind, LENGTH_PREFIX, Size, Stall, sizing},
};
use bytes::{BufMut, Bytes};
use rdma_core::{Operation, RemoteAddress, Segment, SendRequest};
use std::{sync::Arc, task::Waker};

/// What an outstanding request keeps alive.
#[expect(dead_code, reason = "the fields are held only to be dropped later")]
pub(in crate::connection) enum Held {
    Nothing,
    Bytes(Bytes),
    Buffer(Lease),
    Turn(Box<(Turn, Held)>),
    Memory(Arc<dyn Send + Sync>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::connection) enum Pace {
    Everything,
    /// Leaves a last, partial frame for more messages to join.
    FullFrames,
}

/// Where a connection gets a send buffer when the pool has none.
enum Guarantee {
    /// It is free once every request below the sequence number has retired.
    Own(Lease, u64),
    Global(TurnTaker),
}

/// What goes in front of a frame's payload.
#[derive(Default)]
struct Prefix {
    bytes: [u8; sizing::FRAME_OVERHEAD],
    length: usize,
}

impl Prefix {
    #[inline]
    fn push(&mut self, word: u32) {
        self.bytes[self.length..][..4].copy_from_slice(&word.to_be_bytes());
        self.length += 4;
    }

    #[inline]
    fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

pub(in crate::connection) struct Sends {
    adapter: Arc<Adapter>,
    shelves: Shelves,
    guarantee: Guarantee,
    /// A registered word for each slot of the send queue.
    prefixes: Lease,
    immediate: bool,
    inline_limit: usize,
    longest_unsignaled: usize,
    gathers: bool,
    stall: Option<Stall>,
}

impl Sends {
    /// `resume` runs when a turn at the global send queue comes up. It can block.
    pub fn new(adapter: Arc<Adapter>, params: &Params, resume: Waker) -> Result<Self> {
        let shelves = Shelves::new(&adapter, &params.terms);
        let slots = sizing::send_slots(params.send_depth(), params.read_depth()) as usize;
        Ok(Self {
            guarantee: match adapter.global_send_queue()? {
                Some(queue) => Guarantee::Global(TurnTaker::new(queue, resume)),
                None => Guarantee::Own(shelves.small.take()?, 0),
            },
            prefixes: adapter.pool.shelf((slots * 8).next_power_of_two()).take()?,
            immediate: params.terms.immediate,
            inline_limit: params.inline_limit() as usize,
            longest_unsignaled: adapter.device().attributes().max_unsignaled_length as usize,
            gathers: params.requested().send_segments > 1,
            stall: None,
            shelves,
            adapter,
        })
    }

    #[inline]
    pub fn has_work(&self, session: &Session) -> bool {
        session.has_unsent()
            || self.stall.is_some()
            || session.next_control().is_some()
            || session.needs_completion()
    }

    /// Posts all that credits, slots and buffers allow.
    pub fn transmit(
        &mut self,
        session: &mut Session,
        wire: &Wire,
        stats: &mut Stats,
        pace: Pace,
    ) -> Result<()> {
        let mut scratch = EMPTY_SCRATCH;
        let mut chain = Chain::new(&mut scratch);
        while pace == Pace::Everything || session.fills_a_frame() {
            let staged = self.stage_data(session, &mut chain, stats);
            self.note_stall(staged.err(), stats);
            if staged != Ok(true) || !session.has_unsent() {
                break;
            }
            if chain.is_full() {
                chain.post(session, wire, stats)?;
            }
        }
        // Control frames come last, since a data frame carries the credits just as well.
        while let Some(kind) = session.next_control() {
            self.stage_control(kind, session, &mut chain);
            stats.control_requests += 1;
        }
        chain.post(session, wire, stats)?;
        if session.needs_completion() && session.has_one_sided_room() {
            let empty_read = Operation::Read {
                source: RemoteAddress::default(),
            };
            // SAFETY: the request names no memory.
            unsafe { Self::post_one_sided(session, wire, stats, empty_read, &[], Held::Nothing) }?;
        }
        Ok(())
    }

    /// Posts a request for which the session has one-sided room.
    ///
    /// # Safety
    /// `held` must keep the segments, and what the operation names, alive and registered. The
    /// program must not touch the segments until the request has retired.
    pub unsafe fn post_one_sided(
        session: &mut Session,
        wire: &Wire,
        stats: &mut Stats,
        operation: Operation<'_>,
        segments: &[Segment],
        held: Held,
    ) -> Result<()> {
        let sequence = session.send_one_sided(held).sequence;
        session.end_chain();
        stats.work_requests += 1;
        stats.signaled_requests += 1;
        stats.one_sided_requests += 1;
        let id = wire.slot.request_id(sequence as u32 & !RECEIVE_TAG);
        // SAFETY: the session keeps `held` until the request retires or the queue pair is gone.
        let posted = unsafe {
            wire.queue_pair
                .post_send(&[SendRequest::new(id, operation, segments)])
        };
        posted.map_err(|refusal| refusal.error.into())
    }

    /// Lets others have the turn that this connection was waiting for.
    pub fn stop_waiting(&mut self) {
        if let Guarantee::Global(turns) = &mut self.guarantee {
            turns.leave_line();
        }
    }

    #[inline]
    fn note_stall(&mut self, stall: Option<Stall>, stats: &mut Stats) {
        if std::mem::replace(&mut self.stall, stall) == stall {
            return;
        }
        match stall {
            Some(Stall::Pool) => return stats.pool_stalls += 1,
            Some(Stall::Credit) => stats.credit_stalls += 1,
            Some(Stall::SendQueue) => stats.send_queue_stalls += 1,
            None => {}
        }
        self.stop_waiting();
    }

    /// Says whether there was a frame to stage.
    #[inline(always)]
    fn stage_data(
        &mut self,
        session: &mut Session,
        chain: &mut Chain<'_>,
        stats: &mut Stats,
    ) -> Result<bool, Stall> {
        let Some(frame) = session.next_data(Size::Large)? else {
            return Ok(false);
        };
        let mut turn = match &mut self.guarantee {
            Guarantee::Global(turns) => Some(turns.try_take().ok_or(Stall::Pool)?),
            Guarantee::Own(..) => None,
        };
        let length = self.prefix_length(&frame) + frame.length;
        let (immediate, body, held) = if length <= self.inline_limit {
            let (immediate, prefix) = self.begin(session, &frame);
            let body = chain.inline(length, |mut space| {
                space.put_slice(prefix.as_slice());
                session.take_into(&frame, &mut space);
            });
            (immediate, body, Held::Nothing)
        } else if let Some(key) = self.key_in_place(session, &frame) {
            stats.zero_copy_requests += 1;
            self.send_in_place(session, &frame, key)
        } else if let Some(turn) = &mut turn {
            let (immediate, prefix) = self.begin(session, &frame);
            (
                immediate,
                copy(session, &frame, &prefix, turn.lease()),
                Held::Nothing,
            )
        } else {
            self.send_copy(session, frame)?
        };
        chain.holds_memory |= turn.is_some() || length > self.inline_limit;
        let held = match turn {
            Some(turn) => Held::Turn(Box::new((turn, held))),
            None => held,
        };
        let mut posting = session.send_data(held);
        if length > self.longest_unsignaled {
            posting.signaled = true;
            session.end_chain();
        }
        chain.push(posting, immediate, body);
        Ok(true)
    }

    #[inline]
    fn prefix_length(&self, frame: &DataFrame) -> usize {
        usize::from(!self.immediate) * HEADER_LENGTH + frame.announced.map_or(0, |_| LENGTH_PREFIX)
    }

    #[inline]
    fn begin(&self, session: &mut Session, frame: &DataFrame) -> (Option<u32>, Prefix) {
        let (immediate, mut prefix) = self.place_header(session.begin_data(frame));
        frame
            .announced
            .into_iter()
            .for_each(|length| prefix.push(length));
        (immediate, prefix)
    }

    #[inline]
    fn place_header(&self, header: u32) -> (Option<u32>, Prefix) {
        let mut prefix = Prefix::default();
        if !self.immediate {
            prefix.push(header);
        }
        (self.immediate.then_some(header), prefix)
    }

    fn key_in_place(&self, session: &Session, frame: &DataFrame) -> Option<u32> {
        let possible = frame.length > 0 && (self.gathers || self.prefix_length(frame) == 0);
        self.adapter
            .pool
            .key_of(session.peek(frame).filter(|_| possible)?)
    }

    fn send_in_place(
        &mut self,
        session: &mut Session,
        frame: &DataFrame,
        key: u32,
    ) -> (Option<u32>, Body, Held) {
        let (immediate, prefix) = self.begin(session, frame);
        let bytes = session.take(frame);
        let address = bytes.as_ptr().expose_provenance() as u64;
        let payload = Segment {
            address,
            length: bytes.len() as u32,
            key,
        };
        let body = match prefix.length {
            0 => Body::One([payload]),
            _ => Body::Two([self.register(session.next_sequence(), &prefix), payload]),
        };
        (immediate, body, Held::Bytes(bytes))
    }

    /// Falls back from a large buffer to a small frame, and from there to waiting for the
    /// connection's own buffer, which is in flight and so sure to come back.
    fn send_copy(
        &mut self,
        session: &mut Session,
        mut frame: DataFrame,
    ) -> Result<(Option<u32>, Body, Held), Stall> {
        let fits_small =
            frame.length + sizing::FRAME_OVERHEAD <= self.shelves.of(Size::Small).buffer_bytes();
        let mut pooled = None;
        if !fits_small {
            pooled = self.shelves.of(Size::Large).try_take();
            if pooled.is_none() {
                frame = session.next_data(Size::Small)?.ok_or(Stall::Pool)?;
            }
        }
        let own_is_free = matches!(self.guarantee, Guarantee::Own(_, busy_below) if busy_below <= session.retired());
        if pooled.is_none() && !own_is_free {
            pooled = Some(self.shelves.of(Size::Small).try_take().ok_or(Stall::Pool)?);
        }
        let (immediate, prefix) = self.begin(session, &frame);
        let buffer = match (&mut pooled, &mut self.guarantee) {
            (Some(buffer), _) => buffer,
            (None, Guarantee::Own(buffer, busy_below)) => {
                *busy_below = session.next_sequence() + 1;
                buffer
            }
            (None, Guarantee::Global(_)) => unreachable!("only an own buffer can be free"),
        };
        let body = copy(session, &frame, &prefix, buffer);
        Ok((immediate, body, pooled.map_or(Held::Nothing, Held::Buffer)))
    }

    fn stage_control(&mut self, kind: Kind, session: &mut Session, chain: &mut Chain<'_>) {
        let (header, posting) = session.send_control(kind, Held::Nothing);
        let (immediate, prefix) = self.place_header(header);
        let body = match prefix.length <= self.inline_limit {
            true => chain.inline(prefix.length, |mut space| {
                space.put_slice(prefix.as_slice())
            }),
            false => Body::One([self.register(posting.sequence, &prefix)]),
        };
        chain.push(posting, immediate, body);
    }

    fn register(&mut self, sequence: u64, prefix: &Prefix) -> Segment {
        let word = self.prefixes.store_word(sequence as usize, prefix.bytes);
        Segment {
            length: prefix.length as u32,
            ..word
        }
    }
}

fn copy(session: &mut Session, frame: &DataFrame, prefix: &Prefix, buffer: &mut Lease) -> Body {
    let mut space = buffer.bytes_mut();
    space.put_slice(prefix.as_slice());
    session.take_into(frame, &mut space);
    Body::One([buffer.segment(0, prefix.length + frame.length)])
}
