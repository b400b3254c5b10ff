use crate::{Device, Result, provider::DomainOps};
use std::sync::Arc;

/// The scope in which memory keys are valid for queue pairs.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    ops: Box<dyn DomainOps>,
    device: Device,
}

impl ProtectionDomain {
    /// Allocates a domain.
    pub fn new(device: &Device) -> Result<Self> {
        let ops = device.ops().create_domain();
        let ops = ops.map_err(device.failed("allocate a protection domain"))?;
        let device = device.clone();
        Ok(Self(Arc::new(Inner { ops, device })))
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn ops(&self) -> &dyn DomainOps {
        &*self.0.ops
    }
}
