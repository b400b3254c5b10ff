//! Reads a device's asynchronous events.

use super::source;
use crate::Result;
use rdma_core::{Device, DeviceEvent};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// Calls `handle` for each event until `stop` is cancelled. A device that can no longer be read
/// has been removed, which counts as fatal.
pub(crate) fn watch_device(
    runtime: &Handle,
    device: Device,
    stop: CancellationToken,
    handle: impl Fn(DeviceEvent) + Send + 'static,
) -> Result<()> {
    let source = source::register(runtime, device)?;
    runtime.spawn(stop.run_until_cancelled_owned(async move {
        loop {
            match source::next_event(&source, Device::next_event).await {
                Ok(event) => handle(event),
                Err(error) => {
                    tracing::debug!(%error, "a device gives no more events");
                    return handle(DeviceEvent::Fatal);
                }
            }
        }
    }));
    Ok(())
}
