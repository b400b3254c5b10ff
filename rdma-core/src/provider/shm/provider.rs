//! The entry point of one device, standard or made for a test.

use super::{
    cm::{CmChannel, is_local},
    device::Device,
    error::opaque_debug,
    fabric::ServiceThread,
    model::Model,
};
use crate::provider::{CmChannelOps, DeviceOps, ProviderOps};
use parking_lot::Mutex;
use std::{
    io,
    net::IpAddr,
    sync::{Arc, Weak},
};

pub struct Shm {
    pub model: Arc<Model>,
    pub thread: Mutex<Weak<ServiceThread>>,
}

opaque_debug!(Shm);

impl Shm {
    pub fn new(model: Model) -> Arc<Self> {
        Arc::new(Self {
            model: Arc::new(model),
            thread: Mutex::default(),
        })
    }

    /// The thread that all contexts and channels share, started if there is none.
    fn thread(&self) -> io::Result<Arc<ServiceThread>> {
        let mut current = self.thread.lock();
        if let Some(thread) = current.upgrade() {
            return Ok(thread);
        }
        let thread = Arc::new(ServiceThread::start(&self.model)?);
        *current = Arc::downgrade(&thread);
        Ok(thread)
    }
}

impl ProviderOps for Shm {
    fn name(&self) -> &str {
        &self.model.name
    }

    fn device_names(&self) -> Vec<String> {
        vec![self.model.name.clone()]
    }

    fn may_reach(&self, destination: IpAddr) -> bool {
        // If the host's addresses cannot be read, resolving the address says why.
        is_local(destination).unwrap_or(true)
    }

    fn open(&self, _name: &str) -> io::Result<Box<dyn DeviceOps>> {
        Ok(Box::new(Device::open(self.thread()?)?))
    }

    fn create_cm_channel(&self) -> io::Result<Box<dyn CmChannelOps>> {
        Ok(Box::new(CmChannel::new(self.thread()?)?))
    }
}
