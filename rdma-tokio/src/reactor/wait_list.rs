//! Tasks that wait for a condition on state behind a lock.

use smallvec::SmallVec;
use std::task::Waker;

/// Wakers that were collected under a lock. They run on drop, so declare this before the guard.
#[derive(Default)]
pub(crate) struct Wakeups(SmallVec<[Waker; 8]>);

impl Wakeups {
    pub fn push(&mut self, waker: Waker) {
        self.0.push(waker);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(Waker::wake);
        }
    }
}

/// A future's place in a [`WaitList`]. A future that is dropped early must `leave` with it.
#[derive(Debug, Default)]
pub(crate) struct Ticket(Option<u64>);

impl Ticket {
    #[inline]
    pub fn is_held(&self) -> bool {
        self.0.is_some()
    }
}

struct Waiter<C> {
    ticket: u64,
    condition: C,
    waker: Waker,
}

/// Waiters in order of arrival, each with the condition `C` that it waits for.
pub(crate) struct WaitList<C> {
    waiters: Vec<Waiter<C>>,
    next_ticket: u64,
}

impl<C> Default for WaitList<C> {
    fn default() -> Self {
        Self {
            waiters: Vec::new(),
            next_ticket: 0,
        }
    }
}

impl<C> WaitList<C> {
    pub fn join(&mut self, ticket: &mut Ticket, condition: C, waker: &Waker) {
        if let Some(index) = self.find(ticket) {
            self.waiters[index].condition = condition;
            self.waiters[index].waker.clone_from(waker);
            return;
        }
        self.next_ticket += 1;
        ticket.0 = Some(self.next_ticket);
        self.waiters.push(Waiter {
            ticket: self.next_ticket,
            condition,
            waker: waker.clone(),
        });
    }

    #[inline]
    pub fn leave(&mut self, ticket: &mut Ticket) {
        if let Some(index) = self.find(ticket) {
            self.waiters.remove(index);
        }
        ticket.0 = None;
    }

    /// Moves the waiters whose condition holds to `wakeups`.
    #[inline]
    pub fn wake(&mut self, wakeups: &mut Wakeups, holds: impl Fn(&C) -> bool) {
        let mut kept = 0;
        for index in 0..self.waiters.len() {
            if !holds(&self.waiters[index].condition) {
                if kept < index {
                    self.waiters.swap(kept, index);
                }
                kept += 1;
            }
        }
        if kept < self.waiters.len() {
            self.waiters
                .drain(kept..)
                .for_each(|waiter| wakeups.push(waiter.waker));
        }
    }

    #[inline]
    fn find(&self, ticket: &Ticket) -> Option<usize> {
        self.waiters
            .binary_search_by_key(&ticket.0?, |waiter| waiter.ticket)
            .ok()
    }
}
