//! Long messages that their receiver READs, where registering is quick.

use crate::support::*;

const LONG: usize = 1 << 20;

fn quick() -> TestDevice {
    Profile::new()
        .attributes(|limits| limits.registers_quickly = true)
        .install()
}

#[tokio::test]
async fn neither_end_copies_a_long_message_and_it_is_closed_once_it_has_been_read() {
    let device = quick();
    let endpoint = endpoint(on(&device));
    let (client, server) = connect(&endpoint, &endpoint).await;
    transfer(&client, &server, &[LONG, 65_537, 5 * LONG]).await;
    let whole = pattern(LONG, 0);
    ok(client.send_vectored([whole.slice(..10), whole.slice(10..)])).await;
    assert!(ok(server.recv()).await.unwrap() == whole);
    let stats = endpoint.stats();
    assert_eq!((stats.copied_bytes, stats.registered_bytes), (0, 0));
}

#[tokio::test]
async fn long_and_short_messages_keep_their_order_in_both_directions() {
    let pair = pair_of(tight(on(&quick()))).await;
    transfer_both_ways(&pair, &[1, LONG, 0, 300, LONG, LONG, 70_000, 9].repeat(5)).await;
}

#[tokio::test]
async fn a_reader_that_has_stopped_takes_a_bounded_amount_and_loses_nothing() {
    let (client, server) = pair_of(on(&quick())).await;
    let mut fed = 0;
    while !stays_pending(client.feed(pattern(4 * LONG, fed))).await {
        fed += 1;
        assert!(fed < 10, "nothing holds the sender back");
    }
    assert!(server.stats().one_sided_bytes <= 4 * LONG as u64);
    tokio::join!(ok(client.close()), expect_all(&server, vec![4 * LONG; fed]));
    assert_eq!(ok(server.recv()).await, None);
}

#[tokio::test]
async fn a_reader_that_has_not_begun_takes_two_windows_as_it_would_in_frames() {
    let (client, server) = pair_of(on(&quick())).await;
    for index in 0..16 {
        ok(client.send(pattern(LONG / 8, index))).await;
    }
    expect_all(&server, [LONG / 8; 16]).await;
}

#[tokio::test]
async fn an_offer_that_the_peer_drops_unread_fails_its_send() {
    let (client, server) = pair_of(on(&quick())).await;
    ok(client.send(pattern(4 * LONG, 0))).await;
    let mut unread = std::pin::pin!(client.send(pattern(4 * LONG, 1)));
    assert!(stays_pending(&mut unread).await);
    drop(server);
    eventually("the teardown", || client.stats().connections == 0).await;
    assert_fails(bounded(unread).await, ErrorKind::BrokenPipe, &["dropped"]);
}

#[tokio::test]
async fn a_message_that_cannot_be_registered_goes_in_frames() {
    let near = quick();
    let far = Profile::new().attributes(|limits| limits.registers_quickly = true);
    let far = far.beside(&near).install();
    let (client, server) = pair_with(on(&near), on(&far)).await;
    near.fail_creation(Object::Region, 1, nix::libc::ENOMEM);
    transfer(&client, &server, &[LONG]).await;
    assert_eq!(server.stats().copied_bytes, LONG as u64 + 4);
}
