//! Sends and receives on a reliable connection.

use crate::support::*;

#[test]
fn messages_around_the_mtu_arrive_intact_in_both_directions() {
    let (client, server) = pair();
    let mtu = client.host.device.port(1).unwrap().active_mtu.bytes() as usize;
    for length in [1, 7, mtu - 1, mtu, mtu + 1, 65536, MEMORY] {
        client.exchange(&server, length);
        server.exchange(&client, length);
    }
}

#[test]
fn an_empty_message_fits_an_empty_receive() {
    let (client, server) = pair();
    server.receive(1, &[]);
    server.receive(2, &[server.segment(0, 8)]);
    for id in [1, 2] {
        client.run(SEND, &[]);
        assert_eq!(server.succeeds(id).length, 0);
    }
}

#[test]
fn a_long_chain_keeps_its_order() {
    let (client, server) = pair();
    let sources: Vec<_> = (0..100)
        .map(|id| [client.fill(id * 8, &id.to_le_bytes())])
        .collect();
    let targets: Vec<_> = (0..100).map(|id| [server.segment(id * 8, 8)]).collect();
    let receives = (0..)
        .zip(&targets)
        .map(|(id, segments)| ReceiveRequest { id, segments });
    server.receive_all(&receives.collect::<Vec<_>>()).unwrap();
    let sends = (0..)
        .zip(&sources)
        .map(|(id, segments)| SendRequest::new(id, SEND, segments));
    client.post_all(&sends.collect::<Vec<_>>()).unwrap();
    for id in 0..100 {
        client.succeeds(id);
        server.succeeds(id);
    }
    assert_eq!(server.bytes(0, 800), client.bytes(0, 800));
}

#[test]
fn segments_are_gathered_and_scattered() {
    let (client, server) =
        pair_with(|plan| (plan.capacity.send_segments, plan.capacity.recv_segments) = (3, 2));
    let message = pattern(1, 9000);
    server.receive(1, &[server.segment(20_000, 100), server.segment(0, 10_000)]);
    let parts = [(50_000, 0..1), (0, 1..5000), (30_000, 5000..9000)];
    client.run(
        SEND,
        &parts.map(|(offset, range)| client.fill(offset, &message[range])),
    );
    assert_eq!(server.succeeds(1).length, 9000);
    assert!([server.bytes(20_000, 100), server.bytes(0, 8900)].concat() == message);
    assert_eq!(server.bytes(8900, 8), [0; 8]);
}

#[test]
fn immediate_data_exists_where_the_device_says_so() {
    let (client, server) = pair();
    let (target, immediate) = (server.remote(100), Some(1));
    (0..3).for_each(|id| server.receive(id, &[server.segment(0, 64)]));
    for operation in [
        Operation::Send { immediate },
        Operation::Write { target, immediate },
    ] {
        let posted = client.try_post(operation, &[client.segment(0, 8)]);
        let claimed = client.host.device.attributes().immediate_data;
        assert_supported(posted.map_err(|refusal| refusal.error), claimed);
    }
    client.try_post(SEND, &[client.segment(0, 8)]).unwrap();
    server.succeeds(0);
}

#[test]
fn immediate_data_arrives_in_host_order() {
    let (client, server) = pair();
    let (immediate, segments) = (Some(0x0102_0304), [client.fill(0, b"payload")]);
    let send = Operation::Send { immediate };
    let write = Operation::Write {
        target: server.remote(100),
        immediate,
    };
    for (operation, immediate, written) in [
        (send, immediate, false),
        (write, immediate, true),
        (SEND, None, false),
    ] {
        server.receive(1, &[server.segment(0, 64)]);
        client.run(operation, &segments);
        let got = server.succeeds(1);
        assert_eq!(
            (got.immediate, got.written, got.length),
            (immediate, written, 7)
        );
    }
    assert_eq!(server.bytes(100, 7), b"payload");
}

#[test]
fn too_large_an_inline_wish_falls_back_to_a_size_that_works() {
    let (client, server) = pair_with(|plan| plan.capacity.inline = 1 << 20);
    let granted = client.queue_pair.capacity().inline as usize;
    assert!((1..MEMORY).contains(&granted), "{granted}");
    let post_inline = |bytes: &[u8]| {
        let (address, length) = (
            bytes.as_ptr().expose_provenance() as u64,
            bytes.len() as u32,
        );
        let unregistered = [Segment {
            address,
            length,
            key: 0,
        }];
        let mut request = SendRequest::new(1, SEND, &unregistered);
        request.inline = true;
        client.post_all(&[request])
    };
    assert_refused(
        post_inline(&pattern(1, granted + 1)),
        ErrorKind::InvalidInput,
    );

    server.receive(2, &[server.segment(0, granted)]);
    let mut message = pattern(2, granted);
    post_inline(&message).unwrap();
    std::hint::black_box(&mut message).fill(0);
    client.succeeds(1);
    server.succeeds(2);
    assert_eq!(server.bytes(0, granted), pattern(2, granted));
    client.exchange(&server, granted + 1);
}

#[test]
fn only_signalled_sends_complete_and_they_free_the_slots_before_them() {
    let (client, server) = pair_with(|plan| plan.capacity.send_depth = 4);
    let segments = [client.segment(0, 8)];
    let rounds = u64::from(client.queue_pair.capacity().send_depth);
    for round in 0..rounds {
        let mut chain =
            [0, 1, 2, 3].map(|index| SendRequest::new(round * 4 + index, SEND, &segments));
        chain[..3]
            .iter_mut()
            .for_each(|request| request.signaled = false);
        chain
            .iter()
            .for_each(|request| server.receive(request.id, &[server.segment(0, 8)]));
        client.post_all(&chain).unwrap();
        client.succeeds(round * 4 + 3);
        chain
            .iter()
            .for_each(|request| _ = server.succeeds(request.id));
    }
    assert!(client.host.try_completion().is_none());
}

#[test]
fn threads_may_post_to_one_queue_pair_at_once() {
    let (client, server) = pair();
    (0..100).for_each(|id| server.receive(id, &[server.segment(id as usize, 1)]));
    std::thread::scope(|scope| {
        for values in [0..50, 50..100] {
            let send = |value: u8| client.post(0, SEND, &[client.fill(value.into(), &[value])]);
            scope.spawn(move || values.for_each(send));
        }
    });
    for id in 0..100 {
        client.succeeds(0);
        server.succeeds(id);
    }
    let (low, high): (Vec<_>, Vec<_>) = server.bytes(0, 100).into_iter().partition(|&v| v < 50);
    assert_eq!([low, high].concat(), Vec::from_iter(0..100));
}
