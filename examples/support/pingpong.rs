//! The flags, the payloads and the report of `pingpong`.

use crate::{DeviceFlag, number, pair, positive};
use anyhow::{Result, ensure};
use bytes::Bytes;
use hdrhistogram::Histogram;
use rdma_tokio::{Config, Mtu, Params, WaitMode};
use std::{net::IpAddr, time::Duration};

/// Bounces messages between two processes over RDMA, and times them.
///
/// Without HOST this is the server, which serves one run and exits. Give both ends the same --size,
/// --iters, --num-qp and --stream. RDMA_TOKIO_* variables set what has no flag.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "pingpong")]
pub struct Flags {
    /// The server to connect to
    pub host: Option<String>,
    /// Start the server as a child process, and run against it
    #[arg(long, conflicts_with = "host")]
    pub pair: bool,
    /// The port to listen on or connect to [default: 18515, or a free one with --pair]
    #[arg(short, long, value_parser = number::<u16>)]
    port: Option<u16>,
    #[command(flatten)]
    device: DeviceFlag,
    /// The device's port [default: chosen by the route]
    #[arg(short, long, value_parser = positive::<u32>)]
    ib_port: Option<u32>,
    /// The client's local address
    #[arg(short = 'I', long, value_name = "ADDR")]
    pub source: Option<IpAddr>,
    /// The bytes in a message
    #[arg(short, long, default_value = "4096", value_parser = number::<usize>)]
    pub size: usize,
    /// The exchanges on each connection
    #[arg(short = 'n', long, default_value = "1000", value_parser = positive::<u64>)]
    pub iters: u64,
    /// The connections, which all run at once on shared completion queues
    #[arg(short = 'q', long, default_value = "1", value_parser = positive::<usize>)]
    pub num_qp: usize,
    /// The largest path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(short, long, value_parser = mtu)]
    mtu: Option<Mtu>,
    /// The largest send and receive depth
    #[arg(short, long, value_parser = positive::<u32>)]
    rx_depth: Option<u32>,
    /// Sleep on completion events and never spin [default: spin only while it pays]
    #[arg(short, long)]
    events: bool,
    /// Poll and never sleep
    #[arg(long, conflicts_with = "events")]
    poll: bool,
    /// Check the contents of every message
    #[arg(short, long)]
    chk: bool,
    /// Wait for each message's completion before its answer, with `send` in place of `feed`
    #[arg(long, conflicts_with = "stream")]
    pub await_sends: bool,
    /// Send one way, pipelined, in place of round trips
    #[arg(long)]
    pub stream: bool,
    /// Rest before each exchange, such as 1ms
    #[arg(long, conflicts_with = "stream", value_parser = humantime::parse_duration)]
    pub pause: Option<Duration>,
    /// Use tokio's multi-thread runtime with this many workers [default: one thread]
    #[arg(long, value_parser = positive::<usize>)]
    workers: Option<usize>,
}

fn mtu(text: &str) -> Result<Mtu, String> {
    Mtu::try_from(number::<u32>(text)?).map_err(|error| error.to_string())
}

impl Flags {
    /// The environment's settings, overridden by the flags.
    pub fn config(&self) -> Result<Config> {
        let mut config = self.device.config()?;
        config = self.ib_port.into_iter().fold(config, Config::port);
        config = self.mtu.into_iter().fold(config, Config::mtu);
        if let Some(depth) = self.rx_depth {
            config = config.send_depth(depth).recv_depth(depth);
        }
        Ok(match (self.events, self.poll) {
            (true, _) => config.wait_mode(WaitMode::Events),
            (_, true) => config.wait_mode(WaitMode::Poll),
            _ => config,
        })
    }

    /// The runtime that `--workers` asks for.
    pub fn runtime(&self) -> Result<tokio::runtime::Runtime> {
        let mut builder = match self.workers {
            Some(_) => tokio::runtime::Builder::new_multi_thread(),
            None => tokio::runtime::Builder::new_current_thread(),
        };
        Ok(builder
            .worker_threads(self.workers.unwrap_or(1))
            .enable_all()
            .build()?)
    }

