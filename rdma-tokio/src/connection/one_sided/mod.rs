//! Reaching the peer's memory, and letting the peer reach this end's.

mod grant;
mod landing;
mod read;
mod token;
mod write;

pub use grant::Grant;
pub(super) use grant::Windows;
pub use token::{Rights, Token};

use super::{Connection, data_path::Held, state::Awaited};
use crate::{RegisteredBuf, Result};
use rdma_core::{Operation, Segment};

/// The most bytes in one work request. Each completion also tells the keepalive of the peer.
const LONGEST_PIECE: usize = 1 << 20;

impl Connection {
    /// An empty registered buffer that holds `capacity` bytes.
    ///
    /// # Errors
    /// `OutOfMemory` if the memory cannot be allocated or pinned.
    pub async fn buffer(&self, capacity: usize) -> Result<RegisteredBuf> {
        self.shared.identity.adapter.buffer(capacity).await
    }

    /// Posts a request once there is room, and gives the number to [`finish`](Self::finish) with.
    ///
    /// # Safety
    /// `held` must keep the segment, and what the operation names, alive and registered. The
    /// program must not touch the segment until `finish` has succeeded.
    async unsafe fn start(
        &self,
        operation: Operation<'_>,
        segment: Segment,
        held: Held,
    ) -> Result<u64> {
        // SAFETY: the caller's promise.
        let post =
            |state: &mut super::State| unsafe { state.post_one_sided(operation, &[segment], held) };
        self.shared.when(Awaited::OneSidedRoom, post).await
    }

    /// Waits for a request, and so for all before it.
    async fn finish(&self, sequence: u64) -> Result<()> {
        let outcome = |state: &mut super::State| match sequence < state.session.retired() {
            true => Ok(()),
            false => state.check(),
        };
        self.shared.when(Awaited::Retired(sequence), outcome).await
    }
}
