//! Holds admitted messages, and cuts or packs them into data frames.

use super::Kind;
use bytes::{BufMut, Bytes};
use std::collections::VecDeque;

pub(crate) const LENGTH_PREFIX: usize = 4;
pub(super) const PACKED_PREFIX: usize = 2;
/// A longer message is worth a work request of its own, which can also spare it a copy.
const LONGEST_PACKED: usize = 8 << 10;
/// Charged per message, so that empty ones are bounded too.
const MESSAGE_COST: usize = 32;

/// The next data frame. It is valid until the outbox changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DataFrame {
    pub kind: Kind,
    /// Its bytes, without the header and without `announced`.
    pub length: usize,
    /// The length of the message that a `First` frame begins.
    pub announced: Option<u32>,
    /// The messages that end in it.
    messages: usize,
}

pub(super) struct Outbox {
    queue: VecDeque<Bytes>,
    /// Part of the first message has been sent.
    started: bool,
    bytes: usize,
    limit: usize,
    admitted: u64,
    taken: u64,
}

impl Outbox {
    pub fn new(limit: usize) -> Self {
        Self {
            queue: VecDeque::new(),
            started: false,
            bytes: 0,
            limit,
            admitted: 0,
            taken: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// While there is any room, a message of any size is admitted.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.bytes + self.queue.len() * MESSAGE_COST < self.limit
    }

    #[inline]
    pub fn fills(&self, capacity: usize) -> bool {
        self.bytes + self.queue.len() * PACKED_PREFIX >= capacity
    }

    /// Messages admitted so far.
    pub fn admitted(&self) -> u64 {
        self.admitted
    }

    /// Messages whose last frame has been taken.
    pub fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub fn push(&mut self, message: Bytes) {
        self.bytes += message.len();
        self.admitted += 1;
        self.queue.push_back(message);
    }

    pub fn clear(&mut self) {
        (self.queue, self.bytes, self.started) = (VecDeque::new(), 0, false);
    }

    #[inline]
    pub fn plan(&self, capacity: usize) -> Option<DataFrame> {
        let left = self.queue.front()?.len();
        let (length, messages) = (left.min(capacity), usize::from(left <= capacity));
        let (kind, announced) = match (self.started, messages) {
            (true, _) => (Kind::More, None),
            (false, 0) => (Kind::First, Some(left as u32)),
            (false, _) => match self.plan_packing(capacity) {
                Some(packed) => return Some(packed),
                None => (Kind::Whole, None),
            },
        };
        Some(DataFrame {
            kind,
            length,
            announced,
            messages,
        })
    }

    #[inline]
    fn plan_packing(&self, capacity: usize) -> Option<DataFrame> {
        let (mut length, mut messages) = (0, 0);
        for message in &self.queue {
            if message.len() > LONGEST_PACKED || length + PACKED_PREFIX + message.len() > capacity {
                break;
            }
            length += PACKED_PREFIX + message.len();
            messages += 1;
        }
        (messages > 1).then_some(DataFrame {
            kind: Kind::Packed,
            length,
            announced: None,
            messages,
        })
    }

    /// The frame's bytes, if they lie in one piece.
    #[inline]
    pub fn peek(&self, frame: &DataFrame) -> Option<&[u8]> {
        self.queue
            .front()
            .filter(|_| frame.kind != Kind::Packed)?
            .get(..frame.length)
    }

    /// Takes a frame that is not packed, without a copy.
    #[inline]
    pub fn take(&mut self, frame: &DataFrame) -> Bytes {
        self.bytes -= frame.length;
        self.taken += frame.messages as u64;
        self.started = frame.messages == 0;
        match self.started {
            true => self
                .queue
                .front_mut()
                .map(|message| message.split_to(frame.length)),
            false => self.queue.pop_front(),
        }
        .unwrap_or_default()
    }

    /// Takes any frame by writing its `length` bytes to `target`.
    #[inline]
    pub fn take_into(&mut self, frame: &DataFrame, target: &mut impl BufMut) {
        if frame.kind != Kind::Packed {
            return target.put_slice(&self.take(frame));
        }
        self.bytes -= frame.length - frame.messages * PACKED_PREFIX;
        self.taken += frame.messages as u64;
        for message in self.queue.range(..frame.messages) {
            target.put_slice(&(message.len() as u16).to_be_bytes());
            target.put_slice(message);
        }
        // Dropping a message is an atomic operation, which would wait for each copy's cache miss.
        self.queue.drain(..frame.messages);
    }
}
