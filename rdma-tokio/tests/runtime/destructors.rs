//! The destructor of a `Bytes::from_owner` is the user's code, and may do anything.

use crate::support::*;
use bytes::BufMut;
use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

/// Calls `stats` on the connection and on its endpoint.
type Stats = Arc<dyn Fn() + Send + Sync>;

struct Owner {
    bytes: Bytes,
    on_drop: fn(&Stats),
    stats: Stats,
    alive: Arc<AtomicUsize>,
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.alive.fetch_sub(1, SeqCst);
        (self.on_drop)(&self.stats);
    }
}

fn calls_stats(stats: &Stats) {
    stats();
}

fn takes_a_mutex_that_is_held_around_stats(stats: &Stats) {
    let (mutex, (held, is_held)) = (Mutex::new(()), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| {
            let _guard = mutex.lock();
            held.send(()).unwrap();
            stats();
        });
        is_held.recv().unwrap();
        drop(mutex.lock());
    });
}

fn panics(_: &Stats) {
    if !thread::panicking() {
        std::panic::resume_unwind(Box::new(Planned));
    }
}

struct Planned;

/// What becomes of the bytes.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Short,
    Packed,
    Long,
    Written,
    Refused,
    Discarded,
}

/// The destructor's panic may end the call that was given the bytes, and nothing else.
async fn call(future: impl Future<Output = ()> + Send + 'static) {
    if let Err(error) = bounded(tokio::spawn(future)).await {
        assert!(error.into_panic().is::<Planned>());
    }
}

async fn scenario(fate: Fate, registered: bool, on_drop: fn(&Stats)) {
    let settings = config()
        .buffer_size(4096)
        .recv_depth(4)
        .max_message_size(100_000);
    let (client, server) = (endpoint(settings.clone()), endpoint(settings));
    let neighbours = connect(&client, &server).await;
    let (near, far) = connect(&client, &server).await;
    let (near, alive) = (Arc::new(near), Arc::new(AtomicUsize::new(0)));
    let watched = near.clone();
    let stats: Stats = Arc::new(move || _ = (watched.stats(), client.stats()));
    let owned = async |length| {
        let mut bytes = pattern(length, 0);
        if registered {
            let mut buffer = ok(near.buffer(length)).await;
            buffer.put_slice(&bytes);
            bytes = buffer.freeze();
        }
        alive.fetch_add(1, SeqCst);
        let (stats, alive) = (stats.clone(), alive.clone());
        Bytes::from_owner(Owner {
            bytes,
            on_drop,
            stats,
            alive,
        })
    };
    let grant = ok(far.grant(vec![0; 100_000], Rights::WRITE)).await;
    let (sender, token) = (near.clone(), grant.token());

    if fate == Fate::Discarded {
        let message = owned(100_000).await;
        call(async move { sender.feed(message).await.unwrap() }).await;
        drop(far);
        // It fails, unless the peer has thrown all of it away first.
        let sender = near.clone();
        call(async move { _ = sender.flush().await }).await;
    } else {
        let give = async {
            match fate {
                Fate::Short | Fate::Long => {
                    let message = owned(if fate == Fate::Short { 8 } else { 100_000 }).await;
                    call(async move { sender.send(message).await.unwrap() }).await;
                }
                Fate::Packed => {
                    let mut feeds = Vec::new();
                    for _ in 0..20 {
                        let (sender, message) = (sender.clone(), owned(100).await);
                        feeds.push(call(async move { sender.feed(message).await.unwrap() }));
                    }
                    futures::future::join_all(feeds).await;
                }
                Fate::Written => {
                    let data = owned(100_000).await;
                    call(async move { sender.write(&token, 0, data).await.unwrap() }).await;
                }
                _ => {
                    let message = owned(100_001).await;
                    call(async move { _ = sender.feed(message).await.unwrap_err() }).await;
                }
            }
            ok(near.send("end")).await;
        };
        let take = async {
            while let Some(message) = ok(far.recv()).await.filter(|message| message != "end") {
                assert!(message == pattern(message.len(), 0));
            }
        };
        tokio::join!(give, take);
        let lengths = [1, 50_000];
        tokio::join!(
            transfer(&near, &far, &lengths),
            transfer(&far, &near, &lengths)
        );
        ok(near.close()).await;
    }
    if fate == Fate::Refused {
        let (sender, message) = (near.clone(), owned(100).await);
        call(async move { _ = sender.send(message).await.unwrap_err() }).await;
    }
    eventually("every destructor", || alive.load(SeqCst) == 0).await;
    transfer_both_ways(&neighbours, &[1, 50_000]).await;
}

/// On a thread of its own, since a deadlock stops a runtime's timers too.
fn check(fate: Fate, on_drop: fn(&Stats)) {
    let (finished, has_finished) = mpsc::channel();
    thread::spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        for registered in [false, true] {
            runtime.block_on(scenario(fate, registered, on_drop));
        }
        finished.send(()).unwrap();
    });
    has_finished
        .recv_timeout(DEADLINE)
        .expect("it hung or failed");
}

macro_rules! tests {
    ($($destructor:ident),*) => {$(
        mod $destructor {
            tests!($destructor: short Short, packed Packed, long Long, written Written, refused Refused, discarded Discarded);
        }
    )*};
    ($destructor:ident: $($name:ident $fate:ident),*) => {$(
        #[test]
        fn $name() {
            super::check(super::Fate::$fate, super::$destructor);
        }
    )*};
}

tests!(calls_stats, takes_a_mutex_that_is_held_around_stats, panics);
