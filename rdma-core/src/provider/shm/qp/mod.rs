//! Queue pairs.
//!
//! One [`Engine`] under one lock is the whole of a queue pair. Posts, polls and the service thread
//! all drive it the same way, through [`Engine::progress`].

mod attendance;
mod connect;
mod datagram;
mod engine;
mod memory;
mod post;
mod requester;
mod responder;
mod slots;
mod stores;
mod timing;
mod wire;

pub(super) use connect::Target;
pub(super) use post::Receive;
pub(super) use wire::{Need, Standing};

use super::{
    completion_queue::{CompletionQueue, Queue},
    device::{Domain, check_port, check_same},
    faults::{Alive, Object},
    model::within,
    node::Node,
    shared_queue::SharedQueue,
    unsupported,
};
use crate::{
    Capacity, LinkSettings, Peer, QueuePairType, ReceiveRequest, Route, SendRequest,
    error::invalid,
    provider::{QueuePairOps, QueuePairSpec, Refusal, own},
};
use engine::{Engine, Failure, Phase};
use parking_lot::Mutex;
use std::{io, sync::Arc};

/// The program's handle.
pub(super) struct QueuePair {
    pub(super) pair: Arc<Pair>,
    capacity: Capacity,
    _alive: Alive,
}

super::opaque_debug!(QueuePair);

pub(super) struct Pair {
    pub(super) number: u32,
    pub(super) node: Arc<Node>,
    pub(super) queue: Arc<Queue>,
    engine: Mutex<Engine>,
}

impl QueuePair {
    pub(super) fn new(domain: &Domain, spec: &QueuePairSpec<'_>) -> io::Result<Self> {
        let node = &domain.context.node;
        let (model, limits) = (&node.model, &node.model.attributes);
        let queue = &own::<CompletionQueue>(spec.completions)?.queue;
        check_same(&domain.context, &queue.context)?;
        let shared = spec.shared.map(|shared| own::<SharedQueue>(shared));
        let pool = shared.transpose()?.map(|shared| shared.pool.clone());
        if let Some(pool) = &pool {
            check_same(&domain.keys, &pool.keys)?;
            if spec.kind == QueuePairType::UnreliableConnected {
                return Err(invalid("only RC and UD can share a receive queue"));
            }
        }
        if spec.kind != QueuePairType::ReliableConnected && !limits.unreliable_transports {
            return Err(unsupported("UC or UD queue pairs"));
        }

        let mut capacity = spec.capacity;
        within("inline size", capacity.inline, model.max_inline)?;
        within("send segments", capacity.send_segments, limits.max_segments)?;
        let grant = |what, depth| model.grant(what, depth, limits.max_queue_depth);
        capacity.send_depth = grant("send depth", capacity.send_depth)?;
        if pool.is_some() {
            (capacity.recv_depth, capacity.recv_segments) = (0, 0);
        } else {
            within(
                "receive segments",
                capacity.recv_segments,
                limits.max_segments,
            )?;
            capacity.recv_depth = grant("receive depth", capacity.recv_depth)?;
        }

        let _alive = model.admit(Object::QueuePair)?;
        let mut pairs = node.queue_pairs.lock();
        if pairs.by_number.len() >= limits.max_queue_pairs as usize {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let number = pairs.unused_number();
        let pair = Arc::new_cyclic(|this| {
            let engine = Engine::new(this, number, spec.kind, capacity, domain, queue, pool);
            Pair {
                number,
                node: node.clone(),
                queue: queue.clone(),
                engine: Mutex::new(engine),
            }
        });
        pairs.by_number.insert(number, pair.clone());
        Ok(Self {
            pair,
            capacity,
            _alive,
        })
    }
}

impl Pair {
    /// Does whatever can be done now.
    pub(super) fn progress(&self) {
        self.engine.lock().progress();
    }

    /// The same for a poll, which learns whether anything was going on.
    #[inline]
    pub(super) fn visit(&self) -> bool {
        let mut engine = self.engine.lock();
        !engine.is_idle() && engine.progress()
    }

    /// Says whether it was parked.
    pub(super) fn unpark(&self) -> bool {
        let mut engine = self.engine.lock();
        if let Some(outlet) = engine.outlet() {
            outlet.control().flags.parking.unpark();
        }
        !std::mem::replace(&mut engine.watched, true)
    }

    pub(super) fn park(&self) {
        let mut engine = self.engine.lock();
        engine.watched = false;
        if let Some(outlet) = engine.outlet() {
            outlet.control().flags.parking.park();
        }
        engine.progress();
    }

    /// Publishes `bytes` as the next requests, whatever they are.
    #[cfg(feature = "__testing")]
    pub(super) fn publish_raw(&self, bytes: &[u8]) -> bool {
        let mut engine = self.engine.lock();
        let wire = engine.wire.as_mut();
        wire.is_some_and(|wire| wire.publish_raw(bytes))
    }

    #[cfg(feature = "__testing")]
    pub(super) fn overwrite(&self, offset: u16, bytes: &[u8]) -> bool {
        let mut engine = self.engine.lock();
        let Some(wire) = &mut engine.wire else {
            return false;
        };
        // Settling publishes the true cursors, so that is over before they are spoilt.
        wire.publish();
        wire.own.overwrite(offset, bytes);
        wire.owe(Need::Action);
        wire.settle();
        true
    }
}

impl QueuePairOps for QueuePair {
    fn number(&self) -> u32 {
        self.pair.number
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn initialize(&self, port: u8, queue_key: u32) -> io::Result<()> {
        check_port(port)?;
        let mut engine = self.pair.engine.lock();
        if engine.phase != Phase::Initialized {
            engine.expect(Phase::Reset)?;
        }
        (engine.phase, engine.queue_key) = (Phase::Initialized, queue_key);
        Ok(())
    }

    fn connect(&self, peer: &Peer, first_packet: u32, link: &LinkSettings) -> io::Result<()> {
        let target = Target::of_peer(&self.pair.node, peer)?;
        self.pair.connect(target, first_packet, link)
    }

    fn activate(&self, _first_packet: u32) -> io::Result<()> {
        let mut engine = self.pair.engine.lock();
        engine.expect(Phase::Initialized)?;
        if engine.kind != QueuePairType::UnreliableDatagram {
            return Err(invalid("RC and UC queue pairs need a peer"));
        }
        engine.phase = Phase::Ready;
        Ok(())
    }

    fn query(&self) -> io::Result<(Route, LinkSettings)> {
        let engine = self.pair.engine.lock();
        let path = engine.path.as_ref();
        let path = path.ok_or_else(|| invalid("it is not connected"))?;
        Ok((path.target.route, engine.settings))
    }

    fn set_error(&self) -> io::Result<()> {
        self.pair.engine.lock().fail(Failure::Asked);
        Ok(())
    }

    unsafe fn post_send(&self, requests: &[SendRequest<'_>]) -> Result<(), Refusal> {
        self.pair.engine.lock().post_send(requests)
    }

    unsafe fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<(), Refusal> {
        self.pair.engine.lock().post_receive(requests)
    }

    fn destroy(&mut self) -> io::Result<()> {
        self.pair.destroy();
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.pair.destroy();
    }
}
