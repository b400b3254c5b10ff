//! Ownership of one C object.

use super::outcome::{created, returned};
use libc::c_int;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::{any::type_name, fmt, io, os::fd::BorrowedFd, ptr::null_mut};

/// A C object with the function that destroys it.
pub(super) struct Handle<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: the libraries lock their objects themselves, and tie none to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// Nothing else may own the object, and `destroy` must be its destructor.
    pub(super) unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Self {
        Self { pointer, destroy }
    }

    /// Makes a call that gives a new object, or null with `errno` set.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(super) unsafe fn create(
        call: impl FnMut() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = created(call)?.as_ptr();
        Ok(Self { pointer, destroy })
    }

    /// The object; null after [`close`](Self::close).
    #[inline]
    pub(super) fn get(&self) -> *mut T {
        self.pointer
    }

    /// Destroys the object. If that fails it is leaked, since the device may still use it.
    pub(super) fn close(&mut self) -> io::Result<()> {
        let pointer = std::mem::replace(&mut self.pointer, null_mut());
        if pointer.is_null() {
            return Ok(());
        }
        // SAFETY: the object is ours, and nothing can reach it through this handle again.
        returned(|| unsafe { (self.destroy)(pointer) })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, object = type_name::<T>(), "leaking a verbs object");
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&self.pointer, f)
    }
}

/// The libraries open their descriptors close-on-exec, but blocking.
pub(super) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Stores an object's id in the pointer that C keeps for its owner.
pub(super) fn id_as_pointer(id: u64) -> *mut libc::c_void {
    std::ptr::without_provenance_mut(id as usize)
}
