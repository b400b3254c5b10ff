//! A listening socket, whose connections become links.

use super::{
    link::{BATCH, Handler, SHORTAGE_PAUSE},
    node::Node,
};
use crate::provider::{
    next_object_id,
    shm::os::{Task, socket},
};
use nix::sys::epoll::EpollFlags;
use parking_lot::Mutex;
use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
    time::Instant,
};

pub struct Acceptor {
    id: u64,
    node: Arc<Node>,
    listener: Option<Weak<dyn Handler>>,
    socket: Mutex<Option<OwnedFd>>,
}

impl Acceptor {
    pub fn open(
        node: &Arc<Node>,
        socket: OwnedFd,
        listener: Option<Weak<dyn Handler>>,
    ) -> io::Result<Arc<Self>> {
        let acceptor = Arc::new(Self {
            id: next_object_id(),
            node: node.clone(),
            listener,
            socket: Mutex::default(),
        });
        let mut slot = acceptor.socket.lock();
        node.event_loop
            .watch(acceptor.id, &*slot.insert(socket), acceptor.clone())?;
        drop(slot);
        Ok(acceptor)
    }

    /// Frees the name at once.
    pub fn close(&self) {
        if let Some(socket) = self.socket.lock().take() {
            self.node.event_loop.forget(self.id, &socket);
        }
    }
}

impl Task for Acceptor {
    fn turn(self: Arc<Self>) {
        let (event_loop, socket) = (&self.node.event_loop, self.socket.lock());
        let Some(socket) = &*socket else { return };
        let mut interest = EpollFlags::EPOLLIN;
        for _ in 0..BATCH {
            let accepted = socket::accept(socket).map_err(io::Error::from);
            match accepted.and_then(|new| self.node.link(new, self.listener.clone())) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    tracing::debug!(%error, "cannot take a link from a peer process yet");
                    interest = EpollFlags::empty();
                    event_loop.schedule(
                        Instant::now() + SHORTAGE_PAUSE,
                        Arc::<Self>::downgrade(&self),
                    );
                    break;
                }
            }
        }
        event_loop.set_interest(self.id, socket, interest);
    }
}
