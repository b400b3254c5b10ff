//! Addresses, and the device and GID that follow from them. What needs an adapter's addresses
//! runs in the virtual machine.

use crate::support::*;
use rdma_core::{Device, GidType};
use std::net::{IpAddr, SocketAddr};

async fn meet(
    listener: &Listener,
    connect: impl Future<Output = Result<Connection>>,
) -> (Connection, Connection) {
    let pair = (ok(connect).await, ok(listener.accept()).await);
    transfer_both_ways(&pair, &[5000]).await;
    assert_eq!(pair.0.peer_addr().ip(), pair.1.local_addr().ip());
    assert_eq!(pair.1.peer_addr().ip(), pair.0.local_addr().ip());
    assert_eq!(pair.1.peer_addr().port(), pair.0.local_addr().port());
    assert_eq!(pair.0.peer_addr().port(), listener.local_addr().port());
    pair
}

/// Gives the near device another address, and waits until the device has it.
async fn add_address(address: &str) -> SocketAddr {
    let (prefix, gids) = (
        if address.contains(':') {
            "64 nodad"
        } else {
            "32"
        },
        !is_iwarp(),
    );
    ip(&format!("addr replace {address}/{prefix} dev net0"));
    let (device, address) = (Device::open(&device()).unwrap(), address.parse().unwrap());
    eventually("the GID", || !gids || gid_index_of(address).is_some()).await;
    let mut own = device.addresses(1).unwrap().into_iter();
    own.find(|own| own.ip() == address).unwrap()
}

fn gid_index_of(address: IpAddr) -> Option<u32> {
    let mut table = Device::open(&device())
        .unwrap()
        .gids(1)
        .unwrap()
        .into_iter();
    let entry = table.find(|one| one.gid.to_ip() == address && one.gid_type == GidType::RoceV2);
    entry.map(|entry| entry.index)
}

#[tokio::test]
async fn the_ipv6_wildcard_takes_both_versions() {
    let endpoint = endpoint(config());
    let listener = ok(endpoint.listen("[::]:0")).await;
    let port = listener.local_addr().port();
    for (host, is_ipv4) in [
        ("0.0.0.0", true),
        ("127.0.0.1", true),
        ("localhost", true),
        ("::ffff:127.0.0.1", true),
        ("::", false),
        ("::1", false),
    ] {
        let (client, server) = meet(&listener, endpoint.connect((host, port))).await;
        assert!(host == "localhost" || server.peer_addr().is_ipv4() == is_ipv4);
        assert_eq!(client.params().device(), device());
    }
}

#[tokio::test]
async fn an_ipv4_listener_takes_no_ipv6() {
    let endpoint = endpoint(config());
    let listener = ok(endpoint.listen("0.0.0.0:0")).await;
    let refused = bounded(endpoint.connect(("::", listener.local_addr().port()))).await;
    assert_fails(refused, ErrorKind::ConnectionRefused, &["nobody listens"]);
}

#[tokio::test]
async fn ipv6_works_on_a_specific_address_and_link_local_needs_its_scope() {
    let endpoint = endpoint(config());
    let addresses = match in_vm() {
        true => vec![add_address("fd00::7").await, add_address("fe80::7").await],
        false => vec!["[::1]:0".parse().unwrap()],
    };
    for address in addresses {
        let listener = ok(endpoint.listen(address)).await;
        let (client, _) = meet(&listener, endpoint.connect(listener.local_addr())).await;
        assert_eq!(client.peer_addr().ip(), address.ip());
        if matches!(address, SocketAddr::V6(v6) if v6.scope_id() != 0) {
            let unscoped = endpoint.connect((address.ip(), listener.local_addr().port()));
            assert_fails(unscoped.await, ErrorKind::InvalidInput, &["scope id"]);
        }
    }
    let unscoped = endpoint.listen("[fe80::7]:0").await;
    assert_fails(unscoped, ErrorKind::InvalidInput, &["scope id", "%"]);
}

#[tokio::test]
async fn the_source_address_follows_connect_from() {
    let sources: [IpAddr; 2] = match in_vm() {
        true => [[192, 0, 2, 1].into(), add_address("192.0.2.13").await.ip()],
        false => [[127, 0, 0, 1].into(), [127, 0, 0, 3].into()],
    };
    let plain = endpoint(config());
    let listener = ok(plain.listen((sources[0], 0))).await;
    let address = listener.local_addr();
    for source in sources {
        let (client, _) = meet(&listener, plain.connect_from(source, address)).await;
        assert_eq!(client.local_addr().ip(), source);
    }
    let mixed = plain.connect_from("::1".parse().unwrap(), address).await;
    assert_fails(mixed, ErrorKind::InvalidInput, &["IP version"]);
}

