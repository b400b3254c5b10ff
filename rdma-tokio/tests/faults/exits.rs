//! A peer that ends in mid-conversation: its last word arrives, and its end has the right cause.

use crate::support::{peer::*, *};

/// Each round races the exit against the peer's driver anew.
fn rounds() -> std::ops::Range<usize> {
    0..times(10, 2)
}

#[tokio::test]
async fn exiting_right_after_close_gives_the_peer_everything_and_the_end_of_the_stream() {
    let _turn = machine::share().await;
    let server = endpoint(config());
    for _ in rounds() {
        let (peer, connection) = Peer::acting(Act::CloseAndExit, &server).await;
        assert!(peer.ends_well().await);
        bounded(expect_series(&connection, LAST_WORDS, LENGTH)).await;
        assert_eq!(bounded(connection.recv()).await.unwrap(), None);
    }
}

#[tokio::test]
async fn exiting_right_after_the_end_of_the_stream_lets_the_peers_close_succeed() {
    let _turn = machine::share().await;
    let server = endpoint(config());
    for _ in rounds() {
        let (peer, connection) = Peer::acting(Act::ReadAndExit, &server).await;
        connection.feed(pattern(LENGTH, 0)).await.unwrap();
        bounded(connection.close()).await.unwrap();
        assert!(peer.ends_well().await);
    }
}

#[tokio::test]
async fn a_reply_sent_just_before_main_returns_arrives() {
    let _turn = machine::share().await;
    let server = endpoint(config());
    for _ in rounds() {
        let (peer, connection) = Peer::acting(Act::ReplyAndReturn, &server).await;
        bounded(connection.send("request")).await.unwrap();
        bounded(expect_series(&connection, LAST_WORDS, LENGTH)).await;
        assert!(peer.ends_well().await);
    }
}

#[tokio::test]
async fn a_reply_fed_just_before_a_drop_arrives_with_the_end_of_the_stream() {
    let _turn = machine::share().await;
    let (clients, servers) = (
        endpoint(config()),
        endpoint(config().close_timeout(DEADLINE)),
    );
    for length in [0, 100, 5000, LENGTH] {
        let (client, server) = connect(&clients, &servers).await;
        bounded(client.send("never read")).await.unwrap();
        server.feed(pattern(length, 0)).await.unwrap();
        drop(server);
        bounded(expect_series(&client, 1, length)).await;
        assert_eq!(bounded(client.recv()).await.unwrap(), None);
        assert_eq!(
            client.send("late").await.unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
    }
}

/// Soft-iWARP can fail or refuse a send before it reports the disconnect.
#[tokio::test]
async fn a_send_that_races_the_peers_end_gives_a_reset() {
    let _turn = machine::share().await;
    let survivor = endpoint(config().buffer_size(256).send_depth(256));
    let listener = survivor.listen("0.0.0.0:0").await.unwrap();
    let address = listener.local_addr();
    for round in 0..times(100, 40) {
        let doomed = std::thread::spawn(move || {
            process::runtime(0).block_on(async {
                let peer = endpoint(config().recv_depth(256));
                let connection = bounded(peer.connect(address)).await.unwrap();
                for _ in 0..=round % 20 {
                    bounded(connection.recv()).await.unwrap();
                }
                connection
            })
        });
        let connection = bounded(listener.accept()).await.unwrap();
        let sending = async {
            loop {
                if let Err(error) = connection.send(pattern(250, 0)).await {
                    break error;
                }
            }
        };
        let error = bounded(sending).await;
        assert_error(&error, ErrorKind::ConnectionReset, "the peer disconnected");
        doomed.join().unwrap();
    }
}
