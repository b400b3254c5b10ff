//! Everything behind a link's lock.

use super::{
    carrier::Carrier,
    counters::Listing,
    rdma::{Rdma, Session},
    rest::Calm,
};
use crate::{
    Error, Result, Stats,
    protocol::{Message, TURN, TransferId},
    queue_pair::{Requests, Status},
    reactor::{ALL, AfterUnlock, Condition, Monitored, TrafficPattern, Waitable, charge_for_bytes},
};
use bytes::Bytes;
use rdma_core::Completion;
use std::{io, task::Waker};
use tokio_util::sync::CancellationToken;

/// The most bytes that are handled under the lock of the completion queue, which others share.
const SHORT_WORK: usize = 16 << 10;

/// What a task can wait for. Each also ends with the link's failure.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    /// For a call that is going to be refused.
    Refusal,
    /// The handshake's last step.
    Ready,
    /// A message or the end of the stream.
    Message,
    /// Room for a message.
    Room,
    /// The posting of every admitted message.
    Posted,
    /// The completion of this many messages.
    Sent(u64),
    /// The peer's answer to the end of the stream.
    Closed,
    /// The device's last use of this transfer's memory. After a failure, that is the teardown.
    Transfer(TransferId),
    /// The drop of the last handle.
    Abandoned,
    /// The moment to tear the link down.
    Ending,
    /// The peer's end of stream, or its drop.
    PeerClosed,
    /// The end of the teardown, which a failure only begins.
    Released,
}

impl Condition for Awaited {
    #[inline(always)]
    fn place(self) -> (usize, u64) {
        match self {
            Self::Refusal => (0, 0),
            Self::Ready => (1, 0),
            Self::Message => (2, 0),
            Self::Room => (3, 0),
            Self::Posted => (4, 0),
            Self::Sent(messages) => (5, messages),
            Self::Closed => (6, 0),
            Self::Transfer(id) => (7, id.ordinal),
            Self::Abandoned => (8, 0),
            Self::Ending => (9, 0),
            Self::PeerClosed => (10, 0),
            Self::Released => (11, 0),
        }
    }

    /// Some devices complete a WRITE as it is posted. A task that took that completion itself would
    /// go on for its whole budget, while one that had to wait got a single turn.
    fn polls_first(self) -> bool {
        !matches!(self, Self::Transfer(_))
    }

    fn is_ordered(self) -> bool {
        matches!(self, Self::Room)
    }
}

pub(super) struct State {
    pub session: Session,
    pub status: Status,
    pub carrier: Carrier,
    pattern: TrafficPattern,
    /// Has the driver give this link a turn.
    resume: Waker,
    /// Something waits to be posted or delivered, and no completion is sure to come for it.
    needs_turn: bool,
    is_resume_due: bool,
    /// Something has happened that a waiter or the end of the change must see to.
    changed: bool,
    pub listing: Listing,
    pub calm: Calm,
    /// A task tears the link down when it ends. Before that, its handshake does.
    pub is_supervised: bool,
    /// Until the link has been accepted: cancelled if its listener is dropped.
    pub listener: Option<CancellationToken>,
}

impl State {
    pub fn new(session: Session, status: Status, carrier: Carrier, resume: Waker) -> Self {
        Self {
            session,
            status,
            carrier,
            pattern: TrafficPattern::default(),
            resume,
            needs_turn: false,
            is_resume_due: false,
            changed: false,
            listing: Listing::default(),
            calm: Calm::default(),
            is_supervised: false,
            listener: None,
        }
    }

    pub fn post_initial_receives(&mut self) -> Result<()> {
        let rdma = self.carrier.rdma_mut().ok_or_else(|| self.status.cause())?;
        rdma.post_initial_receives(&self.status)
    }

    /// Posts all that is due.
    #[inline]
    pub fn transmit(&mut self) {
        self.needs_turn = self
            .carrier
            .rdma()
            .is_some_and(|rdma| rdma.undelivered_bytes() > 0);
        self.post(false);
    }

    /// With `cork`, a last, partial frame waits for more messages to join it.
    #[inline]
    fn post(&mut self, cork: bool) {
        self.changed = true;
        match self.carrier.post(&mut self.session, &self.status, cork) {
            Ok(leftover) => self.needs_turn |= leftover.needs_turn,
            Err(error) => self.status.note_refused_post(error),
        }
    }

    /// Passes frames to the session until it has copied `limit` bytes.
    #[inline]
    fn deliver(&mut self, limit: usize) -> Result<bool> {
        match self.status.has_failed() {
            true => Ok(false),
            false => self.carrier.deliver(&mut self.session, limit),
        }
    }

