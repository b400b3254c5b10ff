//! The program's handle of a queue pair, and the other ways in: polls and messages.

use super::{
    shared_queue::SharedQueue,
    state::{Engine, Failure, Phase, Qp, Target},
};
use crate::{
    BriefMutex, Capacity, LinkSettings, Peer, QueuePairType, ReceiveRequest, Route, SendRequest,
    error::invalid,
    provider::{
        QueuePairOps, QueuePairSpec, Refusal, own,
        shm::{
            cq::{CompletionQueue, Polled},
            error::{Violation, check_port, check_same, opaque_debug, unsupported, within},
            fabric::{Context, Handler, Link},
            format::Message,
            memory::{KeyTable, Occasion},
            model::{Counted, Object},
            os::Received,
        },
    },
};
use std::{io, sync::Arc};

pub struct QueuePair {
    pub pair: Arc<Qp>,
    capacity: Capacity,
    _counted: Counted,
}

opaque_debug!(QueuePair);

impl QueuePair {
    pub fn new(
        context: &Arc<Context>,
        keys: &Arc<KeyTable>,
        spec: &QueuePairSpec<'_>,
    ) -> io::Result<Self> {
        let node = &context.node;
        let (model, limits) = (&node.model, &node.model.attributes);
        let queue = &own::<CompletionQueue>(spec.completions)?.queue;
        check_same(context, &queue.context)?;
        let shared = spec.shared.map(|shared| own::<SharedQueue>(shared));
        let shared = shared.transpose()?.map(|shared| shared.shared.clone());
        if let Some(shared) = &shared {
            check_same(keys, &shared.keys)?;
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
        if shared.is_some() {
            (capacity.recv_depth, capacity.recv_segments) = (0, 0);
        } else {
            within(
                "receive segments",
                capacity.recv_segments,
                limits.max_segments,
            )?;
            capacity.recv_depth = grant("receive depth", capacity.recv_depth)?;
        }

        let _counted = model.admit(Object::QueuePair)?;
        let pair = node.add_queue_pair(|number| {
            Arc::new_cyclic(|this| {
                let engine = Engine::new(this, number, spec.kind, capacity, keys, queue, shared);
                Qp {
                    number,
                    node: node.clone(),
                    queue: queue.clone(),
                    engine: BriefMutex::new(engine),
                }
            })
        })?;
        Ok(Self {
            pair,
            capacity,
            _counted,
        })
    }
}

impl Qp {
    /// Does whatever can be done now.
    pub fn progress(&self) {
        self.engine.lock().progress();
    }

    /// Publishes `bytes` as the next requests, whatever they are.
    #[cfg(feature = "__testing")]
    pub fn publish_raw(&self, bytes: &[u8]) -> bool {
        let mut engine = self.engine.lock();
        let wire = engine.wire.as_mut();
        wire.is_some_and(|wire| wire.publish_raw(bytes))
    }

    #[cfg(feature = "__testing")]
    pub fn overwrite(&self, offset: u16, bytes: &[u8]) -> bool {
        let mut engine = self.engine.lock();
        let Some(wire) = &mut engine.wire else {
            return false;
        };
        // Notifying publishes the true cursors, so that is over before they are spoilt.
        wire.publish();
        wire.own.overwrite(offset, bytes);
        wire.queue_wakeup(crate::provider::shm::format::Wakeup::Interrupt);
        wire.notify();
        true
    }
}

impl Polled for Qp {
    #[inline]
    fn visit(&self) -> usize {
        let mut engine = self.engine.lock();
        if engine.is_idle() {
            0
        } else {
            engine.progress()
        }
    }

    fn unpark(&self) -> bool {
        let mut engine = self.engine.lock();
        if let Some(rings) = engine.rings() {
            rings.control().flags.parking.unpark();
        }
        !std::mem::replace(&mut engine.watched, true)
    }

    fn park(&self) {
        let mut engine = self.engine.lock();
        engine.watched = false;
        if let Some(rings) = engine.rings() {
            rings.control().flags.parking.park();
        }
        engine.progress();
    }
}

impl Handler for Qp {
    fn handle(
        &self,
        link: &Arc<Link>,
        message: Message<'_>,
        passed: Received,
    ) -> Result<(), Violation> {
        match message {
            Message::Attach(attach) => self.attach(link, attach, passed),
            Message::Interrupt(_) => {
                self.interrupt();
                self.unmap_revoked();
            }
            Message::Mapping { key, serial, .. } => self.map_lease(link, key, serial, passed),
            Message::Datagram(datagram) => self.deliver(&datagram),
            Message::Cm(..) | Message::Release { .. } => {}
        }
        Ok(())
    }

    fn link_closed(&self, _link: &Link) {
        self.progress();
        self.unmap_revoked();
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

    fn advise_read(&self, key: u32) {
        let engine = self.pair.engine.lock();
        if let Some(wire) = &engine.wire {
            engine.offer_lease(wire, key, Occasion::Advice);
        }
    }

    unsafe fn post_send(&self, requests: &[SendRequest<'_>]) -> Result<(), Refusal> {
        self.pair.engine.lock().post_send(requests)
    }

    unsafe fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<(), Refusal> {
        self.pair.engine.lock().post_receive(requests)
    }

    fn while_unfilled(&self, receives: usize, call: &mut dyn FnMut()) {
        let engine = self.pair.engine.lock();
        if engine.receives.len() == receives && engine.responder.incoming.is_none() {
            call();
        }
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
