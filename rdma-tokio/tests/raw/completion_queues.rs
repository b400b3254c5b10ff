//! Admission to the shared completion queues.

use crate::support::*;
use nix::errno::Errno;
use rdma_tokio::WaitMode;

#[tokio::test]
async fn queues_with_uneven_event_counts_are_destroyed_promptly() {
    let mut host = Host::new(config().connections_per_cq(1).wait_mode(WaitMode::Events)).await;
    let (busy, quiet) = (host.pair().await, host.pair().await);
    for length in 1..30 {
        assert_carries(&busy.0, &busy.1, length).await;
    }
    // This leaves an event or a completion that nobody has asked for.
    post_receive(&quiet.1, 8).await;
    drop(quiet.0.post(SEND, Buffers::new()).await.unwrap());
    assert_eq!(host.endpoint.stats().completion_queues, 4);
    for end in [busy.0, busy.1, quiet.0, quiet.1] {
        bounded(end.close()).await;
    }
    let stats = host.endpoint.stats();
    assert_eq!((stats.completion_queues, stats.cq_entries_reserved), (1, 0));
}

#[tokio::test]
async fn full_queues_that_all_fail_at_once_overrun_nothing() {
    let device = Profile::new().install();
    let endpoint = endpoint(on(&device).cq_entries(24).send_depth(4).recv_depth(4));
    let (port, mut ends) = (Port::open(&endpoint).await.unwrap(), Vec::new());
    device.hold_send_completions(true);
    for _ in 0..4 {
        ends.extend(<[_; 2]>::from(exchanged(&port, UC).await));
    }
    for end in &ends {
        for _ in 0..4 {
            drop(end.post(SEND, Buffers::new()).await.unwrap());
            post_receive(end, 8).await;
        }
    }
    let stats = endpoint.stats();
    assert_eq!(
        (stats.completion_queues, stats.cq_entries_reserved),
        (3, 64)
    );
    bounded(futures::future::join_all(ends.iter().map(QueuePair::close))).await;
    assert_eq!(device.counters().overruns, 0);
    drop((ends, port, endpoint));
    eventually("no object is left", || device.live_objects() == 0).await;
}

#[tokio::test]
async fn a_queue_that_cannot_be_pinned_is_halved() {
    let device = Profile::new().install();
    let endpoint = endpoint(on(&device).cq_entries(1000));
    device.fail_creation(Object::CompletionQueue, 1, Errno::ENOMEM as i32);
    let _ends = exchanged(&Port::open(&endpoint).await.unwrap(), RC).await;
    assert_eq!(endpoint.stats().cq_entries_requested, 500);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_failure_to_spread_over_workers_falls_back_on_a_queue_with_room() {
    let device = Profile::new().install();
    let endpoint = endpoint(on(&device));
    device.fail_creation(Object::CompletionQueue, 2, Errno::EMFILE as i32);
    let (port, mut ends) = (Port::open(&endpoint).await.unwrap(), Vec::new());
    for queues in [1, 1, 1, 1, 1, 2] {
        ends.push(port.queue_pair(RC).await.unwrap());
        assert_eq!(endpoint.stats().completion_queues, queues);
    }
}
