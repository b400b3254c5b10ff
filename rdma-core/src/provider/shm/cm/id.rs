//! An id, and what the program can ask of it.

use super::{Event, handshake::Attempt, host, listener::Listening};
use crate::{
    CmEventKind, GidEntry, GidType, LinkSettings, Mtu, PortState, Route,
    error::invalid,
    provider::{
        CmIdOps, QueuePairOps, own,
        shm::{
            device::check_same,
            faults::{Alive, Object},
            link::{Hold, Link},
            mailbox::Mailbox,
            message::{Identity, Message, Step, Terms},
            model::gid_of,
            node::Node,
            qp::{Pair, QueuePair, Target},
        },
    },
};
use parking_lot::Mutex;
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

pub(in crate::provider::shm) struct Id {
    pub(super) id: u64,
    pub(super) this: Weak<Self>,
    pub(super) node: Arc<Node>,
    pub(super) events: Arc<Mailbox<Event>>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) stage: Stage,
    pub(super) local: Option<SocketAddr>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) mtu: Option<Mtu>,
    pub(super) pair: Weak<Pair>,
    /// The link and the connection's number on it, from the request to the end.
    line: Option<(Arc<Hold>, u64)>,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    New,
    Listening {
        _address: Listening,
    },
    Resolved,
    Routed,
    Connecting(Box<Attempt>),
    /// The peer has accepted with this queue pair.
    Accepted(Identity),
    /// The peer asks with this queue pair.
    Requested(Identity),
    Accepting,
    Connected,
    Ended,
    Dropped,
}

impl State {
    pub(super) fn send(&self, step: Step<'_>) {
        if let Some((link, connection)) = &self.line
            && !link.node.model.is_black_hole()
        {
            link.send(&Message::Cm(*connection, step), &[]);
        }
    }

    pub(super) fn is_on(&self, link: &Link) -> bool {
        self.line.as_ref().is_some_and(|(own, _)| own.id == link.id)
    }

    fn out_of_turn(&self) -> io::Error {
        match self.stage {
            Stage::Ended => io::Error::new(io::ErrorKind::ConnectionAborted, "the peer has gone"),
            _ => invalid("the id is not at that step"),
        }
    }
}

impl Id {
    pub(super) fn new(id: u64, node: &Arc<Node>, events: &Arc<Mailbox<Event>>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            id,
            this: this.clone(),
            node: node.clone(),
            events: events.clone(),
            state: Mutex::default(),
        })
    }

    pub(super) fn raise(&self, kind: CmEventKind) {
        self.events.push(Event::Other(self.this.clone(), kind));
    }

    pub(super) fn is_dropped(&self) -> bool {
        matches!(self.state.lock().stage, Stage::Dropped)
    }

    pub(super) fn join(&self, state: &mut State, link: Arc<Hold>, connection: u64) {
        link.users.lock().ids.insert(connection, self.this.clone());
        state.line = Some((link, connection));
    }

    pub(super) fn leave(&self, state: &mut State) {
        if let Some((link, connection)) = state.line.take() {
            link.users.lock().ids.remove(&connection);
        }
    }

    pub(super) fn end(&self, state: &mut State, kind: CmEventKind) {
        self.leave(state);
        state.stage = Stage::Ended;
        self.raise(kind);
    }

    /// Ends whatever is going on. An unfinished handshake gets `refusal`.
    pub(super) fn abandon(&self, refusal: Step<'_>) {
        let mut state = self.state.lock();
        let stage = std::mem::replace(&mut state.stage, Stage::Dropped);
        state.send(match stage {
            Stage::Connected => Step::Disconnect,
            _ => refusal,
        });
        self.leave(&mut state);
        // A listener abandons its unread requests, which have locks of their own.
        drop(state);
    }

    fn pair_of<'a>(&self, queue_pair: &'a dyn QueuePairOps) -> io::Result<&'a Arc<Pair>> {
        let pair = &own::<QueuePair>(queue_pair)?.pair;
        check_same(&self.node, &pair.node).map(|()| pair)
    }

    /// Makes `pair` ready, towards the queue pair that the handshake named.
    fn connect_pair(
        &self,
        state: &State,
        pair: &Arc<Pair>,
        identity: Identity,
        settings: &LinkSettings,
    ) -> io::Result<()> {
        let lid = self.node.model.port.lock().lid;
        let mut route = Route::new(1, lid, Some(gid_of(identity.node)));
        let gids = self.node.model.gids(self.node.id);
        let is_source = |entry: &&GidEntry| {
            let has_address = state
                .local
                .is_some_and(|local| local.ip() == entry.gid.to_ip());
            has_address && entry.gid_type == GidType::RoceV2
        };
        let source = gids.iter().find(is_source).or(gids.first());
        route.gid_index = source.map_or(0, |entry| entry.index as u8);
        route.service_level = settings.service_level.unwrap_or(0);
        route.traffic_class = settings.traffic_class.unwrap_or(0);
        let target = Target {
            route,
            identity,
            link: state.line.as_ref().map(|(link, _)| link.clone()),
            accepted: matches!(state.stage, Stage::Requested(_)),
            managed: true,
        };
        pair.connect(target, 0, settings)?;
        pair.take_attach_error().map_or(Ok(()), Err)
    }
}

/// The program's handle.
pub(super) struct Handle {
    id: Arc<Id>,
    _alive: Alive,
}

