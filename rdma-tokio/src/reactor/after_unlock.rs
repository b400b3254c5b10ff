//! Work that is found under a lock, and must not run under it.

use bytes::Bytes;
use smallvec::SmallVec;
use std::{
    any::Any,
    cell::Cell,
    mem::ManuallyDrop,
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
    /// Most unlocks find no work, and should not pay for the destructors of three empty lists.
    work: ManuallyDrop<Work>,
}

#[derive(Default)]
struct Work {
    wakers: SmallVec<[Waker; 4]>,
    messages: Vec<Bytes>,
    values: Vec<Box<dyn Any + Send>>,
}

impl AfterUnlock {
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        self.work.wakers.push(waker);
    }

    /// The tasks that will be woken.
    #[inline]
    pub fn woken(&self) -> usize {
        self.work.wakers.len()
    }

    /// Takes all of `messages`.
    #[inline]
    pub fn drop_messages(&mut self, messages: &mut Vec<Bytes>) {
        if messages.is_empty() {
            return;
        }
        if self.work.messages.is_empty() {
            let spare = SPARE.try_with(Cell::take).unwrap_or_default();
            self.work.messages = std::mem::replace(messages, spare);
        } else {
            self.work.messages.append(messages);
        }
    }

    #[inline]
    pub fn drop_values(&mut self, values: &mut Vec<Box<dyn Any + Send>>) {
        if !values.is_empty() {
            self.work.values.append(values);
        }
    }

    /// Leaves no list with memory on the heap, because nothing else frees that.
    #[inline(never)]
    fn run(&mut self) {
        let work = &mut *self.work;
        if !work.messages.is_empty() {
            let mut messages = std::mem::take(&mut work.messages);
            drop_each(&mut messages);
            let _ = SPARE.try_with(|spare| spare.set(messages));
        }
        if !work.values.is_empty() {
            drop_each(&mut std::mem::take(&mut work.values));
        }
        match work.wakers.len() {
            0 | 1 => work.wakers.pop().into_iter().for_each(Waker::wake),
            _ => (std::mem::take(&mut work.wakers).into_iter()).for_each(Waker::wake),
        }
    }
}

impl Drop for AfterUnlock {
    #[inline]
    fn drop(&mut self) {
        let work = &self.work;
        if !(work.wakers.is_empty() && work.messages.is_empty() && work.values.is_empty()) {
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
