//! Listeners, requests and user data.

use crate::support::*;
use futures::{StreamExt, future::join_all};

/// Data that ends in zeros, as padding does.
fn data(length: usize) -> Vec<u8> {
    let mut data = pattern(length / 2, 1).to_vec();
    data.resize(length, 0);
    data
}

async fn request_with(
    endpoint: &Endpoint,
    data: &[u8],
) -> (Request, tokio::task::JoinHandle<Result<Connection>>) {
    let mut requests = ok(endpoint.listen_for_requests("0.0.0.0:0")).await;
    let (client, address, data) = (endpoint.clone(), requests.local_addr(), data.to_vec());
    let connect = tokio::spawn(async move { client.connect_with(None, address, &data).await });
    (ok(requests.next()).await, connect)
}

#[tokio::test]
async fn user_data_arrives_exactly_up_to_its_limit() {
    let endpoint = endpoint(config());
    for lengths in [[0, 0, 0], [1, 1, 1], [32, 160, 128]] {
        let [asked, accepted, rejected] = lengths.map(data);
        let (request, connect) = request_with(&endpoint, &asked).await;
        assert_eq!(request.data(), asked);
        let peer_addr = request.peer_addr();
        let server = ok(request.accept(&accepted)).await;
        let client = ok(connect).await.unwrap();
        assert_eq!(server.peer_data(), asked);
        assert_eq!(client.peer_data(), accepted);
        assert_eq!(peer_addr, client.local_addr());

        let (request, connect) = request_with(&endpoint, &[]).await;
        ok(request.reject(&rejected)).await;
        let refusal = ok(connect).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        assert_eq!(refusal.rejection(), Some(&rejected[..]), "{refusal}");
    }
}

#[tokio::test]
async fn user_data_past_its_limit_fails_locally_and_the_peer_is_rejected() {
    let (endpoint, invalid) = (endpoint(config()), ErrorKind::InvalidInput);
    let listener = ok(endpoint.listen("0.0.0.0:0")).await;
    let failed = endpoint.connect_with(None, listener.local_addr(), &[1; 33]);
    assert_fails(failed.await, invalid, &["33 bytes", "limit of 32"]);

    let (request, connect) = request_with(&endpoint, &[]).await;
    assert_fails(request.accept(&[1; 161]).await, invalid, &["limit of 160"]);
    assert_eq!(ok(connect).await.unwrap_err().rejection(), Some(&[][..]));

    let (request, connect) = request_with(&endpoint, &[]).await;
    assert_fails(request.reject(&[1; 129]).await, invalid, &["limit of 128"]);
    assert_eq!(ok(connect).await.unwrap_err().rejection(), Some(&[][..]));
}

#[tokio::test]
async fn dropping_a_request_rejects_it() {
    let (request, connect) = request_with(&endpoint(config()), &[]).await;
    drop(request);
    let words = ["the listener rejected the request"];
    assert_fails(ok(connect).await, ErrorKind::ConnectionRefused, &words);
}

#[tokio::test]
async fn a_rejection_stays_text_in_the_message() {
    let (request, connect) = request_with(&endpoint(config()), &[]).await;
    ok(request.reject(b"no\n\x1b[2J")).await;
    let words = [r#""no\n\x1b[2J""#];
    assert_fails(ok(connect).await, ErrorKind::ConnectionRefused, &words);
}

#[tokio::test]
async fn a_request_costs_nothing_until_it_is_accepted() {
    let (client, server) = (endpoint(config()), endpoint(config()));
    let mut requests = ok(server.listen_for_requests("0.0.0.0:0")).await;
    let connect = bounded(client.connect(requests.local_addr()));
    let (refused, ()) = tokio::join!(connect, async {
        let request = ok(requests.next()).await;
        assert_eq!(server.stats(), Stats::default());
        ok(request.reject(b"")).await;
    });
    assert_fails(refused, ErrorKind::ConnectionRefused, &[]);
    let mut rejected = Stats::default();
    rejected.rejections = 1;
    assert_eq!(server.stats(), rejected);
}

#[tokio::test]
async fn an_unanswered_request_runs_into_connect_timeout() {
    let requests = ok(endpoint(config()).listen_for_requests("0.0.0.0:0")).await;
    let hasty = endpoint(config().connect_timeout(A_WHILE));
    let failed = bounded(hasty.connect(requests.local_addr())).await;
    assert_fails(failed, ErrorKind::TimedOut, &["100ms", "connect_timeout"]);
}

#[tokio::test]
async fn a_full_backlog_holds_clients_back_until_there_is_room() {
    let (client, server) = (endpoint(config()), endpoint(config().backlog(1)));
    let listener = ok(server.listen("0.0.0.0:0")).await;
    let connect = || ok(client.connect(listener.local_addr()));
    let _first = connect().await;
    let mut rest = pin!(join_all((0..6).map(|_| connect())));
    assert!(stays_pending(&mut rest).await);
    assert_eq!(server.stats().connections, 1);
    let accepted = listener.incoming().take(7).map(Result::unwrap);
    let (_, accepted) = tokio::join!(rest, bounded(accepted.collect::<Vec<_>>()));
    assert_eq!(accepted.len(), 7);
}

#[tokio::test]
async fn dropping_a_listener_resets_what_was_not_accepted() {
    let endpoint = endpoint(config());
    for closes_first in [false, true] {
        let listener = ok(endpoint.listen("0.0.0.0:0")).await;
        let client = ok(endpoint.connect(listener.local_addr())).await;
        ok(client.send("unheard")).await;
        // By then the listener has finished the handshake, and the connection waits for `accept`.
        assert!(stays_pending(client.recv()).await);
        drop(listener);
        let reset = ErrorKind::ConnectionReset;
        if closes_first {
            assert_fails(bounded(client.close()).await, reset, &[]);
        }
        assert_fails(bounded(client.recv()).await, reset, &[]);
        assert_fails(bounded(client.close()).await, reset, &[]);
    }
}
