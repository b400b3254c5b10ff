//! What the connection manager's events mean for a queue pair.

use super::peer_gone;
use crate::{Error, Result, adapter::Adapter, reactor::CmEvents};
use rdma_core::{CmEventKind, CmId};
use std::{io, sync::Arc};

/// A connection manager id that is tied to a device.
pub(crate) struct Path {
    pub id: CmId,
    pub events: CmEvents,
    pub adapter: Arc<Adapter>,
    pub port: u8,
}

/// Resolves when the peer confirms the handshake, which only an acceptor sees, and only once.
/// Otherwise it ends with the connection, and gives the cause.
pub(crate) async fn established(events: &mut CmEvents) -> Result<()> {
    loop {
        match events.next().await? {
            CmEventKind::Established => return Ok(()),
            CmEventKind::Disconnected | CmEventKind::Rejected(_) => return Err(peer_gone()),
            end @ (CmEventKind::Failed(_) | CmEventKind::DeviceRemoved) => {
                return Err(unexpected(end));
            }
            _ => {}
        }
    }
}

impl CmEvents {
    /// Resolves with the cause of the connection's end.
    pub async fn disconnected(&mut self) -> Error {
        loop {
            if let Err(cause) = established(self).await {
                return cause;
            }
        }
    }
}

/// The error for an event that ends a handshake.
pub(crate) fn unexpected(event: CmEventKind) -> Error {
    match event {
        CmEventKind::Failed(error) => error.into(),
        CmEventKind::DeviceRemoved => {
            Error::new(io::ErrorKind::NetworkDown, "the device was removed")
        }
        _ => Error::new(
            io::ErrorKind::ConnectionReset,
            "the peer broke off the handshake",
        ),
    }
}
