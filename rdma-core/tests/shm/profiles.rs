//! Each profile behaves as the adapter that it stands for.

use crate::*;
use std::net::Ipv4Addr;

#[test]
fn sizes_are_rounded_and_limited() {
    for (minimum, granted) in [(1, 8), (64, 64)] {
        let profile = Profile::new().round_sizes(minimum).max_inline(40);
        let device = profile
            .attributes(|limits| limits.max_queue_depth = 100)
            .install();
        let host = plan(device.name()).host;
        let queue = CompletionQueue::new(&host.channel, 5, 0).unwrap();
        assert_eq!(queue.capacity(), granted);
        let mut wanted = Capacity::new(5, 70);
        wanted.inline = 128;
        let got = host.queue_pair(RC, wanted).unwrap().capacity();
        assert_eq!(
            (got.send_depth, got.recv_depth, got.inline),
            (granted, 100, 32)
        );
        assert_fails(
            host.queue_pair(RC, Capacity::new(101, 1)),
            ErrorKind::InvalidInput,
        );
    }
}

#[test]
fn devices_meet_only_on_one_fabric_and_unequal_mtus_fail_long_messages() {
    let (wide, apart) = (Profile::new().install(), Profile::new().install());
    let narrow = Profile::new().mtu(Mtu::MIN).beside(&wide).install();
    let acceptor = plan(narrow.name());
    let listener = acceptor.listen();
    let stranger = plan(apart.name()).call(listener.address());
    expect_event!(stranger.cm(), CmEventKind::Rejected(Rejection::NoListener));

    let (client, server) = plan(wide.name()).connect(&acceptor);
    client.exchange(&server, 256);
    server.receive(1, &[server.segment(0, 257)]);
    client.post(2, SEND, &[client.segment(0, 257)]);
    client.fails(2, Status::RemoteInvalidRequest);
}

#[test]
fn only_a_device_with_a_source_key_sends_from_unregistered_memory() {
    let key = Device::open("shm")
        .unwrap()
        .attributes()
        .source_key
        .unwrap();
    let address = b"plain".as_ptr().expose_provenance() as u64;
    let unregistered = [Segment {
        address,
        length: 5,
        key,
    }];

    let (_device, client, server) = plain_pair();
    server.receive(1, &[server.segment(0, 8)]);
    client.run(SEND, &unregistered);
    server.succeeds(1);
    assert_eq!(server.bytes(0, 5), b"plain");
    client.post(2, read(server.remote(0)), &unregistered);
    client.fails(2, Status::LocalProtection);

    let (_device, client, _server) = pair_on(Profile::new().pinning(), |_| ());
    client.post(3, SEND, &unregistered);
    client.fails(3, Status::LocalProtection);
}

#[test]
fn iwarp_rules_are_enforced() {
    let status = |end: &End| end.host.completion().status;
    let (_device, client, server) = pair_on(Profile::new().iwarp(), |_| ());
    client.receive(1, &[]);
    server.post(1, SEND, &[]);
    assert_eq!(status(&server), Status::LocalOperation);

    let (_device, client, _server) = pair_on(Profile::new().iwarp(), |_| ());
    let tagged = client.try_post(Operation::Send { immediate: Some(1) }, &[]);
    assert_refused(tagged, ErrorKind::Unsupported);
    assert_fails(
        MemoryWindow::new(&client.host.domain),
        ErrorKind::Unsupported,
    );
    client.post(1, SEND, &[]);
    assert_eq!(status(&client), Status::ReceiverNotReady);

    let (_device, client, server) = pair_on(Profile::new().iwarp(), |_| ());
    client.run(read(server.remote(0)), &[client.segment(0, 8)]);
    let sink = client.host.region(8, Access::LOCAL_WRITE);
    client.post(1, read(server.remote(0)), &[sink.segment(0, 8).unwrap()]);
    assert_eq!(status(&client), Status::LocalProtection);
}

#[test]
fn the_source_gid_follows_the_address_through_a_table_with_holes() {
    let gid = Gid(Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
    let table = [
        Some((gid, GidType::RoceV1)),
        None,
        Some((gid, GidType::RoceV2)),
    ];
    let (_device, client, _server) = pair_on(Profile::new().gids(table), |_| ());
    assert_eq!(client.queue_pair.query().unwrap().0.gid_index, 2);
    let mut route = Route::new(1, 0, Some(gid));
    route.gid_index = 1;
    assert_fails(
        AddressHandle::new(&client.host.domain, &route),
        ErrorKind::InvalidInput,
    );
}

#[test]
fn an_infiniband_port_sends_from_its_lid_plus_the_offset() {
    let device = Profile::new().infiniband(8, 2).install();
    let host = plan(device.name()).host;
    let end = host.end(QueuePairType::UnreliableDatagram, Capacity::new(1, 1));
    end.queue_pair.initialize(1, 7).unwrap();
    end.queue_pair.activate(0).unwrap();
    let mut route = Route::new(1, 9, None);
    route.lid_offset = 4;
    assert_fails(
        AddressHandle::new(&host.domain, &route),
        ErrorKind::InvalidInput,
    );
    route.lid_offset = 3;
    let send = Operation::SendTo {
        address: &AddressHandle::new(&host.domain, &route).unwrap(),
        queue_pair: end.queue_pair.number(),
        queue_key: 7,
        immediate: None,
    };
    end.receive(1, &[end.segment(0, 40)]);
    end.run(send, &[]);
    let arrival = end.succeeds(1);
    assert_eq!((arrival.source_lid, arrival.has_grh), (11, false));
}

#[test]
fn a_port_that_is_down_has_no_routes_until_it_comes_up() {
    let device = Profile::new().port_down().install();
    let plan = plan(device.name());
    let id = Managed::new(&plan.host.device).id;
    id.resolve_address(None, plan.host.address(), PATIENCE)
        .unwrap();
    assert_fails(
        id.resolve_route(&plan.link, PATIENCE),
        ErrorKind::NetworkDown,
    );
    device.set_port_active(true);
    await_device_event(&plan.host.device, DeviceEvent::PortActive(1));
    id.resolve_route(&plan.link, PATIENCE).unwrap();
}

#[test]
fn responder_resources_are_a_budget_of_the_device_and_a_limit_for_the_peer() {
    let device = Profile::new()
        .attributes(|limits| limits.total_responder_resources = 3)
        .install();
    let (mut connector, acceptor) = (plan(device.name()), plan(device.name()));
    connector.link.initiator_depth = 2;
    let (client, server) = connector.connect(&acceptor);
    let segments = [client.segment(0, 8)];
    let reads = [1, 2].map(|id| SendRequest::new(id, read(server.remote(0)), &segments));
    client.post_all(&reads).unwrap();
    client.succeeds(1);
    client.fails(2, Status::RemoteInvalidRequest);

    let listener = acceptor.listen();
    let second = connector.call(listener.address());
    let its_server = acceptor.prepare(listener.request().0);
    acceptor.accept(&its_server).unwrap();
    expect_event!(second.cm(), CmEventKind::Accepted(_));
    let establish = || {
        second
            .cm()
            .id
            .establish(&second.queue_pair, &connector.link)
    };
    assert_fails(establish(), ErrorKind::InvalidInput);
    drop(server);
    establish().unwrap();
}
