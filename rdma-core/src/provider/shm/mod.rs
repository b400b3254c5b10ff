//! The embedded device: verbs between processes of one host, over shared memory.
//!
//! Each connected queue pair writes one [`outlet`], which holds its [`ring`]s, and reads its
//! peer's. A [`doorbell`] tells a completion queue which rings to look at and wakes its sleeper.
//! Everything else travels as a [`message`] over a [`link`] to the [`service`] thread of the peer's
//! [`node`]. Whatever comes from another process is copied first and checked afterwards.
//!
//! Locks nest in this order: connection manager id, a completion queue's scan, queue pair, the rest.

mod channel;
mod cm;
mod completion_queue;
mod device;
mod doorbell;
mod faults;
mod keys;
mod link;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod mailbox;
mod mapping;
mod message;
mod model;
mod node;
mod outlet;
mod qp;
mod record;
mod ring;
mod scan;
mod service;
mod shared_queue;
mod socket;
mod sync;
#[cfg(feature = "__testing")]
pub mod testing;

use super::{CmChannelOps, DeviceOps, ProviderOps};
use model::Model;
use std::{
    io,
    net::IpAddr,
    sync::{Arc, LazyLock},
};

pub(super) fn provider() -> Arc<dyn ProviderOps> {
    static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| Arc::new(Model::standard()));
    Arc::new(Shm(MODEL.clone()))
}

#[derive(Debug)]
struct Shm(Arc<Model>);

impl ProviderOps for Shm {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn device_names(&self) -> Vec<String> {
        vec![self.0.name.clone()]
    }

    fn may_reach(&self, destination: IpAddr) -> bool {
        // If the host's addresses cannot be read, resolving the address says why.
        cm::is_local(destination).unwrap_or(true)
    }

    fn open(&self, _name: &str) -> io::Result<Box<dyn DeviceOps>> {
        Ok(Box::new(device::Device::open(&self.0)?))
    }

    fn create_cm_channel(&self) -> io::Result<Box<dyn CmChannelOps>> {
        Ok(Box::new(cm::Channel::new(&self.0)?))
    }
}

/// The peer broke the rules of the shared memory or of the control messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Violation(&'static str);

impl From<Violation> for io::Error {
    fn from(violation: Violation) -> Self {
        let reason = format!("the peer process sent {}", violation.0);
        Self::new(io::ErrorKind::InvalidData, reason)
    }
}

fn unsupported(what: &str) -> io::Error {
    let reason = format!("the device has no {what}");
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

/// Implements `Debug` with the name alone, for objects whose fields lead to the whole device.
macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
use opaque_debug;