    #[inline(always)]
    fn refuses(&self) -> bool {
        self.session.is_closing() || self.status.has_failed() || self.session.peer_stopped()
    }

    /// Commits a message and posts it from the caller's memory, and says whether it could.
    pub fn post_borrowed(&mut self, message: &[u8]) -> bool {
        let is_open = !self.refuses();
        let Some(rdma) = self.carrier.rdma_mut().filter(|_| is_open) else {
            return false;
        };
        self.pattern.note_sent();
        let was_posted = rdma.post_borrowed(&mut self.session, &self.status, message);
        was_posted.unwrap_or_else(|error| {
            self.status.note_refused_post(error);
            true
        })
    }

    /// Commits a message, and says whether it could.
    #[inline(always)]
    pub fn admit(&mut self, message: Message) -> bool {
        if self.refuses() {
            self.discard(message);
            return false;
        }
        self.changed |= !self.listing.is_stale();
        self.pattern.note_sent();
        self.session.admit(message);
        true
    }

    /// Drops a message after unlocking.
    #[cold]
    fn discard(&mut self, message: Message) {
        self.changed = true;
        self.session
            .spent()
            .extend([message.first].into_iter().chain(message.rest));
    }

    /// Admits a message that goes out when its frame fills or when this task yields.
    #[inline]
    pub fn feed(&mut self, message: Bytes) -> Result<()> {
        if !self.admit(message.into()) {
            return Err(self.refusal());
        }
        if !self.pattern.corks(self.session.unread_messages() > 0) && !self.needs_turn {
            self.transmit();
            return Ok(());
        }
        // Whatever ends a stall starts a turn too.
        if !self.session.is_stalled() && self.session.fills_a_frame() {
            self.post(true);
        }
        self.changed |= !std::mem::replace(&mut self.needs_turn, true);
        Ok(())
    }

    /// Why a message was not admitted.
    #[cold]
    pub fn refusal(&self) -> Error {
        match self.session.is_closing() {
            true => Error::new(
                io::ErrorKind::BrokenPipe,
                "cannot send on a connection that has been closed",
            ),
            false => self.send_error(),
        }
    }

    /// The outcome of [`Awaited::Sent`].
    #[inline]
    pub fn sent(&self, messages: u64) -> Result<()> {
        self.session
            .has_sent(messages)
            .then_some(())
            .ok_or_else(|| self.send_error())
    }

    /// The outcome of [`Awaited::Closed`].
    pub fn closed(&self) -> Result<()> {
        self.session
            .is_closed()
            .then_some(())
            .ok_or_else(|| self.send_error())
    }

    /// The failure, unless it is only the disconnection that follows an orderly end.
    pub fn check_uncut(&self) -> Result<()> {
        let session = &self.session;
        let is_orderly = session.peer_ended() || session.peer_stopped() || session.is_closed();
        match self.status.has_failed() && !is_orderly {
            true => self.status.check(),
            false => Ok(()),
        }
    }

    #[cold]
    fn send_error(&self) -> Error {
        match self.status.has_failed() && !self.session.peer_stopped() {
            true => self.status.cause(),
            false => Error::new(io::ErrorKind::BrokenPipe, "the peer dropped the connection"),
        }
    }

    /// The outcome of [`Awaited::Message`].
    #[inline]
    pub fn receive(&mut self) -> Result<Option<Bytes>> {
        let Some(message) = self.session.take_message() else {
            return match self.session.peer_ended() {
                true => Ok(None),
                false => Err(self.status.cause()),
            };
        };
        self.changed |= !self.listing.is_stale();
        self.pattern.note_received();
        charge_for_bytes(message.len());
        if self.carrier.can_refill(&self.session) {
            self.post(true);
        }
        Ok(Some(message))
    }

    /// The link's own counters, without those of its completion queue.
    pub fn stats(&self) -> Stats {
        Stats {
            connections: (!matches!(self.carrier, Carrier::Released)).into(),
            pinned_bytes: self
                .carrier
                .rdma()
                .map_or(0, |rdma| rdma.held_bytes() as u64),
            ..self.session.stats
        }
        .with_failure(self.check_uncut().err().filter(|_| self.session.is_ready()))
    }
}

impl Waitable for State {
    type Awaited = Awaited;
    type Deposit = Message;

