//! A user's value, held still so that its bytes can be reached by address.

use std::{ptr::NonNull, sync::Arc};

/// Keeps memory valid. Whoever cannot tell that a device has let go of the memory leaks this.
pub(crate) type KeepAlive = Arc<dyn Send + Sync>;

/// It is not a `Box`, since moving one claims that nothing else points into it.
pub(crate) struct Owner<M>(NonNull<M>);

// SAFETY: this owns the value, as a `Box` would.
unsafe impl<M: Send> Send for Owner<M> {}
// SAFETY: a shared reference to this gives no access to the value.
unsafe impl<M> Sync for Owner<M> {}

impl<M> Owner<M> {
    /// Gives the addresses of the value's bytes too, which nothing else reaches until the owner is
    /// dropped or [recovered](Self::recover).
    pub fn new(value: M) -> (Arc<Self>, std::ops::Range<usize>)
    where
        M: AsMut<[u8]>,
    {
        let owner = Self(NonNull::from(Box::leak(Box::new(value))));
        // SAFETY: the value is valid, and this is the only borrow of it until the owner ends.
        let bytes = unsafe { &mut *owner.0.as_ptr() }.as_mut();
        let start = bytes.as_mut_ptr().expose_provenance();
        (Arc::new(owner), start..start + bytes.len())
    }

    /// The value, unless something still keeps it alive.
    pub fn recover(self: Arc<Self>) -> Option<M> {
        let owner = std::mem::ManuallyDrop::new(Arc::into_inner(self)?);
        // SAFETY: it came from a `Box`, and the destructor does not run.
        Some(*unsafe { Box::from_raw(owner.0.as_ptr()) })
    }
}

impl<M> Drop for Owner<M> {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and nothing uses its bytes any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
