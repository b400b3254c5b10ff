//! A socket to another process. It carries control messages, and its end is that process's end.

use super::{
    Violation,
    cm::{self, Id, Listener},
    doorbell::Button,
    message::{MAX_ENCODED, Message},
    node::Node,
    qp::Pair,
    service::Task,
    socket::{self, Received},
};
use crate::provider::next_object_id;
use nix::{
    errno::Errno,
    sys::{
        epoll::EpollFlags,
        socket::{Shutdown, shutdown},
    },
};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// Messages or connections taken from one socket before the others get a turn.
const BATCH: usize = 64;
/// A peer that leaves this many messages unread loses its link.
const MAX_UNSENT: usize = 1 << 17;
/// Datagrams are dropped behind this many.
const MAX_UNSENT_DATAGRAMS: usize = 1 << 10;
/// How soon to try again when descriptors have run out.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Link {
    pub(super) id: u64,
    pub(super) node: Arc<Node>,
    /// The listener through which the peer came.
    pub(super) listener: Option<Weak<Listener>>,
    pub(super) users: Mutex<Users>,
    socket: OwnedFd,
    outbox: Mutex<Outbox>,
    closed: AtomicBool,
    stale: AtomicBool,
    this: Weak<Self>,
}

#[derive(Default)]
pub(super) struct Users {
    pub(super) ids: HashMap<u64, Weak<Id>>,
    pub(super) queue_pairs: HashMap<u32, Weak<Pair>>,
    pub(super) buttons: HashMap<u64, Weak<Button>>,
}

#[derive(Default)]
struct Outbox {
    unsent: VecDeque<(Vec<u8>, Vec<Arc<OwnedFd>>)>,
    /// Nothing holds the link any more, so it closes once the rest is sent.
    abandoned: bool,
}

/// Keeps a link open. The process that made a link closes it when the last hold goes.
pub(super) struct Hold {
    link: Arc<Link>,
    dialled: bool,
}

impl std::ops::Deref for Hold {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.dialled {
            let mut outbox = self.outbox.lock();
            outbox.abandoned = true;
            self.flush(&mut outbox);
        }
    }
}

impl Link {
    pub(super) fn dialled(node: &Arc<Node>, socket: OwnedFd) -> io::Result<Arc<Hold>> {
        Ok(Arc::new(Hold {
            link: Self::new(node, socket, None)?,
            dialled: true,
        }))
    }

    /// A hold on a link that the peer made.
    pub(super) fn accepted(self: &Arc<Self>) -> Arc<Hold> {
        Arc::new(Hold {
            link: self.clone(),
            dialled: false,
        })
    }

    fn new(
        node: &Arc<Node>,
        socket: OwnedFd,
        listener: Option<Weak<Listener>>,
    ) -> io::Result<Arc<Self>> {
        let link = Arc::new_cyclic(|this| Self {
            id: next_object_id(),
            node: node.clone(),
            listener,
            users: Mutex::default(),
            socket,
            outbox: Mutex::default(),
            closed: AtomicBool::new(false),
            stale: AtomicBool::new(false),
            this: this.clone(),
        });
        node.service.watch(link.id, &link.socket, link.clone())?;
        Ok(link)
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Whether it still leads to whoever has the name that was dialled.
    pub(super) fn is_current(&self) -> bool {
        !self.is_closed() && !self.stale.load(SeqCst)
    }

    pub(super) fn mark_stale(&self) {
        self.stale.store(true, SeqCst);
    }

    /// Never blocks. A message that cannot arrive is followed by the end of the link.
    pub(super) fn send(&self, message: &Message<'_>, passed: &[Arc<OwnedFd>]) {
        let mut buffer = [0; MAX_ENCODED];
        let Some(bytes) = message.encode(&mut buffer) else {
            return self.hang_up();
        };
        let mut outbox = self.outbox.lock();
        match (outbox.unsent.len(), message) {
            (0, _) if socket::send(&self.socket, bytes, passed).is_ok() => {}
            (MAX_UNSENT_DATAGRAMS.., Message::Datagram(_)) => {}
            (MAX_UNSENT.., _) => self.hang_up(),
            (waiting, _) => {
                outbox.unsent.push_back((bytes.to_vec(), passed.to_vec()));
                if waiting == 0 {
                    self.flush(&mut outbox);
                }
            }
        }
    }

    fn flush(&self, outbox: &mut Outbox) {
        let service = &self.node.service;
        let mut interest = EpollFlags::EPOLLIN;
        while let Some((bytes, passed)) = outbox.unsent.front() {
            match socket::send(&self.socket, bytes, passed) {
                Ok(()) => drop(outbox.unsent.pop_front()),
                Err(Errno::EAGAIN) => {
                    interest |= EpollFlags::EPOLLOUT;
                    break;
                }
                // Too many descriptors are in flight, and no event says when that ends.
                Err(Errno::ETOOMANYREFS | Errno::ENOBUFS | Errno::ENOMEM) => {
                    service.schedule(Instant::now() + SHORTAGE_PAUSE, self.this.clone());
                    break;
                }
                Err(_) => {
                    outbox.unsent.clear();
                    self.hang_up();
                }
            }
        }
        match outbox.abandoned && outbox.unsent.is_empty() {
            true => service.forget(self.id, &self.socket),
            false => service.set_interest(self.id, &self.socket, interest),
        }
    }

    /// Both processes read what has been sent so far, and then the end.
    fn hang_up(&self) {
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Both);
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
        self.hang_up();
        self.node.service.forget(self.id, &self.socket);
        self.outbox.lock().unsent.clear();
        let users = std::mem::take(&mut *self.users.lock());
        for pair in users.queue_pairs.values().filter_map(Weak::upgrade) {
            pair.progress();
        }
        for id in users.ids.values().filter_map(Weak::upgrade) {
            id.link_closed(self);
        }
    }

