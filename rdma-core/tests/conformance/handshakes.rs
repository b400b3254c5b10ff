//! What the two ends tell each other, and handshakes that go wrong.

use crate::support::*;

/// Private data that ends in a zero, which padding must not be confused with.
fn data(length: usize) -> Vec<u8> {
    let mut bytes = pattern(9, length);
    bytes
        .iter_mut()
        .skip(1)
        .last()
        .into_iter()
        .for_each(|last| *last = 0);
    bytes
}

#[track_caller]
fn assert_padded(received: &[u8], sent: &[u8]) {
    let padding = received.strip_prefix(sent);
    assert!(
        padding.is_some_and(|rest| rest.iter().all(|&byte| byte == 0)),
        "{received:?}"
    );
}

#[test]
fn private_data_arrives_up_to_the_limit_and_is_refused_beyond_it() {
    for (asked, answered) in [
        (0, 0),
        (1, 1),
        (CmId::MAX_CONNECT_DATA, CmId::MAX_ACCEPT_DATA),
    ] {
        let (mut connector, mut acceptor) = (Plan::new(), Plan::new());
        let listener = acceptor.listen();
        let client = connector.approach(None, listener.address());
        connector.data = data(CmId::MAX_CONNECT_DATA + 1);
        assert_fails(connector.request(&client), ErrorKind::InvalidInput);
        connector.data = data(asked);
        connector.request(&client).unwrap();

        let (request, offer) = listener.request();
        assert_padded(&offer.private_data, &connector.data);
        let server = acceptor.prepare(request);
        acceptor.data = data(CmId::MAX_ACCEPT_DATA + 1);
        assert_fails(acceptor.accept(&server), ErrorKind::InvalidInput);
        acceptor.data = data(answered);
        acceptor.accept(&server).unwrap();
        assert_padded(&connector.establish(&client).private_data, &acceptor.data);
    }
}

#[test]
fn a_rejection_carries_its_data() {
    let listener = Plan::new().listen();
    for length in [0, 1, CmId::MAX_REJECT_DATA] {
        let client = Plan::new().call(listener.address());
        let (request, _) = listener.request();
        let too_long = data(CmId::MAX_REJECT_DATA + 1);
        assert_fails(request.id.reject(&too_long), ErrorKind::InvalidInput);
        request.id.reject(&data(length)).unwrap();
        let reason = expect_event!(client.cm(), CmEventKind::Rejected(Rejection::Refused(r)) => r);
        assert_padded(&reason, &data(length));
    }
}

#[test]
fn dropping_a_request_rejects_it() {
    let listener = Plan::new().listen();
    let client = Plan::new().call(listener.address());
    drop(listener.request());
    expect_event!(client.cm(), CmEventKind::Rejected(Rejection::Refused(_)));
}

#[test]
fn dropping_a_listener_rejects_the_requests_that_it_has_not_read() {
    let listener = Plan::new().listen();
    let client = Plan::new().call(listener.address());
    assert!(is_readable(&listener.channel, PATIENCE));
    drop(listener);
    expect_event!(client.cm(), CmEventKind::Rejected(_));
}

#[test]
fn a_port_without_a_listener_says_so() {
    let plan = Plan::new();
    let listener = plan.listen();
    let client = plan.approach(None, listener.address());
    drop(listener);
    match plan.request(&client) {
        Ok(()) => expect_event!(client.cm(), CmEventKind::Rejected(Rejection::NoListener)),
        refused => _ = assert_fails(refused, ErrorKind::ConnectionRefused),
    }
}

#[test]
fn read_depths_are_reported_from_the_receivers_side() {
    let (mut connector, mut acceptor) = (Plan::new(), Plan::new());
    (
        connector.link.initiator_depth,
        connector.link.responder_resources,
    ) = (8, 4);
    (
        acceptor.link.initiator_depth,
        acceptor.link.responder_resources,
    ) = (4, 2);
    let listener = acceptor.listen();
    let client = connector.call(listener.address());
    let (request, offer) = listener.request();
    assert_eq!((offer.initiator_depth, offer.responder_resources), (4, 8));
    let server = acceptor.prepare(request);
    acceptor.accept(&server).unwrap();
    let depths = |end: &End| {
        let (_, link) = end.queue_pair.query().unwrap();
        (link.initiator_depth, link.responder_resources)
    };
    // An iWARP acceptor may serve as many as were asked for.
    let served = depths(&server).1;
    assert!(
        served == 2 || (served == 8 && is_iwarp(&server.host.device)),
        "{served}"
    );
    connector.link.initiator_depth = served;
    let offer = connector.establish(&client);
    assert_eq!(
        (offer.initiator_depth, offer.responder_resources),
        (served, 4)
    );
    assert_eq!(
        [depths(&client), depths(&server)],
        [(served, 4), (4, served)]
    );
}

#[test]
fn settings_out_of_range_are_refused() {
    let plan = Plan::new();
    let listener = plan.listen();
    let client = plan.approach(None, listener.address());
    let depth = plan.host.device.attributes().max_initiator_depth;
    let mut links = [plan.link; 3];
    links[0].retry_count = 8;
    links[1].rnr_timer = 32;
    links[2].initiator_depth = depth + 1;
    for link in &links {
        let sent = client.cm().id.connect(&client.queue_pair, link, &[]);
        assert_fails(sent, ErrorKind::InvalidInput);
    }
}

#[test]
fn steps_out_of_order_are_errors() {
    let plan = Plan::new();
    let Managed { id, .. } = Managed::new(&plan.host.device);
    let queue_pair = plan.host.queue_pair(RC, plan.capacity).unwrap();
    assert_eq!(
        (id.device(), id.local_addr(), id.peer_addr()),
        (None, None, None)
    );
    assert_eq!(id.path_mtu(), None);
    let outcomes = [
        id.resolve_route(&plan.link, PATIENCE),
        id.prepare(&queue_pair),
        id.connect(&queue_pair, &plan.link, &[]),
        id.establish(&queue_pair, &plan.link),
        id.accept(&queue_pair, &plan.link, &[]),
        id.reject(&[]),
    ];
    assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
}

#[test]
fn receives_posted_before_accepting_take_data_that_overtakes_the_handshake() {
    let (connector, acceptor) = (Plan::new(), Plan::new());
    let listener = acceptor.listen();
    let client = connector.call(listener.address());
    let server = acceptor.prepare(listener.request().0);
    server.receive(1, &[server.segment(0, 8)]);
    acceptor.accept(&server).unwrap();
    connector.establish(&client);
    client.run(SEND, &[client.fill(0, b"early")]);
    assert_eq!(server.succeeds(1).length, 5);
    expect_event!(server.cm(), CmEventKind::Established);
    server.cm().id.notify_established().unwrap();
}
