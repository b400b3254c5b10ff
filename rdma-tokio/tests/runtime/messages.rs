//! Sending and receiving.

use crate::support::*;
use tokio::task::JoinSet;

/// Around the inline limits, the two sizes of receive, and the longest packed message.
const EDGES: [usize; 19] = [
    0, 1, 76, 77, 80, 81, 124, 125, 128, 129, 4095, 4096, 4097, 8192, 8193, 65535, 65536, 65537,
    300_000,
];

#[tokio::test]
async fn messages_keep_their_boundaries_at_every_size() {
    let (client, server) = pair().await;
    for length in EDGES {
        let message = pattern(length, length);
        let (sent, received) =
            bounded(async { tokio::join!(client.send(message.clone()), server.recv()) }).await;
        sent.unwrap();
        assert!(
            received.unwrap() == Some(message),
            "{length} bytes arrived changed"
        );
    }
    ok(client.close()).await;
    assert_eq!(ok(server.recv()).await, None);
}

#[tokio::test]
async fn mixed_sizes_flow_both_ways_at_once_on_every_kind_of_device() {
    let lengths: Vec<_> = (0..40).map(|index| EDGES[index * 7 % 19]).collect();
    transfer_both_ways(&pair().await, &lengths).await;
    for profile in [Profile::new().pinning(), Profile::new().iwarp()] {
        let device = profile.install();
        transfer_both_ways(&pair_of(on(&device)).await, &lengths).await;
        let counters = device.counters();
        assert_eq!(counters.receiver_not_ready, 0);
        assert_eq!(counters.send_queue_overflows, 0);
    }
}

#[tokio::test]
async fn a_message_of_64_mib_arrives_and_a_longer_one_fails_locally() {
    let (client, server) = pair().await;
    let too_long = client.send(vec![0; (64 << 20) + 1]).await;
    let words = ["67108865 bytes", "67108864", "max_message_size"];
    assert_fails(too_long, ErrorKind::InvalidInput, &words);
    transfer(&client, &server, &[64 << 20]).await;
}

#[tokio::test]
async fn the_acceptor_may_speak_first() {
    let (client, server) = pair().await;
    ok(server.send("greeting")).await;
    assert_eq!(ok(client.recv()).await.unwrap(), "greeting");
}

#[tokio::test]
async fn what_is_fed_goes_out_without_a_flush() {
    let (client, server) = pair().await;
    for _ in 0..3 {
        ok(client.feed("unflushed")).await;
        assert_eq!(ok(server.recv()).await.unwrap(), "unflushed");
    }
    ok(client.flush()).await;
}

#[tokio::test]
async fn send_and_flush_resolve_from_the_completion() {
    let device = Profile::new().install();
    let (client, server) = pair_of(on(&device)).await;
    device.hold_send_completions(true);
    let mut send = pin!(client.send("held"));
    assert!(stays_pending(&mut send).await);
    assert_eq!(ok(server.recv()).await.unwrap(), "held");
    ok(client.feed("fed")).await;
    let mut flush = pin!(client.flush());
    assert!(stays_pending(&mut flush).await);
    device.hold_send_completions(false);
    ok(send).await;
    ok(flush).await;
}

#[tokio::test]
async fn small_messages_that_queue_up_share_work_requests() {
    let (client, server) = pair().await;
    let lengths: Vec<_> = (0..2000).map(|index| index % 40).collect();
    transfer(&client, &server, &lengths).await;
    let stats = client.stats();
    assert_eq!(stats.messages_sent, 2000);
    assert!(stats.work_requests < 100, "{stats:?}");
}

#[tokio::test]
async fn keeping_every_received_message_stalls_nothing() {
    let (client, server) = pair_of(config().pool_budget(1 << 20)).await;
    let mut kept = Vec::new();
    for index in 0..48 {
        ok(client.send(pattern(60_000, index))).await;
        kept.push(ok(server.recv()).await.unwrap());
    }
    for (index, message) in kept.iter().enumerate() {
        assert!(*message == pattern(60_000, index), "{index} was reused");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn tasks_share_a_connection_through_an_arc() {
    let (client, server) = pair_of(tight(config())).await;
    let (client, server) = (Arc::new(client), Arc::new(server));
    let message = |sender: u8, index: u8| [[sender, index]; 150].concat();
    let (mut senders, mut readers) = (JoinSet::new(), JoinSet::new());
    for sender in 0..4 {
        let (client, server) = (client.clone(), server.clone());
        senders.spawn(async move {
            for index in 0..20 {
                ok(client.send(message(sender, index))).await;
            }
        });
        readers.spawn(async move {
            let mut seen = Vec::new();
            while let Some(received) = ok(server.recv()).await {
                assert_eq!(received, message(received[0], received[1]));
                let before = seen.iter().rfind(|(sender, _)| *sender == received[0]);
                assert!(before.is_none_or(|(_, index)| *index < received[1]));
                seen.push((received[0], received[1]));
            }
            seen
        });
    }
    senders.join_all().await;
    ok(client.close()).await;
    let mut seen = readers.join_all().await.concat();
    seen.sort_unstable();
    let all = (0..4).flat_map(|sender| (0..20).map(move |index| (sender, index)));
    assert_eq!(seen, all.collect::<Vec<_>>());
}
