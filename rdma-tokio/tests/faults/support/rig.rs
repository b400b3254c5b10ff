use super::*;
use rdma_core::testing::{Profile, TestDevice};

/// Two `shm` devices with faults on demand, which no other test reaches, and an endpoint on each.
pub struct Rig {
    pub near: Endpoint,
    pub far: Endpoint,
    pub near_device: TestDevice,
    pub far_device: TestDevice,
}

impl Rig {
    pub fn new(config: Config) -> Self {
        Self::like(Profile::new, config)
    }

    pub fn like(profile: impl Fn() -> Profile, config: Config) -> Self {
        let near_device = profile().install();
        let far_device = profile().beside(&near_device).install();
        Self {
            near: endpoint(config.clone().device(near_device.name())),
            far: endpoint(config.device(far_device.name())),
            near_device,
            far_device,
        }
    }

    /// The near end and the far one, with nothing left in flight.
    pub async fn pair(&self) -> (Arc<Connection>, Arc<Connection>) {
        let (near, far) = connect(&self.near, &self.far).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        (Arc::new(near), Arc::new(far))
    }

    /// The number of the near device's latest queue pair.
    pub fn near_queue_pair(&self) -> u32 {
        *self.near_device.queue_pairs().last().unwrap()
    }
}
