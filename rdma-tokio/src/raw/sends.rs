//! The requests of one send queue, from their post until the program takes them.

use super::{Buffers, Destination, receives::RECEIVE_TAG};
use crate::{Error, Result, reactor::DropInBackground};
use rdma_core::MemoryRegion;
use slab::Slab;
use std::collections::VecDeque;

/// What the device may use until a request has finished.
#[derive(Default)]
pub(super) struct Lent {
    pub buffers: Buffers,
    /// The bytes that the request puts in them, if it is a READ or an atomic.
    pub fetched: Option<usize>,
    /// Where a READ lands on iWARP, whose peer writes the answer. The pool is never open to peers.
    pub landing: Option<DropInBackground<MemoryRegion>>,
    pub _destination: Option<Destination>,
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
    next_tag: u32,
}

impl Sends {
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn unused_tag(&mut self) -> u32 {
        self.next_tag = (self.next_tag + 1) & !RECEIVE_TAG;
        self.next_tag
    }

    /// Gives the key, which must be passed to `take` or to `abandon` once.
    pub fn add(&mut self, tag: u32, lent: Lent) -> usize {
        let key = self.requests.insert(Request {
            lent,
            outcome: None,
            is_awaited: true,
        });
        self.in_flight.push_back((tag, key));
        key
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

    pub fn has_finished(&self, key: usize) -> bool {
        self.requests[key].outcome.is_some()
    }

    /// Removes a request that has finished.
    pub fn take(&mut self, key: usize) -> (Result<()>, Lent) {
        let Request { lent, outcome, .. } = self.requests.remove(key);
        (outcome.expect("the request has finished"), lent)
    }

    pub fn abandon(&mut self, key: usize) {
        match self.has_finished(key) {
            true => drop(self.requests.remove(key)),
            false => self.requests[key].is_awaited = false,
        }
    }

    /// Fails what is still in flight. `keep` gives what the program gets of its buffers.
    pub fn release(&mut self, error: &Error, keep: fn(Buffers) -> Buffers) {
        while let Some((_, key)) = self.in_flight.pop_front() {
            let buffers = &mut self.requests[key].lent.buffers;
            *buffers = keep(std::mem::take(buffers));
            self.finish(key, Err(error.clone()));
        }
    }
}
