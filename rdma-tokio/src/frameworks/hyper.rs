//! hyper-util's pooled client through an endpoint.

use super::uri::host_and_port;
use crate::{ByteStream, Endpoint, Error, Result};
use futures::future::BoxFuture;
use http::{Uri, uri::Scheme};
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use std::task::{Context, Poll};
use tower::Service;

/// Connects to a URI's host and port, from [`Endpoint::hyper_connector`].
#[derive(Clone, Debug)]
pub struct HyperConnector {
    endpoint: Endpoint,
    enforces_http: bool,
}

impl Endpoint {
    /// A connector for hyper-util's `Client`. Needs the feature `hyper`.
    ///
    /// ```no_run
    /// # async fn call(endpoint: rdma_tokio::Endpoint) -> Result<(), Box<dyn std::error::Error>> {
    /// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    ///
    /// let client: Client<_, String> = Client::builder(TokioExecutor::new()).build(endpoint.hyper_connector());
    /// let response = client.get("http://192.0.2.1:8080/".parse()?).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn hyper_connector(&self) -> HyperConnector {
        HyperConnector {
            endpoint: self.clone(),
            enforces_http: true,
        }
    }
}

impl HyperConnector {
    /// Whether every scheme but `http` is refused, which is the default because this connector
    /// encrypts nothing. Turn it off under a connector that adds TLS.
    #[must_use]
    pub fn enforce_http(mut self, is_enforced: bool) -> Self {
        self.enforces_http = is_enforced;
        self
    }
}

impl Service<Uri> for HyperConnector {
    type Response = TokioIo<ByteStream>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let this = self.clone();
        Box::pin(async move {
            if this.enforces_http && uri.scheme() != Some(&Scheme::HTTP) {
                return Err(Error::invalid(format!(
                    "cannot connect to {uri}: the scheme is not http, and this connector has no TLS"
                )));
            }
            let connection = this.endpoint.connect(host_and_port(&uri)?).await?;
            Ok(TokioIo::new(connection.into_stream()))
        })
    }
}

impl Connection for ByteStream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
