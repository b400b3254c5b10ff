//! A completion channel: one descriptor for the doorbells of all peers, and for local events.
//!
//! Its sources are edge-triggered, so each write to one is a fresh edge for whoever watches the
//! channel, and they need not be read each time.

use super::{
    completion_queue::{CompletionQueue, Queue},
    device::Context,
    faults::{Alive, Object},
    mailbox::{event_fd, signal},
};
use crate::provider::{ChannelOps, CompletionQueueOps};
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
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Weak},
};

const EDGES: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLET);
/// No doorbell has this id.
const LOCAL: u64 = 0;
/// A peer writes at most a byte for each arming, and the smallest socket holds this many.
const ARMS_BETWEEN_READS: u64 = 4;

pub(super) struct Channel {
    context: Arc<Context>,
    hub: Arc<Hub>,
    _alive: Alive,
}

super::opaque_debug!(Channel);

pub(super) struct Hub {
    epoll: Epoll,
    local: EventFd,
    sockets: Mutex<HashMap<u64, Socket>>,
    /// The ids of the queues that have fired.
    events: Mutex<VecDeque<u64>>,
}

struct Socket {
    stream: UnixStream,
    queue: Weak<Queue>,
    arms_when_read: u64,
}

impl Channel {
    pub(super) fn new(context: &Arc<Context>) -> io::Result<Self> {
        let _alive = context.model().admit(Object::Channel)?;
        let (epoll, local) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, event_fd()?);
        fcntl(&epoll.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        epoll.add(&local, EpollEvent::new(EDGES, LOCAL))?;
        let hub = Arc::new(Hub {
            epoll,
            local,
            sockets: Mutex::default(),
            events: Mutex::default(),
        });
        Ok(Self {
            context: context.clone(),
            hub,
            _alive,
        })
    }
}

impl Hub {
    /// Makes a socket on which a peer wakes `queue`, and returns the peer's end.
    pub(super) fn add_socket(&self, id: u64, queue: &Arc<Queue>) -> io::Result<UnixStream> {
        let (stream, peers) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        peers.set_nonblocking(true)?;
        let mut sockets = self.sockets.lock();
        self.epoll.add(&stream, EpollEvent::new(EDGES, id))?;
        let socket = Socket {
            stream,
            queue: Arc::downgrade(queue),
            arms_when_read: 0,
        };
        sockets.insert(id, socket);
        Ok(peers)
    }

    pub(super) fn remove_socket(&self, id: u64) {
        if let Some(socket) = self.sockets.lock().remove(&id) {
            let _ = self.epoll.delete(&socket.stream);
        }
    }

    pub(super) fn raise(&self, queue: u64) {
        self.events.lock().push_back(queue);
        signal(&self.local);
    }

    pub(super) fn discard_events(&self, queue: u64) {
        self.events.lock().retain(|id| *id != queue);
    }

    fn hear(&self, id: u64) {
        let mut sockets = self.sockets.lock();
        let Some(socket) = sockets.get_mut(&id) else {
            return;
        };
        let Some(queue) = socket.queue.upgrade() else {
            return;
        };
        if queue.arms() - socket.arms_when_read >= ARMS_BETWEEN_READS {
            socket.arms_when_read = queue.arms();
            let _ = socket.stream.read(&mut [0; 512]);
        }
        if queue.disarm() {
            self.events.lock().push_back(queue.id);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.hub.epoll.0.as_fd()
    }
}

impl ChannelOps for Channel {
    fn next_event(&self) -> io::Result<Option<u64>> {
        let hub = &self.hub;
        let mut ready = [EpollEvent::empty(); 64];
        let count = match hub.epoll.wait(&mut ready, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => None,
            count => Some(count?),
        };
        let heard = &ready[..count.unwrap_or(0)];
        heard.iter().for_each(|source| hub.hear(source.data()));
        let mut events = hub.events.lock();
        let event = events.pop_front();
        if !events.is_empty() || count.is_none_or(|count| count == ready.len()) {
            signal(&hub.local);
        }
        Ok(event)
    }

    fn create_queue(
        &self,
        id: u64,
        entries: u32,
        vector: u32,
    ) -> io::Result<Box<dyn CompletionQueueOps>> {
        let queue = CompletionQueue::new(&self.context, &self.hub, id, entries, vector)?;
        Ok(Box::new(queue))
    }
}
