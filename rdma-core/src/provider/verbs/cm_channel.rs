//! The events of rdma_cm.

use super::{
    cm_id::{CmId, Role},
    context::{is_soft_iwarp, query_device, transport_of},
    handle::set_nonblocking,
    library::Library,
    outcome::{created, got_event, returned},
    resolution::Resolution,
    sys::*,
};
use crate::{
    CmEvent, CmEventKind, Error, Offer, Rejection, Transport,
    provider::{CmChannelOps, CmIdOps, ProviderEvent, next_object_id},
};
use libc::c_int;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr::{NonNull, null_mut},
    sync::Arc,
};

/// InfiniBand's reasons for a rejection.
const INVALID_SERVICE_ID: c_int = 8;
const CONSUMER_REJECT: c_int = 28;

/// Reading an event rewrites the addresses, the path and the device of its id, with no lock in
/// librdmacm. This one is held for that, and for no call that waits on the network. It also guards
/// the resolutions under way, by the address of their id.
pub(super) type IdLock = Arc<Mutex<HashMap<usize, Resolution>>>;

#[derive(Debug)]
pub(super) struct CmChannel {
    pointer: NonNull<rdma_event_channel>,
    library: &'static Library,
    id_fields: IdLock,
}

// SAFETY: the channel is only a descriptor.
unsafe impl Send for CmChannel {}
// SAFETY: as above.
unsafe impl Sync for CmChannel {}

impl CmChannel {
    pub(super) fn new(library: &'static Library) -> io::Result<Self> {
        // SAFETY: the call has no precondition.
        let pointer = created(unsafe { library.cm.rdma_create_event_channel() });
        let pointer = pointer.map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT) => {
                let advice = "it needs a device and the kernel module rdma_ucm";
                io::Error::new(io::ErrorKind::NotFound, format!("{cause}; {advice}"))
            }
            _ => cause,
        })?;
        let channel = Self {
            pointer,
            library,
            id_fields: Arc::default(),
        };
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Follows an attempt that timed out with the next, while there is time.
    ///
    /// # Safety
    /// As for [`translate`](Self::translate).
    unsafe fn resolves_again(
        &self,
        event: &rdma_cm_event,
        resolving: &mut HashMap<usize, Resolution>,
    ) -> bool {
        let timed_out = event.event == RDMA_CM_EVENT_ADDR_ERROR && event.status == -libc::ETIMEDOUT;
        let again = resolving.get(&event.id.addr()).is_some_and(|resolution| {
            timed_out
                && resolution.has_time_left()
                // SAFETY: the event keeps its id alive, and `resolving` comes from the lock.
                && unsafe { resolution.attempt(self.library, event.id) }.is_ok()
        });
        if !again {
            resolving.remove(&event.id.addr());
        }
        again
    }

    /// # Safety
    /// The event must be fresh and not acknowledged yet, which keeps its ids and its data alive.
    unsafe fn translate(&self, event: &rdma_cm_event) -> Option<ProviderEvent> {
        use CmEventKind::*;
        // SAFETY: the caller's promise. Ids of the TCP port space get connection parameters.
        let (tag, context, offer) = unsafe {
            (
                (*event.id).context,
                (*event.id).verbs,
                offer(&event.param.conn),
            )
        };
        // A request's id starts with the tag of its listener.
        let (id, role) = Role::from_tag(tag);
        let failed = |attempt, cause| Failed(Error::new(attempt, cause));
        let kind = match event.event {
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                let (listener, id) = (id, next_object_id());
                // SAFETY: a request comes with a new id, which is ours.
                let request = unsafe { self.adopt(event.id, Role::Acceptor.tag(id)) };
                let ops = request.ok()?;
                return Some(ProviderEvent::Request {
                    listener,
                    id,
                    ops,
                    offer,
                });
            }
            RDMA_CM_EVENT_ADDR_RESOLVED => AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => RouteResolved,
            RDMA_CM_EVENT_CONNECT_RESPONSE => Accepted(offer),
            RDMA_CM_EVENT_ESTABLISHED if role == Role::Acceptor => Established,
            // iWARP has no third message, so its connector is established at once.
            // SAFETY: a connected id has a device.
            RDMA_CM_EVENT_ESTABLISHED => Accepted(unsafe { self.iwarp_reply(context, offer) }),
            RDMA_CM_EVENT_REJECTED => {
                // SAFETY: an id that sent or got a request has a device.
                let transport = unsafe { transport_of(context) };
                Rejected(rejection(transport, event.status, offer.private_data))
            }
            RDMA_CM_EVENT_DISCONNECTED => Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => DeviceRemoved,
            RDMA_CM_EVENT_ADDR_ERROR => {
                failed("resolve the peer's address", no_device(cause(event.status)))
            }
            RDMA_CM_EVENT_ROUTE_ERROR => failed("resolve a route", cause(event.status)),
            RDMA_CM_EVENT_CONNECT_ERROR => failed("complete a handshake", cause(event.status)),
            RDMA_CM_EVENT_UNREACHABLE => failed("reach the peer", cause(event.status)),
            // The end of the time-wait state and a bond's failover need no action.
            _ => return None,
        };
        Some(ProviderEvent::Other(CmEvent { id, kind }))
    }

    /// # Safety
    /// `id` must be a new id of this channel, which nothing else owns.
    unsafe fn adopt(
        &self,
        id: *mut rdma_cm_id,
        tag: *mut libc::c_void,
    ) -> io::Result<Box<dyn CmIdOps>> {
        // SAFETY: the caller's promise.
        unsafe {
            (*id).context = tag;
            Ok(Box::new(CmId::new(
                self.library,
                id,
                self.id_fields.clone(),
            )?))
        }
    }

    /// Soft-iWARP reports the two depths of a reply in each other's place.
    ///
    /// # Safety
    /// `context` must be open.
    unsafe fn iwarp_reply(&self, context: *mut ibv_context, mut offer: Offer) -> Offer {
        // SAFETY: the caller's promise.
        if unsafe { query_device(self.library, context) }.is_ok_and(|found| is_soft_iwarp(&found)) {
            std::mem::swap(&mut offer.initiator_depth, &mut offer.responder_resources);
        }
        offer
    }
}

