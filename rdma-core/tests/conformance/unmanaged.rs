//! RC, UC and UD queue pairs that find each other without the connection manager.

use crate::support::*;

const UC: QueuePairType = QueuePairType::UnreliableConnected;
const UD: QueuePairType = QueuePairType::UnreliableDatagram;
const QUEUE_KEY: u32 = 0x1111_1111;
/// The room for a route header in front of every datagram.
const HEADER: usize = 40;

/// The way from the device to itself.
fn route(host: &Host) -> Route {
    let port = host.device.port(1).unwrap();
    let gids = host.device.gids(1).unwrap();
    let own = (GidType::RoceV2, host.address().ip());
    let routable = gids
        .iter()
        .find(|entry| (entry.gid_type, entry.gid.to_ip()) == own);
    let entry = routable.unwrap_or(&gids[0]);
    let mut route = Route::new(1, port.lid, port.needs_gid.then_some(entry.gid));
    route.gid_index = entry.index as u8;
    route
}

fn initialized(kind: QueuePairType) -> [End; 2] {
    let (host, capacity) = (Host::new(), Capacity::new(16, 16));
    let ends = [host, Host::new()].map(|host| host.end(kind, capacity));
    ends.iter()
        .for_each(|end| end.queue_pair.initialize(1, QUEUE_KEY).unwrap());
    ends
}

fn peer(end: &End, first_packet: u32) -> Peer {
    Peer {
        route: route(&end.host),
        queue_pair: end.queue_pair.number(),
        first_packet,
    }
}

fn connected(kind: QueuePairType, adjust: fn(&mut LinkSettings)) -> [End; 2] {
    let [near, far] = initialized(kind);
    let mut link = Plan::on(near.host.clone()).link;
    adjust(&mut link);
    // So close to the end of the 24 bits that the packet numbers wrap.
    near.queue_pair
        .connect(&peer(&far, 5), 0xff_fffe, &link)
        .unwrap();
    far.queue_pair
        .connect(&peer(&near, 0xff_fffe), 5, &link)
        .unwrap();
    [near, far]
}

#[test]
fn only_iwarp_needs_the_connection_manager() {
    let [near, far] = initialized(RC);
    let link = Plan::on(near.host.clone()).link;
    let connected = near.queue_pair.connect(&peer(&far, 5), 6, &link);
    assert_supported(connected, !is_iwarp(&near.host.device));
}

#[test]
fn uc_and_ud_exist_where_the_device_says_so() {
    let host = Host::new();
    let claimed = host.device.attributes().unreliable_transports;
    for kind in [UC, UD] {
        assert_supported(host.queue_pair(kind, Capacity::new(16, 16)), claimed);
    }
    assert_supported(AddressHandle::new(&host.domain, &route(&host)), claimed);
}

#[test]
fn rc_carries_messages_writes_and_reads() {
    let [near, far] = connected(RC, |_| ());
    near.exchange(&far, 20_000);
    far.exchange(&near, 1);
    near.run(write(far.remote(0)), &[near.fill(0, b"one-sided")]);
    near.run(read(far.remote(0)), &[near.segment(100, 9)]);
    assert_eq!(near.bytes(100, 9), b"one-sided");
    let (found, expected) = (near.queue_pair.query().unwrap().0, route(&near.host));
    assert_eq!(
        (found.port, found.lid, found.gid),
        (1, expected.lid, expected.gid)
    );
}

#[test]
fn rc_gives_up_on_a_peer_that_is_gone() {
    let [near, far] = connected(RC, |link| link.ack_timeout = 10);
    drop(far);
    near.post(1, SEND, &[near.segment(0, 8)]);
    near.fails(1, Status::RetryExceeded);
}

