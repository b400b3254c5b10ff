//! Memory that a peer can reach.

use crate::{
    Result, Rights,
    adapter::Adapter,
    memory::{Backing, KeepAlive, Registration},
    queue_pair::{Window, Windows},
};
use rdma_core::{Access, MemoryWindow, Operation, RemoteAddress};
use std::{ops::Range, sync::Arc};

/// Creating and dropping it can block.
pub(crate) struct Exposure {
    /// Declared first, since it must be closed before its region is deregistered.
    window: Option<Window>,
    registration: Arc<Registration>,
    /// Where the memory begins in the registration.
    offset: usize,
    rights: Rights,
    pub remote: RemoteAddress,
    _memory: KeepAlive,
    _backing: Option<Arc<Backing>>,
}

impl Exposure {
    /// The longest window that mlx5 binds. It holds on every device, so that programs stay portable.
    pub const LARGEST_WINDOW: usize = 1 << 31;

    /// Opens `addresses` through a window where that is possible, which must then be bound.
    ///
    /// # Safety
    /// `memory` must keep the addresses valid, and they must lie within `backing` if there is one.
    /// If `rights` let the peer write, the addresses must be writable, and no reference to them may
    /// exist while `memory` is kept.
    pub unsafe fn new(
        adapter: &Adapter,
        windows: &Windows,
        addresses: Range<usize>,
        rights: Rights,
        backing: Option<Arc<Backing>>,
        memory: KeepAlive,
    ) -> Result<Self> {
        let pool = &adapter.pool;
        let has_window = addresses.len() <= Self::LARGEST_WINDOW
            && (backing.as_ref()).map_or(adapter.device().attributes().memory_windows, |backing| {
                backing.takes_windows(pool)
            });
        let window = has_window
            .then(|| MemoryWindow::new(&adapter.domain))
            .transpose()?;
        let registration = match &backing {
            Some(backing) if rights == Rights::READ => {
                let is_bounded =
                    adapter.device().attributes().partial_windows || addresses == backing.addresses;
                match has_window && is_bounded {
                    true => backing.register(pool)?,
                    false => backing.register_readable(pool, addresses.clone(), has_window)?,
                }
            }
            // Only deregistering proves that no write is still on its way.
            _ => {
                let access = match has_window {
                    true => (rights.access() & Access::LOCAL_WRITE) | Access::BIND_WINDOW,
                    false => rights.access(),
                };
                // SAFETY: the caller's promise.
                Arc::new(unsafe {
                    Registration::new(pool, addresses.clone(), access, memory.clone())
                }?)
            }
        };
        let offset = addresses.start - registration.as_ptr().addr();
        let key = window
            .as_ref()
            .map_or(registration.remote_key(), MemoryWindow::remote_key);
        Ok(Self {
            window: window.map(|window| windows.add(window.over(offset..offset + addresses.len()))),
            registration,
            offset,
            rights,
            remote: RemoteAddress {
                address: addresses.start as u64,
                key,
            },
            _memory: memory,
            _backing: backing,
        })
    }

    pub fn has_window(&self) -> bool {
        self.window.is_some()
    }

    pub(super) fn with_bind<T>(&self, post: impl FnOnce(Operation<'_>) -> T) -> Option<T> {
        let (region, access) = (
            &**self.registration,
            self.rights.access() - Access::LOCAL_WRITE,
        );
        self.window.as_ref()?.with(|window| {
            post(Operation::Bind {
                window,
                region,
                access,
            })
        })
    }

    /// The range lies within the memory, to which no reference exists.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        Ok(self.registration.copy_in(self.offset + offset, source)?)
    }

    /// As for [`copy_in`](Self::copy_in).
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        Ok(self.registration.copy_out(self.offset + offset, target)?)
    }

    /// Ends the peer's access. After an error the memory has been leaked.
    pub fn close(self) -> Result<()> {
        drop(self.window);
        Arc::into_inner(self.registration).map_or(Ok(()), |mut last| last.deregister())
    }
}
