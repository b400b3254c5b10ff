use super::{Rights, Token};
use crate::{
    BufferError, Connection, Error, Result,
    adapter::Adapter,
    connection::{State, data_path::Held, state::Awaited},
    reactor::{Blocking, DropInBackground},
};
use parking_lot::Mutex;
use rdma_core::{Access, MemoryRegion, MemoryWindow, Operation};
use std::{
    fmt, io,
    sync::{Arc, Weak},
};

/// The longest window that mlx5 binds. It holds on every device, so that programs stay portable.
const LARGEST_GRANT: usize = 1 << 31;

/// Emptied by the grant's end or by the connection's, whichever is first.
type WindowSlot = Mutex<Option<MemoryWindow>>;

/// A connection's windows. A bound window holds on to its queue pair, so it has to go first.
#[derive(Default)]
pub(in crate::connection) struct Windows(Mutex<Vec<Weak<WindowSlot>>>);

impl Windows {
    fn add(&self, window: &Arc<WindowSlot>) {
        let mut windows = self.0.lock();
        if windows.len() == windows.capacity() {
            windows.retain(|window| window.strong_count() > 0);
        }
        windows.push(Arc::downgrade(window));
    }

    pub fn close_all(&self) {
        let windows = std::mem::take(&mut *self.0.lock());
        windows
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|window| *window.lock() = None);
    }
}

/// Closes the window before the region, which is declared after it, is deregistered.
struct Closing(Arc<WindowSlot>);

impl Drop for Closing {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

/// Memory that a peer can reach. Creating and dropping it can block.
struct Exposed {
    window: Option<Closing>,
    region: MemoryRegion,
    key: u32,
}

impl Exposed {
    fn new(
        adapter: &Adapter,
        bytes: Vec<u8>,
        remote: Access,
    ) -> Result<Self, BufferError<Vec<u8>>> {
        let has_windows = adapter.device().attributes().memory_windows;
        let window = match has_windows
            .then(|| MemoryWindow::new(&adapter.domain))
            .transpose()
        {
            Ok(window) => window,
            Err(error) => return Err(BufferError::new(error, bytes)),
        };
        let mut access = if has_windows {
            Access::BIND_WINDOW
        } else {
            remote
        };
        access.set(Access::LOCAL_WRITE, remote != Access::REMOTE_READ);
        let region = MemoryRegion::register(&adapter.domain, bytes, access)
            .map_err(|(error, bytes)| BufferError::new(error, bytes))?;
        let key = window
            .as_ref()
            .map_or(region.remote_key(), MemoryWindow::remote_key);
        let window = window.map(|window| Closing(Arc::new(Mutex::new(Some(window)))));
        Ok(Self {
            window,
            region,
            key,
        })
    }
}

/// Memory that the peer can reach with a [`Token`], from [`Connection::grant`].
///
/// The peer's device may use the memory at any moment, so it can only be copied in and out until
/// the grant is revoked. Dropping a grant revokes it in the background.
pub struct Grant {
    exposed: Arc<DropInBackground<Exposed>>,
    token: Token,
    blocking: Blocking,
}

impl Connection {
    /// Registers `memory`, and lets the peer reach it with these rights.
    ///
    /// Where the device has memory windows, only this connection's peer can use the token. Where
    /// it has none, so can any peer of this endpoint on that device that learns or guesses the key;
    /// see [`Grant::is_exclusive`].
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> rdma_tokio::Result<()> {
    /// # let endpoint = rdma_tokio::Endpoint::new(Default::default())?;
    /// # let listener = endpoint.listen("127.0.0.1:0").await?;
    /// # let client = endpoint.connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// use rdma_tokio::{Rights, Token};
    ///
    /// let grant = server.grant(b"hello, world".to_vec(), Rights::READ | Rights::WRITE).await?;
    /// server.send(grant.token().to_bytes().to_vec()).await?;
    ///
    /// let token = Token::from_bytes(&client.recv().await?.unwrap())?;
    /// assert_eq!(client.read(&token, 0, 5).await?, "hello");
    /// client.write_and_notify(&token, 7, "there", "done").await?;
    ///
    /// server.recv().await?;
    /// assert_eq!(grant.revoke().await?, b"hello, there");
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// The memory comes back with the error: `InvalidInput` if it is empty, if it is over 2 GiB or
    /// if `rights` are empty, `Unsupported` for atomics on a device without them, `OutOfMemory` if
    /// it cannot be pinned, or the connection's failure.
    ///
    /// # Cancel safety
    /// Dropping the future frees the memory.
    pub async fn grant(
        &self,
        memory: Vec<u8>,
        rights: Rights,
    ) -> Result<Grant, BufferError<Vec<u8>>> {
        let remote = match self.remote_access(memory.len(), rights) {
            Ok(remote) => remote,
            Err(error) => return Err(BufferError::new(error, memory)),
        };
        let adapter = self.shared.identity.adapter.clone();
        let blocking = adapter.blocking.clone();
        let memory = Arc::new(Mutex::new(memory));
        let lent = memory.clone();
        let exposed = blocking.run(move || {
            let exposed = Exposed::new(&adapter, std::mem::take(&mut lent.lock()), remote);
            Ok(exposed.map(|exposed| Arc::new(adapter.blocking.guard(exposed))))
        });
        let never_ran = |error| BufferError::new(error, std::mem::take(&mut *memory.lock()));
        let exposed = exposed.await.map_err(never_ran)??;
        let (address, size) = (
            exposed.region.as_ptr().addr() as u64,
            exposed.region.size() as u64,
        );
        let token = Token {
            address,
            size,
            key: exposed.key,
            rights,
        };
        let grant = Grant {
            exposed,
            token,
            blocking,
        };
        let hold = Arc::new(Mutex::new(Some(grant.exposed.clone())));
        let bound = self
            .bind(&grant.exposed, remote, Held::Memory(hold.clone()))
            .await;
        if bound.is_err() {
            self.shared.when(Awaited::Released, |_| ()).await;
        }
        // The device is done, but the teardown may not have dropped what the request held yet.
        hold.lock().take();
        match bound {
            Ok(()) => Ok(grant),
            Err(error) => Err(BufferError::new(
                error,
                grant.revoke().await.unwrap_or_default(),
            )),
        }
    }

    fn remote_access(&self, length: usize, rights: Rights) -> Result<Access> {
        if !(1..=LARGEST_GRANT).contains(&length) {
            let message = format!("a grant holds 1 to {LARGEST_GRANT} bytes, not {length}");
            return Err(Error::invalid(message));
        }
        self.shared.update(|state| state.check())?;
        if rights.contains(Rights::ATOMIC) {
            self.check_atomics()?;
        }
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, rights.contains(Rights::READ));
        access.set(Access::REMOTE_WRITE, rights.contains(Rights::WRITE));
        access.set(Access::REMOTE_ATOMIC, rights.contains(Rights::ATOMIC));
        let some = Some(access).filter(|access| !access.is_empty());
        some.ok_or_else(|| Error::invalid("a grant needs at least one of READ, WRITE and ATOMIC"))
    }