    /// Whether this process serves.
    pub fn is_server(&self) -> bool {
        pair::is_server() || (self.host.is_none() && !self.pair)
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(if self.pair { 0 } else { 18515 })
    }

    /// What the connections send. Its memory is never freed, so make it once.
    pub fn payloads(&self) -> Payloads {
        let pattern = (0..self.size + PERIOD)
            .map(|index| (index % PERIOD) as u8)
            .collect();
        Payloads {
            // Like the buffer of a C program, it lasts, so messages need no reference count.
            pattern: Vec::leak(pattern),
            size: self.size,
            check_contents: self.chk,
        }
    }

    /// Prints the device and the negotiated values.
    pub fn print_params(&self, params: &Params) {
        if pair::is_server() {
            return;
        }
        println!(
            "device {} port {}, mtu {}, send depth {}, recv depth {}, buffer {}, inline {}",
            params.device(),
            params.port(),
            params.mtu(),
            params.send_depth(),
            params.recv_depth(),
            params.buffer_size(),
            params.inline_limit()
        );
    }

    /// Prints the percentiles, and then the two lines of `ibv_rc_pingpong`.
    pub fn print_report(&self, elapsed: Duration, latencies: &Latencies) {
        if pair::is_server() {
            return;
        }
        if !latencies.0.is_empty() {
            let at = |quantile| latencies.0.value_at_quantile(quantile) as f64 / 1000.0;
            let (p50, p99, p999, max) = (at(0.5), at(0.99), at(0.999), at(1.0));
            println!("round trip usec: p50 {p50:.3}, p99 {p99:.3}, p99.9 {p999:.3}, max {max:.3}");
        }
        let (seconds, iters) = (
            elapsed.as_secs_f64(),
            u128::from(self.iters) * self.num_qp as u128,
        );
        let bytes = iters * self.size as u128 * if self.stream { 1 } else { 2 };
        let (megabits, micros) = (bytes as f64 * 8e-6 / seconds, seconds * 1e6 / iters as f64);
        println!("{bytes} bytes in {seconds:.2} seconds = {megabits:.2} Mbit/sec");
        println!("{iters} iters in {seconds:.2} seconds = {micros:.3} usec/iter");
    }
}

/// A prime, so that a misplaced frame or a repeated message does not match.
const PERIOD: usize = 251;

/// Messages whose contents differ from one iteration to the next.
#[derive(Clone, Copy, Debug)]
pub struct Payloads {
    pattern: &'static [u8],
    size: usize,
    check_contents: bool,
}

impl Payloads {
    /// The message of this iteration.
    #[inline]
    pub fn get(&self, iteration: u64) -> Bytes {
        Bytes::from_static(&self.pattern[self.range(iteration)])
    }

    /// Passes on what `recv` gave, if it is the message of this iteration.
    pub fn check(&self, iteration: u64, received: Option<Bytes>) -> Result<Bytes> {
        let Some(message) = received else {
            anyhow::bail!(
                "the peer ended after {iteration} messages; do both ends have the same -n?"
            );
        };
        let (length, size) = (message.len(), self.size);
        ensure!(
            length == size,
            "got {length} bytes, not {size}; do both ends have the same -s?"
        );
        let intact = !self.check_contents || message == self.pattern[self.range(iteration)];
        ensure!(intact, "message {iteration} has the wrong contents");
        Ok(message)
    }

    fn range(&self, iteration: u64) -> std::ops::Range<usize> {
        let start = (iteration % PERIOD as u64) as usize;
        start..start + self.size
    }
}

/// Round-trip times.
#[derive(Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two significant digits are valid"))
    }
}

impl Latencies {
    /// Adds one round trip.
    pub fn record(&mut self, time: Duration) {
        self.0
            .record(time.as_nanos() as u64)
            .expect("the histogram grows as needed");
    }

    /// Adds those of another connection.
    pub fn merge(&mut self, other: &Self) {
        self.0 += &other.0;
    }
}
