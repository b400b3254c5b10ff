//! Keeps what joins two processes for a moment after their last connection. Setting it up takes
//! longer than the rest of a connect, and a client that connects for each call comes back at once.

use crate::provider::shm::os::{EventLoop, Task};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

const LINGER: Duration = Duration::from_millis(250);

pub struct Linger {
    event_loop: Arc<EventLoop>,
    /// By link. `None` once the thread has stopped.
    kept: Mutex<Option<HashMap<u64, Box<dyn Send>>>>,
}

impl Linger {
    pub(super) fn new(event_loop: &Arc<EventLoop>) -> Arc<Self> {
        Arc::new(Self {
            event_loop: event_loop.clone(),
            kept: Mutex::new(Some(HashMap::new())),
        })
    }

    /// Drops `value` a little later, or when the next is kept for the same link.
    pub fn keep(self: &Arc<Self>, link: u64, value: Box<dyn Send>) {
        let mut guard = self.kept.lock();
        let Some(kept) = &mut *guard else { return };
        if kept.is_empty() {
            (self.event_loop).schedule(Instant::now() + LINGER, Arc::<Self>::downgrade(self));
        }
        let _replaced = kept.insert(link, value);
        drop(guard);
    }

    pub(super) fn stop(&self) {
        let _kept = self.kept.lock().take();
    }
}

impl Task for Linger {
    fn turn(self: Arc<Self>) {
        let _kept = self.kept.lock().as_mut().map(std::mem::take);
    }
}
