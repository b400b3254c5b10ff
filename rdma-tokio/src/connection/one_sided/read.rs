//! The one-sided operations that bring bytes back: READs and atomics.

use super::{LONGEST_PIECE, Rights, Token, landing::Landing};
use crate::{Connection, Error, Result, connection::data_path::Held, memory::Lease};
use bytes::{Buf, Bytes};
use rdma_core::{Operation, RemoteAddress};
use std::{collections::VecDeque, io, sync::Arc};

/// From here on, a READ into a buffer of its own beats a copy.
const SHORTEST_IN_PLACE: usize = 16 << 10;
const WORD: usize = 8;

impl Connection {
    /// Reads `length` bytes from `offset` of the peer's grant, without the peer's program running.
    /// A long read is split, with up to [`read_depth`](crate::Params::read_depth) pieces in flight.
    ///
    /// # Errors
    /// A missing right gives `PermissionDenied`, a range outside the grant `InvalidInput` and a read
    /// depth of 0 `Unsupported`; the connection survives these. A revoked token ends it.
    ///
    /// # Cancel safety
    /// Dropping the future is safe: the runtime keeps the memory until the device is done.
    pub async fn read(&self, token: &Token, offset: u64, length: usize) -> Result<Bytes> {
        let source = token.reach(Rights::READ, offset, length)?;
        self.check_read_depth()?;
        let adapter = &self.shared.identity.adapter;
        if length >= SHORTEST_IN_PLACE
            && !Landing::must_be_exposed(adapter)
            && let Some(buffer) = adapter.pool.try_take_holding(length)
        {
            return self.read_in_place(source, length, buffer).await;
        }
        self.read_through_landings(source, length).await
    }

    async fn read_in_place(
        &self,
        start: RemoteAddress,
        length: usize,
        buffer: Lease,
    ) -> Result<Bytes> {
        let (buffer, mut last) = (Arc::new(buffer), 0);
        for done in (0..length).step_by(LONGEST_PIECE) {
            let source = RemoteAddress {
                address: start.address + done as u64,
                ..start
            };
            let piece = buffer.segment(done, LONGEST_PIECE.min(length - done));
            // SAFETY: the held clone keeps the buffer, which is read only after the last piece.
            last = unsafe {
                self.start(
                    Operation::Read { source },
                    piece,
                    Held::Memory(buffer.clone()),
                )
            }
            .await?;
        }
        self.finish(last).await?;
        let buffer = Arc::into_inner(buffer).expect("a retired request holds nothing");
        Ok(buffer.freeze(0..length))
    }

    async fn read_through_landings(&self, start: RemoteAddress, length: usize) -> Result<Bytes> {
        let adapter = &self.shared.identity.adapter;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length).map_err(|_| {
            Error::new(
                io::ErrorKind::OutOfMemory,
                format!("no memory to read {length} bytes"),
            )
        })?;
        let mut in_flight = VecDeque::<(u64, usize, Arc<Landing>)>::new();
        let (mut emptied, mut asked) = (None, 0);
        loop {
            let mut landing = emptied.take().filter(|_| asked < length);
            if landing.is_none()
                && asked < length
                && in_flight.len() < self.params().read_depth() as usize
            {
                let fresh = Landing::new(adapter, length - asked, in_flight.is_empty()).await?;
                landing = fresh.map(Arc::new);
            }
            if let Some(landing) = landing {
                let source = RemoteAddress {
                    address: start.address + asked as u64,
                    ..start
                };
                let piece = landing.segment(LONGEST_PIECE.min(length - asked))?;
                let held = Held::Memory(landing.clone());
                // SAFETY: the held clone keeps the landing, which is read only after `finish`.
                let sequence =
                    unsafe { self.start(Operation::Read { source }, piece, held) }.await?;
                asked += piece.length as usize;
                in_flight.push_back((sequence, piece.length as usize, landing));
            } else if let Some((sequence, piece, landing)) = in_flight.pop_front() {
                self.finish(sequence).await?;
                landing.append_to(&mut bytes, piece)?;
                emptied = Some(landing);
            } else {
                return Ok(bytes.into());
            }
        }
    }

    /// Stores `new` in the 8-byte word at `offset` if it holds `expected`, and gives what it held.
    /// The word is in the peer's byte order. The operation is atomic among those that the peer's
    /// device carries out, but not against [`Grant::copy_in`](crate::Grant::copy_in).
    ///
    /// # Errors
    /// As for [`read`](Self::read); also `InvalidInput` if the word is not aligned to 8 bytes, and
    /// `Unsupported` on a device without atomics.
    ///
    /// # Cancel safety
    /// If the future is dropped, the operation may or may not take place.
    pub async fn compare_and_swap(
        &self,
        token: &Token,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        let target = self.reach_word(token, offset)?;
        self.atomic(Operation::CompareAndSwap {
            target,
            expected,
            new,
        })
        .await
    }

    /// Adds `addend` to the 8-byte word at `offset`, wrapping, and gives what it held.
    ///
    /// # Errors
    /// As for [`compare_and_swap`](Self::compare_and_swap).
    ///
    /// # Cancel safety
    /// If the future is dropped, the operation may or may not take place.
    pub async fn fetch_add(&self, token: &Token, offset: u64, addend: u64) -> Result<u64> {
        let target = self.reach_word(token, offset)?;
        self.atomic(Operation::FetchAdd { target, addend }).await
    }

    async fn atomic(&self, operation: Operation<'static>) -> Result<u64> {
        let landing = Landing::new(&self.shared.identity.adapter, WORD, true).await?;
        let landing = Arc::new(landing.expect("an essential landing is never left out"));
        let (word, held) = (landing.segment(WORD)?, Held::Memory(landing.clone()));
        // SAFETY: the held clone keeps the landing, which is read only after `finish`.
        self.finish(unsafe { self.start(operation, word, held) }.await?)
            .await?;
        let mut old = Vec::new();
        landing.append_to(&mut old, WORD)?;
        Ok(old.as_slice().get_u64_ne())
    }

    fn reach_word(&self, token: &Token, offset: u64) -> Result<RemoteAddress> {
        self.check_atomics()?;
        self.check_read_depth()?;
        let word = token.reach(Rights::ATOMIC, offset, WORD)?;
        if word.address % WORD as u64 != 0 {
            return Err(Error::invalid(format!(
                "the word at offset {offset} is not aligned to 8 bytes"
            )));
        }
        Ok(word)
    }

    pub(super) fn check_atomics(&self) -> Result<()> {
        let device = self.shared.identity.adapter.device();
        let missing = || {
            Error::new(
                io::ErrorKind::Unsupported,
                format!("{} has no atomics", device.name()),
            )
        };
        device
            .attributes()
            .atomics
            .then_some(())
            .ok_or_else(missing)
    }

    fn check_read_depth(&self) -> Result<()> {
        let message = "READs and atomics need a read_depth of at least 1 at both ends";
        let missing = || Error::new(io::ErrorKind::Unsupported, message);
        (self.params().read_depth() > 0)
            .then_some(())
            .ok_or_else(missing)
    }
}
