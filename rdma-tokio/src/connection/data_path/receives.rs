//! Keeps receives posted, and passes the frames that fill them to the session.

use super::{RECEIVE_TAG, Session, Shelves, Wire};
use crate::{
    Result,
    adapter::Adapter,
    memory::Lease,
    protocol::{Fault, HEADER_LENGTH, Payload, Size, Terms, sizing},
};
use bytes::{Bytes, BytesMut};
use rdma_core::{Completion, ReceiveRequest, Segment};
use smallvec::SmallVec;
use std::{collections::VecDeque, ops::Range};

const LONGEST_CHAIN: usize = 16;
/// Below this, copying is cheaper than handing a buffer over.
const LONGEST_IN_ARENA: usize = 16 << 10;
const SMALLEST_ARENA: usize = 256;
const LARGEST_ARENA: usize = 64 << 10;

pub(in crate::connection) struct Receives {
    shelves: Shelves,
    /// In the order in which the device fills them.
    posted: VecDeque<Lease>,
    /// Emptied buffers are kept until they are reposted, so that reposting never needs the pool.
    spare: Vec<Lease>,
    completed: u32,
    arena: Arena,
    buffer_size: u32,
    immediate: bool,
}

impl Receives {
    /// Takes the buffers for the receives that the handshake implies. It can block.
    pub fn new(adapter: &Adapter, terms: &Terms) -> Result<Self> {
        let shelves = Shelves::new(adapter, terms);
        let initial = sizing::receive_slots(sizing::initial_window(terms.recv_depth));
        Ok(Self {
            spare: (0..initial)
                .map(|_| shelves.small.take())
                .collect::<Result<_>>()?,
            posted: VecDeque::new(),
            completed: 0,
            arena: Arena::default(),
            buffer_size: terms.buffer_size,
            immediate: terms.immediate,
            shelves,
        })
    }

    pub fn post_initial(&mut self, wire: &Wire) -> Result<()> {
        self.posted.extend(self.spare.drain(..));
        self.post_from(0, wire)
    }

    /// The tag that the next successful completion must have.
    #[inline]
    pub fn expects(&self, tag: u32) -> bool {
        tag == self.completed | RECEIVE_TAG && !self.posted.is_empty()
    }

    /// Takes the completion that [`expects`](Self::expects) agreed to.
    #[inline]
    pub fn complete(
        &mut self,
        completion: &Completion,
        session: &mut Session,
    ) -> Result<(), Fault> {
        let Some(buffer) = self.posted.pop_front() else {
            return Ok(());
        };
        self.completed = self.completed.wrapping_add(1);
        let frame = buffer
            .bytes()
            .get(..completion.length as usize)
            .filter(|_| !completion.written);
        let frame = frame.ok_or(Fault::Violation("a WRITE with immediate data"))?;
        let (header, start) = match self.immediate {
            true => (completion.immediate, 0),
            false => (
                frame.first_chunk().copied().map(u32::from_be_bytes),
                HEADER_LENGTH,
            ),
        };
        let header = header.ok_or(Fault::Violation("a frame without a header"))?;
        let (range, mut buffer) = (start..frame.len(), Some(buffer));
        let handled = session.handle_frame(
            header,
            Arrived {
                receives: self,
                buffer: &mut buffer,
                range,
            },
        );
        self.spare.extend(buffer);
        handled
    }

    #[inline]
    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    #[inline]
    pub fn has_work(&self, session: &Session) -> bool {
        self.has_spare() || session.next_receive().is_some()
    }

    /// Posts the receives that the session wants, as far as there are buffers.
    pub fn refill(&mut self, session: &mut Session, wire: &Wire) -> Result<()> {
        let before = self.posted.len();
        while let Some(buffer) = session.next_receive().and_then(|size| self.find(size)) {
            session.posted_receive(self.size_of(&buffer));
            self.posted.push_back(buffer);
        }
        self.spare.truncate(session.vacant_receives());
        self.post_from(before, wire)
    }

    pub fn held_bytes(&self) -> usize {
        self.posted.iter().chain(&self.spare).map(Lease::size).sum()
    }

    #[inline]
    fn find(&mut self, size: Size) -> Option<Lease> {
        let shelf = self.shelves.of(size);
        match self
            .spare
            .iter()
            .rposition(|spare| spare.size() == shelf.buffer_bytes())
        {
            Some(index) => Some(self.spare.swap_remove(index)),
            None => shelf.try_take().or_else(|| self.spare.pop()),
        }
    }

    #[inline]
    fn size_of(&self, buffer: &Lease) -> Size {
        match buffer.size() == self.shelves.large.buffer_bytes() {
            true => Size::Large,
            false => Size::Small,
        }
    }

    #[inline]
    fn post_from(&self, mut first: usize, wire: &Wire) -> Result<()> {
        while first < self.posted.len() {
            let mut segments = SmallVec::<[Segment; LONGEST_CHAIN]>::new();
            for buffer in self.posted.range(first..).take(LONGEST_CHAIN) {
                let capacity = sizing::capacity(self.size_of(buffer), self.buffer_size);
                segments.push(buffer.segment(0, capacity + sizing::FRAME_OVERHEAD));
            }
            let mut requests = SmallVec::<[ReceiveRequest<'_>; LONGEST_CHAIN]>::new();
            for segments in segments.chunks(1) {
                let tag = self.completed.wrapping_add(first as u32) | RECEIVE_TAG;
                requests.push(ReceiveRequest {
                    id: wire.slot.request_id(tag),
                    segments,
                });
                first += 1;
            }
            // SAFETY: the buffers stay in `posted`, unread, until their completions are polled, or
            // until the connection is released after its queue pair has been destroyed.
            unsafe { wire.queue_pair.post_receive(&requests) }.map_err(|refusal| refusal.error)?;
        }
        Ok(())
    }
}

/// A frame's payload in its receive buffer.
struct Arrived<'a> {
    receives: &'a mut Receives,
    buffer: &'a mut Option<Lease>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Arrived<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.buffer
            .as_ref()
            .map_or(&[], |buffer| &buffer.bytes()[self.range.clone()])
    }
}

impl Payload for Arrived<'_> {
    #[inline]
    fn into_bytes(self) -> Bytes {
        let Self {
            receives,
            buffer: place,
            range,
        } = self;
        let Some(buffer) = place else {
            return Bytes::new();
        };
        if range.len() <= LONGEST_IN_ARENA {
            return receives.arena.copy(&buffer.bytes()[range]);
        }
        // With a replacement in hand, keeping every message stalls nothing.
        if range.len() >= buffer.size() / 2
            && let Some(replacement) = receives.shelves.large.try_take()
        {
            return std::mem::replace(buffer, replacement).freeze(range);
        }
        Bytes::copy_from_slice(&buffer.bytes()[range])
    }
}

/// Memory for small messages that is reused once they have been dropped. It has two halves, since
/// the latest message is often still alive when the next arrives.
#[derive(Default)]
struct Arena {
    current: BytesMut,
    previous: BytesMut,
    size: usize,
}

impl Arena {
    #[inline]
    fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if !self.current.try_reclaim(bytes.len()) {
            std::mem::swap(&mut self.current, &mut self.previous);
            if !self.current.try_reclaim(bytes.len()) {
                self.size = (self.size * 2)
                    .clamp(SMALLEST_ARENA, LARGEST_ARENA)
                    .max(bytes.len());
                self.current = BytesMut::with_capacity(self.size);
            }
        }
        self.current.extend_from_slice(bytes);
        self.current.split().freeze()
    }
}
