//! What carries a session's requests.

use super::{
    rdma::{Rdma, Session},
    tcp::Tcp,
};
use crate::{Result, protocol::Leftover, queue_pair::Status};

#[expect(clippy::large_enum_variant, reason = "RDMA's data path stays inline")]
#[derive(Default)]
pub(super) enum Carrier {
    Rdma(Rdma),
    Tcp(Box<Tcp>),
    /// After the teardown.
    #[default]
    Released,
}

impl Carrier {
    #[inline]
    pub fn rdma(&self) -> Option<&Rdma> {
        match self {
            Self::Rdma(rdma) => Some(rdma),
            _ => None,
        }
    }

    #[inline]
    pub fn rdma_mut(&mut self) -> Option<&mut Rdma> {
        match self {
            Self::Rdma(rdma) => Some(rdma),
            _ => None,
        }
    }

    /// Posts all that is due.
    #[inline]
    pub fn post(&mut self, session: &mut Session, status: &Status, cork: bool) -> Result<Leftover> {
        match self {
            Self::Rdma(rdma) => rdma.post(session, status, cork),
            Self::Tcp(tcp) => tcp.post(session, status, cork),
            Self::Released => Ok(Leftover::default()),
        }
    }

    /// Passes on what has arrived, until `limit` bytes have been copied. Says whether the rest
    /// needs a turn that nothing else would start.
    #[inline]
    pub fn deliver(&mut self, session: &mut Session, limit: usize) -> Result<bool> {
        match self {
            Self::Rdma(rdma) => Ok(rdma.deliver(session, limit)?),
            Self::Tcp(tcp) => tcp.deliver(session, limit).map(|()| false),
            Self::Released => Ok(false),
        }
    }

    /// Whether something can be posted that a slow reader had held up.
    #[inline]
    pub fn can_refill(&self, session: &Session) -> bool {
        match self {
            Self::Rdma(rdma) => rdma.can_refill(session),
            _ => session.next_receive().is_some(),
        }
    }
}
