//! A request in a ring: a header, the payload, and padding to a whole line.

use super::ring::LINE;
use crate::provider::shm::error::Violation;
use std::ops::Range;

pub const MAX_MESSAGE: u32 = 1 << 30;

/// Where the payload starts.
pub const HEADER: usize = 32;

/// The first words of a record. The last two, the operands of an atomic, overlay the payload.
pub type Words = [u64; 6];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send = 1,
    Write,
    Read,
    CompareAndSwap,
    FetchAdd,
}

impl Verb {
    #[inline]
    pub fn has_response(self) -> bool {
        !matches!(self, Self::Send | Self::Write)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareAndSwap | Self::FetchAdd)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub verb: Verb,
    /// The READs and atomics that the requester has outstanding, this one included.
    pub reads: u8,
    /// The requester's RNR retry count, for a responder with a shared receive queue.
    pub rnr_retries: u8,
    /// The requester of a READ could copy from this process itself, if it had a lease.
    pub wants_lease: bool,
    pub length: u32,
    pub immediate: Option<u32>,
    pub key: u32,
    pub address: u64,
    pub operands: [u64; 2],
}

impl Header {
    #[inline]
    pub fn new(verb: Verb, length: u32) -> Self {
        Self {
            verb,
            reads: 0,
            rnr_retries: 0,
            wants_lease: false,
            length,
            immediate: None,
            key: 0,
            address: 0,
            operands: [0; 2],
        }
    }

    #[inline]
    pub fn encode(&self) -> Words {
        let has_immediate = self.immediate.is_some().into();
        let bytes = [self.verb as u8, has_immediate, self.reads, self.rnr_retries];
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [
            pair(u32::from_le_bytes(bytes), self.length),
            pair(self.immediate.unwrap_or(0), self.key),
            self.address,
            self.wants_lease.into(),
            self.operands[0],
            self.operands[1],
        ]
    }

    #[inline]
    pub fn decode(words: Words) -> Result<Self, Violation> {
        let [verb, has_immediate, reads, rnr_retries] = (words[0] as u32).to_le_bytes();
        let verb = match verb {
            1 => Verb::Send,
            2 => Verb::Write,
            3 => Verb::Read,
            4 => Verb::CompareAndSwap,
            5 => Verb::FetchAdd,
            _ => return Err(Violation("an unknown request")),
        };
        let length = (words[0] >> 32) as u32;
        if has_immediate > u8::from(!verb.has_response())
            || rnr_retries > 7
            || length > MAX_MESSAGE
            || (verb.is_atomic() && length != 8)
            || words[3] > u64::from(verb == Verb::Read)
        {
            return Err(Violation("a malformed request"));
        }
        Ok(Self {
            verb,
            reads,
            rnr_retries,
            wants_lease: words[3] == 1,
            length,
            immediate: (has_immediate == 1).then_some(words[1] as u32),
            key: (words[1] >> 32) as u32,
            address: words[2],
            operands: [words[4], words[5]],
        })
    }

    /// The same request for `length` of its bytes, from `offset`.
    #[inline]
    pub fn part(&self, offset: u32, length: u32) -> Self {
        Self {
            address: self.address.wrapping_add(offset.into()),
            length,
            ..*self
        }
    }

    #[inline]
    pub fn takes_receive(&self) -> bool {
        self.verb == Verb::Send || self.immediate.is_some()
    }

    /// The record's shape in the ring of requests.
    #[inline]
    pub fn request(&self) -> Frame {
        let carried = !self.verb.has_response();
        Frame {
            start: HEADER,
            length: if carried { self.length as usize } else { 0 },
        }
    }
}

/// Where the payload lies in a record.
#[derive(Clone, Copy)]
pub struct Frame {
    start: usize,
    length: usize,
}

impl Frame {
    /// The shape of an answer in the ring of responses, which has no header.
    pub fn response(length: u32) -> Self {
        Self {
            start: 0,
            length: length as usize,
        }
    }

    /// The bytes that the record takes in its ring.
    #[inline]
    pub fn span(self) -> usize {
        (self.start + self.length).next_multiple_of(LINE).max(LINE)
    }

    /// For the `piece` bytes of the record that follow its first `done`: where in them the payload
    /// starts, and which part of the payload they hold.
    #[inline]
    pub fn payload(self, done: usize, piece: usize) -> (usize, Range<usize>) {
        let index = |at: usize| at.saturating_sub(self.start).min(self.length);
        let skip = self.start.saturating_sub(done);
        (skip, index(done)..index(done + piece))
    }
}
