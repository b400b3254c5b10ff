//! The memory that one queue pair writes and its peer reads.
//!
//! It holds the control words, the length of each published receive, a ring of requests and a
//! ring of responses. Responses have their own so that they never wait behind a request.

use super::{
    Violation,
    doorbell::Parking,
    mapping::Mapping,
    model::MAX_QUEUE_DEPTH,
    ring::{Head, Tail},
    sync::{Apart, AtomicU32, AtomicU64},
};
use std::{io, ops::Range, os::fd::OwnedFd};

/// The size of a ring, less what precedes the first.
pub(super) const RING: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Lane {
    Requests,
    Responses,
}

#[repr(C)]
pub(super) struct Control {
    /// By lane. An idle poll reads only this line.
    pub(super) tails: Apart<[Tail; 2]>,
    pub(super) progress: Apart<Progress>,
    pub(super) flags: Apart<Flags>,
}

/// Words that change often and are read seldom.
#[repr(C)]
pub(super) struct Progress {
    /// By lane: how much of the peer's rings has been consumed.
    pub(super) heads: [Head; 2],
    /// How many receives have been published.
    pub(super) receives: AtomicU64,
    /// How often this end has needed the peer to act even if its program calls nothing.
    pub(super) pleas: AtomicU64,
}

/// Words that change seldom and are read often.
#[repr(C)]
pub(super) struct Flags {
    /// A [`Standing`](super::qp::Standing).
    pub(super) standing: AtomicU32,
    /// A [`Need`](super::qp::Need).
    pub(super) need: AtomicU32,
    pub(super) parking: Parking,
    /// Nonzero while the program polls and the service thread checks that it goes on doing so.
    pub(super) attended: AtomicU32,
    /// The peer's pleas that the service thread has seen.
    pub(super) pleas_heard: AtomicU64,
}

pub(super) struct Outlet {
    mapping: Mapping,
    /// The size of the table of lengths; a power of two.
    lengths: usize,
    requests_start: usize,
}

impl Outlet {
    pub(super) fn create(receive_depth: u32) -> io::Result<(Self, OwnedFd)> {
        let (mapping, descriptor) = Mapping::create(2 * RING)?;
        Ok((Self::new(mapping, receive_depth), descriptor))
    }

    /// Maps a peer's outlet, for reading only.
    pub(super) fn adopt(descriptor: OwnedFd, receive_depth: u32) -> io::Result<Self> {
        if receive_depth > MAX_QUEUE_DEPTH {
            return Err(Violation("an impossible receive depth").into());
        }
        let mapping = Mapping::adopt(descriptor, 2 * RING, false)?;
        Ok(Self::new(mapping, receive_depth))
    }

    fn new(mapping: Mapping, receive_depth: u32) -> Self {
        let lengths = receive_depth.next_power_of_two() as usize;
        let table = lengths * size_of::<AtomicU32>();
        Self {
            mapping,
            lengths,
            requests_start: size_of::<Control>() + table.next_multiple_of(align_of::<Control>()),
        }
    }

    pub(super) fn maps(&self, descriptor: &OwnedFd) -> bool {
        self.mapping.maps(descriptor)
    }

    #[inline]
    pub(super) fn control(&self) -> &Control {
        // SAFETY: the mapping is large enough and page-aligned, and `Control` holds only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub(super) fn tail(&self, lane: Lane) -> &Tail {
        &self.control().tails[lane as usize]
    }

    #[inline]
    pub(super) fn head(&self, lane: Lane) -> &Head {
        &self.control().progress.heads[lane as usize]
    }

    /// The length of the receive with this serial number.
    #[inline]
    pub(super) fn receive_length(&self, serial: u64) -> &AtomicU32 {
        let index = serial as usize & (self.lengths - 1);
        // SAFETY: the table follows the control words and has `lengths` entries.
        unsafe {
            let table = self.mapping.start().add(size_of::<Control>());
            &*table.cast::<AtomicU32>().add(index)
        }
    }

    #[inline]
    fn extent(&self, lane: Lane) -> Range<usize> {
        match lane {
            Lane::Requests => self.requests_start..RING,
            Lane::Responses => RING..2 * RING,
        }
    }

    pub(super) fn ring_size(&self, lane: Lane) -> usize {
        self.extent(lane).len()
    }

    /// The byte at `offset` of a ring.
    #[inline]
    pub(super) fn ring(&self, lane: Lane, offset: usize) -> *mut u8 {
        let start = self.extent(lane).start;
        self.mapping.start().wrapping_add(start + offset)
    }

    #[cfg(feature = "__testing")]
    pub(super) fn overwrite(&self, offset: u16, bytes: &[u8]) {
        let bytes = &bytes[..bytes.len().min(RING)];
        // SAFETY: the mapping has two rings' worth of bytes, and any value of them is valid.
        unsafe { crate::memory::store_shared(self.mapping.start().add(offset.into()), bytes) };
    }

    /// Gives back the pages of an empty ring.
    pub(super) fn release(&self, lane: Lane) {
        self.mapping.release(self.extent(lane));
    }
}
