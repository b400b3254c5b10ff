//! The effect of each setting.

use crate::{datagrams, support::*};
use rdma_core::Gid;
use std::net::Ipv6Addr;

fn ip(text: &str) -> Ipv6Addr {
    text.parse().unwrap()
}

fn with_gids(slots: &[Option<(&str, GidType)>]) -> TestDevice {
    let entry = |(text, gid_type)| (Gid(ip(text).octets()), gid_type);
    Profile::new()
        .gids(slots.iter().map(|slot| slot.map(entry)))
        .install()
}

const MIXED_TABLE: [Option<(&str, GidType)>; 6] = [
    Some(("fe80::1", GidType::RoceV1)),
    Some(("fe80::1", GidType::RoceV2)),
    Some(("::ffff:127.0.0.9", GidType::RoceV1)),
    None,
    Some(("fd00::1", GidType::RoceV2)),
    Some(("::ffff:127.0.0.9", GidType::RoceV2)),
];

#[tokio::test]
async fn a_routable_roce_v2_gid_is_chosen_past_v1_link_local_and_holes() {
    for (slots, best) in [(6, 5), (5, 4), (4, 1)] {
        let device = with_gids(&MIXED_TABLE[..slots]);
        let port = open(on(&device)).await;
        assert_eq!((port.gid_index(), port.gid_type()), (best, GidType::RoceV2));
        assert!(format!("{port:?}").contains(&format!("gid_index: {best}, gid_type: RoceV2")));
        let (near, far) = exchanged(&port, RC).await;
        assert_carries(&near, &far, 8).await;
    }
}

#[tokio::test]
async fn the_gid_toward_a_peer_is_that_of_the_source_address() {
    let own = Some(("::ffff:127.0.0.1", GidType::RoceV2));
    let device = with_gids(&[MIXED_TABLE[5], own]);
    let port = Port::toward(&endpoint(on(&device)), "127.0.0.1:1").await;
    assert_eq!(port.unwrap().gid_index(), 1);
}

#[tokio::test]
async fn gid_index_sets_the_source_of_packets() {
    let device = with_gids(&MIXED_TABLE);
    let (near, far) = datagrams::ends(on(&device).gid_index(1)).await;
    post_receive(&far, 64).await;
    datagrams::send_to(&near, far.address(), QUEUE_KEY, b"")
        .await
        .unwrap();
    assert_eq!(
        bounded(far.recv()).await.unwrap().sender.unwrap().gid,
        Some(ip("fe80::1"))
    );
    let ipv4 = Address::new(0, Some(ip("::ffff:127.0.0.9")), 1, 0);
    let unreachable = near.port().destination(ipv4, QUEUE_KEY).await;
    assert_fails(unreachable, ErrorKind::InvalidInput, "GID index 1");
}

#[tokio::test]
async fn the_device_and_port_are_those_named_and_must_be_active() {
    let port = open(config().port(1)).await;
    assert_eq!((port.device(), port.number()), (device().as_str(), 1));
    assert_fails(
        Endpoint::new(config().port(2)),
        ErrorKind::InvalidInput,
        "port 2",
    );
    let device = Profile::new().install();
    let endpoint = endpoint(on(&device));
    device.set_port_active(false);
    assert_fails(
        Port::open(&endpoint).await,
        ErrorKind::NetworkDown,
        device.name(),
    );
}

#[tokio::test]
async fn lid_offset_moves_the_source_lid_within_the_lmc() {
    let device = Profile::new().infiniband(0x40, 2).install();
    let (near, far) = datagrams::ends(on(&device).lid_offset(3)).await;
    assert_eq!((near.address().lid, near.address().gid), (0x43, None));
    post_receive(&far, 64).await;
    datagrams::send_to(&near, far.address(), QUEUE_KEY, b"")
        .await
        .unwrap();
    let sender = bounded(far.recv()).await.unwrap().sender.unwrap();
    assert_eq!((sender.lid, sender.gid), (0x43, None));
    let beyond = Port::open(&endpoint(on(&device).lid_offset(4))).await;
    assert_fails(beyond, ErrorKind::InvalidInput, "0 to 3");
}

#[tokio::test]
async fn the_device_runs_with_the_mtu_service_level_and_traffic_class() {
    // Soft-RoCE takes a service level, but does not keep it.
    let level = if device().starts_with("rxe") { 0 } else { 5 };
    let mtu = Mtu::try_from(512).unwrap();
    let mut host = Host::new(config().mtu(mtu).service_level(5).traffic_class(0x68)).await;
    for (near, far) in [exchanged(&host.port, RC).await, host.pair().await] {
        for params in [near.params(), far.params()] {
            assert_eq!(
                (params.mtu, params.service_level, params.traffic_class),
                (mtu, level, 0x68)
            );
        }
        assert_carries(&near, &far, 5000).await;
    }
}

