//! How large pieces are written to a ring.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as those that bypass it.
//! Between cores that do not, such as two chiplets, each line must first be taken back from the
//! reader, and they are three times slower. Threads move, so each ring times both now and then.

use crate::{
    memory::{load_shared, store_shared, stream_shared},
    provider::shm::format::RING,
};
use std::{
    ptr,
    time::{Duration, Instant},
};

/// Smaller pieces always use ordinary stores.
const LARGE: usize = 16 << 10;
/// Only the second half of a trial is timed, when the ring no longer shows what went before.
const TRIAL: usize = 2 * RING;
/// One trial in this many goes to the kind of store that lost.
const TRIALS_PER_ROUND: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    #[default]
    Cached,
    Bypassing,
}

impl Stores {
    fn other(self) -> Self {
        match self {
            Self::Cached => Self::Bypassing,
            Self::Bypassing => Self::Cached,
        }
    }

    /// # Safety
    /// As for [`load_shared`].
    #[inline]
    pub unsafe fn copy(self, source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                // For long copies the C library picks an instruction that can be very slow.
                Self::Cached if length >= 2048 => store_shared(source, target, length),
                Self::Cached => ptr::copy_nonoverlapping(source, target, length),
                Self::Bypassing => stream_shared(source, target, length),
            }
        }
    }

    /// The same from memory that the program may be changing, whose aligned words stay whole.
    ///
    /// # Safety
    /// As for [`load_shared`].
    pub unsafe fn copy_shared(self, source: *const u8, target: *mut u8, length: usize) {
        let is_in_step = source.addr() % 8 == target.addr() % 8;
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Bypassing if is_in_step => stream_shared(source, target, length),
                _ => load_shared(source, target, length),
            }
        }
    }
}

#[derive(Default)]
pub struct StoreTuner {
    current: Stores,
    trials: u32,
    written: usize,
    /// By kind: nanoseconds for a MiB in its latest trial. The least, as a thread can be preempted.
    costs: [Option<u32>; 2],
}

impl StoreTuner {
    /// Runs `write`, which puts `length` bytes in the ring.
    #[inline]
    pub fn write<T>(&mut self, length: usize, write: impl FnOnce(Stores) -> T) -> T {
        if length < LARGE || cfg!(not(target_arch = "x86_64")) {
            return write(Stores::Cached);
        }
        let started = Instant::now();
        let result = write(self.current);
        self.record(length, started.elapsed());
        result
    }

    fn record(&mut self, length: usize, time: Duration) {
        self.written += length;
        if self.written > TRIAL / 2 {
            let cost = (time.as_nanos() << 20) / length as u128;
            let cost = u32::try_from(cost).unwrap_or(u32::MAX);
            let least = &mut self.costs[self.current as usize];
            *least = Some(least.unwrap_or(cost).min(cost));
        }
        if self.written >= TRIAL {
            let winner = match self.costs {
                [Some(cached), Some(bypassing)] if bypassing < cached => Stores::Bypassing,
                _ => Stores::Cached,
            };
            self.current = match self.trials {
                0 => winner.other(),
                _ => winner,
            };
            self.trials = (self.trials + 1) % TRIALS_PER_ROUND;
            (self.written, self.costs[self.current as usize]) = (0, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of pieces that bypass the cache, when each kind takes this many microseconds.
    fn share(tuner: &mut StoreTuner, micros: [u64; 2]) -> f64 {
        let pieces = 8 * TRIALS_PER_ROUND as usize * TRIAL / LARGE;
        let bypassing = (0..pieces).filter(|_| {
            let kind = tuner.current;
            tuner.record(LARGE, Duration::from_micros(micros[kind as usize]));
            kind == Stores::Bypassing
        });
        bypassing.count() as f64 / pieces as f64
    }

    #[test]
    fn the_faster_kind_gets_most_pieces_as_conditions_change() {
        let mut tuner = StoreTuner::default();
        assert!(share(&mut tuner, [1, 2]) < 0.05);
        assert!(share(&mut tuner, [7, 2]) > 0.9);
        assert!(share(&mut tuner, [1, 2]) < 0.1);
    }
}
