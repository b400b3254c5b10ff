//! What two ends with different settings or devices agree on.

use crate::support::*;

fn agreement(params: &Params) -> [usize; 6] {
    let [mtu, send, recv, read] = [
        params.mtu().bytes(),
        params.send_depth(),
        params.recv_depth(),
        params.read_depth(),
    ]
    .map(|value| value as usize);
    let (buffer, limit) = (params.buffer_size(), params.max_message_size());
    [mtu, send, recv, read, buffer, limit]
}

#[tokio::test]
async fn each_value_is_the_smaller_of_both_ends_whoever_connects() {
    let one = config().mtu(mtu(512)).send_depth(9).recv_depth(3);
    let one = one.read_depth(7).buffer_size(1000).max_message_size(90_000);
    let other = config().mtu(mtu(2048)).send_depth(30).recv_depth(5);
    let other = other.read_depth(2).buffer_size(9000);
    let other = other.max_message_size(20_000);
    let (reversed, forward) = (
        pair_with(other.clone(), one.clone()).await,
        pair_with(one, other).await,
    );
    for pair in [forward, (reversed.1, reversed.0)] {
        assert_eq!(agreement(pair.0.params()), [512, 5, 3, 2, 1000, 20_000]);
        assert_eq!(agreement(pair.1.params()), [512, 3, 5, 2, 1000, 20_000]);
        let too_long = pair.0.feed(vec![0; 20_001]).await;
        assert_fails(too_long, ErrorKind::InvalidInput, &["20001", "20000"]);
        transfer_both_ways(&pair, &[20_000, 1000, 1001]).await;
    }
}

#[tokio::test]
async fn the_read_depth_is_a_power_of_two_whoever_connects() {
    for (client, server) in [(3, 8), (8, 3)] {
        let pair = pair_with(config().read_depth(client), config().read_depth(server)).await;
        let depths = [pair.0, pair.1].map(|end| end.params().read_depth());
        assert_eq!(depths, [2, 2]);
    }
}

#[tokio::test]
async fn every_mtu_carries_messages() {
    let server = endpoint(config());
    for bytes in [256, 512, 1024, 2048, 4096] {
        let pair = connect(&endpoint(config().mtu(mtu(bytes))), &server).await;
        assert_eq!(pair.1.params().mtu(), mtu(bytes));
        transfer_both_ways(&pair, &[bytes as usize, bytes as usize + 1, 9000]).await;
    }
}

#[tokio::test]
async fn unequal_depths_work_down_to_one() {
    for (send, recv) in [(1, 1), (1, 64), (64, 1), (2, 3)] {
        let client = config().send_depth(send).recv_depth(recv);
        let pair = pair_with(client, config().send_depth(64).recv_depth(64)).await;
        let params = pair.0.params();
        assert_eq!((params.send_depth(), params.recv_depth()), (send, recv));
        transfer_both_ways(&pair, &[0, 100_000, 1, 4096, 4097, 9000, 9000, 7]).await;
        tokio::join!(ok(pair.0.close()), ok(pair.1.close()));
    }
}

#[tokio::test]
async fn the_buffer_size_bounds_a_frame() {
    for (buffer_size, frames) in [(256, 16), (1000, 5), (16 << 20, 1)] {
        let (client, server) = pair_with(config(), config().buffer_size(buffer_size)).await;
        transfer(&client, &server, &[4096]).await;
        let stats = client.stats();
        assert_eq!(stats.work_requests - stats.control_requests, frames);
    }
}

#[tokio::test]
async fn depths_shrink_to_what_the_device_holds() {
    let limited = Profile::new().attributes(|limits| limits.max_queue_depth = 16);
    let device = limited.install();
    let pair = pair_of(on(&device).send_depth(u32::MAX).recv_depth(u32::MAX)).await;
    let granted = pair.0.params().granted();
    assert!(granted.send_depth <= 16 && granted.recv_depth <= 16);
    assert_eq!(pair.0.params().send_depth(), pair.1.params().recv_depth());
    transfer_both_ways(&pair, &[20_000; 30]).await;
}

#[tokio::test]
async fn only_one_end_having_immediate_data_is_no_obstacle() {
    let with = Profile::new().install();
    let without = Profile::new().beside(&with);
    let without = without.attributes(|limits| limits.immediate_data = false);
    let without = without.install();
    for (client, server) in [(&with, &without), (&without, &with)] {
        transfer_both_ways(&pair_with(on(client), on(server)).await, &[0, 70_000]).await;
    }
}

async fn every_operation_crosses(pair: &(Connection, Connection)) {
    transfer_both_ways(pair, &[1024, 1025, 65536, 100_000]).await;
    for (from, to) in [(&pair.0, &pair.1), (&pair.1, &pair.0)] {
        let grant = ok(to.grant(vec![0; 65536], Rights::READ | Rights::WRITE)).await;
        for length in [1024, 1025, 65536] {
            let data = pattern(length, length);
            ok(from.write(&grant.token(), 0, data.clone())).await;
            assert!(ok(from.read(&grant.token(), 0, length)).await == data);
        }
    }
}

/// Across the virtual machine's link, or else between two test devices.
#[tokio::test]
async fn ports_with_different_mtus_agree_on_the_smaller() {
    let near = Profile::new().install();
    let far = Profile::new().mtu(mtu(1024)).beside(&near).install();
    let [near, far] = match in_vm() {
        true => [
            (device(), [192, 0, 2, 1]),
            (device().replace('0', "1"), [192, 0, 2, 2]),
        ],
        false => [&near, &far].map(|device| (device.name().to_owned(), [127, 0, 0, 1])),
    }
    .map(|(name, ip)| (endpoint(config().device(name)), std::net::IpAddr::from(ip)));
    for (client, server, agreed) in [
        (&near, &far, 1024),
        (&far, &near, 1024),
        (&near, &near, 4096),
    ] {
        let listener = ok(server.0.listen((server.1, 0))).await;
        let connected = ok(client.0.connect_from(client.1, listener.local_addr())).await;
        let pair = (connected, ok(listener.accept()).await);
        assert_eq!(pair.0.params().mtu(), mtu(agreed));
        assert_eq!(pair.1.params().mtu(), mtu(agreed));
        every_operation_crosses(&pair).await;
    }
}
