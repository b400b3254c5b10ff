//! The device objects of one queue pair, from their creation to their destruction.

use super::{
    Kind, Port,
    shared::{Awaited, Phase, Queue, Shared},
    shared_receive_queue::Pooled,
};
use crate::{
    Error, Result,
    adapter::{ReadShare, Subject, Watching},
    reactor::{DropInBackground, Reservation},
};
use parking_lot::Mutex;
use rdma_core::{Capacity, CmId, QueuePair, QueuePairType, Transport};
use std::{sync::Arc, time::Duration};

/// How long a stopped queue pair may take to finish the shared receive that it is filling.
const LAST_RECEIVE_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Objects {
    pub queue_pair: Arc<QueuePair>,
    pub id: Option<CmId>,
    pub reads: Option<ReadShare>,
    watching: Watching,
    reservation: Reservation,
    pool: Option<Arc<Pooled>>,
}

/// Its methods can block.
pub(super) struct Owner {
    /// Locked during a slow call, so that the teardown waits for it.
    objects: Mutex<Option<Objects>>,
    pub shared: Arc<Shared>,
}

impl Owner {
    /// Creates a queue pair that takes receives, and the task that ends it when it fails.
    pub fn start(
        port: &Port,
        kind: Kind,
        pool: Option<Arc<Pooled>>,
        first_packet: u32,
    ) -> Result<Arc<Self>> {
        let adapter = port.adapter();
        let capacity = capacity(port, pool.is_some())?;
        let reservation = match &pool {
            Some(pool) => pool.reserve(capacity.send_depth)?,
            None => (adapter.queues).reserve(capacity.send_depth + capacity.recv_depth)?,
        };
        let (service, queue_key) = match kind {
            Kind::ReliableConnected => (QueuePairType::ReliableConnected, None),
            Kind::UnreliableConnected => (QueuePairType::UnreliableConnected, None),
            Kind::UnreliableDatagram { queue_key } => {
                (QueuePairType::UnreliableDatagram, Some(queue_key))
            }
        };
        let queue_pair = Arc::new(QueuePair::new(
            &adapter.domain,
            service,
            reservation.queue().completion_queue(),
            pool.as_ref().map(|pool| pool.queue()).transpose()?.as_ref(),
            capacity,
        )?);
        let number = queue_pair.number();
        queue_pair.initialize(port.attributes().number, queue_key.unwrap_or(0))?;
        if queue_key.is_some() {
            queue_pair.activate(first_packet)?;
        }
        let queue = Queue::Pair(queue_pair.clone());
        let shared = Shared::attach(port.clone(), queue, capacity, &reservation);
        if queue_key.is_some() {
            shared.update(|state| state.phase = Phase::Ready);
            let receiver = pool.as_ref().map_or(&shared, |pool| &pool.shared);
            receiver.update(|state| state.datagram_pairs.insert(number));
        }
        // iWARP devices do not all raise the event.
        let awaits_last_receive =
            pool.is_some() && adapter.device().attributes().transport != Transport::Iwarp;
        let is_reliable = kind == Kind::ReliableConnected;
        let objects = Objects {
            queue_pair,
            id: None,
            reads: is_reliable.then(|| adapter.share_reads(adapter.config.read_depth)),
            watching: adapter.watch(Subject::QueuePair(number), shared.clone()),
            reservation,
            pool,
        };
        let objects = Mutex::new(Some(objects));
        let owner = Arc::new(Self { objects, shared });
        let teardown = adapter.blocking.guard(Teardown(owner.clone()));
        (adapter.blocking.runtime()).spawn(supervise(teardown, awaits_last_receive));
        Ok(owner)
    }

    pub fn with<T>(&self, call: impl FnOnce(&mut Objects) -> Result<T>) -> Result<T> {
        let mut objects = self.objects.lock();
        self.shared.update(|state| state.check())?;
        call(objects.as_mut().ok_or_else(Error::runtime_gone)?)
    }
}

async fn supervise(teardown: DropInBackground<Teardown>, awaits_last_receive: bool) {
    let (owner, shared) = (teardown.0.clone(), &teardown.0.shared);
    shared.when(Awaited::Failure, |_| ()).await;
    let stop = move || match &*owner.objects.lock() {
        Some(objects) => Ok(objects.queue_pair.set_error()?),
        None => Ok(()),
    };
    if awaits_last_receive && shared.port.adapter().blocking.run(stop).await.is_ok() {
        let last_receive = shared.when(Awaited::LastReceive, |_| ());
        let _ = tokio::time::timeout(LAST_RECEIVE_WAIT, last_receive).await;
    }
}

/// Destroys the objects when it is dropped, which the runtime's shutdown does too.
struct Teardown(Arc<Owner>);

impl Drop for Teardown {
    fn drop(&mut self) {
        let shared = &self.0.shared;
        shared.fail_now(Error::runtime_gone());
        let Some(objects) = self.0.objects.lock().take() else {
            return;
        };
        let Objects {
            queue_pair,
            id,
            reads,
            watching,
            reservation,
            pool,
        } = objects;
        // Both fail harmlessly if it was never connected, or if the device is gone.
        let _ = queue_pair.set_error();
        let _ = id.as_ref().map(CmId::disconnect);
        // Some devices discard a queue pair's completions with it.
        shared.completions.drain();
        // Its number is about to be free for another.
        drop(watching);
        if let Some(pool) = &pool {
            (pool.shared).update(|state| state.datagram_pairs.remove(&queue_pair.number()));
        }
        shared.update(|state| state.queue = None);
        let destroyed = Arc::into_inner(queue_pair).map(QueuePair::destroy);
        drop((id, reads, reservation, pool));
        shared.release(matches!(destroyed, Some(Ok(()))));
        shared.port.adapter().pool.trim();
    }
}

/// The depths are upper bounds, and shrink to what the device holds.
fn capacity(port: &Port, shares_receives: bool) -> Result<Capacity> {
    let (config, limits) = (&port.adapter().config, port.adapter().device().attributes());
    let deepest = limits.max_queue_depth.min(limits.max_cq_entries / 2);
    let recv_depth = if shares_receives {
        0
    } else {
        config.recv_depth
    };
    let mut capacity = Capacity::new(config.send_depth.min(deepest), recv_depth.min(deepest));
    (capacity.send_segments, capacity.recv_segments) = port.adapter().segments()?;
    capacity.inline = config.inline_limit;
    Ok(capacity)
}
