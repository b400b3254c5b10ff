//! Shared receive queues.

use crate::support::*;
use rdma_core::DeviceEvent;

async fn stocked(port: &Port, depth: usize, capacity: usize) -> SharedReceiveQueue {
    let shared = port.shared_receive_queue(depth as u32).await.unwrap();
    for buffer in buffers(port, &vec![capacity; depth]).await {
        shared.post_receive(buffer).unwrap();
    }
    shared
}

async fn member(host: &mut Host, shared: &SharedReceiveQueue) -> (QueuePair, QueuePair) {
    let server = shared.queue_pair(RC).await.unwrap();
    (host.client_of(&server).await, server)
}

#[tokio::test]
async fn queue_pairs_take_turns_at_the_shared_receives() {
    let mut host = Host::new(config()).await;
    let shared = stocked(&host.port, 3, 8).await;
    assert!(shared.granted_depth() >= 3);
    let extra = shared.post_receive(buffers(&host.port, &[8]).await);
    assert_fails(extra, ErrorKind::WouldBlock, "3 receives");
    let pairs = [
        member(&mut host, &shared).await,
        member(&mut host, &shared).await,
    ];
    assert_fails(pairs[0].1.recv().await, ErrorKind::InvalidInput, "shared");
    assert_fails(
        shared.queue_pair(UC).await,
        ErrorKind::InvalidInput,
        "RC and UD",
    );
    for (turn, (client, server)) in (0..10).zip(pairs.iter().cycle()) {
        send(client, &[turn]).await;
        let got = bounded(shared.recv()).await.unwrap();
        assert_eq!(got.queue_pair, server.address().queue_pair);
        assert_eq!(contents(&got.buffers), [turn]);
        shared.post_receive(got.buffers).unwrap();
        assert_carries(server, client, 10).await;
    }
}

#[tokio::test]
async fn the_limit_is_reached_when_the_receives_fall_below_it() {
    let mut host = Host::new(config()).await;
    let mut events = host.endpoint.device_events().await.unwrap();
    let shared = stocked(&host.port, 8, 8).await;
    let (client, _server) = member(&mut host, &shared).await;
    assert_fails(
        shared.limit_reached(9).await,
        ErrorKind::InvalidInput,
        "1 to 8",
    );
    let mut reached = Box::pin(shared.limit_reached(6));
    for _ in 0..2 {
        send(&client, b"x").await;
        assert_waits(&mut reached).await;
    }
    send(&client, b"x").await;
    bounded(reached).await.unwrap();
    // Now it is armed for certain, so the device itself must speak up.
    bounded(shared.limit_reached(6)).await.unwrap();
    send(&client, b"x").await;
    while !matches!(
        bounded(futures::StreamExt::next(&mut events))
            .await
            .unwrap()
            .1,
        DeviceEvent::SharedQueueLimitReached(_)
    ) {}
}

#[tokio::test]
async fn closing_under_traffic_leaves_no_queue_pair_and_accounts_for_every_buffer() {
    let closes = if device() == "shm" { 500 } else { 20 };
    let mut host = Host::new(config()).await;
    // Each close may cost a receive that was being filled, and iWARP must never find none.
    let (depth, message) = (closes + 8, pattern(9000, 0));
    let shared = stocked(&host.port, depth, message.len()).await;
    let survivor = member(&mut host, &shared).await;
    let reserved = host.endpoint.stats().cq_entries_reserved;
    for _ in 0..closes {
        let (client, server) = member(&mut host, &shared).await;
        for _ in 0..3 {
            drop(client.post(SEND, filled(&host.port, &message).await).await);
        }
        bounded(server.close()).await;
        bounded(client.close()).await;
        send(&survivor.0, b"alive").await;
        let mut alive = false;
        while !alive {
            let outcome = bounded(shared.recv()).await;
            let buffers = outcome.map_or_else(|failed| failed.buffer, |got| got.buffers);
            alive = contents(&buffers) == b"alive";
            shared.post_receive(buffers).unwrap();
        }
    }
    assert_eq!(host.endpoint.stats().cq_entries_reserved, reserved);
    drop(survivor);
    let back = bounded(shared.close()).await;
    assert_eq!(back.iter().flatten().count(), depth);
}

#[tokio::test]
async fn a_shared_queue_outlives_its_handle_and_goes_with_its_last_queue_pair() {
    for device in [Profile::new().install(), Profile::new().iwarp().install()] {
        let mut host = Host::new(on(&device)).await;
        let shared = stocked(&host.port, 2, 8).await;
        let (client, server) = member(&mut host, &shared).await;
        assert_waits(shared.close()).await;
        send(&client, b"taken").await;
        assert_eq!(device.live(Object::SharedQueue), 1);
        drop((client, server, host));
        eventually("no object is left", || device.live_objects() == 0).await;
    }
}

#[tokio::test]
async fn a_shared_queue_admits_only_the_queue_pairs_that_its_completion_queue_holds() {
    let port = open(config().cq_entries(8).send_depth(4)).await;
    let shared = port.shared_receive_queue(16).await.unwrap();
    let (first, _second) = (
        shared.queue_pair(RC).await,
        shared.queue_pair(RC).await.unwrap(),
    );
    assert_fails(
        shared.queue_pair(RC).await,
        ErrorKind::OutOfMemory,
        "cq_entries",
    );
    bounded(first.unwrap().close()).await;
    shared.queue_pair(RC).await.unwrap();
}
