//! What this end asks of a peer that is busy sending. Soft-iWARP answers an empty READ wrongly then.

use crate::support::*;
use bytes::BufMut;
use tokio::task::JoinSet;

#[tokio::test]
async fn a_flush_beside_a_streaming_peer_succeeds() {
    let _turn = machine::share().await;
    let (near, far) = pair().await;
    let flushes = async {
        for _ in 0..50 {
            near.feed("hello").await.unwrap();
            sleep(Duration::from_millis(1)).await;
            near.flush().await.unwrap();
            assert_eq!(far.recv().await.unwrap().unwrap(), "hello");
        }
    };
    tokio::select! {
        () = bounded(flushes) => {}
        ended = send_series(&far, usize::MAX, 60_000) => panic!("{ended:?}"),
        () = expect_series(&near, usize::MAX, 60_000) => {}
    }
}

/// WRITEs give their target no completions, so it finds the peer silent and probes it.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_keepalive_beside_a_peer_that_streams_only_writes_ends_nothing() {
    const LENGTH: usize = 1 << 20;
    let _turn = machine::take_over().await;
    let keepalive = Duration::from_secs(times(1, 4) as u64);
    let (target, writer) = pair_with(config().keepalive(keepalive), config()).await;
    let grant = target.grant(vec![0; LENGTH], Rights::WRITE).await.unwrap();
    let mut buffer = writer.buffer(LENGTH).await.unwrap();
    buffer.put_bytes(1, LENGTH);
    let (writer, data, token) = (Arc::new(writer), buffer.freeze(), grant.token());
    let until = Instant::now() + 2 * keepalive;
    let writes = (0..4).map(|_| {
        let (writer, data) = (writer.clone(), data.clone());
        async move {
            while Instant::now() < until {
                writer.write(&token, 0, data.clone()).await.unwrap();
            }
        }
    });
    bounded(JoinSet::from_iter(writes).join_all()).await;
    exchange(&writer, &target).await;
}
