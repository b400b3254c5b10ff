//! What `doctor` reports about a device, as text and as JSON.

use rdma_core::{Device, GidEntry, GidType, LinkLayer, Overrides, PortState, Transport};
use serde::Serialize;
use std::{collections::BTreeMap, fmt, net::IpAddr};

/// One device.
#[derive(Debug, Serialize)]
pub struct DeviceReport {
    /// Its name.
    pub name: String,
    provider: String,
    transport: &'static str,
    /// Its ports.
    pub ports: Vec<PortReport>,
    limits: BTreeMap<&'static str, u32>,
    features: Vec<&'static str>,
    /// Each with the fault that it avoids.
    workarounds: BTreeMap<String, &'static str>,
}

/// One port of a device.
#[derive(Debug, Serialize)]
pub struct PortReport {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    #[serde(serialize_with = "serialize_state")]
    pub state: PortState,
    link_layer: &'static str,
    mtu: u32,
    lid: u16,
    /// The addresses to listen on and connect to.
    pub addresses: Vec<IpAddr>,
    gids: Vec<GidReport>,
}

#[derive(Debug, Serialize)]
struct GidReport {
    index: u32,
    gid: String,
    r#type: &'static str,
    /// Only RoCE's GIDs are IP addresses.
    address: Option<IpAddr>,
}

impl DeviceReport {
    /// Opens the device and asks it.
    pub fn query(name: &str, overrides: Overrides) -> rdma_core::Result<Self> {
        let device = Device::open_with(name, overrides)?;
        let has = device.attributes();
        let ports = (1..=has.ports).map(|port| PortReport::query(&device, port));
        let features = [
            ("immediate_data", has.immediate_data),
            ("atomics", has.atomics),
            ("memory_windows", has.memory_windows),
            ("uc_and_ud", has.unreliable_transports),
        ];
        let features = features.into_iter().filter(|(_, present)| *present);
        Ok(Self {
            name: name.to_owned(),
            provider: device.provider().name().to_owned(),
            transport: match has.transport {
                Transport::Iwarp => "iWARP",
                _ => "InfiniBand",
            },
            ports: ports.collect::<Result<_, _>>()?,
            limits: BTreeMap::from([
                ("completion_vectors", has.completion_vectors),
                ("max_cq_entries", has.max_cq_entries),
                ("max_queue_depth", has.max_queue_depth),
                ("max_queue_pairs", has.max_queue_pairs),
                ("max_read_depth", has.max_initiator_depth.into()),
                ("max_segments", has.max_segments),
                ("max_srq_depth", has.max_srq_depth),
            ]),
            features: features.map(|(feature, _)| feature).collect(),
            workarounds: (device.workarounds().into_iter())
                .map(|workaround| (workaround.name, workaround.fault))
                .collect(),
        })
    }
}

impl PortReport {
    fn query(device: &Device, number: u8) -> rdma_core::Result<Self> {
        let (port, addresses) = (device.port(number)?, device.addresses(number)?);
        Ok(Self {
            number,
            state: port.state,
            link_layer: match port.link_layer {
                LinkLayer::Ethernet => "Ethernet",
                _ => "InfiniBand",
            },
            mtu: port.active_mtu.bytes(),
            lid: port.lid,
            addresses: addresses.iter().map(|address| address.ip()).collect(),
            gids: device.gids(number)?.iter().map(GidReport::new).collect(),
        })
    }
}

impl GidReport {
    fn new(entry: &GidEntry) -> Self {
        let (r#type, address) = match entry.gid_type {
            GidType::RoceV1 => ("RoCE v1", Some(entry.gid.to_ip())),
            GidType::RoceV2 => ("RoCE v2", Some(entry.gid.to_ip())),
            _ => ("InfiniBand", None),
        };
        Self {
            index: entry.index,
            gid: entry.gid.to_string(),
            r#type,
            address,
        }
    }
}

fn state_name(state: PortState) -> String {
    format!("{state:?}").to_lowercase()
}

fn serialize_state<S: serde::Serializer>(state: &PortState, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&state_name(*state))
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: provider {}, transport {}",
            self.name, self.provider, self.transport
        )?;
        for port in &self.ports {
            write!(f, "{port}")?;
        }
        for (limit, value) in &self.limits {
            writeln!(f, "  {limit:<19} {value}")?;
        }
        if !self.features.is_empty() {
            writeln!(f, "  {:<19} {}", "features", self.features.join(", "))?;
        }
        for (name, fault) in &self.workarounds {
            writeln!(f, "  {:<19} {name}: {fault}", "workaround")?;
        }
        Ok(())
    }
}

impl fmt::Display for PortReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            number,
            link_layer,
            mtu,
            lid,
            ..
        } = self;
        let state = state_name(self.state);
        writeln!(
            f,
            "  port {number}: {state}, {link_layer}, mtu {mtu}, lid {lid}"
        )?;
        for address in &self.addresses {
            writeln!(f, "    address {address}")?;
        }
        for GidReport {
            index,
            gid,
            r#type,
            address,
        } in &self.gids
        {
            let address = address.map_or(String::new(), |address| format!(", {address}"));
            writeln!(f, "    gid {index}: {gid} ({type}{address})")?;
        }
        Ok(())
    }
}
