//! Finds out whether a silent peer is still there. Its device answers, whatever its program does.

use super::{Fault, Piece};
use bytes::{Buf, BufMut};
use rdma_core::RemoteAddress;

/// The body of a `Target` frame: an address and a key.
pub(crate) const TARGET_LENGTH: usize = 12;
/// The peer's runtime answers this many control frames with one of its own.
const PINGS: u8 = 2;

/// A byte of this end's that peers may READ, and into which it reads theirs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProbeByte {
    pub remote: RemoteAddress,
    pub local_key: u32,
}

pub(super) struct Keepalive {
    empty_reads: bool,
    own: Option<ProbeByte>,
    peers: Option<RemoteAddress>,
    pub target_is_due: bool,
    pub heard: bool,
    silent_looks: u8,
    pub pings_due: u8,
    pub probe_is_due: bool,
}

impl Keepalive {
    /// `own` is there if both ends have agreed on probe targets.
    pub fn new(empty_reads: bool, own: Option<ProbeByte>) -> Self {
        Self {
            empty_reads,
            own,
            peers: None,
            target_is_due: own.is_some(),
            heard: true,
            silent_looks: 0,
            pings_due: 0,
            probe_is_due: false,
        }
    }

    /// Looks for a sign since the last look. One silent look asks for one, and three end the wait.
    ///
    /// Where an empty READ can reset a peer that is busy sending, and the peer has named no target,
    /// its runtime is asked first. If that does not answer, it is not sending either.
    pub fn look(&mut self) -> bool {
        self.silent_looks = match std::mem::take(&mut self.heard) {
            true => 0,
            false => self.silent_looks.saturating_add(1),
        };
        match (self.silent_looks, self.empty_reads || self.peers.is_some()) {
            (1, false) => self.ping(),
            (1, true) | (2, false) => self.probe_is_due = true,
            _ => {}
        }
        self.silent_looks < 3
    }

    /// Has the peer's runtime send a frame.
    pub fn ping(&mut self) {
        self.pings_due = PINGS;
    }

    pub fn is_suspicious(&self) -> bool {
        self.silent_looks > 0
    }

    /// The READ that asks for a sign.
    pub fn probe(&self) -> Piece {
        let read = |(own, remote): (ProbeByte, _)| Piece {
            remote,
            address: own.remote.address,
            length: 1,
            key: Some(own.local_key),
        };
        self.own.zip(self.peers).map(read).unwrap_or_default()
    }

    pub fn target(&self) -> [u8; TARGET_LENGTH] {
        let (mut body, own) = (
            [0; TARGET_LENGTH],
            self.own.map(|own| own.remote).unwrap_or_default(),
        );
        let mut fields = &mut body[..];
        fields.put_u64(own.address);
        fields.put_u32(own.key);
        body
    }

    pub fn handle_target(&mut self, mut body: &[u8]) -> Result<(), Fault> {
        if self.own.is_none() {
            return Err(super::header::UNKNOWN_KIND);
        }
        if body.len() != TARGET_LENGTH {
            return Err(Fault::Violation("a probe target of another length"));
        }
        self.peers = Some(RemoteAddress {
            address: body.get_u64(),
            key: body.get_u32(),
        });
        Ok(())
    }
}
