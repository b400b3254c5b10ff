//! The send queue: putting requests in the ring, and completing them in order.

use super::{
    Need, Standing,
    engine::{Engine, Failure},
    memory::{gather, scatter},
    post::{Ending, Work},
    stores::Chooser,
    timing::{retry_limit, rnr_limit},
    wire::{BROKEN_RECEIVE, PIECE, Wire},
};
use crate::{
    Access, Status,
    provider::shm::{
        model::MAX_MESSAGE,
        outlet::{Lane, RING},
        record::{HEADER, Verb, Words},
    },
};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// A peer's attachment passes through two threads that may be slow to run, as a packet does not.
const LEAST_WAIT_FOR_ATTACHMENT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Requester {
    /// How many requests at the front of the queue have been dealt with.
    sent: usize,
    /// The next request, once it is cleared to go.
    going: Option<Going>,
    /// The READs and atomics that await responses, and how much of the first has come.
    reads: u8,
    response_bytes: usize,
    /// The peer was open when the ring was published up to here, so it will deliver that much.
    confirmed: u64,
    /// Where the ring was when the peer was last asked to make room.
    full_at: u64,
    /// The status with which the oldest request is heading for failure, and since when.
    stall: Option<(Status, Instant)>,
    lacks_receive: bool,
    stores: Chooser,
}

#[derive(Clone, Copy)]
struct Going {
    bytes: usize,
    needs_acknowledgement: bool,
}

impl Requester {
    #[inline]
    pub(super) fn has_unsent(&self, sends: &VecDeque<Work>) -> bool {
        self.sent < sends.len()
    }
}

enum Clearance {
    Go { needs_acknowledgement: bool },
    Wait,
    End(Ending),
}

impl Engine {
    #[inline]
    pub(super) fn request(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        if self.sends.is_empty() {
            wire.settle();
            return Ok(());
        }
        // Read before the cursors, which are final once the peer has stopped.
        let silent = self.model.is_black_hole();
        let gone = !silent && wire.link.is_closed();
        let standing = wire.peer_standing();
        let reachable = !silent && !gone && standing == Standing::Open;

        if self.requester.reads > 0 {
            self.collect_responses(wire)?;
        }
        if reachable {
            self.transmit(wire)?;
        }
        wire.settle();
        if reachable && wire.peer_standing() == Standing::Open {
            self.requester.confirmed = wire.produced(Lane::Requests);
        }
        self.retire(wire)?;

        let has_begun = self.requester.sent > 0 || self.requester.going.is_some();
        match standing {
            _ if self.sends.is_empty() || self.holds_completions() => Ok(()),
            _ if reachable && self.requester.lacks_receive && self.requester.sent == 0 => {
                let limit = rnr_limit(self.rnr_retries(), wire.peer.attach.rnr_timer);
                self.stall(Status::ReceiverNotReady, limit)
            }
            _ if reachable => {
                self.requester.stall = None;
                Ok(())
            }
            _ if !self.is_reliable() => self.lose_requests(),
            Standing::Refused(status) if has_begun => Err(Failure::Request(status)),
            // This races with the disconnection, which on an adapter is far ahead of the retries.
            _ if gone && self.path.as_ref().is_some_and(|path| path.target.managed) => {
                Err(Failure::Request(Status::Flushed))
            }
            _ if gone => Err(Failure::Request(Status::RetryExceeded)),
            _ => self.stall(Status::RetryExceeded, retry_limit(&self.settings)),
        }
    }

    /// Stands in for [`Self::request`] until the peer has connected.
    pub(super) fn await_peer(&mut self) -> Result<(), Failure> {
        let (Some(path), false) = (&self.path, self.sends.is_empty()) else {
            return Ok(());
        };
        let is_there = (path.target.link.as_ref()).is_some_and(|link| !link.is_closed());
        let limit = match (is_there, self.is_reliable()) {
            (false, _) => Some(Duration::ZERO),
            (true, false) => Some(LEAST_WAIT_FOR_ATTACHMENT),
            (true, true) => {
                retry_limit(&self.settings).map(|own| own.max(LEAST_WAIT_FOR_ATTACHMENT))
            }
        };
        match self.stall(Status::RetryExceeded, limit) {
            Err(_) if !self.is_reliable() => self.lose_requests(),
            outcome => outcome,
        }
    }

