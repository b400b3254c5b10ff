//! Random connects, traffic, one-sided work, cancellations and kills, after which nothing is left.
//!
//! `RDMA_SOAK_TIME` is the length, such as `60s`. `RDMA_SOAK_SEED` repeats a run's choices.

use crate::support::{peer::*, process::Holdings, *};
use fastrand::Rng;
use futures::future::join_all;
use nix::sys::signal::Signal;
use rdma_tokio::{Listener, Token};
use std::{env, net::SocketAddr};

const CLIENTS: usize = 6;
const GRANT: usize = 80_000;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn everything_is_given_back() {
    let _turn = machine::share().await;
    let length = env::var("RDMA_SOAK_TIME").unwrap_or("3s".into());
    let length = humantime::parse_duration(&length).expect("RDMA_SOAK_TIME");
    process::alone_for(length + 5 * DEADLINE, soak(length)).await;
}

async fn soak(length: Duration) {
    let seed = env::var("RDMA_SOAK_SEED").map_or(fastrand::u64(..), |seed| seed.parse().unwrap());
    eprintln!("RDMA_SOAK_SEED={seed}");
    let mut random = Rng::with_seed(seed);
    let before = Holdings::after_warming_up().await;

    let clients = [
        endpoint(config()),
        endpoint(
            events_only(config())
                .send_depth(1)
                .recv_depth(2)
                .buffer_size(4096),
        ),
        endpoint(
            config()
                .global_send_queue(true)
                .global_send_buffers(2)
                .connections_per_cq(2),
        ),
    ];
    let server = endpoint(config().connections_per_cq(4));
    let listener = server.listen("0.0.0.0:0").await.unwrap();
    let (address, until) = (listener.local_addr(), Instant::now() + length);
    let serving = tokio::spawn(serve(listener));
    let mut tasks = vec![tokio::spawn(kill_peers(
        server.clone(),
        random.fork(),
        until,
    ))];
    for client in clients.iter().cycle().take(CLIENTS) {
        tasks.push(tokio::spawn(visit_until(
            client.clone(),
            address,
            random.fork(),
            until,
        )));
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    assert!(!serving.is_finished());
    serving.abort();

    for endpoint in clients.iter().chain([&server]) {
        let is_bare = |stats: rdma_tokio::Stats| stats.connections + stats.cq_entries_reserved == 0;
        eventually("connections and reservations are gone", || {
            is_bare(endpoint.stats())
        })
        .await;
        assert_eq!(endpoint.stats().unexpected_completions, 0);
    }
    let stats = server.stats();
    eprintln!(
        "the server took {} messages and {} bytes",
        stats.messages_received, stats.bytes_received
    );
    assert!(stats.messages_received > 0);
    drop((clients, server));
    before.come_back().await;
}

/// Sends each client a token, and then echoes.
async fn serve(listener: Listener) {
    while let Ok(connection) = listener.accept().await {
        tokio::spawn(async move {
            let grant = connection
                .grant(vec![0; GRANT], Rights::READ | Rights::WRITE)
                .await?;
            connection.send(grant.token().to_bytes().to_vec()).await?;
            while let Some(message) = connection.recv().await? {
                connection.feed(message).await?;
            }
            connection.close().await
        });
    }
}

async fn kill_peers(server: Endpoint, mut random: Rng, until: Instant) {
    let mut kills = 0;
    while kills == 0 || Instant::now() < until {
        let (peer, connection) = Peer::acting(Act::Flood, &server).await;
        let kill = async {
            sleep(Duration::from_millis(random.u64(..50))).await;
            peer.signal(Signal::SIGKILL);
        };
        let ((_, error), ()) = tokio::join!(series_until_failure(&connection, LENGTH), kill);
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
        assert!(!peer.ends_well().await);
        kills += 1;
    }
    eprintln!("{kills} peers were killed");
}

async fn visit_until(client: Endpoint, address: SocketAddr, mut random: Rng, until: Instant) {
    // The first visit runs to its end, however slow the machine is.
    let mut is_cut_short = false;
    while !is_cut_short || Instant::now() < until {
        let visit = visit(&client, address, random.fork());
        match is_cut_short && random.u8(..3) == 0 {
            true => cancelled(&mut random, 60, visit)
                .await
                .unwrap_or(Ok(()))
                .unwrap(),
            false => bounded(visit).await.unwrap(),
        }
        is_cut_short = true;
    }
}

/// Drops `future` when it is woken for a random time, up to the `most`th.
async fn cancelled<T>(random: &mut Rng, most: usize, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut polls) = (std::pin::pin!(future), random.usize(1..=most));
    let poll = std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
        std::task::Poll::Pending if polls == 1 => None.into(),
        outcome => {
            polls -= 1;
            outcome.map(Some)
        }
    });
    bounded(poll).await
}

async fn visit(client: &Endpoint, address: SocketAddr, mut random: Rng) -> Result<(), Error> {
    let connection = client.connect(address).await?;
    let token = Token::from_bytes(&connection.recv().await?.unwrap())?;
    for _ in 0..random.usize(1..12) {
        let longest = [16, 300, 5000, GRANT][random.usize(..4)];
        let data = pattern(random.usize(..longest), random.usize(..251));
        match random.u8(..4) {
            0 => {
                let count = random.usize(1..20);
                let sent = send_series(&connection, count, data.len());
                tokio::join!(sent, expect_series(&connection, count, data.len())).0?;
            }
            1 => {
                connection.write(&token, 0, data.clone()).await?;
                assert!(connection.read(&token, 0, data.len()).await? == data);
            }
            2 => {
                cancelled(&mut random, 3, connection.write(&token, 0, data))
                    .await
                    .transpose()?;
                cancelled(&mut random, 3, connection.read(&token, 0, GRANT))
                    .await
                    .transpose()?;
            }
            _ => cancel_an_echo(&connection, data, &mut random).await?,
        }
    }
    if random.bool() {
        connection.close().await?;
        assert_eq!(connection.recv().await?, None);
    }
    Ok(())
}

/// A cancelled `feed` sends nothing, and a cancelled `flush` or `recv` loses nothing.
async fn cancel_an_echo(
    connection: &Connection,
    data: Bytes,
    random: &mut Rng,
) -> Result<(), Error> {
    if cancelled(random, 1, connection.feed(data.clone()))
        .await
        .transpose()?
        .is_none()
    {
        return Ok(());
    }
    cancelled(random, 2, connection.flush()).await.transpose()?;
    let echo = match cancelled(random, 2, connection.recv()).await {
        Some(echo) => echo?,
        None => connection.recv().await?,
    };
    assert!(echo == Some(data), "the echo is missing or changed");
    Ok(())
}
