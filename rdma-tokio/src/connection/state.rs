//! Everything behind a connection's lock.

use super::data_path::{Held, Pace, RECEIVE_TAG, Receives, Sends, Session, Wire, sequence_of};
use super::{liveness::Liveness, rhythm::Rhythm};
use crate::{Error, Result, Stats, error::completion_error, reactor::tag_of};
use bytes::Bytes;
use rdma_core::{Completion, Operation, RemoteAddress, Segment, Status};
use std::io;

/// What a task can wait for. Each also ends with the connection's failure, except `Released`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    /// For a call that is going to be refused.
    Nothing,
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
    OneSidedRoom,
    /// The completion of the request with this sequence number.
    Retired(u64),
    /// The moment to tear the connection down.
    Ending,
    /// The end of the teardown.
    Released,
}

/// The device's side of a connection. Its buffers are freed only after the queue pair is gone.
pub(super) struct Buffers {
    pub sends: Sends,
    pub receives: Receives,
}

pub(super) struct State {
    pub session: Session,
    buffers: Option<Buffers>,
    /// Present while requests may be posted.
    wire: Option<Wire>,
    /// The first sign of trouble. Frames that arrived before it may still be in the completion
    /// queue, so it becomes the failure only once that has been drained.
    trouble: Option<Error>,
    failure: Option<Error>,
    pub stats: Stats,
    /// The driver has been asked to send what is fed.
    pub deferred: bool,
    pub rhythm: Rhythm,
    /// Something has happened that another task may be waiting for.
    pub changed: bool,
    pub liveness: Liveness,
    rules: Rules,
}

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub ignore_unexpected: bool,
    pub is_iwarp: bool,
}

impl State {
    pub fn new(session: Session, buffers: Buffers, wire: Wire, rules: Rules) -> Self {
        Self {
            session,
            buffers: Some(buffers),
            wire: Some(wire),
            trouble: None,
            failure: None,
            stats: Stats::default(),
            deferred: false,
            rhythm: Rhythm::default(),
            changed: false,
            liveness: Liveness::new(!rules.is_iwarp),
            rules,
        }
    }

    #[inline(always)]
    pub fn has(&self, awaited: Awaited) -> bool {
        let session = &self.session;
        let reached = match awaited {
            Awaited::Nothing => true,
            Awaited::Ready => session.is_ready(),
            Awaited::Message => session.has_message() || session.answered_end(),
            Awaited::Room => session.has_room() || session.is_closing(),
            Awaited::Posted => session.has_posted_all(),
            Awaited::Sent(messages) => {
                session.has_sent(messages) || session.has_discarded(messages)
            }
            Awaited::Closed => session.is_closed() || session.has_discarded(session.admitted()),
            Awaited::OneSidedRoom => session.has_one_sided_room() && self.wire.is_some(),
            Awaited::Retired(sequence) => sequence < session.retired(),
            Awaited::Ending => self.trouble.is_some() || session.is_finished(),
            Awaited::Released => return self.buffers.is_none(),
        };
        reached || self.failure.is_some()
    }

    pub fn post_initial_receives(&mut self) -> Result<()> {
        match (&mut self.buffers, &self.wire) {
            (Some(buffers), Some(wire)) => buffers.receives.post_initial(wire),
            _ => self.check(),
        }
    }

    /// Posts the receives and the frames that are due.
    #[inline]
    pub fn pump(&mut self, pace: Pace) {
        let (Some(Buffers { sends, receives }), Some(wire)) = (&mut self.buffers, &self.wire)
        else {
            return;
        };
        let mut posted = Ok(());
        if receives.has_work(&self.session) {
            posted = receives.refill(&mut self.session, wire);
        }
        if posted.is_ok() && sends.has_work(&self.session) {
            self.changed = true;
            let reads = self.stats.one_sided_requests;
            posted = sends.transmit(&mut self.session, wire, &mut self.stats, pace);
            if self.stats.one_sided_requests != reads {
                // It ended with an empty READ, for the sake of a completion.
                self.liveness.asked(self.session.next_sequence() - 1);
            }
        }
        if let Err(error) = posted {
            self.note_refused_post(error);
        }
    }

