//! A completion queue that many queue pairs share.
//!
//! Locks are taken in this order: the queue's, then an owner's. Wakers run after both are released.

use super::{
    Wakeups,
    slots::{Slot, Slots},
    surroundings::{AtomicBool, AtomicWaker, CompletionQueue, Mutex, OnceLock},
};
use crate::Error;
use rdma_core::Completion;
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::{Wake, Waker},
};

/// Completions taken under one hold of the lock.
pub(super) const BATCH: usize = 32;

/// The owner of a slot. Every method runs under the queue's lock, so none may poll the queue.
pub(crate) trait Handler: Send + Sync {
    /// Takes a run of this owner's completions.
    fn complete(&self, completions: &[Completion], wakeups: &mut Wakeups);

    /// Does the work that was put off with [`SharedQueue::defer`].
    fn resume(&self, wakeups: &mut Wakeups);

    /// Learns that no more completions will come.
    fn fail(&self, error: &Error, wakeups: &mut Wakeups);
}

struct Routing {
    slots: Slots<Arc<dyn Handler>>,
    batch: [Completion; BATCH],
    resuming: Vec<Slot>,
}

/// What one poll found.
#[derive(Clone, Copy, Default)]
pub(super) struct Polled {
    /// The batch was full, so more may wait.
    pub more: bool,
    pub woke: bool,
}

pub(crate) struct SharedQueue {
    queue: CompletionQueue,
    routing: Mutex<Routing>,
    deferred: Mutex<Vec<Slot>>,
    has_deferred: AtomicBool,
    /// The turns that the driver keeps short, because another task has work to do. A hint.
    short_turns: AtomicUsize,
    /// About how many of the tasks that were woken last have not come back to wait. It is a hint,
    /// so a lost update does no harm.
    away: AtomicUsize,
    driver: AtomicWaker,
    failure: OnceLock<Error>,
    completions: AtomicU64,
    wakeups: AtomicU64,
}

impl SharedQueue {
    pub(super) const MAX_OWNERS: u32 = Slots::<()>::LIMIT;

    pub(super) fn new(queue: CompletionQueue) -> Self {
        let batch = [Completion::default(); BATCH];
        Self {
            queue,
            routing: Mutex::new(Routing {
                slots: Slots::new(),
                batch,
                resuming: Vec::new(),
            }),
            deferred: Mutex::default(),
            has_deferred: AtomicBool::new(false),
            short_turns: AtomicUsize::new(0),
            away: AtomicUsize::new(0),
            driver: AtomicWaker::new(),
            failure: OnceLock::new(),
            completions: AtomicU64::new(0),
            wakeups: AtomicU64::new(0),
        }
    }

    pub fn completion_queue(&self) -> &CompletionQueue {
        &self.queue
    }

    /// Completions polled so far.
    pub fn completions(&self) -> u64 {
        self.completions.load(Ordering::Relaxed)
    }

    /// Events that have woken the driver so far.
    pub fn wakeups(&self) -> u64 {
        self.wakeups.load(Ordering::Relaxed)
    }

    /// Polls once for a task that is about to wait, which often saves the hand-off from the driver.
    /// Of tasks that were woken together only the last polls, since it finds what the others would.
    #[inline]
    pub fn help(&self) {
        if count_down(&self.away) > 1 {
            return;
        }
        let mut wakeups = Wakeups::default();
        if let Some(mut routing) = self.routing.try_lock() {
            self.dispatch(&mut routing, &mut wakeups);
        }
    }

    pub(super) fn all_came_back(&self) -> bool {
        self.away.load(Ordering::Relaxed) == 0
    }

    /// Records that a task is ready to run, so that the driver does not keep it waiting by spinning.
    pub fn note_busy_task(&self) {
        // Tokio resumes the tasks that yielded in reverse, so the driver can get two turns in a row.
        self.short_turns.store(2, Ordering::Relaxed);
    }

    pub(super) fn take_short_turn(&self) -> bool {
        count_down(&self.short_turns) > 0
    }

    /// Dispatches every completion that is in the queue now.
    pub fn drain(&self) {
        for _ in 0..=self.queue.capacity() as usize / BATCH {
            if !self.poll().more {
                break;
            }
        }
    }

