//! The lock of the data path. A message passes about ten, and unlocking this one is a plain store
//! where other mutexes need a second atomic update.

use parking_lot::{Condvar, Mutex, lock_api};
use std::{
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed, Release},
    },
    time::Duration,
};

/// Outlasts most holders that are running.
const SPINS: usize = 128;
/// Without that update, a holder can miss a thread that is just falling asleep.
const LONGEST_SLEEP: Duration = Duration::from_micros(200);

/// A mutex for what is held briefly and seldom contended.
pub type BriefMutex<T> = lock_api::Mutex<RawBriefMutex, T>;
/// Holds a [`BriefMutex`].
pub type BriefGuard<'a, T> = lock_api::MutexGuard<'a, RawBriefMutex, T>;

#[derive(Debug)]
pub struct RawBriefMutex {
    is_locked: AtomicBool,
    sleeping: Mutex<()>,
    unlocked: Condvar,
}

// SAFETY: only the thread whose swap finds `false` holds it, and that swap acquires the store by
// which the previous holder released it.
unsafe impl lock_api::RawMutex for RawBriefMutex {
    const INIT: Self = Self {
        is_locked: AtomicBool::new(false),
        sleeping: Mutex::new(()),
        unlocked: Condvar::new(),
    };

    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.is_locked.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.is_locked.store(false, Release);
        self.unlocked.notify_one();
    }
}

impl RawBriefMutex {
    #[cold]
    fn wait(&self) {
        let take = || !self.is_locked.load(Relaxed) && !self.is_locked.swap(true, Acquire);
        loop {
            for _ in 0..SPINS {
                if take() {
                    return;
                }
                std::hint::spin_loop();
            }
            self.unlocked
                .wait_for(&mut self.sleeping.lock(), LONGEST_SLEEP);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_spin_and_threads_that_sleep_exclude_each_other() {
        let count = BriefMutex::new(0);
        let add = |round: u32| {
            let mut count = count.lock();
            let before = *count;
            if round.is_multiple_of(1000) {
                std::thread::sleep(LONGEST_SLEEP);
            }
            *count = std::hint::black_box(before) + 1;
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(add));
            }
        });
        assert_eq!(count.into_inner(), 200_000);
    }
}
