//! Moving pages between the peer's memory and regions, with no copy.

use super::{Connection, Token};
use crate::{BufferError, Region, Result, Rights, Source, link::RemoteAddress};

impl Connection {
    /// Fills `page` from `offset` of the peer's memory. It is [`read_list`](Self::read_list) with
    /// one entry.
    ///
    /// # Errors
    /// As for `read_list`.
    ///
    /// # Cancel safety
    /// As for `read_list`.
    pub async fn read_into(
        &self,
        token: &Token,
        offset: u64,
        page: Region,
    ) -> Result<Region, BufferError<Region>> {
        let only = |mut pages: Vec<Region>| pages.pop().unwrap_or_default();
        let read = self.read_list(token, vec![(offset, page)]).await;
        read.map(only).map_err(|failed| failed.map(only))
    }

    /// Fills each region from its offset of the peer's memory, without the peer's program running,
    /// and gives the regions back in list order. The device writes straight into them.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> rdma_tokio::Result<()> {
    /// # let endpoint = rdma_tokio::Endpoint::new(Default::default())?;
    /// # let listener = endpoint.listen("127.0.0.1:0").await?;
    /// # let client = endpoint.connect(listener.local_addr()).await?;
    /// # let server = listener.accept().await?;
    /// let pool = endpoint.register(b"one two six".to_vec()).await?;
    /// let share = server.share(&pool).await?;
    ///
    /// let mut cache = endpoint.region(6).await?;
    /// let list = vec![(8, cache.split_to(3)), (0, cache)];
    /// let pages = client.read_list(&share.token(), list).await?;
    /// assert_eq!([&pages[0][..], &pages[1][..]], [b"six", b"one"]);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// The regions come back with the error, in list order. The whole list is checked first, and
    /// these name their entry, post nothing and leave the connection alive: `InvalidInput` for a
    /// range outside the token or a region of another endpoint, `PermissionDenied` for a missing
    /// right, and `OutOfMemory` for memory that cannot be pinned. So does `Unsupported`, for a read
    /// depth of 0. Any other error is the connection's failure, after which the regions hold any mix
    /// of old and new bytes.
    ///
    /// # Cancel safety
    /// Dropping the future posts no more, and drops the regions once the device has let go of them.
    pub async fn read_list(
        &self,
        token: &Token,
        list: Vec<(u64, Region)>,
    ) -> Result<Vec<Region>, BufferError<Vec<Region>>> {
        let (sources, pages) = reach_all(token, Rights::READ, list)?;
        self.link.read_list(sources, pages).await
    }

    /// Writes each buffer at its offset of the peer's grant, in list order, and gives the buffers
    /// back. The device reads regions and registered `Bytes` where they lie; other `Bytes` are
    /// copied on their way. A later message finds all of them landed.
    ///
    /// # Errors
    /// As for [`read_list`](Self::read_list), but for the read depth.
    ///
    /// # Cancel safety
    /// As for [`write`](Self::write). The buffers are dropped once the device has let go of them.
    pub async fn write_list<B: Source>(
        &self,
        token: &Token,
        list: Vec<(u64, B)>,
    ) -> Result<Vec<B>, BufferError<Vec<B>>> {
        let (targets, buffers) = reach_all(token, Rights::WRITE, list)?;
        self.link.write_list(targets, buffers).await
    }
}

type Unzipped<B> = (Vec<RemoteAddress>, Vec<B>);

/// Checks every entry against the token, and gives the places apart from the buffers.
fn reach_all<B: Source>(
    token: &Token,
    right: Rights,
    list: Vec<(u64, B)>,
) -> Result<Unzipped<B>, BufferError<Vec<B>>> {
    let reach = |(index, (offset, buffer)): (usize, &(u64, B))| {
        (token.reach(right, *offset, buffer.as_ref().len())).map_err(|error| error.of_entry(index))
    };
    let places: Result<_> = list.iter().enumerate().map(reach).collect();
    let buffers = list.into_iter().map(|(_, buffer)| buffer).collect();
    match places {
        Ok(places) => Ok((places, buffers)),
        Err(error) => Err(BufferError::new(error, buffers)),
    }
}
