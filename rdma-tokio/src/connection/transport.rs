//! The device objects of one connection, from their creation to their destruction. Every method
//! and the destructor can block.

use super::{
    Params, Shared,
    data_path::{Receives, Sends, Session, Wire},
    one_sided::Windows,
    shared::Identity,
    state::{Buffers, Rules, State},
};
use crate::{
    Error, Result,
    adapter::{Adapter, ReadShare},
    endpoint::Roster,
    manager::Path,
    protocol::{Role, Terms, Tuning, sizing},
    reactor::{CmEvents, Reservation},
};
use rdma_core::{Capacity, CmId, LinkSettings, QueuePair, QueuePairType, Transport as Family};
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

/// What exists once both ends have agreed.
pub(super) struct Started {
    pub shared: Arc<Shared>,
    pub params: Params,
    pub local_addr: SocketAddr,
    pub windows: Arc<Windows>,
    roster_key: usize,
}

pub(crate) struct Transport {
    /// This end's bounds; on an acceptor, the agreement.
    pub terms: Terms,
    pub events: CmEvents,
    pub(super) started: Option<Started>,
    queue_pair: Option<Arc<QueuePair>>,
    reservation: Option<Reservation>,
    pub(super) id: CmId,
    requested: Capacity,
    port: u8,
    _reads: ReadShare,
    adapter: Arc<Adapter>,
    roster: Arc<Roster>,
}

impl Transport {
    /// Creates the queue pair for a path. An acceptor knows the peer's bounds, and asks for no
    /// more. On failure the path comes back, so that its request can be rejected.
    pub fn new(
        path: Path,
        peer: Option<&Terms>,
        roster: Arc<Roster>,
    ) -> Result<Self, Box<(Error, Path)>> {
        let create = || {
            let (terms, reads) = own_terms(&path)?;
            let terms = peer.map_or(terms, |peer| terms.agree(peer));
            let requested = capacity(&path.adapter, &terms)?;
            let entries = requested.send_depth + requested.recv_depth;
            let reservation = path.adapter.queues.reserve(entries)?;
            let (kind, queue) = (QueuePairType::ReliableConnected, reservation.queue());
            let queue_pair = QueuePair::new(
                &path.adapter.domain,
                kind,
                queue.completion_queue(),
                None,
                requested,
            )?;
            path.id.prepare(&queue_pair)?;
            Ok((terms, reads, requested, queue_pair, reservation))
        };
        let (terms, _reads, requested, queue_pair, reservation) = match create() {
            Ok(created) => created,
            Err(error) => return Err(Box::new((error, path))),
        };
        let Path {
            id,
            events,
            adapter,
            port,
        } = path;
        let (queue_pair, reservation) = (Some(Arc::new(queue_pair)), Some(reservation));
        let started = None;
        Ok(Self {
            terms,
            events,
            started,
            queue_pair,
            reservation,
            id,
            requested,
            port,
            _reads,
            adapter,
            roster,
        })
    }

    pub fn request(&self, user_data: &[u8]) -> Result<()> {
        let (queue_pair, _) = self.objects();
        Ok(self
            .id
            .connect(queue_pair, &self.link(), &self.terms.encode(user_data))?)
    }

    /// Finishes a connector's handshake with the acceptor's answer.
    pub fn establish(&mut self, peer: &Terms) -> Result<()> {
        self.terms = self.terms.agree(peer);
        self.start(Role::Connector)?;
        self.id.establish(self.objects().0, &self.link())?;
        self.read_back_route();
        Ok(())
    }

    pub fn accept(&mut self, user_data: &[u8]) -> Result<()> {
        self.start(Role::Acceptor)?;
        self.id.accept(
            self.objects().0,
            &self.link(),
            &self.terms.encode(user_data),
        )?;
        self.read_back_route();
        Ok(())
    }

    pub fn id(&self) -> &CmId {
        &self.id
    }

    fn objects(&self) -> (&Arc<QueuePair>, &Reservation) {
        let objects = self.queue_pair.as_ref().zip(self.reservation.as_ref());
        objects.expect("only the destructor takes them")
    }

    /// The keepalive is a READ, so the queue pair allows one even if the application may not.
    fn link(&self) -> LinkSettings {
        (self.adapter.config).link(self.terms.mtu, self.terms.read_depth.max(1))
    }