#[tokio::test]
#[ignore = "needs Soft-RoCE"]
async fn the_gid_follows_the_source_address_and_the_address_follows_gid_index() {
    let sources: [IpAddr; 2] = [[192, 0, 2, 1].into(), add_address("192.0.2.5").await.ip()];
    let plain = endpoint(config());
    let listener = ok(plain.listen((sources[0], 0))).await;
    let address = listener.local_addr();
    for source in sources {
        let index = gid_index_of(source).unwrap();
        let (client, _) = meet(&listener, plain.connect_from(source, address)).await;
        assert_eq!(client.params().gid_index(), Some(index));
        let forced = endpoint(config().gid_index(index));
        let (client, _) = meet(&listener, forced.connect(address)).await;
        assert_eq!(client.params().gid_index(), Some(index));
        assert_eq!(client.local_addr().ip(), source);
    }
}

#[tokio::test]
async fn a_gid_index_that_cannot_work_names_device_port_and_index() {
    let (empty, words) = (config().gid_index(200), [&device(), "port 1", "index 200"]);
    assert_fails(Endpoint::new(empty), ErrorKind::InvalidInput, &words);
    let unnamed = endpoint(Config::default().gid_index(200));
    let listener = ok(endpoint(Config::default()).listen("0.0.0.0:0")).await;
    let failed = bounded(unnamed.connect(listener.local_addr())).await;
    assert_fails(failed, ErrorKind::InvalidInput, &["index 200"]);
}

#[tokio::test]
#[ignore = "needs Soft-RoCE"]
async fn a_gid_index_of_the_other_ip_version_names_device_port_and_index() {
    assert!(in_vm());
    let listener = ok(endpoint(config()).listen("0.0.0.0:0")).await;
    let index = gid_index_of("2001:db8::1".parse().unwrap()).unwrap();
    let wrong = endpoint(config().gid_index(index));
    let failed = bounded(wrong.connect(("192.0.2.1", listener.local_addr().port()))).await;
    let words = [&device(), "port 1", &format!("index {index}")];
    assert_fails(failed, ErrorKind::InvalidInput, &words);
}

#[tokio::test]
async fn without_a_named_device_the_address_chooses() {
    let endpoint = endpoint(Config::default().connect_timeout(DEADLINE));
    let listener = ok(endpoint.listen("0.0.0.0:0")).await;
    let mut choices = vec![("127.0.0.1", "shm".into()), ("0.0.0.0", "shm".into())];
    if in_vm() {
        choices.push(("192.0.2.1", device()));
        choices.push(("192.0.2.2", device().replace('0', "1")));
    }
    for (host, expected) in choices {
        let address = (host, listener.local_addr().port());
        let (client, server) = meet(&listener, endpoint.connect(address)).await;
        assert_eq!(client.params().device(), expected, "{host}");
        assert_eq!(server.params().device(), expected, "{host}");
    }
}

#[tokio::test]
async fn a_named_device_or_port_is_used_or_the_call_fails() {
    let listener = ok(endpoint(config().port(1)).listen("0.0.0.0:0")).await;
    let (address, unavailable) = (listener.local_addr(), ErrorKind::AddrNotAvailable);
    let (client, _) = meet(&listener, endpoint(config().port(1)).connect(address)).await;
    assert_eq!(client.params().port(), 1);
    let second_port = endpoint(Config::default().port(2));
    let failed = bounded(second_port.connect(address)).await;
    assert_fails(failed, unavailable, &["port 1", "settings rule out"]);
}

#[tokio::test]
#[ignore = "needs the virtual machine"]
async fn an_address_that_the_named_device_does_not_reach_is_an_error() {
    assert!(in_vm());
    let listener = ok(endpoint(config()).listen("0.0.0.0:0")).await;
    let (address, unavailable) = (listener.local_addr(), ErrorKind::AddrNotAvailable);
    let (near, far) = (endpoint(config()), device().replace('0', "1"));
    assert_fails(near.listen("192.0.2.2:0").await, unavailable, &[&far]);
    assert_fails(near.listen("127.0.0.1:0").await, unavailable, &["loopback"]);
    let shm = endpoint(config().device("shm"));
    let foreign = shm.connect("192.0.2.99:1").await;
    assert_fails(foreign, unavailable, &["shm reaches only this host"]);
    let unrouted = bounded(endpoint(Config::default()).connect("192.0.2.99:1")).await;
    assert_fails(unrouted, unavailable, &["192.0.2.99"]);
    let far = endpoint(config().device(far));
    let refused = bounded(far.connect(("192.0.2.2", address.port()))).await;
    assert_fails(refused, ErrorKind::ConnectionRefused, &["does not serve"]);
}