impl CmChannelOps for CmChannel {
    fn create_id(&self, id: u64) -> io::Result<Box<dyn CmIdOps>> {
        let (channel, tag) = (self.pointer.as_ptr(), Role::Creator.tag(id));
        let mut created = null_mut();
        // SAFETY: the channel is alive, and the new id is ours.
        unsafe {
            returned((self.library.cm).rdma_create_id(channel, &mut created, tag, RDMA_PS_TCP))?;
            self.adopt(created, tag)
        }
    }

    fn next_event(&self) -> io::Result<Option<ProviderEvent>> {
        let cm = &self.library.cm;
        let mut resolving = self.id_fields.lock();
        loop {
            let mut event = null_mut();
            // SAFETY: the channel is alive.
            if !got_event(unsafe { cm.rdma_get_cm_event(self.pointer.as_ptr(), &mut event) })? {
                return Ok(None);
            }
            // SAFETY: the event is fresh, and is acknowledged once, after its last use.
            let translated = unsafe {
                let translated = match self.resolves_again(&*event, &mut resolving) {
                    true => None,
                    false => self.translate(&*event),
                };
                cm.rdma_ack_cm_event(event);
                translated
            };
            if translated.is_some() {
                return Ok(translated);
            }
        }
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.pointer.as_ref().fd) }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: every id keeps the channel alive, so none is left.
        unsafe { (self.library.cm).rdma_destroy_event_channel(self.pointer.as_ptr()) }
    }
}

/// # Safety
/// The private data must be null or alive.
unsafe fn offer(parameters: &rdma_conn_param) -> Offer {
    let (data, length) = (parameters.private_data, parameters.private_data_len);
    Offer {
        private_data: match data.is_null() {
            true => Vec::new(),
            // SAFETY: the caller's promise.
            false => unsafe { std::slice::from_raw_parts(data.cast(), length.into()) }.to_vec(),
        },
        initiator_depth: parameters.initiator_depth,
        responder_resources: parameters.responder_resources,
    }
}

fn rejection(transport: Transport, status: c_int, data: Vec<u8>) -> Rejection {
    match (transport, status) {
        (Transport::InfiniBand, INVALID_SERVICE_ID) => Rejection::NoListener,
        (Transport::InfiniBand, CONSUMER_REJECT) => Rejection::Refused(data),
        // Some iWARP drivers give one code for a closed TCP port and for a program's refusal.
        (Transport::Iwarp, _) if !data.is_empty() || status == -libc::ECONNRESET => {
            Rejection::Refused(data)
        }
        (Transport::Iwarp, _) if status == -libc::ECONNREFUSED => Rejection::NoListener,
        _ => Rejection::Other(status),
    }
}

/// The status of an event is a negative `errno`, or a code of the transport.
fn cause(status: c_int) -> io::Error {
    match status {
        ..0 => io::Error::from_raw_os_error(status.saturating_abs()),
        _ => io::Error::other(format!("the transport reports status {status}")),
    }
}

/// Gives one kind to the kernel's ways of saying that no device serves an address.
pub(super) fn no_device(cause: io::Error) -> io::Error {
    match cause.raw_os_error() {
        Some(libc::ENODEV | libc::ENXIO | libc::ENETUNREACH | libc::EADDRNOTAVAIL) => {
            let reason = format!("no RDMA device serves the address: {cause}");
            io::Error::new(io::ErrorKind::AddrNotAvailable, reason)
        }
        _ => cause,
    }
}
