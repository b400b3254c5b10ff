//! Local memory that one-sided requests pass through.

use crate::{Result, adapter::Adapter, memory::Lease, protocol::Size, reactor::DropInBackground};
use rdma_core::{Access, MemoryRegion, Segment, Transport};
use std::sync::Arc;

const LONGEST_EXPOSED: usize = 256 << 10;

/// A pool buffer for up to `length` bytes. If it is not `essential`, the budget may rule it out.
pub(super) async fn bounce_buffer(
    adapter: &Adapter,
    length: usize,
    essential: bool,
) -> Result<Option<Lease>> {
    let small = adapter.shelf(Size::Small);
    let shelf = if length <= small.buffer_bytes() {
        small
    } else {
        adapter.shelf(Size::Large)
    };
    match shelf.try_take() {
        None if essential => adapter.blocking.run(move || shelf.take()).await.map(Some),
        lease => Ok(lease),
    }
}

/// Where a READ puts its bytes.
pub(super) enum Landing {
    Pooled(Lease),
    /// On iWARP the peer writes the answer, and the pool is never open to peers.
    Exposed(DropInBackground<MemoryRegion>),
}

impl Landing {
    pub fn must_be_exposed(adapter: &Adapter) -> bool {
        adapter.device().attributes().transport == Transport::Iwarp
    }

    /// Room for up to `length` bytes. If it is not `essential`, there may be none.
    pub async fn new(
        adapter: &Arc<Adapter>,
        length: usize,
        essential: bool,
    ) -> Result<Option<Self>> {
        if !Self::must_be_exposed(adapter) {
            return Ok(bounce_buffer(adapter, length, essential)
                .await?
                .map(Self::Pooled));
        }
        let (owner, access) = (adapter.clone(), Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let register = move || {
            let region =
                MemoryRegion::allocate(&owner.domain, length.min(LONGEST_EXPOSED), access)?;
            Ok(Self::Exposed(owner.blocking.guard(region)))
        };
        match adapter.blocking.run(register).await {
            Err(_) if !essential => Ok(None),
            landing => landing.map(Some),
        }
    }

    /// The first bytes, at most `length`.
    pub fn segment(&self, length: usize) -> Result<Segment> {
        match self {
            Self::Pooled(lease) => Ok(lease.segment(0, length)),
            Self::Exposed(region) => Ok(region.segment(0, length.min(region.size()) as u32)?),
        }
    }

    /// Appends the `length` bytes of a finished READ.
    pub fn append_to(&self, target: &mut Vec<u8>, length: usize) -> Result<()> {
        match self {
            Self::Pooled(lease) => target.extend_from_slice(&lease.bytes()[..length]),
            Self::Exposed(region) => {
                let start = target.len();
                target.resize(start + length, 0);
                region.copy_out(0, &mut target[start..])?;
            }
        }
        Ok(())
    }
}
