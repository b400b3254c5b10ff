//! The state of a queue pair, its main loop, and how it fails.

use super::{
    Need, Pair, Receive, Standing,
    attendance::Attendance,
    connect::{Offered, Path},
    post::Work,
    requester::Requester,
    responder::Responder,
    slots::Slots,
    wire::Wire,
};
use crate::{
    Access, Capacity, Completion, DeviceEvent, LinkSettings, Mtu, QueuePairType, Segment, Status,
    error::invalid,
    provider::{
        next_object_id,
        shm::{
            Violation,
            completion_queue::Queue,
            device::Domain,
            keys::{KeyCache, Keys},
            model::Model,
            outlet::Outlet,
            shared_queue::Pool,
        },
    },
};
use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Reset,
    Initialized,
    Ready,
    Error,
    Destroyed,
}

/// Why a queue pair enters the error state.
#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    Asked,
    /// The oldest request of the send queue ends with this status.
    Request(Status),
    /// A request of the peer's ends with `remote`, and the receive that it took with `local`.
    Response {
        remote: Status,
        local: Option<Status>,
    },
    /// The connection itself is unusable.
    Broken,
}

impl From<Violation> for Failure {
    #[cold]
    fn from(violation: Violation) -> Self {
        tracing::debug!(sent = violation.0, "a peer process corrupted its rings");
        Self::Broken
    }
}

/// The memory that a queue pair's own requests may use.
pub(super) struct LocalKeys {
    pub(super) keys: Arc<Keys>,
    cache: KeyCache,
    source_key: Option<u32>,
}

impl LocalKeys {
    #[inline]
    pub(super) fn allow(&mut self, segments: &[Segment], access: Access) -> bool {
        segments.iter().all(|segment| {
            segment.length == 0
                || (access.is_empty() && Some(segment.key) == self.source_key)
                || self.keys.allows(&mut self.cache, segment, access)
        })
    }
}

pub(super) struct Engine {
    pub(super) this: Weak<Pair>,
    /// Never reused, as the number is.
    pub(super) id: u64,
    pub(super) number: u32,
    pub(super) kind: QueuePairType,
    pub(super) capacity: Capacity,
    pub(super) model: Arc<Model>,
    pub(super) queue: Arc<Queue>,
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) memory: LocalKeys,

    pub(super) phase: Phase,
    pub(super) queue_key: u32,
    pub(super) settings: LinkSettings,
    pub(super) offered: Offered,
    /// From the time that this end connects.
    pub(super) path: Option<Path>,
    /// From the time that both ends have.
    pub(super) wire: Option<Box<Wire>>,
    pub(super) watched: bool,
    pub(super) attendance: Attendance,

    pub(super) sends: VecDeque<Work>,
    pub(super) send_slots: Slots,
    pub(super) requester: Requester,
    pub(super) receives: VecDeque<Receive>,
    pub(super) receive_slots: Slots,
    pub(super) responder: Responder,
    unannounced: bool,
}

impl Engine {
    pub(super) fn new(
        this: &Weak<Pair>,
        number: u32,
        kind: QueuePairType,
        capacity: Capacity,
        domain: &Domain,
        queue: &Arc<Queue>,
        pool: Option<Arc<Pool>>,
    ) -> Self {
        let model = domain.context.node.model.clone();
        Self {
            this: this.clone(),
            id: next_object_id(),
            number,
            kind,
            capacity,
            queue: queue.clone(),
            pool,
            memory: LocalKeys {
                keys: domain.keys.clone(),
                cache: KeyCache::default(),
                source_key: model.attributes.source_key,
            },
            model,
            phase: Phase::Reset,
            queue_key: 0,
            settings: LinkSettings::new(Mtu::MAX),
            offered: Offered::default(),
            path: None,
            wire: None,
            watched: false,
            attendance: Attendance::default(),
            sends: VecDeque::new(),
            send_slots: Slots::new(capacity.send_depth),
            requester: Requester::default(),
            receives: VecDeque::new(),
            receive_slots: Slots::new(capacity.recv_depth),
            responder: Responder::default(),
            unannounced: false,
        }
    }

    pub(super) fn expect(&self, phase: Phase) -> io::Result<()> {
        match self.phase == phase {
            true => Ok(()),
            false => Err(self.wrong_phase()),
        }
    }

    #[cold]
    pub(super) fn wrong_phase(&self) -> io::Error {
        invalid(format!("the queue pair's state is {:?}", self.phase))
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.kind == QueuePairType::ReliableConnected
    }

    #[inline]
    pub(super) fn outlet(&self) -> Option<&Arc<Outlet>> {
        self.path.as_ref().map(|path| &path.outlet)
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.wire.as_ref().is_none_or(|wire| wire.is_idle())
    }

