//! READs, WRITEs and atomics.

use crate::support::*;
use futures::future::join_all;

async fn round_trip(pair: &(Connection, Connection), length: usize) {
    let grant = ok(pair
        .1
        .grant(vec![0; length + 8], Rights::READ | Rights::WRITE))
    .await;
    let (token, data) = (grant.token(), pattern(length, 1));
    ok(pair.0.write(&token, 3, data.clone())).await;
    // The second read finds the pool grown, and lands in place.
    for _ in 0..2 {
        assert!(ok(pair.0.read(&token, 3, length)).await == data, "{length}");
    }
    let memory = ok(grant.revoke()).await;
    assert!(memory == [&[0; 3], &data[..], &[0; 5]].concat(), "{length}");
}

#[tokio::test]
async fn transfers_of_any_size_are_split_and_arrive_in_place_beside_messages() {
    let pair = pair().await;
    let transfers = async {
        for length in [1, 4096, 4161, 16 << 10, 65_601, (2 << 20) + 1] {
            round_trip(&pair, length).await;
        }
    };
    tokio::join!(transfers, transfer_both_ways(&pair, &[30_000; 10]));
}

#[tokio::test]
async fn large_transfers_need_no_pool_budget() {
    round_trip(
        &pair_of(config().pool_budget(0).read_depth(1)).await,
        700_000,
    )
    .await;
}

#[tokio::test]
async fn a_read_works_where_its_destination_needs_remote_write() {
    let device = Profile::new().iwarp().install();
    let pair = pair_of(on(&device)).await;
    for length in [1, 20_000, 3 << 20] {
        round_trip(&pair, length).await;
    }
}

#[tokio::test]
async fn only_iwarp_opens_memory_to_the_peer_for_a_read() {
    for (profile, exposed) in [(Profile::new().pinning(), 0), (Profile::new().iwarp(), 1)] {
        let device = profile.install();
        let (client, server) = pair_of(on(&device).pool_budget(0)).await;
        let grant = ok(server.grant(vec![7; 100], Rights::READ)).await;
        let (token, regions) = (grant.token(), device.live(Object::Region));
        device.hold_send_completions(true);
        let posted = eventually("the READ", || client.stats().one_sided_requests == 1);
        let (read, ()) = tokio::join!(ok(client.read(&token, 0, 100)), async {
            posted.await;
            assert_eq!(device.live(Object::Region), regions + exposed);
            device.hold_send_completions(false);
        });
        assert_eq!(read, vec![7; 100]);
        eventually("its end", || device.live(Object::Region) == regions).await;
    }
}

/// Drives `transfer` until the connection has posted `requests` in all, and sees that it stops there.
async fn stalls_after(
    connection: &Connection,
    requests: u64,
    transfer: &mut (impl Future + Unpin),
) {
    let posting = async {
        while connection.stats().one_sided_requests < requests {
            assert!(stays_pending(&mut *transfer).await);
        }
    };
    bounded(posting).await;
    assert!(stays_pending(transfer).await);
    assert_eq!(connection.stats().one_sided_requests, requests);
}

#[tokio::test]
async fn long_transfers_keep_the_read_depth_in_flight() {
    let device = Profile::new().install();
    let (client, server) = pair_of(on(&device).read_depth(4)).await;
    let grant = ok(server.grant(vec![0; 8 << 20], Rights::READ | Rights::WRITE)).await;
    let (token, data) = (grant.token(), pattern(8 << 20, 0));
    drop(ok(client.buffer(8 << 20)).await);
    device.hold_send_completions(true);
    let mut write = pin!(client.write(&token, 0, data.clone()));
    stalls_after(&client, 4, &mut write).await;
    device.hold_send_completions(false);
    ok(write).await;

    let before = client.stats().one_sided_requests;
    device.hold_send_completions(true);
    let mut read = pin!(client.read(&token, 0, 8 << 20));
    stalls_after(&client, before + 4, &mut read).await;
    device.hold_send_completions(false);
    assert!(ok(read).await == data);
}

#[tokio::test]
async fn many_reads_at_once_stay_within_the_smaller_read_depth() {
    for (client, server) in [(16, 1), (1, 16)] {
        let pair = pair_with(config().read_depth(client), config().read_depth(server)).await;
        assert_eq!(
            (pair.0.params().read_depth(), pair.1.params().read_depth()),
            (1, 1)
        );
        let data = pattern(6400, 0);
        let grant = ok(pair.1.grant(data.to_vec(), Rights::READ)).await;
        let token = grant.token();
        let reads = (0..64).map(|index| ok(pair.0.read(&token, index * 100, 100)));
        assert_eq!(join_all(reads).await.concat(), data);
    }
}