    /// Fails with `status` once the oldest request has been stuck this way for `limit`.
    fn stall(&mut self, status: Status, limit: Option<Duration>) -> Result<(), Failure> {
        let Some(limit) = limit else { return Ok(()) };
        let now = Instant::now();
        let known = self.requester.stall.filter(|(own, _)| *own == status);
        let (_, since) = *self.requester.stall.insert(known.unwrap_or((status, now)));
        if now >= since + limit {
            return Err(Failure::Request(status));
        }
        self.wake_at(since + limit);
        Ok(())
    }

    /// Nobody tells an unreliable sender that its messages went nowhere.
    fn lose_requests(&mut self) -> Result<(), Failure> {
        // Half a record cannot be taken back, so the ring would be out of step from here on.
        if self
            .requester
            .going
            .take()
            .is_some_and(|going| going.bytes > 0)
        {
            return Err(Failure::Broken);
        }
        self.requester.sent = 0;
        while let Some(work) = self.sends.pop_front() {
            self.finish_send(work.id, work.signaled, Status::Success, 0);
        }
        Ok(())
    }

    fn rnr_retries(&self) -> u8 {
        match self.model.is_iwarp() {
            true => 0,
            false => self.settings.rnr_retry_count,
        }
    }

    #[inline]
    fn holds_completions(&self) -> bool {
        (self.model).is_switched(|faults| &faults.hold_send_completions)
    }

    #[inline]
    fn transmit(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        let start = wire.produced(Lane::Requests);
        while self.requester.has_unsent(&self.sends) {
            let going = match self.requester.going.take() {
                Some(going) => going,
                None => match self.clear(wire) {
                    Clearance::Go {
                        needs_acknowledgement,
                    } => Going {
                        bytes: 0,
                        needs_acknowledgement,
                    },
                    Clearance::Wait => break,
                    Clearance::End(ending) => {
                        self.sends[self.requester.sent].ending = ending;
                        if ending != Ending::Done {
                            break;
                        }
                        self.requester.sent += 1;
                        continue;
                    }
                },
            };
            if !self.stream_request(wire, going, start)? {
                let position = wire.produced(Lane::Requests);
                if std::mem::replace(&mut self.requester.full_at, position) != position {
                    wire.owe(Need::Action);
                }
                break;
            }
        }
        Ok(())
    }

    /// Decides what becomes of the next request, and takes what it needs of the peer's.
    #[inline]
    fn clear(&mut self, wire: &mut Wire) -> Clearance {
        let fail = |status| Clearance::End(Ending::Failed(status));
        let (reliable, iwarp) = (self.is_reliable(), self.model.is_iwarp());
        let rnr_retries = self.rnr_retries();
        let work = &mut self.sends[self.requester.sent];
        if let Ending::Failed(_) = work.ending {
            return Clearance::Wait;
        }
        if let Some((window, region, extent)) = work.bind {
            return match self.memory.keys.bind(window, region, extent, self.id) {
                true => Clearance::End(Ending::Done),
                false => fail(Status::WindowBind),
            };
        }
        let header = &mut work.header;
        let access = match (header.verb.has_response(), iwarp) {
            (false, _) => Access::empty(),
            (true, false) => Access::LOCAL_WRITE,
            (true, true) => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        };
        if header.length > MAX_MESSAGE {
            return fail(Status::LocalLength);
        }
        if !work.inline && !self.memory.allow(&work.segments, access) {
            return fail(Status::LocalProtection);
        }
        let is_acceptor = || self.path.as_ref().is_some_and(|path| path.target.accepted);
        if iwarp && is_acceptor() && wire.has_heard_nothing() {
            return fail(Status::LocalOperation);
        }

        if header.verb.has_response() {
            // A probe asks only whether the peer is there, which is known without troubling it.
            if header.length == 0 && header.key == 0 && !iwarp {
                return Clearance::End(Ending::Done);
            }
            if self.requester.reads == self.settings.initiator_depth {
                return Clearance::Wait;
            }
            header.reads = self.requester.reads + 1;
        }
        let mut doubtful = header.verb != Verb::Send || header.length > wire.longest;
        if header.takes_receive() && wire.peer.attach.receive_depth.is_none() {
            header.rnr_retries = rnr_retries;
            doubtful = true;
        } else if header.takes_receive() {
            let Some(room) = wire.next_receive() else {
                if !reliable {
                    return Clearance::End(Ending::Done);
                }
                if !std::mem::replace(&mut self.requester.lacks_receive, true) {
                    (self.model).count(|counters| counters.receiver_not_ready += 1);
                }
                return Clearance::Wait;
            };
            wire.use_receive();
            self.requester.lacks_receive = false;
            doubtful |= header.length > room || room == BROKEN_RECEIVE;
        }
        Clearance::Go {
            needs_acknowledgement: doubtful,
        }
    }

