//! The providers, and the private interface that both implement.

mod ops;
pub(crate) mod shm;
mod verbs;

pub(crate) use ops::*;
pub use verbs::{Overrides, Workaround};

use crate::{Error, Result};
use std::{
    io,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// A source of devices and of their connection manager.
#[derive(Clone, Debug)]
pub struct Provider(pub(crate) Arc<dyn ProviderOps>);

impl Provider {
    /// The providers that work on this host, in order of preference.
    pub fn all() -> Vec<Self> {
        Self::verbs()
            .into_iter()
            .chain([Self(shm::provider())])
            .collect()
    }

    /// libibverbs and librdmacm. The error says what is missing: a library, or kernel support.
    pub fn verbs() -> Result<Self> {
        verbs::provider()
            .map(Self)
            .map_err(|cause| Error::new("use RDMA adapters", cause))
    }

    /// The provider of the device with this name, whatever its case. The error for an unknown name
    /// lists the valid ones.
    pub fn of_device(name: &str) -> Result<Self> {
        Self::find(name).map(|(provider, _)| provider)
    }

    /// Gives the device's own spelling too. Of names that differ only in case, the exact one wins.
    pub(crate) fn search(name: &str) -> Option<(Self, String)> {
        #[cfg(feature = "__testing")]
        if let Some(provider) = shm::testing::provider_of(name) {
            return Some((Self(provider), name.to_owned()));
        }
        let devices = Self::all().into_iter().flat_map(|provider| {
            let names = provider.device_names().into_iter();
            names.map(move |own| (provider.clone(), own))
        });
        devices
            .filter(|(_, own)| own.eq_ignore_ascii_case(name))
            .min_by_key(|(_, own)| own != name)
    }

    pub(crate) fn find(name: &str) -> Result<(Self, String)> {
        Self::search(name).ok_or_else(|| {
            let mut reason = format!(
                "no such device; this host has {}",
                crate::Device::names().join(", ")
            );
            if let Err(missing) = Self::verbs() {
                reason += &format!(" ({missing})");
            }
            let cause = io::Error::new(io::ErrorKind::NotFound, reason);
            Error::new(format_args!("open device {name:?}"), cause)
        })
    }

    /// Tells providers apart: `verbs` or `shm`.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The names of its devices.
    pub fn device_names(&self) -> Vec<String> {
        self.0.device_names()
    }

    /// Whether a connection to `destination` could go through this provider. Adapters do not
    /// serve loopback or unspecified addresses, and `shm` serves only those of this host.
    pub fn may_reach(&self, destination: IpAddr) -> bool {
        self.0.may_reach(destination)
    }
}

/// A number that names one object in events and is never reused, as addresses and handles are.
pub(crate) fn next_object_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
