//! A completion queue that many queue pairs share.
//!
//! Locks are taken in this order: the queue's, then an owner's. Wakers, users' destructors and
//! long copies run after the queue's has been released.

use super::{
    AfterUnlock,
    imports::{AtomicBool, AtomicWaker, CompletionQueue, Mutex, OnceLock},
    pacing::Pacer,
    slots::{Slot, Slots},
};
use crate::{Error, Result};
use rdma_core::Completion;
use std::{
    collections::{HashSet, VecDeque},
    ops::DerefMut,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    task::{Wake, Waker},
};

/// Completions taken under one hold of the lock.
pub(super) const BATCH: usize = 32;

/// The owner of a slot. No method may poll the queue.
pub(crate) trait Handler: Send + Sync {
    /// Takes a run of this owner's completions, under the queue's lock. Says whether it has left
    /// long work for [`resume`](Self::resume).
    fn complete(&self, completions: &[Completion], after: &mut AfterUnlock) -> bool;

    /// Does one bounded turn of the work that was left or [deferred](SharedCq::defer), without
    /// the queue's lock. Says whether that was long.
    fn resume(&self, was_deferred: bool, after: &mut AfterUnlock) -> bool;

    /// Learns that no more completions will come.
    fn fail(&self, error: &Error, after: &mut AfterUnlock);
}

struct Routing {
    /// Until the last owner has left. Their monitors may live on, and must not hold the device.
    queue: Option<CompletionQueue>,
    slots: Slots<Arc<dyn Handler>>,
    batch: [Completion; BATCH],
    /// The owners whose long work has been left to the driver, so that each is queued once.
    left_to_driver: HashSet<Slot>,
}

/// What one poll found.
#[derive(Clone, Copy, Default)]
pub(super) struct Polled {
    pub found: bool,
    /// The batch was full, so more may wait.
    pub more: bool,
    pub woke: bool,
    pub was_long: bool,
}

pub(crate) struct SharedCq {
    capacity: u32,
    routing: Mutex<Routing>,
    deferred: Mutex<VecDeque<Slot>>,
    has_deferred: AtomicBool,
    pacer: Pacer,
    driver: AtomicWaker,
    failure: OnceLock<Error>,
    completions: AtomicU64,
    wakeups: AtomicU64,
}

impl SharedCq {
    pub(super) const MAX_OWNERS: u32 = Slots::<()>::LIMIT;

