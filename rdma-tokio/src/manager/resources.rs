//! What the connections, listeners and raw queue pairs of one endpoint share.

use crate::{
    Config, Error, Result,
    adapter::{Adapter, NamedEvent},
    link::Counters,
    memory::Backings,
    protocol::handshake::Refusal,
    reactor::{Blocking, CmRouter},
};
use parking_lot::Mutex;
use rdma_core::Provider;
use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};
use tokio::{net::ToSocketAddrs, runtime::Handle, sync::broadcast};
use tracing::{Instrument, Span};

const UNREAD_DEVICE_EVENTS: usize = 1024;

pub(crate) struct Resources {
    pub config: Arc<Config>,
    pub blocking: Blocking,
    pub counters: Arc<Counters>,
    pub backings: Arc<Backings>,
    pub events: broadcast::Sender<NamedEvent>,
    pub span: Span,
    providers: OnceLock<Vec<Provider>>,
    adapters: Mutex<HashMap<String, Arc<Adapter>>>,
    routers: Mutex<HashMap<String, Arc<CmRouter>>>,
}

impl Resources {
    /// It blocks only if the settings name a device, which it then opens and checks.
    pub fn new(config: Config, runtime: Handle) -> Result<Self> {
        let resources = Self {
            span: tracing::info_span!("endpoint", device = config.device.as_deref()),
            blocking: Blocking::new(runtime),
            config: Arc::new(config),
            counters: Arc::default(),
            backings: Arc::default(),
            events: broadcast::Sender::new(UNREAD_DEVICE_EVENTS),
            providers: OnceLock::new(),
            adapters: Mutex::default(),
            routers: Mutex::default(),
        };
        if let Some(name) = &resources.config.device {
            let adapter = resources.adapter(name)?;
            resources
                .providers
                .get_or_init(|| vec![adapter.device().provider().clone()]);
            let port = adapter.active_port(resources.config.port.map(|port| port as u8))?;
            adapter.configured_gid(port.number)?;
        }
        Ok(resources)
    }

    /// In order of preference; only the named device's if there is one. It can block.
    pub fn providers(&self) -> &[Provider] {
        self.providers.get_or_init(Provider::all)
    }

    /// The devices that the settings allow. It can block.
    pub fn device_names(&self) -> Vec<String> {
        match &self.config.device {
            Some(name) => vec![name.clone()],
            None => self
                .providers()
                .iter()
                .flat_map(Provider::device_names)
                .collect(),
        }
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        self.config
            .device
            .as_ref()
            .is_none_or(|name| name == device)
            && self.config.port.is_none_or(|number| number == port.into())
    }

    /// The devices that have been opened.
    pub fn adapters(&self) -> Vec<Arc<Adapter>> {
        self.adapters.lock().values().cloned().collect()
    }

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
            self.backings.clone(),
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
        let router = CmRouter::start(self.blocking.runtime(), provider, Refusal::Busy.encode(&[]))?;
        routers.insert(provider.name().to_owned(), router.clone());
        Ok(router)
    }

    /// Tries each of the addresses in turn.
    pub async fn first_that_works<T, F: Future<Output = Result<T>>>(
        &self,
        addresses: impl ToSocketAddrs,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T> {
        let found = tokio::net::lookup_host(addresses)
            .await
            .map(Vec::from_iter)
            .map_err(|cause| Error::io("resolve the address (host:port)", cause))?;
        let mut failure = Error::new(io::ErrorKind::InvalidInput, "the name has no address");
        for (index, address) in found.into_iter().enumerate() {
            match attempt(address).instrument(self.span.clone()).await {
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
