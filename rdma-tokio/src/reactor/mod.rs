//! Completion channels, connection manager events and device events as tokio I/O sources.

mod blocking;
mod cm;
mod device_events;
mod driver;
#[cfg(all(test, rdma_loom))]
mod loom_models;
mod queue;
mod queue_pool;
mod slots;
mod source;
mod spin;
mod surroundings;
mod wait_list;

pub(crate) use blocking::{Blocking, DropInBackground};
pub(crate) use cm::{CmEvents, CmRouter, CmStep};
pub(crate) use device_events::watch_device;
pub(crate) use queue::{Handler, SharedQueue};
pub(crate) use queue_pool::{QueuePool, Reservation};
pub(crate) use slots::{Slot, tag_of};
pub(crate) use wait_list::{Ticket, WaitList, Wakeups};
