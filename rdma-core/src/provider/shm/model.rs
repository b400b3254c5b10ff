//! What kind of adapter the device presents itself as.

use super::{faults::Faults, node::Running};
use crate::{
    DeviceAttributes, Gid, GidEntry, GidType, LinkLayer, Mtu, PortAttributes, PortState, Transport,
};
use parking_lot::Mutex;
use std::sync::{Arc, Weak};

pub(super) const MAX_QUEUE_DEPTH: u32 = 1 << 14;
pub(super) const MAX_MESSAGE: u32 = 1 << 30;
pub(super) const SOURCE_KEY: u32 = 0x100;

/// The first half of a GID whose second half is the identity of a node.
const GID_PREFIX: [u8; 8] = *b"\xfd\0shm\0\0\0";

pub(super) struct Model {
    pub(super) name: String,
    /// Devices reach those with the same fabric, which is part of every socket's name.
    pub(super) fabric: String,
    pub(super) attributes: DeviceAttributes,
    pub(super) port: Mutex<PortAttributes>,
    /// Replaces the table whose one entry names the node.
    pub(super) gids: Option<Vec<GidEntry>>,
    pub(super) max_inline: u32,
    /// With a value, sizes are rounded up to a power of two that is at least this.
    pub(super) round_from: Option<u32>,
    pub(super) faults: Option<Arc<Faults>>,
    pub(super) running: Mutex<Weak<Running>>,
}

super::opaque_debug!(Model);

impl Model {
    pub(super) fn standard() -> Self {
        let attributes = DeviceAttributes {
            transport: Transport::InfiniBand,
            ports: 1,
            completion_vectors: 1,
            max_queue_pairs: 1 << 16,
            max_queue_depth: MAX_QUEUE_DEPTH,
            max_segments: 16,
            max_cq_entries: 1 << 22,
            max_unsignaled_length: u32::MAX,
            max_srq_depth: MAX_QUEUE_DEPTH,
            max_initiator_depth: 16,
            max_responder_resources: 16,
            total_responder_resources: 16 << 16,
            immediate_data: true,
            empty_sends: true,
            empty_reads: true,
            acknowledged_sends: true,
            reads_need_remote_write: false,
            last_receive_event: true,
            binds_need_idle_queue: false,
            detects_peer_loss: true,
            atomics: true,
            memory_windows: true,
            unreliable_transports: true,
            pins_memory: false,
            source_key: Some(SOURCE_KEY),
        };
        let port = PortAttributes {
            number: 1,
            state: PortState::Active,
            link_layer: LinkLayer::Ethernet,
            active_mtu: Mtu::MAX,
            lid: 0,
            lmc: 0,
            needs_gid: true,
            max_message_size: MAX_MESSAGE,
        };
        Self {
            name: "shm".into(),
            fabric: "shm".into(),
            attributes,
            port: Mutex::new(port),
            gids: None,
            max_inline: 256,
            round_from: None,
            faults: None,
            running: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn faults(&self) -> Option<&Arc<Faults>> {
        self.faults.as_ref().filter(|_| cfg!(feature = "__testing"))
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.attributes.transport == Transport::Iwarp
    }

    /// The size granted for `requested`, which must not exceed `limit`.
    pub(super) fn grant(&self, what: &str, requested: u32, limit: u32) -> std::io::Result<u32> {
        within(what, requested, limit)?;
        Ok(match self.round_from {
            Some(least) => requested.max(least).next_power_of_two().min(limit),
            None => requested,
        })
    }

    pub(super) fn gids(&self, node: u64) -> Vec<GidEntry> {
        self.gids.clone().unwrap_or_else(|| {
            vec![GidEntry {
                index: 0,
                gid: gid_of(node),
                // It is not an IP address, as a RoCE one would be.
                gid_type: GidType::InfiniBand,
                interface: 0,
            }]
        })
    }

    /// The name of an abstract socket. The number is the version of everything that processes share.
    pub(super) fn socket_name(&self, what: std::fmt::Arguments<'_>) -> String {
        format!("rdma-tokio/1/{}/{what}", self.fabric)
    }
}

pub(super) fn within(what: &str, value: u32, limit: u32) -> std::io::Result<()> {
    if value > limit {
        let reason = format!("{what} {value} exceeds the limit of {limit}");
        return Err(crate::error::invalid(reason));
    }
    Ok(())
}

pub(super) fn gid_of(node: u64) -> Gid {
    let prefix = u128::from(u64::from_be_bytes(GID_PREFIX));
    Gid((prefix << 64 | u128::from(node)).to_be_bytes())
}

pub(super) fn node_of(gid: Gid) -> Option<u64> {
    let identity = gid.0.strip_prefix(&GID_PREFIX)?;
    Some(u64::from_be_bytes(identity.try_into().ok()?))
}
