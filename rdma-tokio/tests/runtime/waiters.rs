//! Many tasks that wait on one connection, on a single-thread runtime.

use crate::support::*;
use std::{
    future::poll_fn,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::task::JoinSet;

const TASKS: usize = 100;

/// Has each task repeat `operation` until all together have done it a fixed number of times.
async fn assert_turns_are_fair<F: Future<Output = ()> + Send + 'static>(
    end: Connection,
    operation: impl Fn(Arc<Connection>) -> F + Clone + Send + 'static,
) {
    let mean = if in_vm() { 20 } else { 100 };
    let (end, total) = (Arc::new(end), Arc::new(AtomicUsize::new(0)));
    let mut tasks = JoinSet::new();
    for _ in 0..TASKS {
        let (end, operation, total) = (end.clone(), operation.clone(), total.clone());
        tasks.spawn(async move {
            let mut turns = 0;
            while total.fetch_add(1, Relaxed) < mean * TASKS {
                operation(end.clone()).await;
                turns += 1;
            }
            turns
        });
    }
    let turns: Vec<usize> = bounded(tasks.join_all()).await;
    assert!(turns.iter().all(|&turns| turns >= mean / 2), "{turns:?}");
}

#[tokio::test]
async fn tasks_that_feed_take_turns() {
    let (client, server) = pair_of(config().buffer_size(1024).send_depth(4)).await;
    tokio::spawn(async move { while let Ok(Some(_)) = server.recv().await {} });
    let feed = async |end: Arc<Connection>| end.feed(&[0; 1000][..]).await.unwrap();
    assert_turns_are_fair(client, feed).await;
}

#[tokio::test]
async fn tasks_that_receive_take_turns() {
    let (client, server) = pair_of(config().buffer_size(1024).send_depth(4)).await;
    let message = pattern(1000, 0);
    tokio::spawn(async move { while client.feed(message.clone()).await.is_ok() {} });
    assert_turns_are_fair(server, async |end| _ = end.recv().await.unwrap().unwrap()).await;
}

#[tokio::test]
async fn tasks_that_read_take_turns() {
    let (client, server) = pair().await;
    let grant = ok(server.grant(vec![0; 8], Rights::READ)).await;
    let token = grant.token();
    let read = move |end: Arc<Connection>| async move { _ = end.read(&token, 0, 8).await.unwrap() };
    assert_turns_are_fair(client, read).await;
}

#[tokio::test]
async fn tasks_that_write_take_turns() {
    let (client, server) = pair().await;
    let grant = ok(server.grant(vec![0; 8], Rights::WRITE)).await;
    let token = grant.token();
    let write = move |end: Arc<Connection>| async move { end.write(&token, 0, "x").await.unwrap() };
    assert_turns_are_fair(client, write).await;
}

#[tokio::test]
async fn a_short_send_is_not_overtaken_by_later_feeds() {
    let (client, server) = pair_of(config().buffer_size(1024).send_depth(4)).await;
    let (client, begun) = (Arc::new(client), Arc::new(AtomicUsize::new(0)));
    let mut tasks = JoinSet::new();
    for _ in 0..10 {
        let (client, begun) = (client.clone(), begun.clone());
        tasks.spawn(async move {
            let numbered = || begun.fetch_add(1, Relaxed).to_ne_bytes().repeat(500);
            while client.feed(numbered()).await.is_ok() {}
        });
    }
    // The peer does not read yet, so the feeds come to wait for room, and then the send does.
    tokio::time::sleep(A_WHILE).await;
    tasks.spawn(async move {
        let earlier = begun.load(Relaxed);
        client.send(earlier.to_ne_bytes().to_vec()).await.unwrap();
    });
    tokio::time::sleep(A_WHILE).await;
    let mut latest = 0;
    for _ in 0..500 {
        let message = ok(server.recv()).await.unwrap();
        let number = usize::from_ne_bytes(*message.first_chunk().unwrap());
        if message.len() == size_of::<usize>() {
            return assert!(
                latest < number,
                "feed {latest} overtook a send that followed {number} feeds"
            );
        }
        latest = latest.max(number);
    }
    panic!("500 feeds went by");
}

#[tokio::test]
async fn a_message_wakes_one_of_ten_thousand_receivers_and_that_is_the_first() {
    const WAITERS: usize = 10_000;
    const MESSAGES: usize = 100;
    let (client, server) = pair().await;
    let (server, polls) = (Arc::new(server), Arc::new(AtomicUsize::new(0)));
    let mut waiters = JoinSet::new();
    for index in 0..WAITERS {
        let (server, polls) = (server.clone(), polls.clone());
        waiters.spawn(async move {
            let mut recv = pin!(server.recv());
            let counted = poll_fn(|context| {
                polls.fetch_add(1, Relaxed);
                recv.as_mut().poll(context)
            });
            counted.await.unwrap().unwrap();
            index
        });
    }
    eventually("all wait", || polls.load(Relaxed) >= WAITERS).await;
    polls.store(0, Relaxed);
    let mut served = Vec::new();
    for _ in 0..MESSAGES {
        ok(client.send("one")).await;
        served.push(bounded(waiters.join_next()).await.unwrap().unwrap());
    }
    let polls = polls.load(Relaxed);
    assert!(
        polls <= 3 * MESSAGES,
        "{polls} polls for {MESSAGES} messages"
    );
    assert_eq!(served, Vec::from_iter(0..MESSAGES));
}
