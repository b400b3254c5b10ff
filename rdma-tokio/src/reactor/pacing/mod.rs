//! Every guess about what tasks do next: when to spin, yield or sleep, who polls, and whether a
//! message waits for company. tokio does not say which tasks are ready, so these are hints. A wrong
//! one costs time, and never a wake-up.

mod pacer;
mod spin;

pub(super) use pacer::{LONGEST_BULK_TURN, Pacer};
pub(super) use spin::{Spin, SpinPolicy};

use std::task::{Context, Poll, Waker};
use tokio::task::coop;

/// With tokio's budget of 128 units, a task yields after 2 MiB.
const BYTES_PER_UNIT: usize = 16 << 10;

/// Spends the running task's budget on bytes that it has moved. Counted by calls alone, a task could
/// copy a hundred megabytes while those that its polls have woken wait on the same worker.
#[inline]
pub(crate) fn charge_for_bytes(bytes: usize) {
    let units = 0..(bytes / BYTES_PER_UNIT).min(u8::MAX.into());
    for _ in units.take_while(|_| coop::has_budget_remaining()) {
        if let Poll::Ready(unit) = coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
            unit.made_progress();
        }
    }
}

/// The guesses about the task of one connection, from its latest messages.
#[derive(Default)]
pub(crate) struct TrafficPattern {
    /// The messages that have been fed since one was received, and between the two before that.
    fed: u32,
    fed_before: u32,
    /// Nothing has been sent since a message was received.
    is_unanswered: bool,
}

impl TrafficPattern {
    #[inline]
    pub fn note_received(&mut self) {
        self.is_unanswered = true;
        if self.fed > 0 {
            self.fed_before = std::mem::take(&mut self.fed);
        }
    }

    #[inline]
    pub fn note_sent(&mut self) {
        self.is_unanswered = false;
    }

    /// Counts a fed message, and says whether it should wait for more to share its frame. In a
    /// dialogue none follow, unless there are unread messages that may each bring an answer.
    #[inline]
    pub fn corks(&mut self, has_unread: bool) -> bool {
        self.fed = self.fed.saturating_add(1);
        (self.fed, self.fed_before) != (1, 1) || has_unread
    }

    /// Whether a task that waits again has left the latest message to another task, as an HTTP/2
    /// connection does with a request.
    #[inline]
    pub fn hands_over(&self) -> bool {
        self.is_unanswered
    }
}
