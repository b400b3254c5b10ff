//! Everything behind the lock of a connection over rails, and how its output reaches the links.

use super::{
    exposure::Exposure,
    rail::{Member, Posting},
    report::History,
    work::Work,
};
use crate::{
    Error, Result, Stats,
    link::{counters::Listing, rest::Calm},
    protocol::{
        Message,
        rails::{Bond, Output},
    },
    reactor::{ALL, AfterUnlock, Condition, Monitor, Monitored, Waitable, charge_for_bytes},
};
use bytes::Bytes;
use smallvec::SmallVec;
use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

/// What a task can wait for. Each also ends with the connection's failure.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    /// For a call that is going to be refused.
    Refusal,
    /// A message or the end of the stream.
    Message,
    Room,
    /// The links have every admitted message.
    Posted,
    /// The completion of this many messages.
    Sent(u64),
    /// The peer's answer to the end of the stream.
    Closed,
    /// The last use of this call's memory. After a failure, that is its rails' teardown.
    Call(u64),
    Abandoned,
    /// The moment to give up all rails.
    Ending,
    /// The peer's end of stream, or its drop.
    PeerClosed,
    Invitation,
    /// The end of every rail's teardown, which a failure only begins.
    Released,
}

impl Condition for Awaited {
    #[inline]
    fn place(self) -> (usize, u64) {
        match self {
            Self::Refusal => (0, 0),
            Self::Message => (1, 0),
            Self::Room => (2, 0),
            Self::Posted => (3, 0),
            Self::Sent(messages) => (4, messages),
            Self::Closed => (5, 0),
            Self::Call(id) => (6, id),
            Self::Abandoned => (7, 0),
            Self::Ending => (8, 0),
            Self::PeerClosed => (9, 0),
            Self::Invitation => (10, 0),
            Self::Released => (11, 0),
        }
    }

    fn is_ordered(self) -> bool {
        matches!(self, Self::Room)
    }
}

struct Queued {
    rail: Arc<Member>,
    output: Output<Work>,
    posting: Posting,
}

/// Where the [`Feeder`] is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Feeding {
    Idle,
    /// It is about to take what is queued.
    Due,
    Busy,
    /// It is making this change, and looks again afterwards. A wake-up would recurse.
    Returning,
}

pub(super) struct State {
    pub bond: Bond<Work>,
    /// The rails that are not quiet yet.
    pub members: Vec<Arc<Member>>,
    pub history: History,
    pub exposures: HashMap<u32, Arc<Exposure>>,
    pub next_handle: u32,
    pub listing: Listing,
    pub calm: Calm,
    /// Until the connection has been accepted: cancelled if its listener is dropped.
    pub listener: Option<CancellationToken>,
    /// What the links have not been given yet, and an empty list to take its place.
    queued: Vec<Queued>,
    spare: Vec<Queued>,
    feeder: Waker,
    feeding: Feeding,
    /// For what the change that is being made brings.
    posting: Posting,
}

impl State {
    pub fn new(bond: Bond<Work>, first_handle: u32, listener: Option<CancellationToken>) -> Self {
        Self {
            bond,
            members: Vec::new(),
            history: History::default(),
            exposures: HashMap::new(),
            next_handle: first_handle,
            listing: Listing::default(),
            calm: Calm::default(),
            listener,
            queued: Vec::new(),
            spare: Vec::new(),
            feeder: Waker::noop().clone(),
            feeding: Feeding::Idle,
            posting: Posting::Now,
        }
    }

    pub fn attach(monitor: &Arc<Monitor<Self>>) {
        let feeder = Arc::new(Feeder(Arc::downgrade(monitor)));
        monitor.inspect(|state| state.feeder = feeder.into());
    }

    /// Holding these keeps none open whose owner has dropped it.
    pub fn exposures(&self) -> Vec<Weak<Exposure>> {
        self.exposures.values().map(Arc::downgrade).collect()
    }

    /// Admits a message that goes out at once.
    pub fn post(&mut self, message: Bytes) -> Result<()> {
        (self.bond.admit(message.into()).then_some(())).ok_or_else(|| self.refusal())
    }

    /// Admits a message that goes out as one that is fed to a link does.
    pub fn feed(&mut self, message: Bytes) -> Result<()> {
        self.posting = Posting::Corked;
        self.post(message)
    }

    pub fn cause(&self) -> Error {
        (self.bond.failure().cloned()).unwrap_or_else(Error::runtime_gone)
    }

    /// Why a message was not admitted.
    pub fn refusal(&self) -> Error {
        match self.bond.is_closing() {
            true => Error::closed(),
            false => self.send_error(),
        }
    }

    fn send_error(&self) -> Error {
        match self.bond.failure() {
            Some(cause) if !self.bond.peer_stopped() => cause.clone(),
            _ => Error::peer_dropped(),
        }
    }

    /// The outcome of [`Awaited::Sent`].
    pub fn sent(&self, messages: u64) -> Result<()> {
        (self.bond.has_sent(messages).then_some(())).ok_or_else(|| self.send_error())
    }

    /// The outcome of [`Awaited::Closed`].
    pub fn closed(&self) -> Result<()> {
        (self.bond.is_closed().then_some(())).ok_or_else(|| self.send_error())
    }

    /// The outcome of [`Awaited::Message`].
    pub fn receive(&mut self) -> Result<Option<Bytes>> {
        match self.bond.take_message() {
            None if !self.bond.peer_ended() => Err(self.cause()),
            message => Ok(message.inspect(|message| charge_for_bytes(message.len()))),
        }
    }

