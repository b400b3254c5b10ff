//! The slabs that the two processes of a link have shown each other.

use crate::provider::shm::{
    error::Violation,
    format::{Holder, Layout, Slab},
    os::file_size_limit,
};
use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

/// Each later slab has twice as many.
const FIRST_SLOTS: u16 = 8;

/// Slabs by their ids. The latest is kept even while nobody uses it, since more is to come of it.
#[derive(Default)]
struct Known {
    all: HashMap<u64, Weak<Slab>>,
    latest: Option<Arc<Slab>>,
}

impl Known {
    fn get(&self, id: u64) -> Option<Arc<Slab>> {
        self.all.get(&id)?.upgrade()
    }

    fn add(&mut self, slab: Slab) -> Arc<Slab> {
        let slab = self.latest.insert(Arc::new(slab)).clone();
        self.all.retain(|_, slab| slab.strong_count() > 0);
        self.all.insert(slab.layout.id, Arc::downgrade(&slab));
        slab
    }
}

#[derive(Default)]
pub struct Slabs {
    own: Known,
    /// The next slot of the latest, and its descriptor. That goes with every attachment, so that
    /// losing one does no harm.
    vacancy: Option<(u16, Arc<OwnedFd>)>,
    peers: Known,
}

impl Slabs {
    /// An unused slot of this size, and the descriptor through which the peer maps it.
    pub fn allocate(&mut self, size: usize) -> io::Result<(Arc<Slab>, u16, Arc<OwnedFd>)> {
        let (slab, slot, descriptor) = match (&self.own.latest, self.vacancy.take()) {
            (Some(slab), Some((slot, descriptor))) if slab.layout.slot_size as usize == size => {
                (slab.clone(), slot, descriptor)
            }
            (latest, _) => {
                let wished = (latest.as_ref()).map_or(FIRST_SLOTS, |slab| slab.layout.slots * 2);
                let allowed = Slab::slots_within(file_size_limit()?, size);
                // Near RLIMIT_AS, one slot may fit where many do not.
                let (slab, descriptor) =
                    Slab::create(wished.min(allowed), size).or_else(|_| Slab::create(1, size))?;
                (self.own.add(slab), 0, Arc::new(descriptor))
            }
        };
        self.vacancy = (slot + 1 < slab.layout.slots).then(|| (slot + 1, descriptor.clone()));
        Ok((slab, slot, descriptor))
    }

    /// The peer's slab, which is mapped from `descriptor` unless it is known.
    pub fn adopt(
        &mut self,
        layout: Layout,
        descriptor: io::Result<OwnedFd>,
    ) -> io::Result<Arc<Slab>> {
        match self.peers.get(layout.id) {
            Some(slab) if slab.layout == layout => Ok(slab),
            Some(_) => Err(Violation("two layouts for the same rings").into()),
            None => Ok(self.peers.add(Slab::adopt(descriptor?, layout)?)),
        }
    }

    /// The peer has let go of a slot of this end's.
    pub(super) fn release(&self, slab: u64, slot: u16) {
        if let Some(slab) = self.own.get(slab) {
            slab.release(slot, Holder::Peer);
        }
    }
}
