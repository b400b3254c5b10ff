//! Times an echo service as people write one: two processes, `#[tokio::main]`, the default settings,
//! and the same code on a `ByteStream` as on a `TcpStream`.

mod echo;
mod pairs;
mod tally;
mod transport;

use anyhow::Result;
use bytes::Bytes;
use clap::Parser;
use echo::{Client, Protocol};
use futures::future::try_join_all;
use rdma_benches::Device;
use rdma_examples::{pair, positive};
use std::{
    net::SocketAddr,
    process::ExitCode,
    time::{Duration, Instant},
};
use tally::Tally;
use transport::{Tcp, Transport};

/// Starts an echo server, calls it for a set time, and prints the rate and the percentiles.
#[derive(Clone, Parser)]
struct Flags {
    /// Use tokio's `TcpStream` on loopback, with `TCP_NODELAY`
    #[arg(long, conflicts_with_all = ["ib_dev", "events"])]
    tcp: bool,
    #[command(flatten)]
    device: Device,
    /// What the two ends speak
    #[arg(long, default_value = "codec", ignore_case = true)]
    protocol: Protocol,
    /// The bytes in a request, and in its answer
    #[arg(short, long, default_value = "64", value_parser = positive::<usize>)]
    size: usize,
    /// The connections, each with one call at a time
    #[arg(short = 'q', long, default_value = "1", value_parser = positive::<usize>)]
    connections: usize,
    /// Call from `main` [default: from a spawned task for each connection]
    #[arg(long)]
    from_main: bool,
    /// Connect anew for each call, and time that too
    #[arg(long)]
    reconnect: bool,
    /// Keep one more connection busy with messages of this size, such as 64MiB
    #[arg(long, value_name = "SIZE", value_parser = positive::<usize>)]
    beside: Option<usize>,
    /// The pairs of processes, which all run at once
    #[arg(long, default_value = "1", value_parser = positive::<usize>)]
    pairs: usize,
    /// How long to measure, after a fifth as long to warm up
    #[arg(short, long, default_value = "1s", value_parser = humantime::parse_duration)]
    time: Duration,
}

/// One connection's calls.
struct Caller<T: Transport> {
    transport: T,
    server: SocketAddr,
    protocol: Protocol,
    request: Bytes,
    /// `None` if each call connects.
    client: Option<Client<T::Stream>>,
}

impl<T: Transport> Caller<T> {
    async fn connect(&self) -> Result<Client<T::Stream>> {
        Client::new(self.transport.connect(self.server).await?, self.protocol).await
    }

    async fn call_until(mut self, start: Instant, end: Instant) -> Result<Tally> {
        let (mut tally, mut previous) = (Tally::default(), Instant::now());
        while previous < end {
            match &mut self.client {
                Some(client) => client.call(&self.request).await?,
                None => self.connect().await?.call(&self.request).await?,
            }
            let now = Instant::now();
            if now >= start {
                tally.record(now - previous, now <= end);
            }
            previous = now;
        }
        Ok(tally)
    }
}

async fn measure<T: Transport>(transport: T, flags: &Flags) -> Result<Tally> {
    let server = pair::Server::start().await?;
    let new_caller = async |size, stays_connected| {
        let mut caller = Caller {
            transport: transport.clone(),
            server: server.address,
            protocol: flags.protocol,
            request: (0..size).map(|index| (index % 251) as u8).collect(),
            client: None,
        };
        if stays_connected {
            caller.client = Some(caller.connect().await?);
        }
        anyhow::Ok(caller)
    };
    let mut callers = Vec::new();
    while callers.len() < flags.connections {
        callers.push(new_caller(flags.size, !flags.reconnect).await?);
    }
    let neighbour = match flags.beside {
        Some(size) => Some(new_caller(size, true).await?),
        None => None,
    };
    pairs::wait_for_the_others()?;

    let start = Instant::now() + flags.time / 5;
    let run = |caller: Caller<T>| caller.call_until(start, start + flags.time);
    let neighbour = neighbour.map(|caller| tokio::spawn(run(caller)));
    let calls = callers.into_iter().map(run);
    let tallies = match flags.from_main {
        true => try_join_all(calls).await?,
        false => try_join_all(calls.map(async |calls| tokio::spawn(calls).await?)).await?,
    };
    if let Some(neighbour) = neighbour {
        eprintln!("{} calls beside", neighbour.await??.calls());
    }
    Ok(tallies.into_iter().sum())
}

async fn run_on(transport: impl Transport, flags: &Flags) -> Result<()> {
    if pair::is_server() {
        let protocol = flags.protocol;
        return transport
            .serve(move |stream| drop(tokio::spawn(echo::serve(stream, protocol))))
            .await;
    }
    if pairs::is_one_of_many() {
        print!("{}", measure(transport, flags).await?.to_text());
        return Ok(());
    }
    let tally = match flags.pairs {
        1 => measure(transport, flags).await?,
        pairs => pairs::run(pairs).await?,
    };
    tally.report(flags.time)
}

async fn run(flags: &Flags) -> Result<()> {
    match flags.tcp {
        true => run_on(Tcp, flags).await,
        false => run_on(flags.device.endpoint()?, flags).await,
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    rdma_examples::init();
    rdma_examples::exit_status(run(&Flags::parse()).await)
}
