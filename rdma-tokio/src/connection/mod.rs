//! A reliable connection that carries messages.

mod data_path;
mod liveness;
mod one_sided;
mod params;
mod rhythm;
mod shared;
mod split;
mod state;
mod stream;
mod supervisor;
mod transport;

pub use one_sided::{Grant, Rights, Token};
pub use params::Params;
pub(crate) use shared::Shared;
pub use split::{RecvHalf, SendHalf};
pub use stream::ByteStream;
pub(crate) use transport::Transport;

use crate::{Result, Stats, protocol::Role, reactor::DropInBackground};
use bytes::Bytes;
use data_path::Pace;
use state::{Awaited, State};
use std::{fmt, net::SocketAddr, sync::Arc};
use tracing::Instrument;

/// A reliable connection. Messages keep their boundaries and their order.
///
/// All methods take `&self`, so tasks can share a connection through an [`Arc`]. Dropping it closes
/// it in the background, within [`close_timeout`](crate::Config::close_timeout): what was admitted
/// is still sent, what arrives is discarded, and the peer's later sends fail with `BrokenPipe`.
/// That needs the runtime, so [`close`](Self::close) before the program exits.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_tokio::Result<()> {
/// use rdma_tokio::{Config, Endpoint};
///
/// let endpoint = Endpoint::new(Config::default())?;
/// let listener = endpoint.listen("127.0.0.1:0").await?;
/// let client = endpoint.connect(listener.local_addr()).await?;
/// let server = listener.accept().await?;
///
/// client.send("hello").await?;
/// client.close().await?;
/// assert_eq!(server.recv().await?, Some("hello".into()));
/// assert_eq!(server.recv().await?, None);
/// # Ok(())
/// # }
/// ```
pub struct Connection {
    shared: Arc<Shared>,
    details: Box<Details>,
}

/// What the data path does not need, kept apart so that a connection is cheap to move.
struct Details {
    params: Params,
    local_addr: SocketAddr,
    peer_data: Bytes,
    windows: Arc<one_sided::Windows>,
}

impl Connection {
    /// Starts the supervisor of a transport that has been established or accepted, and waits for
    /// the handshake's last step.
    pub(crate) async fn open(
        mut transport: DropInBackground<Transport>,
        role: Role,
        peer_data: Bytes,
    ) -> Result<Self> {
        let started = transport
            .started
            .as_ref()
            .expect("establishing or accepting starts it");
        let (shared, params) = (started.shared.clone(), started.params.clone());
        let (local_addr, windows) = (started.local_addr, started.windows.clone());
        let watched = shared.clone();
        let supervisor = async move { supervisor::supervise(&mut transport, &watched, role).await };
        let runtime = shared.identity.adapter.blocking.runtime();
        runtime.spawn(supervisor.instrument(shared.identity.span.clone()));
        let details = Box::new(Details {
            params,
            local_addr,
            peer_data,
            windows,
        });
        let connection = Self { shared, details };
        connection.shared.start_flush();
        let ready = |state: &mut State| {
            if state.session.is_ready() {
                Ok(())
            } else {
                state.check()
            }
        };
        connection.shared.when(Awaited::Ready, ready).await?;
        Ok(connection)
    }

    /// Sends a message, and resolves when the device has completed it.
    ///
    /// On InfiniBand, RoCE and `shm` the message has then reached the peer's memory; on iWARP it
    /// has left this process. Only [`close`](Self::close) confirms that the peer's runtime has it.
    ///
    /// # Errors
    /// A message over [`Params::max_message_size`] gives `InvalidInput`, and the connection lives
    /// on. After `close`, or once the peer has dropped its end, the error is `BrokenPipe`. Any
    /// other is the connection's failure.
    ///
    /// # Cancel safety
    /// The message is sent whole if it was admitted before the future was dropped, and otherwise
    /// not at all. To know which, use [`feed`](Self::feed) and [`flush`](Self::flush).
    pub async fn send(&self, message: impl Into<Bytes>) -> Result<()> {
        let message = message.into();
        self.shared.check_length(&message)?;
        let admit = |state: &mut State| {
            let messages = state.admit(message)?;
            state.session.await_admitted();
            state.pump(Pace::Everything);
            Result::<_>::Ok(messages)
        };
        let messages = self.shared.when(Awaited::Room, admit).await?;
        self.shared
            .when(Awaited::Sent(messages), |state| state.sent(messages))
            .await
    }

    /// Admits a message to the outgoing queue, and waits only while that is full.
    ///
    /// What is fed goes out at the latest when it fills a frame, on [`flush`](Self::flush), or when
    /// this task yields. Small messages that queue up share one work request. When an answer
    /// follows, this is faster than [`send`](Self::send), which has to be woken for the completion.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    ///
    /// # Cancel safety
    /// If the future is dropped before it resolves, nothing is sent.
    #[inline]
    pub fn feed(&self, message: impl Into<Bytes>) -> impl Future<Output = Result<()>> {
        // This and `recv` are not `async fn`, whose body is not inlined into the caller's loop.
        let (shared, message) = (&*self.shared, message.into());
        let awaited = match shared.fits(&message) {
            true => Awaited::Room,
            false => Awaited::Nothing,
        };
        shared.when(awaited, move |state| {
            shared.check_length(&message)?;
            shared.feed(state, message)
        })
    }

    /// Resolves when every message admitted so far has completed.
    ///
    /// # Errors
    /// As for [`send`](Self::send), if one of those messages did not complete.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing.
    pub async fn flush(&self) -> Result<()> {
        let messages = self.shared.start_flush();
        self.shared
            .when(Awaited::Sent(messages), |state| state.sent(messages))
            .await
    }

    /// Receives the next message, or `None` once the peer has closed or dropped its end.
    ///
    /// # Errors
    /// After a failure, the messages that had arrived come first and then the cause. A peer that
    /// dies gives `ConnectionReset`, never `None`.
    ///
    /// # Cancel safety
    /// Dropping the future loses no message.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Bytes>>> {
        self.shared.when(Awaited::Message, State::receive)
    }

    /// Ends this direction behind all admitted messages, and resolves when the peer's runtime has
    /// them all. Receiving goes on. A peer that has stopped reading can make this wait.
    ///
    /// # Errors
    /// `BrokenPipe` if the peer dropped its end before all was sent, or the connection's failure.
    ///
    /// # Cancel safety
    /// Once polled, the close goes ahead. Call it again to wait for it.
    pub async fn close(&self) -> Result<()> {
        self.shared.start_close();
        self.shared
            .when(Awaited::Closed, |state| state.closed())
            .await
    }

    /// The device and the negotiated values.
    pub fn params(&self) -> &Params {
        &self.details.params
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.details.local_addr
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.shared.identity.peer_addr
    }

    /// What the peer passed to [`Endpoint::connect_with`](crate::Endpoint::connect_with) or to
    /// [`Request::accept`](crate::Request::accept).
    pub fn peer_data(&self) -> &[u8] {
        &self.details.peer_data
    }

    /// The counters of this connection and of the completion queue that it shares.
    pub fn stats(&self) -> Stats {
        let (identity, mut stats) = (&self.shared.identity, self.shared.counters());
        identity
            .adapter
            .queues
            .add_stats(Some(&identity.queue), &mut stats);
        stats
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.abandon();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("device", &self.params().device())
            .field("local_addr", &self.local_addr())
            .field("peer_addr", &self.peer_addr())
            .finish_non_exhaustive()
    }
}
