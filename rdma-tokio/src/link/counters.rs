//! The counters of an endpoint's links. Reading them visits only the links that have been active
//! since, and the data path shares no counter.

use crate::Stats;
use parking_lot::Mutex;
use slab::Slab;
use std::{collections::HashSet, sync::Arc};

type Stale = Arc<Mutex<HashSet<usize>>>;

/// Gives a link's counters, after calling the function on its listing.
type Reader = Box<dyn Fn(&dyn Fn(&mut Listing)) -> Stats + Send>;

/// A link's side of its entry.
#[derive(Default)]
pub(super) struct Listing {
    entry: Option<(usize, Stale)>,
    is_stale: bool,
}

impl Listing {
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    #[inline]
    pub fn mark_stale(&mut self) {
        if !std::mem::replace(&mut self.is_stale, true)
            && let Some((key, stale)) = &self.entry
        {
            stale.lock().insert(*key);
        }
    }
}

#[derive(Default)]
struct Totals {
    /// Each with what it has added to the sum.
    links: Slab<(Reader, Stats)>,
    sum: Stats,
}

impl Totals {
    fn refresh(&mut self, key: usize, relist: &dyn Fn(&mut Listing)) {
        if let Some((read, counted)) = self.links.get_mut(key) {
            self.sum.subtract(counted);
            *counted = read(relist);
            self.sum.add(counted);
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    totals: Mutex<Totals>,
    stale: Stale,
}

impl Counters {
    /// Counts a link until the result is dropped, and keeps its last figures.
    pub(super) fn add(self: &Arc<Self>, read: Reader) -> Counted {
        let mut totals = self.totals.lock();
        let key = totals.links.insert((read, Stats::default()));
        let entry = Some((key, self.stale.clone()));
        totals.refresh(key, &|listing| {
            *listing = Listing {
                entry: entry.clone(),
                is_stale: false,
            }
        });
        Counted(self.clone(), key)
    }

    /// The sum over all links, past and present.
    pub fn read(&self) -> Stats {
        let mut totals = self.totals.lock();
        let stale = std::mem::take(&mut *self.stale.lock());
        for key in stale {
            totals.refresh(key, &|listing| listing.is_stale = false);
        }
        Stats {
            connections: totals.links.len() as u64,
            ..totals.sum
        }
    }
}

pub(super) struct Counted(Arc<Counters>, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        let Self(counters, key) = self;
        let mut totals = counters.totals.lock();
        totals.refresh(*key, &|listing| listing.entry = None);
        counters.stale.lock().remove(key);
        let _link = totals.links.remove(*key);
        drop(totals);
    }
}
