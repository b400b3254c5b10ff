//! The guesses about the tasks of one completion queue, and about other threads on its core.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

/// Empty polls between two yields: a few microseconds, which is all that other tasks wait. It
/// outlasts a local round trip, so that an answer seldom finds the poller in a system call.
const POLLS_PER_TURN: usize = 192;
/// The polls that a task may spend in all before the driver, and so tokio, gets a turn.
const LOAN: usize = 8 * POLLS_PER_TURN;
/// Each wait costs this much of a loan, which so ends before tokio's budget does. A task that ran
/// out of that would wake another worker.
const POLLS_PER_WAIT: usize = 32;
/// After a loan that brought nothing, up to this many are left out.
const MOST_WITHHELD: usize = 256;
/// How long the driver goes on with bulk work that wakes no task. On a multi-thread runtime a yield
/// wakes another worker, which costs as much as copying two pages of a list.
pub(in crate::reactor) const LONGEST_BULK_TURN: Duration = Duration::from_micros(150);

/// Races between the threads that use it can only spoil a guess.
#[derive(Default)]
pub(crate) struct Pacer {
    /// The turns that the driver keeps short, because another task has work to do.
    short_turns: AtomicUsize,
    /// About how many of the tasks that were woken last have not come back to wait.
    running: AtomicUsize,
    /// The polls that a task may still spin for, while the driver has yielded to it.
    loan: AtomicUsize,
    /// The loans that are still to be left out, and how many will be after the next vain one.
    withheld: AtomicUsize,
    backoff: AtomicUsize,
    /// Another thread took the core when it was last offered.
    is_crowded: AtomicBool,
}

impl Pacer {
    #[inline]
    pub(in crate::reactor) fn note_woken(&self, tasks: usize) {
        if tasks > 0 {
            self.running.store(tasks, Relaxed);
        }
    }

    /// A task is ready to run, so nobody should keep it waiting by spinning.
    pub fn note_runnable_task(&self) {
        // Tokio resumes the tasks that yielded in reverse, so the driver can get two turns in a row.
        self.short_turns.store(2, Relaxed);
    }

    /// How often a spinning driver polls before it yields.
    pub(in crate::reactor) fn polls_in_turn(&self) -> usize {
        match count_down(&self.short_turns) > 0 || self.is_crowded.load(Relaxed) {
            true => 1,
            false => POLLS_PER_TURN,
        }
    }

    /// Lets the task that has just been woken spin in the driver's place, if there is only the one.
    /// That saves two task switches and a system call on each of its waits.
    pub(in crate::reactor) fn lend_spin(&self) {
        if self.running.load(Relaxed) == 1
            && !self.is_crowded.load(Relaxed)
            && count_down(&self.withheld) == 0
        {
            self.loan.store(LOAN, Relaxed);
        }
    }

    pub(in crate::reactor) fn end_loan(&self) {
        self.loan.store(0, Relaxed);
    }

    /// How often a task polls before it waits. Of tasks that were woken together only the last
    /// does: it finds what the others would.
    #[inline]
    pub(in crate::reactor) fn polls_for_waiter(&self, may_spin: bool) -> usize {
        if count_down(&self.running) > 1 {
            return 0;
        }
        match may_spin && self.loan.load(Relaxed) > 0 {
            true => POLLS_PER_TURN,
            false => 1,
        }
    }

    /// A waiter has found something after so many `polls`. Says whether it may go on spinning,
    /// which it does only while it `is_alone`.
    #[inline]
    pub(in crate::reactor) fn note_answer(&self, polls: usize, is_alone: bool) -> bool {
        let left = (self.loan.load(Relaxed)).saturating_sub(polls + POLLS_PER_WAIT);
        let left = left * usize::from(is_alone);
        self.loan.store(left, Relaxed);
        if polls > 1 {
            self.backoff.store(0, Relaxed);
        }
        left > 0
    }

    /// A waiter has found nothing in so many `polls`.
    #[inline]
    pub(in crate::reactor) fn note_no_answer(&self, polls: usize) {
        if polls > 1 {
            let backoff = self.backoff.load(Relaxed);
            self.withheld.store(backoff, Relaxed);
            self.backoff
                .store((2 * backoff + 1).min(MOST_WITHHELD), Relaxed);
            self.end_loan();
        }
    }

    /// Whether another thread is likely to want the core: one did lately, or a task that was woken
    /// runs elsewhere, as the one in `block_on` does.
    pub(super) fn expects_other_thread(&self) -> bool {
        self.is_crowded.load(Relaxed) || self.running.load(Relaxed) > 0
    }

    pub(super) fn note_crowded(&self, is_crowded: bool) {
        self.is_crowded.store(is_crowded, Relaxed);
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
