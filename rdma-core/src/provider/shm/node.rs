//! One process's presence on the fabric, shared by all of its contexts.

use super::{
    device::Context,
    link::{Door, Hold, Link},
    model::{Model, node_of},
    qp::Pair,
    service::Service,
    socket,
};
use crate::{Gid, Route, error::invalid};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak, atomic::AtomicU32},
    thread::{self, JoinHandle},
};

pub(super) struct Node {
    pub(super) model: Arc<Model>,
    /// Random; the second half of the GID.
    pub(super) id: u64,
    pub(super) service: Service,
    pub(super) contexts: Mutex<Vec<Weak<Context>>>,
    pub(super) queue_pairs: Mutex<QueuePairs>,
    pub(super) responder_resources: AtomicU32,
    /// The links that this process made, by the name of the socket.
    dialled: Mutex<HashMap<String, Weak<Hold>>>,
}

pub(super) struct QueuePairs {
    pub(super) by_number: HashMap<u32, Arc<Pair>>,
    last_number: u32,
}

impl QueuePairs {
    pub(super) fn unused_number(&mut self) -> u32 {
        loop {
            // Numbers have 24 bits, and InfiniBand reserves 0, 1 and the last.
            self.last_number = (self.last_number + 1) % 0xff_ffff;
            if self.last_number > 1 && !self.by_number.contains_key(&self.last_number) {
                return self.last_number;
            }
        }
    }
}

/// Where a route leads.
pub(super) struct Destination {
    /// `None` if it is no node's address.
    pub(super) node: Option<u64>,
    pub(super) source_gid: Option<Gid>,
    pub(super) source_lid: u16,
}

impl Node {
    pub(super) fn queue_pair(&self, number: u32) -> Option<Arc<Pair>> {
        self.queue_pairs.lock().by_number.get(&number).cloned()
    }

    /// The link to the socket with this name, or `None` if nobody listens there.
    pub(super) fn dial(self: &Arc<Self>, name: String) -> io::Result<Option<Arc<Hold>>> {
        let mut dialled = self.dialled.lock();
        let known = dialled.get(&name).and_then(Weak::upgrade);
        if let Some(link) = known.filter(|link| link.is_current()) {
            return Ok(Some(link));
        }
        let Some(socket) = socket::dial(&name)? else {
            return Ok(None);
        };
        let link = Link::dialled(self, socket)?;
        dialled.retain(|_, link| link.strong_count() > 0);
        dialled.insert(name, Arc::downgrade(&link));
        Ok(Some(link))
    }

    pub(super) fn dial_node(self: &Arc<Self>, node: Option<u64>) -> io::Result<Option<Arc<Hold>>> {
        node.map_or(Ok(None), |node| self.dial(self.socket_name(node)))
    }

    fn socket_name(&self, node: u64) -> String {
        self.model.socket_name(format_args!("node/{node:016x}"))
    }

    pub(super) fn resolve(&self, route: &Route) -> io::Result<Destination> {
        let port = self.model.port.lock().clone();
        let lids = 1_u32 << port.lmc;
        super::device::check_port(route.port)?;
        super::model::within("service level", route.service_level.into(), 15)?;
        super::model::within("LID offset", route.lid_offset.into(), lids - 1)?;
        let gids = self.model.gids(self.id);
        let (node, source_gid) = match route.gid {
            Some(gid) => {
                let source = gids.iter().find(|own| own.index == route.gid_index.into());
                let source = source.ok_or_else(|| invalid("that slot holds no GID"))?;
                let is_own = gids.iter().any(|own| own.gid == gid);
                let node = is_own.then_some(self.id).or(node_of(gid));
                (node, Some(source.gid))
            }
            None if port.needs_gid => return Err(invalid("the port needs a GID in every route")),
            None => {
                let is_own = u32::from(route.lid.wrapping_sub(port.lid)) < lids;
                (is_own.then_some(self.id), None)
            }
        };
        Ok(Destination {
            node,
            source_gid,
            source_lid: port.lid.wrapping_add(route.lid_offset.into()),
        })
    }
}

/// Keeps a node's thread running. Only the program's own handles hold one, so that the thread
/// never has to join itself.
pub(super) struct Running {
    pub(super) node: Arc<Node>,
    door: Arc<Door>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub(super) fn of(model: &Arc<Model>) -> io::Result<Arc<Self>> {
        let mut current = model.running.lock();
        if let Some(running) = current.upgrade() {
            return Ok(running);
        }
        let node = Arc::new(Node {
            model: model.clone(),
            id: getrandom::u64()?,
            service: Service::new()?,
            contexts: Mutex::default(),
            queue_pairs: Mutex::new(QueuePairs {
                by_number: HashMap::new(),
                last_number: getrandom::u32()? >> 8,
            }),
            responder_resources: AtomicU32::new(0),
            dialled: Mutex::default(),
        });
        let door = Door::open(&node, socket::listen(&node.socket_name(node.id))?, None)?;
        let mut running = Self {
            node: node.clone(),
            door,
            thread: None,
        };
        let thread = thread::Builder::new().name("rdma-shm".into());
        running.thread = Some(thread.spawn(move || node.service.run())?);
        let running = Arc::new(running);
        *current = Arc::downgrade(&running);
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.door.close();
        self.node.service.stop();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
