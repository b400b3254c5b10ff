//! Registered buffers of one size, cut from blocks that are added on demand.

use super::pool::{Block, Registry};
use crate::Result;
use parking_lot::Mutex;
use rdma_core::{Segment, page_size};
use slab::Slab;
use std::{collections::BTreeSet, ptr, sync::Arc};

/// Blocks grow with the class, between these sizes, unless one buffer is larger.
const FIRST_BLOCK: usize = 272 << 10;
const FIRST_BLOCK_BUFFERS: usize = 8;
const LARGEST_BLOCK: usize = 1 << 20;
/// The unused part of the latest block is pinned too, so small buffers come in small blocks.
const MOST_BUFFERS: usize = 63;

struct CutBlock {
    block: Block,
    buffers: usize,
    free: Vec<u32>,
}

#[derive(Default)]
struct FreeList {
    blocks: Slab<CutBlock>,
    /// The blocks that have a free buffer. The lowest is used first, so that the others empty.
    with_free: BTreeSet<usize>,
    bytes: usize,
    /// A block is on its way, or the device has refused one since the last trim.
    growth_blocked: bool,
    trims: u64,
}

pub(crate) struct SizeClass {
    registry: Arc<Registry>,
    buffer_bytes: usize,
    list: Mutex<FreeList>,
}

impl SizeClass {
    pub(super) fn new(registry: Arc<Registry>, buffer_bytes: usize) -> Self {
        Self {
            registry,
            buffer_bytes,
            list: Mutex::default(),
        }
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// A buffer that the caller cannot do without, so the budget does not apply. It can block.
    pub fn take(self: &Arc<Self>) -> Result<Lease> {
        let wished = {
            let mut list = self.list.lock();
            if let Some(lease) = self.lease(&mut list) {
                return Ok(lease);
            }
            self.next_block(&list)
        };
        let smallest = self.buffer_bytes.next_multiple_of(page_size());
        // Near RLIMIT_MEMLOCK, idle blocks make way, and one buffer may fit where a block does not.
        let block = self.registry.register(wished).or_else(|_| {
            self.registry.trim();
            self.registry.register(smallest)
        })?;
        let mut list = self.list.lock();
        self.add(&mut list, block);
        Ok(self
            .lease(&mut list)
            .expect("a new block has a free buffer"))
    }

    /// A buffer if one is free.
    pub fn take_free(self: &Arc<Self>) -> Option<Lease> {
        self.lease(&mut self.list.lock())
    }

    /// A buffer if one is free. If not, the class grows in the background, within the budget.
    #[inline]
    pub fn try_take(self: &Arc<Self>) -> Option<Lease> {
        let mut list = self.list.lock();
        let lease = self.lease(&mut list);
        if lease.is_some() || list.growth_blocked {
            return lease;
        }
        let length = self.next_block(&list);
        if self.registry.budget.try_charge(length) {
            list.growth_blocked = true;
            let (class, trims) = (self.clone(), list.trims);
            drop(list);
            self.registry
                .runtime
                .spawn_blocking(move || class.grow(length, trims));
        } else {
            drop(list);
            self.registry.trim_in_background();
        }
        None
    }

    fn grow(&self, length: usize, trims: u64) {
        match self.registry.register(length) {
            Ok(mut block) => {
                block.charge = length;
                let mut list = self.list.lock();
                // After a trim, whoever asked may be gone, and nobody would trim again.
                if list.trims == trims {
                    self.add(&mut list, block);
                    list.growth_blocked = false;
                }
            }
            Err(error) => {
                tracing::debug!(%error, "the pool does not grow");
                self.registry.budget.refund(length);
            }
        }
    }

    fn next_block(&self, list: &FreeList) -> usize {
        let first = FIRST_BLOCK.min(self.buffer_bytes.saturating_mul(FIRST_BLOCK_BUFFERS));
        let buffers = (list.bytes / 4).clamp(first, LARGEST_BLOCK) / self.buffer_bytes;
        (buffers.clamp(1, MOST_BUFFERS) * self.buffer_bytes).next_multiple_of(page_size())
    }

    fn add(&self, list: &mut FreeList, block: Block) {
        let buffers = block.region.size() / self.buffer_bytes;
        list.bytes += block.region.size();
        let free = (0..buffers as u32).rev().collect();
        let index = list.blocks.insert(CutBlock {
            block,
            buffers,
            free,
        });
        list.with_free.insert(index);
    }

    #[inline]
    fn lease(self: &Arc<Self>, list: &mut FreeList) -> Option<Lease> {
        let block = *list.with_free.first()?;
        let cut = &mut list.blocks[block];
        let index = cut.free.pop()?;
        if cut.free.is_empty() {
            list.with_free.remove(&block);
        }
        let region = &cut.block.region;
        let address = region.as_ptr().expose_provenance() + index as usize * self.buffer_bytes;
        Some(Lease {
            class: self.clone(),
            address,
            key: region.local_key(),
            block,
            index,
        })
    }

    pub(super) fn trim(&self) {
        // Declared first, so that the blocks are deregistered after unlocking.
        let mut unused = Vec::new();
        let FreeList {
            blocks,
            with_free,
            bytes,
            growth_blocked,
            trims,
        } = &mut *self.list.lock();
        with_free.retain(|&index| {
            let in_use = blocks[index].free.len() < blocks[index].buffers;
            if !in_use {
                *bytes -= blocks[index].block.region.size();
                unused.push(blocks.remove(index));
            }
            in_use
        });
        *growth_blocked = false;
        *trims += 1;
    }
}

/// The sole use of one registered buffer, until this is dropped. While the device may touch the
/// buffer, whoever posted it keeps the lease and does not look inside.
pub(crate) struct Lease {
    class: Arc<SizeClass>,
    address: usize,
    key: u32,
    block: usize,
    index: u32,
}

impl Lease {
    pub(super) fn registry(&self) -> &Arc<Registry> {
        &self.class.registry
    }

