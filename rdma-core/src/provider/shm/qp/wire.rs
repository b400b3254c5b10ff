//! The two outlets of a connection, and the rules for telling the peer that they have changed.

use crate::{
    Status,
    provider::shm::{
        Violation,
        doorbell::Button,
        link::Hold,
        message::{Attach, Message},
        outlet::{Flags, Lane, Outlet},
        ring::{Consumer, LINE, Producer, RESTART_INTERVAL},
        sync::fence,
    },
};
use std::sync::{
    Arc,
    atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

/// The most that is copied before the other end is told, so that both copy at the same time.
pub(super) const PIECE: usize = 32 << 10;

/// The published length of a receive that will fail whatever arrives.
pub(super) const BROKEN_RECEIVE: u32 = u32::MAX;

/// Whether a queue pair takes requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::provider::shm) enum Standing {
    Open,
    /// It has stopped, and will not answer.
    Closed,
    /// It has stopped at a request, which ends with this status.
    Refused(Status),
}

impl Standing {
    const ALL: [Self; 6] = [
        Self::Open,
        Self::Closed,
        Self::Refused(Status::RemoteInvalidRequest),
        Self::Refused(Status::RemoteAccess),
        Self::Refused(Status::RemoteOperation),
        Self::Refused(Status::ReceiverNotReady),
    ];

    #[inline]
    fn load(flags: &Flags) -> Self {
        let code = flags.standing.load(Acquire) as usize;
        Self::ALL.get(code).copied().unwrap_or(Self::Closed)
    }

    pub(super) fn store(self, flags: &Flags) {
        let code = Self::ALL.iter().position(|own| *own == self).unwrap_or(1);
        flags.standing.store(code as u32, Release);
    }
}

/// What one end wants when the other makes progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::provider::shm) enum Need {
    #[default]
    Nothing,
    /// A look at its next poll, and a wake-up if it sleeps: there is something to complete.
    Notice,
    /// A look even if its program calls nothing: there is something to carry on with.
    Action,
}

/// A peer's half of a connection, mapped.
pub(super) struct Remote {
    pub(super) attach: Attach,
    pub(super) outlet: Arc<Outlet>,
    pub(super) button: Arc<Button>,
}

pub(super) struct Wire {
    pub(super) own: Arc<Outlet>,
    pub(super) peer: Remote,
    pub(super) link: Arc<Hold>,
    /// By lane.
    producers: [Producer; 2],
    consumers: [Consumer; 2],
    /// The longest message that gets through: only one packet if the MTUs differ.
    pub(super) longest: u32,
    /// The peer's receives that are known of, and those that are spoken for.
    receives_seen: u64,
    receives_used: u64,
    /// What this end has published that it needs.
    need: Need,
    /// What the peer is to be told at the next [`Self::settle`].
    owed: Need,
    /// Whether something that the peer may be waiting for has changed since then.
    relieved: bool,
    pleas: u64,
    plea_sent: u64,
}

impl Wire {
    pub(super) fn new(own: Arc<Outlet>, peer: Remote, link: Arc<Hold>, mtu: u32) -> Self {
        let lanes = [Lane::Requests, Lane::Responses];
        Self {
            producers: lanes.map(|lane| Producer::new(own.ring_size(lane))),
            consumers: lanes.map(|lane| Consumer::new(peer.outlet.ring_size(lane))),
            longest: match peer.attach.mtu == mtu {
                true => u32::MAX,
                false => peer.attach.mtu.min(mtu),
            },
            own,
            peer,
            link,
            receives_seen: 0,
            receives_used: 0,
            need: Need::Nothing,
            owed: Need::Nothing,
            // Receives may have been published while there was nobody to tell.
            relieved: true,
            pleas: 0,
            plea_sent: 0,
        }
    }

    #[inline]
    pub(super) fn peer_standing(&self) -> Standing {
        Standing::load(&self.peer.outlet.control().flags)
    }

