//! Holds one port on every provider that serves an address, and on TCP if that is wanted.

use super::{Resources, path::check_scope, resources::no_verbs, tcp};
use crate::{Error, Result, reactor::CmEvents};
use rdma_core::{CmId, Provider};
use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

/// Tries for a port that is free on all providers.
const FREE_PORT_TRIES: usize = 64;
/// Requests that may wait unread, however small the backlog. One more is refused with no reason,
/// whereas a listener that reads it can ask its peer to try again.
pub(super) const LEAST_UNREAD: u32 = 1024;

pub(super) struct Bound {
    pub ids: Vec<CmId>,
    pub events: Vec<CmEvents>,
    pub tcp: Option<(tcp::Port, tcp::Callers)>,
    pub address: SocketAddr,
}

/// It can block.
pub(super) fn bind(resources: &Resources, address: SocketAddr, with_tcp: bool) -> Result<Bound> {
    let taken = |error: &Error| address.port() == 0 && error.kind() == io::ErrorKind::AddrInUse;
    check_scope(address)?;
    for _ in 1..FREE_PORT_TRIES {
        match bind_all(resources, address, with_tcp) {
            Err(error) if taken(&error) => {}
            outcome => return outcome,
        }
    }
    bind_all(resources, address, with_tcp)
}

fn bind_all(resources: &Resources, address: SocketAddr, with_tcp: bool) -> Result<Bound> {
    let mut bound = Bound {
        ids: Vec::new(),
        events: Vec::new(),
        tcp: None,
        address,
    };
    let mut unserved = resources.config.is_tcp_only().then(no_verbs);
    // As with TCP, `[::]` takes IPv4 too.
    let also_v4 = (address.ip() == Ipv6Addr::UNSPECIFIED).then_some(Ipv4Addr::UNSPECIFIED.into());
    let ips = [Some(address.ip()), also_v4].into_iter().flatten();
    for (ip, provider) in ips.flat_map(|ip| resources.providers().iter().map(move |one| (ip, one)))
    {
        let mut next = bound.address;
        next.set_ip(ip);
        match bind_one(resources, provider, next) {
            Ok((id, events)) => {
                bound
                    .address
                    .set_port(id.local_addr().unwrap_or(address).port());
                bound.ids.push(id);
                bound.events.push(events);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => unserved = Some(error),
            Err(error) => return Err(error),
        }
    }
    if with_tcp {
        let (port, _) = bound.tcp.insert(tcp::listen(resources, bound.address)?);
        if bound.ids.is_empty() {
            bound.address.set_port(port.number);
        }
        return Ok(bound);
    }
    unserved
        .filter(|_| bound.ids.is_empty())
        .map_or(Ok(bound), Err)
}

fn bind_one(
    resources: &Resources,
    provider: &Provider,
    address: SocketAddr,
) -> Result<(CmId, CmEvents)> {
    let unserved = |reason: String| {
        Error::new(
            io::ErrorKind::AddrNotAvailable,
            format!("cannot listen on {address}: {reason}"),
        )
    };
    if address.ip().is_loopback() && !provider.may_reach(address.ip()) {
        let advice = "adapters have no loopback address; use the adapter's own, or 0.0.0.0";
        return Err(unserved(advice.to_owned()));
    }
    let backlog = resources.config.backlog.max(LEAST_UNREAD);
    let (id, events) = resources
        .router(provider)?
        .create_listening_id(backlog as usize + 1)?;
    match id.listen(address, backlog) {
        Err(error) if is_taken(resources, provider, address, &error) => {
            let message = format!("cannot listen on {address}: the address is already in use");
            return Err(Error::new(io::ErrorKind::AddrInUse, message));
        }
        listening => listening?,
    }
    match id.device().filter(|_| !address.ip().is_unspecified()) {
        Some((device, port)) if !resources.allows(&device, port) => Err(unserved(format!(
            "it belongs to {device} port {port}, which the settings rule out"
        ))),
        _ => Ok((id, events)),
    }
}

/// If either holder of a port has a wildcard address, the kernel reports the clash as it does an
/// address that no device serves. Only the latter fails with a free port too.
fn is_taken(
    resources: &Resources,
    provider: &Provider,
    mut address: SocketAddr,
    error: &rdma_core::Error,
) -> bool {
    let is_ambiguous = error.kind() == io::ErrorKind::AddrNotAvailable && address.port() != 0;
    address.set_port(0);
    is_ambiguous && bind_one(resources, provider, address).is_ok()
}

/// The devices on which `ids` take requests now, adapters first. It can block.
pub(super) fn served_devices(
    resources: &Resources,
    ids: &[CmId],
    address: SocketAddr,
) -> Vec<String> {
    match address.ip().is_unspecified() {
        true => resources.device_names(),
        false => ids.iter().filter_map(|id| Some(id.device()?.0)).collect(),
    }
}
