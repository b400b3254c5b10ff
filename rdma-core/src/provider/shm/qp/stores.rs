//! How large pieces are written to a ring.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as those that bypass it.
//! Between cores that do not, such as two chiplets, each line must first be taken back from the
//! reader, and they are three times slower. Threads move, so each ring times both now and then.

use std::{
    ptr,
    time::{Duration, Instant},
};

/// Smaller pieces always use ordinary stores.
const LARGE: usize = 16 << 10;
/// Only the second half of a trial is timed, when the ring no longer shows what went before.
const TRIAL: usize = 2 * crate::provider::shm::outlet::RING;
/// One trial in this many goes to the kind of store that lost.
const TRIALS_PER_ROUND: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stores {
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
    /// As for [`ptr::copy_nonoverlapping`], and only within [`Chooser::write`].
    #[inline]
    pub(super) unsafe fn copy(self, source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Bypassing => bypass(source, target, length),
                _ => ptr::copy_nonoverlapping(source, target, length),
            }
        }
    }

    /// Orders the copies before whatever is stored next, which a release alone does not.
    fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Bypassing {
            // SAFETY: every x86-64 processor has it.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
/// As for [`Stores::copy`].
#[cfg(target_arch = "x86_64")]
unsafe fn bypass(source: *const u8, target: *mut u8, length: usize) {
    use crate::provider::shm::ring::LINE;
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    let start = target.align_offset(LINE).min(length);
    let end = start + (length - start) / LINE * LINE;
    // SAFETY: the three parts make up the range, and the middle one is aligned in the target.
    unsafe {
        ptr::copy_nonoverlapping(source, target, start);
        for offset in (start..end).step_by(size_of::<__m128i>()) {
            let bytes = _mm_loadu_si128(source.add(offset).cast());
            _mm_stream_si128(target.add(offset).cast(), bytes);
        }
        ptr::copy_nonoverlapping(source.add(end), target.add(end), length - end);
    }
}

#[derive(Default)]
pub(super) struct Chooser {
    current: Stores,
    trials: u32,
    written: usize,
    /// By kind: nanoseconds for a MiB in its latest trial. The least, as a thread can be preempted.
    costs: [Option<u32>; 2],
}

impl Chooser {
    /// Runs `write`, which puts `length` bytes in the ring.
    #[inline]
    pub(super) fn write<T>(&mut self, length: usize, write: impl FnOnce(Stores) -> T) -> T {
        if length < LARGE || cfg!(not(target_arch = "x86_64")) {
            return write(Stores::Cached);
        }
        let started = Instant::now();
        let result = write(self.current);
        self.current.finish();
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
    fn share(chooser: &mut Chooser, micros: [u64; 2]) -> f64 {
        let pieces = 8 * TRIALS_PER_ROUND as usize * TRIAL / LARGE;
        let bypassing = (0..pieces).filter(|_| {
            let kind = chooser.current;
            chooser.record(LARGE, Duration::from_micros(micros[kind as usize]));
            kind == Stores::Bypassing
        });
        bypassing.count() as f64 / pieces as f64
    }

    #[test]
    fn the_faster_kind_gets_most_pieces_as_conditions_change() {
        let mut chooser = Chooser::default();
        assert!(share(&mut chooser, [1, 2]) < 0.05);
        assert!(share(&mut chooser, [7, 2]) > 0.9);
        assert!(share(&mut chooser, [1, 2]) < 0.1);
    }

    #[test]
    fn bypassing_copies_exactly_the_range_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, length) in (0..64).flat_map(|at| [0, 1, 63, 64, 65, 255].map(|n| (at, n))) {
            let (mut target, mut expected) = ([0; 400], [0; 400]);
            expected[offset..][..length].copy_from_slice(&source[..length]);
            // SAFETY: both have `length` bytes there, and the copy is finished at once.
            unsafe {
                Stores::Bypassing.copy(source.as_ptr(), target[offset..].as_mut_ptr(), length)
            };
            Stores::Bypassing.finish();
            assert_eq!(target, expected);
        }
    }
}
