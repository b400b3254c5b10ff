use super::{Lease, pool::check_buffer_length};
use crate::{Error, Result};
use bytes::{BufMut, Bytes, buf::UninitSlice};
use std::{
    fmt, io,
    ops::{Deref, DerefMut, Range},
};

/// A buffer that the device can read where it lies, from [`Connection::buffer`] or
/// [`raw::Port::buffer`](crate::raw::Port::buffer).
///
/// Fill it through [`BufMut`] and [`freeze`](Self::freeze) it. Every connection of the same
/// endpoint and device then sends or writes those `Bytes`, and slices of them, without a copy.
/// Peers cannot reach it. Its capacity is fixed.
///
/// [`Connection::buffer`]: crate::Connection::buffer
pub struct RegisteredBuf {
    memory: Memory,
    length: usize,
    capacity: usize,
}

enum Memory {
    Pooled(Lease),
    /// For TCP, which sends from anywhere.
    Plain(Vec<u8>),
}

impl Memory {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Pooled(lease) => lease.bytes(),
            Self::Plain(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pooled(lease) => lease.bytes_mut(),
            Self::Plain(bytes) => bytes,
        }
    }
}

impl RegisteredBuf {
    pub(crate) fn new(lease: Lease, capacity: usize) -> Self {
        Self {
            capacity: capacity.min(lease.size()),
            memory: Memory::Pooled(lease),
            length: 0,
        }
    }

    pub(crate) fn plain(capacity: usize) -> Result<Self> {
        check_buffer_length(capacity)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(capacity).map_err(|_| {
            let message = format!("no memory for a buffer of {capacity} bytes");
            Error::new(io::ErrorKind::OutOfMemory, message)
        })?;
        bytes.resize(capacity, 0);
        Ok(Self {
            memory: Memory::Plain(bytes),
            length: 0,
            capacity,
        })
    }

    pub(crate) fn lease(&self) -> Option<&Lease> {
        match &self.memory {
            Memory::Pooled(lease) => Some(lease),
            Memory::Plain(_) => None,
        }
    }

    /// Takes the first `length` bytes, or all if there are fewer, as its contents.
    pub(crate) fn set_length(&mut self, length: usize) {
        self.length = length.min(self.capacity);
    }

    /// The most bytes that it holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Empties it for another use.
    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Makes it immutable and cheap to clone. The memory returns to the pool with the last clone.
    pub fn freeze(self) -> Bytes {
        match self.memory {
            Memory::Pooled(lease) => lease.freeze(0..self.length),
            Memory::Plain(bytes) => Bytes::from(bytes).slice(..self.length),
        }
    }
}

impl Lease {
    /// Hands over `range`, which lies within the buffer, without a copy.
    pub fn freeze(self, range: Range<usize>) -> Bytes {
        struct Frozen(Lease, Range<usize>);
        impl AsRef<[u8]> for Frozen {
            fn as_ref(&self) -> &[u8] {
                &self.0.bytes()[self.1.clone()]
            }
        }
        Bytes::from_owner(Frozen(self, range))
    }
}

// SAFETY: `chunk_mut` is the part of the buffer between `length` and `capacity`, which is what
// `remaining_mut` counts, and `length` never passes `capacity`.
unsafe impl BufMut for RegisteredBuf {
    fn remaining_mut(&self) -> usize {
        self.capacity - self.length
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        self.length += count.min(self.remaining_mut());
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::new(&mut self.memory.bytes_mut()[self.length..self.capacity])
    }
}

impl Deref for RegisteredBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.bytes()[..self.length]
    }
}

impl DerefMut for RegisteredBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes_mut()[..self.length]
    }
}

impl From<RegisteredBuf> for Bytes {
    fn from(buffer: RegisteredBuf) -> Self {
        buffer.freeze()
    }
}

impl fmt::Debug for RegisteredBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegisteredBuf")
            .field("length", &self.length)
            .field("capacity", &self.capacity)
            .finish()
    }
}
