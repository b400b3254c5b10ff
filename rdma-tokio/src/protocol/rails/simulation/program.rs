//! An application that makes random calls, and the checks of all that it has been promised.

use crate::protocol::{
    Message,
    rails::{Bond, Effect, LONGEST_SLICE, Plan},
};
use bytes::Bytes;
use fastrand::Rng;
use std::{collections::VecDeque, sync::LazyLock};

pub const HANDLE: u32 = 7;
/// The peer's memory is this many cells, and a slice covers one.
const CELLS: usize = 8;

/// Messages are cut from this, each at a place of its own.
static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; 1 << 20];
    Rng::with_seed(1).fill(&mut noise);
    noise.into()
});

#[derive(Clone)]
pub struct Job {
    pub effect: Effect,
    call: usize,
    cell: usize,
}

struct Call {
    effect: Effect,
    cells: Vec<usize>,
    /// How often each slice has landed.
    landings: Vec<usize>,
    /// Nobody waits for it, so any part may take effect.
    is_abandoned: bool,
}

pub struct Program {
    pub bond: Bond<Job>,
    rng: Rng,
    calls_left: usize,
    /// Each with the one-sided calls that came before it.
    sent: Vec<(Bytes, usize)>,
    received: Vec<Bytes>,
    has_seen_end: bool,
    calls: Vec<Call>,
    uncollected: VecDeque<usize>,
    /// The slices that the bond has, and has not given back in any way.
    lent: usize,
    /// The latest call that has written each cell of the peer's.
    cells: [usize; CELLS],
    /// It reads in one step of this many.
    slowness: u32,
}

impl Program {
    pub fn new(mut bond: Bond<Job>, mut rng: Rng, calls: usize) -> Self {
        bond.open_handle(HANDLE);
        Self {
            bond,
            slowness: [1, 1, 30][rng.usize(..3)],
            rng,
            calls_left: calls,
            sent: Vec::new(),
            received: Vec::new(),
            has_seen_end: false,
            calls: Vec::new(),
            uncollected: VecDeque::new(),
            lent: 0,
            cells: [0; CELLS],
        }
    }

    pub fn step(&mut self) {
        if self.rng.u32(..self.slowness) == 0 {
            self.received.extend(self.bond.take_message());
            self.has_seen_end = self.bond.answered_end() && self.bond.unread_messages() == 0;
        }
        self.collect();
        match self.rng.u32(..12) {
            _ if self.calls_left == 0 => return self.bond.close(),
            0..5 if self.bond.has_room() => self.send(),
            5 | 6 => self.open(Effect::Write),
            7 => self.open(Effect::Read),
            8 => self.open(Effect::Atomic),
            9 if self.rng.u32(..4) == 0 => {
                if let Some(call) = self.uncollected.pop_back() {
                    self.calls[call].is_abandoned = true;
                    self.bond.abandon_call(call as u64);
                }
            }
            _ => return,
        }
        self.calls_left -= 1;
    }

    fn send(&mut self) {
        let longest = [1, 100, 20_000, 3 * LONGEST_SLICE][self.rng.usize(..4)];
        let (start, length) = (self.rng.usize(..1 << 19), self.rng.usize(..longest));
        let whole = NOISE.slice(start..start + length);
        let cut = self.rng.usize(..=length) * usize::from(self.rng.bool());
        let message = Message::gather([whole.slice(..cut), whole.slice(cut..)].into_iter());
        if self.bond.admit(message) {
            self.sent.push((whole, self.calls.len()));
        }
        if self.rng.bool() {
            self.bond.await_admitted();
        }
    }

    fn open(&mut self, effect: Effect) {
        let (count, length) = match effect {
            Effect::Atomic => (1, 8),
            _ => [(1, 8), (1, LONGEST_SLICE), (3, LONGEST_SLICE)][self.rng.usize(..3)],
        };
        let (first, call) = (self.rng.usize(..=CELLS - count), self.calls.len());
        let cells = Vec::from_iter(first..first + count);
        let slice = |&cell| (length, Some(Job { effect, call, cell }));
        self.bond.open_call(Plan {
            effect,
            handle: HANDLE,
            span: first as u64..(first + count) as u64,
            is_serial: self.rng.u32(..8) == 0,
            slices: cells.iter().map(slice).collect(),
        });
        self.lent += count;
        self.uncollected.push_back(call);
        self.calls.push(Call {
            effect,
            cells,
            landings: vec![0; count],
            is_abandoned: false,
        });
    }

    fn collect(&mut self) {
        let (messages, work) = self.bond.spent();
        messages.clear();
        self.lent -= work.drain(..).count();
        while let Some(&id) = self.uncollected.front()
            && self.bond.has_finished(id as u64)
        {
            self.uncollected.pop_front();
            let ((work, failure), call) = (self.bond.collect(id as u64), &self.calls[id]);
            assert!(work.iter().map(|job| job.cell).eq(call.cells.clone()));
            self.lent -= work.len();
            match failure {
                None => assert!(!call.landings.contains(&0), "a call finished early"),
                Some(_) => assert!(call.effect == Effect::Atomic || self.bond.failure().is_some()),
            }
        }
    }

    /// A slice of this end's reaches the memory of `peer`.
    pub fn land(&mut self, job: &Job, peer: &Self) {
        self.check_written(job.call);
        let call = &mut self.calls[job.call];
        let landings = &mut call.landings[job.cell - call.cells[0]];
        *landings += 1;
        assert!(
            job.effect != Effect::Atomic || *landings == 1,
            "an atomic was repeated"
        );
        if job.effect == Effect::Read {
            return;
        }
        let latest = std::mem::replace(&mut self.cells[job.cell], job.call);
        assert!(latest <= job.call, "a stale WRITE has landed");
        if job.effect == Effect::Write {
            let arrived = peer.received.len() + peer.bond.unread_messages();
            let follows = |message: &(Bytes, usize)| job.call < message.1;
            assert!(
                !self.sent[..arrived].iter().any(follows),
                "a WRITE landed behind its message"
            );
            assert!(!peer.bond.peer_ended(), "a WRITE landed behind the end");
        }
    }

    /// The WRITEs among the first `calls` have landed.
    fn check_written(&self, calls: usize) {
        let is_missing = |call: &Call| {
            call.effect == Effect::Write && !call.is_abandoned && call.landings.contains(&0)
        };
        assert!(
            !self.calls[..calls].iter().any(is_missing),
            "a WRITE was overtaken"
        );
    }

    pub fn check_bounds(&self) {
        let window = 4 * self.bond.rail_limit;
        assert!(self.bond.outgoing.kept_cost() <= 2 * window);
        assert!(
            !self
                .bond
                .incoming
                .inbox
                .is_over(2 * window + 3 * LONGEST_SLICE)
        );
    }

    pub fn has_collected_all(&self) -> bool {
        self.lent == 0
    }

    pub fn is_done(&self) -> bool {
        self.bond.is_closed() && self.has_seen_end && self.has_collected_all()
    }

    pub fn check_complete(&self, peer: &Self) {
        self.check_written(self.calls.len());
        assert!(self.bond.has_sent(self.bond.admitted()));
        assert!(
            self.sent
                .iter()
                .map(|message| &message.0)
                .eq(&peer.received)
        );
    }
}
