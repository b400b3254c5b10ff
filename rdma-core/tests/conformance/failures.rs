//! Requests that fail, and what happens to those around them.

use crate::support::*;

#[test]
fn stopping_flushes_every_receive_once_and_spares_a_neighbour_on_the_queue() {
    let shared = Plan::new();
    let (_peer, stopped) = Plan::new().connect(&shared);
    let (caller, neighbour) = Plan::new().connect(&shared);
    (0..10).for_each(|id| stopped.receive(id, &[stopped.segment(0, 8)]));
    stopped.queue_pair.set_error().unwrap();
    for id in 0..10 {
        let flushed = stopped.host.completion();
        let expected = (id, Status::Flushed, stopped.queue_pair.number());
        assert_eq!((flushed.id, flushed.status, flushed.queue_pair), expected);
    }
    caller.exchange(&neighbour, 100);
    assert!(shared.host.try_completion().is_none());
}

#[test]
fn a_failure_flushes_the_requests_behind_it_signalled_or_not() {
    let (client, server) = pair();
    let segments = [client.segment(0, 8)];
    let mut chain = [1, 2, 3].map(|id| SendRequest::new(id, read(server.remote(0)), &segments));
    chain[0].operation = read(server.remote(MEMORY));
    chain[..2]
        .iter_mut()
        .for_each(|request| request.signaled = false);
    client.receive(4, &[client.segment(8, 8)]);
    client.post_all(&chain).unwrap();
    let mut outcomes = [(); 4]
        .map(|()| client.host.completion())
        .map(|c| (c.id, c.status));
    outcomes.sort_by_key(|&(id, _)| id);
    assert_eq!(outcomes[1..], [2, 3, 4].map(|id| (id, Status::Flushed)));
    match outcomes[0] {
        (1, Status::RemoteAccess) => {}
        (1, Status::Flushed) if is_iwarp(&client.host.device) => {}
        first => panic!("the first request ended as {first:?}"),
    }
}

#[test]
fn a_message_longer_than_its_receive_fails_and_writes_nothing_beyond_it() {
    let (client, server) = pair();
    server.receive(1, &[server.segment(0, 16)]);
    client.post(2, SEND, &[client.fill(0, &pattern(1, 17))]);
    let completion = server.host.completion();
    assert_eq!(completion.id, 1);
    // Soft-RoCE reports it as an operation error.
    let too_long = matches!(
        completion.status,
        Status::LocalLength | Status::LocalOperation
    );
    assert!(too_long, "{completion:?}");
    assert_eq!(server.bytes(16, 1), [0]);
}

#[test]
fn a_segment_outside_its_region_fails_locally() {
    let (client, server) = pair();
    let mut beyond = client.segment(MEMORY - 8, 8);
    beyond.length += 1;
    server.receive(1, &[server.segment(0, 64)]);
    client.post(2, SEND, &[beyond]);
    let completion = client.host.completion();
    // Soft-RoCE flushes the request at fault, and Soft-iWARP calls it an operation error.
    let refusals = [
        Status::LocalProtection,
        Status::Flushed,
        Status::LocalOperation,
    ];
    assert!(
        completion.id == 2 && refusals.contains(&completion.status),
        "{completion:?}"
    );
    let received = server.host.try_completion();
    assert!(received.is_none_or(|received| received.status != Status::Success));
}

#[test]
fn a_send_that_finds_no_receive_fails_without_retries() {
    let (client, _server) = pair_with(|plan| plan.link.rnr_retry_count = 0);
    client.post(1, SEND, &[client.segment(0, 8)]);
    match is_iwarp(&client.host.device) {
        true => expect_event!(client.cm(), CmEventKind::Disconnected),
        false => client.fails(1, Status::ReceiverNotReady),
    }
}

#[test]
fn with_retries_a_send_waits_for_its_receive_except_on_iwarp() {
    let (client, server) = pair();
    client.post(1, SEND, &[client.fill(0, b"patient")]);
    if is_iwarp(&client.host.device) {
        return expect_event!(server.cm(), CmEventKind::Disconnected);
    }
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert!(client.host.try_completion().is_none());
    server.receive(2, &[server.segment(0, 8)]);
    client.succeeds(1);
    server.succeeds(2);
    assert_eq!(server.bytes(0, 7), b"patient");
}

#[test]
fn a_read_needs_the_key_the_range_and_the_right() {
    let cases: [fn(&End, &MemoryRegion) -> RemoteAddress; 3] = [
        |server, _| RemoteAddress {
            key: server.memory.remote_key() ^ 1,
            ..server.remote(0)
        },
        |server, _| server.remote(MEMORY - 7),
        |_, private| remote(private, 0),
    ];
    for case in cases {
        let (client, server) = pair();
        let private = server
            .host
            .region(64, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        private.copy_in(0, b"a secret").unwrap();
        server.fill(0, &[1; MEMORY]);
        client.post(1, read(case(&server, &private)), &[client.segment(0, 8)]);
        client.fails(1, Status::RemoteAccess);
        assert_eq!(client.bytes(0, 8), [0; 8]);
    }
}

/// Posts a WRITE that must be refused. On iWARP it completes once sent, so the refusal shows only
/// as the end of the connection.
fn write_in_vain(client: &End, target: RemoteAddress) {
    client.post(1, write(target), &[client.fill(0, b"intruder")]);
    match is_iwarp(&client.host.device) {
        true => expect_event!(client.cm(), CmEventKind::Disconnected),
        false => client.fails(1, Status::RemoteAccess),
    }
}

#[test]
fn a_write_needs_the_right() {
    let (client, server) = pair();
    let region = server
        .host
        .region(8, Access::LOCAL_WRITE | Access::REMOTE_READ);
    write_in_vain(&client, remote(&region, 0));
    assert_eq!(contents(&region, 0, 8), [0; 8]);
}

#[test]
fn a_key_of_another_domain_is_worthless() {
    let (client, server) = pair();
    let domain = ProtectionDomain::new(&server.host.device).unwrap();
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    let region = MemoryRegion::allocate(&domain, 8, access).unwrap();
    write_in_vain(&client, remote(&region, 0));
    assert_eq!(contents(&region, 0, 8), [0; 8]);
}

#[test]
fn deregistering_revokes_at_once() {
    let (client, server) = pair();
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
    let region = MemoryRegion::register(&server.host.domain, vec![0; 8], access).unwrap();
    let target = remote(&region, 0);
    client.run(write(target), &[client.fill(0, b"accepted")]);
    client.run(read(target), &[client.segment(8, 8)]);
    let bytes = region.deregister().unwrap();
    write_in_vain(&client, target);
    assert_eq!(std::hint::black_box(bytes), b"accepted");
}