    #[inline(always)]
    fn admits(&self, awaited: Awaited) -> usize {
        let (session, has_failed) = (&self.session, self.status.has_failed());
        let holds = match awaited {
            Awaited::Message if !(has_failed || session.answered_end()) => {
                return session.unread_messages();
            }
            // One at a time, so that messages keep the order of their calls.
            Awaited::Room if !(has_failed || session.is_closing()) => {
                return session.has_room().into();
            }
            Awaited::Refusal | Awaited::Message | Awaited::Room => true,
            Awaited::Ready => session.is_ready(),
            Awaited::Posted if self.carrier.rdma().is_some() => session.has_posted_all(),
            // No device carries on with what a socket has not taken.
            Awaited::Posted => {
                session.has_sent(session.admitted()) || session.has_discarded(session.admitted())
            }
            Awaited::Sent(messages) => {
                session.has_sent(messages) || session.has_discarded(messages)
            }
            Awaited::Closed => session.is_closed() || session.has_discarded(session.admitted()),
            Awaited::Transfer(id) => {
                return ALL
                    * usize::from(session.transfers.has_finished(id) || self.status.is_released());
            }
            Awaited::PeerClosed => session.answered_end() || session.peer_stopped(),
            Awaited::Released => return ALL * usize::from(self.status.is_released()),
            Awaited::Abandoned => session.is_abandoned(),
            Awaited::Ending => self.status.has_stopped() || session.is_finished(),
        };
        ALL * usize::from(holds || has_failed)
    }

    /// The supervisor always waits, and a receiver mostly does.
    #[inline(always)]
    fn closed_lines(&self) -> u16 {
        let (session, line) = (&self.session, |awaited: Awaited| 1 << awaited.place().0);
        if self.status.has_stopped() || session.is_abandoned() {
            return 0;
        }
        let has_nothing_to_read = session.unread_messages() == 0 && !session.peer_ended();
        line(Awaited::Abandoned)
            | line(Awaited::Ending)
            | (line(Awaited::Message) * u16::from(has_nothing_to_read))
    }

    #[inline]
    fn serve(&mut self, message: Message) -> Awaited {
        if !self.admit(message) {
            return Awaited::Refusal;
        }
        self.needs_turn = true;
        Awaited::Sent(self.session.await_admitted())
    }
}

impl Monitored for State {
    #[inline]
    fn is_unchanged(&self) -> bool {
        !self.changed
    }

    #[inline(always)]
    fn settle(&mut self, after: &mut AfterUnlock) {
        self.changed = false;
        self.listing.mark_stale();
        after.drop_messages(self.session.spent());
        after.drop_values(&mut self.session.transfers.spent);
        if self.needs_turn && !std::mem::replace(&mut self.is_resume_due, true) {
            after.wake(self.resume.clone());
        }
    }

    /// Nothing more joins what this task has fed.
    #[inline]
    fn before_waiting(&mut self) {
        if self.needs_turn {
            self.transmit();
        }
    }

    #[inline]
    fn hands_over(&self) -> bool {
        self.pattern.hands_over()
    }
}

impl Requests for State {
    const UNEXPECTED: io::ErrorKind = io::ErrorKind::ConnectionAborted;

    #[inline]
    fn status(&mut self) -> &mut Status {
        &mut self.status
    }

    #[inline]
    fn complete(&mut self, completion: &Completion) -> bool {
        let Some(rdma) = self
            .carrier
            .rdma_mut()
            .filter(|_| !self.status.has_failed())
        else {
            return true;
        };
        if completion.status != rdma_core::Status::Success {
            self.status.note_failed_request(completion.status);
            return true;
        }
        let is_expected = rdma.complete(completion, &mut self.session);
        self.session.stats.unexpected_completions += u64::from(!is_expected);
        is_expected
    }

    #[inline]
    fn has_long_work(&self) -> bool {
        let arrived = self.carrier.rdma().map_or(0, Rdma::undelivered_bytes);
        arrived > SHORT_WORK || self.session.has_output_over(SHORT_WORK)
    }

    #[inline]
    fn take_turn(&mut self) {
        // The peer's close must not be confirmed once nobody can accept the link any more.
        if self
            .listener
            .as_ref()
            .is_some_and(CancellationToken::is_cancelled)
        {
            self.fail(Error::new(
                io::ErrorKind::ConnectionReset,
                "the listener was dropped",
            ));
        }
        let has_more = self.deliver(TURN).unwrap_or_else(|fault| {
            self.fail(fault);
            false
        });
        self.transmit();
        self.needs_turn |= has_more;
    }

    fn note_resumed(&mut self) {
        self.is_resume_due = false;
    }

    /// The messages that had arrived are still to be read.
    fn before_failure(&mut self) {
        if let Some(rdma) = self.carrier.rdma_mut() {
            if let Err(fault) = rdma.deliver(&mut self.session, usize::MAX) {
                self.status.stop(fault.into());
            }
            rdma.handle_failure(&mut self.session);
        }
        self.session.handle_failure();
    }

    fn release(&mut self, was_destroyed: bool) -> Box<dyn Send> {
        Box::new((
            std::mem::take(&mut self.carrier),
            self.session.release(!was_destroyed),
        ))
    }
}
