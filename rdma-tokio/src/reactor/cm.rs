//! Routes the events of one connection manager channel to the ids that they concern.

use super::source;
use crate::{Error, Result};
use futures::{StreamExt, channel::mpsc};
use parking_lot::Mutex;
use rdma_core::{CmChannel, CmEventKind, CmId, Offer, Provider};
use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    task::{Context, Poll},
};
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};

/// More than a connection has in its whole life.
const EVENTS_PER_CONNECTION: usize = 16;

/// An event of one id.
pub(crate) enum CmStep {
    /// A request to a listener. The new id's own events are being collected already.
    Request(CmId, CmEvents, Offer),
    Other(CmEventKind),
}

/// Every connection has one, and tokio's channel is several times as large. The sender is shared,
/// since each clone would add to the capacity.
type Route = Arc<Mutex<mpsc::Sender<CmStep>>>;

pub(crate) struct CmRouter {
    channel: CmChannel,
    /// The private data with which a request is rejected that its listener has no room for.
    busy: Vec<u8>,
    routes: Mutex<Result<BTreeMap<u64, Route>>>,
    /// Held from reading an event until it has been routed, which keeps their order.
    reading: Mutex<()>,
    _stop: DropGuard,
}

impl CmRouter {
    pub fn start(runtime: &Handle, provider: &Provider, busy: Vec<u8>) -> Result<Arc<Self>> {
        let channel = CmChannel::new(provider)?;
        let source = source::register(runtime, channel.clone())?;
        let stop = CancellationToken::new();
        let routes = Mutex::new(Ok(BTreeMap::new()));
        let router = Arc::new(Self {
            channel,
            busy,
            routes,
            reading: Mutex::default(),
            _stop: stop.clone().drop_guard(),
        });
        let task = RouterTask(Arc::downgrade(&router));
        runtime.spawn(stop.run_until_cancelled_owned(async move {
            let route_one =
                |_: &CmChannel| task.0.upgrade().map_or(Ok(Some(())), |own| own.route_one());
            let error = loop {
                if let Err(error) = source::next_event(&source, route_one).await {
                    break error;
                }
            };
            task.0.upgrade().inspect(|router| router.fail(error));
        }));
        Ok(router)
    }

    pub fn has_failed(&self) -> bool {
        self.routes.lock().is_err()
    }

    /// An id for one connection.
    pub fn create_id(self: &Arc<Self>) -> Result<(CmId, CmEvents)> {
        self.create_listening_id(EVENTS_PER_CONNECTION)
    }

    /// An id whose requests are refused while `backlog` of them are unread.
    pub fn create_listening_id(self: &Arc<Self>, backlog: usize) -> Result<(CmId, CmEvents)> {
        let id = CmId::new(&self.channel)?;
        let events = self.subscribe(&id, backlog);
        Ok((id, events))
    }

    fn subscribe(self: &Arc<Self>, id: &CmId, capacity: usize) -> CmEvents {
        // The sender brings one slot of its own.
        let (sender, receiver) = mpsc::channel(capacity.saturating_sub(1));
        if let Ok(routes) = &mut *self.routes.lock() {
            routes.insert(id.id(), Arc::new(Mutex::new(sender)));
        }
        CmEvents {
            router: self.clone(),
            id: id.id(),
            receiver,
        }
    }

    /// `None` if no event waits.
    fn route_one(self: &Arc<Self>) -> rdma_core::Result<Option<()>> {
        let _reading = self.reading.lock();
        let event = self.channel.next_event()?;
        Ok(event.map(|event| self.route(event.id, event.kind)))
    }

    fn route(self: &Arc<Self>, id: u64, kind: CmEventKind) {
        let step = match kind {
            CmEventKind::Request(request, offer) => {
                let events = self.subscribe(&request, EVENTS_PER_CONNECTION);
                CmStep::Request(request, events, offer)
            }
            other => CmStep::Other(other),
        };
        let route = self
            .routes
            .lock()
            .as_ref()
            .ok()
            .and_then(|routes| routes.get(&id).cloned());
        match route.map(|route| route.lock().try_send(step)) {
            Some(Ok(())) => {}
            Some(Err(refused)) if refused.is_full() => {
                let CmStep::Request(request, ..) = refused.into_inner() else {
                    return;
                };
                // The peer then tries again, unless it is gone.
                let _ = request.reject(&self.busy);
            }
            _ => tracing::debug!(id, "dropped a connection manager event that nobody takes"),
        }
    }

    fn fail(&self, error: Error) {
        let mut routes = self.routes.lock();
        if routes.is_ok() {
            let senders = std::mem::replace(&mut *routes, Err(error));
            // A closed channel may drop requests, whose destructors take the lock.
            drop(routes);
            drop(senders);
        }
    }
}

/// Tells the waiting ids when the runtime drops the task.
struct RouterTask(Weak<CmRouter>);

impl Drop for RouterTask {
    fn drop(&mut self) {
        if let Some(router) = self.0.upgrade() {
            router.fail(Error::runtime_gone());
        }
    }
}

/// The events of one id.
pub(crate) struct CmEvents {
    router: Arc<CmRouter>,
    id: u64,
    receiver: mpsc::Receiver<CmStep>,
}

impl CmEvents {
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmStep>> {
        let cause = || self.router.routes.lock().as_ref().err().cloned();
        let step = self.receiver.poll_next_unpin(cx);
        step.map(|step| step.ok_or_else(|| cause().unwrap_or_else(Error::runtime_gone)))
    }

    /// As [`next`](Self::next), for an event that may be in the channel already. That spares it the
    /// way through the reactor.
    pub async fn next_soon(&mut self) -> Result<CmEventKind> {
        // The router's task meets any error too.
        let _ = self.router.route_one();
        self.next().await
    }

    /// The next event of an id that does not listen.
    pub async fn next(&mut self) -> Result<CmEventKind> {
        loop {
            if let CmStep::Other(kind) = std::future::poll_fn(|cx| self.poll_next(cx)).await? {
                return Ok(kind);
            }
        }
    }
}

impl Drop for CmEvents {
    fn drop(&mut self) {
        let _sender = self
            .router
            .routes
            .lock()
            .as_mut()
            .ok()
            .map(|routes| routes.remove(&self.id));
    }
}