    /// Copies the next request to the ring, which was at `start` when this batch began, and says
    /// whether all of it is there.
    #[inline]
    fn stream_request(
        &mut self,
        wire: &mut Wire,
        mut going: Going,
        start: u64,
    ) -> Result<bool, Failure> {
        let reliable = self.is_reliable();
        let work = &mut self.sends[self.requester.sent];
        let frame = work.header.request();
        let owed = match going.needs_acknowledgement {
            true => Need::Action,
            false => Need::Notice,
        };
        while going.bytes < frame.span() {
            let space = wire.reserve(Lane::Requests, frame.span() - going.bytes)?;
            let written = (wire.produced(Lane::Requests) - start) as usize;
            // A consumer that keeps up must not keep the caller here.
            let Some((space, length)) = space.filter(|_| written < RING) else {
                self.requester.going = Some(going);
                return Ok(false);
            };
            let (skip, part) = frame.payload(going.bytes, length);
            // SAFETY: the space is at least one aligned line, which holds the words, and `part`
            // fits behind `skip`. The poster keeps the segments valid.
            self.requester.stores.write(length, |stores| unsafe {
                if skip == HEADER {
                    space.cast::<Words>().write(work.header.encode());
                }
                gather(&work.segments, part, space.add(skip), stores);
            });
            wire.produce(Lane::Requests, length, owed);
            going.bytes += length;
            // A sleeping peer is woken after the first piece, so that both ends copy at once.
            if owed == Need::Notice && written < PIECE && written + length >= PIECE {
                wire.settle();
            }
        }
        let end = wire.produced(Lane::Requests);
        work.ending = if work.header.verb.has_response() {
            self.requester.reads += 1;
            Ending::Response
        } else if going.needs_acknowledgement && reliable {
            Ending::Acknowledged(end)
        } else {
            Ending::Placed(end)
        };
        self.requester.sent += 1;
        Ok(true)
    }

    fn collect_responses(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        wire.refresh(Lane::Responses)?;
        let requester = &mut self.requester;
        let sent = self.sends.iter_mut().take(requester.sent);
        for work in sent.filter(|work| work.ending == Ending::Response) {
            let frame = work.header.response();
            while requester.response_bytes < frame.span() {
                let wanted = frame.span() - requester.response_bytes;
                let Some((bytes, length)) = wire.peek(Lane::Responses, wanted) else {
                    return Ok(());
                };
                let (_, part) = frame.payload(requester.response_bytes, length);
                // SAFETY: `part` is no longer than the piece. The poster keeps the segments valid.
                unsafe { scatter(&work.segments, part, bytes) };
                wire.consume(Lane::Responses, length);
                requester.response_bytes += length;
            }
            work.ending = Ending::Done;
            requester.response_bytes = 0;
            requester.reads -= 1;
        }
        Ok(())
    }

    #[inline]
    fn retire(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        while let Some(work) = self.sends.front()
            && !self.holds_completions()
        {
            match work.ending {
                Ending::Done => {}
                Ending::Placed(end) if end <= self.requester.confirmed => {}
                Ending::Placed(end) | Ending::Acknowledged(end)
                    if end <= wire.acknowledged()? => {}
                Ending::Failed(status) => return Err(Failure::Request(status)),
                _ => break,
            }
            let (id, signaled, length) = (work.id, work.signaled, work.header.length);
            self.sends.pop_front();
            self.requester.sent -= 1;
            self.requester.stall = None;
            self.finish_send(id, signaled, Status::Success, length);
        }
        Ok(())
    }
}
