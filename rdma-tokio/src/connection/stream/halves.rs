//! A byte stream's directions, for two tasks.

use super::{ByteStream, Connection, Reader, Writer};
use std::{
    fmt,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

impl ByteStream {
    /// Splits the stream into halves that can move to different tasks. The connection is dropped
    /// when both are.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        let Self {
            connection,
            reader,
            writer,
        } = self;
        let connection = Arc::new(connection);
        let read = ReadHalf {
            connection: connection.clone(),
            reader,
        };
        (read, WriteHalf { connection, writer })
    }
}

/// The reading half from [`ByteStream::into_split`]. Dropping it alone only stops the reading,
/// which in time makes the peer's writes wait.
pub struct ReadHalf {
    connection: Arc<Connection>,
    reader: Reader,
}

impl ReadHalf {
    /// The connection, for its addresses, counters and one-sided operations.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.reader.poll_read(&this.connection.link, cx, target)
    }
}

impl AsyncBufRead for ReadHalf {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        this.reader.poll_fill(&this.connection.link, cx)
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.reader.advance(count);
    }
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        self.connection.link.leave(&mut self.reader.ticket);
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadHalf").field(&self.connection).finish()
    }
}

/// The writing half from [`ByteStream::into_split`]. Dropping it shuts this direction down in the
/// background, behind what was written.
pub struct WriteHalf {
    connection: Arc<Connection>,
    writer: Writer,
}

impl WriteHalf {
    /// The connection, for its addresses, counters and one-sided operations.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl AsyncWrite for WriteHalf {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.writer.poll_write(&this.connection.link, cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.writer.poll_flush(&this.connection.link, cx, true)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.writer.poll_shutdown(&this.connection.link, cx)
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.connection.link.leave(&mut self.writer.ticket);
        self.connection.link.start_close();
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteHalf").field(&self.connection).finish()
    }
}
