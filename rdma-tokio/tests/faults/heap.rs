//! The heap follows the load. glibc's allocator tells how much of it is in use.
#![cfg(target_env = "gnu")]

use crate::support::*;

fn heap_in_use() -> usize {
    // SAFETY: the call has no precondition.
    let heap = unsafe { nix::libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// Messages wait unread, so that every queue on their way grows.
async fn burst(from: &Connection, to: &Connection) {
    for (count, length) in [(100, 3000), (4, 60_000)] {
        let receive = async {
            sleep(Duration::from_millis(50)).await;
            expect_series(to, count, length).await;
        };
        let transfer = async { tokio::join!(send_series(from, count, length), receive) };
        bounded(transfer).await.0.unwrap();
    }
}

async fn assert_given_back(config: Config) {
    const PAIRS: usize = 4;
    const ALLOWANCE: usize = 2 * PAIRS * (24 << 10);
    let (client, server) = (endpoint(config.clone()), endpoint(config));
    let mut pairs = Vec::new();
    for _ in 0..PAIRS {
        pairs.push(connect(&client, &server).await);
    }
    let before = heap_in_use();
    for (near, far) in &pairs {
        tokio::join!(burst(near, far), burst(far, near));
    }
    assert!(heap_in_use() > before + ALLOWANCE);
    eventually("a small heap", || heap_in_use() < before + ALLOWANCE).await;
    for (near, far) in &pairs {
        exchange(near, far).await;
    }
}

#[tokio::test]
async fn a_link_frees_what_a_burst_took() {
    let _turn = machine::share().await;
    process::alone(assert_given_back(config())).await;
}

#[tokio::test]
async fn rails_free_what_a_burst_took() {
    let _turn = machine::share().await;
    process::alone(assert_given_back(config().rails([device()]))).await;
}
