//! A context, and the objects that are little more than an entry in a table.

use super::{
    channel::Channel,
    faults::{Alive, Object},
    keys::{Extent, Keys},
    link::Hold,
    mailbox::Mailbox,
    model::Model,
    node::{Destination, Node, Running},
    qp::QueuePair,
    shared_queue::SharedQueue,
    unsupported,
};
use crate::{
    Access, DeviceAttributes, DeviceEvent, GidEntry, PortAttributes, Route,
    error::invalid,
    provider::{
        AddressOps, ChannelOps, DeviceOps, DomainOps, QueuePairOps, QueuePairSpec, RegionOps,
        SharedQueueOps, WindowOps,
    },
};
use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering::SeqCst},
};

/// A program that never reads its events loses those past this many.
const MAX_UNREAD_EVENTS: usize = 1 << 16;

pub(super) struct Context {
    pub(super) node: Arc<Node>,
    events: Mailbox<DeviceEvent>,
}

impl Context {
    #[inline]
    pub(super) fn model(&self) -> &Model {
        &self.node.model
    }

    pub(super) fn raise(&self, event: DeviceEvent) {
        if self.events.len() < MAX_UNREAD_EVENTS {
            self.events.push(event);
        }
    }
}

/// Refuses to combine objects whose parents, `ours` and `theirs`, differ.
pub(super) fn check_same<T>(ours: &Arc<T>, theirs: &Arc<T>) -> io::Result<()> {
    match Arc::ptr_eq(ours, theirs) {
        true => Ok(()),
        false => Err(invalid("it belongs to another device or domain")),
    }
}

pub(super) fn check_port(port: u8) -> io::Result<()> {
    match port {
        1 => Ok(()),
        _ => Err(invalid("the only port is 1")),
    }
}

pub(super) struct Device {
    context: Arc<Context>,
    _running: Arc<Running>,
    _alive: Alive,
}

super::opaque_debug!(Device, Domain, Region, Window, Address);

impl Device {
    pub(super) fn open(model: &Arc<Model>) -> io::Result<Self> {
        let (_alive, running) = (model.admit(Object::Context)?, Running::of(model)?);
        let context = Arc::new(Context {
            node: running.node.clone(),
            events: Mailbox::new()?,
        });
        let mut contexts = context.node.contexts.lock();
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(&context));
        drop(contexts);
        Ok(Self {
            context,
            _running: running,
            _alive,
        })
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.events.as_fd()
    }
}

impl DeviceOps for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.context.model().attributes
    }

    fn port(&self, _port: u8) -> io::Result<PortAttributes> {
        Ok(self.context.model().port.lock().clone())
    }

    fn gids(&self, _port: u8) -> io::Result<Vec<GidEntry>> {
        Ok(self.context.model().gids(self.context.node.id))
    }

    fn addresses(&self, _port: u8) -> io::Result<Vec<SocketAddr>> {
        let (v4, v6) = ((Ipv4Addr::LOCALHOST, 0), (Ipv6Addr::LOCALHOST, 0));
        Ok(vec![v4.into(), v6.into()])
    }

    fn next_event(&self) -> io::Result<Option<DeviceEvent>> {
        Ok(self.context.events.pop())
    }

    fn create_domain(&self) -> io::Result<Box<dyn DomainOps>> {
        Ok(Box::new(Domain {
            _alive: self.context.model().admit(Object::Domain)?,
            context: self.context.clone(),
            keys: Arc::default(),
        }))
    }

    fn create_channel(&self) -> io::Result<Box<dyn ChannelOps>> {
        Ok(Box::new(Channel::new(&self.context)?))
    }
}

pub(super) struct Domain {
    pub(super) context: Arc<Context>,
    pub(super) keys: Arc<Keys>,
    _alive: Alive,
}

impl DomainOps for Domain {
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> io::Result<Box<dyn RegionOps>> {
        let model = self.context.model();
        let _alive = model.admit(Object::Region)?;
        let (start, length) = (start.expose_provenance() as u64, length as u64);
        let key = self.keys.add_region(Extent {
            start,
            length,
            access,
        })?;
        if let Some(faults) = model.faults() {
            faults.registered_bytes.fetch_add(length, SeqCst);
        }
        Ok(Box::new(Region {
            context: self.context.clone(),
            keys: self.keys.clone(),
            key,
            length,
            _alive,
        }))
    }

    fn create_window(&self) -> io::Result<Box<dyn WindowOps>> {
        let model = self.context.model();
        if !model.attributes.memory_windows {
            return Err(unsupported("memory windows"));
        }
        Ok(Box::new(Window {
            _alive: model.admit(Object::Window)?,
            key: self.keys.add_window()?,
            keys: self.keys.clone(),
        }))
    }

    fn create_address(&self, route: &Route) -> io::Result<Box<dyn AddressOps>> {
        let node = &self.context.node;
        if !node.model.attributes.unreliable_transports {
            return Err(unsupported("datagrams"));
        }
        let destination = node.resolve(route)?;
        Ok(Box::new(Address {
            _alive: node.model.admit(Object::Address)?,
            link: node.dial_node(destination.node)?,
            keys: self.keys.clone(),
            route: *route,
            destination,
        }))
    }

    fn create_shared_queue(
        &self,
        id: u64,
        depth: u32,
        segments: u32,
    ) -> io::Result<Box<dyn SharedQueueOps>> {
        Ok(Box::new(SharedQueue::new(self, id, depth, segments)?))
    }

    fn create_queue_pair(&self, spec: &QueuePairSpec<'_>) -> io::Result<Box<dyn QueuePairOps>> {
        Ok(Box::new(QueuePair::new(self, spec)?))
    }
}

pub(super) struct Region {
    context: Arc<Context>,
    pub(super) keys: Arc<Keys>,
    pub(super) key: u32,
    length: u64,
    _alive: Alive,
}

impl RegionOps for Region {
    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }

    fn deregister(&mut self) -> io::Result<()> {
        self.keys.remove(self.key)?;
        if let Some(faults) = self.context.model().faults() {
            faults.registered_bytes.fetch_sub(self.length, SeqCst);
        }
        Ok(())
    }
}

pub(super) struct Window {
    pub(super) keys: Arc<Keys>,
    pub(super) key: u32,
    _alive: Alive,
}

impl WindowOps for Window {
    fn remote_key(&self) -> u32 {
        self.key
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // Only a region can be busy.
        let _ = self.keys.remove(self.key);
    }
}

pub(super) struct Address {
    pub(super) keys: Arc<Keys>,
    pub(super) route: Route,
    pub(super) destination: Destination,
    /// `None` if no process has the address.
    pub(super) link: Option<Arc<Hold>>,
    _alive: Alive,
}

impl AddressOps for Address {}
