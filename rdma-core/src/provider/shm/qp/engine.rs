//! The main loop of a queue pair, its completions, and how it fails.

use super::{
    shared_queue::SharedReceives,
    slots::Slots,
    state::{Engine, Failure, PendingAttach, Phase, Qp, Requester, Responder, Timers},
    wire::Wire,
    work::Receive,
};
use crate::{
    Capacity, Completion, DeviceEvent, LinkSettings, Mtu, QueuePairType, Status,
    error::invalid,
    provider::{
        next_object_id,
        shm::{
            cq::Cq,
            format::{ResponderState, Rings, Wakeup},
            memory::{KeyTable, LocalKeys},
        },
    },
};
use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
};

impl Engine {
    pub(super) fn new(
        this: &Weak<Qp>,
        number: u32,
        kind: QueuePairType,
        capacity: Capacity,
        keys: &Arc<KeyTable>,
        queue: &Arc<Cq>,
        shared: Option<Arc<SharedReceives>>,
    ) -> Self {
        let model = queue.context.node.model.clone();
        Self {
            this: this.clone(),
            id: next_object_id(),
            number,
            kind,
            capacity,
            queue: queue.clone(),
            shared,
            memory: LocalKeys::new(keys, model.attributes.source_key),
            model,
            phase: Phase::Reset,
            queue_key: 0,
            settings: LinkSettings::new(Mtu::MAX),
            pending_attach: PendingAttach::default(),
            path: None,
            wire: None,
            watched: false,
            timers: Timers::default(),
            // Most requests end as they are posted, and room for four is much for an idle connection.
            sends: VecDeque::with_capacity(1),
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
    pub(super) fn rings(&self) -> Option<&Arc<Rings>> {
        self.path.as_ref().map(|path| &path.rings)
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.wire.as_ref().is_none_or(|wire| wire.is_idle())
    }

    /// Does whatever can be done now, and says how many bytes moved.
    #[inline]
    pub(super) fn progress(&mut self) -> usize {
        self.drive(true)
    }

    /// A post need not `respond`, which keeps it away from the line that the peer writes.
    #[inline]
    pub(super) fn drive(&mut self, respond: bool) -> usize {
        if self.phase != Phase::Ready {
            return 0;
        }
        let (outcome, moved) = match self.wire.take() {
            Some(mut wire) => {
                let before = wire.traffic();
                wire.begin_turn();
                let outcome = self.exchange(&mut wire, respond);
                let moved = (wire.traffic() - before) as usize;
                if moved > 0 && wire.holds_pages() {
                    self.plan_shrinking(wire.traffic());
                }
                match wire.is_unfinished {
                    true => self.resume_later(),
                    false => self.timers.unfinished = None,
                }
                self.wire = Some(wire);
                (outcome, moved)
            }
            None => (self.await_peer(), 0),
        };
        match outcome {
            Ok(()) => self.announce(),
            Err(failure) => self.fail(failure),
        }
        moved
    }

    #[inline]
    fn exchange(&mut self, wire: &mut Wire, mut respond: bool) -> Result<(), Failure> {
        // The wake-up that it asks for can rise only twice.
        loop {
            if respond {
                self.respond(wire)?;
            }
            self.request(wire)?;
            let wakeup = if self.requester.has_unsent(&self.sends) || self.responder.is_replying() {
                Wakeup::Interrupt
            } else if self.sends.is_empty() {
                Wakeup::None
            } else if self.sends.len() > self.queue.room() {
                // An adapter would overrun the queue without waiting for a poll.
                Wakeup::Interrupt
            } else {
                Wakeup::Doorbell
            };
            if !wire.arm(wakeup) {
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
            self.queue.notifier.announce();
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
            if self.shared.is_none() {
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
    pub(super) fn close(&mut self, state: ResponderState) {
        if let Some(wire) = &mut self.wire {
            // The peer judges its requests by the cursors that it finds after this end's state.
            wire.publish();
        }
        if let Some(rings) = self.rings() {
            state.store(&rings.control().flags);
            // A peer in this process may be in the middle of a direct copy.
            self.memory.keys.quiesce();
        }
        if let Some(wire) = &mut self.wire {
            wire.arm(Wakeup::None);
            wire.mark_progress();
            wire.notify();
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
                self.close(ResponderState::Refused(remote));
                receive_status = local;
            }
            Failure::Broken => self.close(ResponderState::Closed),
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
        if self.shared.is_some() && self.model.attributes.last_receive_event {
            context.raise(DeviceEvent::LastReceiveReached(self.number));
        }
    }

    /// Delivers what is in the ring after closing, since the peer has completed those sends.
    fn close_and_drain(&mut self) {
        self.close(ResponderState::Closed);
        if let Some(mut wire) = self.wire.take() {
            // A request that fails now is flushed with the rest.
            let _ = self.respond(&mut wire);
            wire.notify();
            self.wire = Some(wire);
        }
    }
}