    /// Does whatever can be done now, and says whether any bytes moved.
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        self.drive(true)
    }

    /// A post need not `respond`, which keeps it away from the line that the peer writes.
    #[inline]
    pub(super) fn drive(&mut self, respond: bool) -> bool {
        if self.phase != Phase::Ready {
            return false;
        }
        let (outcome, moved) = match self.wire.take() {
            Some(mut wire) => {
                let before = wire.traffic();
                let outcome = self.exchange(&mut wire, respond);
                let moved = wire.traffic() != before;
                if moved && wire.is_swollen() {
                    self.plan_shrinking(wire.traffic());
                }
                self.wire = Some(wire);
                (outcome, moved)
            }
            None => (self.await_peer(), false),
        };
        match outcome {
            Ok(()) => self.announce(),
            Err(failure) => self.fail(failure),
        }
        moved
    }

    #[inline]
    fn exchange(&mut self, wire: &mut Wire, mut respond: bool) -> Result<(), Failure> {
        // The need can rise only twice.
        loop {
            if respond {
                self.respond(wire)?;
            }
            self.request(wire)?;
            let need = if self.requester.has_unsent(&self.sends) || self.responder.is_replying() {
                Need::Action
            } else if self.sends.is_empty() {
                Need::Nothing
            } else if self.sends.len() > self.queue.room() {
                // An adapter would overrun the queue without waiting for a poll.
                Need::Action
            } else {
                Need::Notice
            };
            if !wire.declare(need) {
                return Ok(());
            }
            respond = true;
        }
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> u64 {
        self.unannounced = true;
        self.queue.push(Completion {
            queue_pair: self.number,
            ..completion
        })
    }

    #[inline]
    pub(super) fn announce(&mut self) {
        if std::mem::take(&mut self.unannounced) {
            self.queue.announce();
        }
    }

    /// Reports a request that has left the send queue.
    #[inline]
    pub(super) fn finish_send(&mut self, id: u64, signaled: bool, status: Status, length: u32) {
        let ticket = (signaled || status != Status::Success).then(|| {
            self.complete(Completion {
                id,
                status,
                length,
                ..Completion::default()
            })
        });
        self.send_slots.finish(ticket);
    }

    /// Ends the oldest receive.
    #[inline]
    pub(super) fn finish_receive(&mut self, completion: Completion) {
        if let Some(Receive { id, .. }) = self.receives.pop_front() {
            let ticket = self.complete(Completion { id, ..completion });
            if self.pool.is_none() {
                self.receive_slots.finish(Some(ticket));
            }
        }
    }

    pub(super) fn fail_receive(&mut self, status: Status) {
        self.finish_receive(Completion {
            status,
            ..Completion::default()
        });
    }

    /// Stops taking requests, and tells the peer.
    pub(super) fn close(&mut self, standing: Standing) {
        if let Some(wire) = &mut self.wire {
            // The peer judges its requests by the cursors that it finds after the standing.
            wire.publish();
        }
        if let Some(outlet) = self.outlet() {
            standing.store(&outlet.control().flags);
        }
        if let Some(wire) = &mut self.wire {
            wire.declare(Need::Nothing);
            wire.relieve();
            wire.settle();
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, failure: Failure) {
        if matches!(self.phase, Phase::Error | Phase::Destroyed) {
            return;
        }
        self.phase = Phase::Error;
        let (mut send_status, mut receive_status) = (None, None);
        match failure {
            Failure::Response { remote, local } => {
                self.close(Standing::Refused(remote));
                receive_status = local;
            }
            Failure::Broken => self.close(Standing::Closed),
            Failure::Asked => self.close_and_drain(),
            Failure::Request(status) => {
                self.close_and_drain();
                send_status = Some(status);
            }
        }
        if let Some(status) = receive_status {
            self.fail_receive(status);
        }
        while let Some(work) = self.sends.pop_front() {
            let status = send_status.take().unwrap_or(Status::Flushed);
            self.finish_send(work.id, true, status, 0);
        }
        while !self.receives.is_empty() {
            self.fail_receive(Status::Flushed);
        }
        self.announce();
        let context = &self.queue.context;
        if let Failure::Broken | Failure::Response { local: None, .. } = failure {
            context.raise(DeviceEvent::QueuePairError(self.number));
        }
        if self.pool.is_some() && !self.model.is_iwarp() {
            context.raise(DeviceEvent::LastReceiveReached(self.number));
        }
    }

    /// Delivers what is in the ring after closing, since the peer has completed those sends.
    fn close_and_drain(&mut self) {
        self.close(Standing::Closed);
        if let Some(mut wire) = self.wire.take() {
            // A request that fails now is flushed with the rest.
            let _ = self.respond(&mut wire);
            wire.settle();
            self.wire = Some(wire);
        }
    }
}
