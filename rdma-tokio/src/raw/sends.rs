//! The requests of one send queue, from their post until the program takes them.

use super::{Buffers, Destination};
use crate::{Error, Result, queue_pair::RECEIVE_TAG, reactor::DropInBackground};
use rdma_core::MemoryRegion;
use slab::Slab;
use std::collections::VecDeque;

/// What the device may use until a request has finished.
#[derive(Default)]
pub(super) struct Lent {
    pub buffers: Buffers,
    /// The bytes that the request puts in them, if it is a READ or an atomic.
    pub fetched: Option<usize>,
    /// Where a READ lands if the peer's device writes the answer. The pool is never open to peers.
    pub sink: Option<DropInBackground<MemoryRegion>>,
    pub _destination: Option<Destination>,
}

/// Names a request. It must be passed to `take` or to `abandon` once.
#[derive(Clone, Copy)]
pub(super) struct SendId {
    key: usize,
    pub serial: u64,
    pub fetches: bool,
}

struct Request {
    lent: Lent,
    outcome: Option<Result<()>>,
    is_awaited: bool,
}

/// Every request is signalled, and holds its slot until its own completion has been polled.
#[derive(Default)]
pub(super) struct Sends {
    requests: Slab<Request>,
    /// Each one's tag and key, oldest first. On iWARP a send can finish before an earlier READ.
    in_flight: VecDeque<(u32, usize)>,
    serial: u64,
}

impl Sends {
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The tag of the next request.
    pub fn next_tag(&self) -> u32 {
        self.serial as u32 & !RECEIVE_TAG
    }

    pub fn add(&mut self, lent: Lent) -> SendId {
        let (tag, serial, fetches) = (self.next_tag(), self.serial, lent.fetched.is_some());
        self.serial += 1;
        let key = self.requests.insert(Request {
            lent,
            outcome: None,
            is_awaited: true,
        });
        self.in_flight.push_back((tag, key));
        SendId {
            key,
            serial,
            fetches,
        }
    }

    pub fn position(&self, tag: u32) -> Option<usize> {
        self.in_flight.iter().position(|flying| flying.0 == tag)
    }

    pub fn succeed(&mut self, position: usize) {
        if let Some((_, key)) = self.in_flight.remove(position) {
            self.finish(key, Ok(()));
        }
    }

    fn finish(&mut self, key: usize, outcome: Result<()>) {
        match self.requests[key].is_awaited {
            true => self.requests[key].outcome = Some(outcome),
            false => drop(self.requests.remove(key)),
        }
    }

    pub fn has_finished(&self, id: SendId) -> bool {
        self.requests[id.key].outcome.is_some()
    }

    /// Removes a request that has finished.
    pub fn take(&mut self, SendId { key, .. }: SendId) -> (Result<()>, Lent) {
        let Request { lent, outcome, .. } = self.requests.remove(key);
        (outcome.expect("the request has finished"), lent)
    }

    pub fn abandon(&mut self, SendId { key, .. }: SendId) {
        match self.requests[key].outcome.is_some() {
            true => drop(self.requests.remove(key)),
            false => self.requests[key].is_awaited = false,
        }
    }

    /// Fails what is still in flight. `keep` gives what the program gets of its buffers.
    pub fn release(&mut self, error: &Error, keep: &mut impl FnMut(Buffers) -> Buffers) {
        while let Some((_, key)) = self.in_flight.pop_front() {
            let buffers = &mut self.requests[key].lent.buffers;
            *buffers = keep(std::mem::take(buffers));
            self.finish(key, Err(error.clone()));
        }
    }
}
