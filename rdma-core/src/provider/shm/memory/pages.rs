//! Memory of the program's that lies in a file, so that a peer can be given a mapping of it.

use crate::provider::shm::{
    error::opaque_debug,
    os::{Mapping, Usage},
};
use parking_lot::RwLock;
use std::{collections::BTreeMap, io, os::fd::OwnedFd, sync::Arc};

/// By address and length.
static FILES: RwLock<BTreeMap<(u64, u64), Arc<OwnedFd>>> = RwLock::new(BTreeMap::new());

pub struct SharedPages {
    mapping: Mapping,
    extent: (u64, u64),
}

opaque_debug!(SharedPages);

impl SharedPages {
    pub fn new(length: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(length, Usage::Region)?;
        let extent = (mapping.start().addr() as u64, length as u64);
        mapping.collapse();
        FILES.write().insert(extent, Arc::new(file));
        Ok(Self { mapping, extent })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        let _file = FILES.write().remove(&self.extent);
    }
}

/// The file that holds these bytes and no others, if there is one.
pub(super) fn file_of(start: u64, length: u64) -> Option<Arc<OwnedFd>> {
    FILES.read().get(&(start, length)).cloned()
}
