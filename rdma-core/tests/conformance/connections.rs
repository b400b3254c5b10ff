//! Addresses, paths and the end of a connection.

use crate::support::*;
use std::{
    net::{Ipv4Addr, SocketAddr},
    process::Stdio,
};

#[test]
fn every_address_of_the_device_connects_and_both_ends_agree_on_who_they_are() {
    let (connector, acceptor) = (Plan::new(), Plan::new());
    let device = &acceptor.host.device;
    for address in device.addresses(1).unwrap() {
        // A link-local address that is still being probed for duplicates cannot be used yet.
        eventually("the address", || std::net::UdpSocket::bind(address).ok());
        let listener = Managed::listener(device, address);
        let client = connector.approach(Some(address), listener.address());
        connector.request(&client).unwrap();
        let server = connector.complete(&client, &acceptor, &listener);
        client.exchange(&server, 100);

        let (near, far) = (&client.cm().id, &server.cm().id);
        let plain = |address: Option<SocketAddr>| address.map(|at| (at.ip(), at.port()));
        assert_eq!(plain(near.peer_addr()), plain(Some(listener.address())));
        assert_eq!(plain(far.local_addr()), plain(near.peer_addr()));
        assert_eq!(plain(far.peer_addr()), plain(near.local_addr()));
        assert_eq!(near.local_addr().unwrap().ip(), address.ip());
        for id in [near, far] {
            assert_eq!(id.device(), Some((device.name().to_owned(), 1)));
        }
        let (route, _) = client.queue_pair.query().unwrap();
        // Where GIDs are IP addresses, the route must use the routable one of the source address.
        let gids = device.gids(1).unwrap();
        let source = gids
            .iter()
            .find(|entry| entry.index == route.gid_index.into())
            .unwrap();
        if gids.iter().any(|entry| entry.gid.to_ip() == address.ip()) {
            assert_eq!(
                (source.gid_type, source.gid.to_ip()),
                (GidType::RoceV2, address.ip())
            );
        }
    }
}

#[test]
fn a_wildcard_listener_learns_the_device_from_each_request() {
    let listener = Managed::listener(&device(), (Ipv4Addr::UNSPECIFIED, 0).into());
    let mut ends = Vec::new();
    for device in [device(), far_device()] {
        let [connector, acceptor] = [(); 2].map(|()| Plan::on(Host::on(device.clone())));
        let address = (acceptor.host.address().ip(), listener.address().port());
        let client = connector.call(address.into());
        let server = connector.complete(&client, &acceptor, &listener);
        assert_eq!(server.cm().id.device().unwrap().0, device.name());
        client.exchange(&server, 100);
        ends.push((client, server));
    }
}

#[test]
fn a_port_has_one_listener_at_a_time() {
    let plan = Plan::new();
    let first = plan.listen();
    let address = first.address();
    assert_ne!(address.port(), 0);
    let listen = || Managed::new(&plan.host.device).id.listen(address, 1);
    assert_fails(listen(), ErrorKind::AddrInUse);
    drop(first);
    eventually("the port to be free", || listen().ok());
}

#[test]
fn an_address_of_no_device_cannot_be_listened_on() {
    // Binding sends nothing, and this address is reserved for documentation.
    let foreign = "198.51.100.1:0".parse().unwrap();
    assert_fails(
        Managed::new(&device()).id.listen(foreign, 1),
        ErrorKind::AddrNotAvailable,
    );
}

#[test]
fn loopback_is_served_exactly_where_the_provider_says_so() {
    let device = device();
    let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let (listener, connector) = (Managed::new(&device), Managed::new(&device));
    let listening = listener.id.listen(loopback, 1);
    if device.provider().may_reach(loopback.ip()) {
        listening.unwrap();
        connector
            .id
            .resolve_address(None, listener.address(), PATIENCE)
            .unwrap();
        expect_event!(connector, CmEventKind::AddressResolved);
    } else {
        assert_fails(listening, ErrorKind::AddrNotAvailable);
        let resolving = connector.id.resolve_address(None, loopback, PATIENCE);
        assert_fails(resolving, ErrorKind::AddrNotAvailable);
    }
}

#[test]
fn a_link_local_address_without_its_scope_is_refused() {
    let listening = Managed::new(&device())
        .id
        .listen("[fe80::1]:0".parse().unwrap(), 1);
    let kind = listening.unwrap_err().kind();
    assert!(
        matches!(kind, ErrorKind::InvalidInput | ErrorKind::AddrNotAvailable),
        "{kind:?}"
    );
}

