//! `into_split`: a `Sink` and a `Stream`.

use crate::common::{bounded, config, pair, pair_with, pattern};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, stream, stream::FusedStream};
use rdma_tokio::Bytes;
use std::io::ErrorKind;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn forwarding_echoes_every_message_and_then_the_end() {
    let (client, server) = pair().await;
    let (sink, stream) = server.into_split();
    let echo = tokio::spawn(stream.forward(sink));

    let sizes = [0, 1, 64, 4096, 0, 4097, 200_000].into_iter().cycle();
    let messages: Vec<_> = sizes.zip(0..42).map(|(n, seed)| pattern(n, seed)).collect();
    let (sink, stream) = client.into_split();
    let sender = tokio::spawn(stream::iter(messages.clone()).map(Ok).forward(sink));

    let echoed: Vec<_> = bounded(stream.try_collect()).await.unwrap();
    assert!(echoed == messages);
    bounded(sender).await.unwrap().unwrap();
    bounded(echo).await.unwrap().unwrap();
}

#[tokio::test]
async fn dropping_the_sink_ends_only_its_direction() {
    let (client, server) = pair().await;
    let (mut sink, mut stream) = client.into_split();
    assert_eq!(sink.connection().peer_addr(), server.local_addr());
    sink.feed("last".into()).await.unwrap();
    drop(sink);
    assert_eq!(bounded(server.recv()).await.unwrap().unwrap(), "last");
    assert_eq!(bounded(server.recv()).await.unwrap(), None);

    bounded(server.send("answer")).await.unwrap();
    assert_eq!(bounded(stream.next()).await.unwrap().unwrap(), "answer");
    assert_eq!(stream.connection().stats().messages_received, 1);
    bounded(server.close()).await.unwrap();
    assert!(bounded(stream.next()).await.is_none());
    assert!(stream.is_terminated());
}

#[tokio::test]
async fn the_sink_outlives_the_stream_and_needs_no_flush() {
    let (client, server) = pair().await;
    let (mut sink, _) = client.into_split();
    sink.feed("fed".into()).await.unwrap();
    assert_eq!(bounded(server.recv()).await.unwrap().unwrap(), "fed");
}

#[tokio::test]
async fn the_sink_refuses_long_and_late_messages() {
    let (client, server) = pair_with(config(), config().max_message_size(1000)).await;
    let (mut sink, _stream) = client.into_split();
    let long = sink.send(pattern(1001, 0)).await.unwrap_err();
    assert_eq!(long.kind(), ErrorKind::InvalidInput);
    bounded(sink.send(pattern(1000, 0))).await.unwrap();
    bounded(sink.close()).await.unwrap();
    let late = sink.send(Bytes::new()).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::BrokenPipe);

    let received: Vec<_> = bounded(server.into_split().1.try_collect()).await.unwrap();
    assert_eq!(received, [pattern(1000, 0)]);
}

#[tokio::test]
async fn an_idle_reader_holds_the_sink_back() {
    // Few of these fill the smallest window of rails too.
    const LENGTH: usize = 64 << 10;
    let small = || config().send_depth(2).recv_depth(2).buffer_size(LENGTH);
    let (client, server) = pair_with(small(), small()).await;
    let (mut sink, _stream) = client.into_split();
    let mut fed = 0;
    for _ in 0..100 {
        if let Some(outcome) = sink.feed(pattern(LENGTH, fed)).now_or_never() {
            outcome.unwrap();
            fed += 1;
        }
        tokio::task::yield_now().await;
    }
    assert!((1..20).contains(&fed), "{fed} messages were taken");

    drop(sink);
    let received: Vec<_> = bounded(server.into_split().1.try_collect()).await.unwrap();
    assert!(
        received
            .into_iter()
            .eq((0..fed).map(|n| pattern(LENGTH, n)))
    );
}
