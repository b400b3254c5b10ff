//! Who may listen where, and which listener a request reaches.

use crate::*;
use std::net::SocketAddr;

fn listen(device: &Device, address: &str, backlog: u32) -> Result<Managed> {
    let listener = Managed::new(device);
    let listening = listener.id.listen(address.parse().unwrap(), backlog);
    listening.map(|()| listener)
}

fn call(plan: &Plan, address: &str) -> End {
    let client = plan.approach(None, address.parse().unwrap());
    plan.request(&client).unwrap();
    client
}

#[test]
fn addresses_that_overlap_cannot_both_be_listened_on() {
    // Between its fork and its exec, another test's child would keep a closed socket's name.
    in_own_process(check_overlaps);
}

fn check_overlaps() {
    let controls = Profile::new().install();
    let device = Device::open(controls.name()).unwrap();
    let addresses = [
        "127.0.0.1:7",
        "127.0.0.2:7",
        "[::1]:7",
        "0.0.0.0:7",
        "[::]:7",
    ];
    let overlap = ["x..x.", ".x.x.", "..x.x", "xx.x.", "..x.x"];
    for (first, row) in addresses.iter().zip(overlap) {
        let _holder = listen(&device, first, 1).unwrap();
        for (second, mark) in addresses.iter().zip(row.chars()) {
            let refusal = listen(&device, second, 1).err().map(|error| error.kind());
            let expected = (mark == 'x').then_some(ErrorKind::AddrInUse);
            assert_eq!(refusal, expected, "{second} after {first}");
        }
    }
}

#[test]
fn wildcards_serve_their_families() {
    let device = Profile::new().install();
    let plan = plan(device.name());
    let _v4 = listen(&plan.host.device, "0.0.0.0:4", 1).unwrap();
    let refused = call(&plan, "[::1]:4");
    expect_event!(refused.cm(), CmEventKind::Rejected(Rejection::NoListener));

    let v6 = listen(&plan.host.device, "[::]:6", 1).unwrap();
    let refused = call(&plan, "127.0.0.1:6");
    expect_event!(refused.cm(), CmEventKind::Rejected(Rejection::NoListener));

    let v4 = listen(&plan.host.device, "0.0.0.0:6", 1).unwrap();
    for (dialled, reached) in [
        ("[::1]:6", "[::1]:6"),
        ("127.0.0.9:6", "127.0.0.9:6"),
        ("0.0.0.0:6", "127.0.0.1:6"),
        ("[::ffff:127.0.0.1]:6", "127.0.0.1:6"),
    ] {
        let _client = call(&plan, dialled);
        let listener = if reached.starts_with('[') { &v6 } else { &v4 };
        assert_eq!(listener.request().0.address(), reached.parse().unwrap());
    }
}

#[test]
fn an_address_of_another_host_is_not_served() {
    let device = Device::open("shm").unwrap();
    let far: SocketAddr = "[2001:db8::1]:7".parse().unwrap();
    assert!(!device.provider().may_reach(far.ip()));
    let id = Managed::new(&device).id;
    assert_fails(id.listen(far, 1), ErrorKind::AddrNotAvailable);
    let resolving = id.resolve_address(None, far, PATIENCE);
    assert_fails(resolving, ErrorKind::AddrNotAvailable);
}

#[test]
fn requests_beyond_the_backlog_wait_their_turn() {
    let device = Profile::new().install();
    let plan = plan(device.name());
    let listener = listen(&plan.host.device, "127.0.0.1:7", 2).unwrap();
    let clients: Vec<_> = (0..8).map(|_| call(&plan, "127.0.0.1:7")).collect();
    assert!(!is_readable(&clients[7].cm().channel, MOMENT));
    let requests: Vec<_> = clients.iter().map(|_| listener.request().0).collect();
    for request in &requests {
        request.id.reject(b"no").unwrap();
    }
    for client in &clients {
        expect_event!(client.cm(), CmEventKind::Rejected(Rejection::Refused(_)));
    }
}

#[test]
fn a_new_listener_is_found_while_a_connection_to_the_old_one_lives() {
    let device = Profile::new().install();
    let (connector, acceptor) = (plan(device.name()), plan(device.name()));
    let (first, its_server) = connector.connect(&acceptor);
    let address = first.cm().id.peer_addr().unwrap().to_string();

    let listener = eventually("the port", || {
        listen(&acceptor.host.device, &address, 1).ok()
    });
    let second = call(&connector, &address);
    let server = connector.complete(&second, &acceptor, &listener);
    second.exchange(&server, 8);
    first.exchange(&its_server, 8);
}
