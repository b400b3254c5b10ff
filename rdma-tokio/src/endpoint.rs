//! The entry point, and what its connections share.

use crate::{
    Config, Connection, Error, Listener, Requests, Result, Stats,
    adapter::{Adapter, NamedEvent},
    connection::Shared,
    manager,
    reactor::{Blocking, CmRouter},
};
use futures::Stream;
use parking_lot::Mutex;
use rdma_core::{DeviceEvent, Provider};
use slab::Slab;
use std::{
    collections::HashMap,
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};
use tokio::{
    net::ToSocketAddrs,
    runtime::Handle,
    sync::broadcast::{self, error::RecvError},
};
use tracing::{Instrument, Span};

const UNREAD_DEVICE_EVENTS: usize = 1024;

/// Listens and connects. It owns the devices, completion queues and registered memory that its
/// connections share, so a program usually has one.
///
/// Clones share all of that, and connections and listeners outlive the last clone. The endpoint's
/// tasks run on the runtime in which it was created.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_tokio::Result<()> {
/// use rdma_tokio::{Config, Endpoint};
///
/// let endpoint = Endpoint::new(Config::from_env()?)?;
/// let listener = endpoint.listen("0.0.0.0:0").await?;
/// let connection = endpoint.connect(listener.local_addr()).await?;
/// println!("connected through {}", connection.params().device());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Resources>);

pub(crate) struct Resources {
    pub config: Arc<Config>,
    pub blocking: Blocking,
    /// In order of preference; only the named device's if there is one.
    pub providers: Vec<Provider>,
    pub roster: Arc<Roster>,
    pub events: broadcast::Sender<NamedEvent>,
    pub span: Span,
    adapters: Mutex<HashMap<String, Arc<Adapter>>>,
    routers: Mutex<HashMap<String, Arc<CmRouter>>>,
}

impl Endpoint {
    /// Checks the settings, and opens the device if they name one.
    ///
    /// # Errors
    /// `InvalidInput` for a bad setting or outside a tokio runtime, `NotFound` for an unknown
    /// device, and `NetworkDown` if the device has no active port.
    ///
    /// # Panics
    /// Like tokio's own sockets, it needs a runtime with I/O and time enabled.
    pub fn new(config: Config) -> Result<Self> {
        config.validate()?;
        let runtime = Handle::try_current().map_err(|_| {
            Error::invalid(
                "an endpoint must be created inside a tokio runtime, as in #[tokio::main]",
            )
        })?;
        let device = config.device.as_deref();
        let resources = Resources {
            providers: device.map_or(Ok(Provider::all()), |name| {
                Provider::of_device(name).map(|one| vec![one])
            })?,
            span: tracing::info_span!("endpoint", device),
            blocking: Blocking::new(runtime),
            config: Arc::new(config),
            roster: Arc::default(),
            events: broadcast::Sender::new(UNREAD_DEVICE_EVENTS),
            adapters: Mutex::default(),
            routers: Mutex::default(),
        };
        if let Some(name) = &resources.config.device {
            let adapter = resources.adapter(name)?;
            let port = adapter.active_port(resources.config.port.map(|port| port as u8))?;
            adapter.configured_gid(port.number)?;
        }
        tracing::debug!(parent: &resources.span, config = ?resources.config, "created");
        Ok(Self(Arc::new(resources)))
    }

