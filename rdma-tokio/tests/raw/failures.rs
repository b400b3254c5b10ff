//! Requests that fail on the device, and what is left afterwards.

use crate::support::*;
use rdma_core::{Completion, DeviceEvent};

#[tokio::test]
async fn a_failure_resolves_every_request_once_with_its_cause_and_spares_the_neighbour() {
    let mut host = Host::new(config()).await;
    let ((client, _server), healthy) = (host.pair().await, host.pair().await);
    assert_eq!(host.endpoint.stats().completion_queues, 1);
    for capacity in 1..=8 {
        post_receive(&client, capacity).await;
    }
    // No right to read it, and so every READ fails.
    let region = host.port.expose(vec![0; 64], Rights::WRITE).await.unwrap();
    let (source, mut posted) = (region.remote_address(), Vec::new());
    for buffer in buffers(&host.port, &[11, 12, 13, 14]).await {
        posted.push(client.post(Operation::Read { source }, buffer).await);
    }
    let mut failures = Vec::new();
    for _ in 1..=8 {
        failures.push(bounded(client.recv()).await.unwrap_err());
    }
    for request in posted {
        failures.push(bounded(async { request?.await }).await.unwrap_err());
    }
    let capacities = Vec::from_iter(failures.iter().map(|failed| failed.buffer[0].capacity()));
    assert_eq!(capacities, [1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 14]);
    assert!(client.recv().await.unwrap_err().buffer.is_empty());
    // Soft-iWARP's peer ends the connection without saying why. A later post may also have been
    // refused between a flushed receive and the READ's own completion.
    let cause = client.closed().await;
    assert!(
        is_iwarp() || cause.kind() == ErrorKind::PermissionDenied,
        "{cause:?}"
    );
    for failed in &failures[..9] {
        assert_eq!(failed.error.to_string(), cause.to_string());
    }
    assert_carries(&healthy.0, &healthy.1, 5000).await;
}

#[tokio::test]
async fn a_message_that_is_too_long_for_its_receive_ends_both_ends() {
    let (client, server) = pair(config()).await;
    post_receive(&server, 4).await;
    let _ = run(&client, SEND, filled(client.port(), &[0; 500]).await).await;
    assert_eq!(
        bounded(server.recv()).await.unwrap_err().buffer[0].capacity(),
        4
    );
    assert_ne!(bounded(client.closed()).await.kind(), ErrorKind::BrokenPipe);
}

#[tokio::test]
async fn an_unexpected_completion_ends_the_queue_pair_unless_it_is_to_be_ignored() {
    for ignore in [false, true] {
        let device = Profile::new().install();
        let port = open(on(&device).ignore_unexpected_completions(ignore)).await;
        let (first, second) = exchanged(&port, RC).await;
        // Id 0 is of the completion queue's first owner, which has no such request.
        let mut stray = Completion::default();
        stray.queue_pair = first.address().queue_pair;
        device.inject_completion(stray);
        if ignore {
            assert_carries(&first, &second, 8).await;
        } else {
            assert_eq!(bounded(first.closed()).await.kind(), ErrorKind::InvalidData);
        }
    }
}

#[tokio::test]
async fn a_device_event_ends_the_queue_pairs_that_it_concerns() {
    let device = Profile::new().install();
    let (first, second) = exchanged(&open(on(&device)).await, RC).await;
    device.inject_event(DeviceEvent::QueuePairError(first.address().queue_pair));
    assert_eq!(
        bounded(first.closed()).await.kind(),
        ErrorKind::ConnectionReset
    );
    post_receive(&second, 8).await;
    device.inject_event(DeviceEvent::Fatal);
    assert_fails(
        bounded(second.recv()).await,
        ErrorKind::NetworkDown,
        device.name(),
    );
}

#[test]
fn a_runtime_that_shuts_down_hands_buffers_back_and_leaves_no_object() {
    let device = Profile::new().install();
    let new_runtime = || tokio::runtime::Runtime::new().unwrap();
    let (client, server) = new_runtime().block_on(async {
        let (client, server) = pair(on(&device)).await;
        post_receive(&server, 8).await;
        (client, server)
    });
    new_runtime().block_on(async {
        assert_eq!(bounded(server.recv()).await.unwrap_err().buffer.len(), 1);
        drop((client, server));
        eventually("no object is left", || device.live_objects() == 0).await;
    });
}

#[tokio::test]
async fn what_a_device_lacks_is_unsupported() {
    let lacking = Profile::new().iwarp();
    let device = lacking
        .attributes(|limits| limits.max_srq_depth = 0)
        .install();
    let (client, _server) = pair(on(&device)).await;
    let (port, name, unsupported) = (client.port(), device.name(), ErrorKind::Unsupported);
    assert_fails(port.queue_pair(UC).await, unsupported, name);
    assert_fails(port.queue_pair(UD).await, unsupported, name);
    assert_fails(port.shared_receive_queue(4).await, unsupported, name);
    let (target, immediate) = (RemoteAddress::default(), Some(1));
    for operation in [
        Operation::Send { immediate },
        Operation::FetchAdd { target, addend: 1 },
    ] {
        let refused = run(&client, operation, filled(port, &[0; 8]).await).await;
        assert_fails(refused, unsupported, name);
    }
}

#[tokio::test]
#[ignore = "needs Soft-iWARP"]
async fn soft_iwarp_refuses_what_it_lacks() {
    let (port, unsupported) = (open(config()).await, ErrorKind::Unsupported);
    let near = port.queue_pair(RC).await.unwrap();
    assert_fails(
        near.connect(near.address()).await,
        unsupported,
        "connection manager",
    );
    for kind in [UC, UD] {
        assert_fails(port.queue_pair(kind).await, unsupported, "siw0");
    }
    let region = port.expose(vec![0; 8], Rights::ATOMIC).await;
    assert_eq!(region.as_ref().unwrap_err().buffer, [0; 8]);
    assert_fails(region, unsupported, "atomics");
    let (client, _server) = pair(config()).await;
    let (send, message) = (
        Operation::Send { immediate: Some(1) },
        filled(client.port(), b"marked").await,
    );
    assert_fails(run(&client, send, message).await, unsupported, "immediate");
}
