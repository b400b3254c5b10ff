//! Listening: holding an address against every other process, and admitting requests.

use super::{
    host,
    id::{Backlog, Event, Id, Stage},
};
use crate::{
    CmId, Mtu,
    provider::{
        next_object_id,
        shm::{
            error::Violation,
            fabric::{Acceptor, Handler, Link, Node},
            format::{Message, Request, Step},
            model::Model,
            os::{EventQueue, Received, socket},
        },
    },
};
use parking_lot::Mutex;
use std::{io, net::SocketAddr, os::fd::OwnedFd, sync::Arc};

const DEFAULT_BACKLOG: u32 = 1024;
/// How many addresses of one family can have listeners on one port.
const CLAIMS: usize = 32;

pub(super) struct Listener {
    pub(super) address: SocketAddr,
    node: Arc<Node>,
    events: Arc<EventQueue<Event>>,
    backlog: Arc<Backlog>,
}

/// Holds the address until it is dropped.
pub(super) struct Listening {
    pub(super) listener: Arc<Listener>,
    acceptor: Arc<Acceptor>,
    _claim: OwnedFd,
}

impl Listening {
    pub(super) fn new(id: &Id, mut address: SocketAddr, backlog: u32) -> io::Result<Self> {
        let (socket, _claim) = match address.port() {
            0 => bind_any_port(&id.node, &mut address)?,
            _ => bind(&id.node.model, address)?,
        };
        let room = if backlog == 0 {
            DEFAULT_BACKLOG
        } else {
            backlog
        };
        let listener = Arc::new(Listener {
            address,
            node: id.node.clone(),
            events: id.events.clone(),
            backlog: Arc::new(Backlog {
                listener: id.id,
                room: Mutex::new(Some(room)),
            }),
        });
        let handler = Arc::<Listener>::downgrade(&listener);
        Ok(Self {
            acceptor: Acceptor::open(&id.node, socket, Some(handler))?,
            listener,
            _claim,
        })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.acceptor.close();
        let Listener {
            backlog, events, ..
        } = &*self.listener;
        *backlog.room.lock() = None;
        let is_own =
            |event: &Event| matches!(event, Event::Request(to, ..) if Arc::ptr_eq(to, backlog));
        for event in events.extract(is_own) {
            if let Event::Request(_, request, _) = event {
                request.abandon(Step::NoListener);
            }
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
    let claim =
        claims
            .find(|claim| !is_taken(claim))
            .ok_or_else(|| match ip.is_unspecified() {
                true => in_use(),
                false => {
                    let reason =
                        format!("{CLAIMS} addresses listen on this port, which is the most");
                    io::Error::new(io::ErrorKind::AddrInUse, reason)
                }
            })??;
    for name in rivals.iter().copied().flat_map(names) {
        if socket::is_claimed(&name)? {
            return Err(in_use());
        }
    }
    Ok((
        socket::listen(&model.listener_name(SocketAddr::new(ip, port)))?,
        claim,
    ))
}

impl Handler for Listener {
    fn handle(&self, link: &Arc<Link>, message: Message<'_>, _: Received) -> Result<(), Violation> {
        if let Message::Cm(connection, Step::Request(request)) = message
            && !self.node.model.is_black_hole()
        {
            let mtu = Mtu::try_from(request.mtu).map_err(|_| Violation("an impossible MTU"))?;
            if let Err(answer) = self.admit(link, connection, request, mtu) {
                link.send(&Message::Cm(connection, answer), &[]);
            }
        }
        Ok(())
    }
}

impl Listener {
    /// Passes the request to the program, or gives the answer that turns it away.
    fn admit(
        &self,
        link: &Arc<Link>,
        connection: u64,
        request: Request<'_>,
        mtu: Mtu,
    ) -> Result<(), Step<'static>> {
        let (source, destination, terms) = (request.source, request.destination, request.terms);
        let unchecked = |error: io::Error| Step::Error(error.raw_os_error().unwrap_or(libc::EIO));
        if destination.port() != self.address.port()
            || !host::serving(destination.ip()).any(|ip| ip == self.address.ip())
            || !host::is_local(source.ip()).map_err(unchecked)?
            || !host::is_local(destination.ip()).map_err(unchecked)?
        {
            return Err(Step::Reject(&[]));
        }
        let mut room = self.backlog.room.lock();
        match &mut *room {
            None => return Err(Step::NoListener),
            Some(0) => return Err(Step::Busy),
            Some(room) => *room -= 1,
        }
        let id = Id::new(next_object_id(), &self.node, &self.events);
        let mut state = id.state.lock();
        (state.local, state.peer, state.mtu) = (Some(destination), Some(source), Some(mtu));
        state.stage = Stage::Requested(terms.from);
        id.join(&mut state, link.handle(false), connection);
        drop(state);
        let offer = terms.offer(id.padded(terms.data, CmId::MAX_CONNECT_DATA));
        (self.events).push(Event::Request(self.backlog.clone(), id, offer));
        Ok(())
    }
}
