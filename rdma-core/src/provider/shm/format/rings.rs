//! The memory that one queue pair writes and its peer reads.
//!
//! It holds the control words, the length of each published receive, a ring of requests and a
//! ring of responses. Responses have their own so that they never wait behind a request.

use super::{
    doorbell::Parking,
    lease::LeaseTable,
    ring::{Head, LINE, Tail},
    sync::{AtomicU32, AtomicU64, CachePadded},
};
use crate::{
    Status,
    provider::shm::{
        error::Violation,
        os::{Mapping, Usage, check_file_size, file_size_limit},
    },
};
use std::{
    io,
    ops::Range,
    os::fd::OwnedFd,
    sync::atomic::Ordering::{Acquire, Release},
};

pub const MAX_QUEUE_DEPTH: u32 = 1 << 14;

/// The size of a ring, less what precedes the first. `RLIMIT_FSIZE` can make it smaller.
pub const RING: usize = 1 << 20;
/// The least room for requests.
const MIN_RING: usize = 2048;

#[derive(Clone, Copy)]
pub enum Lane {
    Requests,
    Responses,
}

#[repr(C)]
pub struct Control {
    /// By lane. An idle poll reads only this line.
    pub tails: CachePadded<[Tail; 2]>,
    pub progress: CachePadded<Progress>,
    pub flags: CachePadded<Flags>,
    pub leases: CachePadded<LeaseTable>,
}

/// Words that change often and are read seldom.
#[repr(C)]
pub struct Progress {
    /// By lane: how much of the peer's rings has been consumed.
    pub heads: [Head; 2],
    /// How many receives have been published.
    pub receives: AtomicU64,
    /// How often this end has needed the peer to act even if its program calls nothing.
    pub interrupts: AtomicU64,
}

/// Words that change seldom and are read often.
#[repr(C)]
pub struct Flags {
    /// A [`ResponderState`].
    pub state: AtomicU32,
    /// A [`Wakeup`].
    pub wakeup: AtomicU32,
    pub parking: Parking,
    /// Nonzero while the program polls and the service thread checks that it goes on doing so.
    pub masked: AtomicU32,
    /// The peer's interrupts that the service thread has seen.
    pub interrupts_taken: AtomicU64,
}

/// Whether a queue pair takes requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponderState {
    Open,
    /// It has stopped, and will not answer.
    Closed,
    /// It has stopped at a request, which ends with this status.
    Refused(Status),
}

impl ResponderState {
    const ALL: [Self; 6] = [
        Self::Open,
        Self::Closed,
        Self::Refused(Status::RemoteInvalidRequest),
        Self::Refused(Status::RemoteAccess),
        Self::Refused(Status::RemoteOperation),
        Self::Refused(Status::ReceiverNotReady),
    ];

    #[inline]
    pub fn load(flags: &Flags) -> Self {
        let code = flags.state.load(Acquire) as usize;
        Self::ALL.get(code).copied().unwrap_or(Self::Closed)
    }

    pub fn store(self, flags: &Flags) {
        let code = Self::ALL.iter().position(|own| *own == self).unwrap_or(1);
        flags.state.store(code as u32, Release);
    }
}

/// What one end wants when the other makes progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wakeup {
    #[default]
    None,
    /// A look at its next poll, and a wake-up if it sleeps: there is something to complete.
    Doorbell,
    /// A look even if its program calls nothing: there is something to carry on with.
    Interrupt,
}

pub struct Rings {
    mapping: Mapping,
    /// The size of the table of lengths; a power of two.
    lengths: usize,
    requests_start: usize,
    /// Half of the mapping.
    size: usize,
}

impl Rings {
    /// The size that `RLIMIT_FSIZE` allows each ring.
    pub fn size_for(receive_depth: u32) -> io::Result<usize> {
        let allowed = file_size_limit()? / 2 / LINE * LINE;
        let size = allowed.clamp(requests_start(receive_depth) + MIN_RING, RING);
        check_file_size(2 * size).map(|()| size)
    }

    pub fn create(receive_depth: u32) -> io::Result<(Self, OwnedFd)> {
        let size = Self::size_for(receive_depth)?;
        let (mapping, descriptor) = Mapping::create(2 * size, Usage::Rings)?;
        Ok((Self::new(mapping, receive_depth, size), descriptor))
    }

    /// Maps a peer's rings, for reading only.
    pub fn adopt(descriptor: OwnedFd, receive_depth: u32, size: usize) -> io::Result<Self> {
        if receive_depth > MAX_QUEUE_DEPTH
            || !(requests_start(receive_depth) + MIN_RING..=RING).contains(&size)
            || !size.is_multiple_of(LINE)
        {
            return Err(Violation("an impossible receive depth or ring size").into());
        }
        let mapping = Mapping::adopt(descriptor, 2 * size, Usage::Rings)?;
        Ok(Self::new(mapping, receive_depth, size))
    }

    fn new(mapping: Mapping, receive_depth: u32, size: usize) -> Self {
        Self {
            mapping,
            lengths: receive_depth.next_power_of_two() as usize,
            requests_start: requests_start(receive_depth),
            size,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn maps(&self, descriptor: &OwnedFd) -> bool {
        self.mapping.maps(descriptor)
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: the mapping is large enough and page-aligned, and `Control` holds only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn tail(&self, lane: Lane) -> &Tail {
        &self.control().tails[lane as usize]
    }

    #[inline]
    pub fn head(&self, lane: Lane) -> &Head {
        &self.control().progress.heads[lane as usize]
    }

    /// The length of the receive with this serial number.
    #[inline]
    pub fn receive_length(&self, serial: u64) -> &AtomicU32 {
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
            Lane::Requests => self.requests_start..self.size,
            Lane::Responses => self.size..2 * self.size,
        }
    }

    pub fn ring_size(&self, lane: Lane) -> usize {
        self.extent(lane).len()
    }

    /// The byte at `offset` of a ring.
    #[inline]
    pub fn ring(&self, lane: Lane, offset: usize) -> *mut u8 {
        let start = self.extent(lane).start;
        self.mapping.start().wrapping_add(start + offset)
    }

    #[cfg(feature = "__testing")]
    pub fn overwrite(&self, offset: u16, bytes: &[u8]) {
        assert!(usize::from(offset) + bytes.len() <= 2 * self.size);
        // SAFETY: the bytes are in the mapping, and any value of them is valid.
        unsafe {
            crate::memory::store_shared(
                bytes.as_ptr(),
                self.mapping.start().add(offset.into()),
                bytes.len(),
            )
        };
    }

    /// Gives back the pages of an empty ring.
    pub fn release(&self, lane: Lane) {
        self.mapping.release(self.extent(lane));
    }
}

fn requests_start(receive_depth: u32) -> usize {
    let table = receive_depth.next_power_of_two() as usize * size_of::<AtomicU32>();
    size_of::<Control>() + table.next_multiple_of(align_of::<Control>())
}
