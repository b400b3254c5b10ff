//! A completion queue. Its entries are private: a poll first turns what peers have put in the rings
//! into completions.

use super::{
    events::{EventSources, Notifier},
    scan::Scan,
};
use crate::{
    BriefMutex, Completion, DeviceEvent,
    error::invalid,
    provider::{
        CompletionQueueOps,
        shm::{
            error::{opaque_debug, within},
            fabric::Context,
            model::{Counted, Object},
        },
    },
};
use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

pub struct CompletionQueue {
    pub queue: Arc<Cq>,
    _counted: Counted,
}

opaque_debug!(CompletionQueue);

pub struct Cq {
    pub id: u64,
    pub context: Arc<Context>,
    pub notifier: Arc<Notifier>,
    pub scan: BriefMutex<Scan>,
    capacity: u32,
    entries: BriefMutex<Entries>,
    /// How many entries have been pushed, and how many polled. Written under `entries`.
    pushed: AtomicU64,
    polled: AtomicU64,
    /// Written under `scan`.
    scans: AtomicU64,
}

#[derive(Default)]
struct Entries {
    waiting: VecDeque<Completion>,
    overrun: bool,
    pushed_when_armed: u64,
}

impl CompletionQueue {
    pub fn new(
        context: &Arc<Context>,
        sources: &Arc<EventSources>,
        id: u64,
        entries: u32,
        vector: u32,
    ) -> io::Result<Self> {
        let model = context.model();
        let limits = &model.attributes;
        if entries == 0 {
            return Err(invalid("it needs at least 1 entry"));
        }
        within("vector", vector, limits.completion_vectors - 1)?;
        let queue = Arc::new(Cq {
            id,
            context: context.clone(),
            notifier: Arc::new(Notifier::new(id, sources)),
            scan: BriefMutex::default(),
            capacity: model.grant("size", entries, limits.max_cq_entries)?,
            entries: BriefMutex::default(),
            pushed: AtomicU64::new(0),
            polled: AtomicU64::new(0),
            scans: AtomicU64::new(0),
        });
        let _counted = model.admit(Object::CompletionQueue)?;
        Ok(Self { queue, _counted })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.queue.notifier.discard_events();
    }
}

impl Cq {
    /// Adds an entry, which has been polled once [`Self::polled`] reaches the result. The caller
    /// must [announce](Notifier::announce) it.
    #[inline]
    pub fn push(&self, completion: Completion) -> u64 {
        let mut entries = self.entries.lock();
        if entries.overrun || entries.waiting.len() == self.capacity as usize {
            self.overrun(&mut entries);
            return u64::MAX;
        }
        entries.waiting.push_back(completion);
        let pushed = self.pushed.load(Relaxed) + 1;
        self.pushed.store(pushed, Relaxed);
        pushed
    }

    #[cold]
    fn overrun(&self, entries: &mut Entries) {
        if !std::mem::replace(&mut entries.overrun, true) {
            let context = &self.context;
            context.model().count(|counters| counters.overruns += 1);
            context.raise(DeviceEvent::CompletionQueueError(self.id));
        }
    }

    #[inline]
    pub fn polled(&self) -> u64 {
        self.polled.load(Acquire)
    }

    /// About how many more entries fit.
    #[inline]
    pub fn room(&self) -> usize {
        let waiting = self.pushed.load(Relaxed).saturating_sub(self.polled());
        u64::from(self.capacity).saturating_sub(waiting) as usize
    }

    /// How often the program has looked at the rings.
    pub fn scans(&self) -> u64 {
        self.scans.load(Relaxed)
    }

    #[inline]
    fn gather(&self) {
        let mut scan = self.scan.lock();
        self.scans.store(self.scans() + 1, Relaxed);
        if !scan.run() {
            // A program that is about to sleep must poll again.
            self.notifier.announce();
        }
    }

    fn hides_entries(&self) -> bool {
        let model = self.context.model();
        model.is_switched(|faults| &faults.complete_just_before_arm)
    }
}

impl CompletionQueueOps for CompletionQueue {
    fn capacity(&self) -> u32 {
        self.queue.capacity
    }

    fn poll(&self, completions: &mut [Completion]) -> io::Result<usize> {
        let queue = &*self.queue;
        queue.context.model().count(|counters| counters.polls += 1);
        let room = queue.room();
        if queue.capacity as usize - room < completions.len() || room == 0 {
            queue.gather();
        }
        let mut entries = queue.entries.lock();
        if entries.overrun {
            return Err(io::Error::other("it has overrun"));
        }
        let polled = queue.polled();
        let mut count = entries.waiting.len().min(completions.len());
        if queue.hides_entries() {
            count = count.min(entries.pushed_when_armed.saturating_sub(polled) as usize);
        }
        if count > 0 {
            for (slot, completion) in completions.iter_mut().zip(entries.waiting.drain(..count)) {
                *slot = completion;
            }
            queue.polled.store(polled + count as u64, Release);
        }
        Ok(count)
    }

    fn arm(&self) -> io::Result<()> {
        let queue = &*self.queue;
        queue.context.model().count(|counters| counters.arms += 1);
        // What is in the rings by now counts as there already, and raises no event.
        queue.gather();
        queue.notifier.arm();
        if queue.hides_entries() {
            let mut entries = queue.entries.lock();
            entries.pushed_when_armed = queue.pushed.load(Relaxed);
        }
        Ok(())
    }
}