    /// Up to `length` bytes from `offset`, for a work request.
    #[inline]
    pub fn segment(&self, offset: usize, length: usize) -> Segment {
        let offset = offset.min(self.size());
        let length = length.min(self.size() - offset) as u32;
        Segment {
            address: (self.address + offset) as u64,
            length,
            key: self.key,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.class.buffer_bytes
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the class keeps a block mapped while one of its buffers is leased, pages start
        // zeroed, and no other lease covers these bytes.
        unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.size())
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: as in `bytes`, and the lease is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.size()) }
    }

    /// Stores `cell` as the `index`th of the buffer, wrapping, while the device may be reading the others.
    #[inline]
    pub fn store<const N: usize>(&mut self, index: usize, cell: [u8; N]) -> Segment {
        let offset = index % (self.size() / N) * N;
        // SAFETY: the cell is within the buffer, which is borrowed exclusively.
        unsafe { ptr::with_exposed_provenance_mut::<[u8; N]>(self.address + offset).write(cell) };
        self.segment(offset, N)
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let FreeList {
            blocks, with_free, ..
        } = &mut *self.class.list.lock();
        let free = &mut blocks[self.block].free;
        if free.is_empty() {
            with_free.insert(self.block);
        }
        free.push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use crate::memory::Pool;
    use rdma_core::{Device, ProtectionDomain};

    #[test]
    fn growth_that_a_trim_overtakes_leaves_nothing_registered() {
        // With one blocking thread, background calls run in order.
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.max_blocking_threads(1).build().unwrap();
        let settle = || runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
        let domain = ProtectionDomain::new(&Device::open("shm").unwrap()).unwrap();
        let pool = Pool::new(domain, 1 << 20, runtime.handle().clone());
        let class = pool.class(4096);

        let (release, held) = std::sync::mpsc::channel::<()>();
        runtime.spawn_blocking(move || held.recv());
        assert!(class.try_take().is_none());
        pool.trim();
        drop(release);
        settle();
        assert_eq!(pool.registered_bytes(), 0);

        assert!(class.try_take().is_none());
        settle();
        assert!(class.try_take().is_some());
    }
}