#[tokio::test]
async fn connections_share_a_device_that_serves_few_reads_in_all() {
    let device = Profile::new().attributes(|limits| limits.total_responder_resources = 16);
    let device = device.install();
    let endpoint = endpoint(on(&device).read_depth(16));
    for pair in pairs(&endpoint, &endpoint, 3).await {
        assert!(pair.0.params().read_depth() < 16);
        round_trip(&pair, 100).await;
    }
}

#[tokio::test]
async fn with_a_read_depth_of_0_reads_fail_locally_and_writes_work() {
    let (client, server) = pair_with(config(), config().read_depth(0)).await;
    let grant = ok(server.grant(vec![0; 2], Rights::READ | Rights::WRITE)).await;
    let failed = client.read(&grant.token(), 0, 1).await;
    assert_fails(failed, ErrorKind::Unsupported, &["read_depth"]);
    ok(client.write_and_notify(&grant.token(), 0, "ok", "done")).await;
    assert_eq!(ok(server.recv()).await.unwrap(), "done");
    assert_eq!(ok(grant.revoke()).await, b"ok");
}

#[tokio::test]
async fn a_notification_arrives_behind_all_of_its_data() {
    let (client, server) = pair_of(config().max_message_size(4)).await;
    let grant = ok(server.grant(vec![0; 600_000], Rights::WRITE)).await;
    let (token, mut seen) = (grant.token(), vec![0; 600_000]);
    for round in 0..3 {
        let data = pattern(600_000, round);
        tokio::join!(
            ok(client.write_and_notify(&token, 0, data.clone(), "done")),
            async {
                assert_eq!(ok(server.recv()).await.unwrap(), "done");
                grant.copy_out(0, &mut seen).unwrap();
            }
        );
        assert!(seen == data);
    }
    let posted = client.stats().one_sided_requests;
    let failed = client.write_and_notify(&token, 0, "x", "too long").await;
    assert_fails(failed, ErrorKind::InvalidInput, &["max_message_size"]);
    assert_eq!(client.stats().one_sided_requests, posted);
}

#[tokio::test]
async fn atomics_are_unsupported_only_where_the_device_says_so() {
    let pair = pair().await;
    let (client, server) = &pair;
    let plain = ok(server.grant(vec![0; 8], Rights::WRITE)).await;
    let granted = bounded(server.grant(vec![0; 24], Rights::ATOMIC)).await;
    let denied = client.fetch_add(&plain.token(), 0, 1).await;
    if attributes().atomics {
        granted.unwrap();
        assert_fails(denied, ErrorKind::PermissionDenied, &["ATOMIC"]);
    } else {
        assert_fails(granted, ErrorKind::Unsupported, &[&device(), "atomics"]);
        assert_fails(denied, ErrorKind::Unsupported, &[&device(), "atomics"]);
    }
    transfer_both_ways(&pair, &[1]).await;
}

#[tokio::test]
async fn atomics_give_the_old_value_and_store_the_new() {
    let (client, server) = pair().await;
    let grant = ok(server.grant(vec![0; 24], Rights::ATOMIC)).await;
    let (token, invalid) = (&grant.token(), ErrorKind::InvalidInput);
    assert_fails(client.fetch_add(token, 4, 1).await, invalid, &["aligned"]);
    assert_fails(client.fetch_add(token, 24, 1).await, invalid, &["of 24"]);
    let mut olds = join_all((0..40).map(|_| ok(client.fetch_add(token, 8, 1)))).await;
    olds.sort_unstable();
    assert_eq!(olds, (0..40).collect::<Vec<_>>());
    assert_eq!(ok(client.compare_and_swap(token, 8, 39, 0)).await, 40);
    assert_eq!(
        ok(client.compare_and_swap(token, 8, 40, u64::MAX)).await,
        40
    );
    assert_eq!(ok(client.fetch_add(token, 8, 0x0103)).await, u64::MAX);
    let words = [0, 0x0102, 0].map(u64::to_ne_bytes);
    assert_eq!(ok(grant.revoke()).await, words.concat());
}
