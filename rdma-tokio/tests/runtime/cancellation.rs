//! Futures that are dropped or forgotten half-way.

use crate::support::*;
use tokio::task::yield_now;

#[tokio::test]
async fn a_cancelled_recv_loses_nothing() {
    let (client, server) = pair_of(config().buffer_size(1024)).await;
    assert!(poll_once(server.recv()).is_none());
    let lengths = [10, 5000, 0, 1024, 3000];
    let send = async {
        for (index, length) in lengths.into_iter().enumerate() {
            ok(client.send(pattern(length, index))).await;
        }
    };
    let receive = async {
        let mut received = Vec::new();
        while received.len() < lengths.len() {
            received.extend(poll_once(server.recv()).map(|next| next.unwrap().unwrap()));
            yield_now().await;
        }
        received
    };
    let ((), received) = bounded(async { tokio::join!(send, receive) }).await;
    for (index, message) in received.into_iter().enumerate() {
        assert_eq!(message, pattern(lengths[index], index));
    }
}

#[tokio::test]
async fn a_recv_that_is_woken_and_then_dropped_or_forgotten_blocks_no_other() {
    let (client, server) = pair().await;
    let server = Arc::new(server);
    let (mut dropped, mut forgotten) = (Box::pin(server.recv()), Box::pin(server.recv()));
    assert!(poll_once(&mut dropped).is_none() && poll_once(&mut forgotten).is_none());
    std::mem::forget(forgotten);
    let shared = server.clone();
    let waiting = tokio::spawn(async move { shared.recv().await });
    yield_now().await;
    ok(client.send("once")).await;
    drop(dropped);
    assert_eq!(ok(waiting).await.unwrap().unwrap(), "once");
}

#[tokio::test]
async fn a_send_cancelled_after_admission_is_sent_whole() {
    let (client, server) = pair_of(tight(config())).await;
    assert!(poll_once(client.send(pattern(5000, 0))).is_none());
    assert_eq!(client.stats().messages_sent, 1);
    expect_all(&server, [5000]).await;
}

#[tokio::test]
async fn a_send_or_feed_cancelled_before_admission_sends_nothing() {
    let (client, server) = pair_of(tight(config())).await;
    ok(client.feed(pattern(5000, 0))).await;
    assert!(poll_once(client.send("never")).is_none());
    assert!(poll_once(client.feed("never")).is_none());
    assert!(poll_once(client.flush()).is_none());
    tokio::join!(ok(client.close()), expect_all(&server, [5000]));
    assert_eq!(ok(server.recv()).await, None);
}

#[tokio::test]
async fn a_cancelled_close_goes_ahead() {
    let (client, server) = pair_of(tight(config())).await;
    ok(client.feed(pattern(5000, 0))).await;
    assert!(poll_once(client.close()).is_none());
    expect_all(&server, [5000]).await;
    assert_eq!(ok(server.recv()).await, None);
    ok(client.close()).await;
}

#[tokio::test]
async fn a_cancelled_accept_loses_no_connection() {
    let endpoint = endpoint(config());
    let listener = ok(endpoint.listen("0.0.0.0:0")).await;
    let accept = async {
        loop {
            match poll_once(listener.accept()) {
                Some(accepted) => break accepted,
                None => yield_now().await,
            }
        }
    };
    let pair = tokio::join!(ok(endpoint.connect(listener.local_addr())), ok(accept));
    transfer_both_ways(&pair, &[10]).await;
}

#[tokio::test]
async fn a_cancelled_connect_frees_what_it_took() {
    let (client, server) = (endpoint(config()), endpoint(config()));
    let mut requests = ok(server.listen_for_requests("0.0.0.0:0")).await;
    let mut connect = Box::pin(client.connect(requests.local_addr()));
    let _unanswered = tokio::select! {
        request = ok(requests.next()) => request,
        early = &mut connect => panic!("{early:?}"),
    };
    assert!(client.stats().cq_entries_reserved > 0);
    drop(connect);
    eventually("the release", || client.stats().cq_entries_reserved == 0).await;
}
