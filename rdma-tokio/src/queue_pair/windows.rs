//! A bound window holds on to its queue pair, so whichever of the two ends first closes it.

use parking_lot::Mutex;
use rdma_core::MemoryWindow;
use std::sync::{Arc, Weak};

/// Locked while the window is closed, so that its region is not deregistered before that is done.
type Shared = Mutex<Option<MemoryWindow>>;

/// The windows of one queue pair.
#[derive(Default)]
pub(crate) struct Windows(Mutex<Vec<Weak<Shared>>>);

impl Windows {
    pub fn add(&self, window: MemoryWindow) -> Window {
        let window = Arc::new(Mutex::new(Some(window)));
        let mut windows = self.0.lock();
        if windows.len() == windows.capacity() {
            windows.retain(|window| window.strong_count() > 0);
        }
        windows.push(Arc::downgrade(&window));
        Window(window)
    }

    /// It can block.
    pub(super) fn close_all(&self) {
        let windows = std::mem::take(&mut *self.0.lock());
        for window in windows.iter().filter_map(Weak::upgrade) {
            *window.lock() = None;
        }
    }
}

/// Dropping it closes the window, which can block.
pub(crate) struct Window(Arc<Shared>);

impl Window {
    /// `None` once its queue pair has ended.
    pub fn with<T>(&self, call: impl FnOnce(&MemoryWindow) -> T) -> Option<T> {
        self.0.lock().as_ref().map(call)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}
