//! One set of send buffers at which all of a device's connections take turns.

use super::{Lease, SizeClass};
use crate::Result;
use parking_lot::Mutex;
use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

pub(crate) struct GlobalSendQueue {
    /// One permit for each free buffer. The semaphore serves its waiters in order.
    permits: Arc<Semaphore>,
    free: Mutex<Vec<Lease>>,
}

impl GlobalSendQueue {
    /// It can block.
    pub fn new(class: &Arc<SizeClass>, buffers: u32) -> Result<Arc<Self>> {
        let free: Vec<_> = (0..buffers).map(|_| class.take()).collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            permits: Arc::new(Semaphore::new(free.len())),
            free: Mutex::new(free),
        }))
    }
}

/// One connection's place in the line.
pub(crate) struct PermitWaiter {
    queue: Arc<GlobalSendQueue>,
    permits: PollSemaphore,
    waker: Waker,
    in_line: bool,
}

impl PermitWaiter {
    /// `waker` runs when a turn comes up, possibly under another connection's lock.
    pub fn new(queue: Arc<GlobalSendQueue>, waker: Waker) -> Self {
        Self {
            permits: PollSemaphore::new(queue.permits.clone()),
            queue,
            waker,
            in_line: false,
        }
    }

    /// Takes a turn, or joins the line.
    pub fn try_take(&mut self) -> Option<SendPermit> {
        let permit = self
            .permits
            .poll_acquire(&mut Context::from_waker(&self.waker));
        self.in_line = permit.is_pending();
        let Poll::Ready(Some(_permit)) = permit else {
            return None;
        };
        Some(SendPermit {
            lease: self.queue.free.lock().pop(),
            queue: self.queue.clone(),
            _permit,
        })
    }

    /// Passes on a turn that this connection no longer needs.
    pub fn leave_line(&mut self) {
        if std::mem::take(&mut self.in_line) {
            self.permits = PollSemaphore::new(self.queue.permits.clone());
        }
    }
}

/// The right to have one data frame in flight, and a buffer for it.
pub(crate) struct SendPermit {
    lease: Option<Lease>,
    queue: Arc<GlobalSendQueue>,
    _permit: OwnedSemaphorePermit,
}

impl SendPermit {
    pub fn lease(&mut self) -> &mut Lease {
        self.lease
            .as_mut()
            .expect("a buffer goes back before its permit does")
    }
}

impl Drop for SendPermit {
    fn drop(&mut self) {
        self.queue.free.lock().extend(self.lease.take());
    }
}