    /// Takes completions, and gives the first fault that must end the connection at once.
    #[inline]
    pub fn complete(&mut self, completions: &[Completion]) -> Result<()> {
        for completion in completions {
            let (None, Some(buffers)) = (&self.failure, &mut self.buffers) else {
                break;
            };
            let tag = tag_of(completion.id);
            if completion.status != Status::Success {
                self.note_failed_request(completion);
            } else if buffers.receives.expects(tag) {
                self.liveness.received();
                buffers.receives.complete(completion, &mut self.session)?;
            } else if tag & RECEIVE_TAG != 0 || !self.retire(tag) {
                self.note_unexpected(completion)?;
            }
        }
        if self.liveness.probe_is_due {
            self.probe();
        }
        self.pump(Pace::Everything);
        Ok(())
    }

    /// Takes the success of a request on the send queue, and says whether it was outstanding.
    #[inline]
    fn retire(&mut self, tag: u32) -> bool {
        let sequence = sequence_of(tag, self.session.retired());
        if sequence >= self.session.next_sequence() {
            return false;
        }
        let done_below = self.liveness.completed(sequence);
        if done_below > self.session.retired() {
            self.session.handle_sent(done_below - 1);
        }
        true
    }

    #[cold]
    fn note_failed_request(&mut self, completion: &Completion) {
        if completion.status == Status::Flushed {
            return self.note_trouble(flushed());
        }
        tracing::debug!(?completion, "a work request failed");
        // Soft-iWARP has no other status for a write to a socket that the peer has reset.
        if completion.status == Status::LocalOperation && self.rules.is_iwarp {
            return self.note_trouble(peer_gone());
        }
        // A flush can be polled ahead of the request that caused it.
        self.trouble
            .take_if(|known| known.kind() == io::ErrorKind::ConnectionReset);
        self.note_trouble(completion_error(completion.status));
    }

    #[cold]
    fn note_refused_post(&mut self, error: Error) {
        self.note_trouble(match error.kind() {
            // Soft-iWARP refuses sends while it takes a disconnect.
            io::ErrorKind::NotConnected => peer_gone(),
            _ => error,
        });
    }

    #[cold]
    fn note_unexpected(&mut self, completion: &Completion) -> Result<()> {
        self.stats.unexpected_completions += 1;
        if self.rules.ignore_unexpected {
            tracing::warn!(?completion, "ignoring a completion that matches no request");
            return Ok(());
        }
        let message = format!("an unexpected completion, with id {:#x}", completion.id);
        Err(Error::new(io::ErrorKind::ConnectionAborted, message))
    }

    /// Stops posting, and has the supervisor end the connection.
    #[cold]
    pub fn note_trouble(&mut self, error: Error) {
        self.trouble.get_or_insert(error);
        self.wire = None;
        self.changed = true;
        if let Some(buffers) = &mut self.buffers {
            buffers.sends.stop_waiting();
        }
    }

