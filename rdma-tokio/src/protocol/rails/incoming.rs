//! Puts the records of all rails back in order, once each, and holds their messages until they are
//! read.

use super::record::{Kind, LONGEST_JOINED, cost};
use crate::protocol::{self, Fault, inbox::Inbox};
use bytes::Bytes;
use std::collections::BTreeMap;

const OVERRUN: Fault = Fault::Violation("more records than its window allows");

/// A short body shares its memory with its neighbours on the link, and would keep all of that
/// alive while the window counts only the body.
fn unshared(body: Bytes) -> Bytes {
    match body.len() <= LONGEST_JOINED {
        true => Bytes::copy_from_slice(&body),
        false => body,
    }
}

pub(super) struct Incoming {
    window: usize,
    pub inbox: Inbox,
    /// The records that have arrived in order.
    next: u64,
    early: BTreeMap<u64, (Kind, Bytes)>,
    early_cost: usize,
    /// The cost of what has come in order since the latest acknowledgement.
    unacknowledged: usize,
    /// No record may come soon that would carry the acknowledgement.
    is_calm: bool,
    /// The cost of all data so far, and of that which the peer has been told to count no more.
    data_received: u64,
    data_freed: u64,
}

impl Incoming {
    pub fn new(window: usize, max_message: usize) -> Self {
        Self {
            window,
            inbox: Inbox::new(max_message),
            next: 0,
            early: BTreeMap::new(),
            early_cost: 0,
            unacknowledged: 0,
            is_calm: false,
            data_received: 0,
            data_freed: 0,
        }
    }

    /// Gives the record back if it is the next. Otherwise it is kept, or has been seen before.
    pub fn sort(
        &mut self,
        sequence: u32,
        record: (Kind, Bytes),
    ) -> Result<Option<(Kind, Bytes)>, Fault> {
        match sequence.wrapping_sub(self.next as u32) as i32 {
            0 => return Ok(Some(self.pass(record))),
            ..0 => {}
            ahead => {
                self.early_cost += cost(record.1.len());
                let record = (record.0, unshared(record.1));
                let twin = self.early.insert(self.next + ahead as u64, record);
                self.early_cost -= twin.map_or(0, |(_, body)| cost(body.len()));
            }
        }
        match self.early_cost <= 2 * self.window {
            true => Ok(None),
            false => Err(OVERRUN),
        }
    }

    /// The next record, if it came early.
    pub fn take_early(&mut self) -> Option<(Kind, Bytes)> {
        let first = self.early.first_entry();
        let record = first.filter(|first| *first.key() == self.next)?.remove();
        self.early_cost -= cost(record.1.len());
        Some(self.pass(record))
    }

    fn pass(&mut self, record: (Kind, Bytes)) -> (Kind, Bytes) {
        self.next += 1;
        self.unacknowledged += cost(record.1.len());
        record
    }

    pub fn push_data(&mut self, kind: Kind, body: Bytes) -> Result<(), Fault> {
        self.data_received += cost(body.len()) as u64;
        if self.data_received - self.data_freed > self.window as u64 {
            return Err(OVERRUN);
        }
        let kind = match kind {
            Kind::First => protocol::Kind::First,
            Kind::More => protocol::Kind::More,
            _ => protocol::Kind::Whole,
        };
        self.inbox.push(kind, body)
    }

    /// In a dialogue of short messages it never is, since each record carries the count.
    pub fn is_ack_due(&self) -> bool {
        self.unacknowledged > cost(LONGEST_JOINED) || self.is_calm
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        !(self.is_ack_due() || self.has_window_step())
    }

    #[inline]
    fn has_window_step(&self) -> bool {
        self.data_received - self.data_freed >= self.window as u64 / 4
    }

    pub fn take_ack(&mut self) -> u32 {
        (self.unacknowledged, self.is_calm) = (0, false);
        self.next as u32
    }

    /// What to tell the peer, if that is worth a record and the reader keeps up.
    pub fn take_window(&mut self) -> Option<u64> {
        (self.has_window_step() && !self.inbox.is_over(self.window / 4)).then(|| {
            self.data_freed = self.data_received;
            self.data_freed
        })
    }

    /// Frees what is kept only for speed, and acknowledges the rest: the peer keeps the short end of
    /// a message until then, and with it the memory of the whole.
    pub fn shrink(&mut self) {
        self.inbox.shrink();
        self.is_calm = self.unacknowledged > 0;
    }

    /// Frees the messages that will never be whole.
    pub fn drop_partial(&mut self) {
        self.inbox.drop_partial();
        (self.early, self.early_cost) = (BTreeMap::new(), 0);
    }
}
