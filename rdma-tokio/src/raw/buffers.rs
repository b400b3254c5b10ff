//! The buffers of a request, as the device sees them.

use super::Buffers;
use crate::{Error, RegisteredBuf, Result, adapter::Adapter};
use rdma_core::Segment;
use smallvec::SmallVec;

pub(super) type Segments = SmallVec<[Segment; 4]>;

/// What the device does with a request's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// It reads their contents.
    Source,
    /// It overwrites them, up to their capacity.
    Sink,
}

/// Describes `buffers` in at most `limit` segments, none of them empty.
pub(super) fn segments(
    adapter: &Adapter,
    buffers: &[RegisteredBuf],
    usage: Use,
    limit: u32,
) -> Result<Segments> {
    let mut segments = Segments::new();
    for buffer in buffers {
        let Some(lease) = buffer.lease().filter(|lease| adapter.pool.has_lent(lease)) else {
            return Err(Error::invalid(format!(
                "a buffer is not registered with {} on this endpoint; take it from this port",
                adapter.device().name()
            )));
        };
        let length = match usage {
            Use::Source => buffer.len(),
            Use::Sink => buffer.capacity(),
        };
        segments.extend((length > 0).then(|| lease.segment(0, length)));
    }
    if segments.len() > limit as usize {
        return Err(Error::invalid(format!(
            "a request has {} buffers, and its queue takes {limit}; see the settings send_segments \
             and recv_segments",
            segments.len()
        )));
    }
    Ok(segments)
}

pub(super) fn total(segments: &[Segment]) -> u64 {
    segments.iter().map(|part| u64::from(part.length)).sum()
}

/// Records that the device has put `length` bytes in `buffers`, filling each in turn.
pub(super) fn set_filled(buffers: &mut [RegisteredBuf], mut length: usize) {
    for buffer in buffers {
        buffer.set_length(length);
        length -= buffer.len();
    }
}

impl From<RegisteredBuf> for Buffers {
    fn from(buffer: RegisteredBuf) -> Self {
        vec![buffer]
    }
}
