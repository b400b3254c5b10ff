//! Each injected fault has the effect that other tests rely on.

use crate::*;
use rdma_core::testing::Object;

#[test]
fn a_black_hole_exhausts_the_retries_and_raises_no_event() {
    let (device, client, server) = pair_on(Profile::new(), |plan| plan.link.ack_timeout = 8);
    device.black_hole(true);
    client.post(1, read(RemoteAddress::default()), &[]);
    client.fails(1, Status::RetryExceeded);
    drop(client);
    assert!(!is_readable(&server.cm().channel, MOMENT));
}

#[test]
fn with_unlimited_retries_a_send_outlasts_a_black_hole() {
    let (device, client, server) = pair_on(Profile::new(), |plan| {
        (plan.link.ack_timeout, plan.link.retry_count) = (1, 7);
    });
    server.receive(1, &[]);
    device.black_hole(true);
    client.host.queue.arm().unwrap();
    client.post(2, SEND, &[]);
    assert!(!is_readable(&client.host.channel, MOMENT));
    assert!(server.host.try_completion().is_none());
    device.black_hole(false);
    server.succeeds(1);
    client.succeeds(2);
}

#[test]
fn a_send_slot_is_free_only_once_its_completion_is_polled() {
    let (device, client, server) = pair_on(Profile::new(), |plan| plan.capacity.send_depth = 1);
    (1..=2).for_each(|id| server.receive(id, &[]));
    device.hold_send_completions(true);
    client.post(3, SEND, &[]);
    server.succeeds(1);
    assert!(client.host.try_completion().is_none());
    device.hold_send_completions(false);
    assert_refused(client.try_post(SEND, &[]), ErrorKind::OutOfMemory);
    assert_eq!(device.counters().send_queue_overflows, 1);
    client.succeeds(3);
    client.run(SEND, &[]);
}

#[test]
fn a_partial_post_runs_only_its_front_and_is_counted() {
    let (device, client, server) = plain_pair();
    (0..8).for_each(|id| server.receive(id, &[]));
    let mut chain = [SendRequest::new(9, SEND, &[]); 8];
    (chain[0].signaled, chain[1].inline) = (false, true);
    device.partial_post(3);
    assert_eq!(client.post_all(&chain).unwrap_err().accepted, 3);
    (0..3).for_each(|id| _ = server.succeeds(id));
    assert!(server.host.try_completion().is_none());
    let seen = device.counters();
    assert_eq!(
        (seen.posts, seen.requests, seen.signaled, seen.inline),
        (1, 3, 2, 1)
    );
    client.post_all(&chain[3..]).unwrap();
}

#[test]
fn a_completion_between_poll_and_arm_is_found_only_by_polling_again() {
    let (device, client, server) = plain_pair();
    device.complete_between_poll_and_arm(true);
    server.receive(1, &[]);
    client.post(2, SEND, &[]);
    assert!(server.host.try_completion().is_none());
    server.host.queue.arm().unwrap();
    assert!(!is_readable(&server.host.channel, MOMENT));
    assert_eq!(server.host.try_completion().unwrap().id, 1);
}

#[test]
fn injected_completions_and_events_wake_their_descriptors() {
    let (device, _client, server) = plain_pair();
    let mut completion = Completion::default();
    (completion.id, completion.queue_pair) = (42, server.queue_pair.number());
    assert!(device.queue_pairs().contains(&completion.queue_pair));
    server.host.queue.arm().unwrap();
    device.inject_completion(completion);
    assert!(is_readable(&server.host.channel, PATIENCE));
    server.succeeds(42);
    device.inject_event(DeviceEvent::Fatal);
    await_device_event(&server.host.device, DeviceEvent::Fatal);
}

#[test]
fn the_chosen_creation_fails_and_objects_are_counted() {
    let (device, client, server) = plain_pair();
    device.fail_creation(Object::Region, 2, libc::ENOMEM);
    let allocate = || MemoryRegion::allocate(&client.host.domain, 100, Access::empty());
    let regions = [allocate(), allocate(), allocate()];
    assert_eq!(regions.each_ref().map(Result::is_ok), [true, false, true]);
    assert_eq!(device.live(Object::Region), 4);
    assert_eq!(device.registered_bytes(), 2 * MEMORY as u64 + 200);
    drop((regions, client, server));
    assert_eq!((device.live_objects(), device.registered_bytes()), (0, 0));
}
