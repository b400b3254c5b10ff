//! A connection as its handles, its supervisor and its completion queue share it.

use super::{
    data_path::Pace,
    state::{Awaited, State},
};
use crate::{
    Error, Result, Stats,
    adapter::Adapter,
    reactor::{Handler, SharedQueue, Slot, Ticket, WaitList, Wakeups},
};
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use rdma_core::Completion;
use std::{
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};
use tokio::{sync::Notify, task::coop};
use tracing::Span;

struct Locked {
    state: State,
    waiters: WaitList<Awaited>,
}

impl Locked {
    #[inline]
    fn collect(&mut self, wakeups: &mut Wakeups) {
        self.state.changed = false;
        self.waiters
            .wake(wakeups, |awaited| self.state.has(*awaited));
    }
}

/// What never changes about a connection.
pub(super) struct Identity {
    pub adapter: Arc<Adapter>,
    pub queue: Arc<SharedQueue>,
    pub slot: Slot,
    pub peer_addr: SocketAddr,
    pub max_message_size: usize,
    pub span: Span,
}

pub(crate) struct Shared {
    locked: Mutex<Locked>,
    pub(super) identity: Identity,
    /// Tells the supervisor that the last handle is gone.
    pub(super) dropped: Notify,
}

impl Shared {
    pub(super) fn new(state: State, identity: Identity) -> Self {
        let locked = Mutex::new(Locked {
            state,
            waiters: WaitList::default(),
        });
        Self {
            locked,
            identity,
            dropped: Notify::new(),
        }
    }

    /// Changes the state, and wakes whoever waits for the change.
    #[inline]
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.update_under_queue(&mut Wakeups::default(), change)
    }

    #[inline]
    fn update_under_queue<T>(
        &self,
        wakeups: &mut Wakeups,
        change: impl FnOnce(&mut State) -> T,
    ) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked.state);
        locked.collect(wakeups);
        outcome
    }

    /// Runs `then` under the lock once `awaited` holds.
    #[inline(always)]
    pub(super) fn poll_when<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        awaited: Awaited,
        then: impl FnOnce(&mut State) -> T,
    ) -> Poll<T> {
        let Poll::Ready(budget) = coop::poll_proceed(cx) else {
            self.identity.queue.note_busy_task();
            return Poll::Pending;
        };
        let mut locked = self.locked.lock();
        if !locked.state.has(awaited) {
            locked = ready!(self.help_or_join(locked, cx, ticket, awaited));
        }
        budget.made_progress();
        if ticket.is_held() {
            locked.waiters.leave(ticket);
        }
        let outcome = then(&mut locked.state);
        Self::unlock(locked);
        Poll::Ready(outcome)
    }

    fn help_or_join<'a>(
        &'a self,
        mut locked: MutexGuard<'a, Locked>,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        awaited: Awaited,
    ) -> Poll<MutexGuard<'a, Locked>> {
        // This task is about to yield, so nothing more joins what it has fed.
        if locked.state.deferred {
            locked.state.pump(Pace::Everything);
        }
        Self::unlock(locked);
        self.identity.queue.help();
        let mut locked = self.locked.lock();
        if locked.state.has(awaited) {
            return Poll::Ready(locked);
        }
        if locked.state.rhythm.take_unanswered() {
            self.identity.queue.note_busy_task();
        }
        locked.waiters.join(ticket, awaited, cx.waker());
        Poll::Pending
    }

    /// Most calls only move a message in or out, which nobody else waits for.
    #[inline(always)]
    fn unlock(locked: MutexGuard<'_, Locked>) {
        #[inline(never)]
        fn wake(mut locked: MutexGuard<'_, Locked>) {
            let mut wakeups = Wakeups::default();
            locked.collect(&mut wakeups);
            drop(locked);
        }
        if locked.state.changed {
            wake(locked);
        }
    }

    /// Runs `then` under the lock once `awaited` holds, or never if the future is dropped.
    #[inline(always)]
    pub(super) fn when<T, F: FnOnce(&mut State) -> T>(
        &self,
        awaited: Awaited,
        then: F,
    ) -> When<'_, F> {
        When {
            shared: self,
            ticket: Ticket::default(),
            awaited,
            then: Some(then),
        }
    }

    #[inline]
    pub(super) fn fits(&self, message: &Bytes) -> bool {
        message.len() <= self.identity.max_message_size
    }

    #[inline]
    pub(super) fn check_length(&self, message: &Bytes) -> Result<()> {
        match self.fits(message) {
            true => Ok(()),
            false => Err(too_long(message.len(), self.identity.max_message_size)),
        }
    }

    /// Admits a message that goes out when its frame fills or when this task yields.
    #[inline]
    pub(super) fn feed(&self, state: &mut State, message: Bytes) -> Result<()> {
        state.admit(message)?;
        // Unread messages may each bring an answer that could share the frame.
        if state.rhythm.fed() && !state.deferred && !state.session.has_message() {
            state.pump(Pace::Everything);
            return Ok(());
        }
        if state.session.fills_a_frame() {
            state.pump(Pace::FullFrames);
        }
        if !std::mem::replace(&mut state.deferred, true) {
            self.identity.queue.defer(self.identity.slot);
        }
        Ok(())
    }

    /// Sends all that is admitted, and gives the number of messages to wait for.
    #[inline]
    pub(super) fn start_flush(&self) -> u64 {
        self.update(|state| {
            let messages = state.session.await_admitted();
            state.pump(Pace::Everything);
            messages
        })
    }

    pub(super) fn start_close(&self) {
        self.update(|state| {
            state.session.close();
            state.pump(Pace::Everything);
        });
    }

    /// Starts the background close. What can go out does so at once, since the process may be about
    /// to exit. This can run under the lock, from the destructor of a message's owner.
    pub(super) fn abandon(&self) {
        if let Some(mut locked) = self.locked.try_lock() {
            locked.state.session.abandon();
            locked.state.pump(Pace::Everything);
        }
        self.dropped.notify_one();
    }

    pub(super) fn fail_now(&self, error: Error) {
        self.update(|state| self.fail_state(state, error));
    }

    fn fail_state(&self, state: &mut State, error: Error) {
        let Identity {
            adapter,
            peer_addr,
            span,
            ..
        } = &self.identity;
        state.fail(error, |cause| {
            tracing::debug!(parent: span, %cause, "the connection ended");
            let device = adapter.device().name();
            cause.context(format_args!(
                "the connection with {peer_addr} on {device} failed"
            ))
        });
    }

    /// The connection's own counters, without those of its completion queue.
    pub fn counters(&self) -> Stats {
        self.locked.lock().state.snapshot()
    }
}