#[tokio::test]
async fn traffic_class_is_in_a_datagrams_header() {
    let (near, far) = datagrams::ends(config().traffic_class(0x68)).await;
    post_receive(&far, 64).await;
    datagrams::send_to(&near, far.address(), QUEUE_KEY, b"")
        .await
        .unwrap();
    let header = recv(&far).await;
    let is_ipv4 = near.address().gid.unwrap().to_ipv4_mapped().is_some();
    let class = if is_ipv4 {
        header[21]
    } else {
        header[0] << 4 | header[1] >> 4
    };
    assert_eq!(class, 0x68);
}

#[tokio::test]
async fn ends_whose_mtu_settings_differ_cannot_carry_a_long_message() {
    let device = Profile::new().install();
    let near = open(on(&device)).await.queue_pair(RC).await.unwrap();
    let far = open(on(&device).mtu(Mtu::MIN))
        .await
        .queue_pair(RC)
        .await
        .unwrap();
    near.connect(far.address()).await.unwrap();
    far.connect(near.address()).await.unwrap();
    assert_carries(&near, &far, 256).await;
    post_receive(&far, 257).await;
    assert!(
        run(&near, SEND, filled(near.port(), &[0; 257]).await)
            .await
            .is_err()
    );
}

#[tokio::test]
async fn the_requested_depths_are_enforced_whatever_is_granted() {
    let device = Profile::new().round_sizes(64).install();
    let (near, far) = exchanged(&open(on(&device).send_depth(2).recv_depth(3)).await, RC).await;
    let Params {
        requested, granted, ..
    } = near.params();
    assert_eq!((requested.send_depth, requested.recv_depth), (2, 3));
    assert_eq!((granted.send_depth, granted.recv_depth), (64, 64));
    (0..3).for_each(|_| far.post_receive(Buffers::new()).unwrap());
    assert_fails(
        far.post_receive(Buffers::new()),
        ErrorKind::WouldBlock,
        "3 receives",
    );

    device.hold_send_completions(true);
    for _ in 0..2 {
        drop(near.post(SEND, Buffers::new()).await.unwrap());
    }
    let mut third = Box::pin(near.send(Buffers::new()));
    assert_waits(&mut third).await;
    assert_eq!(device.counters().requests, 2);
    device.hold_send_completions(false);
    bounded(third).await.unwrap();
}

#[tokio::test]
async fn depths_shrink_to_the_device_and_segments_do_not() {
    let device = Profile::new()
        .attributes(|limits| limits.max_queue_depth = 8)
        .install();
    let queue_pair = open(on(&device).recv_depth(99)).await.queue_pair(RC).await;
    assert_eq!(queue_pair.unwrap().params().requested.recv_depth, 8);
    let greedy = open(config().recv_segments(99)).await.queue_pair(RC).await;
    assert_fails(greedy, ErrorKind::InvalidInput, "recv_segments is 99");
}

#[tokio::test]
async fn messages_are_inline_up_to_the_limit_or_the_grant() {
    for (limit, longest) in [(16, 16), (1024, 64)] {
        let device = Profile::new().max_inline(64).install();
        let (near, far) = exchanged(&open(on(&device).inline_limit(limit)).await, RC).await;
        assert_carries(&near, &far, longest).await;
        assert_carries(&near, &far, longest + 1).await;
        assert_eq!(device.counters().inline, 1);
    }
}

#[tokio::test]
async fn rnr_retry_count_decides_whether_a_send_waits_for_a_receive() {
    let (near, _far) = exchanged(&open(config().rnr_retry_count(0)).await, RC).await;
    assert_fails(
        run(&near, SEND, Buffers::new()).await,
        ErrorKind::TimedOut,
        "RNR",
    );

    let (near, far) = exchanged(&open(config().rnr_retry_count(7)).await, RC).await;
    let mut posted = near.post(SEND, Buffers::new()).await.unwrap();
    assert_waits(&mut posted).await;
    post_receive(&far, 8).await;
    bounded(posted).await.unwrap();
}

#[tokio::test]
async fn retry_count_and_ack_timeout_decide_how_long_silence_is_borne() {
    for (retries, milliseconds, gives_up) in [(1, 1, true), (7, 1, false), (1, 60_000, false)] {
        let device = Profile::new().install();
        let patience = Duration::from_millis(milliseconds);
        let port = open(on(&device).retry_count(retries).ack_timeout(patience)).await;
        let (near, far) = exchanged(&port, RC).await;
        post_receive(&far, 8).await;
        device.black_hole(true);
        let sending = run(&near, SEND, Buffers::new());
        match gives_up {
            true => assert_fails(sending.await, ErrorKind::TimedOut, "retries exceeded"),
            false => assert_waits(sending).await,
        }
    }
}
