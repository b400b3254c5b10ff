//! State behind a lock, and the one way in which tasks wait for it.

use super::{AfterUnlock, Condition, Reservation, SharedCq, Ticket, Waitable, waiters::Waiters};
use rdma_core::{BriefGuard, BriefMutex};
use std::{
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, ready},
    time::Duration,
};
use tokio::{runtime::Handle, task::coop};

/// A turn that may lapse is kept for one or two of these.
const TICK: Duration = Duration::from_millis(10);

/// What a [`Monitor`] tells its state, besides asking who may go ahead.
pub(crate) trait Monitored: Waitable {
    /// Whether the latest call did nothing that a waiter or [`settle`](Self::settle) cares about.
    fn is_unchanged(&self) -> bool {
        false
    }

    /// Ends every change, just before the lock is released.
    fn settle(&mut self, _after: &mut AfterUnlock) {}

    /// A task has found nothing for it, and is about to yield.
    fn before_waiting(&mut self) {}

    /// Whether that task seems to have left work for another.
    fn hands_over(&self) -> bool {
        false
    }
}

struct Locked<S: Waitable> {
    state: S,
    waiters: Waiters<S>,
    /// Taken while a tick is on its way.
    ticker: Option<Weak<Monitor<S>>>,
}

impl<S: Monitored> Locked<S> {
    #[inline(always)]
    fn settle(&mut self, after: &mut AfterUnlock) {
        self.waiters.wake(&mut self.state, after);
        self.state.settle(after);
        if self.waiters.needs_tick()
            && let Some(monitor) = self.ticker.take().and_then(|ticker| ticker.upgrade())
        {
            after.wake(monitor.into());
        }
    }
}

type Guard<'a, S> = BriefGuard<'a, Locked<S>>;

pub(crate) struct Monitor<S: Waitable> {
    locked: BriefMutex<Locked<S>>,
    /// Where the changes come from that tasks wait for, unless a task of the owner's brings them.
    queue: Option<Arc<SharedCq>>,
    runtime: Handle,
}

/// Waking it starts a tick.
impl<S: Monitored> Wake for Monitor<S> {
    fn wake(self: Arc<Self>) {
        let this = Arc::downgrade(&self);
        self.runtime.spawn(async move {
            tokio::time::sleep(TICK).await;
            if let Some(monitor) = this.upgrade() {
                let mut locked = monitor.locked.lock();
                locked.ticker = Some(this);
                locked.waiters.tick();
                Self::unlock(locked);
            }
        });
    }
}

impl<S: Monitored> Monitor<S> {
    pub fn new(state: S, reservation: &Reservation) -> Arc<Self> {
        let (queue, runtime) = (reservation.queue(), reservation.runtime());
        Self::on(state, Some(queue.clone()), runtime.clone())
    }

