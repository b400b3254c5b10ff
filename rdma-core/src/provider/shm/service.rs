//! The event loop of the thread that acts for a process while its program calls nothing.

use super::mailbox::{event_fd, signal};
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
pub(super) trait Task: Send + Sync {
    fn turn(self: Arc<Self>);
}

/// Names a scheduled turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Alarm {
    pub(super) at: Instant,
    id: u64,
}

pub(super) struct Service {
    epoll: Epoll,
    wake: EventFd,
    stopping: AtomicBool,
    sources: Mutex<HashMap<u64, Arc<dyn Task>>>,
    alarms: Mutex<BTreeMap<Alarm, Weak<dyn Task>>>,
}

impl Service {
    pub(super) fn new() -> io::Result<Self> {
        let (epoll, wake) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, event_fd()?);
        let edges = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        epoll.add(&wake, EpollEvent::new(edges, WAKE))?;
        Ok(Self {
            epoll,
            wake,
            stopping: AtomicBool::new(false),
            sources: Mutex::default(),
            alarms: Mutex::default(),
        })
    }

    /// Keeps `task` alive, and gives it a turn while `source` is readable.
    pub(super) fn watch(&self, id: u64, source: impl AsFd, task: Arc<dyn Task>) -> io::Result<()> {
        let mut sources = self.sources.lock();
        self.epoll
            .add(source, EpollEvent::new(EpollFlags::EPOLLIN, id))?;
        sources.insert(id, task);
        Ok(())
    }

    pub(super) fn set_interest(&self, id: u64, source: impl AsFd, interest: EpollFlags) {
        // This fails only for a source that is no longer watched.
        let _ = self
            .epoll
            .modify(source, &mut EpollEvent::new(interest, id));
    }

    pub(super) fn forget(&self, id: u64, source: impl AsFd) {
        let _ = self.epoll.delete(source);
        let _task = self.sources.lock().remove(&id);
    }

    pub(super) fn schedule(&self, at: Instant, task: Weak<dyn Task>) -> Alarm {
        let id = next_object_id();
        let mut alarms = self.alarms.lock();
        if alarms.keys().next().is_none_or(|first| at < first.at) {
            signal(&self.wake);
        }
        alarms.insert(Alarm { at, id }, task);
        Alarm { at, id }
    }

    pub(super) fn cancel(&self, alarm: Alarm) {
        self.alarms.lock().remove(&alarm);
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        signal(&self.wake);
    }

    pub(super) fn run(&self) {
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
        let first = self.alarms.lock().keys().next().copied();
        first.map_or(EpollTimeout::NONE, |first| {
            let left = first.at.saturating_duration_since(Instant::now());
            let rounded_up = left + Duration::from_nanos(999_999);
            rounded_up.try_into().unwrap_or(EpollTimeout::MAX)
        })
    }

    fn next_due(&self, now: Instant) -> Option<Weak<dyn Task>> {
        let mut alarms = self.alarms.lock();
        let first = alarms.first_entry()?;
        (first.key().at <= now).then(|| first.remove())
    }
}
