use super::{Connection, Token};
use crate::{Error, Result, Rights, Source, link::Opened};
use std::fmt;

/// Memory that the peer can READ with a [`Token`] while this end goes on using it, from
/// [`Connection::share`]. It keeps the memory alive. Dropping it revokes it in the background.
pub struct Share {
    exposed: Opened,
    token: Token,
}

impl Connection {
    /// Lets the peer READ the range that `memory` has now: a [`Region`](crate::Region), or `Bytes`
    /// that are part of a frozen one or come from
    /// [`Endpoint::register_bytes`](crate::Endpoint::register_bytes).
    ///
    /// The memory is not borrowed, so its owner can go on splitting and changing it. A READ that
    /// races a change gets stale or mixed bytes; put a version or a checksum in what is shared.
    /// Sharing a range with many peers pins no more than sharing it with one.
    ///
    /// # Errors
    /// `InvalidInput` if the memory is empty or not registered with this endpoint, `OutOfMemory` if
    /// it cannot be pinned, or the connection's failure.
    ///
    /// # Cancel safety
    /// Dropping the future shares nothing.
    pub async fn share(&self, memory: &impl Source) -> Result<Share> {
        let (start, size) = (memory.as_ref().as_ptr().addr(), memory.as_ref().len());
        if size == 0 {
            return Err(Error::invalid("a share needs at least 1 byte"));
        }
        let unregistered = "the bytes are not registered with this endpoint; pass them to Endpoint::register_bytes first";
        let backing = self
            .link
            .first()
            .backing_of(memory)?
            .ok_or_else(|| Error::invalid(unregistered))?;
        let alive = backing.memory();
        // SAFETY: the range lies within the backing, whose memory is kept, and nobody can write it.
        let exposed = unsafe {
            self.link
                .expose(start..start + size, Rights::READ, Some(backing), alive)
        }
        .await?;
        Ok(Share {
            token: Token::new(exposed.remote(), size, Rights::READ),
            exposed,
        })
    }
}

impl Share {
    /// What the peer needs in order to read the memory.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether a memory window ties the token to the connection that made it. That takes a device
    /// with windows, at most 2 GiB and, on an adapter, memory that is writable.
    ///
    /// If not, all shares of this range on this device have one key. Any peer of the endpoint there
    /// that learns it can read, until the last of those shares has ended.
    pub fn is_exclusive(&self) -> bool {
        self.exposed.is_exclusive()
    }

    /// Ends the share. A peer that uses a dead token ends its connection, so agree first that it is
    /// done.
    ///
    /// # Errors
    /// If the device does not let go of the memory, which is then leaked.
    ///
    /// # Cancel safety
    /// Dropping the future still revokes it.
    pub async fn revoke(self) -> Result<()> {
        self.exposed.close().await
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Share").field(&self.token).finish()
    }
}
