//! `into_stream`: tokio's I/O traits.

use crate::common::{bounded, config, pair, pair_with, pattern};
use futures::{FutureExt, SinkExt, StreamExt};
use rdma_tokio::{ByteStream, Config};
use std::{
    io::{ErrorKind, IoSlice},
    time::Duration,
};
use tokio::{
    io::{self, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

pub async fn streams() -> (ByteStream, ByteStream) {
    let (client, server) = pair().await;
    (client.into_stream(), server.into_stream())
}

/// Sends back what it reads, and then the end.
pub async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = io::split(stream);
    io::copy(&mut reader, &mut writer).await.unwrap();
    writer.shutdown().await.unwrap();
}

/// Writes in one task while reading in another, and expects the same bytes.
pub async fn check_echo(stream: impl AsyncRead + AsyncWrite + Send + 'static, length: usize) {
    let (mut reader, mut writer) = io::split(stream);
    let writing = tokio::spawn(async move {
        writer.write_all(&pattern(length, 7)).await.unwrap();
        writer.shutdown().await.unwrap();
    });
    let mut echoed = Vec::new();
    bounded(reader.read_to_end(&mut echoed)).await.unwrap();
    assert!(echoed == pattern(length, 7));
    bounded(writing).await.unwrap();
}

fn shallow() -> Config {
    config().send_depth(1).recv_depth(1).buffer_size(1024)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reader_and_a_writer_wait_in_different_tasks() {
    let (client, server) = pair_with(shallow(), shallow()).await;
    let server = tokio::spawn(echo(server.into_stream()));
    check_echo(client.into_stream(), 100_000).await;
    bounded(server).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn copy_bidirectional_proxies_bytes_and_both_ends() {
    const LENGTH: usize = 2 << 20;
    let ((client, mut front), (mut back, server)) = (streams().await, streams().await);
    let proxy = tokio::spawn(async move { io::copy_bidirectional(&mut front, &mut back).await });
    let server = tokio::spawn(echo(server));
    check_echo(client, LENGTH).await;
    let copied = bounded(proxy).await.unwrap().unwrap();
    assert_eq!(copied, (LENGTH as u64, LENGTH as u64));
    bounded(server).await.unwrap();
}

#[tokio::test]
async fn a_codec_finds_its_frames() {
    let (client, server) = streams().await;
    let server = tokio::spawn(echo(server));
    let mut framed = Framed::new(client, LengthDelimitedCodec::new());
    for length in [0, 1, 5000, 300_000] {
        bounded(framed.send(pattern(length, 1))).await.unwrap();
        assert!(bounded(framed.next()).await.unwrap().unwrap() == pattern(length, 1));
    }
    bounded(framed.get_mut().shutdown()).await.unwrap();
    assert!(bounded(framed.next()).await.is_none());
    bounded(server).await.unwrap();
}

#[tokio::test]
async fn shutdown_ends_only_the_writing() {
    let (mut client, mut server) = streams().await;
    client.write_all(b"question").await.unwrap();
    bounded(client.shutdown()).await.unwrap();
    let late = client.write(b"more").await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::BrokenPipe);

    let mut text = String::new();
    bounded(server.read_to_string(&mut text)).await.unwrap();
    server.write_all(b" and answer").await.unwrap();
    drop(server);
    bounded(client.read_to_string(&mut text)).await.unwrap();
    assert_eq!(text, "question and answer");
}

#[tokio::test]
async fn empty_messages_are_not_the_end_and_lines_cross_messages() {
    let (client, server) = pair().await;
    for message in ["", "on", "", "", "e\ntw", "o\n", "", "thr", "", "ee", ""] {
        bounded(client.send(message)).await.unwrap();
    }
    bounded(client.close()).await.unwrap();
    let (mut server, mut text) = (server.into_stream(), String::new());
    for expected in ["one\n", "one\ntwo\n"] {
        bounded(server.read_line(&mut text)).await.unwrap();
        assert_eq!(text, expected);
    }
    bounded(server.read_to_string(&mut text)).await.unwrap();
    assert_eq!(text, "one\ntwo\nthree");
}

#[tokio::test]
async fn a_vectored_write_is_one_message_within_the_limit() {
    let (client, server) = pair_with(config(), config().max_message_size(8)).await;
    let mut client = client.into_stream();
    assert!(client.is_write_vectored());
    assert_eq!(client.write(b"").await.unwrap(), 0);
    let slices = [&b"abc"[..], b"", b"def", b"ghij", b"k"].map(IoSlice::new);
    assert_eq!(client.write_vectored(&slices).await.unwrap(), 8);
    client.write_all(b"0123456789").await.unwrap();
    for expected in ["abcdefgh", "01234567", "89"] {
        assert_eq!(bounded(server.recv()).await.unwrap().unwrap(), expected);
    }
}

#[tokio::test]
async fn flush_waits_for_an_idle_reader_and_fails_when_that_leaves() {
    let (client, server) = pair_with(shallow(), shallow()).await;
    let mut client = client.into_stream();
    client.write_all(&pattern(5 * 1024, 0)).await.unwrap();
    // More than any window, also that of rails.
    let data = pattern(1 << 20, 0);
    let stalled = timeout(Duration::from_millis(500), client.write_all(&data)).await;
    assert!(stalled.is_err());
    assert!(client.flush().now_or_never().is_none());
    drop(server);
    let lost = bounded(client.flush()).await.unwrap_err();
    assert_eq!(lost.kind(), ErrorKind::BrokenPipe);
    let refused = bounded(client.write(b"more")).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::BrokenPipe);
}

#[tokio::test]
async fn halves_keep_unread_bytes_and_dropping_the_writer_ends_its_direction() {
    let (mut near, mut far) = streams().await;
    assert_eq!(near.peer_addr(), far.local_addr());
    assert_eq!(near.local_addr(), far.peer_addr());
    near.write_all(b"ab").await.unwrap();
    assert_eq!(bounded(far.read_u8()).await.unwrap(), b'a');
    let (mut reader, mut writer) = far.into_split();
    tokio::spawn(async move { tokio::io::copy_buf(&mut reader, &mut writer).await });

    let (mut reader, mut writer) = near.into_split();
    tokio::spawn(async move { writer.write_all(&pattern(3_000_000, 1)).await });
    let mut echoed = Vec::new();
    bounded(reader.read_to_end(&mut echoed)).await.unwrap();
    assert!(echoed[0] == b'b' && echoed[1..] == pattern(3_000_000, 1));
}
