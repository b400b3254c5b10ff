//! Letting go of a device that is being removed.
//!
//! The kernel takes an adapter away from its programs, but the removal of a software device waits
//! for every file and mapping of every context. Queues have mappings, so they must be destroyed.
//! All other objects go with the context's files, even if the program still holds them.

use super::{handle::Handle, outcome::returned, sys::*};
use parking_lot::Mutex;
use std::{fs::File, io, os::fd::AsRawFd};

/// What stands between a context and the release of its files.
#[derive(Debug)]
pub(super) struct Removal(Mutex<State>);

#[derive(Debug)]
struct State {
    descriptors: [libc::c_int; 2],
    spacer: Option<Handle<ibv_cq>>,
    /// Completion channels, which outlive their queues and queue pairs, and shared receive queues.
    queues: usize,
    has_begun: bool,
}

impl Removal {
    /// The result must not outlive `context`. It keeps the context's `spacer`.
    pub(super) fn new(context: &ibv_context, spacer: Option<Handle<ibv_cq>>) -> Self {
        Self(Mutex::new(State {
            descriptors: descriptors(context),
            spacer,
            queues: 0,
            has_begun: false,
        }))
    }

    /// Creates a queue, which must go to [`destroy_queue`](Self::destroy_queue).
    pub(super) fn create_queue<T>(
        &self,
        create: impl FnOnce() -> io::Result<Handle<T>>,
    ) -> io::Result<Handle<T>> {
        let mut state = self.0.lock();
        if state.has_begun {
            return Err(io::Error::new(
                io::ErrorKind::NetworkDown,
                "the device is gone",
            ));
        }
        create().inspect(|_| state.queues += 1)
    }

    pub(super) fn destroy_queue<T>(&self, queue: &mut Handle<T>) {
        if let Err(error) = queue.close() {
            return tracing::warn!(%error, object = std::any::type_name::<T>(), "leaking a verbs object");
        }
        let mut state = self.0.lock();
        state.queues -= 1;
        state.finish();
    }

    pub(super) fn begin(&self) {
        let mut state = self.0.lock();
        if !std::mem::replace(&mut state.has_begun, true) {
            state.finish();
        }
    }

    /// Destroys an object that goes with the files. Once they have gone the call fails, and need
    /// not succeed: no queue pair is left through which anybody could reach the object.
    pub(super) fn destroy<T>(&self, object: &mut Handle<T>) -> io::Result<()> {
        object
            .close()
            .or_else(|error| self.0.lock().is_due().then_some(()).ok_or(error))
    }
}

impl State {
    fn is_due(&self) -> bool {
        self.has_begun && self.queues == 0
    }

    fn finish(&mut self) {
        if self.is_due() {
            self.spacer = None;
            let_go(self.descriptors);
        }
    }
}

pub(super) fn descriptors(context: &ibv_context) -> [libc::c_int; 2] {
    [context.cmd_fd, context.async_fd]
}

/// Takes the files out of an open context's `descriptors`. The numbers stay its to close.
pub(super) fn let_go(descriptors: [libc::c_int; 2]) {
    // Read-only, so that commands fail.
    let replaced = File::open("/dev/null").and_then(|nothing| {
        let source = nothing.as_raw_fd();
        descriptors.into_iter().try_for_each(|descriptor| {
            // SAFETY: the descriptor stays open, and the device behind it was of no more use.
            let replace = || unsafe { libc::dup3(source, descriptor, libc::O_CLOEXEC) };
            returned(|| replace().min(0))
        })
    });
    if let Err(error) = replaced {
        tracing::warn!(%error, "the device's removal waits for this process to end");
    }
}
