//! Carrying out the peer's requests, strictly in order.

use super::{
    state::{Engine, Failure, Incoming, Phase, Reply},
    timing::rnr_limit,
    wire::Wire,
};
use crate::{
    Access, Completion, RemoteAddress, Status,
    memory::store_shared,
    provider::shm::{
        error::Violation,
        format::{Frame, Header, LINE, Lane, RING, ResponderState, Verb, Wakeup, Words},
        memory::{Lessee, Occasion, scatter},
    },
};
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Instant,
};

fn refusal(remote: Status, local: Option<Status>) -> Failure {
    Failure::Response { remote, local }
}

impl Engine {
    #[inline]
    pub(super) fn respond(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        if self.responder.given_up {
            return Ok(());
        }
        wire.refresh(Lane::Requests)?;
        wire.prefetch(Lane::Requests);
        let enough = wire.produced(Lane::Responses) + RING as u64;
        loop {
            if self.responder.is_replying() && !self.stream_reply(wire, enough)? {
                let position = wire.produced(Lane::Responses);
                if std::mem::replace(&mut self.responder.full_at, position) != position {
                    wire.queue_wakeup(Wakeup::Interrupt);
                }
                return Ok(());
            }
            let Some((line, _)) = wire.peek(Lane::Requests, LINE) else {
                return Ok(());
            };
            let incoming = match self.responder.incoming.take() {
                Some(incoming) => incoming,
                None => {
                    // SAFETY: an aligned line holds the words, and they are read only this once.
                    let header = Header::decode(unsafe { line.cast::<Words>().read_volatile() })?;
                    if header.takes_receive() && !self.find_receive(wire, &header)? {
                        return Ok(());
                    }
                    let checked = self.check_request(wire, &header);
                    if header.verb == Verb::Read && checked.is_ok() {
                        let occasion = match header.wants_lease {
                            true => Occasion::LongRead,
                            false => Occasion::ShortRead,
                        };
                        self.offer_lease(wire, header.key, occasion);
                        // The peer uses it once it sees that its earlier requests have been carried out.
                        wire.publish();
                    }
                    Incoming {
                        header,
                        bytes: 0,
                        dropped: self.tolerate(checked)?,
                    }
                }
            };
            self.take_request(wire, incoming)?;
        }
    }

    pub(super) fn offer_lease(&self, wire: &Wire, key: u32, occasion: Occasion) {
        if !wire.direct.gives_leases {
            return;
        }
        let lessee = Lessee {
            rings: &wire.own,
            link: &wire.link,
            queue_pair: wire.peer.attach.from.queue_pair,
        };
        (self.memory.keys).lease(self.id, key, &lessee, occasion);
    }

    /// Says whether a fault happened that drops the message; passes on one that ends the connection.
    #[inline]
    fn tolerate(&self, outcome: Result<(), Failure>) -> Result<bool, Failure> {
        match outcome {
            Ok(()) => Ok(false),
            Err(Failure::Response { local: None, .. }) if !self.is_reliable() => Ok(true),
            Err(failure) => Err(failure),
        }
    }

    /// Says whether a receive is at the front of the queue.
    #[inline]
    fn find_receive(&mut self, wire: &mut Wire, header: &Header) -> Result<bool, Failure> {
        if !self.receives.is_empty() {
            return Ok(true);
        }
        let Some(shared) = &self.shared else {
            return Err(Violation("a message for which no receive was published").into());
        };
        // Nothing here has been acknowledged, so an end that has stopped owes no delivery.
        let was_starved = self.responder.starved_since.is_some();
        if self.phase != Phase::Ready || (was_starved && wire.peer_state() != ResponderState::Open)
        {
            return Ok(false);
        }
        if let Some(receive) = shared.take(Some(self.this.clone())) {
            self.responder.starved_since = None;
            self.receives.push_back(receive);
            return Ok(true);
        }
        if !was_starved {
            (self.model).count(|counters| counters.receiver_not_ready += 1);
        }
        let now = Instant::now();
        let since = *self.responder.starved_since.get_or_insert(now);
        match rnr_limit(header.rnr_retries, self.settings.rnr_timer) {
            Some(limit) if now >= since + limit => {
                self.responder.given_up = true;
                wire.publish();
                ResponderState::Refused(Status::ReceiverNotReady).store(&wire.own.control().flags);
                wire.mark_progress();
            }
            Some(limit) => self.wake_at(since + limit),
            None => {}
        }
        Ok(false)
    }

