//! Posts that are refused, whole or in part.

use crate::support::*;
use nix::errno::Errno;

#[test]
fn a_full_receive_queue_reports_its_own_code_and_not_a_stale_errno() {
    let end = Host::new().end(RC, Capacity::new(1, 5));
    end.queue_pair.initialize(1, 0).unwrap();
    let depth = end.queue_pair.capacity().recv_depth as usize;
    let segments = &[end.segment(0, 8)];
    let chain = vec![ReceiveRequest { id: 1, segments }; depth * 2];
    Errno::EAGAIN.set();
    let refusal = end.receive_all(&chain).unwrap_err();
    assert_eq!(refusal.error.kind(), ErrorKind::OutOfMemory, "{refusal}");
    // Soft-iWARP has more room than it admits to.
    assert!(refusal.accepted >= depth, "{} of {depth}", refusal.accepted);
    assert_refused(end.receive_all(&chain), ErrorKind::OutOfMemory);
}

#[test]
fn a_chain_longer_than_the_send_queue_runs_exactly_its_accepted_part() {
    let (client, server) = pair_with(|plan| plan.capacity = Capacity::new(3, 512));
    let depth = client.queue_pair.capacity().send_depth as usize;
    let segments = [client.segment(0, 8)];
    let chain: Vec<_> = (0..400)
        .map(|id| SendRequest::new(id, SEND, &segments))
        .collect();
    (0..400).for_each(|id| server.receive(id, &[server.segment(0, 8)]));
    Errno::EAGAIN.set();
    let refusal = client.post_all(&chain).unwrap_err();
    assert_eq!(refusal.error.kind(), ErrorKind::OutOfMemory, "{refusal}");
    assert!(refusal.accepted >= depth, "{} of {depth}", refusal.accepted);
    let accepted = refusal.accepted as u64;
    for id in 0..accepted {
        client.succeeds(id);
        assert_eq!(server.succeeds(id).length, 8);
    }
    client.run(SEND, &[client.segment(0, 5)]);
    assert_eq!(server.succeeds(accepted).length, 5);
}

#[test]
fn a_bad_request_stops_a_chain_and_spares_the_connection() {
    let (client, server) = pair();
    let good = [client.segment(0, 8)];
    let too_many = vec![good[0]; client.queue_pair.capacity().send_segments as usize + 1];
    let mut chain: Vec<_> = (0..8).map(|id| SendRequest::new(id, SEND, &good)).collect();
    chain[3].segments = &too_many;
    chain[..3]
        .iter_mut()
        .for_each(|request| request.signaled = false);
    (0..8).for_each(|id| server.receive(id, &[server.segment(0, 8)]));
    let refusal = client.post_all(&chain).unwrap_err();
    assert_eq!(
        (refusal.accepted, refusal.error.kind()),
        (3, ErrorKind::InvalidInput)
    );
    client.run(SEND, &[client.segment(0, 5)]);
    assert_eq!(
        [0, 1, 2, 3].map(|id| server.succeeds(id).length),
        [8, 8, 8, 5]
    );
}

#[test]
fn an_unsignalled_send_is_refused_only_above_the_devices_limit() {
    let (client, server) = pair();
    let limit = client.host.device.attributes().max_unsignaled_length;
    for length in [4095, 4096] {
        let segments = [client.segment(0, length as usize)];
        let mut request = SendRequest::new(1, SEND, &segments);
        request.signaled = false;
        if length > limit {
            assert_refused(client.post_all(&[request]), ErrorKind::InvalidInput);
            continue;
        }
        server.receive(1, &[server.segment(0, 4096)]);
        client.post_all(&[request]).unwrap();
        assert_eq!(server.succeeds(1).length, length);
    }
    client.exchange(&server, 4096);
}

#[test]
fn a_send_before_the_connection_is_refused_and_never_runs() {
    let (connector, acceptor) = (Plan::new(), Plan::new());
    let listener = acceptor.listen();
    let client = connector.approach(None, listener.address());
    assert_refused(
        client.try_post(SEND, &[client.segment(0, 3)]),
        ErrorKind::InvalidInput,
    );
    connector.request(&client).unwrap();
    let server = connector.complete(&client, &acceptor, &listener);
    client.exchange(&server, 8);
}

#[test]
fn a_receive_before_initialisation_is_refused() {
    let end = Host::new().end(RC, Capacity::new(1, 1));
    let request = ReceiveRequest {
        id: 1,
        segments: &[end.segment(0, 8)],
    };
    assert_refused(end.receive_all(&[request]), ErrorKind::InvalidInput);
}

#[test]
fn a_read_cannot_be_inline() {
    let (client, server) = pair_with(|plan| plan.capacity.inline = 64);
    let segments = [client.segment(0, 8)];
    let mut request = SendRequest::new(1, read(server.remote(0)), &segments);
    request.inline = true;
    assert_refused(client.post_all(&[request]), ErrorKind::InvalidInput);
}
