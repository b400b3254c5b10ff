//! One opening of the device, with its own stream of events.

use super::node::Node;
use crate::{
    DeviceEvent,
    provider::shm::{model::Model, os::EventQueue},
};
use std::{io, sync::Arc};

/// A program that never reads its events loses those past this many.
const MAX_UNREAD_EVENTS: usize = 1 << 16;

pub struct Context {
    pub node: Arc<Node>,
    pub events: Arc<EventQueue<DeviceEvent>>,
}

impl Context {
    pub fn new(node: &Arc<Node>) -> io::Result<Self> {
        let events = Arc::new(EventQueue::new()?);
        let mut all = node.device_events.lock();
        all.retain(|events| events.strong_count() > 0);
        all.push(Arc::downgrade(&events));
        let node = node.clone();
        Ok(Self { node, events })
    }

    #[inline]
    pub fn model(&self) -> &Model {
        &self.node.model
    }

    pub fn raise(&self, event: DeviceEvent) {
        if self.events.len() < MAX_UNREAD_EVENTS {
            self.events.push(event);
        }
    }
}
