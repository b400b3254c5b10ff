//! A peer whose process is killed is an error, never the end of the stream.

use crate::common::{bounded, config, endpoint};
use futures::{SinkExt, StreamExt};
use rdma_tokio::Connection;
use std::{io::ErrorKind, process::Stdio};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

const ADDRESS: &str = "SERVICES_TEST_ADDRESS";

#[tokio::test]
#[ignore = "the process that the other tests start and kill"]
async fn main() {
    let address = std::env::var(ADDRESS).unwrap();
    let connection = endpoint(config()).connect(address).await.unwrap();
    connection.send("last words").await.unwrap();
    bounded(connection.recv()).await.unwrap();
}

async fn connect_to_victim() -> (Connection, Child) {
    let listener = endpoint(config()).listen("0.0.0.0:0").await.unwrap();
    let victim = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", "crash::main"])
        .env(ADDRESS, listener.local_addr().to_string())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    (bounded(listener.accept()).await.unwrap(), victim)
}

#[tokio::test]
async fn every_later_read_and_write_fails() {
    let (connection, mut victim) = connect_to_victim().await;
    let mut stream = connection.into_stream();
    assert_eq!(bounded(stream.read_u8()).await.unwrap(), b'l');
    victim.kill().await.unwrap();

    let mut rest = Vec::new();
    let error = bounded(stream.read_to_end(&mut rest)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
    assert_eq!(rest, b"ast words");
    stream.read_u8().await.unwrap_err();
    stream.write(b"anyone?").await.unwrap_err();
    stream.shutdown().await.unwrap_err();
}

#[tokio::test]
async fn the_last_item_of_the_stream_is_the_error() {
    let (connection, mut victim) = connect_to_victim().await;
    let (mut sink, mut stream) = connection.into_split();
    assert_eq!(bounded(stream.next()).await.unwrap().unwrap(), "last words");
    victim.kill().await.unwrap();

    let error = bounded(stream.next()).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
    assert!(stream.next().await.is_none());
    sink.send("anyone?".into()).await.unwrap_err();
}
