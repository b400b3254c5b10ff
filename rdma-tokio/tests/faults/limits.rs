//! Life within an ordinary user's limits on pinned memory and descriptors.

use crate::support::{peer::*, *};
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{Uid, setuid},
};
use std::fs::{self, File};

/// Root's capabilities would lift the limit.
fn become_unprivileged(lockable_kib: u64) {
    let (_, ceiling) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap();
    let limit = ceiling.min(lockable_kib << 10);
    setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
    if Uid::effective().is_root() {
        setuid(Uid::from_raw(65534)).unwrap();
    }
}

#[tokio::test]
async fn a_message_of_16_mib_passes_under_a_limit_of_8() {
    let _turn = machine::share().await;
    process::alone(async {
        become_unprivileged(8192);
        let (client, server) = pair().await;
        let length = 16 << 20;
        let transfer = async {
            tokio::join!(
                send_series(&client, 1, length),
                expect_series(&server, 1, length)
            )
        };
        bounded(transfer).await.0.unwrap();
    })
    .await;
}

/// Both ends of each are in this process, so it holds 200.
#[tokio::test]
async fn a_hundred_connections_work_under_a_limit_of_8_mib() {
    let _turn = machine::share().await;
    process::alone(async {
        become_unprivileged(8192);
        let (clients, servers) = (endpoint(config()), endpoint(config()));
        let listener = servers.listen("0.0.0.0:0").await.unwrap();
        let mut pairs = Vec::new();
        for _ in 0..100 {
            let client = bounded(clients.connect(listener.local_addr()))
                .await
                .unwrap();
            pairs.push((client, bounded(listener.accept()).await.unwrap()));
        }
        for (client, server) in &pairs {
            let transfer = async {
                tokio::join!(
                    send_series(client, 1, 20_000),
                    expect_series(server, 1, 20_000)
                )
            };
            bounded(transfer).await.0.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn a_limit_that_is_too_small_is_named_with_the_amount_and_the_fix() {
    let _turn = machine::share().await;
    process::alone(async {
        become_unprivileged(16);
        let mut requests = endpoint(config())
            .listen_for_requests("0.0.0.0:0")
            .await
            .unwrap();
        let (client, address) = (endpoint(config()), requests.local_addr());
        let accept = async { requests.next().await.unwrap().accept(&[]).await };
        let (connected, accepted) =
            bounded(async { tokio::join!(client.connect(address), accept) }).await;
        if !attributes_of(&device()).pins_memory {
            return exchange(&connected.unwrap(), &accepted.unwrap()).await;
        }
        let error = accepted.unwrap_err();
        eprintln!("{error}");
        for words in ["RLIMIT_MEMLOCK is 16384 bytes", "at least", "ulimit -l"] {
            assert_error(&error, ErrorKind::OutOfMemory, words);
        }
        assert_error(
            &connected.unwrap_err(),
            ErrorKind::ConnectionRefused,
            "could not set up",
        );
    })
    .await;
}

#[tokio::test]
async fn a_listener_survives_running_out_of_descriptors() {
    let _turn = machine::share().await;
    process::alone(async {
        let (server, mut peer) = (endpoint(config()), Peer::start());
        let listener = server.listen("0.0.0.0:0").await.unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 128, 128).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let patience = Duration::from_millis(times(300, 3000) as u64);
        peer.call(&listener, Act::Echo, patience).await.unwrap_err();
        bounded(server.connect(listener.local_addr()))
            .await
            .unwrap_err();

        // Each descriptor that comes free lets the handshake fail at a later step.
        while let Err(error) = peer.call(&listener, Act::Echo, patience).await {
            eprintln!("{error}");
            hoard
                .pop()
                .expect("descriptors are free and the listener stays deaf");
        }
        drop(hoard);
        let _ = timeout(patience, listener.accept()).await;
        let mut peer = Peer::start();
        peer.call(&listener, Act::Echo, DEADLINE / 2).await.unwrap();
        let connection = bounded(listener.accept()).await.unwrap();
        bounded(connection.send("alive")).await.unwrap();
        assert_eq!(bounded(connection.recv()).await.unwrap().unwrap(), "alive");
    })
    .await;
}

#[tokio::test]
async fn every_descriptor_is_closed_on_exec() {
    let _turn = machine::share().await;
    process::alone(async {
        let inherited = process::descriptors();
        let server = endpoint(config());
        let _listener = server.listen("0.0.0.0:0").await.unwrap();
        let (_peer, connection) = Peer::acting(Act::Echo, &server).await;
        bounded(connection.send("hello")).await.unwrap();
        bounded(connection.recv()).await.unwrap();
        let opened = &process::descriptors() - &inherited;
        assert!(opened.len() >= 5, "{opened:?}");
        for (number, target) in opened {
            let Ok(details) = fs::read_to_string(format!("/proc/self/fdinfo/{number}")) else {
                continue;
            };
            let flags = details
                .lines()
                .find_map(|line| line.strip_prefix("flags:"))
                .unwrap();
            let flags = i32::from_str_radix(flags.trim(), 8).unwrap();
            assert!(flags & nix::libc::O_CLOEXEC != 0, "{target} survives exec");
        }
    })
    .await;
}
