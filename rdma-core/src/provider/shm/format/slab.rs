//! One file with the rings of many queue pairs, all of which have their peers in one process. A
//! process may have only so many mappings.
//!
//! The first bytes of each slot, its front, are moved to the start of the file. Idle connections use
//! only those, and so share pages and page tables.
//!
//! No slot is used twice. Its pages are freed once both ends have let go of it, since what was sent
//! outlives its sender.

use super::RING;
use crate::page_size;
use crate::provider::{
    next_object_id,
    shm::{
        error::Violation,
        os::{Mapping, Usage},
    },
};
use serde::{Deserialize, Serialize};
use std::{
    io,
    ops::Range,
    os::fd::OwnedFd,
    sync::atomic::{AtomicU8, Ordering::SeqCst},
};

/// The bytes at the start of a slot that lie apart from the rest.
pub const FRONT: usize = 2048;
const MAX_SLOTS: u16 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Its creator never gives this to another slab.
    pub id: u64,
    pub slots: u16,
    pub slot_size: u32,
}

impl Layout {
    /// The bytes of all fronts. A single one stays in place, for the sake of `RLIMIT_FSIZE`.
    fn fronts(&self) -> usize {
        match self.slots {
            1 => 0,
            slots => usize::from(slots.next_multiple_of(2)) * FRONT,
        }
    }

    fn size(&self) -> usize {
        self.fronts() + usize::from(self.slots) * self.slot_size as usize
    }
}

/// Who uses a slot.
#[derive(Clone, Copy)]
pub enum Holder {
    Creator = 1,
    Peer = 2,
}

pub struct Slab {
    pub layout: Layout,
    mapping: Mapping,
    /// For each slot, a bit for each holder that has let go. Only the creator has these.
    released: Box<[AtomicU8]>,
}

impl Slab {
    /// How many slots of this size a file of `limit` bytes holds, but at least one.
    pub fn slots_within(limit: usize, slot_size: usize) -> u16 {
        (limit / (slot_size + 2 * FRONT)).clamp(1, MAX_SLOTS.into()) as u16
    }

    /// `slot_size` is more than [`FRONT`].
    pub fn create(slots: u16, slot_size: usize) -> io::Result<(Self, OwnedFd)> {
        let layout = Layout {
            id: next_object_id(),
            slots,
            slot_size: slot_size as u32,
        };
        let (mapping, descriptor) = Mapping::create(layout.size(), Usage::Rings)?;
        let released = (0..slots).map(|_| AtomicU8::new(0)).collect();
        Ok((
            Self {
                layout,
                mapping,
                released,
            },
            descriptor,
        ))
    }

    /// Maps a peer's slab, for reading only.
    pub fn adopt(descriptor: OwnedFd, layout: Layout) -> io::Result<Self> {
        // Without the upper bound, a few slabs could use up the address space.
        if !(1..=MAX_SLOTS).contains(&layout.slots)
            || !(FRONT + 1..=2 * RING).contains(&(layout.slot_size as usize))
        {
            return Err(Violation("an impossible layout of rings").into());
        }
        Ok(Self {
            mapping: Mapping::adopt(descriptor, layout.size(), Usage::Rings)?,
            released: Box::default(),
            layout,
        })
    }

    pub fn maps(&self, descriptor: &OwnedFd) -> bool {
        self.mapping.maps(descriptor)
    }

    /// What to add to an offset in the slot that is below [`FRONT`], and to one that is not.
    fn origins(&self, slot: u16) -> [usize; 2] {
        let slot = usize::from(slot);
        [
            slot * FRONT,
            self.layout.fronts() + slot * self.layout.slot_size as usize,
        ]
    }

    /// The same as addresses.
    pub(super) fn addresses(&self, slot: u16) -> [*mut u8; 2] {
        (self.origins(slot)).map(|origin| self.mapping.start().wrapping_add(origin))
    }

    /// Gives back the whole pages within `range` of a slot, apart from its front.
    pub(super) fn free(&self, slot: u16, range: Range<usize>) {
        let [front, origin] = self.origins(slot);
        let start = match range.start {
            ..=FRONT if front == origin => FRONT,
            // Nothing lies where the front has been moved from.
            ..=FRONT => 0,
            start => start,
        };
        self.mapping.release(origin + start..origin + range.end);
    }

    /// Frees the slot if its other holder has let go already.
    pub fn release(&self, slot: u16, holder: Holder) {
        let both = Holder::Creator as u8 | Holder::Peer as u8;
        let released = self.released.get(usize::from(slot));
        if released.is_none_or(|bits| bits.fetch_or(holder as u8, SeqCst) != both ^ holder as u8) {
            return;
        }
        self.free(slot, 0..self.layout.slot_size as usize);
        let in_page = page_size() / FRONT;
        let first = usize::from(slot) / in_page * in_page;
        let neighbours = self.released.get(first..first + in_page);
        if neighbours.is_some_and(|all| all.iter().all(|bits| bits.load(SeqCst) == both)) {
            self.mapping
                .release(first * FRONT..(first + in_page) * FRONT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_that_is_larger_than_any_honest_one_is_not_mapped() {
        for (size, is_valid) in [(2 * RING, true), (4 * RING, false)] {
            let (slab, descriptor) = Slab::create(2, size).unwrap();
            assert_eq!(Slab::adopt(descriptor, slab.layout).is_ok(), is_valid);
        }
    }

    #[test]
    fn the_slots_lie_in_the_file_without_overlap() {
        for (slots, size) in [(1, 7296), (3, 2 << 20), (MAX_SLOTS, 2 << 20)] {
            let (slab, _) = Slab::create(slots, size).unwrap();
            let parts = |[front, rest]: [usize; 2]| [(front, FRONT), (rest + FRONT, size - FRONT)];
            let mut all: Vec<_> = (0..slots)
                .flat_map(|slot| parts(slab.origins(slot)))
                .collect();
            all.sort_unstable();
            let end =
                (all.iter()).try_fold(0, |at, part| (at <= part.0).then_some(part.0 + part.1));
            assert_eq!(end, Some(slab.layout.size()));
        }
    }
}
