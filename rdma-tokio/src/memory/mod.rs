//! Registered memory that peers cannot reach.

mod budget;
mod global_send_queue;
mod pool;
mod registered_buf;
mod shelf;

pub(crate) use global_send_queue::{GlobalSendQueue, Turn, TurnTaker};
pub(crate) use pool::Pool;
pub use registered_buf::RegisteredBuf;
pub(crate) use shelf::{Lease, Shelf};
