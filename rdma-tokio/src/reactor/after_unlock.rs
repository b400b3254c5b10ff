//! Work that is found under a lock, and must not run under it.

use bytes::Bytes;
use smallvec::SmallVec;
use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};

thread_local! {
    /// An empty list with room, so that handing messages over allocates nothing.
    static SPARE: Cell<Vec<Bytes>> = const { Cell::new(Vec::new()) };
}

/// Wakers, and values whose destructors may be the user's. Both run when this is dropped, so
/// declare it before the guard.
#[derive(Default)]
pub(crate) struct AfterUnlock {
    wakers: SmallVec<[Waker; 4]>,
    messages: Vec<Bytes>,
    values: Vec<Box<dyn Any + Send>>,
}

impl AfterUnlock {
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        self.wakers.push(waker);
    }

    /// The tasks that will be woken.
    #[inline]
    pub fn woken(&self) -> usize {
        self.wakers.len()
    }

    /// Takes all of `messages`.
    #[inline]
    pub fn drop_messages(&mut self, messages: &mut Vec<Bytes>) {
        if messages.is_empty() {
            return;
        }
        if self.messages.is_empty() {
            let spare = SPARE.try_with(Cell::take).unwrap_or_default();
            self.messages = std::mem::replace(messages, spare);
        } else {
            self.messages.append(messages);
        }
    }

    #[inline]
    pub fn drop_values(&mut self, values: &mut Vec<Box<dyn Any + Send>>) {
        if !values.is_empty() {
            self.values.append(values);
        }
    }

    #[inline(never)]
    fn run(&mut self) {
        if !self.messages.is_empty() {
            drop_each(&mut self.messages);
            let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.messages)));
        }
        drop_each(&mut self.values);
        self.wakers.reverse();
        while let Some(waker) = self.wakers.pop() {
            waker.wake();
        }
    }
}

impl Drop for AfterUnlock {
    #[inline]
    fn drop(&mut self) {
        if !(self.wakers.is_empty() && self.messages.is_empty() && self.values.is_empty()) {
            self.run();
        }
    }
}

/// This may be the driver of many connections, which one destructor's panic must not end.
#[inline(always)]
fn drop_each<T>(values: &mut Vec<T>) {
    while !values.is_empty() {
        let drop_all = || {
            while let Some(value) = values.pop() {
                drop(value);
            }
        };
        if catch_unwind(AssertUnwindSafe(drop_all)).is_err() {
            tracing::warn!("the destructor of a buffer's owner panicked");
        }
    }
}
