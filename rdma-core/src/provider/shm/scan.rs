//! Which queue pairs a poll looks at: those that were busy lately, and those marked on a doorbell.

use super::{
    completion_queue::Queue,
    doorbell::{Page, SLOTS},
    qp::Pair,
};
use crate::provider::next_object_id;
use std::{io, os::fd::OwnedFd, sync::Arc};

/// A queue pair is parked after this many fruitless visits, divided by the number being watched.
const PATIENCE: usize = 4096;
const LEAST_PATIENCE: usize = 8;

#[derive(Default)]
pub(super) struct Scan {
    bells: Vec<Bell>,
    watched: Vec<Watched>,
}

/// The doorbell of one link.
struct Bell {
    id: u64,
    link: u64,
    page: Arc<Page>,
    /// The page and the socket, which go with every attachment so that losing one does no harm.
    descriptors: [Arc<OwnedFd>; 2],
    slots: Vec<Option<Arc<Pair>>>,
    vacant: Vec<u16>,
}

struct Watched {
    pair: Arc<Pair>,
    fruitless: usize,
}

/// A queue pair's place on a doorbell.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) doorbell: u64,
    pub(super) slot: u16,
}

impl Scan {
    #[inline]
    pub(super) fn run(&mut self) {
        for bell in &self.bells {
            bell.page.answer(|slot| {
                if let Some(Some(pair)) = bell.slots.get(slot)
                    && pair.unpark()
                {
                    let pair = pair.clone();
                    self.watched.push(Watched { pair, fruitless: 0 });
                }
            });
        }
        let crowd = self.watched.len();
        self.watched.retain_mut(|watched| {
            watched.fruitless += 1;
            let tired = watched.fruitless > LEAST_PATIENCE && watched.fruitless * crowd > PATIENCE;
            if watched.pair.visit() {
                watched.fruitless = 0;
            } else if tired {
                watched.pair.park();
                return false;
            }
            true
        });
    }

    /// Seats `pair` on the doorbell of `link`, and gives the descriptors that its peer needs.
    pub(super) fn seat(
        &mut self,
        queue: &Arc<Queue>,
        link: u64,
        pair: &Arc<Pair>,
    ) -> io::Result<(Seat, [Arc<OwnedFd>; 2])> {
        let has_room = |bell: &Bell| bell.slots.len() - bell.vacant.len() < SLOTS;
        let known = (self.bells.iter()).position(|bell| bell.link == link && has_room(bell));
        let index = known.unwrap_or(self.bells.len());
        if known.is_none() {
            self.bells.push(Bell::new(queue, link)?);
        }
        let bell = &mut self.bells[index];
        let slot = bell.vacant.pop().unwrap_or_else(|| {
            bell.slots.push(None);
            (bell.slots.len() - 1) as u16
        });
        bell.slots[usize::from(slot)] = Some(pair.clone());
        let doorbell = bell.id;
        Ok((Seat { doorbell, slot }, bell.descriptors.clone()))
    }

    pub(super) fn unseat(&mut self, queue: &Queue, seat: Seat) {
        let Some(index) = self.bells.iter().position(|bell| bell.id == seat.doorbell) else {
            return;
        };
        let bell = &mut self.bells[index];
        if let Some(pair) = bell.slots[usize::from(seat.slot)].take() {
            self.watched.retain(|own| !Arc::ptr_eq(&own.pair, &pair));
            bell.vacant.push(seat.slot);
        }
        if bell.vacant.len() == bell.slots.len() {
            queue.hub.remove_socket(bell.id);
            queue.remove_page(&bell.page);
            self.bells.swap_remove(index);
        }
    }
}

impl Bell {
    fn new(queue: &Arc<Queue>, link: u64) -> io::Result<Self> {
        let id = next_object_id();
        let (page, memory) = Page::create()?;
        let (page, socket) = (Arc::new(page), queue.hub.add_socket(id, queue)?);
        queue.add_page(&page);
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
