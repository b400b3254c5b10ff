//! The application at one end: a writer and a reader, which check what a connection promises them.

use super::{
    LONGEST_MESSAGE,
    host::Host,
    scenario::{Action, Plan},
};
use crate::protocol::{Features, Message, TransferId};
use bytes::Bytes;
use fastrand::Rng;
use std::sync::LazyLock;

/// Messages are slices of this, so that they differ and cost nothing to make.
pub(super) static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 2 * LONGEST_MESSAGE];
    Rng::with_seed(0).fill(&mut noise);
    noise
});

#[derive(Clone, Copy, Debug, PartialEq)]
enum Writer {
    Writing,
    Flushing(u64),
    Closing,
    Done,
}

pub(super) struct Program {
    pub host: Host,
    pub paused: bool,
    plan: Plan,
    rng: Rng,
    writer: Writer,
    admitted: Vec<Bytes>,
    /// The bytes of the first so many admitted messages.
    admitted_bytes: Vec<usize>,
    read: usize,
    read_cost: usize,
    reader_done: bool,
    closed: bool,
    dropped: bool,
    deferred: bool,
    one_sided: u32,
    /// How often the window may yet be shrunk in the middle of things.
    shrinks: u32,
    transfers: Vec<(TransferId, usize)>,
}

impl Program {
    pub fn new(host: Host, plan: &Plan, mut rng: Rng) -> Self {
        Self {
            shrinks: rng.u32(..3),
            host,
            paused: plan.pauses_after.is_some(),
            plan: plan.clone(),
            rng,
            writer: Writer::Writing,
            admitted: Vec::new(),
            admitted_bytes: vec![0],
            read: 0,
            read_cost: 0,
            reader_done: false,
            closed: false,
            dropped: false,
            deferred: false,
            one_sided: plan.one_sided,
            transfers: Vec::new(),
        }
    }

    pub fn can(&self, action: Action, peer: &Self) -> bool {
        let Host {
            session, failed, ..
        } = &self.host;
        let device = &self.host.wire.device;
        let has_handle = !self.dropped && session.is_ready();
        match action {
            Action::Write => has_handle && self.writer_is_woken(),
            Action::Read => {
                let woken = session.unread_messages() > 0 || session.answered_end() || *failed;
                has_handle && woken && !self.reader_done && !self.is_pausing()
            }
            Action::OneSided => {
                let has_finished = |(id, _): &(TransferId, _)| session.transfers.has_finished(*id);
                has_handle
                    && !failed
                    && (self.one_sided > 0 || self.transfers.first().is_some_and(has_finished))
            }
            Action::Drop => self.plan.drops_after.is_some_and(|count| {
                let done = self.writer == Writer::Done && self.read == peer.plan.messages;
                has_handle && (done || self.admitted.len() + self.read >= count)
            }),
            Action::Resume => self.deferred || (self.host.needs_turn && !failed),
            Action::Poll => device.can_poll(),
            Action::Deliver => device.can_deliver() && !peer.host.wire.device.destroyed,
            Action::Complete => device.can_complete(),
            Action::Disconnect => {
                let peer_left =
                    peer.host.wire.device.destroyed && !peer.host.wire.device.can_deliver();
                !device.destroyed && (session.is_finished() || peer_left)
            }
        }
    }

    pub fn act(&mut self, action: Action, peer: &mut Self) {
        match action {
            Action::Write => self.write(peer),
            Action::Read => self.read(peer),
            Action::OneSided => self.transfer(),
            Action::Drop => {
                (self.dropped, self.closed) = (true, true);
                self.transfers
                    .drain(..)
                    .for_each(|transfer| self.host.cancel_transfer(transfer));
                self.host.session.abandon();
                self.host.transmit(false);
            }
            Action::Resume => {
                self.deferred = false;
                self.host.transmit(false);
            }
            Action::Poll => {
                self.host.poll(self.rng.usize(1..=32));
                if self.shrinks > 0 && self.is_open() && self.rng.u8(..32) == 0 {
                    self.shrinks -= 1;
                    self.host.shrink_window();
                }
            }
            Action::Deliver => self.host.wire.device.deliver(&mut peer.host.wire.device),
            Action::Complete => self.host.wire.device.complete(),
            Action::Disconnect if self.host.session.is_finished() => {
                self.host.failed = true;
                self.host.wire.device.destroy();
            }
            Action::Disconnect => self.host.fail(),
        }
        for key in self.host.pulled.drain(..) {
            let is_open = peer.host.wire.offered[key].strong_count() > 0;
            assert!(is_open, "an offer was withdrawn while it was read");
        }
        self.check_buffering(peer);
    }

    pub fn is_open(&self) -> bool {
        self.host.session.is_ready() && !self.dropped && !self.host.failed
    }

    pub fn stop_shrinking(&mut self) {
        self.shrinks = 0;
    }

    fn transfer(&mut self) {
        let oldest = self.transfers.first();
        if oldest.is_some_and(|(id, _)| self.host.session.transfers.has_finished(*id)) {
            return self.host.collect_transfer(self.transfers.remove(0));
        }
        self.one_sided -= 1;
        self.transfers.push(self.host.start_transfer());
        if self.is_cancelled() {
            let index = self.rng.usize(..self.transfers.len());
            self.host.cancel_transfer(self.transfers.remove(index));
        }
    }

    fn is_pausing(&self) -> bool {
        self.paused && self.plan.pauses_after == Some(self.read) && !self.dropped
    }

    fn writer_is_woken(&self) -> bool {
        let session = &self.host.session;
        let reached = match self.writer {
            Writer::Writing => session.has_room() || self.admitted.len() == self.plan.messages,
            Writer::Flushing(count) => session.has_sent(count) || session.has_discarded(count),
            Writer::Closing => session.is_closed() || session.has_discarded(session.admitted()),
            Writer::Done => return false,
        };
        reached || self.host.failed
    }