    /// Ends every operation with the first cause, which is `error` unless there was trouble before.
    #[cold]
    pub fn fail(&mut self, error: Error, describe: impl FnOnce(&Error) -> Error) {
        self.note_trouble(error);
        if self.failure.is_none() {
            self.failure = self.trouble.as_ref().map(describe);
            self.session.handle_failure();
        }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Gives up all that the device could touch, once the queue pair is gone.
    pub fn release(&mut self) -> impl Sized + use<> {
        (self.buffers.take(), self.session.release())
    }

    pub fn snapshot(&self) -> Stats {
        let held = self
            .buffers
            .as_ref()
            .map(|buffers| buffers.receives.held_bytes() as u64);
        Stats {
            connections: held.is_some().into(),
            pinned_bytes: held.unwrap_or(0),
            ..self.stats
        }
    }

    /// Commits a message, and gives the number of messages up to it.
    #[inline]
    pub fn admit(&mut self, message: Bytes) -> Result<u64> {
        if self.session.is_closing() {
            let message = "cannot send on a connection that has been closed";
            return Err(Error::new(io::ErrorKind::BrokenPipe, message));
        }
        if self.failure.is_some() || self.session.peer_stopped() {
            return Err(self.send_error());
        }
        self.rhythm.sent();
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += message.len() as u64;
        self.session.admit(message);
        Ok(self.session.admitted())
    }

    /// The outcome of [`Awaited::Sent`].
    #[inline]
    pub fn sent(&self, messages: u64) -> Result<()> {
        if self.session.has_sent(messages) {
            Ok(())
        } else {
            Err(self.send_error())
        }
    }

    /// The outcome of [`Awaited::Closed`].
    pub fn closed(&self) -> Result<()> {
        if self.session.is_closed() {
            Ok(())
        } else {
            Err(self.send_error())
        }
    }

    #[cold]
    fn send_error(&self) -> Error {
        let dropped = || Error::new(io::ErrorKind::BrokenPipe, "the peer dropped the connection");
        self.failure
            .clone()
            .filter(|_| !self.session.peer_stopped())
            .unwrap_or_else(dropped)
    }

    /// The outcome of [`Awaited::Message`].
    #[inline]
    pub fn receive(&mut self) -> Result<Option<Bytes>> {
        let Some(message) = self.session.take_message() else {
            return if self.session.peer_ended() {
                Ok(None)
            } else {
                self.check().map(|()| None)
            };
        };
        self.rhythm.received();
        self.stats.messages_received += 1;
        self.stats.bytes_received += message.len() as u64;
        let withheld = self
            .buffers
            .as_ref()
            .is_some_and(|buffers| buffers.receives.has_spare());
        if withheld && self.session.next_receive().is_some() {
            self.pump(Pace::FullFrames);
        }
        Ok(Some(message))
    }

    /// Posts a request after [`Awaited::OneSidedRoom`], and gives the number to await.
    ///
    /// # Safety
    /// As for [`Sends::post_one_sided`].
    pub unsafe fn post_one_sided(
        &mut self,
        operation: Operation<'_>,
        segments: &[Segment],
        held: Held,
    ) -> Result<u64> {
        let Self {
            session,
            wire: Some(wire),
            stats,
            liveness,
            ..
        } = self
        else {
            return Err(self.failure.clone().unwrap_or_else(peer_gone));
        };
        let sequence = session.next_sequence();
        if !matches!(operation, Operation::Write { .. } | Operation::Bind { .. }) {
            liveness.asked(sequence);
        }
        // SAFETY: the caller's promise.
        let posted =
            unsafe { Sends::post_one_sided(session, wire, stats, operation, segments, held) };
        if let Err(error) = posted {
            self.note_refused_post(error);
        }
        Ok(sequence)
    }

    /// Makes the peer's device answer, whatever its program is doing.
    #[cold]
    pub fn probe(&mut self) {
        self.liveness.probe_is_due = !self.session.has_one_sided_room();
        if !self.liveness.probe_is_due {
            let empty_read = Operation::Read {
                source: RemoteAddress::default(),
            };
            // SAFETY: the request names no memory.
            let _ = unsafe { self.post_one_sided(empty_read, &[], Held::Nothing) };
        }
    }
}

/// A device also flushes when it refuses a request of the peer's, and need not say so.
fn flushed() -> Error {
    let message = "the peer disconnected, its process ended, or the device refused what it sent";
    Error::new(io::ErrorKind::ConnectionReset, message)
}

pub(super) fn peer_gone() -> Error {
    Error::new(
        io::ErrorKind::ConnectionReset,
        "the peer disconnected or its process ended",
    )
}
