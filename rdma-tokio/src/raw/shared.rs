//! A queue pair or a shared receive queue, as its handle, its task and the reactor share it.
//!
//! A failure resolves no request by itself. The queue is destroyed first, which needs no flush that
//! a device might leave out, and then all that is outstanding comes back with the first cause.

use super::{
    Buffers, Port, Received, Returning,
    buffers::{Use, segments},
    receives::{RECEIVE_TAG, Receives},
    sends::Sends,
};
use crate::{
    BufferError, Error, Result,
    adapter::Watch,
    error::completion_error,
    reactor::{Handler, Reservation, SharedQueue, Slot, Ticket, WaitList, Wakeups, tag_of},
};
use parking_lot::Mutex;
use rdma_core::{Capacity, Completion, DeviceEvent, ReceiveRequest, Status};
use std::{
    collections::HashSet,
    future::poll_fn,
    io,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::task::coop;

/// What requests are posted to.
pub(super) enum Queue {
    Pair(Arc<rdma_core::QueuePair>),
    Shared(rdma_core::SharedReceiveQueue),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Unconnected,
    Connecting,
    Ready,
}

#[derive(Clone, Copy)]
pub(super) enum Awaited {
    /// A post to the send queue would not have to wait, though it may be refused.
    SendRoom,
    Sent(usize),
    Receive,
    /// Fewer receives than this are posted, or the count of limit events has left this value.
    Limit(u32, u64),
    LastReceive,
    Failure,
    Release,
}

#[derive(Default)]
pub(super) struct State {
    /// Taken in order to destroy it, which follows a failure.
    pub queue: Option<Queue>,
    pub phase: Phase,
    pub sends: Sends,
    pub receives: Receives,
    /// The numbers of the UD queue pairs that take these receives.
    pub datagram_pairs: HashSet<u32>,
    pub limit_events: u64,
    took_last_receive: bool,
    failure: Option<Error>,
    /// The failure only says that the queue pair stopped, and a completion may yet say why.
    cause_is_unknown: bool,
    stopped_in_handshake: bool,
    is_released: bool,
}

impl State {
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn usable_queue(&self) -> Result<&Queue> {
        self.check()?;
        self.queue.as_ref().ok_or_else(Error::runtime_gone)
    }

    /// For a queue that has failed.
    pub fn cause(&self) -> Error {
        self.failure.clone().unwrap_or_else(Error::runtime_gone)
    }

    fn has(&self, awaited: Awaited, capacity: &Capacity) -> bool {
        let has_failed = self.failure.is_some();
        match awaited {
            Awaited::SendRoom => {
                let has_room = self.sends.in_flight() < capacity.send_depth as usize;
                has_failed || (has_room && self.phase != Phase::Connecting)
            }
            Awaited::Sent(key) => self.sends.has_finished(key),
            // A shared queue outlasts its failure for as long as it has queue pairs.
            Awaited::Receive => {
                let lingers = has_failed && matches!(self.queue, Some(Queue::Shared(_)));
                self.receives.has_finished() || self.is_released || lingers
            }
            Awaited::Limit(limit, events) => {
                has_failed || self.limit_events != events || self.receives.posted() < limit as usize
            }
            Awaited::LastReceive => self.took_last_receive,
            Awaited::Failure => has_failed,
            Awaited::Release => self.is_released,
        }
    }
}

pub(super) struct Shared {
    locked: Mutex<(State, WaitList<Awaited>)>,
    pub port: Port,
    pub completions: Arc<SharedQueue>,
    pub slot: Slot,
    /// The sizes that are enforced, and so reserved.
    pub capacity: Capacity,
    /// What errors call it.
    name: String,
    is_shared_queue: bool,
}

impl Shared {
    /// Takes the completions of `reservation` from here on.
    pub fn attach(
        port: Port,
        queue: Queue,
        capacity: Capacity,
        reservation: &Reservation,
    ) -> Arc<Self> {
        let name = match &queue {
            Queue::Pair(pair) => format!("queue pair {} on {}", pair.number(), port.device()),
            Queue::Shared(_) => format!("the shared receive queue on {}", port.device()),
        };
        let is_shared_queue = matches!(queue, Queue::Shared(_));
        let state = State {
            queue: Some(queue),
            ..State::default()
        };
        let shared = Arc::new(Self {
            locked: Mutex::new((state, WaitList::default())),
            port,
            completions: reservation.queue().clone(),
            slot: reservation.slot(),
            capacity,
            name,
            is_shared_queue,
        });
        reservation.attach(shared.clone());
        shared
    }

    /// Changes the state, and wakes whoever waits for the change.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.update_later(&mut Wakeups::default(), change)
    }

    fn update_later<T>(&self, wakeups: &mut Wakeups, change: impl FnOnce(&mut State) -> T) -> T {
        let (state, waiters) = &mut *self.locked.lock();
        let outcome = change(state);
        waiters.wake(wakeups, |awaited| state.has(*awaited, &self.capacity));
        outcome
    }

    /// Runs `then` under the lock once `awaited` holds.
    pub fn poll_when<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        awaited: Awaited,
        then: impl FnOnce(&mut State) -> T,
    ) -> Poll<T> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut wakeups = Wakeups::default();
        let mut locked = self.locked.lock();
        if !locked.0.has(awaited, &self.capacity) {
            drop(locked);
            self.completions.help();
            locked = self.locked.lock();
        }
        let (state, waiters) = &mut *locked;
        if !state.has(awaited, &self.capacity) {
            waiters.join(ticket, awaited, cx.waker());
            return Poll::Pending;
        }
        budget.made_progress();
        waiters.leave(ticket);
        let outcome = then(state);
        waiters.wake(&mut wakeups, |awaited| state.has(*awaited, &self.capacity));
        Poll::Ready(outcome)
    }

    pub fn leave(&self, ticket: &mut Ticket) {
        if ticket.is_held() {
            self.locked.lock().1.leave(ticket);
        }
    }

    /// Runs `then` under the lock once `awaited` holds, or never if the future is dropped.
    pub async fn when<T>(&self, awaited: Awaited, mut then: impl FnMut(&mut State) -> T) -> T {
        struct Place<'a>(&'a Shared, Ticket);
        impl Drop for Place<'_> {
            fn drop(&mut self) {
                self.0.leave(&mut self.1);
            }
        }
        let mut place = Place(self, Ticket::default());
        poll_fn(|cx| self.poll_when(cx, &mut place.1, awaited, &mut then)).await
    }

    pub fn post_receive(&self, buffers: Buffers) -> Returning<()> {
        self.update(|state| match self.try_receive(state, &buffers) {
            Ok(()) => {
                state.receives.add(buffers);
                Ok(())
            }
            Err(error) => Err(BufferError::new(error, buffers)),
        })
    }

    /// If it succeeds, the caller must add `buffers` to the state's receives.
    fn try_receive(&self, state: &mut State, buffers: &Buffers) -> Result<()> {
        let (depth, limit) = (self.capacity.recv_depth, self.capacity.recv_segments);
        let segments = &segments(self.port.adapter(), buffers, Use::Sink, limit)?;
        let tag = state.receives.unused_tag();
        let queue = state.usable_queue()?;
        if state.receives.posted() >= depth as usize {
            let message = format!("{} has all of its {depth} receives posted", self.name);
            return Err(Error::new(io::ErrorKind::WouldBlock, message));
        }
        let id = self.slot.request_id(tag);
        let request = [ReceiveRequest { id, segments }];
        // SAFETY: the state keeps the buffers until the completion, or the queue's destruction.
        let posted = unsafe {
            match queue {
                Queue::Pair(pair) => pair.post_receive(&request),
                Queue::Shared(shared) => shared.post_receive(&request),
            }
        };
        self.settle_post(state, posted)
    }

    /// A request that the device may have kept in spite of an error counts as posted.
    pub fn settle_post(
        &self,
        state: &mut State,
        posted: Result<(), rdma_core::PostError>,
    ) -> Result<()> {
        match posted {
            Err(refusal) if refusal.accepted == 0 => return Err(refusal.error.into()),
            Err(refusal) => self.fail_state(state, refusal.error.into()),
            Ok(()) => {}
        }
        Ok(())
    }

    pub async fn recv(&self) -> Returning<Received> {
        let take = |state: &mut State| {
            let finished = state.receives.take();
            finished.unwrap_or_else(|| Err(BufferError::new(state.cause(), Buffers::new())))
        };
        self.when(Awaited::Receive, take).await
    }

    pub fn fail_now(&self, cause: Error) {
        self.update(|state| self.fail_state(state, cause));
    }

    pub fn finish_handshake(&self) {
        self.update(|state| {
            state.phase = Phase::Ready;
            if state.stopped_in_handshake {
                self.stop(state, Status::Flushed);
            }
        });
    }

    pub fn close(&self) {
        self.fail_now(Error::new(io::ErrorKind::BrokenPipe, "this end closed it"));
    }

    fn fail_state(&self, state: &mut State, cause: Error) {
        if state.failure.is_none() {
            let failure = cause.context(format_args!("{} ended", self.name));
            tracing::debug!(parent: &self.port.resources().span, "{failure}");
            state.failure = Some(failure);
        }
    }

    fn stop(&self, state: &mut State, status: Status) {
        let is_cause = status != Status::Flushed;
        // On iWARP a rejection flushes the receives, and then the handshake has the cause.
        if !is_cause && state.phase == Phase::Connecting {
            state.stopped_in_handshake = true;
            return;
        }
        if is_cause && std::mem::take(&mut state.cause_is_unknown) {
            state.failure = None;
        }
        state.cause_is_unknown |= !is_cause && state.failure.is_none();
        self.fail_state(state, completion_error(status));
    }

    /// Hands back all that is outstanding, or leaks its buffers unless the queue `was_destroyed`.
    pub fn release(&self, was_destroyed: bool) {
        let keep: fn(Buffers) -> Buffers = match was_destroyed {
            true => |buffers| buffers,
            false => |buffers| {
                std::mem::forget(buffers);
                Buffers::new()
            },
        };
        if !was_destroyed {
            tracing::warn!("leaking buffers that {} may still use", self.name);
        }
        self.update(|state| {
            let cause = state.cause();
            state.sends.release(&cause, keep);
            state.receives.release(&cause, keep);
            state.is_released = true;
        });
    }

    /// `None` if the completion matches no request.
    fn take_completion(&self, state: &mut State, completion: &Completion) -> Option<()> {
        let (tag, status) = (tag_of(completion.id), completion.status);
        if tag & RECEIVE_TAG == 0 {
            let position = state.sends.position(tag)?;
            match status {
                Status::Success => state.sends.succeed(position),
                _ => self.stop(state, status),
            }
            return Some(());
        }
        let position = state.receives.position(tag)?;
        let is_datagram = state.datagram_pairs.contains(&completion.queue_pair);
        // Anybody can send a datagram that is too long, so that fails only its receive.
        let fails_alone = self.is_shared_queue || (is_datagram && status == Status::LocalLength);
        if status == Status::Success || fails_alone {
            let datagrams = is_datagram.then_some(&self.port);
            state.receives.finish(position, completion, datagrams);
        } else {
            self.stop(state, status);
        }
        Some(())
    }

    fn take_unexpected(&self, state: &mut State, completion: &Completion) {
        if self.port.adapter().config.ignore_unexpected_completions {
            return tracing::warn!(
                ?completion,
                "{} ignores an unexpected completion",
                self.name
            );
        }
        let message = format!("a completion matches no request: {completion:?}");
        self.fail_state(state, Error::new(io::ErrorKind::InvalidData, message));
    }
}

impl Handler for Shared {
    fn complete(&self, completions: &[Completion], wakeups: &mut Wakeups) {
        self.update_later(wakeups, |state| {
            for completion in completions {
                if self.take_completion(state, completion).is_none() {
                    self.take_unexpected(state, completion);
                }
            }
        });
    }

    /// Nothing is ever put off.
    fn resume(&self, _: &mut Wakeups) {}

    fn fail(&self, error: &Error, wakeups: &mut Wakeups) {
        self.update_later(wakeups, |state| self.fail_state(state, error.clone()));
    }
}

impl Watch for Shared {
    fn device_event(&self, event: DeviceEvent) {
        self.update(|state| match event {
            DeviceEvent::SharedQueueLimitReached(_) => state.limit_events += 1,
            DeviceEvent::SharedQueueError(_) => {
                let cause = Error::new(io::ErrorKind::ConnectionAborted, "the device lost it");
                self.fail_state(state, cause);
            }
            DeviceEvent::LastReceiveReached(_) => {
                state.took_last_receive = true;
                self.stop(state, Status::Flushed);
            }
            DeviceEvent::QueuePairError(_) => self.stop(state, Status::Flushed),
            _ => {}
        });
    }
}
