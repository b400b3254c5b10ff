//! Every guess about what tasks do next: when to spin, yield or sleep, who polls, and whether a
//! message waits for company. tokio does not say which tasks are ready, so these are hints. A wrong
//! one costs time, and never a wake-up.

mod spin;

pub(super) use spin::SpinPolicy;

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

/// Empty polls between two yields: a few microseconds, which is all that other tasks wait. It
/// outlasts a local round trip, so that an answer seldom finds the driver in a system call.
const POLLS_PER_TURN: usize = 192;
/// How long the driver goes on with bulk work that wakes no task. On a multi-thread runtime a yield
/// wakes another worker, which costs as much as copying two pages of a list.
pub(super) const LONGEST_BULK_TURN: Duration = Duration::from_micros(150);

/// The guesses about the tasks of one completion queue.
#[derive(Default)]
pub(crate) struct Pacer {
    /// The turns that the driver keeps short, because another task has work to do.
    short_turns: AtomicUsize,
    /// About how many of the tasks that were woken last have not come back to wait.
    running: AtomicUsize,
}

impl Pacer {
    #[inline]
    pub(super) fn note_woken(&self, tasks: usize) {
        if tasks > 0 {
            self.running.store(tasks, Relaxed);
        }
    }

    /// A task is ready to run, so the driver should not keep it waiting by spinning.
    pub fn note_runnable_task(&self) {
        // Tokio resumes the tasks that yielded in reverse, so the driver can get two turns in a row.
        self.short_turns.store(2, Relaxed);
    }

    /// Whether a task that is about to wait polls first, which often saves the hand-off from the
    /// driver. Of tasks that were woken together only the last does: it finds what the others would.
    #[inline]
    pub(super) fn waiter_polls(&self) -> bool {
        count_down(&self.running) <= 1
    }

    /// Whether the driver may go on spinning without a real yield, which costs a system call.
    pub(super) fn all_are_waiting(&self) -> bool {
        self.running.load(Relaxed) == 0
    }

    /// How often a spinning driver polls before it yields.
    pub(super) fn polls_in_turn(&self) -> usize {
        match count_down(&self.short_turns) {
            0 => POLLS_PER_TURN,
            _ => 1,
        }
    }
}

/// Takes one from a hint, without the cost of an atomic update, and gives what it was.
#[inline]
fn count_down(hint: &AtomicUsize) -> usize {
    let count = hint.load(Relaxed);
    if count > 0 {
        hint.store(count - 1, Relaxed);
    }
    count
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
    pub fn hands_over(&mut self) -> bool {
        std::mem::take(&mut self.is_unanswered)
    }
}
