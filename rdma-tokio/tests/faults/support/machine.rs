//! Turns at the machine's devices, since some tests take them away.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static DEVICES: RwLock<()> = RwLock::const_new(());

pub fn is_virtual() -> bool {
    std::env::var_os("RDMA_TEST_VM").is_some()
}

/// Every test that uses the device under test holds this.
pub async fn share() -> RwLockReadGuard<'static, ()> {
    DEVICES.read().await
}

/// For a test that changes the link or the devices.
pub async fn take_over() -> RwLockWriteGuard<'static, ()> {
    DEVICES.write().await
}
