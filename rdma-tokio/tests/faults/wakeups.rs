//! No completion is stranded in a queue while its driver sleeps.

use crate::support::*;
use futures::future::join_all;

#[tokio::test]
async fn a_receive_that_lands_between_the_last_poll_and_arming_is_delivered_on_every_queue() {
    let rig = Rig::new(events_only(config()).connections_per_cq(1));
    let pairs = [rig.pair().await, rig.pair().await, rig.pair().await];
    assert_eq!(rig.near.stats().completion_queues, 3);
    rig.near_device.complete_between_poll_and_arm(true);
    for (near, far) in &pairs {
        let near = near.clone();
        let received = parked(async move { near.recv().await }).await;
        bounded(far.send("only once")).await.unwrap();
        assert_eq!(
            bounded(received).await.unwrap().unwrap().unwrap(),
            "only once"
        );
    }
}

#[tokio::test]
async fn a_send_that_completes_between_the_last_poll_and_arming_resolves() {
    let rig = Rig::new(events_only(config()));
    let (near, _far) = rig.pair().await;
    rig.near_device.complete_between_poll_and_arm(true);
    let sent = parked(async move { (near.send("only once").await, near) }).await;
    bounded(sent).await.unwrap().0.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn round_trips_that_race_with_arming_never_stall() {
    let _turn = machine::share().await;
    let (client, server) = pair_with(events_only(config()), events_only(config())).await;
    let echo = tokio::spawn(async move {
        while let Some(message) = server.recv().await.unwrap() {
            server.send(message).await.unwrap();
        }
    });
    for round in 0..times(3000, 300) {
        bounded(client.send(pattern(16, round))).await.unwrap();
        assert_eq!(
            bounded(client.recv()).await.unwrap(),
            Some(pattern(16, round))
        );
    }
    bounded(client.close()).await.unwrap();
    bounded(echo).await.unwrap();
}

#[tokio::test]
async fn a_task_that_is_handed_a_message_runs_before_the_driver_spins() {
    let rig = Rig::new(config().wait_mode(rdma_tokio::WaitMode::Poll));
    let (near, far) = rig.pair().await;
    let device = Arc::new(rig.near_device);
    let polls = move || device.counters().polls;
    let ((handed, mut taken), polls_so_far) =
        (tokio::sync::mpsc::unbounded_channel(), polls.clone());
    let worker = parked(async move { taken.recv().await.map(|before| polls() - before) }).await;
    let _reader = parked(async move {
        while let Ok(Some(_)) = near.recv().await {
            handed.send(polls_so_far()).unwrap();
        }
    })
    .await;
    bounded(far.send("work")).await.unwrap();
    let polls_between = bounded(worker).await.unwrap().unwrap();
    assert!(polls_between < 8, "{polls_between} polls");
}

/// A poll takes 32 completions. The queue here is filled while its driver cannot run.
#[tokio::test]
async fn ten_batches_behind_one_event_are_all_delivered() {
    const BURST: usize = 90;
    const LENGTH: usize = 256;
    let _turn = machine::share().await;
    let settings = events_only(config())
        .send_depth(128)
        .recv_depth(128)
        .buffer_size(LENGTH);
    let (clients, servers) = (endpoint(settings.clone()), endpoint(settings));
    let mut pairs = Vec::new();
    for _ in 0..4 {
        let (client, server) = connect(&clients, &servers).await;
        // The window grows only under load.
        let load = async {
            tokio::join!(
                send_series(&client, 400, LENGTH),
                expect_series(&server, 400, LENGTH)
            )
        };
        bounded(load).await.0.unwrap();
        pairs.push((client, Arc::new(server)));
    }
    assert_eq!(servers.stats().completion_queues, unless_tcp(1));
    let mut readers = Vec::new();
    for (_, server) in &pairs {
        let server = server.clone();
        readers.push(parked(async move { expect_series(&server, BURST, LENGTH).await }).await);
    }
    let before = clients.stats().work_requests;
    let burst = async {
        for (client, _) in &pairs {
            for index in 0..BURST {
                client.feed(pattern(LENGTH, index)).await.unwrap();
            }
        }
    };
    bounded(tokio::task::coop::unconstrained(burst)).await;
    std::thread::sleep(Duration::from_millis(times(10, 500) as u64));
    assert!(clients.stats().work_requests - before >= 320);
    for outcome in bounded(join_all(readers)).await {
        outcome.unwrap();
    }
}

/// Destroying a completion queue blocks until its events and acknowledgements are equal in number.
#[tokio::test]
async fn queues_with_uneven_traffic_and_unread_events_are_destroyed() {
    let _turn = machine::share().await;
    let settings = events_only(config()).connections_per_cq(1);
    let (clients, servers) = (endpoint(settings.clone()), endpoint(settings));
    let mut pairs = Vec::new();
    for rounds in [0, 1, 20] {
        let (client, server) = connect(&clients, &servers).await;
        for _ in 0..rounds {
            exchange(&client, &server).await;
        }
        pairs.push((client, server));
    }
    assert_eq!(servers.stats().completion_queues, 3);
    assert!(servers.stats().wakeups > 0);
    for (client, _) in &pairs {
        client.feed("never read").await.unwrap();
    }
    drop(pairs);
    let is_bare = |stats: rdma_tokio::Stats| (stats.connections, stats.completion_queues) == (0, 1);
    eventually("the queues close", || {
        is_bare(clients.stats()) && is_bare(servers.stats())
    })
    .await;
    // Dropping the runtime waits for the threads that destroy them.
}
