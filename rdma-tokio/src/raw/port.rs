//! A device's port, and the choice of its GID.

use super::{Address, GidType};
use crate::{
    Endpoint, Error, Mtu, RegisteredBuf, Result,
    adapter::Adapter,
    manager::{Resources, find_path},
};
use rdma_core::{Gid, GidEntry, LinkLayer, PortAttributes, Route};
use std::{
    fmt, io,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};
use tokio::net::ToSocketAddrs;

/// One port of a device, on which queue pairs, buffers and the like are created.
///
/// It is cheap to clone, and what it creates outlives it.
#[derive(Clone)]
pub struct Port(Arc<Opened>);

struct Opened {
    resources: Arc<Resources>,
    adapter: Arc<Adapter>,
    attributes: PortAttributes,
    gid: GidEntry,
    lid_offset: u8,
}

impl Port {
    /// Opens the device and port that the settings name, or else the first active one, which is
    /// `shm` on a host without adapters.
    ///
    /// Unless the settings have a [`gid_index`](crate::Config::gid_index), RoCE v2 is preferred to
    /// v1, a routable address to a link-local one, and IPv4 to IPv6.
    ///
    /// # Errors
    /// `NetworkDown` if no port is active, and `InvalidInput` for a GID index that is not in the
    /// table or a LID offset beyond the port's LMC.
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        let resources = endpoint.0.clone();
        let open = move || {
            let config = &resources.config;
            let mut failure = Error::new(io::ErrorKind::NotFound, "there is no device");
            for name in resources.device_names() {
                let active = resources.adapter(&name).and_then(|adapter| {
                    let port = adapter.active_port(config.port.map(|port| port as u8))?;
                    Ok((adapter, port.number))
                });
                match active {
                    Ok((adapter, number)) => return Self::new(resources, adapter, number, None),
                    Err(error) => failure = error,
                }
            }
            Err(failure)
        };
        endpoint.0.blocking.run(open).await
    }

    /// Opens the port that routes to `peer`, as [`Endpoint::connect`] would choose it. Its GID is
    /// that of the route's source address. Nothing connects to `peer`.
    ///
    /// # Errors
    /// `AddrNotAvailable` if no device reaches the address, or as for [`open`](Self::open).
    pub async fn toward(endpoint: &Endpoint, peer: impl ToSocketAddrs) -> Result<Self> {
        let attempt = async |peer| {
            let resources = endpoint.0.clone();
            let path = find_path(&resources, None, peer).await?;
            let source = path.id.local_addr().map(|source| source.ip());
            let open = move || Self::new(resources, path.adapter.clone(), path.port, source);
            endpoint.0.blocking.run(open).await
        };
        endpoint.0.first_that_works(peer, &attempt).await
    }

    /// It can block.
    pub(super) fn new(
        resources: Arc<Resources>,
        adapter: Arc<Adapter>,
        number: u8,
        source: Option<IpAddr>,
    ) -> Result<Self> {
        let (device, attributes) = (adapter.device(), adapter.active_port(Some(number))?);
        let name = device.name();
        let gid = match adapter.configured_gid(number)? {
            Some(configured) => configured,
            None => best_gid(device.gids(number)?, source).ok_or_else(|| {
                let message = format!("{name} port {number} has no GID; give it an address");
                Error::new(io::ErrorKind::AddrNotAvailable, message)
            })?,
        };
        let lid_offset = match attributes.link_layer {
            LinkLayer::InfiniBand => adapter.config.lid_offset,
            _ => 0,
        };
        let (lmc, last_offset) = (attributes.lmc, (1 << attributes.lmc.min(7)) - 1);
        if lid_offset > last_offset {
            return Err(Error::invalid(format!(
                "lid_offset is {lid_offset}; valid values on {name} port {number}, whose LMC is \
                 {lmc}, are 0 to {last_offset}"
            )));
        }
        let port = Self(Arc::new(Opened {
            resources,
            adapter,
            attributes,
            gid,
            lid_offset: lid_offset as u8,
        }));
        tracing::debug!(parent: &port.resources().span, ?port, "opened");
        Ok(port)
    }

    /// The device's name, such as `mlx5_0` or `shm`.
    pub fn device(&self) -> &str {
        self.adapter().device().name()
    }

    /// The port's number, from 1.
    pub fn number(&self) -> u32 {
        self.attributes().number.into()
    }

    /// The slot of its GID.
    pub fn gid_index(&self) -> u32 {
        self.0.gid.index
    }

    /// The type of its GID.
    pub fn gid_type(&self) -> GidType {
        self.0.gid.gid_type
    }

    /// The smaller of the link's MTU and the [setting](crate::Config::mtu). No datagram is longer.
    pub fn mtu(&self) -> Mtu {
        self.attributes().active_mtu.min(self.adapter().config.mtu)
    }

    /// An empty buffer that holds `capacity` bytes, for this endpoint's requests on this device.
    ///
    /// # Errors
    /// `OutOfMemory` if the memory cannot be allocated or pinned.
    pub async fn buffer(&self, capacity: usize) -> Result<RegisteredBuf> {
        self.adapter().buffer(capacity).await
    }

    pub(super) fn resources(&self) -> &Arc<Resources> {
        &self.0.resources
    }

    pub(super) fn adapter(&self) -> &Arc<Adapter> {
        &self.0.adapter
    }

    pub(super) fn attributes(&self) -> &PortAttributes {
        &self.0.attributes
    }

    /// Whether its packets are IPv4 ones.
    pub(super) fn is_ipv4(&self) -> bool {
        self.gid_type() == GidType::RoceV2 && self.0.gid.gid.to_ip().is_ipv4()
    }

    pub(super) fn address_of(&self, queue_pair: u32, first_packet: u32) -> Address {
        let port = self.attributes();
        let is_global = port.needs_gid || self.adapter().config.gid_index.is_some();
        let gid = is_global.then_some(self.0.gid.gid.0.into());
        let lid = port.lid.wrapping_add(self.0.lid_offset.into());
        Address::new(lid, gid, queue_pair, first_packet)
    }

    pub(super) fn route(&self, peer: &Address) -> Result<Route> {
        let (own, gid) = (self.0.gid, peer.gid.map(|gid| Gid(gid.octets())));
        if (peer.queue_pair | peer.first_packet) >> 24 != 0 {
            return Err(Error::invalid(format!(
                "{peer:?} is no address: queue pair and packet numbers have 24 bits"
            )));
        }
        if let Some(gid) = gid
            && own.gid_type == GidType::RoceV2
            && gid.to_ip().is_ipv4() != self.is_ipv4()
        {
            return Err(Error::invalid(format!(
                "{} port {} has {} at GID index {}, which cannot reach {gid}; choose a gid_index \
                 of that IP version",
                self.device(),
                self.number(),
                own.gid,
                own.index
            )));
        }
        let config = &self.adapter().config;
        let mut route = Route::new(self.attributes().number, peer.lid, gid);
        route.gid_index = own.index as u8;
        route.lid_offset = self.0.lid_offset;
        route.service_level = config.service_level.unwrap_or(0) as u8;
        route.traffic_class = config.traffic_class.unwrap_or(0) as u8;
        Ok(route)
    }
}

/// A route can name only the first 256 slots.
fn best_gid(table: Vec<GidEntry>, source: Option<IpAddr>) -> Option<GidEntry> {
    let usable = (table.into_iter()).filter(|entry| entry.index <= u8::MAX.into());
    usable.min_by_key(|entry| {
        let ip = entry.gid.to_ip();
        let is_link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let (is_elsewhere, is_v1) = (Some(ip) != source, entry.gid_type == GidType::RoceV1);
        (is_elsewhere, is_v1, is_link_local, ip.is_ipv6())
    })
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port")
            .field("device", &self.device())
            .field("number", &self.number())
            .field("gid", &Ipv6Addr::from(self.0.gid.gid.0))
            .field("gid_index", &self.gid_index())
            .field("gid_type", &self.gid_type())
            .finish_non_exhaustive()
    }
}