/// Connects with the smallest of `bound` and the MTUs that the two ids report.
fn connect_with_common_mtu(near: Device, far: Device, bound: Mtu) -> (End, End, Mtu) {
    let (mut connector, mut acceptor) = (Plan::on(Host::on(near)), Plan::on(Host::on(far)));
    let listener = acceptor.listen();
    let client = connector.call(listener.address());
    let server = acceptor.prepare(listener.request().0);
    let [ours, theirs] = [&client, &server].map(|end| end.cm().id.path_mtu().unwrap());
    let mtu = bound.min(ours).min(theirs);
    (connector.link.mtu, acceptor.link.mtu) = (mtu, mtu);
    acceptor.accept(&server).unwrap();
    connector.establish(&client);
    (client, server, mtu)
}

#[test]
fn ends_with_different_mtus_run_with_the_smaller_whichever_connects() {
    let active = |device: Device| device.port(1).unwrap().active_mtu;
    let (own, smaller) = (active(device()), active(device()).min(active(far_device())));
    for (near, far, bound, expected) in [
        (device(), far_device(), Mtu::MAX, smaller),
        (far_device(), device(), Mtu::MAX, smaller),
        (device(), device(), Mtu::MIN, Mtu::MIN),
        (device(), device(), Mtu::MAX, own),
    ] {
        let (client, server, mtu) = connect_with_common_mtu(near, far, bound);
        assert_eq!(mtu, expected);
        for (active, passive) in [(&client, &server), (&server, &client)] {
            // iWARP leaves the packet size to TCP.
            if !is_iwarp(&active.host.device) {
                assert_eq!(active.queue_pair.query().unwrap().1.mtu, mtu);
            }
            for length in [1024, 1025, 65536] {
                active.exchange(passive, length);
                let data = pattern(5, length);
                active.run(write(passive.remote(0)), &[active.fill(0, &data)]);
                active.run(
                    read(passive.remote(0)),
                    &[active.segment(MEMORY / 2, length)],
                );
                assert!(active.bytes(MEMORY / 2, length) == data);
            }
        }
    }
}

#[test]
fn both_queue_pairs_run_with_the_settings_given() {
    let (client, server) = pair_with(|plan| {
        let link = &mut plan.link;
        (link.ack_timeout, link.retry_count) = (19, 5);
        (link.rnr_retry_count, link.rnr_timer) = (4, 3);
        link.traffic_class = Some(32);
    });
    client.exchange(&server, 100);
    for end in [client, server] {
        let (route, link) = end.queue_pair.query().unwrap();
        assert_eq!(route.port, 1);
        assert_eq!((link.ack_timeout, link.retry_count), (19, 5));
        assert_eq!((link.rnr_retry_count, link.rnr_timer), (4, 3));
        assert_eq!(route.traffic_class, 32);
    }
}

#[test]
fn either_end_can_disconnect_and_both_hear_of_it() {
    for connector_leaves in [true, false] {
        let (mut leaver, mut stayer) = pair();
        leaver.exchange(&stayer, 8);
        if !connector_leaves {
            std::mem::swap(&mut leaver, &mut stayer);
        }
        stayer.receive(1, &[stayer.segment(0, 8)]);
        leaver.queue_pair.set_error().unwrap();
        leaver.cm().id.disconnect().unwrap();
        expect_event!(stayer.cm(), CmEventKind::Disconnected);
        stayer.queue_pair.set_error().unwrap();
        stayer.cm().id.disconnect().unwrap();
        stayer.fails(1, Status::Flushed);
        expect_event!(leaver.cm(), CmEventKind::Disconnected);
    }
}

#[test]
fn what_arrived_before_the_peer_left_stays_in_the_queue() {
    let (client, server) = pair();
    server.receive(1, &[server.segment(0, 8)]);
    client.run(SEND, &[client.fill(0, b"farewell")]);
    // On iWARP a send completes before it arrives, but a READ behind it does not.
    client.run(read(RemoteAddress::default()), &[]);
    drop(client);
    expect_event!(server.cm(), CmEventKind::Disconnected);
    server.succeeds(1);
    assert_eq!(server.bytes(0, 8), b"farewell");
}

#[test]
fn a_killed_peer_is_reported_as_disconnected() {
    let plan = Plan::new();
    if let Some(address) = child_argument() {
        let client = plan.call(address.parse().unwrap());
        plan.establish(&client);
        client.run(SEND, &[client.fill(0, b"doomed")]);
        return std::thread::sleep(PATIENCE * 2);
    }
    let listener = plan.listen();
    let mut peer = child(&listener.address().to_string())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let server = plan.prepare(listener.request().0);
    server.receive(1, &[server.segment(0, 8)]);
    plan.accept(&server).unwrap();
    expect_event!(server.cm(), CmEventKind::Established);
    server.succeeds(1);
    assert_eq!(server.bytes(0, 6), b"doomed");
    peer.kill().unwrap();
    peer.wait().unwrap();
    expect_event!(server.cm(), CmEventKind::Disconnected);
}
