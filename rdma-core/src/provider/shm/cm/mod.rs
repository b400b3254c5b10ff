//! The connection manager: InfiniBand's three-way handshake, between addresses of this host.

mod channel;
mod handle;
mod handshake;
mod host;
mod id;
mod listener;

pub use channel::CmChannel;
pub use host::is_local;
