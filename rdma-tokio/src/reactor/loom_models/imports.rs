//! Stand-ins that promise no more than the originals do, built from loom's types.

use super::source::Source;
use loom::thread::{self, JoinHandle};
use rdma_core::{Completion, Result};
use std::{
    cell::RefCell,
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
};

pub use loom::sync::atomic::AtomicBool;

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<loom::sync::MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

pub struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

impl<T> OnceLock<T> {
    pub fn new() -> Self {
        Self(std::sync::OnceLock::new(), AtomicBool::new(false))
    }

    pub fn get(&self) -> Option<&T> {
        self.1.load(Ordering::Acquire).then(|| self.0.get())?
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let value = self.0.get_or_init(make);
        self.1.store(true, Ordering::Release);
        value
    }
}

pub struct AtomicWaker(Mutex<Option<Waker>>);

impl AtomicWaker {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn register(&self, waker: &Waker) {
        *self.0.lock() = Some(waker.clone());
    }

    pub fn take(&self) -> Option<Waker> {
        self.0.lock().take()
    }

    pub fn wake(&self) {
        self.take().into_iter().for_each(Waker::wake);
    }
}

/// A completion queue with its channel. Arming is for one event, and only for later entries.
#[derive(Clone, Default)]
pub struct Device {
    queue: Arc<Mutex<Queue>>,
    readiness: Arc<Mutex<Readiness>>,
}

pub type CompletionQueue = Device;
pub type CompletionChannel = Device;

#[derive(Default)]
struct Queue {
    entries: VecDeque<u64>,
    armed: bool,
    events: usize,
}

/// What tokio remembers of a descriptor: it learns of edges, some time after they happen.
#[derive(Default)]
struct Readiness {
    edges: usize,
    cleared: usize,
    waker: Option<Waker>,
}

impl Device {
    pub fn complete(&self, id: u64, count: usize) {
        let mut queue = self.queue.lock();
        queue.entries.extend(std::iter::repeat_n(id, count));
        if !std::mem::take(&mut queue.armed) {
            return;
        }
        queue.events += 1;
        drop(queue);
        let mut readiness = self.readiness.lock();
        readiness.edges += 1;
        let waker = readiness.waker.take();
        drop(readiness);
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn capacity(&self) -> u32 {
        64
    }

    pub fn arm(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        assert!(
            !queue.armed && queue.events == 0,
            "armed before the last event was read"
        );
        queue.armed = true;
        Ok(())
    }

    pub fn poll(&self, completions: &mut [Completion]) -> Result<usize> {
        let entries = &mut self.queue.lock().entries;
        let count = entries.len().min(completions.len());
        for (completion, id) in completions.iter_mut().zip(entries.drain(..count)) {
            completion.id = id;
        }
        Ok(count)
    }

    pub fn next_edge(&self) -> Result<Option<u64>> {
        let events = &mut self.queue.lock().events;
        let event = (*events > 0).then_some(0);
        *events = events.saturating_sub(1);
        Ok(event)
    }
}

pub struct AsyncFd<T>(pub T);

pub struct ReadyGuard<'a> {
    readiness: &'a Mutex<Readiness>,
    edges: usize,
}

impl AsyncFd<Source<Device>> {
    pub fn get_ref(&self) -> &Source<Device> {
        &self.0
    }

    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<std::io::Result<ReadyGuard<'_>>> {
        let readiness = &*self.0.0.readiness;
        let mut known = readiness.lock();
        let edges = known.edges;
        if edges > known.cleared {
            return Poll::Ready(Ok(ReadyGuard { readiness, edges }));
        }
        known.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl ReadyGuard<'_> {
    pub fn clear_ready(&mut self) {
        self.readiness.lock().cleared = self.edges;
    }
}

/// Runs one task, on a thread of its own.
#[derive(Default)]
pub struct Handle(RefCell<Option<JoinHandle<()>>>);

impl Handle {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let thread = thread::spawn(move || loom::future::block_on(task));
        self.0.replace(Some(thread));
    }

    pub fn join(self) {
        self.0.take().unwrap().join().unwrap();
    }
}

pub struct Watched;

impl Watched {
    pub async fn new() -> Self {
        Self
    }

    /// Other threads can run at any point anyway.
    pub async fn yield_now(&self) {}
}
