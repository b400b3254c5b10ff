//! Completion queues, and the channels on which programs wait for them.

mod channel;
mod events;
mod queue;
mod scan;

pub use channel::CompletionChannel;
pub use queue::{CompletionQueue, Cq};
pub use scan::{DoorbellSlot, Polled, TURN};
