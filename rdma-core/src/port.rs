use crate::error::{Error, invalid};
use std::{fmt, net::IpAddr, net::Ipv6Addr};

/// The largest payload of one packet: 256, 512, 1024, 2048 or 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u16);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(256);
    /// 4096 bytes.
    pub const MAX: Self = Self(4096);

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        self.0.into()
    }
}

impl TryFrom<u32> for Mtu {
    type Error = Error;

    fn try_from(bytes: u32) -> Result<Self, Error> {
        match bytes {
            256 | 512 | 1024 | 2048 | 4096 => Ok(Self(bytes as u16)),
            _ => Err(Error::new(
                format_args!("use an MTU of {bytes}"),
                invalid("valid values are 256, 512, 1024, 2048 and 4096"),
            )),
        }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up and waits for a subnet manager.
    Initializing,
    /// The subnet manager has configured the port but not activated it.
    Armed,
    /// The port carries traffic.
    Active,
}

/// What a port is cabled to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are addressed by LID.
    InfiniBand,
    /// Peers are addressed by GID.
    Ethernet,
}

/// A snapshot of one port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortAttributes {
    /// The port's number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is cabled to.
    pub link_layer: LinkLayer,
    /// The MTU of its link.
    pub active_mtu: Mtu,
    /// The base LID; 0 on Ethernet.
    pub lid: u16,
    /// The port answers to `2^lmc` LIDs from the base LID.
    pub lmc: u8,
    /// Whether every [`Route`](crate::Route) must have a GID.
    pub needs_gid: bool,
    /// The largest transfer of one work request, in bytes.
    pub max_message_size: u32,
}

/// A port's 128-bit global address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID read as an IP address, which is what it is on RoCE.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The encapsulation that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidType {
    /// InfiniBand; iWARP devices report this too.
    InfiniBand,
    /// Ethernet frames, which cannot cross a router.
    RoceV1,
    /// UDP over IP.
    RoceV2,
}

/// One used slot of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The slot. Tables have holes and change with the host's addresses.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// Its encapsulation.
    pub gid_type: GidType,
    /// The index of its network interface, or 0.
    pub interface: u32,
}
