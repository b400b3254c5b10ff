use super::{LONGEST_PIECE, Rights, Token, landing::bounce_buffer};
use crate::{Connection, Result, connection::data_path::Held};
use bytes::{Buf, Bytes};
use rdma_core::{Operation, Segment};

impl Connection {
    /// Writes `data` at `offset` of the peer's grant, without the peer's program running or being
    /// told. A frozen [`RegisteredBuf`](crate::RegisteredBuf) is written without a copy.
    ///
    /// On iWARP this resolves once the bytes have left; a later read or message arrives behind them.
    ///
    /// # Errors
    /// A missing right gives `PermissionDenied` and a range outside the grant `InvalidInput`; the
    /// connection survives these. A revoked token ends it.
    ///
    /// # Cancel safety
    /// If the future is dropped, any part of the data may be written.
    pub async fn write(&self, token: &Token, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        match self.start_write(token, offset, data.into()).await? {
            Some(last) => self.finish(last).await,
            None => Ok(()),
        }
    }

    /// Writes like [`write`](Self::write), and sends `message` right behind, without a round trip
    /// between them. When the peer receives the message, all of the data is in place.
    ///
    /// # Errors
    /// As for `write` and [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped, any part of the data may be written; the message follows only all
    /// of it.
    pub async fn write_and_notify(
        &self,
        token: &Token,
        offset: u64,
        data: impl Into<Bytes>,
        message: impl Into<Bytes>,
    ) -> Result<()> {
        let (data, message) = (data.into(), message.into());
        self.shared.check_length(&message)?;
        self.start_write(token, offset, data).await?;
        self.send(message).await
    }

    /// Posts every piece, and gives the number of the last.
    async fn start_write(
        &self,
        token: &Token,
        offset: u64,
        mut data: Bytes,
    ) -> Result<Option<u64>> {
        let mut target = token.reach(Rights::WRITE, offset, data.len())?;
        let adapter = &self.shared.identity.adapter;
        let (key, mut last, mut in_flight) = (adapter.pool.key_of(&data), None, None);
        while !data.is_empty() {
            let length = data.len().min(LONGEST_PIECE);
            let (piece, held) = if let Some(key) = key {
                let address = data.as_ptr().expose_provenance() as u64;
                (
                    Segment {
                        address,
                        length: length as u32,
                        key,
                    },
                    Held::Bytes(data.clone()),
                )
            } else if let Some(mut buffer) =
                bounce_buffer(adapter, length, in_flight.is_none()).await?
            {
                let length = length.min(buffer.size());
                buffer.bytes_mut()[..length].copy_from_slice(&data[..length]);
                (buffer.segment(0, length), Held::Buffer(buffer))
            } else {
                // The pieces in flight give their buffers back.
                if let Some(sequence) = in_flight.take() {
                    self.finish(sequence).await?;
                }
                continue;
            };
            let write = Operation::Write {
                target,
                immediate: None,
            };
            // SAFETY: `held` owns the piece, which is registered or covered by the source key, and
            // which nobody can write while it is held.
            last = Some(unsafe { self.start(write, piece, held) }.await?);
            in_flight = last;
            data.advance(piece.length as usize);
            target.address += u64::from(piece.length);
        }
        Ok(last)
    }
}