    /// Has the driver call [`Handler::resume`], which is after the current task yields if they
    /// share a thread. It may be called under an owner's lock.
    pub fn defer(&self, slot: Slot) {
        self.deferred.lock().push(slot);
        self.has_deferred.store(true, Ordering::Release);
        self.driver.wake();
    }

    /// A waker that calls [`defer`](Self::defer).
    pub fn deferring_waker(self: &Arc<Self>, slot: Slot) -> Waker {
        struct Defer(Weak<SharedQueue>, Slot);
        impl Wake for Defer {
            fn wake(self: Arc<Self>) {
                if let Some(queue) = self.0.upgrade() {
                    queue.defer(self.1);
                }
            }
        }
        Arc::new(Defer(Arc::downgrade(self), slot)).into()
    }

    pub(super) fn poll(&self) -> Polled {
        let mut wakeups = Wakeups::default();
        let more = self.dispatch(&mut self.routing.lock(), &mut wakeups);
        Polled {
            more,
            woke: !wakeups.is_empty(),
        }
    }

    /// Says whether the batch was full.
    #[inline]
    fn dispatch(&self, routing: &mut Routing, wakeups: &mut Wakeups) -> bool {
        let count = match self.queue.poll(&mut routing.batch) {
            Ok(0) => return false,
            Ok(count) => count,
            Err(error) => {
                self.fail_owners(routing, error.into(), wakeups);
                return false;
            }
        };
        // The lock makes this the only writer.
        self.completions
            .store(self.completions() + count as u64, Ordering::Relaxed);
        for run in routing.batch[..count].chunk_by(|a, b| Slot::of(a.id) == Slot::of(b.id)) {
            match routing.slots.owner(Slot::of(run[0].id)) {
                Some(owner) => owner.complete(run, wakeups),
                None => tracing::trace!(count = run.len(), "dropped stale completions"),
            }
        }
        if !wakeups.is_empty() {
            self.away.store(wakeups.len(), Ordering::Relaxed);
        }
        count == BATCH
    }

    #[inline]
    pub(super) fn resume_deferred(&self) {
        if !self.has_deferred.load(Ordering::Relaxed) {
            return;
        }
        self.has_deferred.swap(false, Ordering::AcqRel);
        let mut wakeups = Wakeups::default();
        let Routing {
            slots, resuming, ..
        } = &mut *self.routing.lock();
        std::mem::swap(resuming, &mut self.deferred.lock());
        for owner in resuming.drain(..).filter_map(|slot| slots.owner(slot)) {
            owner.resume(&mut wakeups);
        }
    }

    /// Whether the driver has something to do besides completions; if not, `waker` will be told.
    pub(super) fn needs_driver(&self, waker: &Waker) -> bool {
        self.driver.register(waker);
        self.has_deferred.load(Ordering::Acquire) || self.failure().is_some()
    }

    pub(super) fn count_wakeup(&self) {
        self.wakeups.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Fails every owner, now and later, and ends the driver.
    pub(super) fn fail(&self, error: Error) {
        let mut wakeups = Wakeups::default();
        self.fail_owners(&self.routing.lock(), error, &mut wakeups);
    }

    fn fail_owners(&self, routing: &Routing, error: Error, wakeups: &mut Wakeups) {
        let error = self.failure.get_or_init(|| error);
        routing
            .slots
            .owners()
            .for_each(|owner| owner.fail(error, wakeups));
        self.driver
            .take()
            .into_iter()
            .for_each(|driver| wakeups.push(driver));
    }

    pub(super) fn claim(&self) -> Option<Slot> {
        self.routing.lock().slots.claim()
    }

    pub(super) fn attach(&self, slot: Slot, owner: Arc<dyn Handler>) {
        let mut wakeups = Wakeups::default();
        let mut routing = self.routing.lock();
        if let Some(error) = self.failure() {
            owner.fail(error, &mut wakeups);
        }
        routing.slots.attach(slot, owner);
    }

    pub(super) fn release(&self, slot: Slot) {
        // The owner's destructor runs after unlocking.
        let _owner = self.routing.lock().slots.release(slot);
    }
}

/// Takes one from a hint, without the cost of an atomic update, and gives what it was.
#[inline]
fn count_down(hint: &AtomicUsize) -> usize {
    let count = hint.load(Ordering::Relaxed);
    if count > 0 {
        hint.store(count - 1, Ordering::Relaxed);
    }
    count
}
