//! The event loop of the thread that acts for a process while its program calls nothing.

use super::event_queue::{event_fd, signal};
use crate::provider::next_object_id;
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        eventfd::EventFd,
    },
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::fd::AsFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// No object has this id.
const WAKE: u64 = 0;

/// Something that the thread runs when its descriptor is ready or its time has come. A turn may be
/// spurious, and does a bounded amount of work.
pub trait Task: Send + Sync {
    fn turn(self: Arc<Self>);
}

/// Names a scheduled turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    pub at: Instant,
    id: u64,
}

pub struct EventLoop {
    epoll: Epoll,
    wake: EventFd,
    stopping: AtomicBool,
    sources: Mutex<HashMap<u64, Arc<dyn Task>>>,
    timers: Mutex<BTreeMap<Timer, Weak<dyn Task>>>,
}

impl EventLoop {
    pub fn new() -> io::Result<Self> {
        let (epoll, wake) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, event_fd()?);
        let edges = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        epoll.add(&wake, EpollEvent::new(edges, WAKE))?;
        Ok(Self {
            epoll,
            wake,
            stopping: AtomicBool::new(false),
            sources: Mutex::default(),
            timers: Mutex::default(),
        })
    }

    /// Keeps `task` alive, and gives it a turn while `source` is readable.
    pub fn watch(&self, id: u64, source: impl AsFd, task: Arc<dyn Task>) -> io::Result<()> {
        let mut sources = self.sources.lock();
        self.epoll
            .add(source, EpollEvent::new(EpollFlags::EPOLLIN, id))?;
        sources.insert(id, task);
        Ok(())
    }

    pub fn set_interest(&self, id: u64, source: impl AsFd, interest: EpollFlags) {
        // This fails only for a source that is no longer watched.
        let _ = self
            .epoll
            .modify(source, &mut EpollEvent::new(interest, id));
    }

    pub fn forget(&self, id: u64, source: impl AsFd) {
        let _ = self.epoll.delete(source);
        let _task = self.sources.lock().remove(&id);
    }

    pub fn schedule(&self, at: Instant, task: Weak<dyn Task>) -> Timer {
        let id = next_object_id();
        let mut timers = self.timers.lock();
        if timers.keys().next().is_none_or(|first| at < first.at) {
            signal(&self.wake);
        }
        timers.insert(Timer { at, id }, task);
        Timer { at, id }
    }

    pub fn cancel(&self, timer: Timer) {
        self.timers.lock().remove(&timer);
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        signal(&self.wake);
    }

    pub fn run(&self) {
        let mut events = [EpollEvent::empty(); 64];
        while !self.stopping.load(SeqCst) {
            let ready = match self.epoll.wait(&mut events, self.timeout()) {
                Ok(ready) => ready,
                Err(Errno::EINTR) => 0,
                Err(error) => {
                    tracing::error!(%error, "the shm device's thread cannot wait, and stops");
                    break;
                }
            };
            for event in &events[..ready] {
                let task = self.sources.lock().get(&event.data()).cloned();
                task.into_iter().for_each(Task::turn);
            }
            let now = Instant::now();
            while let Some(task) = self.next_due(now) {
                task.upgrade().into_iter().for_each(Task::turn);
            }
        }
        // The tasks refer to the node that owns this.
        let _tasks = std::mem::take(&mut *self.sources.lock());
    }

    fn timeout(&self) -> EpollTimeout {
        let first = self.timers.lock().keys().next().copied();
        first.map_or(EpollTimeout::NONE, |first| {
            let left = first.at.saturating_duration_since(Instant::now());
            let rounded_up = left + Duration::from_nanos(999_999);
            rounded_up.try_into().unwrap_or(EpollTimeout::MAX)
        })
    }

    fn next_due(&self, now: Instant) -> Option<Weak<dyn Task>> {
        let mut timers = self.timers.lock();
        let first = timers.first_entry()?;
        (first.key().at <= now).then(|| first.remove())
    }
}
