//! What the topics of this test binary share.

pub use crate::common::*;
pub use rdma_core::testing::{Object, Profile, TestDevice};
pub use rdma_tokio::*;
pub use std::{io::ErrorKind, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use rdma_core::{DeviceAttributes, Transport};
use std::{fmt::Debug, process::Command};

/// How long a test watches for something that must not happen.
pub const A_WHILE: Duration = Duration::from_millis(100);

pub fn attributes() -> DeviceAttributes {
    attributes_of(&device())
}

pub fn is_iwarp() -> bool {
    attributes().transport == Transport::Iwarp
}

pub fn mtu(bytes: u32) -> Mtu {
    Mtu::try_from(bytes).unwrap()
}

/// The usual settings, on a test device.
pub fn on(device: &TestDevice) -> Config {
    config().device(device.name())
}

/// Makes the queues fill after a few kilobytes.
pub fn tight(config: Config) -> Config {
    config.buffer_size(256).send_depth(2).recv_depth(2)
}

pub async fn pair_of(config: Config) -> (Connection, Connection) {
    pair_with(config.clone(), config).await
}

pub async fn pairs(
    client: &Endpoint,
    server: &Endpoint,
    count: usize,
) -> Vec<(Connection, Connection)> {
    let listener = server.listen("0.0.0.0:0").await.unwrap();
    let mut pairs = Vec::new();
    for _ in 0..count {
        let connected = ok(client.connect(listener.local_addr())).await;
        pairs.push((connected, ok(listener.accept()).await));
    }
    pairs
}

pub async fn ok<T, E: Debug>(future: impl Future<Output = Result<T, E>>) -> T {
    bounded(future).await.unwrap()
}

/// Checks the kind of the error, and that its message has all of `words`.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome.map_err(Into::into) else {
        panic!("it succeeded, and should have failed with {kind:?}");
    };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Polls once, whatever is left of the task's budget.
pub fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    tokio::task::unconstrained(future).now_or_never()
}

pub async fn stays_pending(future: impl Future) -> bool {
    tokio::time::timeout(A_WHILE, future).await.is_err()
}

/// Receives messages made by [`pattern`] with their index as the seed.
pub async fn expect_all(connection: &Connection, lengths: impl IntoIterator<Item = usize>) {
    for (index, length) in lengths.into_iter().enumerate() {
        let message = ok(connection.recv()).await.expect("the stream ended");
        assert_eq!(message.len(), length, "the length of message {index}");
        assert!(message == pattern(length, index), "message {index} changed");
    }
}

/// Feeds messages of these lengths, and checks that they arrive.
pub async fn transfer(from: &Connection, to: &Connection, lengths: &[usize]) {
    let send = async {
        for (index, &length) in lengths.iter().enumerate() {
            ok(from.feed(pattern(length, index))).await;
        }
        ok(from.flush()).await;
    };
    tokio::join!(send, expect_all(to, lengths.iter().copied()));
}

pub async fn transfer_both_ways((one, other): &(Connection, Connection), lengths: &[usize]) {
    tokio::join!(transfer(one, other, lengths), transfer(other, one, lengths));
}

/// Feeds a peer that does not read until no more is admitted, and gives the number of messages.
pub async fn fill(connection: &Connection, length: usize) -> usize {
    for index in 0..10_000 {
        let feed = connection.feed(pattern(length, index));
        match tokio::time::timeout(A_WHILE, feed).await {
            Ok(fed) => fed.unwrap(),
            Err(_) => return index,
        }
    }
    panic!("a peer that does not read does not hold its sender back");
}

/// The error that follows the messages that have arrived.
pub async fn failure_of(connection: &Connection) -> Result<()> {
    while bounded(connection.recv()).await?.is_some() {}
    Ok(())
}

/// Changes the virtual machine's network.
pub fn ip(arguments: &str) {
    assert!(in_vm());
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.unwrap().success(), "ip {arguments}");
}

/// Has every connection stream frames of 256 bytes until each has moved `mean` of them on average.
pub async fn assert_fair_shares(pairs: Vec<(Connection, Connection)>, mean: usize) {
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let (mut counts, mut tasks) = (vec![0; pairs.len()], tokio::task::JoinSet::new());
    for (index, (sender, receiver)) in pairs.into_iter().enumerate() {
        let (arrived, frame) = (arrived.clone(), pattern(256, index));
        tasks.spawn(async move { while sender.feed(frame.clone()).await.is_ok() {} });
        tasks.spawn(async move {
            while let Ok(Some(_)) = receiver.recv().await {
                arrived.send(index).unwrap();
            }
        });
    }
    // Waking an idle connection takes another thread on shm, so counting starts once all are busy.
    let start = async {
        while counts.iter().any(|&count| count < 4) {
            counts[arrivals.recv().await.unwrap()] += 1;
        }
    };
    bounded(start).await;
    counts.fill(0);
    for _ in 0..mean * counts.len() {
        counts[bounded(arrivals.recv()).await.unwrap()] += 1;
    }
    tasks.shutdown().await;
    assert!(counts.iter().all(|&count| count >= mean / 2), "{counts:?}");
}

/// Runs the calling test again in a process of its own, with these variables. There it runs `body`
/// with debug logs and gives `None`; here it gives all that was printed.
pub fn output_of(variables: &[(&str, &str)], body: impl AsyncFnOnce()) -> Option<String> {
    const CHILD: &str = "RDMA_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        let logs = tracing_subscriber::fmt().with_ansi(false);
        logs.with_max_level(tracing::Level::DEBUG).init();
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(body());
        return None;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--nocapture",
            "--include-ignored",
            "--exact",
            std::thread::current().name().unwrap(),
        ])
        .envs(variables.iter().copied().chain([(CHILD, "1")]))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}"
    );
    Some(text)
}

#[track_caller]
pub fn assert_line(text: &str, words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(text.lines().any(has_all), "no line has {words:?}:\n{text}");
}