    fn dispatch(self: &Arc<Self>, bytes: &[u8], received: Received) -> Result<(), Violation> {
        match Message::decode(bytes)? {
            Message::Attach(attach) => {
                if let Some(pair) = self.node.queue_pair(attach.to) {
                    pair.attach(self, attach, received);
                }
            }
            Message::Plea(number) => {
                if let Some(pair) = self.node.queue_pair(number) {
                    pair.hear_plea();
                }
            }
            Message::Datagram(datagram) => {
                if let Some(pair) = self.node.queue_pair(datagram.to) {
                    pair.deliver(&datagram);
                }
            }
            Message::Cm(connection, step) => cm::dispatch(self, connection, step)?,
        }
        Ok(())
    }
}

impl Task for Link {
    fn turn(self: Arc<Self>) {
        let mut outbox = self.outbox.lock();
        if !outbox.unsent.is_empty() {
            self.flush(&mut outbox);
        }
        drop(outbox);
        let mut buffer = [0; MAX_ENCODED];
        for _ in 0..BATCH {
            match socket::receive(&self.socket, &mut buffer) {
                Err(Errno::EAGAIN) => return,
                // The reset is reported ahead of what the peer sent before it closed.
                Err(Errno::ECONNRESET | Errno::EINTR) => {}
                Err(_) | Ok(Received { length: 0, .. }) => return self.close(),
                Ok(received) => {
                    if let Err(violation) = self.dispatch(&buffer[..received.length], received) {
                        tracing::debug!(sent = violation.0, "dropping a peer process");
                        return self.close();
                    }
                }
            }
        }
    }
}

/// A listening socket, whose connections become links.
pub(super) struct Door {
    id: u64,
    node: Arc<Node>,
    listener: Option<Weak<Listener>>,
    socket: Mutex<Option<OwnedFd>>,
}

impl Door {
    pub(super) fn open(
        node: &Arc<Node>,
        socket: OwnedFd,
        listener: Option<Weak<Listener>>,
    ) -> io::Result<Arc<Self>> {
        let door = Arc::new(Self {
            id: next_object_id(),
            node: node.clone(),
            listener,
            socket: Mutex::default(),
        });
        let mut slot = door.socket.lock();
        node.service
            .watch(door.id, &*slot.insert(socket), door.clone())?;
        drop(slot);
        Ok(door)
    }

    /// Frees the name at once.
    pub(super) fn close(&self) {
        if let Some(socket) = self.socket.lock().take() {
            self.node.service.forget(self.id, &socket);
        }
    }
}

impl Task for Door {
    fn turn(self: Arc<Self>) {
        let (service, socket) = (&self.node.service, self.socket.lock());
        let Some(socket) = &*socket else { return };
        let mut interest = EpollFlags::EPOLLIN;
        for _ in 0..BATCH {
            let accepted = socket::accept(socket).map_err(io::Error::from);
            match accepted.and_then(|new| Link::new(&self.node, new, self.listener.clone())) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    tracing::debug!(%error, "cannot take a link from a peer process yet");
                    interest = EpollFlags::empty();
                    service.schedule(
                        Instant::now() + SHORTAGE_PAUSE,
                        Arc::<Self>::downgrade(&self),
                    );
                    break;
                }
            }
        }
        service.set_interest(self.id, socket, interest);
    }
}