    pub fn on(state: S, queue: Option<Arc<SharedCq>>, runtime: Handle) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            locked: BriefMutex::new(Locked {
                state,
                waiters: Waiters::new(),
                ticker: Some(this.clone()),
            }),
            queue,
            runtime,
        })
    }

    #[inline]
    pub fn queue(&self) -> Option<&Arc<SharedCq>> {
        self.queue.as_ref()
    }

    /// Takes every completion that is in the queue now.
    pub fn drain(&self) {
        self.queue().inspect(|queue| queue.drain());
    }

    #[inline]
    fn note_runnable_task(&self) {
        self.queue()
            .inspect(|queue| queue.pacer().note_runnable_task());
    }

    /// Uses the state for something that nobody waits for. It runs no waker and no destructor.
    #[inline]
    pub fn inspect<T>(&self, look: impl FnOnce(&mut S) -> T) -> T {
        look(&mut self.locked.lock().state)
    }

    /// Changes the state, and wakes whoever waits for the change.
    #[inline]
    pub fn update<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        self.update_later(&mut AfterUnlock::default(), change)
    }

    /// As [`update`](Self::update), for a caller that holds a lock of its own.
    #[inline]
    pub fn update_later<T>(&self, after: &mut AfterUnlock, change: impl FnOnce(&mut S) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = change(&mut locked.state);
        locked.settle(after);
        outcome
    }

    /// Runs `then` under the lock once `awaited` holds and all who came earlier have had their turn,
    /// or never if the future is dropped.
    #[inline(always)]
    pub fn when<T, F: FnOnce(&mut S, S::Awaited) -> T>(
        &self,
        awaited: S::Awaited,
        then: F,
    ) -> When<'_, S, F> {
        When {
            monitor: self,
            ticket: Ticket::default(),
            awaited,
            then: Some(then),
        }
    }

    /// Has `deposit` served in its turn at `awaited`, even while the future is not polled. It then
    /// waits as [`when`](Self::when) does, for what the state has answered.
    #[inline]
    pub fn deposit<T, F: FnOnce(&mut S, S::Awaited) -> T>(
        &self,
        awaited: S::Awaited,
        deposit: S::Deposit,
        then: F,
    ) -> When<'_, S, F> {
        let mut when = self.when(awaited, then);
        let mut locked = self.locked.lock();
        let Locked { state, waiters, .. } = &mut *locked;
        if waiters.is_open(state, awaited) {
            when.awaited = state.serve(deposit);
        } else {
            waiters.deposit(&mut when.ticket, awaited, deposit);
        }
        state.before_waiting();
        Self::unlock(locked);
        when
    }

    /// The polling form of [`when`](Self::when).
    #[inline(always)]
    pub fn poll_when<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        mut awaited: S::Awaited,
        then: impl FnOnce(&mut S, S::Awaited) -> T,
    ) -> Poll<T> {
        let Poll::Ready(budget) = coop::poll_proceed(cx) else {
            self.pause(ticket, awaited);
            return Poll::Pending;
        };
        let mut locked = self.locked.lock();
        let has_place = ticket.is_held();
        if has_place || !locked.waiters.is_open(&locked.state, awaited) {
            (locked, awaited) = ready!(self.await_turn(locked, cx, ticket, awaited));
        }
        budget.made_progress();
        let outcome = then(&mut locked.state, awaited);
        match locked.state.is_unchanged() && !(has_place && locked.waiters.may_wake(&locked.state))
        {
            true => drop(locked),
            false => Self::unlock(locked),
        }
        Poll::Ready(outcome)
    }

    /// Gives up a ticket's place.
    #[inline(always)]
    pub fn leave(&self, ticket: &mut Ticket) {
        if ticket.is_held() {
            self.vacate(ticket);
        }
    }

    #[cold]
    fn vacate(&self, ticket: &mut Ticket) {
        let mut locked = self.locked.lock();
        let _left = locked.waiters.leave(ticket);
        Self::unlock(locked);
    }

    fn await_turn<'a>(
        &'a self,
        mut locked: Guard<'a, S>,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        asked: S::Awaited,
    ) -> Poll<(Guard<'a, S>, S::Awaited)> {
        let mut awaited = locked.waiters.awaited(ticket, asked);
        let mut helps = true;
        while helps && locked.state.admits(awaited) == 0 {
            locked.state.before_waiting();
            let may_spin = !locked.state.hands_over();
            match locked.state.is_unchanged() {
                true => drop(locked),
                false => Self::unlock(locked),
            }
            helps = awaited.polls_first() && self.queue().is_some_and(|own| own.help(may_spin));
            locked = self.locked.lock();
            awaited = locked.waiters.awaited(ticket, asked);
        }
        let Locked { state, waiters, .. } = &mut *locked;
        if waiters.has_turn(state, ticket, awaited) {
            // Its deposit has been served, and its waker is that of the task that is running.
            waiters.leave(ticket);
            return Poll::Ready((locked, awaited));
        }
        if state.hands_over() {
            self.note_runnable_task();
        }
        let _replaced = waiters.join(ticket, awaited, Some(cx.waker()));
        // With nothing there, taking a place gives nobody a turn.
        match state.admits(awaited) {
            0 => drop(locked),
            _ => Self::unlock(locked),
        }
        Poll::Pending
    }

    /// Keeps the place of a task that has spent its budget, and that tokio will poll again.
    #[cold]
    fn pause(&self, ticket: &mut Ticket, asked: S::Awaited) {
        self.note_runnable_task();
        let mut locked = self.locked.lock();
        let awaited = locked.waiters.awaited(ticket, asked);
        locked.waiters.join(ticket, awaited, None);
        Self::unlock(locked);
    }

    #[inline(never)]
    fn unlock(mut locked: Guard<'_, S>) {
        let mut after = AfterUnlock::default();
        locked.settle(&mut after);
        drop(locked);
    }
}

/// The future of [`Monitor::when`].
pub(crate) struct When<'a, S: Monitored, F> {
    monitor: &'a Monitor<S>,
    ticket: Ticket,
    awaited: S::Awaited,
    then: Option<F>,
}

/// `then` is only ever moved, never pinned.
impl<S: Monitored, F> Unpin for When<'_, S, F> {}

impl<S: Monitored, T, F: FnOnce(&mut S, S::Awaited) -> T> Future for When<'_, S, F> {
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Self {
            monitor,
            ticket,
            awaited,
            then,
        } = self.get_mut();
        monitor.poll_when(cx, ticket, *awaited, |state, awaited| {
            then.take().expect("a finished future is not polled")(state, awaited)
        })
    }
}

impl<S: Monitored, F> Drop for When<'_, S, F> {
    #[inline]
    fn drop(&mut self) {
        self.monitor.leave(&mut self.ticket);
    }
}