    /// Posts receives and takes completions from here on, since data can overtake the handshake.
    fn start(&mut self, role: Role) -> Result<()> {
        let (adapter, config, terms) = (&self.adapter, &self.adapter.config, self.terms);
        let (queue_pair, reservation) = self.objects();
        let (queue, slot) = (reservation.queue().clone(), reservation.slot());
        let device = adapter.device();
        let params = Params {
            device: device.name().to_owned(),
            port: self.port,
            terms,
            requested: self.requested,
            granted: queue_pair.capacity(),
            route: None,
        };
        let buffers = Buffers {
            sends: Sends::new(adapter.clone(), &params, queue.deferring_waker(slot))?,
            receives: Receives::new(adapter, &terms)?,
        };
        let tuning = Tuning {
            credit_threshold: config.credit_threshold,
            signal_interval: config.signal_interval,
        };
        let rules = Rules {
            ignore_unexpected: config.ignore_unexpected_completions,
            is_iwarp: device.attributes().transport == Family::Iwarp,
        };
        let wire = Wire {
            queue_pair: queue_pair.clone(),
            slot,
        };
        let state = State::new(Session::new(role, &terms, tuning), buffers, wire, rules);
        let unknown = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let peer_addr = self.id.peer_addr().unwrap_or(unknown);
        let identity = Identity {
            adapter: adapter.clone(),
            queue,
            slot,
            peer_addr,
            max_message_size: params.max_message_size(),
            span: tracing::info_span!("connection", peer = %peer_addr, device = device.name()),
        };
        let shared = Arc::new(Shared::new(state, identity));
        reservation.attach(shared.clone());
        self.started = Some(Started {
            shared: shared.clone(),
            params,
            local_addr: self.id.local_addr().unwrap_or(unknown),
            windows: Arc::default(),
            roster_key: self.roster.enrol(shared.clone()),
        });
        shared.update(State::post_initial_receives)
    }

    fn read_back_route(&mut self) {
        let route = self.objects().0.query().ok().map(|(route, _)| route);
        if let Some(Started { params, shared, .. }) = &mut self.started {
            params.route = route;
            tracing::debug!(parent: &shared.identity.span, ?params, "negotiated");
        }
    }
}

impl Drop for Transport {
    /// Waits for no completion: work that is posted to a failed queue pair may never give one.
    fn drop(&mut self) {
        let Some(queue_pair) = self.queue_pair.take() else {
            return;
        };
        if let Some(started) = &self.started {
            started.shared.fail_now(Error::runtime_gone());
        }
        // Both fail harmlessly if the handshake never got that far, or if the device is gone.
        let _ = queue_pair.set_error();
        let _ = self.id.disconnect();
        if let Some(started) = &self.started {
            started.windows.close_all();
        }
        let destroyed = Arc::into_inner(queue_pair).map(QueuePair::destroy);
        self.reservation = None;
        let Some(Started {
            shared, roster_key, ..
        }) = self.started.take()
        else {
            return self.adapter.pool.trim();
        };
        let buffers = shared.update(State::release);
        if let Some(Ok(())) = destroyed {
            drop(buffers);
        } else {
            tracing::warn!(?destroyed, "leaking buffers that the device may still use");
            std::mem::forget(buffers);
        }
        self.adapter.pool.trim();
        self.roster.strike(roster_key);
    }
}

/// This end's bounds on this path.
fn own_terms(path: &Path) -> Result<(Terms, ReadShare)> {
    let (adapter, config) = (&path.adapter, &path.adapter.config);
    let (device, attributes) = (adapter.device().name(), adapter.device().attributes());
    let port = adapter.active_port(Some(path.port))?;
    let wished = [config.send_depth, config.recv_depth, config.read_depth];
    let (queue_depth, entries) = (attributes.max_queue_depth, attributes.max_cq_entries);
    let [send_depth, recv_depth, read_depth] = sizing::fit_depths(wished, queue_depth, entries)
        .ok_or_else(|| {
            let message = format!("the queues of {device} are too short for a connection");
            Error::new(io::ErrorKind::Unsupported, message)
        })?;
    let reads = adapter.share_reads(read_depth);
    let largest_frame = port
        .max_message_size
        .saturating_sub(sizing::FRAME_OVERHEAD as u32);
    let terms = Terms {
        mtu: path
            .id
            .path_mtu()
            .into_iter()
            .fold(config.mtu.min(port.active_mtu), Ord::min),
        send_depth,
        recv_depth,
        buffer_size: (config.buffer_size as u32).min(largest_frame.max(sizing::MIN_BUFFER)),
        max_message_size: config.max_message_size as u32,
        read_depth: sizing::servable_reads(reads.depth.min(read_depth as u8)),
        immediate: attributes.immediate_data
            && attributes.empty_sends
            && attributes.transport != Family::Iwarp,
    };
    Ok((terms, reads))
}

fn capacity(adapter: &Adapter, terms: &Terms) -> Result<Capacity> {
    let sends = sizing::send_slots(terms.send_depth, terms.read_depth.into());
    let mut capacity = Capacity::new(sends, sizing::receive_slots(terms.recv_depth));
    (capacity.send_segments, capacity.recv_segments) = adapter.segments()?;
    capacity.inline = adapter.config.inline_limit;
    Ok(capacity)
}
