//! Carrying out the peer's requests, strictly in order.

use super::{
    Need, Standing,
    engine::{Engine, Failure, Phase},
    memory::{read_region, scatter, write_region},
    stores::Chooser,
    timing::rnr_limit,
    wire::Wire,
};
use crate::{
    Access, Completion, RemoteAddress, Status,
    provider::shm::{
        Violation,
        outlet::{Lane, RING},
        record::{Header, Verb, Words},
        ring::LINE,
    },
};
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Instant,
};

#[derive(Default)]
pub(super) struct Responder {
    /// A request of which only a part has arrived.
    arriving: Option<Arriving>,
    /// A READ or an atomic whose response has not all fitted in the ring.
    reply: Option<Reply>,
    /// Since when the next request has found the shared receive queue empty.
    starved_since: Option<Instant>,
    /// The peer has run out of RNR retries, so its requests no longer count.
    given_up: bool,
    /// Where the ring of responses was when the peer was last asked to make room.
    full_at: u64,
    stores: Chooser,
}

struct Arriving {
    header: Header,
    bytes: usize,
    /// UC drops a faulty message and carries on.
    dropped: bool,
}

struct Reply {
    header: Header,
    bytes: usize,
    /// What an atomic found.
    old: u64,
}

impl Responder {
    #[inline]
    pub(super) fn is_replying(&self) -> bool {
        self.reply.is_some()
    }
}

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
                    wire.owe(Need::Action);
                }
                return Ok(());
            }
            let Some((line, _)) = wire.peek(Lane::Requests, LINE) else {
                return Ok(());
            };
            let arriving = match self.responder.arriving.take() {
                Some(arriving) => arriving,
                None => {
                    // SAFETY: an aligned line holds the words, and they are read only this once.
                    let header = Header::decode(unsafe { line.cast::<Words>().read_volatile() })?;
                    if header.takes_receive() && !self.find_receive(wire, &header)? {
                        return Ok(());
                    }
                    let checked = self.check_request(wire, &header);
                    Arriving {
                        header,
                        bytes: 0,
                        dropped: self.tolerate(checked)?,
                    }
                }
            };
            self.take_request(wire, arriving)?;
        }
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
        let Some(pool) = &self.pool else {
            return Err(Violation("a message for which no receive was published").into());
        };
        // Nothing here has been acknowledged, so an end that has stopped owes no delivery.
        let was_starved = self.responder.starved_since.is_some();
        if self.phase != Phase::Ready || (was_starved && wire.peer_standing() != Standing::Open) {
            return Ok(false);
        }
        if let Some(receive) = pool.take(Some(&self.this)) {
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
                Standing::Refused(Status::ReceiverNotReady).store(&wire.own.control().flags);
                wire.relieve();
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
    fn take_request(&mut self, wire: &mut Wire, mut arriving: Arriving) -> Result<(), Failure> {
        let header = arriving.header;
        let frame = header.request();
        while arriving.bytes < frame.span() {
            let Some((bytes, length)) = wire.peek(Lane::Requests, frame.span() - arriving.bytes)
            else {
                self.responder.arriving = Some(arriving);
                return Ok(());
            };
            let (skip, part) = frame.payload(arriving.bytes, length);
            let (payload, size) = (bytes.wrapping_add(skip), part.len());
            match header.verb {
                _ if arriving.dropped => {}
                // SAFETY: `part` lies in the piece, and the poster keeps the segments valid.
                Verb::Send => unsafe { scatter(&self.receives[0].segments, part, payload) },
                Verb::Write => {
                    // SAFETY: `part` lies in the piece, and in a region that is held registered.
                    let write = |region| unsafe { write_region(payload, region, size) };
                    let written = self.reach(&header, part, Access::REMOTE_WRITE, write);
                    arriving.dropped = self.tolerate(written)?;
                }
                _ => self.responder.reply = Some(self.execute(header)?),
            }
            wire.consume(Lane::Requests, length);
            arriving.bytes += length;
        }
        match (header.takes_receive(), arriving.dropped) {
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
                // SAFETY: the word is aligned, held registered, and accessed only atomically.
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
        let frame = reply.header.response();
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
                let mut chooser = std::mem::take(&mut self.responder.stores);
                let read = |region| {
                    // SAFETY: `part` fits the space, and lies in a region that is held registered.
                    chooser.write(size, |stores| unsafe {
                        read_region(region, space, size, stores)
                    });
                };
                self.reach(&reply.header, part, Access::REMOTE_READ, read)?;
                self.responder.stores = chooser;
            }
            wire.produce(Lane::Responses, length, Need::Nothing);
            wire.relieve();
            reply.bytes += length;
        }
        Ok(true)
    }
}
