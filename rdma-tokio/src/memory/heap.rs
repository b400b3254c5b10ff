//! Has the allocator give back what a peak has left it with. glibc's returns only the end of its
//! heap by itself, so one live block keeps all that lies below it.

use crate::protocol::recycler;

/// A smaller fall is not worth a walk through the heap.
const LEAST_FALL: u64 = 4 << 20;
/// The load must have stayed low for this many looks, so that bursts do not pay for their pages
/// each time.
const LOW_LOOKS: u8 = 4;

/// One measure of the load, in bytes.
#[derive(Default)]
struct Level {
    peak: u64,
    low_looks: u8,
}

impl Level {
    /// Says whether it has just been found to stay far below its peak.
    fn has_fallen(&mut self, now: u64) -> bool {
        self.peak = self.peak.max(now);
        let is_low = now <= self.peak / 2 && self.peak - now >= LEAST_FALL;
        self.low_looks = if is_low { self.low_looks + 1 } else { 0 };
        let has_fallen = self.low_looks == LOW_LOOKS;
        if has_fallen {
            (self.peak, self.low_looks) = (now, 0);
        }
        has_fallen
    }
}

#[derive(Default)]
pub(crate) struct HeapTrimmer([Level; 2]);

impl HeapTrimmer {
    /// Takes the bytes that connections `hold`, and their `traffic` since the last call. Says
    /// whether it needs another call even if nothing happens. It can block.
    pub fn follow(&mut self, hold: u64, traffic: u64) -> bool {
        if self.0[0].has_fallen(hold) | self.0[1].has_fallen(traffic) {
            recycler::clear();
            #[cfg(target_env = "gnu")]
            // SAFETY: the call has no precondition, and touches only memory that is free.
            unsafe {
                nix::libc::malloc_trim(0)
            };
        }
        traffic > 0 || self.0.iter().any(|level| level.low_looks > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_deep_and_lasting_fall_counts_and_only_once() {
        let falls = |mebibytes: &[u64]| {
            let mut level = Level::default();
            (mebibytes.iter().filter(|now| level.has_fallen(**now << 20))).count()
        };
        assert_eq!(falls(&[100, 0, 0, 0, 0, 0, 0, 0, 0, 0]), 1);
        assert_eq!(falls(&[100, 0, 0, 0, 100, 0, 0, 0, 100]), 0);
        assert_eq!(falls(&[100, 60, 60, 60, 60, 60]), 0);
        assert_eq!(falls(&[3, 0, 0, 0, 0, 0]), 0);
    }
}
