//! What a session needs of the thing that carries its requests.

use super::{Body, Memory, Piece, Verb};
use bytes::Bytes;
use rdma_core::RemoteAddress;

/// Where a request stands in the send queue.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub sequence: u64,
    /// Every request below this has succeeded, so its buffer is free again.
    pub retired: u64,
}

/// The send buffer that a wire lacks. One that is in flight is sure to come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// A small frame may still find one.
    Large,
    Any,
}

/// How a request's bytes reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Carriage {
    /// Inside the request, which then needs no completion.
    Inline,
    InPlace,
    Copied,
}

/// A request in the chain.
pub(crate) struct Staged<H> {
    /// The bytes that it takes of its frame or its piece.
    pub length: usize,
    pub carriage: Carriage,
    /// What must be kept until it has completed.
    pub held: Option<H>,
    /// The device allows no request like it without a signal.
    pub needs_signal: bool,
}

impl<H> Staged<H> {
    pub const EMPTY: Self = Self {
        length: 0,
        carriage: Carriage::Inline,
        held: None,
        needs_signal: false,
    };

    #[inline]
    pub fn copied(&self) -> usize {
        match self.carriage {
            Carriage::InPlace => 0,
            _ => self.length,
        }
    }
}

/// Gathers requests into a chain, and posts that. It makes no choices but where bytes go.
pub(crate) trait Wire {
    type Held;
    type Error;

    /// Stages a whole data frame.
    fn stage_data(
        &mut self,
        at: Position,
        header: u32,
        body: Body<'_>,
    ) -> Result<Staged<Self::Held>, Shortage>;

    /// Opens part of a message to the peer's READs, until the second result is dropped. Without
    /// that, the message goes in frames.
    fn open_to_peer(&mut self, _part: &Bytes) -> Option<(RemoteAddress, Self::Held)> {
        None
    }

    /// Stages a control frame, which needs no buffer.
    fn stage_control(&mut self, sequence: u64, header: u32, body: &[u8]);

    /// Stages a READ, an atomic, or as much of a WRITE as there is a buffer for.
    fn stage_piece(
        &mut self,
        at: Position,
        verb: Verb,
        piece: Piece,
    ) -> Result<Staged<Self::Held>, Shortage>;

    /// Asks for the completion of the latest staged request.
    fn signal(&mut self);

    fn is_full(&self) -> bool;

    /// Posts the chain, which is not empty.
    fn post(&mut self) -> Result<(), Self::Error>;

    /// Posts a signalled bind of the window in `memory`, while the chain is empty.
    fn post_bind(&mut self, sequence: u64, memory: &Memory) -> Result<(), Self::Error>;
}
