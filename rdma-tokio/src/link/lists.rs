//! Lists of READs and WRITEs, between the peer's memory and regions, with no copy.

use super::{Link, RemoteAddress, rdma::expose_sinks};
use crate::{
    BufferError, Error, Region, Result, Source,
    adapter::Adapter,
    memory::{Backing, Registration},
    protocol::{Piece, Pieces, Verb},
};
use std::sync::Arc;

/// Each entry's piece, and the backing that it lies in.
type Entries = Vec<(Piece, Option<Arc<Backing>>)>;

impl Link {
    /// Writes each buffer to its place among `remotes`.
    pub async fn write_list<B: Source>(
        &self,
        remotes: Vec<RemoteAddress>,
        buffers: Vec<B>,
    ) -> Result<Vec<B>, BufferError<Vec<B>>> {
        let mut entries = Entries::new();
        let opened = (self.locate(&remotes, &buffers, &mut entries))
            .and_then(|()| self.open_transfer(Verb::Write));
        let write = match opened {
            Ok(write) => write,
            Err(error) => return Err(BufferError::new(error, buffers)),
        };
        let unacquainted = (self.adapter())
            .filter(|adapter| find_keys(adapter, &mut entries).is_some())
            .cloned();
        let is_first_use = unacquainted.is_some();
        let start = async move {
            if let Some(adapter) = unacquainted
                && let Err(error) = register(&adapter, &mut entries).await
            {
                return Err(BufferError::new(error, buffers));
            }
            let pieces = entries.iter().map(|(piece, _)| *piece).collect();
            // SAFETY: regions and `Bytes` keep their memory in place, and nothing can change it while
            // they are away. The backings and the pool keep the keys, and on a device every
            // region has one.
            Ok(unsafe { write.start(pieces, (buffers, entries)) })
        };
        // Later calls wait for this one's place, so registering must not depend on its caller.
        let write = match is_first_use {
            true => (self.details.blocking.runtime().spawn(start).await)
                .map_err(|_| BufferError::new(Error::runtime_gone(), Vec::new()))??,
            false => start.await?,
        };
        let written = write.finish().await;
        (written.map(|(buffers, _)| buffers)).map_err(|failed| {
            failed.map(|memory| memory.map(|(buffers, _)| buffers).unwrap_or_default())
        })
    }

    /// Fills each page from its place among `remotes`.
    pub async fn read_list(
        &self,
        remotes: Vec<RemoteAddress>,
        pages: Vec<Region>,
    ) -> Result<Vec<Region>, BufferError<Vec<Region>>> {
        let (mut entries, blocking) = (Entries::new(), &self.details.blocking);
        let located = self
            .check_read_depth()
            .and_then(|()| self.locate(&remotes, &pages, &mut entries));
        let sinks = match located {
            Ok(()) => self.prepare_sinks(entries).await,
            Err(error) => Err(error),
        };
        let (pieces, sinks) = match sinks {
            Ok(prepared) => prepared,
            Err(error) => return Err(BufferError::new(error, pages)),
        };
        let outcome = match self.open_transfer(Verb::Read) {
            // SAFETY: each region is the one owner of its piece, and keeps its backing's key.
            Ok(read) => unsafe { read.start(pieces, (pages, sinks)) }.finish().await,
            Err(error) => Err(BufferError::new(error, Some((pages, sinks)))),
        };
        let (failure, (pages, sinks)) = match outcome {
            Ok(memory) => (None, memory),
            Err(failed) => (Some(failed.error), failed.buffer.unwrap_or_default()),
        };
        if let Some(sinks) = sinks {
            let close = move || {
                sinks
                    .into_inner()
                    .iter_mut()
                    .try_for_each(Registration::deregister)
            };
            // Pages that the peer can still write are not given back.
            (blocking.run(close).await).map_err(|error| BufferError::new(error, Vec::new()))?;
        }
        match failure {
            None => Ok(pages),
            Some(error) => Err(BufferError::new(error, pages)),
        }
    }

