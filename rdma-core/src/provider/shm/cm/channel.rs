//! The program's handle of a channel of connection events.

use super::{
    handle::Handle,
    id::{Event, Id},
};
use crate::{
    CmEvent,
    provider::{
        CmChannelOps, CmIdOps, ProviderEvent,
        shm::{
            error::opaque_debug,
            fabric::ServiceThread,
            model::{Counted, Object},
            os::EventQueue,
        },
    },
};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

pub struct CmChannel {
    events: Arc<EventQueue<Event>>,
    thread: Arc<ServiceThread>,
    _counted: Counted,
}

opaque_debug!(CmChannel);

impl CmChannel {
    pub fn new(thread: Arc<ServiceThread>) -> io::Result<Self> {
        Ok(Self {
            _counted: thread.node.model.admit(Object::CmChannel)?,
            events: Arc::new(EventQueue::new()?),
            thread,
        })
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl CmChannelOps for CmChannel {
    fn create_id(&self, id: u64) -> io::Result<Box<dyn CmIdOps>> {
        let id = Id::new(id, &self.thread.node, &self.events);
        Ok(Box::new(Handle::new(id)?))
    }

    fn next_event(&self) -> io::Result<Option<ProviderEvent>> {
        while let Some(event) = self.events.pop() {
            match event {
                Event::Request(backlog, request, offer) => {
                    backlog.release();
                    // An id that cannot be created rejects its request.
                    if let Ok(handle) = Handle::new(request.clone()) {
                        return Ok(Some(ProviderEvent::Request {
                            listener: backlog.listener,
                            id: request.id,
                            ops: Box::new(handle),
                            offer,
                        }));
                    }
                }
                Event::Other(id, kind) => {
                    if let Some(id) = id.upgrade().filter(|id| !id.is_dropped()) {
                        return Ok(Some(ProviderEvent::Other(CmEvent { id: id.id, kind })));
                    }
                }
            }
        }
        Ok(None)
    }
}
