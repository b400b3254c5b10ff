//! Joining two queue pairs, and taking one apart.
//!
//! Each end, when it connects, sends the other its outlet and its doorbell. They may do so in either
//! order. The connection manager uses the same steps, on the link of its handshake.

use super::{
    Pair, Standing,
    engine::{Engine, Failure, Phase},
    wire::{Remote, Wire},
};
use crate::{
    LinkSettings, Peer, QueuePairType, Route,
    error::invalid,
    provider::shm::{
        Violation,
        doorbell::{Button, SLOTS},
        link::{Hold, Link},
        message::{Attach, Identity, Message},
        model::within,
        node::Node,
        outlet::Outlet,
        scan::Seat,
        socket::Received,
    },
};
use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
};

/// Packet sequence numbers have 24 bits.
const PACKET_MASK: u32 = 0xff_ffff;

/// Whom a queue pair connects to.
pub(in crate::provider::shm) struct Target {
    pub(in crate::provider::shm) route: Route,
    pub(in crate::provider::shm) identity: Identity,
    /// `None` if no process has the address.
    pub(in crate::provider::shm) link: Option<Arc<Hold>>,
    /// Whether this end accepted the connection.
    pub(in crate::provider::shm) accepted: bool,
    /// Whether the connection manager made the connection, and so reports the peer's death.
    pub(in crate::provider::shm) managed: bool,
}

impl Target {
    pub(super) fn of_peer(node: &Arc<Node>, peer: &Peer) -> io::Result<Self> {
        let destination = node.resolve(&peer.route)?;
        Ok(Self {
            route: peer.route,
            identity: Identity {
                node: destination.node.unwrap_or(0),
                queue_pair: peer.queue_pair,
                first_packet: peer.first_packet & PACKET_MASK,
            },
            link: node.dial_node(destination.node)?,
            accepted: false,
            managed: false,
        })
    }
}

pub(super) struct Path {
    pub(super) target: Target,
    pub(super) outlet: Arc<Outlet>,
    pub(super) receives_published: u64,
    seat: Option<Seat>,
}

/// The peer's attachment, until it is taken up.
#[derive(Default)]
pub(super) struct Offered {
    /// The connection manager names the only link that it may come on.
    only_from: Option<u64>,
    /// The latest, or why it could not be mapped.
    latest: Option<Box<(Attach, io::Result<Remote>)>>,
}

impl Pair {
    pub(in crate::provider::shm) fn identity(&self, first_packet: u32) -> Identity {
        Identity {
            node: self.node.id,
            queue_pair: self.number,
            first_packet: first_packet & PACKET_MASK,
        }
    }

    /// Reserves an initialised RC queue pair for a handshake on `link`.
    pub(in crate::provider::shm) fn await_on(&self, link: Option<&Link>) -> io::Result<()> {
        let mut engine = self.engine.lock();
        engine.expect(Phase::Initialized)?;
        if !engine.is_reliable() {
            return Err(invalid("the connection manager needs an RC queue pair"));
        }
        engine.offered = Offered {
            // No link has the id 0.
            only_from: Some(link.map_or(0, |link| link.id)),
            latest: None,
        };
        Ok(())
    }

    pub(in crate::provider::shm) fn connect(
        self: &Arc<Self>,
        target: Target,
        first_packet: u32,
        settings: &LinkSettings,
    ) -> io::Result<()> {
        self.node.check_settings(settings)?;
        let seated = (target.link.as_ref())
            .map(|link| self.queue.scan.lock().seat(&self.queue, link.id, self))
            .transpose()?;
        let seat = seated.as_ref().map(|(seat, _)| *seat);
        let identity = self.identity(first_packet);
        let connected = (self.engine.lock()).connect(target, identity, settings, seated);
        if let (Err(_), Some(seat)) = (&connected, seat) {
            self.queue.scan.lock().unseat(&self.queue, seat);
        }
        connected
    }

    pub(in crate::provider::shm) fn attach(&self, link: &Link, attach: Attach, passed: Received) {
        if !self.engine.lock().wants(link, &attach) {
            return;
        }
        // Mapping is slow, and polls need the lock.
        let remote = map_remote(link, attach, passed);
        let mut engine = self.engine.lock();
        if engine.wants(link, &attach) {
            engine.offered.latest = Some(Box::new((attach, remote)));
            engine.take_up_offer();
        }
    }

    /// Why the peer's attachment could not be mapped, if that happened.
    pub(in crate::provider::shm) fn take_attach_error(&self) -> Option<io::Error> {
        let mut engine = self.engine.lock();
        let failed = engine.offered.latest.take_if(|offer| offer.1.is_err());
        failed?.1.err()
    }

    pub(super) fn destroy(&self) {
        let mut engine = self.engine.lock();
        match std::mem::replace(&mut engine.phase, Phase::Destroyed) {
            Phase::Destroyed => return,
            // It has closed already, perhaps with a refusal that the peer has yet to read.
            Phase::Error => {}
            _ => engine.close(Standing::Closed),
        }
        engine.cancel_alarm();
        engine.sends.clear();
        engine.receives.clear();
        let resources = engine.settings.responder_resources.into();
        // Unmapping is slow, so these are dropped outside the lock.
        let (path, _wire) = (engine.path.take(), engine.wire.take());
        let _offered = std::mem::take(&mut engine.offered);
        drop(engine);

        self.node.queue_pairs.lock().by_number.remove(&self.number);
        let Some(path) = path else { return };
        self.node.responder_resources.fetch_sub(resources, SeqCst);
        if let Some(link) = &path.target.link {
            link.users.lock().queue_pairs.remove(&self.number);
        }
        if let Some(seat) = path.seat {
            self.queue.scan.lock().unseat(&self.queue, seat);
        }
    }
}

