//! Memory that peers reach by address and key.

use super::{Port, RemoteAddress};
use crate::{
    BufferError, Error, Result, Rights,
    reactor::{Blocking, DropInBackground},
};
use parking_lot::Mutex;
use rdma_core::{Access, MemoryRegion};
use std::{fmt, io, sync::Arc};

/// Memory that peers can READ, WRITE or run atomics on, from [`Port::expose`].
///
/// A peer's device may use the memory at any moment, so it can only be copied in and out until it
/// is revoked. Dropping it revokes it in the background.
pub struct Region {
    region: DropInBackground<MemoryRegion>,
    blocking: Blocking,
}

impl Port {
    /// Registers `memory` with these rights. They go to every peer of this endpoint on this device
    /// that learns or guesses the key, those of its connections included.
    ///
    /// # Errors
    /// The memory comes back with the error: `InvalidInput` if it is empty, `Unsupported` for
    /// atomics on a device without them, and `OutOfMemory` if it cannot be pinned.
    ///
    /// # Cancel safety
    /// Dropping the future frees the memory.
    pub async fn expose(
        &self,
        memory: Vec<u8>,
        rights: Rights,
    ) -> Result<Region, BufferError<Vec<u8>>> {
        let (adapter, blocking) = (self.adapter().clone(), &self.adapter().blocking);
        if rights.contains(Rights::ATOMIC) && !adapter.device().attributes().atomics {
            let message = format!("{} has no atomics", self.device());
            let error = Error::new(io::ErrorKind::Unsupported, message);
            return Err(BufferError::new(error, memory));
        }
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, rights.contains(Rights::READ));
        access.set(Access::REMOTE_WRITE, rights.contains(Rights::WRITE));
        access.set(Access::REMOTE_ATOMIC, rights.contains(Rights::ATOMIC));
        access.set(Access::LOCAL_WRITE, !Rights::READ.contains(rights));
        let memory = Arc::new(Mutex::new(memory));
        let lent = memory.clone();
        let registered = blocking.run(move || {
            let bytes = std::mem::take(&mut *lent.lock());
            match MemoryRegion::register(&adapter.domain, bytes, access) {
                Ok(region) => Ok(Region {
                    region: adapter.blocking.guard(region),
                    blocking: adapter.blocking.clone(),
                }),
                Err((error, bytes)) => {
                    *lent.lock() = bytes;
                    Err(error.into())
                }
            }
        });
        (registered.await)
            .map_err(|error| BufferError::new(error, std::mem::take(&mut *memory.lock())))
    }
}

impl Region {
    /// The address of its first byte and its key, for a peer's [`Operation`](super::Operation).
    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress {
            address: self.region.as_ptr().addr() as u64,
            key: self.region.remote_key(),
        }
    }

    /// Copies `source` to `offset`. Aligned 8-byte words are stored whole.
    ///
    /// # Errors
    /// `InvalidInput` if the range is outside the memory.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        Ok(self.region.copy_in(offset, source)?)
    }

    /// Fills `target` from `offset`. Aligned 8-byte words are loaded whole.
    ///
    /// # Errors
    /// `InvalidInput` if the range is outside the memory.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        Ok(self.region.copy_out(offset, target)?)
    }

    /// Ends all access, and returns the memory. A peer that uses the key afterwards ends the queue
    /// pair through which it does.
    ///
    /// # Errors
    /// If the device does not let go of the memory, which is then leaked.
    ///
    /// # Cancel safety
    /// Dropping the future revokes the region and frees the memory.
    pub async fn revoke(self) -> Result<Vec<u8>> {
        let Self { region, blocking } = self;
        let deregister = move || Ok(region.into_inner().deregister()?);
        blocking.run(deregister).await
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("size", &self.region.size())
            .finish_non_exhaustive()
    }
}
