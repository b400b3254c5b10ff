//! How fast one direction of a rail has been, and so which rail would finish a slice first.

use std::time::{Duration, Instant};

/// A measurement counts half once it covers this much time or this many bytes.
const MEMORY: (Duration, usize) = (Duration::from_millis(500), 4 << 20);
/// A rail that has been passed over for this long gets a slice, in case it has become faster.
const REVISIT: Duration = Duration::from_secs(1);
/// Enough to keep a rail busy, and all that one gets before it has been measured.
const FEWEST_SLICES: usize = 2;
const MOST_SLICES: usize = 128;

#[derive(Default)]
pub(super) struct Pace {
    slices: usize,
    queued: usize,
    /// When it last finished a slice, or got one while it had none.
    since: Option<Instant>,
    /// It has carried `carried` bytes in this time.
    busy: Duration,
    carried: usize,
}

impl Pace {
    pub fn start(&mut self, length: usize, now: Instant) {
        if self.slices == 0 {
            self.since = Some(now);
        }
        self.slices += 1;
        self.queued += length;
    }

    pub fn finish(&mut self, length: usize, now: Instant) {
        self.slices -= 1;
        self.queued -= length;
        if self.busy > MEMORY.0 || self.carried > MEMORY.1 {
            (self.busy, self.carried) = (self.busy / 2, self.carried / 2);
        }
        self.busy += now - self.since.replace(now).unwrap_or(now);
        self.carried += length;
    }

    pub fn has_room(&self, limit: usize) -> bool {
        self.slices < FEWEST_SLICES || (self.queued < limit && self.slices < MOST_SLICES)
    }

    fn needs_measuring(&self, now: Instant) -> bool {
        match self.carried {
            0 => self.slices < FEWEST_SLICES,
            _ => self.slices == 0 && self.since.is_some_and(|since| now - since > REVISIT),
        }
    }

    fn nanos_for(&self, length: usize) -> Option<u128> {
        let bytes = (self.queued + length) as u128;
        (bytes * self.busy.as_nanos().max(1)).checked_div(self.carried as u128)
    }
}

/// The rail for a slice of `length` bytes. If the one that would finish it first holds `limit`
/// bytes already, waiting for that one is quicker than taking another.
pub(super) fn choose<'a>(
    mut rails: impl Iterator<Item = (usize, &'a Pace)> + Clone,
    length: usize,
    limit: usize,
    now: Instant,
) -> Option<usize> {
    let first = (rails.clone())
        .filter_map(|(index, pace)| Some((pace.nanos_for(length)?, index, pace)))
        .min_by_key(|&(nanos, ..)| nanos)
        .filter(|(.., pace)| pace.has_room(limit));
    let unknown = rails.find(|(_, pace)| pace.needs_measuring(now));
    (unknown.map(|(index, _)| index)).or(first.map(|(_, index, _)| index))
}
