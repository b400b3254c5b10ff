//! The send queue's slots are counted apart from credits, and a refused post is never repeated.

use crate::support::*;
use futures::future::join_all;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Each message fills a frame.
const LENGTH: usize = 256;

fn shallow() -> Config {
    events_only(config())
        .send_depth(4)
        .recv_depth(4)
        .read_depth(1)
        .buffer_size(LENGTH)
}

#[tokio::test]
async fn credits_that_arrive_before_send_completions_do_not_overflow_the_send_queue() {
    const COUNT: usize = 300;
    let rig = Rig::new(shallow());
    let (near, far) = rig.pair().await;
    rig.near_device.hold_send_completions(true);
    let both_ways = |end: Arc<Connection>| {
        tokio::spawn(async move {
            let (sent, ()) = tokio::join!(
                send_series(&end, COUNT, LENGTH),
                expect_series(&end, COUNT, LENGTH)
            );
            sent.unwrap();
        })
    };
    let ends = [both_ways(near.clone()), both_ways(far.clone())];
    let overflows = || rig.near_device.counters().send_queue_overflows;
    eventually("the sender waits for slots", || {
        near.stats().send_queue_stalls + overflows() > 0
    })
    .await;
    // Credit updates need slots too, and run out of them a little later.
    eventually("the peer waits for credit", || {
        far.stats().credit_stalls > 0
    })
    .await;
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!(overflows(), 0);
    assert_eq!(far.stats().messages_received, 4);
    assert!(!ends[0].is_finished());

    rig.near_device.hold_send_completions(false);
    for outcome in bounded(join_all(ends)).await {
        outcome.unwrap();
    }
    for device in [&rig.near_device, &rig.far_device] {
        let counters = device.counters();
        assert_eq!(
            (counters.send_queue_overflows, counters.receiver_not_ready),
            (0, 0)
        );
    }
}

/// A message that says when the runtime lets go of it.
struct Watched(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.fetch_add(1, SeqCst);
    }
}

#[tokio::test]
async fn a_chain_that_is_posted_in_part_runs_at_most_once_and_keeps_its_buffers() {
    let rig = Rig::new(
        events_only(config())
            .buffer_size(LENGTH)
            .credit_threshold(1),
    );
    let (near, far) = rig.pair().await;
    // The window grows to its 16 data receives only as the pool does, in the background.
    let load = async {
        while far.stats().pinned_bytes < 20 * (LENGTH as u64 + 8).next_multiple_of(64) {
            let sent = send_series(&near, 200, LENGTH);
            tokio::join!(sent, expect_series(&far, 200, LENGTH))
                .0
                .unwrap();
        }
    };
    bounded(load).await;
    // The answer brings back every credit.
    bounded(far.send("")).await.unwrap();
    bounded(near.recv()).await.unwrap();

    // One message of 8 frames is one chain, whose first 3 requests are unsignalled.
    let (freed, before) = (Arc::new(AtomicUsize::new(0)), rig.near_device.counters());
    let long = Bytes::from_owner(Watched(pattern(8 * LENGTH - 4, 0), freed.clone()));
    rig.near_device.partial_post(3);
    near.feed(long).await.unwrap();
    let after = rig.near_device.counters();
    assert_eq!(after.posts - before.posts, 1);
    let watch = async {
        while !rig.near_device.queue_pairs().is_empty() {
            // The queue pair may go between the two looks, but not before the buffer is checked.
            assert!(freed.load(SeqCst) == 0 || rig.near_device.queue_pairs().is_empty());
            tokio::task::yield_now().await;
        }
    };
    let later = join_all((0..8).map(|index| near.send(pattern(LENGTH, index))));
    let (later, ()) = bounded(async { tokio::join!(later, watch) }).await;
    for outcome in later.into_iter().chain([near.flush().await]) {
        assert_error(
            &outcome.unwrap_err(),
            ErrorKind::OutOfMemory,
            rig.near_device.name(),
        );
    }
    assert_eq!(rig.near_device.counters().posts, after.posts);
    eventually("the buffer is freed", || freed.load(SeqCst) == 1).await;
    let truncated = bounded(far.recv()).await.unwrap_err();
    assert_eq!(truncated.kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_refused_post_is_reported_with_its_own_code_and_not_a_stale_errno() {
    let rig = Rig::new(config());
    let (near, _far) = rig.pair().await;
    rig.near_device.partial_post(0);
    nix::errno::Errno::EAGAIN.set();
    let error = bounded(near.send("refused")).await.unwrap_err();
    assert_error(&error, ErrorKind::OutOfMemory, "os error 12");
}
