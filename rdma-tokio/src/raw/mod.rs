//! Awaitable queue pairs that add nothing to the wire, for speaking an existing protocol.
//!
//! They share an [`Endpoint`](crate::Endpoint)'s reactor, completion queues, memory and settings,
//! but have none of a [`Connection`](crate::Connection)'s negotiation, flow control or keepalive.
//! Both ends must agree on the MTU, and a receive must be posted before its message comes.
//!
//! Open a [`Port`], create a [`QueuePair`] on it, post receives, and connect it: by exchanging
//! [`Address`]es, or through rdma_cm with [`QueuePair::dial`] and a [`Listener`].
//!
//! [`QueuePair::send`] sends a message, and [`QueuePair::post`] takes any [`Operation`]. Peers READ
//! and WRITE a [`Region`], datagrams go to a [`Destination`], and a [`SharedReceiveQueue`] holds
//! the receives of many queue pairs.
//!
//! Every request takes its buffers and gives them back, inside the error if it fails. Several
//! buffers in one request are gathered or scattered. Nobody else can touch them in between, so
//! dropping or forgetting any future is safe.
//!
//! ```
//! use bytes::BufMut;
//! use rdma_tokio::{Config, Endpoint, raw::{Kind, Port}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> rdma_tokio::Result<()> {
//! let endpoint = Endpoint::new(Config::default().device("shm"))?;
//! let port = Port::open(&endpoint).await?;
//! let near = port.queue_pair(Kind::ReliableConnected).await?;
//! let far = port.queue_pair(Kind::ReliableConnected).await?;
//! far.post_receive(port.buffer(64).await?)?;
//! near.connect(far.address()).await?;
//! far.connect(near.address()).await?;
//!
//! let mut message = port.buffer(64).await?;
//! message.put_slice(b"ping");
//! near.send(message).await?;
//! assert_eq!(&far.recv().await?.buffers[0][..], b"ping");
//! # Ok(())
//! # }
//! ```

mod address;
mod buffers;
mod connect;
mod lifetime;
mod listener;
mod operation;
mod port;
mod queue_pair;
mod receives;
mod region;
mod sends;
mod shared;
mod shared_receive_queue;

pub use address::{Address, Destination};
pub use listener::{Listener, Request};
pub use operation::{Operation, Posted};
pub use port::Port;
pub use queue_pair::{Kind, Params, QueuePair};
pub use rdma_core::{GidType, RemoteAddress};
pub use receives::Received;
pub use region::Region;
pub use shared_receive_queue::SharedReceiveQueue;

/// The bytes that precede every datagram in its receive, for a global route header.
pub const GRH_LENGTH: usize = 40;

/// The buffers of one request, in order. A single buffer converts with `into`.
pub type Buffers = Vec<crate::RegisteredBuf>;

/// The outcome of a call whose failure hands buffers back.
type Returning<T> = Result<T, crate::BufferError<Buffers>>;
