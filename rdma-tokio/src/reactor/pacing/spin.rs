//! Decides whether spinning is worth its CPU time.

use super::Pacer;
use std::time::{Duration, Instant};

const MAX_SCORE: u32 = 16;
/// A wasted spin costs the whole spin time, and a good one saves only a wake-up.
const MISS_PENALTY: u32 = 4;
const FEWEST_SHORT_SLEEPS: u32 = 4;
const MOST_SHORT_SLEEPS: u32 = 1024;
/// The longest that a spinner keeps its core without offering it, even while all goes well.
const BETWEEN_OFFERS: Duration = Duration::from_micros(50);
/// Offering the core takes less than this, unless another thread takes it.
const THREAD_SWITCH: Duration = Duration::from_nanos(2500);
/// Threads that pass the core round bring it back sooner. One that computes keeps it for its slice.
const TIME_SLICE: Duration = Duration::from_micros(700);

/// How a spin ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::reactor) enum Spin {
    PaidOff,
    /// Nothing came within the spin time.
    Wasted,
    /// Another thread kept the core for its time slice. A sleeper would have been let in sooner.
    Displaced,
}

pub(in crate::reactor) struct SpinPolicy {
    spin_time: Duration,
    /// Spinning goes on while this is above 0.
    score: u32,
    /// Long sleeps count against this, but do not reset it: a busy machine always has a few.
    short_sleeps: u32,
    /// The short sleeps after which spinning is tried again. On one core sleeps are short and yet
    /// spinning never pays, so every failed try doubles this.
    short_sleeps_needed: u32,
    last_offer: Instant,
}

impl SpinPolicy {
    pub fn new(spin_time: Duration) -> Self {
        Self {
            spin_time,
            score: 0,
            short_sleeps: 0,
            short_sleeps_needed: FEWEST_SHORT_SLEEPS,
            last_offer: Instant::now(),
        }
    }

    pub fn spin_time(&self) -> Duration {
        self.spin_time
    }

    pub fn should_spin(&self) -> bool {
        self.score > 0
    }

    /// Lets another thread have the core if one may be waiting for it, in a spin that `started` then
    /// and perhaps `is_in_vain` so far. Says whether the core came back soon.
    pub fn offer_core(&mut self, pacer: &Pacer, started: Instant, is_in_vain: bool) -> bool {
        if !(is_in_vain
            || pacer.expects_other_thread()
            || started > self.last_offer + BETWEEN_OFFERS)
        {
            return true;
        }
        let offered = Instant::now();
        std::thread::yield_now();
        self.last_offer = Instant::now();
        let away = self.last_offer - offered;
        pacer.note_crowded(away > THREAD_SWITCH);
        away < TIME_SLICE
    }

    pub fn record_spin(&mut self, spin: Spin) {
        self.score = match spin {
            Spin::PaidOff => (self.score + 1).min(MAX_SCORE),
            Spin::Wasted => self.score.saturating_sub(MISS_PENALTY),
            Spin::Displaced => self.score.saturating_sub(2 * MISS_PENALTY),
        };
        match self.score {
            0 => self.short_sleeps_needed = (self.short_sleeps_needed * 2).min(MOST_SHORT_SLEEPS),
            MAX_SCORE => self.short_sleeps_needed = FEWEST_SHORT_SLEEPS,
            _ => {}
        }
    }

    pub fn record_sleep(&mut self, length: Duration) {
        // A sleep includes the wake-up that spinning would save, hence twice the spin time.
        self.short_sleeps = match length / 2 < self.spin_time {
            true => self.short_sleeps + 1,
            false => self.short_sleeps.saturating_sub(MISS_PENALTY),
        };
        if self.short_sleeps >= self.short_sleeps_needed {
            self.short_sleeps = 0;
            self.score = self.score.max(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPIN: Duration = Duration::from_micros(50);

    /// How many of `waits` spin, if each takes `gap` and spinning gives `pays_off`.
    fn spins(policy: &mut SpinPolicy, waits: u32, gap: Duration, pays_off: bool) -> usize {
        let wait = |_: &u32| {
            let spins = policy.should_spin();
            if spins {
                policy.record_spin(if pays_off {
                    Spin::PaidOff
                } else {
                    Spin::Wasted
                });
            }
            if !(spins && pays_off) {
                policy.record_sleep(gap);
            }
            spins
        };
        (0..waits).filter(wait).count()
    }

    #[test]
    fn a_busy_queue_spins_and_stops_soon_after_the_load_does() {
        let mut policy = SpinPolicy::new(SPIN);
        assert!(spins(&mut policy, 1000, SPIN / 2, true) > 990);
        assert!(spins(&mut policy, 1000, SPIN * 20, false) <= 4);
    }

    #[test]
    fn short_sleeps_on_one_core_rarely_spin() {
        assert!(spins(&mut SpinPolicy::new(SPIN), 10_000, SPIN / 2, false) < 20);
    }

    #[test]
    fn a_few_long_sleeps_do_not_keep_a_busy_queue_from_spinning_again() {
        let mut policy = SpinPolicy::new(SPIN);
        spins(&mut policy, 10_000, SPIN / 2, false);
        for _ in 0..20 {
            spins(&mut policy, 99, SPIN / 2, true);
            spins(&mut policy, 1, SPIN * 20, false);
        }
        assert_eq!(spins(&mut policy, 99, SPIN / 2, true), 99);
    }

    #[test]
    fn a_spin_time_of_zero_never_spins() {
        assert_eq!(
            spins(
                &mut SpinPolicy::new(Duration::ZERO),
                1000,
                Duration::ZERO,
                true
            ),
            0
        );
    }
}
