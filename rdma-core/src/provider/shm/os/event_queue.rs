//! A queue of events behind a descriptor that is readable while one waits.

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
};

pub fn event_fd() -> io::Result<EventFd> {
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
    Ok(EventFd::from_flags(flags)?)
}

/// Makes `event` readable, with a fresh edge.
pub fn signal(event: &EventFd) {
    // Only a counter that has reached 2^64 - 2 refuses.
    let _ = event.write(1);
}

pub struct EventQueue<T> {
    events: Mutex<VecDeque<T>>,
    ready: EventFd,
}

impl<T> EventQueue<T> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            events: Mutex::default(),
            ready: event_fd()?,
        })
    }

    pub fn len(&self) -> usize {
        self.events.lock().len()
    }

    pub fn push(&self, event: T) {
        let mut events = self.events.lock();
        events.push_back(event);
        signal(&self.ready);
    }

    pub fn pop(&self) -> Option<T> {
        self.edit(VecDeque::pop_front)
    }

    /// Removes the events for which `unwanted` holds.
    pub fn extract(&self, unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        self.edit(|events| {
            let (extracted, kept) = events.drain(..).partition(unwanted);
            *events = kept;
            extracted
        })
    }

    fn edit<R>(&self, edit: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut events = self.events.lock();
        let was_ready = !events.is_empty();
        let result = edit(&mut events);
        if was_ready && events.is_empty() {
            let _ = self.ready.read();
        }
        result
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
