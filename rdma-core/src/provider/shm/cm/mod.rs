//! The connection manager: InfiniBand's three-way handshake, between addresses of this host.

mod handshake;
mod host;
mod id;
mod listener;

pub(super) use host::is_local;
pub(super) use id::Id;
pub(super) use listener::Listener;

use super::{
    Violation,
    faults::{Alive, Object},
    link::Link,
    mailbox::Mailbox,
    message::Step,
    model::Model,
    node::Running,
};
use crate::{
    CmEvent, CmEventKind, CmId, Offer,
    provider::{CmChannelOps, CmIdOps, ProviderEvent},
};
use id::Handle;
use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Weak},
};

enum Event {
    Request(Arc<Listener>, Arc<Id>, Offer),
    Other(Weak<Id>, CmEventKind),
}

pub(super) struct Channel {
    events: Arc<Mailbox<Event>>,
    running: Arc<Running>,
    _alive: Alive,
}

super::opaque_debug!(Channel);

impl Channel {
    pub(super) fn new(model: &Arc<Model>) -> io::Result<Self> {
        Ok(Self {
            _alive: model.admit(Object::CmChannel)?,
            events: Arc::new(Mailbox::new()?),
            running: Running::of(model)?,
        })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl CmChannelOps for Channel {
    fn create_id(&self, id: u64) -> io::Result<Box<dyn CmIdOps>> {
        let id = Id::new(id, &self.running.node, &self.events);
        Ok(Box::new(Handle::new(id)?))
    }

    fn next_event(&self) -> io::Result<Option<ProviderEvent>> {
        while let Some(event) = self.events.pop() {
            match event {
                Event::Request(listener, request, offer) => {
                    listener.request_was_read();
                    // An id that cannot be created rejects its request.
                    if let Ok(handle) = Handle::new(request.clone()) {
                        return Ok(Some(ProviderEvent::Request {
                            listener: listener.id,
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

/// Acts on a step that came over `link`.
pub(super) fn dispatch(link: &Arc<Link>, connection: u64, step: Step<'_>) -> Result<(), Violation> {
    let (data, limit) = match step {
        Step::Request { terms, .. } => (terms.data, CmId::MAX_CONNECT_DATA),
        Step::Accept(terms) => (terms.data, CmId::MAX_ACCEPT_DATA),
        Step::Reject(data) => (data, CmId::MAX_REJECT_DATA),
        _ => (&[][..], 0),
    };
    if data.len() > limit {
        return Err(Violation("too much private data"));
    }
    if link.node.model.is_black_hole() {
        return Ok(());
    }
    let known = link.users.lock().ids.get(&connection).cloned();
    match (step, known.as_ref().and_then(Weak::upgrade)) {
        (Step::Request { .. }, Some(_)) => return Err(Violation("the same request twice")),
        (Step::Request { .. }, None) => listener::take_request(link, connection, step)?,
        (_, Some(id)) => id.take_step(link, step),
        (_, None) => {}
    }
    Ok(())
}

/// Private data as InfiniBand delivers it: the whole field.
fn padded(model: &Model, data: &[u8], field: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    if !model.is_iwarp() {
        data.resize(field, 0);
    }
    data
}