    /// Checks the whole of a request before any of it takes effect.
    #[inline]
    fn check_request(&mut self, wire: &Wire, header: &Header) -> Result<(), Failure> {
        let invalid = Err(refusal(Status::RemoteInvalidRequest, None));
        let limits = &self.model.attributes;
        if header.length > wire.longest || (header.immediate.is_some() && !limits.immediate_data) {
            return invalid;
        }
        if header.verb.has_response()
            && (!self.is_reliable() || header.reads.max(1) > self.settings.responder_resources)
        {
            return invalid;
        }
        let whole = 0..header.length as usize;
        match header.verb {
            Verb::Send => {
                let receive = &self.receives[0];
                if header.length > receive.length {
                    let local = self.is_reliable().then_some(Status::LocalLength);
                    return Err(refusal(Status::RemoteInvalidRequest, local));
                }
                if !self.memory.allow(&receive.segments, Access::LOCAL_WRITE) {
                    let local = Some(Status::LocalProtection);
                    return Err(refusal(Status::RemoteOperation, local));
                }
                Ok(())
            }
            Verb::Write => self.reach(header, whole, Access::REMOTE_WRITE, |_| ()),
            Verb::Read => self.reach(header, whole, Access::REMOTE_READ, |_| ()),
            _ if !limits.atomics || !header.address.is_multiple_of(8) => invalid,
            _ => Ok(()),
        }
    }

    /// Runs `touch` on `part` of what the request names, unless that is empty.
    fn reach(
        &self,
        header: &Header,
        part: Range<usize>,
        access: Access,
        touch: impl FnOnce(*mut u8),
    ) -> Result<(), Failure> {
        if part.is_empty() {
            return Ok(());
        }
        let target = RemoteAddress {
            address: header.address.wrapping_add(part.start as u64),
            key: header.key,
        };
        let reached = (self.memory.keys).reach(self.id, target, part.len(), access, touch);
        reached.ok_or(refusal(Status::RemoteAccess, None))
    }

    /// Consumes as much of a request as has arrived.
    #[inline]
    fn take_request(&mut self, wire: &mut Wire, mut incoming: Incoming) -> Result<(), Failure> {
        let header = incoming.header;
        let frame = header.request();
        while incoming.bytes < frame.span() {
            let Some((bytes, length)) = wire.peek(Lane::Requests, frame.span() - incoming.bytes)
            else {
                self.responder.incoming = Some(incoming);
                return Ok(());
            };
            let (skip, part) = frame.payload(incoming.bytes, length);
            let (payload, size) = (bytes.wrapping_add(skip), part.len());
            match header.verb {
                _ if incoming.dropped => {}
                // SAFETY: `part` lies in the piece, and the poster keeps the segments valid.
                Verb::Send => unsafe { scatter(&self.receives[0].segments, part, payload) },
                Verb::Write => {
                    // SAFETY: `part` lies in the piece, and in a region that is held registered.
                    let write = |region| unsafe { store_shared(payload, region, size) };
                    let written = self.reach(&header, part, Access::REMOTE_WRITE, write);
                    incoming.dropped = self.tolerate(written)?;
                }
                _ => self.responder.reply = Some(self.execute(header)?),
            }
            wire.consume(Lane::Requests, length);
            incoming.bytes += length;
        }
        match (header.takes_receive(), incoming.dropped) {
            (false, _) => {}
            // The peer counts the receive as used, so it is offered again.
            (true, true) => self.publish_receive(0),
            (true, false) => self.finish_receive(Completion {
                length: header.length,
                immediate: header.immediate,
                written: header.verb == Verb::Write,
                ..Completion::default()
            }),
        }
        Ok(())
    }

    fn execute(&self, header: Header) -> Result<Reply, Failure> {
        let mut old = 0;
        if header.verb.is_atomic() {
            self.reach(&header, 0..8, Access::REMOTE_ATOMIC, |word| {
                // SAFETY: the word is aligned and held registered, and copies leave words whole.
                let word = unsafe { AtomicU64::from_ptr(word.cast()) };
                let [first, second] = header.operands;
                old = match header.verb {
                    Verb::FetchAdd => word.fetch_add(first, SeqCst),
                    _ => (word.compare_exchange(first, second, SeqCst, SeqCst))
                        .unwrap_or_else(|found| found),
                };
            })?;
        }
        Ok(Reply {
            header,
            bytes: 0,
            old,
        })
    }

    /// Copies the pending response to its ring, and says whether all of it is there.
    fn stream_reply(&mut self, wire: &mut Wire, enough: u64) -> Result<bool, Failure> {
        let Some(mut reply) = self.responder.reply.take() else {
            return Ok(true);
        };
        let frame = Frame::response(reply.header.length);
        while reply.bytes < frame.span() {
            let space = wire.reserve(Lane::Responses, frame.span() - reply.bytes)?;
            let Some((space, length)) = space.filter(|_| wire.produced(Lane::Responses) < enough)
            else {
                self.responder.reply = Some(reply);
                return Ok(false);
            };
            if reply.header.verb.is_atomic() {
                // SAFETY: the space is an aligned line.
                unsafe { space.cast::<u64>().write(reply.old) };
            } else {
                let (_, part) = frame.payload(reply.bytes, length);
                let size = part.len();
                let mut tuner = std::mem::take(&mut self.responder.stores);
                let read = |region: *mut u8| {
                    // SAFETY: `part` fits the space, and lies in a region that is held registered.
                    tuner.write(size, |stores| unsafe {
                        stores.copy_shared(region, space, size)
                    });
                };
                self.reach(&reply.header, part, Access::REMOTE_READ, read)?;
                self.responder.stores = tuner;
            }
            wire.produce(Lane::Responses, length, Wakeup::None);
            wire.mark_progress();
            reply.bytes += length;
        }
        Ok(true)
    }
}
