//! Turns data frames back into messages, and holds them until they are read.

use super::{
    Fault, Kind, Offer,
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

/// An offer, and what has arrived behind it before the next.
struct Offered {
    offer: Offer,
    entries: Vec<Entry>,
    messages: usize,
}

impl Entry {
    #[inline]
    fn length(&self) -> usize {
        let (Self::Message(bytes) | Self::Packed(bytes)) = self;
        bytes.len()
    }
}

struct Partial {
    bytes: Vec<u8>,
    length: usize,
}

pub(super) struct Inbox {
    entries: VecDeque<Entry>,
    offered: VecDeque<Offered>,
    /// What the offers and the entries behind them are charged.
    offered_cost: usize,
    partial: Option<Partial>,
    unread_bytes: usize,
    messages: usize,
    max_message: usize,
}

impl Inbox {
    pub fn new(max_message: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            offered: VecDeque::new(),
            offered_cost: 0,
            partial: None,
            unread_bytes: 0,
            messages: 0,
            max_message,
        }
    }

    /// Whether more than `limit` bytes are buffered, apart from a first message that is not whole.
    #[inline]
    pub fn is_over(&self, limit: usize) -> bool {
        !(self.entries.is_empty() && self.offered.is_empty()) && self.buffered() > limit
    }

    /// The oldest offer, unless a slow reader has no room for it. It takes as much as frames would
    /// bring: `limit` bytes or a first message of any size, and then `limit` more.
    #[inline]
    pub fn next_offer(&self, limit: usize) -> Option<&Offer> {
        let offer = &self.offered.front()?.offer;
        let Some(Entry::Message(first) | Entry::Packed(first)) = self.entries.front() else {
            return Some(offer);
        };
        let beyond = (self.unread_bytes + offer.length).saturating_sub(first.len().max(limit));
        (self.unread_bytes <= limit || beyond <= limit).then_some(offer)
    }

    /// Takes the message of the oldest offer, and says whether there was one.
    pub fn push_pulled(&mut self, message: Bytes) -> bool {
        let Some(Offered {
            offer,
            entries,
            messages,
        }) = self.offered.pop_front()
        else {
            return false;
        };
        self.offered_cost -= offer.cost()
            + entries
                .iter()
                .map(|entry| entry.length() + ENTRY_COST)
                .sum::<usize>();
        self.messages += 1 + messages;
        for entry in [Entry::Message(message)].into_iter().chain(entries) {
            self.unread_bytes += entry.length();
            self.entries.push_back(entry);
        }
        true
    }

    /// The whole messages that wait to be read.
    #[inline]
    pub fn messages(&self) -> usize {
        self.messages
    }

    pub fn is_mid_message(&self) -> bool {
        self.partial.is_some() || !self.offered.is_empty()
    }

    #[inline]
    fn buffered(&self) -> usize {
        let partial = self
            .partial
            .as_ref()
            .map_or(0, |partial| partial.bytes.len());
        self.unread_bytes + self.entries.len() * ENTRY_COST + self.offered_cost + partial
    }

    #[inline]
    pub fn push(&mut self, kind: Kind, payload: impl Payload) -> Result<(), Fault> {
        let bytes = payload.as_ref();
        let (entry, messages) = match (kind, self.partial.take()) {
            (Kind::Whole, None) => {
                self.check_length(bytes.len())?;
                (Entry::Message(payload.into_bytes()), 1)
            }
            (Kind::Packed, None) => {
                let messages = self.count_packed(bytes)?;
                (Entry::Packed(payload.into_bytes()), messages)
            }
            (Kind::Offer, None) => {
                let offer = Offer::decode(bytes)?;
                self.check_length(offer.length)?;
                self.offered_cost += offer.cost();
                self.offered.push_back(Offered {
                    offer,
                    entries: Vec::new(),
                    messages: 0,
                });
                return Ok(());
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
        self.store(entry, messages);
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

    /// Frees the messages that will never be whole, and those behind them.
    pub fn drop_partial(&mut self) {
        (self.partial, self.offered, self.offered_cost) = (None, VecDeque::new(), 0);
    }

    #[inline]
    fn store(&mut self, entry: Entry, messages: usize) {
        if let Some(latest) = self.offered.back_mut() {
            self.offered_cost += entry.length() + ENTRY_COST;
            latest.messages += messages;
            return latest.entries.push(entry);
        }
        self.unread_bytes += entry.length();
        self.messages += messages;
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
            true => self.store(Entry::Message(recycler::freeze(partial.bytes)), 1),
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
