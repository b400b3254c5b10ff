//! How frames become work requests, and what becomes of a completion that matches none.

use crate::support::*;
use rdma_core::Completion;

#[tokio::test]
async fn frames_are_chained_and_signalled_at_the_interval() {
    let mut signaled = Vec::new();
    for interval in [1, 4, 1000] {
        let near = Profile::new().install();
        let far = Profile::new().beside(&near).install();
        let deep = |device| on(device).buffer_size(256).send_depth(16).recv_depth(16);
        let (client, server) = pair_with(deep(&near).signal_interval(interval), deep(&far)).await;
        let open = async {
            while server.stats().pinned_bytes < 20 * 256 {
                transfer(&client, &server, &[25_600]).await;
            }
        };
        bounded(open).await;
        let before = near.counters();
        transfer(&client, &server, &[256_000]).await;
        let (after, stats) = (near.counters(), client.stats());
        let requests = after.requests - before.requests;
        assert!((after.posts - before.posts) * 4 < requests, "{after:?}");
        assert_eq!(stats.work_requests, after.requests);
        assert_eq!(stats.signaled_requests, after.signaled);
        signaled.push((after.signaled - before.signaled) * 100 / requests);
    }
    assert!(
        signaled[0] == 100 && (24..40).contains(&signaled[1]),
        "{signaled:?}"
    );
    assert!(signaled[2] < signaled[1], "{signaled:?}");
}

#[tokio::test]
async fn a_signal_interval_above_the_depth_stalls_nothing() {
    let pair = pair_of(tight(config()).signal_interval(u32::MAX)).await;
    transfer_both_ways(&pair, &[5000, 1, 1, 1, 5000]).await;
    for _ in 0..10 {
        ok(pair.0.feed("inline")).await;
        assert_eq!(ok(pair.1.recv()).await.unwrap(), "inline");
    }
    ok(pair.0.close()).await;
}

#[tokio::test]
async fn a_full_send_queue_makes_senders_wait_although_they_have_credit() {
    let near = Profile::new().install();
    let far = Profile::new().beside(&near).install();
    let (client, server) = pair_with(tight(on(&near)), on(&far)).await;
    near.hold_send_completions(true);
    ok(client.feed(pattern(2000, 0))).await;
    eventually("the stall", || client.stats().send_queue_stalls > 0).await;
    near.hold_send_completions(false);
    expect_all(&server, [2000]).await;
    assert_eq!(near.counters().send_queue_overflows, 0);
}

/// Sends one message, and gives how much `counter` grew.
async fn growth(pair: &(Connection, Connection), length: usize, counter: fn(Stats) -> u64) -> u64 {
    let before = counter(pair.0.stats());
    transfer(&pair.0, &pair.1, &[length]).await;
    counter(pair.0.stats()) - before
}

/// The header takes 4 bytes of a frame where there is no immediate data. Those frames are inline
/// even if they carry only credits.
async fn is_inline(pair: &(Connection, Connection), frame: u32, header: u32) -> bool {
    let counter: fn(Stats) -> u64 = match header {
        0 => |stats| stats.inline_requests,
        _ => |stats| stats.inline_requests - stats.control_requests,
    };
    growth(pair, (frame - header) as usize, counter).await == 1
}

#[tokio::test]
async fn an_inline_limit_that_the_device_refuses_falls_back_to_what_it_grants() {
    let (header, small) = (4 * u32::from(is_iwarp()), Profile::new().max_inline(60));
    let small = small.install();
    for (config, header) in [(config(), header), (on(&small), 0)] {
        let pair = pair_of(config.inline_limit(1024)).await;
        let (params, limit) = (pair.0.params(), pair.0.params().inline_limit());
        assert_eq!(params.requested().inline, 1024);
        assert_eq!(params.granted().inline, limit);
        assert!((1..1024).contains(&limit), "{limit}");
        assert!(is_inline(&pair, limit, header).await);
        assert!(!is_inline(&pair, limit + 1, header).await);
    }
}

#[tokio::test]
async fn the_inline_limit_is_kept_down_to_none() {
    let header = 4 * u32::from(is_iwarp());
    let pair = pair_of(config().inline_limit(32)).await;
    assert!(is_inline(&pair, 32, header).await && !is_inline(&pair, 33, header).await);
    let pair = pair_of(tight(config()).inline_limit(0)).await;
    transfer_both_ways(&pair, &[0, 1, 3000, 0]).await;
    assert_eq!(pair.0.stats().inline_requests, 0);
}

#[tokio::test]
async fn each_queue_asks_for_its_own_number_of_segments() {
    for (sends, receives) in [(3, 1), (1, 4)] {
        let pair = pair_of(config().send_segments(sends).recv_segments(receives)).await;
        let (requested, granted) = (pair.0.params().requested(), pair.0.params().granted());
        let asked = (requested.send_segments, requested.recv_segments);
        assert_eq!(asked, (sends, receives));
        assert!(granted.send_segments >= sends && granted.recv_segments >= receives);
        assert!(granted.recv_segments < attributes().max_segments);
        transfer_both_ways(&pair, &[100_000]).await;
    }
    let listener = ok(endpoint(config()).listen("0.0.0.0:0")).await;
    let greedy = endpoint(config().recv_segments(1000));
    let valid = format!("on {} are 1 to {}", device(), attributes().max_segments);
    let failed = bounded(greedy.connect(listener.local_addr())).await;
    assert_fails(failed, ErrorKind::InvalidInput, &["recv_segments", &valid]);
    let listener = ok(greedy.listen("0.0.0.0:0")).await;
    let refused = bounded(endpoint(config()).connect(listener.local_addr())).await;
    assert_fails(refused, ErrorKind::ConnectionRefused, &["its log says why"]);
}

#[tokio::test]
async fn with_one_send_segment_a_frame_that_needs_a_prefix_is_copied() {
    let device = Profile::new().attributes(|limits| limits.immediate_data = false);
    let device = device.install();
    for (segments, in_place) in [(1, 0), (2, 1)] {
        let pair = pair_of(on(&device).send_segments(segments)).await;
        let grown = growth(&pair, 1000, |stats| stats.zero_copy_requests).await;
        assert_eq!(grown, in_place);
    }
}

#[tokio::test]
async fn an_unexpected_completion_fails_its_connection_unless_it_is_to_be_ignored() {
    for ignore in [false, true] {
        let near = Profile::new().install();
        let far = Profile::new().beside(&near).install();
        let client = endpoint(on(&near).ignore_unexpected_completions(ignore));
        let pairs = pairs(&client, &endpoint(on(&far)), 2).await;
        // An id with its upper half zero belongs to a completion queue's first connection.
        let mut stray = Completion::default();
        (stray.id, stray.queue_pair) = (1_000_000, near.queue_pairs()[0]);
        near.inject_completion(stray);
        eventually("the count", || client.stats().unexpected_completions == 1).await;
        if ignore {
            transfer_both_ways(&pairs[0], &[100]).await;
        } else {
            let (failed, words) = (pairs[0].0.send("x").await, ["unexpected completion"]);
            assert_fails(failed, ErrorKind::ConnectionAborted, &words);
        }
        transfer_both_ways(&pairs[1], &[100]).await;
    }
}
