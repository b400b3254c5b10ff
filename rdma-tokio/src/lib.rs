//! Async RDMA for tokio.
//!
//! An [`Endpoint`] listens and connects, and a [`Connection`] carries messages whose `send` and
//! `recv` resolve from the device's completions. It runs on InfiniBand, RoCE and iWARP adapters,
//! and between the processes of one host on an embedded shared-memory device, `shm`, which needs no
//! hardware and no set-up.
//!
//! ```
//! use rdma_tokio::{Config, Endpoint};
//!
//! #[tokio::main]
//! async fn main() -> rdma_tokio::Result<()> {
//!     let endpoint = Endpoint::new(Config::from_env()?)?;
//!     let listener = endpoint.listen("0.0.0.0:0").await?;
//!     let client = endpoint.connect(listener.local_addr()).await?;
//!     let server = listener.accept().await?;
//!
//!     client.send("ping").await?;
//!     assert_eq!(server.recv().await?, Some("ping".into()));
//!     client.close().await
//! }
//! ```

mod adapter;
mod config;
mod connection;
mod endpoint;
mod error;
mod frameworks;
mod manager;
mod memory;
mod protocol;
pub mod raw;
mod reactor;
mod stats;

pub use bytes::Bytes;
pub use config::{Config, WaitMode};
pub use connection::{ByteStream, Connection, Grant, Params, RecvHalf, Rights, SendHalf, Token};
pub use endpoint::Endpoint;
pub use error::{BufferError, Error, Result};
pub use manager::{Listener, Request, Requests};
pub use memory::RegisteredBuf;
#[cfg(feature = "__fuzzing")]
#[doc(hidden)]
pub use protocol::fuzzing;
pub use rdma_core::{Capacity, DeviceEvent, Mtu};
pub use stats::Stats;
