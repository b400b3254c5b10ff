//! Failed and stale completions, and a device's asynchronous events.

use crate::support::*;
use futures::{StreamExt, future::join_all};
use rdma_core::{Completion, DeviceEvent, Status};

/// A request's id has its slot in the top 16 bits and the slot's generation in the next 16.
fn completion(slot: u64, generation: u64, status: Status) -> Completion {
    let mut completion = Completion::default();
    (completion.id, completion.status) = (slot << 48 | generation << 32, status);
    completion
}

/// A READ under a revoked key fails the queue pair, with sends and receives pending behind it.
#[tokio::test]
async fn a_failed_queue_pair_resolves_all_with_the_first_cause_and_spares_its_neighbour() {
    let _turn = machine::share().await;
    let (clients, servers) = (endpoint(config()), endpoint(config()));
    let (doomed, its_server) = connect(&clients, &servers).await;
    let (neighbour, other_server) = connect(&clients, &servers).await;
    assert_eq!(clients.stats().completion_queues, unless_tcp(1));
    let grant = its_server.grant(vec![0; 64], Rights::READ).await.unwrap();
    let token = grant.token();
    grant.revoke().await.unwrap();

    let operations = async {
        tokio::join!(
            join_all((0..4).map(|_| doomed.recv())),
            join_all((0..4).map(|_| doomed.read(&token, 0, 64))),
            join_all((0..4).map(|_| send_series(&doomed, usize::MAX, 5000))),
            send_series(&neighbour, 100, 5000),
            expect_series(&other_server, 100, 5000),
        )
    };
    let (receives, reads, sends, neighbours, ()) = bounded(operations).await;
    neighbours.unwrap();
    let cause = doomed.close().await.unwrap_err();
    let errors = (receives.into_iter().map(Result::unwrap_err))
        .chain(reads.into_iter().map(Result::unwrap_err))
        .chain(sends.into_iter().map(Result::unwrap_err));
    for error in errors {
        assert_eq!(error.to_string(), cause.to_string());
    }
    if !is_iwarp() {
        assert_error(&cause, ErrorKind::PermissionDenied, "remote access error");
    }
}

#[tokio::test]
async fn a_flush_that_is_polled_ahead_of_the_real_error_does_not_hide_it() {
    let rig = Rig::new(config());
    let (near, _far) = rig.pair().await;
    for status in [
        Status::Flushed,
        Status::LocalProtection,
        Status::RetryExceeded,
        Status::Flushed,
    ] {
        rig.near_device
            .inject_completion_beside(rig.near_queue_pair(), completion(0, 0, status));
    }
    assert_error(
        &bounded(near.recv()).await.unwrap_err(),
        ErrorKind::ConnectionAborted,
        "local protection",
    );
}

#[tokio::test]
async fn a_stale_completion_of_a_destroyed_queue_pair_does_not_reach_the_slots_next_owner() {
    let rig = Rig::new(config());
    drop(rig.pair().await);
    eventually("the teardown", || rig.near.stats().connections == 0).await;
    let (near, far) = rig.pair().await;
    let inject = |generation, status| {
        rig.near_device
            .inject_completion_beside(rig.near_queue_pair(), completion(0, generation, status));
    };
    inject(0, Status::Success);
    inject(0, Status::RetryExceeded);
    exchange(&near, &far).await;
    assert_eq!(near.stats().unexpected_completions, 0);

    // The same slot is in use, so only the generation kept those two out.
    inject(1, Status::RetryExceeded);
    assert_eq!(
        bounded(near.recv()).await.unwrap_err().kind(),
        ErrorKind::TimedOut
    );
}

#[tokio::test]
async fn harmless_events_are_reported_and_end_no_connection() {
    let rig = Rig::new(config());
    let (near, far) = rig.pair().await;
    let mut events = rig.near.device_events().await.unwrap();
    for event in [
        DeviceEvent::GidChanged(1),
        DeviceEvent::PortDown(1),
        DeviceEvent::PortActive(1),
        DeviceEvent::CompletionQueueError(u64::MAX),
        DeviceEvent::QueuePairError(u32::MAX),
        DeviceEvent::Other(99),
    ] {
        rig.near_device.inject_event(event);
        assert_eq!(
            bounded(events.next()).await,
            Some((rig.near_device.name().to_owned(), event))
        );
        exchange(&near, &far).await;
    }
}

#[tokio::test]
async fn a_fatal_event_ends_every_connection_of_the_device_which_is_then_opened_anew() {
    let rig = Rig::new(events_only(config()).connections_per_cq(1));
    let pairs = [rig.pair().await, rig.pair().await];
    bounded(pairs[0].1.send("in time")).await.unwrap();
    sleep(Duration::from_millis(5)).await;
    rig.near_device.inject_event(DeviceEvent::Fatal);
    assert_eq!(
        bounded(pairs[0].0.recv()).await.unwrap().unwrap(),
        "in time"
    );
    for (near, far) in &pairs {
        assert_error(
            &bounded(near.recv()).await.unwrap_err(),
            ErrorKind::NetworkDown,
            rig.near_device.name(),
        );
        assert_eq!(
            bounded(far.recv()).await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
    let (near, far) = rig.pair().await;
    exchange(&near, &far).await;
}

#[tokio::test]
async fn a_completion_queue_that_overruns_ends_its_connections_only_and_is_not_used_again() {
    let rig = Rig::new(events_only(config()).connections_per_cq(2));
    let lost = [rig.pair().await, rig.pair().await];
    let (queue_pair, entries) = (rig.near_queue_pair(), rig.near.stats().cq_entries_granted);
    let (spared, its_server) = rig.pair().await;
    for _ in 0..=entries {
        rig.near_device
            .inject_completion_beside(queue_pair, completion(9, 9, Status::Success));
    }
    assert_eq!(rig.near_device.counters().overruns, 1);
    for (near, far) in &lost {
        let error = bounded(near.recv()).await.unwrap_err();
        assert!(error.to_string().contains("completion queue"), "{error}");
        bounded(far.recv()).await.unwrap_err();
    }
    exchange(&spared, &its_server).await;
    eventually("the queue closes", || {
        rig.near.stats().completion_queues == 1
    })
    .await;
    for (near, far) in [rig.pair().await, rig.pair().await] {
        exchange(&near, &far).await;
    }
}

/// Soft-iWARP completes a send ahead of an earlier READ.
#[tokio::test]
async fn a_read_that_a_later_send_overtakes_still_gives_its_own_bytes() {
    let _turn = machine::share().await;
    let (client, server) = pair().await;
    for round in 0..5 {
        let data = pattern(200_000, round);
        let grant = server.grant(data.to_vec(), Rights::READ).await.unwrap();
        let token = grant.token();
        let chatter = async {
            for _ in 0..20 {
                exchange(&client, &server).await;
            }
        };
        let (read, ()) = tokio::join!(bounded(client.read(&token, 0, data.len())), chatter);
        assert!(read.unwrap() == data);
    }
}