pub(super) struct When<'a, F> {
    shared: &'a Shared,
    ticket: Ticket,
    awaited: Awaited,
    then: Option<F>,
}

/// `then` is only ever moved, never pinned.
impl<F> Unpin for When<'_, F> {}

impl<T, F: FnOnce(&mut State) -> T> Future for When<'_, F> {
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Self {
            shared,
            ticket,
            awaited,
            then,
        } = self.get_mut();
        shared.poll_when(cx, ticket, *awaited, |state| {
            then.take().expect("a finished future is not polled")(state)
        })
    }
}

impl<F> Drop for When<'_, F> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_held() {
            self.shared.locked.lock().waiters.leave(&mut self.ticket);
        }
    }
}

impl Handler for Shared {
    fn complete(&self, completions: &[Completion], wakeups: &mut Wakeups) {
        self.update_under_queue(wakeups, |state| {
            if let Err(fault) = state.complete(completions) {
                self.fail_state(state, fault);
            }
        });
    }

    fn resume(&self, wakeups: &mut Wakeups) {
        self.update_under_queue(wakeups, |state| {
            state.deferred = false;
            state.pump(Pace::Everything);
        });
    }

    fn fail(&self, error: &Error, wakeups: &mut Wakeups) {
        self.update_under_queue(wakeups, |state| self.fail_state(state, error.clone()));
    }
}

#[cold]
fn too_long(length: usize, limit: usize) -> Error {
    Error::invalid(format!(
        "cannot send a message of {length} bytes: the limit is {limit}, the smaller of both ends' \
         max_message_size"
    ))
}
