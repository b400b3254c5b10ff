//! How queue pairs name each other.

use super::{GRH_LENGTH, Port};
use crate::{Result, reactor::DropInBackground};
use rdma_core::{AddressHandle, Completion};
use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

/// What a peer needs in order to reach a queue pair. Pass it on in any way, such as over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Address {
    /// The LID, with the [offset](crate::Config::lid_offset) added; 0 on Ethernet.
    pub lid: u16,
    /// The GID, which on RoCE is an IP address. InfiniBand needs none within a subnet.
    pub gid: Option<Ipv6Addr>,
    /// The queue pair's number; 24 bits.
    pub queue_pair: u32,
    /// The sequence number of its first packet (PSN); 24 bits. Datagrams ignore it.
    pub first_packet: u32,
}

impl Address {
    /// A peer's address, from its parts. A GID of all zeros counts as none.
    pub fn new(lid: u16, gid: Option<Ipv6Addr>, queue_pair: u32, first_packet: u32) -> Self {
        Self {
            lid,
            gid: gid.filter(|gid| !gid.is_unspecified()),
            queue_pair,
            first_packet,
        }
    }

    /// The sender of a datagram that starts with `header`.
    pub(super) fn of_sender(
        completion: &Completion,
        header: &[u8; GRH_LENGTH],
        port_is_ipv4: bool,
    ) -> Self {
        // RoCE v2 puts an IPv4 header in the last 20 bytes, and leaves the others undefined.
        const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
        let is_ipv4 = header[20] == IPV4_WITHOUT_OPTIONS && (port_is_ipv4 || header[0] >> 4 != 6);
        let gid = match is_ipv4 {
            true => Ipv4Addr::from(std::array::from_fn(|at| header[32 + at])).to_ipv6_mapped(),
            false => Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| header[8 + at])),
        };
        let gid = completion.has_grh.then_some(gid);
        Self::new(completion.source_lid, gid, completion.source_queue_pair, 0)
    }
}

/// A UD queue pair to which datagrams can be sent: an address handle, from [`Port::destination`].
///
/// It is cheap to clone, and serves every UD queue pair of its port.
#[derive(Clone)]
pub struct Destination {
    pub(super) handle: Arc<DropInBackground<AddressHandle>>,
    pub(super) address: Address,
    pub(super) queue_key: u32,
}

impl Port {
    /// Resolves the way to the UD queue pair at `address`, which has this queue key.
    ///
    /// # Errors
    /// `Unsupported` on a device without UD, `InvalidInput` if this port cannot reach such an
    /// address, or the device's failure to find it.
    pub async fn destination(&self, address: Address, queue_key: u32) -> Result<Destination> {
        let (route, adapter) = (self.route(&address)?, self.adapter().clone());
        let create = move || {
            let handle = AddressHandle::new(&adapter.domain, &route)?;
            Ok(Arc::new(adapter.blocking.guard(handle)))
        };
        Ok(Destination {
            handle: self.adapter().blocking.run(create).await?,
            address,
            queue_key,
        })
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.address).finish()
    }
}
