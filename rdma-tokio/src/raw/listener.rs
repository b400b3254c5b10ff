//! Listening through rdma_cm, for requests of any protocol.

use super::Port;
use crate::{
    Endpoint, Requests, Result,
    manager::{Resources, check_user_data},
    reactor::{CmEvents, DropInBackground},
};
use rdma_core::{CmId, Offer};
use std::{fmt, future::poll_fn, net::SocketAddr, sync::Arc};
use tokio::net::ToSocketAddrs;

/// Takes rdma_cm requests from any program. Dropping it frees its port.
///
/// ```
/// use rdma_tokio::raw::{Kind, Listener, Port};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_tokio::Result<()> {
/// # let endpoint = rdma_tokio::Endpoint::new(Default::default())?;
/// let mut listener = Listener::bind(&endpoint, "127.0.0.1:0").await?;
/// let address = listener.local_addr();
/// let serve = async {
///     let request = listener.next().await?;
///     assert!(request.data().starts_with(b"hello"));
///     let server = request.port().await?.queue_pair(Kind::ReliableConnected).await?;
///     server.post_receive(server.port().buffer(4096).await?)?;
///     server.accept(request, b"welcome").await?;
///     Ok(server)
/// };
///
/// let port = Port::toward(&endpoint, address).await?;
/// let client = port.queue_pair(Kind::ReliableConnected).await?;
/// let (answer, _server) = tokio::try_join!(client.dial(address, b"hello"), serve)?;
/// assert!(answer.starts_with(b"welcome"));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Listener(Requests);

impl Listener {
    /// Listens as [`Endpoint::listen`] does, on every device that serves the address, but never
    /// on TCP.
    ///
    /// # Errors
    /// `AddrInUse`, or `AddrNotAvailable` if no device serves the address.
    pub async fn bind(endpoint: &Endpoint, address: impl ToSocketAddrs) -> Result<Self> {
        let bind = |address| Requests::bind(endpoint.0.clone(), address, false);
        endpoint.0.first_that_works(address, bind).await.map(Self)
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The next request. Those on a device or port that the settings rule out are rejected.
    ///
    /// # Errors
    /// If every device that it listened on is gone.
    ///
    /// # Cancel safety
    /// Dropping the future loses no request.
    pub async fn next(&mut self) -> Result<Request> {
        loop {
            let (id, events, offer) = poll_fn(|cx| self.0.poll_request(cx)).await?;
            let resources = self.0.resources.clone();
            let allowed = (id.device()).is_some_and(|(name, port)| resources.allows(&name, port));
            let request = Request {
                peer_addr: id.peer_addr().unwrap_or(self.local_addr()),
                pending: resources.blocking.guard((id, events)),
                offer,
                resources,
            };
            if allowed {
                return Ok(request);
            }
        }
    }
}

/// A peer's request, for [`QueuePair::accept`](super::QueuePair::accept). Dropping it rejects it.
pub struct Request {
    pub(super) pending: DropInBackground<(CmId, CmEvents)>,
    pub(super) offer: Offer,
    peer_addr: SocketAddr,
    resources: Arc<Resources>,
}

impl Request {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// The peer's private data, which InfiniBand and RoCE pad with zeros.
    pub fn data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// The port on which it arrived, where the queue pair that accepts it must be.
    ///
    /// # Errors
    /// As for [`Port::open`].
    pub async fn port(&self) -> Result<Port> {
        let (id, resources) = (&self.pending.0, self.resources.clone());
        let (name, number) = id.device().unwrap_or_default();
        let source = id.local_addr().map(|source| source.ip());
        let open = move || Port::new(resources.clone(), resources.adapter(&name)?, number, source);
        self.resources.blocking.run(open).await
    }

    /// Turns it down, with up to 148 bytes of private `data`.
    ///
    /// # Errors
    /// `InvalidInput` for too much data; the request is then rejected without it.
    pub async fn reject(self, data: &[u8]) -> Result<()> {
        check_user_data(data, CmId::MAX_REJECT_DATA)?;
        let (pending, data) = (self.pending, data.to_vec());
        let reject = move || Ok(pending.into_inner().0.reject(&data)?);
        self.resources.blocking.run(reject).await
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("peer_addr", &self.peer_addr)
            .finish_non_exhaustive()
    }
}