impl Node {
    pub(in crate::provider::shm) fn check_settings(&self, link: &LinkSettings) -> io::Result<()> {
        let limits = &self.model.attributes;
        let (initiated, served) = (limits.max_initiator_depth, limits.max_responder_resources);
        for (what, value, limit) in [
            ("initiator depth", link.initiator_depth, initiated),
            ("responder resources", link.responder_resources, served),
            ("ack timeout", link.ack_timeout, 31),
            ("retry count", link.retry_count, 7),
            ("RNR retry count", link.rnr_retry_count, 7),
            ("RNR timer", link.rnr_timer, 31),
            ("service level", link.service_level.unwrap_or(0), 15),
        ] {
            within(what, value.into(), limit.into())?;
        }
        let port = self.model.port.lock().active_mtu;
        within("MTU", link.mtu.bytes(), port.bytes())
    }

    fn take_responder_resources(&self, wanted: u32) -> io::Result<()> {
        let total = self.model.attributes.total_responder_resources;
        let add = |used| Some(used + wanted).filter(|sum| *sum <= total);
        match self.responder_resources.fetch_update(SeqCst, SeqCst, add) {
            Ok(_) => Ok(()),
            Err(used) => within("the sum of responder resources", used + wanted, total),
        }
    }
}

impl Engine {
    fn connect(
        &mut self,
        target: Target,
        identity: Identity,
        settings: &LinkSettings,
        seated: Option<(Seat, [Arc<OwnedFd>; 2])>,
    ) -> io::Result<()> {
        self.expect(Phase::Initialized)?;
        if self.kind == QueuePairType::UnreliableDatagram {
            return Err(invalid("a UD queue pair has no peer"));
        }
        let (outlet, memory) = Outlet::create(self.capacity.recv_depth)?;
        let node = &self.queue.context.node;
        node.take_responder_resources(settings.responder_resources.into())?;
        let (link, to) = (target.link.clone(), target.identity.queue_pair);
        (self.phase, self.settings) = (Phase::Ready, *settings);
        self.path = Some(Path {
            target,
            outlet: Arc::new(outlet),
            receives_published: 0,
            seat: seated.as_ref().map(|(seat, _)| *seat),
        });
        (0..self.receives.len()).for_each(|index| self.publish_receive(index));

        if let (Some(link), Some((seat, [page, socket]))) = (link, seated) {
            let this = self.this.clone();
            link.users.lock().queue_pairs.insert(self.number, this);
            let attach = Attach {
                to,
                from: identity,
                reliable: self.is_reliable(),
                receive_depth: self.pool.is_none().then_some(self.capacity.recv_depth),
                doorbell: seat.doorbell,
                slot: seat.slot,
                mtu: settings.mtu.bytes(),
                rnr_timer: settings.rnr_timer,
            };
            link.send(&Message::Attach(attach), &[Arc::new(memory), page, socket]);
        }
        self.take_up_offer();
        Ok(())
    }

    fn wants(&self, link: &Link, attach: &Attach) -> bool {
        let is_peer = |path: &Path| path.target.identity == attach.from;
        self.wire.is_none()
            && matches!(self.phase, Phase::Reset | Phase::Initialized | Phase::Ready)
            && self.kind != QueuePairType::UnreliableDatagram
            && attach.reliable == self.is_reliable()
            && self.offered.only_from.is_none_or(|only| only == link.id)
            && self.path.as_ref().is_none_or(is_peer)
    }

    fn take_up_offer(&mut self) {
        let Some(path) = &self.path else { return };
        let (Some(offer), Some(link)) = (self.offered.latest.take(), &path.target.link) else {
            return;
        };
        match *offer {
            (attach, _) if attach.from != path.target.identity => {}
            (_, Ok(remote)) => {
                let mtu = self.settings.mtu.bytes();
                let wire = Wire::new(path.outlet.clone(), remote, link.clone(), mtu);
                self.wire = Some(Box::new(wire));
                self.progress();
            }
            (attach, Err(error)) => {
                tracing::debug!(%error, "cannot map the rings of a peer");
                self.offered.latest = Some(Box::new((attach, Err(error))));
                self.fail(Failure::Broken);
            }
        }
    }
}

fn map_remote(link: &Link, attach: Attach, passed: Received) -> io::Result<Remote> {
    let [memory, page, socket] = match passed.descriptors.into_inner() {
        Ok(descriptors) => descriptors,
        Err(_) if passed.lost_descriptors => {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Err(_) => return Err(Violation("the wrong number of descriptors").into()),
    };
    if usize::from(attach.slot) >= SLOTS {
        return Err(Violation("an impossible doorbell slot").into());
    }
    // Within one process both ends share a mapping, since a process may have only so many.
    let neighbour = link.node.queue_pair(attach.from.queue_pair);
    let known = neighbour.and_then(|pair| pair.engine.lock().outlet().cloned());
    let outlet = match known.filter(|outlet| outlet.maps(&memory)) {
        Some(outlet) => outlet,
        None => Arc::new(Outlet::adopt(memory, attach.receive_depth.unwrap_or(0))?),
    };
    let buttons = &mut link.users.lock().buttons;
    let button = match buttons.get(&attach.doorbell).and_then(Weak::upgrade) {
        Some(button) => button,
        None => {
            let button = Arc::new(Button::adopt(page, socket)?);
            buttons.retain(|_, button| button.strong_count() > 0);
            buttons.insert(attach.doorbell, Arc::downgrade(&button));
            button
        }
    };
    Ok(Remote {
        attach,
        outlet,
        button,
    })
}
