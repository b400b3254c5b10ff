//! One end of a connection: `handle_*` feeds it, `next_*` says what to post and `send_*` records it.

mod application;
#[cfg(test)]
mod tests;

use super::{
    DataFrame, Fault, Kind, Payload, Posting, Size, Terms,
    credits::Credits,
    header::Header,
    inbox::Inbox,
    outbox::Outbox,
    send_queue::{Purpose, SendQueue},
    sizing,
    window::Window,
};
use bytes::{BufMut, Bytes};

/// The outbox holds this many full frames.
const OUTBOX_FRAMES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Connector,
    Acceptor,
}

/// Settings that the peer need not know.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub credit_threshold: Option<u32>,
    pub signal_interval: u32,
}

/// Why admitted data is not going out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stall {
    Credit,
    SendQueue,
    Pool,
}

/// The progress of a control frame that is sent at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Signal {
    Unwanted,
    Due,
    /// With this sequence number.
    Posted(u64),
}

impl Signal {
    fn want(&mut self) {
        if *self == Self::Unwanted {
            *self = Self::Due;
        }
    }
}

/// `H` is what an outstanding request holds until it completes.
pub(crate) struct Session<H> {
    role: Role,
    buffer_size: u32,
    window_bytes: usize,
    credits: Credits,
    window: Window,
    inbox: Inbox,
    outbox: Outbox,
    queue: SendQueue<H>,
    /// The messages whose completion somebody has waited for.
    awaited: u64,
    /// The messages that the peer's `EndAck` or `Stop` vouches for, completed or not.
    confirmed: u64,
    /// `Ready` has been sent or received.
    ready: bool,
    end: Signal,
    end_acknowledged: bool,
    /// Wanted once the peer's `End` has arrived.
    end_ack: Signal,
    stop: Signal,
    abandoned: bool,
    peer_stopped: bool,
}

impl<H> Session<H> {
    /// The caller posts the [initial receives](sizing::initial_window) and the control slots.
    pub fn new(role: Role, terms: &Terms, tuning: Tuning) -> Self {
        let frame = terms.buffer_size as usize;
        let one_sided = sizing::one_sided_slots(terms.read_depth.into());
        Self {
            role,
            buffer_size: terms.buffer_size,
            window_bytes: frame.saturating_mul(terms.recv_depth as usize),
            credits: Credits::new(terms.send_depth),
            window: Window::new(terms.recv_depth, tuning.credit_threshold),
            inbox: Inbox::new(terms.max_message_size as usize),
            outbox: Outbox::new(frame * OUTBOX_FRAMES),
            queue: SendQueue::new(terms.send_depth, one_sided, tuning.signal_interval),
            awaited: 0,
            confirmed: 0,
            ready: false,
            end: Signal::Unwanted,
            end_acknowledged: false,
            end_ack: Signal::Unwanted,
            stop: Signal::Unwanted,
            abandoned: false,
            peer_stopped: false,
        }
    }

    /// Takes the frame that filled the oldest posted receive.
    #[inline]
    pub fn handle_frame(&mut self, header: u32, payload: impl Payload) -> Result<(), Fault> {
        let Header {
            kind,
            blocked,
            grant,
        } = Header::decode(header)?;
        let length = payload.as_ref().len();
        if (kind == Kind::Ready) != (self.role == Role::Acceptor && !self.ready) {
            return Err(Fault::Violation(
                "a ready frame that is missing or out of place",
            ));
        }
        self.credits.update(grant)?;
        if !kind.carries_data() {
            self.window.consume_control()?;
            return self.handle_control(kind, length);
        }
        if self.end_ack != Signal::Unwanted {
            return Err(Fault::Violation("data after its end of stream"));
        }
        let small = sizing::capacity(Size::Small, self.buffer_size);
        let wants_large = match kind {
            Kind::Whole => length > small || (blocked && length > small / 2),
            Kind::Packed => length > small / 2,
            _ => true,
        };
        self.window.consume_data(blocked, wants_large)?;
        match self.abandoned {
            true => Ok(()),
            false => self.inbox.push(kind, payload),
        }
    }

