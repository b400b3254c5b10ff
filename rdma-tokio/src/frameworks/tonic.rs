//! tonic's server on a listener, and its channel through an endpoint.

use super::uri::host_and_port;
use crate::{ByteStream, Connection, Endpoint, Error, Listener, Result};
use futures::{Stream, TryStreamExt};
use hyper_util::rt::TokioIo;
use tonic::transport::{
    Uri,
    server::{Connected, TcpConnectInfo},
};
use tower::Service;

/// It is TCP's type because that is where `tonic::Request::remote_addr` looks.
impl Connected for ByteStream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo {
            local_addr: Some(self.connection().local_addr()),
            remote_addr: Some(self.connection().peer_addr()),
        }
    }
}

impl Listener {
    /// The connections, for tonic's `serve_with_incoming`. Needs the feature `tonic`.
    ///
    /// Handlers find the addresses in `Request::remote_addr` and `Request::local_addr`. If the
    /// listener dies, that is logged and the stream ends.
    ///
    /// ```no_run
    /// # async fn serve(endpoint: rdma_tokio::Endpoint, routes: tonic::service::Routes)
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let incoming = endpoint.listen("0.0.0.0:50051").await?.into_tonic();
    /// tonic::transport::Server::builder().add_routes(routes).serve_with_incoming(incoming).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_tonic(self) -> impl Stream<Item = Result<ByteStream>> + Send + Unpin {
        // tonic passes over an error in silence.
        let log = |error: &Error| tracing::error!(%error, "the gRPC server accepts no more calls");
        let connections = self.incoming().inspect_err(log);
        connections.map_ok(Connection::into_stream)
    }
}

impl Endpoint {
    /// A connector for tonic's `connect_with_connector` and its lazy form. Needs the feature
    /// `tonic`.
    ///
    /// It connects to the URI's host and port, and again whenever the channel has lost its
    /// connection.
    ///
    /// ```no_run
    /// # async fn call(endpoint: rdma_tokio::Endpoint) -> Result<(), tonic::transport::Error> {
    /// let channel = tonic::transport::Channel::from_static("http://192.0.2.1:50051")
    ///     .connect_with_connector(endpoint.tonic_connector())
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn tonic_connector(
        &self,
    ) -> impl Service<Uri, Response = TokioIo<ByteStream>, Error = Error, Future: Send>
    + Clone
    + Send
    + Sync
    + use<> {
        let endpoint = self.clone();
        tower::service_fn(move |uri: Uri| {
            let endpoint = endpoint.clone();
            async move {
                let connection = endpoint.connect(host_and_port(&uri)?).await?;
                Ok(TokioIo::new(connection.into_stream()))
            }
        })
    }
}
