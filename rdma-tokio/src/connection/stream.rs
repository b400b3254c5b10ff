//! A connection as a stream of bytes.

use super::Connection;
use crate::link::Ticket;
use bytes::{Buf, Bytes, BytesMut};
use std::{
    fmt,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

impl Connection {
    /// Turns the connection into a stream of bytes, which goes where a `TcpStream` goes.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> std::io::Result<()> {
    /// # let endpoint = rdma_tokio::Endpoint::new(rdma_tokio::Config::default())?;
    /// # let listener = endpoint.listen("127.0.0.1:0").await?;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let mut client = endpoint.connect(listener.local_addr()).await?.into_stream();
    /// let mut server = listener.accept().await?.into_stream();
    ///
    /// client.write_all(b"hello").await?;
    /// client.shutdown().await?;
    /// let mut text = String::new();
    /// server.read_to_string(&mut text).await?;
    /// assert_eq!(text, "hello");
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_stream(self) -> ByteStream {
        let params = self.params();
        ByteStream {
            longest_write: params.buffer_size().min(params.max_message_size()),
            connection: self,
            unread: Bytes::new(),
            staging: BytesMut::new(),
            reader: Ticket::lapsing(),
            writer: Ticket::lapsing(),
        }
    }
}

/// A connection with tokio's I/O traits, from [`Connection::into_stream`].
///
/// - A read gives the bytes of the peer's messages without their boundaries. End of file means that
///   the peer shut down or dropped its end; a peer that dies gives `ConnectionReset`.
/// - A write goes out at once as one message, as with `TCP_NODELAY`. Small writes share a work
///   request only while the peer is behind, so gather them with a vectored write or a `BufWriter`.
/// - `flush` resolves when the device has been handed every byte. It does not wait for the
///   completions, which would cost a round trip for each flush.
/// - `shutdown` is [`Connection::close`]: it confirms that the peer has every byte, and reading
///   goes on. Call it before the program exits.
/// - Once the peer has dropped its end, a write fails with `BrokenPipe`, where TCP would lose the
///   first one in silence. A farewell that the peer does not wait for, such as HTTP/2's `GOAWAY` or
///   TLS's `close_notify`, can meet this.
///
/// [`tokio::io::split`](https://docs.rs/tokio/1/tokio/io/fn.split.html) gives halves for two tasks.
pub struct ByteStream {
    connection: Connection,
    /// The rest of the message that is being read.
    unread: Bytes,
    /// Writes are cut from this, and its memory is used again once they have been posted.
    staging: BytesMut,
    /// One frame, so that the peer need not reassemble.
    longest_write: usize,
    reader: Ticket,
    writer: Ticket,
}

impl ByteStream {
    /// The connection, for its addresses, counters and one-sided operations.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Leaves `unread` empty only at the end of the stream.
    #[inline]
    fn poll_unread(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.connection.link.poll_recv(cx, &mut self.reader))? {
                Some(message) => self.unread = message,
                None => break,
            }
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        if count < self.unread.len() {
            self.unread.advance(count);
        } else {
            // An emptied message would still hold its receive buffer.
            self.unread = Bytes::new();
        }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if target.remaining() > 0 {
            ready!(self.poll_unread(cx))?;
        }
        while !self.unread.is_empty() && target.remaining() > 0 {
            let count = self.unread.len().min(target.remaining());
            target.put_slice(&self.unread[..count]);
            self.advance(count);
            if target.remaining() > 0 {
                self.unread = self.connection.link.take_waiting().unwrap_or_default();
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        this.poll_unread(cx).map_ok(|()| &*this.unread)
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.advance(count);
    }
}

impl AsyncWrite for ByteStream {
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
        let lengths = slices.iter().map(|slice| slice.len());
        let length = lengths.fold(0, usize::saturating_add);
        let length = length.min(this.longest_write);
        if length == 0 {
            return Poll::Ready(Ok(0));
        }
        let message = || gather(&mut this.staging, slices, length);
        ready!(
            this.connection
                .link
                .poll_post(cx, &mut this.writer, message)
        )?;
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let (link, has_read_all) = (&this.connection.link, this.unread.is_empty());
        link.poll_posted(cx, &mut this.writer, has_read_all)
            .map_err(Into::into)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let link = &this.connection.link;
        link.start_close();
        link.poll_close_confirmed(cx, &mut this.writer)
            .map_err(Into::into)
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.connection).finish()
    }
}

/// The first `length` bytes of `slices`.
#[inline]
fn gather(staging: &mut BytesMut, slices: &[IoSlice<'_>], length: usize) -> Bytes {
    staging.reserve(length);
    for slice in slices {
        let wanted = slice.len().min(length - staging.len());
        staging.extend_from_slice(&slice[..wanted]);
    }
    staging.split().freeze()
}