    fn handle_control(&mut self, kind: Kind, length: usize) -> Result<(), Fault> {
        match kind {
            _ if length > 0 => return Err(Fault::Violation("a control frame with a payload")),
            Kind::Ready => self.ready = true,
            Kind::End if self.inbox.is_mid_message() => {
                return Err(Fault::Violation("an end of stream inside a message"));
            }
            Kind::End => self.end_ack.want(),
            Kind::EndAck if matches!(self.end, Signal::Posted(_)) => {
                self.end_acknowledged = true;
                self.confirmed = self.outbox.taken();
            }
            Kind::EndAck => return Err(Fault::Violation("an answer to an end that was not sent")),
            Kind::Stop => {
                // The peer may be gone before a completion comes for what it has read.
                if self.credits.all_data_arrived() {
                    self.confirmed = self.outbox.taken();
                }
                self.peer_stopped = true;
                self.outbox.clear();
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a successful send completion, and says whether it was for a one-sided request. `None`
    /// if no such request is outstanding.
    #[inline]
    pub fn handle_sent(&mut self, sequence: u64) -> Option<bool> {
        Some(self.queue.retire(sequence)? == Purpose::OneSided)
    }

    /// Frees what can no longer be sent or completed.
    pub fn handle_failure(&mut self) {
        self.outbox.clear();
        self.inbox.drop_partial();
    }

    /// The receive to post next. A slow reader bounds its sender, but a message that is larger than
    /// the window still flows.
    #[inline]
    pub fn next_receive(&self) -> Option<Size> {
        self.window
            .wanted(self.inbox.has_message() && self.inbox.buffered() > self.window_bytes)
    }

    /// Records a posted receive, which need not have the size that was asked for.
    #[inline]
    pub fn posted_receive(&mut self, size: Size) {
        self.window.posted(size);
    }

    /// The receives that will be wanted once nothing is withheld.
    pub fn vacant_receives(&self) -> usize {
        self.window.vacancies() as usize
    }

    /// The next data frame that fits a send buffer of size `largest`.
    #[inline]
    pub fn next_data(&self, largest: Size) -> Result<Option<DataFrame>, Stall> {
        if self.outbox.is_empty() || !self.ready {
            Ok(None)
        } else if self.credits.data() == 0 {
            Err(Stall::Credit)
        } else if !self.queue.has_room(Purpose::Data) {
            Err(Stall::SendQueue)
        } else {
            let capacity = self
                .capacity()
                .min(sizing::capacity(largest, self.buffer_size));
            Ok(self.outbox.plan(capacity))
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether what is admitted fills a frame, so that waiting would pack no more into it.
    #[inline]
    pub fn fills_a_frame(&self) -> bool {
        self.outbox.fills(self.capacity())
    }

    #[inline]
    fn capacity(&self) -> usize {
        sizing::capacity(self.credits.next_size(), self.buffer_size)
    }

    /// The frame's bytes, if they can be sent from where they lie.
    #[inline]
    pub fn peek(&self, frame: &DataFrame) -> Option<&[u8]> {
        self.outbox.peek(frame)
    }

    /// Takes the bytes that [`peek`](Self::peek) showed.
    #[inline]
    pub fn take(&mut self, frame: &DataFrame) -> Bytes {
        self.outbox.take(frame)
    }

    /// Takes the frame's bytes by copying them.
    #[inline]
    pub fn take_into(&mut self, frame: &DataFrame, target: &mut impl BufMut) {
        self.outbox.take_into(frame, target);
    }

    /// Spends a credit on the frame, and gives its header. Take its bytes next.
    #[inline]
    pub fn begin_data(&mut self, frame: &DataFrame) -> u32 {
        self.credits.spend_data();
        let blocked = self.credits.data() == 0;
        Header {
            kind: frame.kind,
            blocked,
            grant: self.window.announce(),
        }
        .encode()
    }

    /// Records the frame whose bytes have just been taken.
    #[inline]
    pub fn send_data(&mut self, held: H) -> Posting {
        self.queue.push(Purpose::Data, self.outbox.taken(), held)
    }

    /// The next control frame.
    ///
    /// The last credit is spent only on a frame that returns two, so both ends cannot run dry; and
    /// a frame that only returns control credit returns at least two, so such frames die out.
    #[inline]
    pub fn next_control(&self) -> Option<Kind> {
        let returns_control = self.window.control_owed() >= 2;
        let kind = if !self.ready {
            (self.role == Role::Connector).then_some(Kind::Ready)?
        } else if self.stop == Signal::Due {
            Kind::Stop
        } else if self.end_ack == Signal::Due {
            Kind::EndAck
        } else if self.end == Signal::Due && self.outbox.is_empty() && !self.peer_stopped {
            Kind::End
        } else {
            (returns_control || self.window.update_is_due()).then_some(Kind::Credit)?
        };
        let affordable = self.credits.control() > u32::from(!returns_control);
        (affordable && self.queue.has_room(Purpose::Control)).then_some(kind)
    }

    /// Records a control frame, and gives its header.
    pub fn send_control(&mut self, kind: Kind, held: H) -> (u32, Posting) {
        self.credits.spend_control();
        let posting = self.queue.push(Purpose::Control, self.outbox.taken(), held);
        match kind {
            Kind::Ready => self.ready = true,
            Kind::End => self.end = Signal::Posted(posting.sequence),
            Kind::EndAck => self.end_ack = Signal::Posted(posting.sequence),
            Kind::Stop => self.stop = Signal::Posted(posting.sequence),
            _ => {}
        }
        let grant = match kind {
            Kind::Stop => self.window.announce_last(),
            _ => self.window.announce(),
        };
        let header = Header {
            kind,
            blocked: false,
            grant,
        };
        (header.encode(), posting)
    }

    pub fn has_one_sided_room(&self) -> bool {
        self.queue.has_room(Purpose::OneSided)
    }

    pub fn send_one_sided(&mut self, held: H) -> Posting {
        self.queue
            .push(Purpose::OneSided, self.outbox.taken(), held)
    }

    /// Whether the latest request can do without a completion, provided that the chain holds no
    /// memory. That spares a fed request and its answer one wake-up each.
    #[inline]
    pub fn may_end_chain_quietly(&self) -> bool {
        self.queue.will_report(self.awaited) && self.queue.can_put_off_signal()
    }

    /// Whether messages that went out quietly are awaited after all, so that some signalled request
    /// has to follow them.
    #[inline]
    pub fn needs_completion(&self) -> bool {
        !self
            .queue
            .will_report(self.awaited.min(self.outbox.taken()))
    }

    /// Records that the latest request was signalled.
    #[inline]
    pub fn end_chain(&mut self) {
        self.queue.end_chain();
    }

    /// Every request below this sequence number has succeeded.
    #[inline]
    pub fn retired(&self) -> u64 {
        self.queue.retired()
    }

    #[inline]
    pub fn next_sequence(&self) -> u64 {
        self.queue.next_sequence()
    }

    /// Gives up what the outstanding requests hold, once the queue pair is gone.
    pub fn release(&mut self) -> impl Sized + use<H> {
        self.queue.release()
    }
}
