//! Turns data frames back into messages, and holds them until they are read.

use super::{
    Fault, Kind,
    outbox::{LENGTH_PREFIX, PACKED_PREFIX},
    recycler,
};
use bytes::{Buf, Bytes};
use std::collections::VecDeque;

/// Charged per entry, so that empty messages are bounded too.
const ENTRY_COST: usize = 64;
/// The most that an announced length alone makes this end allocate.
const FIRST_ALLOCATION: usize = 1 << 20;

/// A frame's bytes, still in the receive buffer.
pub(crate) trait Payload: AsRef<[u8]> {
    /// Copies them, or takes the buffer over.
    fn into_bytes(self) -> Bytes;
}

impl Payload for Bytes {
    fn into_bytes(self) -> Bytes {
        self
    }
}

enum Entry {
    Message(Bytes),
    /// Checked already, and sliced as it is read.
    Packed(Bytes),
}

struct Partial {
    bytes: Vec<u8>,
    length: usize,
}

pub(super) struct Inbox {
    entries: VecDeque<Entry>,
    partial: Option<Partial>,
    unread_bytes: usize,
    messages: usize,
    max_message: usize,
}

impl Inbox {
    pub fn new(max_message: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            partial: None,
            unread_bytes: 0,
            messages: 0,
            max_message,
        }
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The whole messages that wait to be read.
    #[inline]
    pub fn messages(&self) -> usize {
        self.messages
    }

    pub fn is_mid_message(&self) -> bool {
        self.partial.is_some()
    }

    #[inline]
    pub fn buffered(&self) -> usize {
        let partial = self
            .partial
            .as_ref()
            .map_or(0, |partial| partial.bytes.len());
        self.unread_bytes + self.entries.len() * ENTRY_COST + partial
    }

    #[inline]
    pub fn push(&mut self, kind: Kind, payload: impl Payload) -> Result<(), Fault> {
        let bytes = payload.as_ref();
        let entry = match (kind, self.partial.take()) {
            (Kind::Whole, None) => {
                self.check_length(bytes.len())?;
                Entry::Message(payload.into_bytes())
            }
            (Kind::Packed, None) => {
                self.messages += self.count_packed(bytes)? - 1;
                Entry::Packed(payload.into_bytes())
            }
            (Kind::First, None) => {
                let (length, start) = (bytes.split_first_chunk::<LENGTH_PREFIX>())
                    .ok_or(Fault::Violation("a first frame without a length"))?;
                let length = u32::from_be_bytes(*length) as usize;
                self.check_length(length)?;
                return self.extend(
                    Partial {
                        bytes: recycler::take(length),
                        length,
                    },
                    start,
                );
            }
            (Kind::More, Some(partial)) => return self.extend(partial, bytes),
            (_, Some(_)) => return Err(Fault::Violation("a new message inside another")),
            (_, None) => return Err(Fault::Violation("the rest of a message that never began")),
        };
        self.store(entry);
        Ok(())
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Bytes> {
        let entry = self.entries.front_mut()?;
        self.messages -= 1;
        if let Entry::Packed(frame) = entry {
            let length = usize::from(frame.get_u16());
            self.unread_bytes -= PACKED_PREFIX;
            if length < frame.len() {
                self.unread_bytes -= length;
                return Some(frame.split_to(length));
            }
        }
        let (Entry::Message(message) | Entry::Packed(message)) = self.entries.pop_front()?;
        self.unread_bytes -= message.len();
        Some(message)
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.max_message);
    }

    /// Frees a message that will never be whole.
    pub fn drop_partial(&mut self) {
        self.partial = None;
    }

    #[inline]
    fn store(&mut self, entry: Entry) {
        let (Entry::Message(bytes) | Entry::Packed(bytes)) = &entry;
        self.unread_bytes += bytes.len();
        self.messages += 1;
        self.entries.push_back(entry);
    }

    fn extend(&mut self, mut partial: Partial, more: &[u8]) -> Result<(), Fault> {
        let Partial { bytes, length } = &mut partial;
        let needed = bytes.len() + more.len();
        if needed > *length {
            return Err(Fault::Violation("more bytes than it announced"));
        }
        if needed > bytes.capacity() {
            let capacity = needed.saturating_mul(4).max(FIRST_ALLOCATION).min(*length);
            let reserved = bytes.try_reserve_exact(capacity - bytes.len());
            reserved.map_err(|_| Fault::OutOfMemory { length: *length })?;
        }
        bytes.extend_from_slice(more);
        match needed == *length {
            true => self.store(Entry::Message(recycler::freeze(partial.bytes))),
            false => self.partial = Some(partial),
        }
        Ok(())
    }

    #[inline]
    fn check_length(&self, length: usize) -> Result<(), Fault> {
        match length <= self.max_message {
            true => Ok(()),
            false => Err(Fault::TooLong {
                length,
                limit: self.max_message,
            }),
        }
    }

    fn count_packed(&self, mut frame: &[u8]) -> Result<usize, Fault> {
        const RAGGED: Fault = Fault::Violation("a packed frame whose lengths do not add up");
        let mut messages = 0;
        loop {
            messages += 1;
            let (length, rest) = frame.split_first_chunk::<PACKED_PREFIX>().ok_or(RAGGED)?;
            let length = usize::from(u16::from_be_bytes(*length));
            self.check_length(length)?;
            frame = rest.get(length..).ok_or(RAGGED)?;
            if frame.is_empty() {
                return Ok(messages);
            }
        }
    }
}