    /// Listens at the first of `address`'s addresses that works, on every device that serves it.
    /// Port 0 picks a free port. RDMA ports are apart from TCP's, except on iWARP.
    ///
    /// # Errors
    /// `AddrInUse`, or `AddrNotAvailable` if no device serves the address.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        Ok(Listener::start(self.listen_for_requests(address).await?))
    }

    /// Listens like [`listen`](Self::listen), but leaves it to the caller to accept or reject each
    /// request, before it has cost a queue pair or any buffers.
    ///
    /// # Errors
    /// As for `listen`.
    pub async fn listen_for_requests(&self, address: impl ToSocketAddrs) -> Result<Requests> {
        self.first_that_works(address, |address| Requests::bind(self.0.clone(), address))
            .await
    }

    /// Connects to the first of `address`'s addresses that answers.
    ///
    /// Unless the settings name a device, that is through the adapter that routes to the address,
    /// or through `shm` for an address of this host that no adapter serves.
    ///
    /// # Errors
    /// `ConnectionRefused` if nobody listens or the listener rejects, `AddrNotAvailable` if no
    /// device reaches the address, `InvalidData` if the peer speaks another protocol, and `TimedOut`
    /// after [`connect_timeout`](Config::connect_timeout).
    ///
    /// # Cancel safety
    /// Dropping the future abandons the attempt and frees what it took.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Connection> {
        self.connect_with(None, address, &[]).await
    }

    /// Connects from the local address `source`, which also chooses the device and the GID.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    ///
    /// # Cancel safety
    /// As for `connect`.
    pub async fn connect_from(
        &self,
        source: IpAddr,
        address: impl ToSocketAddrs,
    ) -> Result<Connection> {
        self.connect_with(Some(source), address, &[]).await
    }

    /// Connects, from `source` if given, and passes up to 32 bytes of `data` to the listener, which
    /// finds them in [`Request::data`](crate::Request::data) or [`Connection::peer_data`].
    ///
    /// # Errors
    /// As for [`connect`](Self::connect). [`Error::rejection`] has what a listener answered.
    ///
    /// # Cancel safety
    /// As for `connect`.
    pub async fn connect_with(
        &self,
        source: Option<IpAddr>,
        address: impl ToSocketAddrs,
        data: &[u8],
    ) -> Result<Connection> {
        self.first_that_works(address, |address| {
            manager::connect(&self.0, source, address, data)
        })
        .await
    }

    /// The counters of all connections, past and present, and of the shared queues and memory.
    pub fn stats(&self) -> Stats {
        let mut stats = self.0.roster.counters();
        let adapters: Vec<_> = self.0.adapters.lock().values().cloned().collect();
        stats.pinned_bytes = 0;
        for adapter in adapters {
            adapter.queues.add_stats(None, &mut stats);
            stats.pinned_bytes += adapter.pool.registered_bytes() as u64;
        }
        stats
    }

    /// The events of this endpoint's devices from now on, each with the device's name. A reader
    /// that falls 1024 events behind misses the oldest.
    ///
    /// # Errors
    /// If a device cannot be opened.
    pub async fn device_events(
        &self,
    ) -> Result<impl Stream<Item = (String, DeviceEvent)> + Send + Unpin + use<>> {
        let (resources, receiver) = (self.0.clone(), self.0.events.subscribe());
        let open_all = move || {
            let all = || {
                resources
                    .providers
                    .iter()
                    .flat_map(Provider::device_names)
                    .collect()
            };
            let names = resources
                .config
                .device
                .clone()
                .map_or_else(all, |name| vec![name]);
            names
                .iter()
                .try_for_each(|name| resources.adapter(name).map(drop))
        };
        self.0.blocking.run(open_all).await?;
        Ok(Box::pin(futures::stream::unfold(
            receiver,
            async |mut receiver| {
                loop {
                    match receiver.recv().await {
                        Ok(event) => return Some((event, receiver)),
                        Err(RecvError::Lagged(_)) => {}
                        Err(RecvError::Closed) => return None,
                    }
                }
            },
        )))
    }

    pub(crate) async fn first_that_works<T, F: Future<Output = Result<T>>>(
        &self,
        addresses: impl ToSocketAddrs,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T> {
        let found = tokio::net::lookup_host(addresses)
            .await
            .map(Vec::from_iter)
            .map_err(|cause| {
                Error::new(
                    cause.kind(),
                    format!("cannot resolve the address (host:port): {cause}"),
                )
            })?;
        let mut failure = Error::new(io::ErrorKind::InvalidInput, "the name has no address");
        for (index, address) in found.into_iter().enumerate() {
            match attempt(address).instrument(self.0.span.clone()).await {
                Ok(success) => return Ok(success),
                // A listener's own answer says more than the silence of the name's other addresses.
                Err(error) if error.rejection().is_some() => return Err(error),
                Err(error) if index > 0 && error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.0.config).finish()
    }
}

impl Resources {
    /// Opens a device at its first use, and again after it has failed. It can block.
    pub fn adapter(&self, name: &str) -> Result<Arc<Adapter>> {
        let usable = |adapter: &&Arc<Adapter>| !adapter.has_failed();
        if let Some(adapter) = self.adapters.lock().get(name).filter(usable) {
            return Ok(adapter.clone());
        }
        let opened = Adapter::open(
            name,
            self.config.clone(),
            self.blocking.clone(),
            self.events.clone(),
        );
        let opened = Arc::new(opened?);
        let mut adapters = self.adapters.lock();
        let adapter = adapters.get(name).filter(usable).unwrap_or(&opened).clone();
        let _replaced = adapters.insert(name.to_owned(), adapter.clone());
        drop(adapters);
        Ok(adapter)
    }

    /// Opens a provider's connection manager at its first use. It can block.
    pub fn router(&self, provider: &Provider) -> Result<Arc<CmRouter>> {
        let mut routers = self.routers.lock();
        if let Some(router) = routers
            .get(provider.name())
            .filter(|router| !router.has_failed())
        {
            return Ok(router.clone());
        }
        let router = CmRouter::start(self.blocking.runtime(), provider)?;
        routers.insert(provider.name().to_owned(), router.clone());
        Ok(router)
    }
}

/// An endpoint's connections, for its counters.
#[derive(Default)]
pub(crate) struct Roster(Mutex<(Slab<Arc<Shared>>, Stats)>);

impl Roster {
    pub fn enrol(&self, connection: Arc<Shared>) -> usize {
        self.0.lock().0.insert(connection)
    }

    pub fn strike(&self, key: usize) {
        let mut roster = self.0.lock();
        let connection = roster.0.remove(key);
        roster.1.add(&connection.counters());
        drop(roster);
    }

    fn counters(&self) -> Stats {
        let (present, past) = &*self.0.lock();
        let mut total = past.clone();
        present
            .iter()
            .for_each(|(_, connection)| total.add(&connection.counters()));
        Stats {
            connections: present.len() as u64,
            ..total
        }
    }
}