    async fn bind(&self, exposed: &Exposed, access: Access, held: Held) -> Result<()> {
        let Some(Closing(slot)) = &exposed.window else {
            return Ok(());
        };
        self.details.windows.add(slot);
        let post = |state: &mut State| {
            state.check()?;
            let (window, region) = (slot.lock(), &exposed.region);
            let window = window
                .as_ref()
                .expect("windows are closed only after a failure");
            let bind = Operation::Bind {
                window,
                region,
                access,
            };
            // SAFETY: `held` keeps the region alive, and the window until the queue pair
            // has stopped. The request has no segments.
            unsafe { state.post_one_sided(bind, &[], held) }
        };
        let sequence = self.shared.when(Awaited::OneSidedRoom, post).await?;
        self.finish(sequence).await
    }
}

impl Grant {
    /// What the peer needs in order to reach the memory.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether a memory window ties the token to the connection that made it.
    pub fn is_exclusive(&self) -> bool {
        self.exposed.window.is_some()
    }

    /// Copies `source` to `offset`. Aligned 8-byte words are stored whole.
    ///
    /// # Errors
    /// `InvalidInput` if the range is outside the memory.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        Ok(self.exposed.region.copy_in(offset, source)?)
    }

    /// Fills `target` from `offset`. Aligned 8-byte words are loaded whole.
    ///
    /// # Errors
    /// `InvalidInput` if the range is outside the memory.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        Ok(self.exposed.region.copy_out(offset, target)?)
    }

    /// Ends the peer's access, and returns the memory. A peer that uses the token afterwards ends
    /// its connection, so agree first that it is done.
    ///
    /// # Errors
    /// If the device does not let go of the memory, which is then leaked.
    ///
    /// # Cancel safety
    /// Dropping the future revokes the grant and frees the memory.
    pub async fn revoke(self) -> Result<Vec<u8>> {
        let Self {
            exposed, blocking, ..
        } = self;
        let revoked = blocking.run(move || {
            let in_use = || {
                Error::new(
                    io::ErrorKind::ResourceBusy,
                    "the device still holds the grant",
                )
            };
            let Exposed { window, region, .. } =
                Arc::into_inner(exposed).ok_or_else(in_use)?.into_inner();
            drop(window);
            Ok(region.deregister()?)
        });
        revoked.await
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(&self.token).finish()
    }
}