    /// The failure, unless it is only the disconnection that follows an orderly end.
    pub fn check_uncut(&self) -> Result<()> {
        let bond = &self.bond;
        let is_orderly = bond.peer_ended() || bond.peer_stopped() || bond.is_closed();
        (bond.failure().filter(|_| !is_orderly).cloned()).map_or(Ok(()), Err)
    }

    /// The peer's close must not be confirmed once nobody can accept the connection any more.
    pub fn check_listener(&mut self) {
        if (self.listener.as_ref()).is_some_and(CancellationToken::is_cancelled) {
            let message = "the listener was dropped";
            (self.bond).fail(Error::new(io::ErrorKind::ConnectionReset, message));
        }
    }

    /// Frees the memory that is kept only for speed. Each rail sees to its own.
    pub fn shrink(&mut self) {
        self.bond.shrink();
        self.queued.shrink_to_fit();
        self.spare.shrink_to_fit();
        self.calm.rest();
    }

    /// The figures that belong to no rail.
    pub fn stats(&self) -> Stats {
        Stats {
            connections: (!self.bond.is_released()).into(),
            ..self.bond.stats
        }
        .with_failure(self.check_uncut().err())
    }
}

impl Waitable for State {
    type Awaited = Awaited;
    type Deposit = Message;

    fn admits(&self, awaited: Awaited) -> usize {
        let (bond, has_failed) = (&self.bond, self.bond.failure().is_some());
        let holds = match awaited {
            Awaited::Message if !(has_failed || bond.answered_end()) => {
                return bond.unread_messages();
            }
            // One at a time, so that messages keep the order of their calls.
            Awaited::Room if !(has_failed || bond.is_closing()) => return bond.has_room().into(),
            Awaited::Refusal | Awaited::Message | Awaited::Room => true,
            Awaited::Posted => {
                bond.has_handed_all() && self.queued.is_empty() && self.feeding != Feeding::Busy
            }
            Awaited::Sent(messages) => bond.has_sent(messages) || bond.has_discarded(messages),
            Awaited::Closed => bond.is_closed() || bond.has_discarded(bond.admitted()),
            Awaited::Call(id) => return ALL * usize::from(bond.has_finished(id)),
            Awaited::Abandoned => bond.is_abandoned(),
            Awaited::Ending => bond.has_ended(),
            Awaited::PeerClosed => bond.answered_end() || bond.peer_stopped(),
            Awaited::Invitation => bond.invitation().is_some(),
            Awaited::Released => return ALL * usize::from(bond.is_released()),
        };
        ALL * usize::from(holds || has_failed)
    }

    /// Tasks always wait for the end, and a receiver mostly does.
    fn closed_lines(&self) -> u16 {
        let line = |awaited: Awaited| 1 << awaited.place().0;
        if self.bond.is_abandoned() || self.bond.failure().is_some() {
            return 0;
        }
        let has_nothing_to_read = self.bond.unread_messages() == 0 && !self.bond.peer_ended();
        line(Awaited::Abandoned)
            | line(Awaited::Ending)
            | (line(Awaited::Message) * u16::from(has_nothing_to_read))
    }

    fn serve(&mut self, message: Message) -> Awaited {
        match self.bond.admit(message) {
            true => Awaited::Sent(self.bond.await_admitted()),
            false => Awaited::Refusal,
        }
    }
}

impl Monitored for State {
    /// Whatever a change makes due is sent by the task that made it.
    fn settle(&mut self, after: &mut AfterUnlock) {
        let posting = std::mem::replace(&mut self.posting, Posting::Now);
        self.bond.transmit(Instant::now, |id, output| {
            let rail = self.members.iter().find(|rail| rail.id == id);
            self.queued.extend(rail.map(|rail| Queued {
                rail: rail.clone(),
                output,
                posting,
            }));
        });
        self.feeding = match (self.feeding, self.queued.is_empty()) {
            (Feeding::Idle, false) => {
                after.wake(self.feeder.clone());
                Feeding::Due
            }
            (Feeding::Returning, false) => Feeding::Due,
            (Feeding::Returning, true) => Feeding::Idle,
            (feeding, _) => feeding,
        };
        self.listing.mark_stale();
        let (messages, work) = self.bond.spent();
        after.drop_messages(messages);
        if !work.is_empty() {
            after.drop_values(&mut vec![Box::new(std::mem::take(work))]);
        }
    }
}

/// Waking it gives the links what is queued. A link runs wakers and users' destructors, so that
/// happens outside the lock, and in one task at a time to keep the order.
struct Feeder(Weak<Monitor<State>>);

impl Wake for Feeder {
    fn wake(self: Arc<Self>) {
        let Some(monitor) = self.0.upgrade() else {
            return;
        };
        let take = |state: &mut State| {
            (state.feeding == Feeding::Due).then(|| {
                state.feeding = Feeding::Busy;
                std::mem::replace(&mut state.queued, std::mem::take(&mut state.spare))
            })
        };
        while let Some(mut batch) = monitor.inspect(take) {
            let mut completed = SmallVec::<[_; 2]>::new();
            let mut all = batch.drain(..).peekable();
            while let Some(Queued {
                rail,
                output,
                posting,
            }) = all.next()
            {
                let is_followed = all.peek().is_some_and(|next| {
                    let sends = matches!(next.output, Output::Send(_) | Output::Flush(_));
                    sends && next.rail.id == rail.id && next.posting == posting
                });
                let posting = [posting, Posting::WithNext][usize::from(is_followed)];
                completed.extend(
                    rail.carry_out(output, posting)
                        .map(|count| (rail.id, count)),
                );
            }
            drop(all);
            // The bond has changed since the waiters were last looked at.
            monitor.update(|state| {
                for (rail, records) in completed {
                    state.bond.handle_completed(rail, records);
                }
                (state.spare, state.feeding) = (batch, Feeding::Returning);
            });
        }
    }
}
