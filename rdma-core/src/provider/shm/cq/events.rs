//! Completion events: one descriptor for the doorbells of all peers, and for local events.
//!
//! Its sources are edge-triggered, so each write to one is a fresh edge for whoever watches the
//! channel, and they need not be read each time.

use crate::provider::shm::{
    format::DoorbellPage,
    os::{event_fd, signal},
};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        eventfd::EventFd,
    },
};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    io::{self, Read},
    os::unix::net::UnixStream,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

const EDGES: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLET);
/// No doorbell has this id.
const LOCAL: u64 = 0;
/// A peer writes at most a byte for each arming, and the smallest socket holds this many.
const ARMS_BETWEEN_READS: u64 = 4;

/// Everything that can raise an event on one channel.
pub struct EventSources {
    pub epoll: Epoll,
    local: EventFd,
    sockets: Mutex<HashMap<u64, Socket>>,
    /// The ids of the queues that have fired.
    events: Mutex<VecDeque<u64>>,
}

struct Socket {
    stream: UnixStream,
    notifier: Weak<Notifier>,
    arms_when_read: u64,
}

impl EventSources {
    pub fn new() -> io::Result<Self> {
        let (epoll, local) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, event_fd()?);
        fcntl(&epoll.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        epoll.add(&local, EpollEvent::new(EDGES, LOCAL))?;
        Ok(Self {
            epoll,
            local,
            sockets: Mutex::default(),
            events: Mutex::default(),
        })
    }

    pub fn next_event(&self) -> io::Result<Option<u64>> {
        let mut ready = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut ready, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => None,
            count => Some(count?),
        };
        for source in &ready[..count.unwrap_or(0)] {
            self.read_doorbell(source.data());
        }
        let mut events = self.events.lock();
        let event = events.pop_front();
        if !events.is_empty() || count.is_none_or(|count| count == ready.len()) {
            signal(&self.local);
        }
        Ok(event)
    }

    fn read_doorbell(&self, id: u64) {
        let mut sockets = self.sockets.lock();
        let Some(socket) = sockets.get_mut(&id) else {
            return;
        };
        let Some(notifier) = socket.notifier.upgrade() else {
            return;
        };
        let arms = notifier.arms.load(Relaxed);
        if arms - socket.arms_when_read >= ARMS_BETWEEN_READS {
            socket.arms_when_read = arms;
            let _ = socket.stream.read(&mut [0; 512]);
        }
        if notifier.disarm() {
            self.events.lock().push_back(notifier.queue);
        }
    }
}

/// One completion queue's request for an event.
pub struct Notifier {
    queue: u64,
    sources: Arc<EventSources>,
    /// The doorbells, which are armed whenever the queue is.
    pages: Mutex<Vec<Arc<DoorbellPage>>>,
    /// Written under `pages`.
    armed: AtomicBool,
    arms: AtomicU64,
}

impl Notifier {
    pub fn new(queue: u64, sources: &Arc<EventSources>) -> Self {
        Self {
            queue,
            sources: sources.clone(),
            pages: Mutex::default(),
            armed: AtomicBool::new(false),
            arms: AtomicU64::new(0),
        }
    }

    pub fn arm(&self) {
        let pages = self.pages.lock();
        self.arms.fetch_add(1, Relaxed);
        self.armed.store(true, Relaxed);
        pages.iter().for_each(|page| page.arm());
    }

    /// Says whether it was armed.
    fn disarm(&self) -> bool {
        let pages = self.pages.lock();
        let was_armed = self.armed.swap(false, Relaxed);
        if was_armed {
            pages.iter().for_each(|page| page.disarm());
        }
        was_armed
    }

    /// Raises the event, if one was asked for.
    #[inline]
    pub fn announce(&self) {
        // The lock on the queue's entries orders this against the poll that follows an arming.
        if self.armed.load(Relaxed) && self.disarm() {
            self.sources.events.lock().push_back(self.queue);
            signal(&self.sources.local);
        }
    }

    pub fn discard_events(&self) {
        self.sources.events.lock().retain(|id| *id != self.queue);
    }

    /// Lets a peer raise the event through `page`, and returns the socket that it must write to.
    pub fn add_doorbell(
        self: &Arc<Self>,
        id: u64,
        page: &Arc<DoorbellPage>,
    ) -> io::Result<UnixStream> {
        let (stream, peers) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        peers.set_nonblocking(true)?;
        let mut sockets = self.sources.sockets.lock();
        self.sources
            .epoll
            .add(&stream, EpollEvent::new(EDGES, id))?;
        let socket = Socket {
            stream,
            notifier: Arc::downgrade(self),
            arms_when_read: 0,
        };
        sockets.insert(id, socket);
        let mut pages = self.pages.lock();
        if self.armed.load(Relaxed) {
            page.arm();
        }
        pages.push(page.clone());
        Ok(peers)
    }

    pub fn remove_doorbell(&self, id: u64, page: &Arc<DoorbellPage>) {
        if let Some(socket) = self.sources.sockets.lock().remove(&id) {
            let _ = self.sources.epoll.delete(&socket.stream);
        }
        self.pages.lock().retain(|own| !Arc::ptr_eq(own, page));
    }
}
