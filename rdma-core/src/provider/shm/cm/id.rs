//! The state of an id, and its events.

use crate::{
    CmEventKind, GidEntry, GidType, LinkSettings, Mtu, Offer, Route,
    error::invalid,
    provider::{
        QueuePairOps, own,
        shm::{
            error::check_same,
            fabric::{Link, LinkHandle, Node},
            format::{Identity, Message, Step, gid_of},
            os::EventQueue,
            qp::{Qp, QueuePair, Target},
        },
    },
};
use parking_lot::Mutex;
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
};

pub(super) enum Event {
    Request(Arc<Backlog>, Arc<Id>, Offer),
    Other(Weak<Id>, CmEventKind),
}

/// The count of a listener's unread requests.
pub(super) struct Backlog {
    pub listener: u64,
    /// How many more there may be; `None` once the listener has closed.
    pub room: Mutex<Option<u32>>,
}

impl Backlog {
    pub(super) fn release(&self) {
        if let Some(room) = &mut *self.room.lock() {
            *room += 1;
        }
    }
}

pub(super) struct Id {
    pub(super) id: u64,
    pub(super) this: Weak<Self>,
    pub(super) node: Arc<Node>,
    pub(super) events: Arc<EventQueue<Event>>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) stage: Stage,
    pub(super) local: Option<SocketAddr>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) mtu: Option<Mtu>,
    pub(super) pair: Weak<Qp>,
    /// The link and the connection's number on it, from the request to the end.
    pub(super) line: Option<(Arc<LinkHandle>, u64)>,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    New,
    Listening,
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

/// A request that has not been answered.
pub(super) struct Attempt {
    pub from: Identity,
    pub settings: LinkSettings,
    pub data: Vec<u8>,
    pub redials: u8,
    pub repeats: u32,
}

impl Attempt {
    pub(super) fn new(from: Identity, settings: &LinkSettings, data: &[u8]) -> Self {
        Self {
            from,
            settings: *settings,
            data: data.to_vec(),
            redials: 0,
            repeats: 0,
        }
    }
}

impl State {
    pub(super) fn is_on(&self, link: &Link) -> bool {
        self.line.as_ref().is_some_and(|(own, _)| own.id == link.id)
    }

    pub(super) fn out_of_turn(&self) -> io::Error {
        match self.stage {
            Stage::Ended => {
                io::Error::new(io::ErrorKind::ConnectionReset, "the connection has ended")
            }
            _ => invalid("the id is not at that step"),
        }
    }
}

impl Id {
    pub(super) fn new(id: u64, node: &Arc<Node>, events: &Arc<EventQueue<Event>>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            id,
            this: this.clone(),
            node: node.clone(),
            events: events.clone(),
            state: Mutex::default(),
        })
    }

    pub(super) fn send(&self, state: &State, step: Step<'_>) {
        if let (Some((link, connection)), false) = (&state.line, self.node.model.is_black_hole()) {
            link.send(&Message::Cm(*connection, step), &[]);
        }
    }

    /// Private data as the device delivers it.
    pub(super) fn padded(&self, data: &[u8], field: usize) -> Vec<u8> {
        let mut data = data.to_vec();
        if self.node.model.pads_private_data {
            data.resize(field, 0);
        }
        data
    }

    pub(super) fn raise(&self, kind: CmEventKind) {
        self.events.push(Event::Other(self.this.clone(), kind));
    }

    pub(super) fn is_dropped(&self) -> bool {
        matches!(self.state.lock().stage, Stage::Dropped)
    }

    pub(super) fn join(&self, state: &mut State, link: Arc<LinkHandle>, connection: u64) {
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
        self.send(
            &state,
            match stage {
                Stage::Connected => Step::Disconnect,
                _ => refusal,
            },
        );
        self.leave(&mut state);
    }

    pub(super) fn pair_of<'a>(&self, queue_pair: &'a dyn QueuePairOps) -> io::Result<&'a Arc<Qp>> {
        let pair = &own::<QueuePair>(queue_pair)?.pair;
        check_same(&self.node, &pair.node).map(|()| pair)
    }

    /// Makes `pair` ready, towards the queue pair that the handshake named.
    pub(super) fn connect_pair(
        &self,
        state: &State,
        pair: &Arc<Qp>,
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
