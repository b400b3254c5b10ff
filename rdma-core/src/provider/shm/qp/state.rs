//! The state of a queue pair.

use super::{
    direct::Shortcut,
    shared_queue::SharedReceives,
    slots::Slots,
    wire::{Remote, Wire},
    work::{Receive, Work, WorkState},
};
use crate::{
    BriefMutex, Capacity, LinkSettings, QueuePairType, Route, Status,
    provider::shm::{
        cq::{Cq, DoorbellSlot},
        error::Violation,
        fabric::{LinkHandle, Node},
        format::{Attach, Header, Identity, Rings},
        memory::{LocalKeys, StoreTuner},
        model::Model,
        os::Timer,
    },
};
use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
    time::Instant,
};

/// A queue pair, as its handle, its completion queue and its links share it.
pub struct Qp {
    pub number: u32,
    pub node: Arc<Node>,
    pub queue: Arc<Cq>,
    pub(super) engine: BriefMutex<Engine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Reset,
    Initialized,
    Ready,
    Error,
    Destroyed,
}

/// Why a queue pair enters the error state.
#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    Asked,
    /// The oldest request of the send queue ends with this status.
    Request(Status),
    /// A request of the peer's ends with `remote`, and the receive that it took with `local`.
    Response {
        remote: Status,
        local: Option<Status>,
    },
    /// The connection itself is unusable.
    Broken,
}

impl From<Violation> for Failure {
    #[cold]
    fn from(violation: Violation) -> Self {
        tracing::debug!(sent = violation.0, "a peer process corrupted its rings");
        Self::Broken
    }
}

pub(super) struct Engine {
    pub this: Weak<Qp>,
    /// Never reused, as the number is.
    pub id: u64,
    pub number: u32,
    pub kind: QueuePairType,
    pub capacity: Capacity,
    pub model: Arc<Model>,
    pub queue: Arc<Cq>,
    pub shared: Option<Arc<SharedReceives>>,
    pub memory: LocalKeys,

    pub phase: Phase,
    pub queue_key: u32,
    pub settings: LinkSettings,
    pub pending_attach: PendingAttach,
    /// From the time that this end connects.
    pub path: Option<Path>,
    /// From the time that both ends have.
    pub wire: Option<Box<Wire>>,
    pub watched: bool,
    pub timers: Timers,

    pub sends: VecDeque<Work>,
    pub send_slots: Slots,
    pub requester: Requester,
    pub receives: VecDeque<Receive>,
    pub receive_slots: Slots,
    pub responder: Responder,
    pub unannounced: bool,
}

/// Whom a queue pair connects to.
pub struct Target {
    pub route: Route,
    pub identity: Identity,
    /// `None` if no process has the address.
    pub link: Option<Arc<LinkHandle>>,
    /// Whether this end accepted the connection.
    pub accepted: bool,
    /// Whether the connection manager made the connection, and so reports the peer's death.
    pub managed: bool,
}

pub(super) struct Path {
    pub target: Target,
    pub rings: Arc<Rings>,
    pub receives_published: u64,
    pub place: Option<DoorbellSlot>,
}

/// The peer's attachment, until it is taken up.
#[derive(Default)]
pub(super) struct PendingAttach {
    /// The connection manager names the only link that it may come on.
    pub only_from: Option<u64>,
    /// The latest, or why it could not be mapped.
    pub latest: Option<Box<(Attach, io::Result<Remote>)>>,
}

#[derive(Default)]
pub(super) struct Requester {
    /// How many requests at the front of the queue have been dealt with.
    pub sent: usize,
    /// The next request, once it is cleared to go.
    pub transmission: Option<Transmission>,
    /// How many requests have left the queue.
    pub retired: u64,
    /// Where the ring was after the last request that is not a READ.
    pub barrier: u64,
    /// The READs and atomics that await responses, their lengths, and how much of the first has come.
    pub reads: VecDeque<PendingRead>,
    pub read_bytes: usize,
    pub response_bytes: usize,
    /// The peer was open when the ring was published up to here, so it will deliver that much.
    pub confirmed: u64,
    /// Where the ring was when the peer was last asked to make room.
    pub full_at: u64,
    /// The status with which the oldest request is heading for failure, and since when.
    pub stall: Option<(Status, Instant)>,
    pub lacks_receive: bool,
    pub stores: StoreTuner,
}

/// An atomic, or all or part of a READ.
#[derive(Clone, Copy)]
pub(super) struct PendingRead {
    /// How many requests were posted before its own.
    pub work: u64,
    pub offset: u32,
    pub length: u32,
}

/// What becomes of the next request.
pub(super) enum Decision {
    Go(Transmission),
    /// This many of its bytes are copied directly.
    Copy(Shortcut, u32),
    Wait,
    End(WorkState),
}

#[derive(Clone, Copy)]
pub(super) struct Transmission {
    /// How much of the record is in the ring.
    pub bytes: usize,
    /// How much of the request the record is for.
    pub length: u32,
    pub needs_acknowledgement: bool,
}

impl Requester {
    #[inline]
    pub(super) fn has_unsent(&self, sends: &VecDeque<Work>) -> bool {
        self.sent < sends.len()
    }
}

#[derive(Default)]
pub(super) struct Responder {
    /// A request of which only a part has arrived.
    pub incoming: Option<Incoming>,
    /// A READ or an atomic whose response has not all fitted in the ring.
    pub reply: Option<Reply>,
    /// Since when the next request has found the shared receive queue empty.
    pub starved_since: Option<Instant>,
    /// The peer has run out of RNR retries, so its requests no longer count.
    pub given_up: bool,
    /// Where the ring of responses was when the peer was last asked to make room.
    pub full_at: u64,
    pub stores: StoreTuner,
}

pub(super) struct Incoming {
    pub header: Header,
    pub bytes: usize,
    /// UC drops a faulty message and carries on.
    pub dropped: bool,
}

pub(super) struct Reply {
    pub header: Header,
    pub bytes: usize,
    /// What an atomic found.
    pub old: u64,
}

impl Responder {
    #[inline]
    pub(super) fn is_replying(&self) -> bool {
        self.reply.is_some()
    }
}

#[derive(Default)]
pub(super) struct Timers {
    pub timer: Option<Timer>,
    pub last_sample: Option<Sample>,
    pub masked: bool,
    /// While copies are left over: the count of scans when the thread last looked.
    pub unfinished: Option<u64>,
    /// When to look at the size of the rings, and their traffic when that was decided.
    pub shrinking: Option<(Instant, u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub at: Instant,
    pub scans: u64,
    pub interrupts: u64,
}
