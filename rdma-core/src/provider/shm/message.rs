//! What processes tell each other over a link.

use super::Violation;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// Room for the largest message, a datagram of one MTU.
pub(super) const MAX_ENCODED: usize = 4096 + 128;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message<'a> {
    /// Comes with the sender's outlet, and its doorbell's page and socket.
    Attach(Attach),
    /// Asks the service thread to look at this queue pair's rings.
    Plea(u32),
    Datagram(#[serde(borrow)] Datagram<'a>),
    /// A step of the connection with this number, which the connector chose.
    Cm(u64, #[serde(borrow)] Step<'a>),
}

/// A queue pair, as another must name it to be its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) node: u64,
    pub(super) queue_pair: u32,
    pub(super) first_packet: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Attach {
    pub(super) to: u32,
    pub(super) from: Identity,
    pub(super) reliable: bool,
    /// `None` with a shared receive queue, whose receives are not published.
    pub(super) receive_depth: Option<u32>,
    pub(super) doorbell: u64,
    pub(super) slot: u16,
    pub(super) mtu: u32,
    pub(super) rnr_timer: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Datagram<'a> {
    pub(super) to: u32,
    pub(super) queue_key: u32,
    pub(super) from: u32,
    pub(super) source_lid: u16,
    /// The source and the destination.
    pub(super) gids: Option<[[u8; 16]; 2]>,
    pub(super) traffic_class: u8,
    pub(super) immediate: Option<u32>,
    pub(super) payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Step<'a> {
    Request {
        source: SocketAddr,
        destination: SocketAddr,
        mtu: u32,
        #[serde(borrow)]
        terms: Terms<'a>,
    },
    Accept(#[serde(borrow)] Terms<'a>),
    Ready,
    Reject(&'a [u8]),
    /// The listener that this link was made to has gone.
    NoListener,
    /// The backlog is full; ask again later.
    Busy,
    Disconnect,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms<'a> {
    pub(super) from: Identity,
    pub(super) initiator_depth: u8,
    pub(super) responder_resources: u8,
    pub(super) data: &'a [u8],
}

impl<'a> Message<'a> {
    pub(super) fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        match postcard::take_from_bytes(bytes) {
            Ok((message, [])) => Ok(message),
            _ => Err(Violation("a malformed control message")),
        }
    }

    pub(super) fn encode<'b>(&self, buffer: &'b mut [u8; MAX_ENCODED]) -> Option<&'b [u8]> {
        postcard::to_slice(self, buffer).ok().map(|bytes| &*bytes)
    }
}
