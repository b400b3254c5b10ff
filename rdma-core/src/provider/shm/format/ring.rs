//! The cursors of a byte stream from one process to another.
//!
//! Positions count bytes since the start, and move in whole lines. Each end keeps its own copy of
//! what it owns, and checks what it reads of the other's, so every range that it hands out lies in
//! the ring whatever the shared words hold. An empty ring restarts at its first byte, which keeps
//! a lightly used connection within the front of its slot.

use super::sync::AtomicU64;
use crate::provider::shm::error::Violation;
use std::{
    ops::Range,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

pub const LINE: usize = 64;

/// Restarting costs a look at the consumer's cache line, so it is tried once in this many bytes.
pub const RESTART_INTERVAL: usize = 1536;

/// The words that the producer writes.
#[derive(Default)]
#[repr(C)]
pub struct Tail {
    position: AtomicU64,
    /// The latest position at which the stream went back to the ring's first byte.
    restart: AtomicU64,
}

/// The word that the consumer writes.
#[derive(Default)]
#[repr(C)]
pub struct Head(AtomicU64);

pub struct Producer {
    size: usize,
    offset: usize,
    position: u64,
    published: u64,
    consumed: u64,
    touched: usize,
}

impl Producer {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            offset: 0,
            position: 0,
            published: 0,
            consumed: 0,
            touched: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// How far into the ring anything has been written since [`Self::forget_touched`].
    pub fn touched(&self) -> usize {
        self.touched
    }

    pub fn forget_touched(&mut self) {
        self.touched = 0;
    }

    /// Reads how far the consumer has come.
    pub fn consumed(&mut self, head: &Head) -> Result<u64, Violation> {
        let consumed = head.0.load(Acquire);
        if !(self.consumed..=self.published).contains(&consumed) || !is_whole_lines(consumed) {
            return Err(Violation("an impossible ring head"));
        }
        self.consumed = consumed;
        Ok(consumed)
    }

    /// Goes back to the first byte if the ring is empty, and says whether it is.
    pub fn restart(&mut self, tail: &Tail, head: &Head) -> Result<bool, Violation> {
        let empty = self.consumed(head)? == self.position;
        if empty {
            tail.restart.store(self.position, Relaxed);
            self.offset = 0;
        }
        Ok(empty)
    }

    /// Free space for up to `wanted` bytes, a number of whole lines; none if the ring is full.
    #[inline]
    pub fn reserve(
        &mut self,
        wanted: usize,
        tail: &Tail,
        head: &Head,
    ) -> Result<Range<usize>, Violation> {
        if self.offset % RESTART_INTERVAL + wanted >= RESTART_INTERVAL || self.free() < wanted {
            self.restart(tail, head)?;
        }
        let length = wanted.min(self.free()).min(self.size - self.offset);
        Ok(self.offset..self.offset + length)
    }

    fn free(&self) -> usize {
        self.size - (self.position - self.consumed) as usize
    }

    /// Moves past `length` bytes of the reserved space.
    #[inline]
    pub fn advance(&mut self, length: usize) {
        self.position += length as u64;
        self.touched = self.touched.max(self.offset + length);
        self.offset = wrap(self.offset + length, self.size);
    }

    #[inline]
    pub fn publish(&mut self, tail: &Tail) {
        if self.published != self.position {
            self.published = self.position;
            tail.position.store(self.position, Release);
        }
    }
}

pub struct Consumer {
    size: usize,
    offset: usize,
    position: u64,
    published: u64,
    produced: u64,
}

impl Consumer {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            offset: 0,
            position: 0,
            published: 0,
            produced: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether [`Self::refresh`] would find nothing to read.
    #[inline]
    pub fn is_drained(&self, tail: &Tail) -> bool {
        tail.position.load(Relaxed) == self.position
    }

    /// Reads how far the producer has come.
    #[inline]
    pub fn refresh(&mut self, tail: &Tail) -> Result<(), Violation> {
        let produced = tail.position.load(Acquire);
        let possible = self.produced..=self.position + self.size as u64;
        if !possible.contains(&produced) || !is_whole_lines(produced) {
            return Err(Violation("an impossible ring tail"));
        }
        self.produced = produced;
        // The producer cannot restart again until these bytes are consumed.
        if produced != self.position && tail.restart.load(Relaxed) == self.position {
            self.offset = 0;
        }
        Ok(())
    }

    /// Up to `wanted` bytes, a number of whole lines, of those that the last refresh found.
    #[inline]
    pub fn peek(&self, wanted: usize) -> Range<usize> {
        let waiting = (self.produced - self.position) as usize;
        self.offset..self.offset + wanted.min(waiting).min(self.size - self.offset)
    }

    /// Moves past `length` of the peeked bytes.
    #[inline]
    pub fn advance(&mut self, length: usize) {
        self.position += length as u64;
        self.offset = wrap(self.offset + length, self.size);
    }

    #[inline]
    pub fn publish(&mut self, head: &Head) {
        if self.published != self.position {
            self.published = self.position;
            head.0.store(self.position, Release);
        }
    }
}

fn is_whole_lines(position: u64) -> bool {
    position.is_multiple_of(LINE as u64)
}

fn wrap(offset: usize, size: usize) -> usize {
    if offset == size { 0 } else { offset }
}
