//! RDMA verbs and connection management, with no async runtime.
//!
//! Two providers stand behind one set of objects: the system's libibverbs and librdmacm, loaded at
//! run time, and `shm`, an embedded device for processes on one host. Children keep their parents
//! alive, so objects may be dropped in any order. Every descriptor is non-blocking and
//! close-on-exec. Only posting is `unsafe`, because the device uses the buffers after the call.
//!
//! Services use the `rdma-tokio` crate, which makes posting safe and awaitable.

mod address;
mod cm;
mod completion;
mod completion_queue;
mod device;
mod error;
mod memory;
mod port;
mod protection_domain;
mod provider;
mod queue_pair;
mod request;
mod shared_receive_queue;

pub use address::{AddressHandle, Route};
pub use cm::{CmChannel, CmEvent, CmEventKind, CmId, Offer, Rejection};
pub use completion::{Completion, Status};
pub use completion_queue::{CompletionChannel, CompletionQueue};
pub use device::{Device, DeviceAttributes, DeviceEvent, Transport};
pub use error::{Error, Result};
pub use memory::{Access, MemoryRegion, MemoryWindow, pinned_bytes};
pub use port::{Gid, GidEntry, GidType, LinkLayer, Mtu, PortAttributes, PortState};
pub use protection_domain::ProtectionDomain;
pub use provider::Provider;
pub use queue_pair::{Capacity, LinkSettings, Peer, QueuePair, QueuePairType};
pub use request::{Operation, PostError, ReceiveRequest, RemoteAddress, Segment, SendRequest};
pub use shared_receive_queue::SharedReceiveQueue;

#[cfg(feature = "__testing")]
#[doc(hidden)]
pub use provider::shm::testing;
