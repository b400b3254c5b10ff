//! A shared receive queue. Its receives are private, so senders learn of them by acknowledgement.

use super::{
    device::{Context, Domain},
    faults::{Alive, Object},
    keys::Keys,
    model::within,
    qp::{Pair, Receive},
    unsupported,
};
use crate::{
    DeviceEvent, ReceiveRequest,
    error::invalid,
    provider::{Refusal, SharedQueueOps},
};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
};

pub(super) struct SharedQueue {
    pub(super) pool: Arc<Pool>,
    _alive: Alive,
}

super::opaque_debug!(SharedQueue);

pub(super) struct Pool {
    id: u64,
    depth: u32,
    segments: u32,
    context: Arc<Context>,
    pub(super) keys: Arc<Keys>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    receives: VecDeque<Receive>,
    limit: u32,
    /// The queue pairs that found it empty.
    starved: Vec<Weak<Pair>>,
}

impl SharedQueue {
    pub(super) fn new(domain: &Domain, id: u64, depth: u32, segments: u32) -> io::Result<Self> {
        let model = domain.context.model();
        if model.attributes.max_srq_depth == 0 {
            return Err(unsupported("shared receive queues"));
        }
        if depth == 0 {
            return Err(invalid("it needs a depth of at least 1"));
        }
        within("segment count", segments, model.attributes.max_segments)?;
        let pool = Arc::new(Pool {
            id,
            depth: model.grant("depth", depth, model.attributes.max_srq_depth)?,
            segments,
            context: domain.context.clone(),
            keys: domain.keys.clone(),
            state: Mutex::default(),
        });
        let _alive = model.admit(Object::SharedQueue)?;
        Ok(Self { pool, _alive })
    }
}

impl Pool {
    /// Takes a receive. If there is none, `waiter` makes progress when the next is posted.
    pub(super) fn take(&self, waiter: Option<&Weak<Pair>>) -> Option<Receive> {
        let mut state = self.state.lock();
        let Some(receive) = state.receives.pop_front() else {
            if let Some(waiter) = waiter {
                let is_other = |own: &Weak<Pair>| own.strong_count() > 0 && !own.ptr_eq(waiter);
                state.starved.retain(is_other);
                state.starved.push(waiter.clone());
            }
            return None;
        };
        if state.receives.len() < state.limit as usize {
            state.limit = 0;
            let event = DeviceEvent::SharedQueueLimitReached(self.id);
            self.context.raise(event);
        }
        Some(receive)
    }
}

impl SharedQueueOps for SharedQueue {
    fn depth(&self) -> u32 {
        self.pool.depth
    }

    fn arm_limit(&self, limit: u32) -> io::Result<()> {
        within("limit", limit, self.pool.depth)?;
        self.pool.state.lock().limit = limit;
        Ok(())
    }

    unsafe fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<(), Refusal> {
        let mut state = self.pool.state.lock();
        let posted = Refusal::at_first(requests, |request| {
            if state.receives.len() == self.pool.depth as usize {
                return Err(io::Error::from_raw_os_error(libc::ENOMEM));
            }
            let receive = Receive::new(request, self.pool.segments)?;
            state.receives.push_back(receive);
            Ok(())
        });
        let starved = std::mem::take(&mut state.starved);
        drop(state);
        for pair in starved.iter().filter_map(Weak::upgrade) {
            pair.progress();
        }
        posted
    }

    fn destroy(&mut self) -> io::Result<()> {
        self.pool.state.lock().receives.clear();
        Ok(())
    }
}

impl Refusal {
    /// Posts each request until one is refused.
    #[inline]
    pub(super) fn at_first<T>(
        requests: &[T],
        mut post: impl FnMut(&T) -> io::Result<()>,
    ) -> Result<(), Self> {
        let mut requests = requests.iter().enumerate();
        requests.try_for_each(|(accepted, request)| {
            post(request).map_err(|cause| Self { accepted, cause })
        })
    }
}