    /// The backing of a region or of registered `Bytes`.
    pub fn backing_of(&self, buffer: &impl Source) -> Result<Option<Arc<Backing>>> {
        let backings = &self.details.backings;
        match buffer.as_region().map(Region::backing) {
            None => Ok(backings.find(buffer.as_ref())),
            Some(Some(backing)) if !backing.belongs_to(backings) => {
                Err(Error::invalid("the region belongs to another endpoint"))
            }
            Some(backing) => Ok(backing.cloned()),
        }
    }

    fn locate(
        &self,
        remotes: &[RemoteAddress],
        buffers: &[impl Source],
        entries: &mut Entries,
    ) -> Result<()> {
        entries.reserve_exact(buffers.len());
        for (index, (&remote, buffer)) in remotes.iter().zip(buffers).enumerate() {
            let backing = self
                .backing_of(buffer)
                .map_err(|error| error.of_entry(index))?;
            let bytes = buffer.as_ref();
            // A region's own address, unlike that of a slice of it, may be written through.
            let start = buffer.as_region().map_or_else(
                || bytes.as_ptr().expose_provenance(),
                |region| region.addresses().start,
            );
            let key = (self.adapter().filter(|_| backing.is_none()))
                .and_then(|adapter| adapter.pool.key_of(bytes));
            let piece = Piece {
                remote,
                address: start as u64,
                length: bytes.len(),
                key,
            };
            entries.push((piece, backing.filter(|_| !bytes.is_empty())));
        }
        Ok(())
    }

    /// Makes the entries of regions fit to be read into. Where that opens them to the peer, they
    /// stay so until the registrations are gone.
    async fn prepare_sinks(
        &self,
        mut entries: Entries,
    ) -> Result<(Pieces, Option<super::rdma::Sinks>)> {
        let exposes =
            |adapter: &&Arc<Adapter>| adapter.device().attributes().reads_need_remote_write;
        let Some(adapter) = self.adapter().filter(exposes).cloned() else {
            if let Some(adapter) = self.adapter() {
                register(adapter, &mut entries).await?;
            }
            return Ok((entries.into_iter().map(|(piece, _)| piece).collect(), None));
        };
        let expose = move || {
            // SAFETY: the caller holds the regions, and gives none back before these have been
            // deregistered. If it is dropped, nobody owns their ranges any more.
            let sinks = unsafe { expose_sinks(&adapter, &mut entries) }?;
            let pieces = entries.into_iter().map(|(piece, _)| piece).collect();
            Ok((pieces, Some(adapter.blocking.guard(sinks))))
        };
        self.details.blocking.run(expose).await
    }
}

/// Gives the pieces their backings' keys, up to the first entry whose backing the device does not
/// know yet.
fn find_keys(adapter: &Adapter, entries: &mut Entries) -> Option<(usize, Arc<Backing>)> {
    let mut latest: Option<(&Arc<Backing>, u32)> = None;
    for (index, (piece, backing)) in entries.iter_mut().enumerate() {
        let (None, Some(backing)) = (piece.key, &*backing) else {
            continue;
        };
        let repeated = latest.filter(|(latest, _)| Arc::ptr_eq(latest, backing));
        let Some(key) = repeated
            .map(|(_, key)| key)
            .or_else(|| backing.local_key(&adapter.pool))
        else {
            return Some((index, backing.clone()));
        };
        (piece.key, latest) = (Some(key), Some((backing, key)));
    }
    None
}

/// Gives the pieces their backings' keys, and registers those that meet the device for the first time.
async fn register(adapter: &Adapter, entries: &mut Entries) -> Result<()> {
    while let Some((index, backing)) = find_keys(adapter, entries) {
        let pool = adapter.pool.clone();
        let registered = adapter
            .blocking
            .run(move || Ok(backing.register(&pool)?.local_key()))
            .await;
        entries[index].0.key = Some(registered.map_err(|error| error.of_entry(index))?);
    }
    Ok(())
}