#[test]
fn a_gid_index_that_is_not_in_the_table_is_named_in_the_error() {
    let [near, far] = initialized(RC);
    let mut peer = peer(&far, 0);
    (peer.route.gid, peer.route.gid_index) = (Some(far.host.device.gids(1).unwrap()[0].gid), 250);
    let error = near
        .queue_pair
        .connect(&peer, 0, &LinkSettings::new(Mtu::MIN))
        .unwrap_err();
    for part in [near.host.device.name(), "port 1", "GID index 250"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn uc_carries_messages_and_writes_but_no_reads() {
    let [near, far] = connected(UC, |_| ());
    assert_refused(
        near.try_post(read(far.remote(0)), &[near.segment(0, 8)]),
        ErrorKind::InvalidInput,
    );
    near.run(write(far.remote(50_000)), &[near.fill(0, b"unreliable")]);
    near.exchange(&far, 20_000);
    assert_eq!(far.bytes(50_000, 10), b"unreliable");
    far.exchange(&near, 1);
}

#[test]
fn uc_does_not_wait_for_a_receive() {
    let [near, far] = connected(UC, |_| ());
    near.run(SEND, &[near.segment(0, 8)]);
    assert!(far.host.try_completion().is_none());
}

struct Datagrams {
    sender: End,
    receiver: End,
    address: AddressHandle,
}

impl Datagrams {
    fn new() -> Self {
        let [sender, receiver] = initialized(UD);
        sender.queue_pair.activate(1).unwrap();
        receiver.queue_pair.activate(2).unwrap();
        let address = AddressHandle::new(&sender.host.domain, &route(&receiver.host)).unwrap();
        Self {
            sender,
            receiver,
            address,
        }
    }

    fn send_to(&self, queue_key: u32, immediate: Option<u32>) -> Operation<'_> {
        let (address, queue_pair) = (&self.address, self.receiver.queue_pair.number());
        Operation::SendTo {
            address,
            queue_pair,
            queue_key,
            immediate,
        }
    }
}

#[test]
fn a_datagram_lands_behind_the_header_and_names_its_sender() {
    let link = Datagrams::new();
    let Datagrams {
        sender, receiver, ..
    } = &link;
    let port = sender.host.device.port(1).unwrap();
    for (length, immediate) in [
        (0, Some(9)),
        (1, None),
        (port.active_mtu.bytes() as usize, None),
    ] {
        let message = pattern(6, length);
        receiver.receive(1, &[receiver.segment(0, HEADER + length)]);
        let segments = Vec::from_iter((length > 0).then(|| sender.fill(0, &message)));
        sender.run(link.send_to(QUEUE_KEY, immediate), &segments);
        let got = receiver.succeeds(1);
        assert_eq!(
            (got.length as usize, got.immediate),
            (HEADER + length, immediate)
        );
        assert_eq!(got.source_queue_pair, sender.queue_pair.number());
        assert_eq!(got.has_grh, port.needs_gid);
        assert!(receiver.bytes(HEADER, length) == message);
    }
}

#[test]
fn a_datagram_with_the_wrong_queue_key_is_dropped() {
    let link = Datagrams::new();
    let Datagrams {
        sender, receiver, ..
    } = &link;
    receiver.receive(1, &[receiver.segment(0, 64)]);
    sender.run(
        link.send_to(QUEUE_KEY + 1, None),
        &[sender.fill(0, b"wrong")],
    );
    sender.run(link.send_to(QUEUE_KEY, None), &[sender.fill(0, b"right")]);
    receiver.succeeds(1);
    assert_eq!(receiver.bytes(HEADER, 5), b"right");
}

#[test]
fn ud_refuses_what_it_cannot_carry() {
    let link = Datagrams::new();
    let Datagrams {
        sender, receiver, ..
    } = &link;
    let mtu = sender.host.device.port(1).unwrap().active_mtu.bytes() as usize;
    for (operation, length) in [
        (link.send_to(QUEUE_KEY, None), mtu + 1),
        (SEND, 8),
        (write(receiver.remote(0)), 8),
    ] {
        let posted = sender.try_post(operation, &[sender.segment(0, length)]);
        assert_refused(posted, ErrorKind::InvalidInput);
    }
}