    /// Whether the peer has sent nothing new, and this end waits for nothing.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        let requests = self.peer.outlet.tail(Lane::Requests);
        self.consumers[0].is_drained(requests) && self.need == Need::Nothing
    }

    pub(super) fn has_heard_nothing(&self) -> bool {
        let requests = &self.consumers[0];
        requests.position() == 0 && requests.is_drained(self.peer.outlet.tail(Lane::Requests))
    }

    /// A sum that grows whenever bytes move.
    #[inline]
    pub(super) fn traffic(&self) -> u64 {
        let consumed = self.consumers[0].position() + self.consumers[1].position();
        consumed + self.produced(Lane::Requests) + self.produced(Lane::Responses)
    }

    #[inline]
    pub(super) fn produced(&self, lane: Lane) -> u64 {
        self.producers[lane as usize].position()
    }

    /// How much of the requests the peer has carried out.
    pub(super) fn acknowledged(&mut self) -> Result<u64, Violation> {
        self.producers[0].consumed(self.peer.outlet.head(Lane::Requests))
    }

    /// Space for the next piece of the `wanted` bytes, or `None` if the ring is full.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        lane: Lane,
        wanted: usize,
    ) -> Result<Option<(*mut u8, usize)>, Violation> {
        let (tail, head) = (self.own.tail(lane), self.peer.outlet.head(lane));
        let space = self.producers[lane as usize].reserve(piece_of(wanted), tail, head)?;
        Ok((!space.is_empty()).then(|| (self.own.ring(lane, space.start), space.len())))
    }

    /// Adds `length` reserved bytes to the ring, of which the peer is `owed` word.
    #[inline]
    pub(super) fn produce(&mut self, lane: Lane, length: usize, owed: Need) {
        let producer = &mut self.producers[lane as usize];
        producer.advance(length);
        if length >= PIECE / 8 {
            producer.publish(self.own.tail(lane));
        }
        self.owe(owed);
    }

    #[inline]
    pub(super) fn refresh(&mut self, lane: Lane) -> Result<(), Violation> {
        self.consumers[lane as usize].refresh(self.peer.outlet.tail(lane))
    }

    /// The next piece of the `wanted` bytes, if the last refresh found any.
    #[inline]
    pub(super) fn peek(&self, lane: Lane, wanted: usize) -> Option<(*const u8, usize)> {
        let bytes = self.consumers[lane as usize].peek(piece_of(wanted));
        let start = self.peer.outlet.ring(lane, bytes.start).cast_const();
        (!bytes.is_empty()).then_some((start, bytes.len()))
    }

    /// Starts to fetch the lines behind a header, so that their misses overlap with its own.
    #[inline]
    pub(super) fn prefetch(&self, lane: Lane) {
        if let Some((start, length)) = self.peek(lane, 8 * LINE) {
            for offset in (0..length).step_by(LINE) {
                // SAFETY: the byte is in the ring.
                unsafe { start.add(offset).read_volatile() };
            }
        }
    }

    #[inline]
    pub(super) fn consume(&mut self, lane: Lane, length: usize) {
        let consumer = &mut self.consumers[lane as usize];
        consumer.advance(length);
        if length >= PIECE / 8 {
            consumer.publish(self.own.head(lane));
        }
        self.relieved = true;
    }

    /// The length of the peer's next unused receive, if it has published one.
    #[inline]
    pub(super) fn next_receive(&mut self) -> Option<u32> {
        let peer = &self.peer.outlet;
        if self.receives_used >= self.receives_seen {
            self.receives_seen = peer.control().progress.receives.load(Acquire);
        }
        (self.receives_used < self.receives_seen)
            .then(|| peer.receive_length(self.receives_used).load(Relaxed))
    }

    #[inline]
    pub(super) fn use_receive(&mut self) {
        self.receives_used += 1;
    }

    #[inline]
    pub(super) fn owe(&mut self, owed: Need) {
        self.owed = self.owed.max(owed);
    }

    #[inline]
    pub(super) fn relieve(&mut self) {
        self.relieved = true;
    }

    /// Publishes every cursor.
    #[inline]
    pub(super) fn publish(&mut self) {
        for lane in [Lane::Responses, Lane::Requests] {
            self.producers[lane as usize].publish(self.own.tail(lane));
            self.consumers[lane as usize].publish(self.own.head(lane));
        }
    }

    /// Publishes what has changed, passes a full fence, and tells the peer what it must know.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.owed == Need::Nothing && !self.relieved {
            return;
        }
        self.publish();
        fence(SeqCst);
        let peer = &self.peer.outlet.control().flags;
        let mut owed = std::mem::take(&mut self.owed);
        if std::mem::take(&mut self.relieved) {
            owed = owed.max(match peer.need.load(Relaxed) {
                0 => Need::Nothing,
                1 => Need::Notice,
                _ => Need::Action,
            });
        }
        if owed == Need::Nothing {
            return;
        }
        let slot = self.peer.attach.slot.into();
        self.peer.button.page.mark(&peer.parking, slot);
        if owed == Need::Action {
            self.pleas += 1;
            let pleas = &self.own.control().progress.pleas;
            pleas.store(self.pleas, Release);
            if peer.attended.load(Relaxed) == 0 {
                // A plea that has not been heard yet covers this one.
                if peer.pleas_heard.load(Relaxed) >= self.plea_sent {
                    self.plea_sent = self.pleas;
                    let plea = Message::Plea(self.peer.attach.from.queue_pair);
                    self.link.send(&plea, &[]);
                }
                return;
            }
        }
        self.peer.button.press();
    }

    /// Publishes what this end needs. If that is more than before, the peer may have just missed
    /// it, and the result tells the caller to look again.
    #[inline]
    pub(super) fn declare(&mut self, need: Need) -> bool {
        let before = std::mem::replace(&mut self.need, need);
        if need != before {
            self.own.control().flags.need.store(need as u32, Relaxed);
        }
        if need > before {
            fence(SeqCst);
        }
        need > before
    }

    /// Whether the rings hold pages beyond the first.
    #[inline]
    pub(super) fn is_swollen(&self) -> bool {
        self.producers[0].touched() > RESTART_INTERVAL || self.producers[1].touched() > 0
    }

    /// Gives back the pages of the rings that are empty.
    pub(super) fn shrink(&mut self) -> Result<(), Violation> {
        for lane in [Lane::Requests, Lane::Responses] {
            let producer = &mut self.producers[lane as usize];
            let (tail, head) = (self.own.tail(lane), self.peer.outlet.head(lane));
            if producer.touched() > 0 && producer.restart(tail, head)? {
                producer.forget_touched();
                self.own.release(lane);
            }
        }
        Ok(())
    }

    #[cfg(feature = "__testing")]
    pub(super) fn publish_raw(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            let wanted = bytes.len().next_multiple_of(LINE);
            let Ok(Some((space, length))) = self.reserve(Lane::Requests, wanted) else {
                break;
            };
            let (piece, rest) = bytes.split_at(length.min(bytes.len()));
            // SAFETY: the piece fits the reserved space.
            unsafe { std::ptr::copy_nonoverlapping(piece.as_ptr(), space, piece.len()) };
            self.produce(Lane::Requests, length, Need::Action);
            bytes = rest;
        }
        self.settle();
        bytes.is_empty()
    }
}

/// A short remainder, such as the line that a header pushes out, joins the piece before it.
#[inline]
fn piece_of(wanted: usize) -> usize {
    if wanted < PIECE + PIECE / 2 {
        wanted
    } else {
        PIECE
    }
}