crate::provider::shm::opaque_debug!(Handle);

impl Handle {
    pub(super) fn new(id: Arc<Id>) -> io::Result<Self> {
        let admitted = id.node.model.admit(Object::CmId);
        let _alive = admitted.inspect_err(|_| id.abandon(Step::Reject(&[])))?;
        Ok(Self { id, _alive })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.id.abandon(Step::Reject(&[]));
    }
}

impl CmIdOps for Handle {
    fn listen(&self, address: SocketAddr, backlog: u32) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::New = state.stage else {
            return Err(state.out_of_turn());
        };
        let listening = Listening::new(&self.id, host::local(address)?, backlog)?;
        state.local = Some(listening.listener.address);
        state.stage = Stage::Listening {
            _address: listening,
        };
        Ok(())
    }

    fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        _timeout: Duration,
    ) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::New = state.stage else {
            return Err(state.out_of_turn());
        };
        let mut destination = host::local(destination)?;
        destination.set_ip(host::specified(destination.ip()));
        let source = source.map(host::local).transpose()?;
        if source.is_some_and(|source| source.is_ipv4() != destination.is_ipv4()) {
            return Err(invalid("the source is of another address family"));
        }
        let port = source.map(|source| source.port()).filter(|port| *port != 0);
        let source = source.filter(|source| !source.ip().is_unspecified());
        let mut source = source.unwrap_or(destination);
        source.set_port(port.or(host::ephemeral_ports()?.next()).unwrap_or(0));
        (state.local, state.peer) = (Some(source), Some(destination));
        state.stage = Stage::Resolved;
        self.id.raise(CmEventKind::AddressResolved);
        Ok(())
    }

    fn resolve_route(&self, _link: &LinkSettings, _timeout: Duration) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::Resolved = state.stage else {
            return Err(state.out_of_turn());
        };
        let port = self.id.node.model.port.lock().clone();
        if port.state != PortState::Active {
            let reason = "the port is not active";
            return Err(io::Error::new(io::ErrorKind::NetworkDown, reason));
        }
        (state.stage, state.mtu) = (Stage::Routed, Some(port.active_mtu));
        self.id.raise(CmEventKind::RouteResolved);
        Ok(())
    }

    fn device(&self) -> Option<(String, u8)> {
        let local = self.local_addr()?;
        (!local.ip().is_unspecified()).then(|| (self.id.node.model.name.clone(), 1))
    }

    fn local_addr(&self) -> Option<SocketAddr> {
        self.id.state.lock().local
    }

    fn peer_addr(&self) -> Option<SocketAddr> {
        self.id.state.lock().peer
    }

    fn path_mtu(&self) -> Option<Mtu> {
        self.id.state.lock().mtu
    }

    fn prepare(&self, queue_pair: &dyn QueuePairOps) -> io::Result<()> {
        let (pair, state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        if state.peer.is_none() {
            return Err(state.out_of_turn());
        }
        queue_pair.initialize(1, 0)?;
        pair.await_on(None)
    }

    fn connect(
        &self,
        queue_pair: &dyn QueuePairOps,
        link: &LinkSettings,
        data: &[u8],
    ) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let Stage::Routed = state.stage else {
            return Err(state.out_of_turn());
        };
        self.id.node.check_settings(link)?;
        state.pair = Arc::downgrade(pair);
        state.stage = Stage::Connecting(Box::new(Attempt::new(pair.identity(0), link, data)));
        let dialled = self.id.dial(&mut state);
        dialled.inspect_err(|_| state.stage = Stage::Routed)
    }

    fn establish(&self, queue_pair: &dyn QueuePairOps, link: &LinkSettings) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let Stage::Accepted(peer) = state.stage else {
            return Err(state.out_of_turn());
        };
        self.id.connect_pair(&state, pair, peer, link)?;
        state.stage = Stage::Connected;
        state.send(Step::Ready);
        Ok(())
    }

    fn accept(
        &self,
        queue_pair: &dyn QueuePairOps,
        link: &LinkSettings,
        data: &[u8],
    ) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let (&Stage::Requested(peer), Some((line, _))) = (&state.stage, &state.line) else {
            return Err(state.out_of_turn());
        };
        pair.await_on(Some(line))?;
        self.id.connect_pair(&state, pair, peer, link)?;
        (state.stage, state.pair) = (Stage::Accepting, Arc::downgrade(pair));
        state.send(Step::Accept(Terms::new(pair.identity(0), link, data)));
        Ok(())
    }

    fn reject(&self, data: &[u8]) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let (Stage::Requested(_) | Stage::Accepted(_)) = state.stage else {
            return Err(state.out_of_turn());
        };
        state.send(Step::Reject(data));
        self.id.leave(&mut state);
        state.stage = Stage::Ended;
        Ok(())
    }

    fn notify_established(&self) -> io::Result<()> {
        // The last step of the handshake cannot be lost, so there is nothing to make up for.
        Ok(())
    }

    fn disconnect(&self) -> io::Result<()> {
        let mut state = self.id.state.lock();
        match state.stage {
            Stage::Ended => {}
            Stage::Accepted(_) | Stage::Accepting | Stage::Connected => {
                state.send(Step::Disconnect);
                self.id.end(&mut state, CmEventKind::Disconnected);
            }
            _ => return Err(state.out_of_turn()),
        }
        Ok(())
    }
}
