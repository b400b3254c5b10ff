//! The rings of both ends, and the rules for telling the peer that they have changed.

use super::direct::{Direct, Neighbour};
use crate::{
    LinkSettings,
    provider::shm::{
        cq::TURN,
        error::Violation,
        fabric::{LinkHandle, Loan},
        format::{
            Attach, Consumer, LINE, Lane, Message, Producer, RESTART_INTERVAL, RemoteDoorbell,
            ResponderState, Rings, Wakeup, fence,
        },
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

/// A peer's half of a connection, mapped.
pub(super) struct Remote {
    pub(super) attach: Attach,
    pub(super) rings: Arc<Rings>,
    pub(super) doorbell: Arc<RemoteDoorbell>,
    /// The link that it came on.
    pub(super) link: u64,
    pub(super) neighbour: Option<Neighbour>,
    pub(super) _loan: Loan,
}

pub(super) struct Wire {
    pub(super) own: Arc<Rings>,
    pub(super) peer: Remote,
    pub(super) link: Arc<LinkHandle>,
    pub(super) direct: Direct,
    /// The bytes that have been copied directly.
    pub(super) copied: u64,
    /// Where [`Self::requested`] ends this turn.
    turn_ends: u64,
    /// Whether that has held a copy back.
    pub(super) is_unfinished: bool,
    /// By lane.
    producers: [Producer; 2],
    consumers: [Consumer; 2],
    /// The longest message that gets through: only one packet if the MTUs differ.
    pub(super) longest: u32,
    /// The peer's receives that are known of, and those that are spoken for.
    receives_seen: u64,
    receives_used: u64,
    /// What this end has published that it needs.
    wakeup: Wakeup,
    /// What the peer is to be told at the next [`Self::notify`].
    pending: Wakeup,
    /// Whether something that the peer may be waiting for has changed since then.
    progressed: bool,
    interrupts: u64,
    interrupt_sent: u64,
}

impl Wire {
    pub(super) fn new(
        own: Arc<Rings>,
        mut peer: Remote,
        link: Arc<LinkHandle>,
        settings: &LinkSettings,
    ) -> Self {
        let (mtu, attach) = (settings.mtu.bytes(), &peer.attach);
        // Only the responder would notice a read depth that it cannot serve.
        let is_direct = settings.direct
            && attach.direct
            && settings.initiator_depth <= attach.responder_resources;
        let lanes = [Lane::Requests, Lane::Responses];
        Self {
            direct: match is_direct {
                true => Direct::new(&link, attach, peer.neighbour.take()),
                false => Direct::default(),
            },
            copied: 0,
            turn_ends: 0,
            is_unfinished: false,
            producers: lanes.map(|lane| Producer::new(own.ring_size(lane))),
            consumers: lanes.map(|lane| Consumer::new(peer.rings.ring_size(lane))),
            longest: match peer.attach.mtu == mtu {
                true => u32::MAX,
                false => peer.attach.mtu.min(mtu),
            },
            own,
            peer,
            link,
            receives_seen: 0,
            receives_used: 0,
            wakeup: Wakeup::None,
            pending: Wakeup::None,
            // Receives may have been published while there was nobody to tell.
            progressed: true,
            interrupts: 0,
            interrupt_sent: 0,
        }
    }

    #[inline]
    pub(super) fn peer_state(&self) -> ResponderState {
        ResponderState::load(&self.peer.rings.control().flags)
    }

    /// Whether the peer has sent nothing new, and this end waits for nothing.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        let requests = self.peer.rings.tail(Lane::Requests);
        self.consumers[0].is_drained(requests) && self.wakeup == Wakeup::None
    }

    pub(super) fn has_heard_nothing(&self) -> bool {
        let requests = &self.consumers[0];
        requests.position() == 0 && requests.is_drained(self.peer.rings.tail(Lane::Requests))
    }

    /// A sum that grows whenever bytes move.
    #[inline]
    pub(super) fn traffic(&self) -> u64 {
        let consumed = self.consumers[0].position() + self.consumers[1].position();
        self.copied + consumed + self.produced(Lane::Requests) + self.produced(Lane::Responses)
    }

    /// The part of that which is for this end's own requests.
    #[inline]
    fn requested(&self) -> u64 {
        self.copied + self.produced(Lane::Requests) + self.consumers[1].position()
    }

    #[inline]
    pub(super) fn begin_turn(&mut self) {
        (self.turn_ends, self.is_unfinished) = (self.requested() + TURN as u64, false);
    }

    #[inline]
    pub(super) fn has_turn_left(&self) -> bool {
        self.requested() < self.turn_ends
    }

    /// Asked before each copy of a request's bytes, which is left for later if so.
    #[inline]
    pub(super) fn turn_is_over(&mut self) -> bool {
        self.is_unfinished = !self.has_turn_left();
        self.is_unfinished
    }

    /// Whether the peer's program has been serving requests itself lately.
    pub(super) fn peer_is_polling(&self) -> bool {
        self.peer.rings.control().flags.masked.load(Relaxed) != 0
    }

    pub(super) fn has_responses(&self) -> bool {
        !self.consumers[1].is_drained(self.peer.rings.tail(Lane::Responses))
    }

    pub(super) fn has_unannounced(&self) -> bool {
        self.pending != Wakeup::None
    }

    #[inline]
    pub(super) fn produced(&self, lane: Lane) -> u64 {
        self.producers[lane as usize].position()
    }

    /// How much of the requests the peer has carried out.
    pub(super) fn acknowledged(&mut self) -> Result<u64, Violation> {
        self.producers[0].consumed(self.peer.rings.head(Lane::Requests))
    }

    /// Space for the next piece of the `wanted` bytes, or `None` if the ring is full.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        lane: Lane,
        wanted: usize,
    ) -> Result<Option<(*mut u8, usize)>, Violation> {
        let (tail, head) = (self.own.tail(lane), self.peer.rings.head(lane));
        let space = self.producers[lane as usize].reserve(piece_of(wanted), tail, head)?;
        Ok((!space.is_empty()).then(|| self.own.run(lane, space)))
    }

    /// Adds `length` reserved bytes to the ring, for which the peer is to get `pending`.
    #[inline]
    pub(super) fn produce(&mut self, lane: Lane, length: usize, pending: Wakeup) {
        let producer = &mut self.producers[lane as usize];
        producer.advance(length);
        if length >= PIECE / 8 {
            producer.publish(self.own.tail(lane));
        }
        self.queue_wakeup(pending);
    }

    #[inline]
    pub(super) fn refresh(&mut self, lane: Lane) -> Result<(), Violation> {
        self.consumers[lane as usize].refresh(self.peer.rings.tail(lane))
    }

    /// The next piece of the `wanted` bytes, if the last refresh found any.
    #[inline]
    pub(super) fn peek(&self, lane: Lane, wanted: usize) -> Option<(*const u8, usize)> {
        let bytes = self.consumers[lane as usize].peek(piece_of(wanted));
        let (start, length) = self.peer.rings.run(lane, bytes);
        (length > 0).then_some((start.cast_const(), length))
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
        self.progressed = true;
    }

    /// The length of the peer's next unused receive, if it has published one.
    #[inline]
    pub(super) fn next_receive(&mut self) -> Option<u32> {
        let peer = &self.peer.rings;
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
    pub(super) fn queue_wakeup(&mut self, pending: Wakeup) {
        self.pending = self.pending.max(pending);
    }

    #[inline]
    pub(super) fn mark_progress(&mut self) {
        self.progressed = true;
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
    pub(super) fn notify(&mut self) {
        if self.pending == Wakeup::None && !self.progressed {
            return;
        }
        self.publish();
        fence(SeqCst);
        let peer = &self.peer.rings.control().flags;
        let mut pending = std::mem::take(&mut self.pending);
        if std::mem::take(&mut self.progressed) {
            pending = pending.max(match peer.wakeup.load(Relaxed) {
                0 => Wakeup::None,
                1 => Wakeup::Doorbell,
                _ => Wakeup::Interrupt,
            });
        }
        if pending == Wakeup::None {
            return;
        }
        let slot = self.peer.attach.slot.into();
        self.peer.doorbell.page.mark(&peer.parking, slot);
        if pending == Wakeup::Interrupt {
            self.interrupts += 1;
            let interrupts = &self.own.control().progress.interrupts;
            interrupts.store(self.interrupts, Release);
            if peer.masked.load(Relaxed) == 0 {
                // An interrupt that has not been taken yet covers this one.
                if peer.interrupts_taken.load(Relaxed) >= self.interrupt_sent {
                    self.interrupt_sent = self.interrupts;
                    let interrupt = Message::Interrupt(self.peer.attach.from.queue_pair);
                    self.link.send(&interrupt, &[]);
                }
                return;
            }
        }
        self.peer.doorbell.wake();
    }

    /// Publishes what this end needs. If that is more than before, the peer may have just missed
    /// it, and the result tells the caller to look again.
    #[inline]
    pub(super) fn arm(&mut self, wakeup: Wakeup) -> bool {
        let before = std::mem::replace(&mut self.wakeup, wakeup);
        if wakeup != before {
            self.own
                .control()
                .flags
                .wakeup
                .store(wakeup as u32, Relaxed);
        }
        if wakeup > before {
            fence(SeqCst);
        }
        wakeup > before
    }

    /// Whether the rings hold pages beyond their front.
    #[inline]
    pub(super) fn holds_pages(&self) -> bool {
        self.producers[0].touched() > RESTART_INTERVAL || self.producers[1].touched() > 0
    }

    /// Gives back the pages of the rings that are empty.
    pub(super) fn shrink(&mut self) -> Result<(), Violation> {
        for lane in [Lane::Requests, Lane::Responses] {
            let producer = &mut self.producers[lane as usize];
            let (tail, head) = (self.own.tail(lane), self.peer.rings.head(lane));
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
            self.produce(Lane::Requests, length, Wakeup::Interrupt);
            bytes = rest;
        }
        self.notify();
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
