//! What happens to a device: events for its objects, its failure and its removal.

use super::Adapter;
use crate::{Error, Result, reactor::CmRouter};
use parking_lot::Mutex;
use rdma_core::{CmEventKind, DeviceEvent};
use std::{
    collections::HashMap,
    io,
    sync::{Arc, atomic::Ordering},
};

/// A device's name and something that happened to it.
pub(crate) type NamedEvent = (String, DeviceEvent);

/// An object that device events name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    QueuePair(u32),
    SharedQueue(u64),
}

impl Subject {
    fn of(event: DeviceEvent) -> Option<Self> {
        use DeviceEvent::*;
        match event {
            QueuePairError(number) | LastReceiveReached(number) => Some(Self::QueuePair(number)),
            SharedQueueLimitReached(id) | SharedQueueError(id) => Some(Self::SharedQueue(id)),
            _ => None,
        }
    }
}

pub(crate) trait Watch: Send + Sync {
    fn device_event(&self, event: DeviceEvent);
}

pub(super) type Watches = Mutex<HashMap<Subject, Arc<dyn Watch>>>;

pub(crate) struct Watching(Arc<Watches>, Subject);

impl Drop for Watching {
    fn drop(&mut self) {
        // The watch's destructor runs after unlocking.
        let _watch = self.0.lock().remove(&self.1);
    }
}

impl Adapter {
    /// Passes the events of `subject` to `watch` until the result is dropped.
    pub fn watch(&self, subject: Subject, watch: Arc<dyn Watch>) -> Watching {
        self.watches.lock().insert(subject, watch);
        Watching(self.watches.clone(), subject)
    }

    /// Resolves when the port next goes down, from the first poll on.
    pub async fn port_down(&self, port: u8) {
        let mut events = self.events.subscribe();
        let wanted = (self.device().name().to_owned(), DeviceEvent::PortDown(port));
        // The only error is that events were missed, since the sender lives as long as `self`.
        while events.recv().await.ok().as_ref() != Some(&wanted) {}
    }

    pub(super) fn handle_event(self: Arc<Self>, event: DeviceEvent) {
        let device = self.device().name();
        tracing::debug!(device, ?event, "device event");
        match event {
            DeviceEvent::CompletionQueueError(queue) => {
                let message = format!("a completion queue of {device} failed");
                let cause = Error::new(io::ErrorKind::ConnectionAborted, message);
                self.queues.fail(Some(queue), &cause);
            }
            DeviceEvent::Fatal => return self.lose("failed"),
            _ => {}
        }
        let watch = Subject::of(event).and_then(|named| self.watches.lock().get(&named).cloned());
        if let Some(watch) = watch {
            watch.device_event(event);
        }
        self.publish(event);
    }

    fn publish(&self, event: DeviceEvent) {
        // It is no error that nobody listens.
        let _ = self.events.send((self.device().name().to_owned(), event));
    }

    /// Fails all that uses the device, and gives it back whatever handles the program still holds.
    fn lose(self: Arc<Self>, how: &str) {
        if self.is_lost.swap(true, Ordering::Relaxed) {
            return;
        }
        let message = format!("the device {} {how}", self.device().name());
        tracing::warn!("{message}");
        self.queues
            .fail(None, &Error::new(io::ErrorKind::NetworkDown, message));
        self.publish(DeviceEvent::Fatal);
        self.stop.cancel();
        self.blocking.runtime().clone().spawn_blocking(move || {
            self.deregister_unused();
            self.device().let_go();
        });
    }

    /// Keeps an id bound to the device, unless it has one or needs none. It fails while the device
    /// has no address. It can block.
    pub fn watch_for_removal(
        self: &Arc<Self>,
        router: impl FnOnce() -> Result<Arc<CmRouter>>,
    ) -> Result<()> {
        let (device, mut is_watched) = (self.device(), self.is_watched.lock());
        if *is_watched || device.reports_removal() {
            return Ok(());
        }
        let router = router()?;
        let bind = |address| {
            let (id, events) = router.create_id().ok()?;
            id.bind(address).ok()?;
            // Another device may serve the same address.
            (id.device()?.0 == device.name()).then_some((self.blocking.guard(id), events))
        };
        let ports = (1..=device.attributes().ports).filter_map(|port| device.addresses(port).ok());
        let (id, mut events) = ports.flatten().find_map(bind).ok_or_else(|| {
            Error::new(
                io::ErrorKind::AddrNotAvailable,
                "none of its addresses can be bound",
            )
        })?;
        *is_watched = true;
        let this = Arc::downgrade(self);
        let watch = async move {
            let _id = id;
            while let Ok(event) = events.next().await {
                if let (CmEventKind::DeviceRemoved, Some(adapter)) = (event, this.upgrade()) {
                    return adapter.lose("was removed");
                }
            }
        };
        (self.blocking.runtime()).spawn(self.stop.clone().run_until_cancelled_owned(watch));
        Ok(())
    }
}
