//! `axum::serve` on a listener.

use crate::{ByteStream, Listener};
use axum::serve::{self, ListenerExt, TapIo};
use std::{io, net::SocketAddr};

/// axum gives `accept` no way to fail, so a dead listener is logged and then accepts nothing. The
/// connections that it has accepted go on.
impl serve::Listener for Listener {
    type Io = ByteStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (ByteStream, SocketAddr) {
        match Listener::accept(self).await {
            Ok(connection) => {
                let peer_addr = connection.peer_addr();
                (connection.into_stream(), peer_addr)
            }
            Err(error) => {
                tracing::error!(%error, "the HTTP server accepts no more connections");
                std::future::pending().await
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(Listener::local_addr(self))
    }
}

impl Listener {
    /// The listener for `axum::serve`, with the peer's address as `ConnectInfo<SocketAddr>`. Needs
    /// the feature `axum`.
    ///
    /// A plain `Listener` can be served too, but axum provides that extractor only for its own
    /// listener types, of which this is one.
    ///
    /// ```no_run
    /// # async fn serve(endpoint: rdma_tokio::Endpoint) -> std::io::Result<()> {
    /// use axum::{Router, extract::ConnectInfo, routing::get};
    /// use std::net::SocketAddr;
    ///
    /// let greet = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| format!("hello, {peer}");
    /// let app = Router::new().route("/", get(greet));
    /// let listener = endpoint.listen("0.0.0.0:8080").await?.into_axum();
    /// axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    /// # }
    /// ```
    pub fn into_axum(self) -> TapIo<Self, fn(&mut ByteStream)> {
        self.tap_io(|_| ())
    }
}
