//! What these tests share.

pub use crate::common::{bounded, config, device, endpoint, eventually, pattern};
pub use rdma_core::testing::{Object, Profile, TestDevice};
pub use rdma_tokio::{Config, Endpoint, Error, Mtu, RegisteredBuf, Rights, raw::*};
pub use std::{io::ErrorKind, time::Duration};

use bytes::BufMut;
use std::fmt::Debug;

pub const RC: Kind = Kind::ReliableConnected;
pub const UC: Kind = Kind::UnreliableConnected;
pub const UD: Kind = Kind::UnreliableDatagram {
    queue_key: QUEUE_KEY,
};
pub const QUEUE_KEY: u32 = 0x1234;
pub const SEND: Operation = Operation::Send { immediate: None };

/// Soft-iWARP has no UC, UD, immediate data or atomics, and connects only through rdma_cm.
pub fn is_iwarp() -> bool {
    device().starts_with("siw")
}

pub fn on(device: &TestDevice) -> Config {
    config().device(device.name())
}

pub async fn open(config: Config) -> Port {
    Port::open(&endpoint(config)).await.unwrap()
}

pub async fn filled(port: &Port, bytes: &[u8]) -> RegisteredBuf {
    let mut buffer = port.buffer(bytes.len()).await.unwrap();
    buffer.put_slice(bytes);
    buffer
}

pub async fn buffers(port: &Port, capacities: &[usize]) -> Buffers {
    let mut buffers = Buffers::new();
    for &capacity in capacities {
        buffers.push(port.buffer(capacity).await.unwrap());
    }
    buffers
}

pub fn contents(buffers: &[RegisteredBuf]) -> Vec<u8> {
    buffers.iter().flat_map(|buffer| buffer.to_vec()).collect()
}

pub async fn post_receive(queue_pair: &QueuePair, capacity: usize) {
    let buffer = queue_pair.port().buffer(capacity).await.unwrap();
    queue_pair.post_receive(buffer).unwrap();
}

pub async fn run(
    queue_pair: &QueuePair,
    operation: Operation<'_>,
    buffers: impl Into<Buffers>,
) -> Result<Buffers, rdma_tokio::BufferError<Buffers>> {
    bounded(async { queue_pair.post(operation, buffers).await?.await }).await
}

pub async fn send(queue_pair: &QueuePair, message: &[u8]) {
    let buffer = filled(queue_pair.port(), message).await;
    bounded(queue_pair.send(buffer)).await.unwrap();
}

pub async fn recv(queue_pair: &QueuePair) -> Vec<u8> {
    contents(&bounded(queue_pair.recv()).await.unwrap().buffers)
}

/// Checks that a message gets from one to the other.
pub async fn assert_carries(from: &QueuePair, to: &QueuePair, length: usize) {
    let message = pattern(length, length);
    post_receive(to, length).await;
    send(from, &message).await;
    assert!(recv(to).await == message);
}

/// Two queue pairs that have exchanged addresses.
pub async fn exchanged(port: &Port, kind: Kind) -> (QueuePair, QueuePair) {
    let near = port.queue_pair(kind).await.unwrap();
    let far = port.queue_pair(kind).await.unwrap();
    near.connect(far.address()).await.unwrap();
    far.connect(near.address()).await.unwrap();
    (near, far)
}

/// One port, and a listener on it, since every device connects through rdma_cm.
pub struct Host {
    pub endpoint: Endpoint,
    pub port: Port,
    pub listener: Listener,
}

impl Host {
    pub async fn new(config: Config) -> Self {
        let endpoint = endpoint(config);
        Self {
            port: Port::open(&endpoint).await.unwrap(),
            listener: Listener::bind(&endpoint, "0.0.0.0:0").await.unwrap(),
            endpoint,
        }
    }

    /// A new client of `server`.
    pub async fn client_of(&mut self, server: &QueuePair) -> QueuePair {
        let client = self.port.queue_pair(RC).await.unwrap();
        let dial = client.dial(self.listener.local_addr(), b"");
        let accept = async { server.accept(self.listener.next().await?, b"").await };
        let both = bounded(async { tokio::try_join!(dial, accept) });
        both.await.unwrap();
        client
    }

    /// A client and its server.
    pub async fn pair(&mut self) -> (QueuePair, QueuePair) {
        let server = self.port.queue_pair(RC).await.unwrap();
        (self.client_of(&server).await, server)
    }
}

pub async fn pair(config: Config) -> (QueuePair, QueuePair) {
    Host::new(config).await.pair().await
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, part: &str) {
    let error = outcome.map_err(Into::into).unwrap_err();
    let is_expected = error.kind() == kind && error.to_string().contains(part);
    assert!(is_expected, "expected {kind:?} with '{part}': {error:?}");
}

/// Fails if `future` resolves soon.
pub async fn assert_waits(future: impl Future) {
    let outcome = tokio::time::timeout(Duration::from_millis(50), future).await;
    assert!(outcome.is_err(), "it did not wait");
}
