//! Which queue pairs a poll looks at: those that were busy lately, and those marked on a doorbell.

use super::events::Notifier;
use crate::provider::{
    next_object_id,
    shm::format::{DoorbellPage, SLOTS},
};
use std::{io, os::fd::OwnedFd, sync::Arc};

/// A queue pair is parked after this many idle visits, divided by the number being watched.
const IDLE_VISITS: usize = 4096;
const MIN_IDLE_VISITS: usize = 8;

/// A poll visits no further queue pair once this many bytes have moved.
pub const TURN: usize = 1 << 20;

/// A queue pair, as a poll sees it.
pub trait Polled: Send + Sync {
    /// Does whatever can be done now, and says how many bytes moved.
    fn visit(&self) -> usize;
    /// Polls stop looking at it until its doorbell is marked.
    fn park(&self);
    /// Says whether it was parked.
    fn unpark(&self) -> bool;
}

#[derive(Default)]
pub struct Scan {
    doorbells: Vec<LinkDoorbell>,
    watched: Vec<Watched>,
}

/// The doorbell of one link.
struct LinkDoorbell {
    id: u64,
    link: u64,
    page: Arc<DoorbellPage>,
    /// The page and the socket, which go with every attachment so that losing one does no harm.
    descriptors: [Arc<OwnedFd>; 2],
    slots: Vec<Option<Arc<dyn Polled>>>,
    vacant: Vec<u16>,
}

struct Watched {
    pair: Arc<dyn Polled>,
    idle_visits: usize,
}

/// A queue pair's place on a doorbell.
#[derive(Clone)]
pub struct DoorbellSlot {
    pub page: Arc<DoorbellPage>,
    pub doorbell: u64,
    pub slot: u16,
}

impl Scan {
    /// Says whether it got to every queue pair. If not, the next run starts with the others.
    #[inline]
    pub fn run(&mut self) -> bool {
        for entry in &self.doorbells {
            entry.page.answer(|slot| {
                if let Some(Some(pair)) = entry.slots.get(slot)
                    && pair.unpark()
                {
                    let pair = pair.clone();
                    self.watched.push(Watched {
                        pair,
                        idle_visits: 0,
                    });
                }
            });
        }
        let count = self.watched.len();
        let (mut moved, mut skipped) = (0, 0);
        self.watched.retain_mut(|watched| {
            if moved >= TURN {
                skipped += 1;
                return true;
            }
            watched.idle_visits += 1;
            let is_idle =
                watched.idle_visits > MIN_IDLE_VISITS && watched.idle_visits * count > IDLE_VISITS;
            let bytes = watched.pair.visit();
            moved += bytes;
            if bytes > 0 {
                watched.idle_visits = 0;
            } else if is_idle {
                watched.pair.park();
                return false;
            }
            true
        });
        self.watched.rotate_right(skipped);
        skipped == 0
    }

    /// Gives `pair` a slot on the doorbell of `link`, and gives the descriptors that its peer needs.
    pub fn insert(
        &mut self,
        notifier: &Arc<Notifier>,
        link: u64,
        pair: Arc<dyn Polled>,
    ) -> io::Result<(DoorbellSlot, [Arc<OwnedFd>; 2])> {
        let has_room = |entry: &LinkDoorbell| entry.slots.len() - entry.vacant.len() < SLOTS;
        let known = (self.doorbells.iter()).position(|entry| entry.link == link && has_room(entry));
        let index = known.unwrap_or(self.doorbells.len());
        if known.is_none() {
            self.doorbells.push(LinkDoorbell::new(notifier, link)?);
        }
        let entry = &mut self.doorbells[index];
        let slot = entry.vacant.pop().unwrap_or_else(|| {
            entry.slots.push(None);
            (entry.slots.len() - 1) as u16
        });
        entry.slots[usize::from(slot)] = Some(pair);
        let (page, doorbell) = (entry.page.clone(), entry.id);
        Ok((
            DoorbellSlot {
                page,
                doorbell,
                slot,
            },
            entry.descriptors.clone(),
        ))
    }

    pub fn remove(&mut self, notifier: &Notifier, place: DoorbellSlot) {
        let Some(index) = self
            .doorbells
            .iter()
            .position(|entry| entry.id == place.doorbell)
        else {
            return;
        };
        let entry = &mut self.doorbells[index];
        if let Some(pair) = entry.slots[usize::from(place.slot)].take() {
            self.watched.retain(|own| !Arc::ptr_eq(&own.pair, &pair));
            entry.vacant.push(place.slot);
        }
        if entry.vacant.len() == entry.slots.len() {
            notifier.remove_doorbell(entry.id, &entry.page);
            self.doorbells.swap_remove(index);
        }
    }
}

impl LinkDoorbell {
    fn new(notifier: &Arc<Notifier>, link: u64) -> io::Result<Self> {
        let id = next_object_id();
        let (page, memory) = DoorbellPage::create()?;
        let page = Arc::new(page);
        let socket = notifier.add_doorbell(id, &page)?;
        Ok(Self {
            id,
            link,
            page,
            descriptors: [memory, socket.into()].map(Arc::new),
            slots: Vec::new(),
            vacant: Vec::new(),
        })
    }
}
