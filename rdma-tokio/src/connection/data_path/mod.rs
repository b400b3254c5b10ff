//! Hands a connection's buffers to the device, and keeps them until the device lets go.

mod chain;
mod receives;
mod sends;

pub(super) use receives::Receives;
pub(super) use sends::{Held, Pace, Sends};

use crate::{
    adapter::Adapter,
    memory::Shelf,
    protocol::{Size, Terms, sizing},
    reactor::Slot,
};
use rdma_core::QueuePair;
use std::sync::Arc;

pub(super) type Session = crate::protocol::Session<Held>;

/// The opcode of a failed completion means nothing, so the tag says which queue it is from. Its
/// other bits are the low bits of the request's sequence number.
pub(super) const RECEIVE_TAG: u32 = 1 << 31;

/// The sequence number at or after `oldest` that a send's tag stands for.
#[inline]
pub(super) fn sequence_of(tag: u32, oldest: u64) -> u64 {
    oldest + u64::from(tag.wrapping_sub(oldest as u32) & !RECEIVE_TAG)
}

/// Where work requests go.
pub(super) struct Wire {
    pub queue_pair: Arc<QueuePair>,
    pub slot: Slot,
}

/// The shelves for the two sizes of frame.
#[derive(Clone)]
pub(super) struct Shelves {
    small: Arc<Shelf>,
    large: Arc<Shelf>,
}

impl Shelves {
    pub fn new(adapter: &Adapter, terms: &Terms) -> Self {
        let capacity = |size| sizing::capacity(size, terms.buffer_size);
        let large_is_larger = capacity(Size::Large) > capacity(Size::Small);
        let large = adapter.shelf(if large_is_larger {
            Size::Large
        } else {
            Size::Small
        });
        Self {
            small: adapter.shelf(Size::Small),
            large,
        }
    }

    #[inline]
    fn of(&self, size: Size) -> &Arc<Shelf> {
        match size {
            Size::Small => &self.small,
            Size::Large => &self.large,
        }
    }
}
