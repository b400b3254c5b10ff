//! What many connections through one endpoint cost. The server is a child process.

use anyhow::{Context, Result};
use clap::Parser;
use nix::{
    sys::resource::UsageWho,
    unistd::{SysconfVar, sysconf},
};
use rdma_benches::{cpu_time, median};
use rdma_examples::{pair, positive};
use rdma_tokio::{Bytes, Config, Connection, Endpoint};
use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};
use tokio::task::JoinSet;

const MESSAGE: Bytes = Bytes::from_static(&[7; 64]);
const BUSY: usize = 100;
/// Two keepalive periods.
const IDLE: Duration = Duration::from_secs(20);
const SAMPLE: Duration = Duration::from_millis(100);
const SAMPLES: usize = 15;

#[derive(Parser)]
struct Flags {
    /// The device
    #[arg(short = 'd', long, default_value = "shm")]
    ib_dev: String,
    /// The connections
    #[arg(short = 'q', long, default_value = "10000", value_parser = positive::<usize>)]
    connections: usize,
}

async fn serve(endpoint: Endpoint) -> Result<()> {
    let listener = endpoint.listen("0.0.0.0:0").await?;
    pair::announce(listener.local_addr());
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async move {
            while let Some(message) = connection.recv().await? {
                connection.feed(message).await?;
            }
            connection.close().await
        });
    }
}

/// Counts round trips until `deadline`.
async fn bounce(connection: &Connection, deadline: Instant) -> Result<f64> {
    let mut round_trips = 0.0;
    loop {
        connection.feed(MESSAGE).await?;
        connection.recv().await?.context("the server ended")?;
        round_trips += 1.0;
        if Instant::now() >= deadline {
            return Ok(round_trips);
        }
    }
}

/// Opens connections until there are `count`, and uses each once.
async fn grow(
    endpoint: &Endpoint,
    server: SocketAddr,
    all: &mut Vec<Connection>,
    count: usize,
) -> Result<f64> {
    let mut micros = Vec::new();
    while all.len() < count {
        let started = Instant::now();
        let connection = endpoint.connect(server).await?;
        micros.push(started.elapsed().as_secs_f64() * 1e6);
        bounce(&connection, started).await?;
        all.push(connection);
    }
    Ok(median(micros))
}

/// The resident KiB and the descriptors of a process.
fn footprint(process: u32) -> Result<(f64, usize)> {
    let pages = std::fs::read_to_string(format!("/proc/{process}/statm"))?;
    let pages: f64 = pages
        .split(' ')
        .nth(1)
        .context("statm is too short")?
        .parse()?;
    let page = sysconf(SysconfVar::PAGE_SIZE)?.context("there is no page size")? as f64;
    Ok((
        pages * page / 1024.0,
        std::fs::read_dir(format!("/proc/{process}/fd"))?.count(),
    ))
}

async fn print_growth(
    endpoint: &Endpoint,
    server: &pair::Server,
    total: usize,
) -> Result<Vec<Connection>> {
    let (ours, theirs) = (std::process::id(), server.id().context("the server ended")?);
    let mut all = Vec::with_capacity(total);
    grow(endpoint, server.address, &mut all, 1).await?;
    let (client_base, server_base) = (footprint(ours)?.0, footprint(theirs)?.0);
    println!(
        "| connections | connect, µs | KiB per client end | KiB per server end | descriptors | \
         completion queues |\n|--:|--:|--:|--:|--:|--:|"
    );
    for count in [total / 10, total] {
        // The time is that of the last tenth alone.
        grow(endpoint, server.address, &mut all, count - total / 10).await?;
        let connect = grow(endpoint, server.address, &mut all, count).await?;
        let ((client, descriptors), (server, _)) = (footprint(ours)?, footprint(theirs)?);
        let each = |grown: f64| grown / (all.len() - 1) as f64;
        println!(
            "| {count} | {connect:.0} | {:.1} | {:.1} | {descriptors} | {} |",
            each(client - client_base),
            each(server - server_base),
            endpoint.stats().completion_queues
        );
    }
    Ok(all)
}

async fn print_idle_cost(endpoint: &Endpoint) -> Result<()> {
    let (cpu, probes) = (
        cpu_time(UsageWho::RUSAGE_SELF)?,
        endpoint.stats().one_sided_requests,
    );
    tokio::time::sleep(IDLE).await;
    let cpu = cpu_time(UsageWho::RUSAGE_SELF)? - cpu;
    let probes = endpoint.stats().one_sided_requests - probes;
    let share = 100.0 * cpu.div_duration_f64(IDLE);
    println!("| idle for {IDLE:?}, with {probes} keepalive probes | {share:.2}% of a core |");
    Ok(())
}

/// Alternates between the two connections, so that noise hits both alike.
async fn print_crowding(crowded: &Connection, alone: &Connection) -> Result<()> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (connection, samples) in [crowded, alone].into_iter().zip(&mut samples) {
            samples.push(
                SAMPLE.as_secs_f64() * 1e6 / bounce(connection, Instant::now() + SAMPLE).await?,
            );
        }
    }
    let [crowded, alone] = samples.map(median);
    let ratio = crowded / alone;
    println!(
        "| round trip beside the idle ones, against alone | {crowded:.2} against {alone:.2} µs: {ratio:.2} × |"
    );
    Ok(())
}

async fn print_fairness(busy: Vec<Connection>, queues: u64) -> Result<()> {
    let deadline = Instant::now() + SAMPLE * SAMPLES as u32;
    let tasks = JoinSet::from_iter(
        busy.into_iter()
            .map(|one| async move { bounce(&one, deadline).await }),
    );
    let counts = tasks
        .join_all()
        .await
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let mean = counts.iter().sum::<f64>() / counts.len() as f64;
    let slowest = counts.iter().copied().fold(f64::INFINITY, f64::min) / mean;
    println!(
        "| slowest of {BUSY} busy connections on {queues} completion queue | {slowest:.2} × the mean |"
    );
    Ok(())
}

async fn measure(config: Config, total: usize) -> Result<()> {
    let (endpoint, server) = (Endpoint::new(config.clone())?, pair::Server::start().await?);
    let all = print_growth(&endpoint, &server, total).await?;
    println!("\n| with {total} connections | |\n|---|--:|");
    print_idle_cost(&endpoint).await?;

    let (quiet_endpoint, quiet_server) = (Endpoint::new(config)?, pair::Server::start().await?);
    let mut few = Vec::new();
    grow(&quiet_endpoint, quiet_server.address, &mut few, 1).await?;
    print_crowding(&all[0], &few[0]).await?;
    grow(&quiet_endpoint, quiet_server.address, &mut few, BUSY).await?;
    print_fairness(few, quiet_endpoint.stats().completion_queues).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    rdma_examples::init_logging();
    let config = Config::from_env()?.device(flags.ib_dev);
    match pair::is_server() {
        true => tokio::spawn(serve(Endpoint::new(config)?)).await?,
        false => tokio::spawn(measure(config, flags.connections)).await?,
    }
}
