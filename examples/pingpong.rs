//! Bounces messages between two processes, like `ibv_rc_pingpong`.
//!
//! ```text
//! cargo run --release --example pingpong -- --pair --events     both ends, on any machine
//! pingpong --events -d mlx5_0                                   a server
//! pingpong --events -d mlx5_0 HOST                              its client
//! ```

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rdma_examples::{
    pair,
    pingpong::{Flags, Latencies, Payloads},
};
use rdma_tokio::{Bytes, Connection, Endpoint};
use std::{process::ExitCode, time::Instant};
use tokio::task::JoinSet;

// ANCHOR: ping
/// The client: sends a message, waits for it to come back, and times that.
async fn ping(connection: &Connection, payloads: Payloads, flags: &Flags) -> Result<Latencies> {
    let mut latencies = Latencies::default();
    let mut previous = Instant::now();
    for iteration in 0..flags.iters {
        if let Some(pause) = flags.pause {
            tokio::time::sleep(pause).await;
            previous = Instant::now();
        }
        put(connection, payloads.get(iteration), flags).await?;
        payloads.check(iteration, connection.recv().await?)?;
        let now = Instant::now();
        latencies.record(now - std::mem::replace(&mut previous, now));
    }
    Ok(latencies)
}
// ANCHOR_END: ping

// ANCHOR: pong
/// The server: sends every message back.
async fn pong(connection: &Connection, payloads: Payloads, flags: &Flags) -> Result<()> {
    for iteration in 0..flags.iters {
        let message = payloads.check(iteration, connection.recv().await?)?;
        put(connection, message, flags).await?;
    }
    Ok(())
}
// ANCHOR_END: pong

// ANCHOR: put
/// `send` resolves from the message's completion, which costs a wake-up. The answer proves just as
/// well that the message arrived, so by default it is only fed.
async fn put(connection: &Connection, message: Bytes, flags: &Flags) -> rdma_tokio::Result<()> {
    match flags.await_sends {
        true => connection.send(message).await,
        false => connection.feed(message).await,
    }
}
// ANCHOR_END: put

// ANCHOR: stream
/// The client with `--stream`: `feed` does not wait for completions, so messages share frames.
async fn pour(connection: &Connection, payloads: Payloads, flags: &Flags) -> Result<()> {
    for iteration in 0..flags.iters {
        connection.feed(payloads.get(iteration)).await?;
    }
    connection
        .recv()
        .await?
        .context("the server did not take every message")?;
    Ok(())
}

/// The server with `--stream`: takes every message, and then says so.
async fn drink(connection: &Connection, payloads: Payloads, flags: &Flags) -> Result<()> {
    for iteration in 0..flags.iters {
        payloads.check(iteration, connection.recv().await?)?;
    }
    Ok(connection.send("done").await?)
}
// ANCHOR_END: stream

// ANCHOR: set_up
async fn accept(endpoint: &Endpoint, flags: &Flags) -> Result<Vec<Connection>> {
    let listener = endpoint.listen(("::", flags.port())).await?;
    pair::announce(listener.local_addr());
    let mut connections = Vec::new();
    while connections.len() < flags.num_qp {
        connections.push(listener.accept().await?);
    }
    Ok(connections)
}

async fn connect(
    endpoint: &Endpoint,
    flags: &Flags,
    server: (&str, u16),
) -> Result<Vec<Connection>> {
    let mut connections = Vec::new();
    while connections.len() < flags.num_qp {
        connections.push(match flags.source {
            Some(source) => endpoint.connect_from(source, server).await?,
            None => endpoint.connect(server).await?,
        });
    }
    Ok(connections)
}
// ANCHOR_END: set_up

/// Runs every connection in a task of its own, reports, and closes.
async fn measure(connections: Vec<Connection>, flags: &Flags) -> Result<()> {
    flags.print_params(connections[0].params());
    let payloads = flags.payloads();
    let (mut tasks, started) = (JoinSet::new(), Instant::now());
    for connection in connections {
        let flags = flags.clone();
        tasks.spawn(async move {
            let mut latencies = Latencies::default();
            match (flags.is_server(), flags.stream) {
                (false, false) => latencies = ping(&connection, payloads, &flags).await?,
                (true, false) => pong(&connection, payloads, &flags).await?,
                (false, true) => pour(&connection, payloads, &flags).await?,
                (true, true) => drink(&connection, payloads, &flags).await?,
            }
            anyhow::Ok((connection, latencies, started.elapsed()))
        });
    }
    let (mut finished, mut all, mut elapsed) =
        (Vec::new(), Latencies::default(), Default::default());
    while let Some(task) = tasks.join_next().await {
        let (connection, latencies, took) = task??;
        all.merge(&latencies);
        elapsed = took.max(elapsed);
        finished.push(connection);
    }
    if !pair::is_server() {
        rdma_examples::print_rails(&finished[0]);
    }
    futures::future::try_join_all(finished.iter().map(async |connection| {
        connection.close().await?;
        let more = connection.recv().await?;
        ensure!(
            more.is_none(),
            "the peer sent more messages; do both ends have the same -n?"
        );
        Ok(())
    }))
    .await?;
    flags.print_report(elapsed, &all);
    Ok(())
}

async fn run(flags: &Flags) -> Result<()> {
    let endpoint = Endpoint::new(flags.config()?)?;
    let client = async |host: &str, port| {
        measure(connect(&endpoint, flags, (host, port)).await?, flags).await
    };
    if flags.is_server() {
        measure(accept(&endpoint, flags).await?, flags).await
    } else if let Some(host) = &flags.host {
        client(host.trim_matches(['[', ']', ' ']), flags.port()).await
    } else {
        // An unspecified address means this host: loopback on shm, or an adapter's own address.
        let server = pair::Server::start().await?;
        let host = flags
            .source
            .map_or("0.0.0.0".into(), |source| source.to_string());
        let outcome = client(&host, server.address.port()).await;
        server.finish(outcome).await
    }
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    rdma_examples::init();
    rdma_examples::exit_status(
        flags
            .runtime()
            .and_then(|runtime| runtime.block_on(run(&flags))),
    )
}