    fn write(&mut self, peer: &Self) {
        let session = &self.host.session;
        let next = match self.writer {
            Writer::Writing if self.admitted.len() == self.plan.messages => Some(self.finish()),
            Writer::Writing if self.host.failed || session.peer_stopped() => None,
            Writer::Writing => Some(self.admit()),
            Writer::Flushing(count) => session.has_sent(count).then(|| {
                let completed = self.host.wire.device.completed_messages;
                assert!(
                    completed.max(peer.host.arrived_messages) >= count,
                    "a send resolved early"
                );
                Writer::Writing
            }),
            Writer::Closing => session.is_closed().then(|| {
                assert_eq!(self.host.wire.posted_messages, self.admitted.len() as u64);
                assert!(
                    peer.host.session.peer_ended() || peer.dropped,
                    "a close resolved early"
                );
                Writer::Done
            }),
            Writer::Done => unreachable!(),
        };
        self.writer = next.unwrap_or_else(|| {
            assert!(
                peer.dropped,
                "the writer failed, and the peer is still there"
            );
            let all_was_read = peer.read == self.admitted.len() && self.writer != Writer::Writing;
            assert!(!all_was_read, "{:?} failed after all was read", self.writer);
            self.host.wire.seen.note("a broken pipe");
            Writer::Done
        });
    }

    fn admit(&mut self) -> Writer {
        let (start, length) = (
            self.rng.usize(..LONGEST_MESSAGE),
            self.plan.message_length(&mut self.rng),
        );
        let message = Bytes::from_static(&NOISE[start..start + length]);
        self.admitted_bytes
            .push(self.admitted_bytes[self.admitted.len()] + length);
        self.admitted.push(message.clone());
        let cut = if self.rng.u8(..8) == 0 {
            self.rng.usize(..=length)
        } else {
            length
        };
        let parts = [message.slice(..cut), message.slice(cut..)];
        self.host.session.admit(Message::gather(parts.into_iter()));
        if self.rng.u8(..8) < self.plan.feeds {
            if self.host.session.fills_a_frame() {
                self.host.transmit(true);
            }
            self.deferred = true;
            return Writer::Writing;
        }
        self.flush()
    }

    fn flush(&mut self) -> Writer {
        let count = self.host.session.await_admitted();
        self.host.transmit(false);
        match self.is_cancelled() {
            true => Writer::Writing,
            false => Writer::Flushing(count),
        }
    }

    fn finish(&mut self) -> Writer {
        if std::mem::take(&mut self.plan.flushes) {
            return self.flush();
        }
        if !self.plan.closes {
            return Writer::Done;
        }
        self.closed = true;
        self.host.session.close();
        self.host.transmit(false);
        match self.is_cancelled() {
            true => Writer::Done,
            false => Writer::Closing,
        }
    }

    /// Whether the future is dropped after it has committed its work.
    fn is_cancelled(&mut self) -> bool {
        self.plan.cancels && self.rng.bool()
    }

    fn read(&mut self, peer: &Self) {
        if let Some(message) = self.host.take_message() {
            let index = self.read;
            assert!(
                peer.admitted.get(index) == Some(&message),
                "message {index} differs"
            );
            self.read += 1;
            self.read_cost += message.len() + 2;
            return;
        }
        assert!(self.host.session.peer_ended(), "the stream was cut short");
        assert!(peer.closed, "an end of stream that nobody sent");
        assert_eq!(self.read, peer.admitted.len(), "the end overtook data");
        self.host.wire.seen.note("an end of stream");
        self.reader_done = true;
    }

    fn check_buffering(&self, peer: &Self) {
        let terms = &self.plan.terms;
        let (frame, depth) = (terms.buffer_size as usize, terms.recv_depth as usize);
        let unread = self.host.arrived_cost - self.read_cost;
        let offered = usize::from(terms.features.contains(Features::OFFERS)) * peer.plan.longest;
        let limit = (depth * frame).max(peer.plan.longest) + depth * (frame + 2) + offered;
        assert!(
            unread <= limit || self.dropped,
            "{unread} bytes wait to be read"
        );

        // The first of the unposted messages may have left in part, and the last may be of any size.
        let first = self.host.wire.posted_messages as usize + 1;
        if let [oldest, .., newest, _] = self.admitted_bytes.get(first..).unwrap_or_default() {
            let unsent = newest - oldest + (self.admitted.len() - 1 - first);
            assert!(unsent < 4 * frame, "{unsent} bytes wait to be sent");
        }
    }

    /// Checks that whatever has not happened waits for the peer's reader, now that nothing moves.
    pub fn check_at_rest(&self, peer: &Self) {
        let Host {
            session, failed, ..
        } = &self.host;
        let device = &self.host.wire.device;
        assert!(session.is_ready(), "the handshake is stuck");
        assert!(!device.holds_memory() || *failed, "memory never came back");
        if !peer.is_pausing() {
            assert!(
                self.dropped || self.writer == Writer::Done,
                "stuck {:?}",
                self.writer
            );
            assert!(
                !self.dropped || device.destroyed,
                "the background close is stuck"
            );
        }
        if !self.dropped && !self.is_pausing() {
            assert_eq!(self.read, peer.admitted.len(), "messages are stuck or lost");
            assert_eq!(self.reader_done, peer.closed, "the end of stream is stuck");
        }
        assert!(
            (self.one_sided == 0 && self.transfers.is_empty()) || self.dropped || *failed,
            "a one-sided request is stuck"
        );
    }
}