    pub(super) fn new(queue: CompletionQueue) -> Self {
        let batch = [Completion::default(); BATCH];
        Self {
            capacity: queue.capacity(),
            routing: Mutex::new(Routing {
                queue: Some(queue),
                slots: Slots::new(),
                batch,
                left_to_driver: HashSet::new(),
            }),
            deferred: Mutex::default(),
            has_deferred: AtomicBool::new(false),
            pacer: Pacer::default(),
            driver: AtomicWaker::new(),
            failure: OnceLock::new(),
            completions: AtomicU64::new(0),
            wakeups: AtomicU64::new(0),
        }
    }

    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        self.routing.lock().queue.clone().ok_or_else(closed)
    }

    /// The entries that the device granted.
    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Ends the driver and gives up the device's queue, once no owner is left.
    pub(super) fn close(&self) {
        let _queue = self.routing.lock().queue.take();
        self.fail(closed());
    }

    /// Completions polled so far.
    pub fn completions(&self) -> u64 {
        self.completions.load(Ordering::Relaxed)
    }

    /// Events that have woken the driver so far.
    pub fn wakeups(&self) -> u64 {
        self.wakeups.load(Ordering::Relaxed)
    }

    pub fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    /// Polls for a task that is about to wait: once, or up to the next completion if it `may_spin`
    /// and the driver has lent it the time. Says whether another call could still spare it the wait.
    #[inline]
    pub fn help(&self, may_spin: bool) -> bool {
        let polls = self.pacer.polls_for_waiter(may_spin);
        for poll in 1..=polls {
            let Some(routing) = self.routing.try_lock() else {
                return false;
            };
            let polled = self.dispatch(routing, true);
            if polled.found || self.has_deferred.load(Ordering::Relaxed) {
                let is_alone = polled.found && !(polled.woke || polled.was_long);
                return self.pacer.note_answer(poll, is_alone);
            }
            std::hint::spin_loop();
        }
        self.pacer.note_no_answer(polls);
        false
    }

    /// Dispatches every completion that is in the queue now, and leaves long work to the driver.
    pub fn drain(&self) {
        for _ in 0..=self.capacity as usize / BATCH {
            if !self.dispatch(self.routing.lock(), false).more {
                break;
            }
        }
    }

    /// Has the driver call [`Handler::resume`], which is after the current task yields if they
    /// share a thread. It may be called under an owner's lock.
    pub fn defer(&self, slot: Slot) {
        let mut deferred = self.deferred.lock();
        deferred.push_back(slot);
        self.has_deferred.store(true, Ordering::Release);
        drop(deferred);
        self.driver.wake();
    }

    /// A waker that calls [`defer`](Self::defer).
    pub fn deferring_waker(self: &Arc<Self>, slot: Slot) -> Waker {
        struct Defer(Weak<SharedCq>, Slot);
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
        self.dispatch(self.routing.lock(), true)
    }

    #[inline]
    fn dispatch(&self, mut routing: impl DerefMut<Target = Routing>, may_resume: bool) -> Polled {
        let Routing { queue, batch, .. } = &mut *routing;
        let count = match queue.as_ref().map_or(Ok(0), |queue| queue.poll(batch)) {
            Ok(0) => return Polled::default(),
            Ok(count) => count,
            Err(error) => {
                drop(routing);
                self.fail(error.into());
                return Polled::default();
            }
        };
        // The lock makes this the only writer.
        self.completions
            .store(self.completions() + count as u64, Ordering::Relaxed);
        let (mut after, mut unfinished) = (AfterUnlock::default(), None);
        let Routing {
            slots,
            batch,
            left_to_driver,
            ..
        } = &mut *routing;
        for run in batch[..count].chunk_by(|a, b| Slot::of(a.id) == Slot::of(b.id)) {
            let slot = Slot::of(run[0].id);
            match slots.owner(slot) {
                None => tracing::trace!(count = run.len(), "dropped stale completions"),
                Some(owner) if !owner.complete(run, &mut after) => {}
                Some(owner) if may_resume && unfinished.is_none() => {
                    unfinished = Some(owner.clone())
                }
                Some(_) if left_to_driver.insert(slot) => self.defer(slot),
                Some(_) => {}
            }
        }
        drop(routing);
        let was_long = unfinished.is_some_and(|owner| owner.resume(false, &mut after));
        self.pacer.note_woken(after.woken());
        Polled {
            found: true,
            more: count == BATCH,
            woke: after.woken() > 0,
            was_long,
        }
    }

    /// Resumes the owners that have asked for it, up to the first whose turn is long. Says whether
    /// there was such a one.
    #[inline]
    pub(super) fn resume_deferred(&self) -> bool {
        if !self.has_deferred.load(Ordering::Acquire) {
            return false;
        }
        let mut after = AfterUnlock::default();
        for _ in 0..Self::MAX_OWNERS {
            let mut deferred = self.deferred.lock();
            let (slot, is_last) = (deferred.pop_front(), deferred.is_empty());
            self.has_deferred.store(!is_last, Ordering::Release);
            drop(deferred);
            let owner = slot.and_then(|slot| {
                let mut routing = self.routing.lock();
                routing.left_to_driver.remove(&slot);
                routing.slots.owner(slot).cloned()
            });
            let was_long = owner.is_some_and(|owner| owner.resume(true, &mut after));
            if was_long || is_last {
                return was_long;
            }
        }
        true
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
        let mut after = AfterUnlock::default();
        let routing = self.routing.lock();
        let error = self.failure.get_or_init(|| error);
        let owners: Vec<_> = routing.slots.owners().cloned().collect();
        drop(routing);
        for owner in owners {
            owner.fail(error, &mut after);
        }
        self.driver.wake();
    }

    pub(super) fn claim(&self) -> Option<Slot> {
        self.routing.lock().slots.claim()
    }

    pub(super) fn attach(&self, slot: Slot, owner: Arc<dyn Handler>) {
        let mut after = AfterUnlock::default();
        let mut routing = self.routing.lock();
        if let Some(error) = self.failure() {
            owner.fail(error, &mut after);
        }
        routing.slots.attach(slot, owner);
    }

    pub(super) fn release(&self, slot: Slot) {
        // The owner's destructor runs after unlocking.
        let _owner = self.routing.lock().slots.release(slot);
    }
}

pub(super) fn closed() -> Error {
    Error::new(
        std::io::ErrorKind::NotConnected,
        "the completion queue is closed",
    )
}
