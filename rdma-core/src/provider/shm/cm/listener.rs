//! Listening: holding an address against every other process, and admitting requests.

use super::{Event, Id, host, id::Stage, padded};
use crate::{
    CmId, Mtu,
    provider::{
        next_object_id,
        shm::{
            Violation,
            link::{Door, Link},
            mailbox::Mailbox,
            message::{Message, Step},
            model::Model,
            node::Node,
            socket,
        },
    },
};
use parking_lot::Mutex;
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

const DEFAULT_BACKLOG: u32 = 1024;
/// How many addresses of one family can have listeners on one port.
const CLAIMS: usize = 32;

pub(in crate::provider::shm) struct Listener {
    pub(super) id: u64,
    pub(super) address: SocketAddr,
    events: Arc<Mailbox<Event>>,
    /// How many more requests may be unread; `None` once it has closed.
    room: Mutex<Option<u32>>,
}

/// Holds the address until it is dropped.
pub(super) struct Listening {
    pub(super) listener: Arc<Listener>,
    door: Arc<Door>,
    _claim: OwnedFd,
}

pub(super) fn socket_name(model: &Model, address: IpAddr, port: u16) -> String {
    model.socket_name(format_args!("{}", SocketAddr::new(address, port)))
}

impl Listening {
    pub(super) fn new(id: &Id, mut address: SocketAddr, backlog: u32) -> io::Result<Self> {
        let (socket, _claim) = match address.port() {
            0 => bind_any_port(&id.node, &mut address)?,
            _ => bind(&id.node.model, address)?,
        };
        let listener = Arc::new(Listener {
            id: id.id,
            address,
            events: id.events.clone(),
            room: Mutex::new(Some(if backlog == 0 {
                DEFAULT_BACKLOG
            } else {
                backlog
            })),
        });
        Ok(Self {
            door: Door::open(&id.node, socket, Some(Arc::downgrade(&listener)))?,
            listener,
            _claim,
        })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.door.close();
        let listener = &self.listener;
        *listener.room.lock() = None;
        let is_own =
            |event: &Event| matches!(event, Event::Request(to, ..) if to.id == listener.id);
        for event in listener.events.extract(is_own) {
            if let Event::Request(_, request, _) = event {
                request.abandon(Step::NoListener);
            }
        }
    }
}

impl Listener {
    pub(super) fn request_was_read(&self) {
        if let Some(room) = &mut *self.room.lock() {
            *room += 1;
        }
    }
}

fn bind_any_port(node: &Node, address: &mut SocketAddr) -> io::Result<(OwnedFd, OwnedFd)> {
    for port in host::ephemeral_ports()? {
        address.set_port(port);
        match bind(&node.model, *address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound,
        }
    }
    Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
}

/// The kernel keeps equal names apart. Wildcards overlap other names, so each listener also claims
/// a name for its class of address, and then looks for claims of the classes that overlap it.
fn bind(model: &Model, address: SocketAddr) -> io::Result<(OwnedFd, OwnedFd)> {
    let (ip, port) = (address.ip(), address.port());
    let (class, rivals): (_, &[_]) = match (ip.is_ipv4(), ip.is_unspecified()) {
        (true, false) => ("v4", &["all-v4"]),
        (true, true) => ("all-v4", &["v4"]),
        (false, false) => ("v6", &["all-v6"]),
        (false, true) => ("all-v6", &["v6"]),
    };
    let names = |class: &'static str| {
        let count = if class.starts_with("all") { 1 } else { CLAIMS };
        (0..count).map(move |index| model.socket_name(format_args!("{port}/{class}/{index}")))
    };
    let in_use = || io::Error::from_raw_os_error(libc::EADDRINUSE);
    let is_taken = |claim: &io::Result<_>| matches!(claim, Err(error) if error.kind() == io::ErrorKind::AddrInUse);
    let mut claims = names(class).map(|name| socket::claim(&name));
    let claim = claims.find(|claim| !is_taken(claim)).ok_or_else(in_use)??;
    for name in rivals.iter().copied().flat_map(names) {
        if socket::is_claimed(&name)? {
            return Err(in_use());
        }
    }
    Ok((socket::listen(&socket_name(model, ip, port))?, claim))
}

pub(super) fn take_request(
    link: &Arc<Link>,
    connection: u64,
    step: Step<'_>,
) -> Result<(), Violation> {
    let answer = |step| {
        link.send(&Message::Cm(connection, step), &[]);
        Ok(())
    };
    let (
        Step::Request {
            source,
            destination,
            mtu,
            terms,
        },
        Some(listener),
    ) = (step, link.listener.as_ref().map(Weak::upgrade))
    else {
        return Err(Violation("a request where nobody ever listened"));
    };
    let Some(listener) = listener else {
        return answer(Step::NoListener);
    };
    let mtu = Mtu::try_from(mtu).map_err(|_| Violation("an impossible MTU"))?;
    let is_local = |address: SocketAddr| host::is_local(address.ip()).unwrap_or(false);
    if destination.port() != listener.address.port()
        || !host::serving(destination.ip()).any(|ip| ip == listener.address.ip())
        || !is_local(source)
        || !is_local(destination)
    {
        return answer(Step::Reject(&[]));
    }

    let mut room = listener.room.lock();
    match &mut *room {
        None => return answer(Step::NoListener),
        Some(0) => return answer(Step::Busy),
        Some(room) => *room -= 1,
    }
    let request = Id::new(next_object_id(), &link.node, &listener.events);
    let mut state = request.state.lock();
    (state.local, state.peer, state.mtu) = (Some(destination), Some(source), Some(mtu));
    state.stage = Stage::Requested(terms.from);
    request.join(&mut state, link.accepted(), connection);
    drop(state);
    let offer = terms.offer(padded(&link.node.model, terms.data, CmId::MAX_CONNECT_DATA));
    (listener.events).push(Event::Request(listener.clone(), request, offer));
    Ok(())
}
