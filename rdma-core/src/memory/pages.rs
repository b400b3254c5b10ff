//! Large blocks of memory that are made to be registered.

use crate::{Error, Provider, Result};
use memmap2::{Advice, MmapMut, MmapRaw};

/// Zeroed memory on pages of its own, for [`MemoryRegion::borrow`](crate::MemoryRegion::borrow).
#[derive(Debug)]
pub struct Pages(MmapRaw);

impl Pages {
    /// Maps `length` bytes in the way that suits the devices of `providers`, on huge pages where
    /// the system has them. It can block.
    ///
    /// # Errors
    /// `OutOfMemory` if they cannot be mapped.
    pub fn new(length: usize, _providers: &[Provider]) -> Result<Self> {
        let pages = MmapMut::map_anon(length);
        let pages = pages.map_err(|cause| Error::new(format_args!("map {length} bytes"), cause))?;
        // A kernel without transparent huge pages refuses, and small pages work as well.
        let _ = pages.advise(Advice::HugePage);
        Ok(Self(pages.into()))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}
