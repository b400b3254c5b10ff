//! An endpoint's links and their counters. Reading those visits only the links that have been active
//! since, and the data path shares no counter.

use crate::{Stats, reactor::Dropped};
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use slab::Slab;
use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

type Stale = Arc<Mutex<HashSet<usize>>>;

/// A link, as its endpoint knows it.
pub(super) trait Listed: Send + Sync {
    /// Gives its counters, after calling `relist` on its listing.
    fn read(&self, relist: &dyn Fn(&mut Listing)) -> Stats;

    /// Lets it give memory back, and says whether it needs another look even if it stays idle.
    fn look(&self) -> bool;

    /// Closes it, waits up to `deadline` for the peer, and then for the teardown.
    fn shut_down(&self, deadline: Duration) -> BoxFuture<'_, ()>;
}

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
        if !self.is_stale {
            self.list_as_stale();
        }
    }

    #[cold]
    fn list_as_stale(&mut self) {
        self.is_stale = true;
        if let Some((key, stale)) = &self.entry {
            stale.lock().insert(*key);
        }
    }
}

struct Entry {
    link: Arc<dyn Listed>,
    device: usize,
    /// It is part of a connection that has an entry of its own.
    is_rail: bool,
    /// What it has added to its device's sum.
    counted: Stats,
}

#[derive(Default)]
struct Totals {
    /// Boxed, since a slab keeps its largest size.
    links: Slab<Box<Entry>>,
    /// The links for the next visit, besides the stale ones. Some may have ended.
    active: BTreeSet<usize>,
    devices: Vec<(String, Stats)>,
}

impl Totals {
    fn index_of(&mut self, device: &str) -> usize {
        let known = self.devices.iter().position(|(name, _)| name == device);
        known.unwrap_or_else(|| {
            self.devices.push((device.to_owned(), Stats::default()));
            self.devices.len() - 1
        })
    }

    fn refresh(&mut self, key: usize, relist: &dyn Fn(&mut Listing)) {
        if let Some(entry) = self.links.get_mut(key) {
            let (_, sum) = &mut self.devices[entry.device];
            sum.subtract(&entry.counted);
            let stats = entry.link.read(relist);
            entry.counted = if entry.is_rail {
                stats.of_rail()
            } else {
                stats
            };
            sum.add(&entry.counted);
        }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    totals: Mutex<Totals>,
    stale: Stale,
    pub(super) dropped: Dropped,
}

impl Counters {
    /// Counts a connection until the result is dropped, and keeps its last figures.
    pub(super) fn add(self: &Arc<Self>, device: &str, link: Arc<dyn Listed>) -> Counted {
        self.add_link(device, link, false)
    }

    /// As [`add`](Self::add), for a link that may be only a rail of one.
    pub(super) fn add_link(
        self: &Arc<Self>,
        device: &str,
        link: Arc<dyn Listed>,
        is_rail: bool,
    ) -> Counted {
        let mut totals = self.totals.lock();
        let (device, counted) = (totals.index_of(device), Stats::default());
        let key = totals.links.insert(Box::new(Entry {
            link,
            device,
            is_rail,
            counted,
        }));
        let entry = Some((key, self.stale.clone()));
        totals.refresh(key, &|listing| {
            *listing = Listing {
                entry: entry.clone(),
                is_stale: false,
            }
        });
        Counted(self.clone(), key)
    }

    /// Counts something that no link does. The name is empty if it concerns no device.
    pub fn count(&self, device: &str, change: impl FnOnce(&mut Stats)) {
        let mut totals = self.totals.lock();
        let index = totals.index_of(device);
        change(&mut totals.devices[index].1);
    }

    /// For each device, the sum over all links, past and present.
    pub fn read(&self) -> BTreeMap<String, Stats> {
        let mut totals = self.totals.lock();
        let stale = std::mem::take(&mut *self.stale.lock());
        for key in stale {
            totals.refresh(key, &|listing| listing.is_stale = false);
            totals.active.insert(key);
        }
        totals.devices.iter().cloned().collect()
    }

    pub(super) fn has_active(&self) -> bool {
        let totals = self.totals.lock();
        !(totals.active.is_empty() && self.stale.lock().is_empty())
    }

    /// Visits the links that have been active since the last visit, or for which `visit` then
    /// returned true. It holds no lock for long.
    pub(super) fn visit_active(&self, visit: impl Fn(&dyn Listed) -> bool) {
        let mut keys = std::mem::take(&mut self.totals.lock().active);
        let stale: Vec<_> = self.stale.lock().iter().copied().collect();
        keys.extend(stale);
        keys.retain(|&key| {
            let mut totals = self.totals.lock();
            if self.stale.lock().remove(&key) {
                totals.refresh(key, &|listing| listing.is_stale = false);
            }
            let link = totals.links.get(key).map(|entry| entry.link.clone());
            drop(totals);
            link.is_some_and(|link| visit(&*link))
        });
        self.totals.lock().active.append(&mut keys);
    }

    /// Closes all connections at once, and waits for their teardown. A rail that is left after that
    /// was still joining.
    pub async fn shut_down_links(&self, deadline: Duration) {
        for (is_rail, deadline) in [(false, deadline), (true, Duration::ZERO)] {
            let links: Vec<_> = (self.totals.lock().links.iter())
                .filter(|(_, entry)| entry.is_rail == is_rail)
                .map(|(_, entry)| entry.link.clone())
                .collect();
            join_all(links.iter().map(|link| link.shut_down(deadline))).await;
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
        // Its end may leave memory to give back.
        totals.active.insert(*key);
        let entry = totals.links.remove(*key);
        let (_, sum) = &mut totals.devices[entry.device];
        sum.connections -= entry.counted.connections;
        sum.rails -= entry.counted.rails;
        drop(totals);
    }
}
