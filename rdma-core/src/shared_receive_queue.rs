use crate::{
    PostError, ProtectionDomain, ReceiveRequest, Result,
    provider::{SharedQueueOps, next_object_id},
};
use std::sync::Arc;

/// One receive queue for many RC or UD queue pairs.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    ops: Box<dyn SharedQueueOps>,
    id: u64,
    domain: ProtectionDomain,
}

impl SharedReceiveQueue {
    /// Creates a queue for at least `depth` receives of `segments` segments each.
    pub fn new(domain: &ProtectionDomain, depth: u32, segments: u32) -> Result<Self> {
        let id = next_object_id();
        let attempt = format!("create a shared receive queue ({depth} deep, {segments} segments)");
        let ops = domain.ops().create_shared_queue(id, depth, segments);
        let ops = ops.map_err(domain.device().failed(attempt))?;
        let domain = domain.clone();
        Ok(Self(Arc::new(Inner { ops, id, domain })))
    }

    /// Names this queue in events. It is never reused in this process.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The depth granted.
    pub fn depth(&self) -> u32 {
        self.0.ops.depth()
    }

    /// Asks for one [event](crate::DeviceEvent::SharedQueueLimitReached) when fewer than `limit`
    /// receives are left.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        let attempt = format!("set a shared receive queue's limit to {limit}");
        self.0
            .ops
            .arm_limit(limit)
            .map_err(self.0.domain.device().failed(attempt))
    }

    /// Posts a chain of receives.
    ///
    /// # Errors
    /// As for [`QueuePair::post_send`](crate::QueuePair::post_send).
    ///
    /// # Safety
    /// The memory of each accepted request must stay registered, and untouched by the program,
    /// until its completion has been polled or [`destroy`](Self::destroy) has succeeded.
    pub unsafe fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        let posted = unsafe { self.0.ops.post_receive(requests) };
        posted.map_err(|refusal| refusal.on(self.0.domain.device(), "post a shared receive"))
    }

    /// Destroys the queue, after which the device owns none of its receives. Fails while a clone
    /// or a queue pair refers to it.
    pub fn destroy(mut self) -> Result<()> {
        let destroyed = match Arc::get_mut(&mut self.0) {
            Some(inner) => inner.ops.destroy(),
            None => Err(std::io::ErrorKind::ResourceBusy.into()),
        };
        destroyed.map_err(
            self.0
                .domain
                .device()
                .failed("destroy a shared receive queue"),
        )
    }

    pub(crate) fn ops(&self) -> &dyn SharedQueueOps {
        &*self.0.ops
    }
}
