//! What the benchmark programs have in common.

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use rdma_examples::{number, positive};
use rdma_tokio::{Config, Endpoint, WaitMode};
use std::time::Duration;

/// The flags that a benchmark with a server and a client shares with `pingpong`.
#[derive(Clone, Debug, clap::Args)]
pub struct Run {
    /// The server to connect to; without it, this is the server
    pub host: Option<String>,
    /// The server's port
    #[arg(short, long, default_value = "18515")]
    pub port: u16,
    /// The bytes in an iteration
    #[arg(short, long, default_value = "4096", value_parser = positive::<usize>)]
    pub size: usize,
    /// The iterations
    #[arg(short = 'n', long, default_value = "1000", value_parser = number::<u32>)]
    pub iters: u32,
}

impl Run {
    /// Prints the last line of `ibv_rc_pingpong`.
    pub fn report(&self, elapsed: Duration) {
        let (iters, seconds) = (self.iters, elapsed.as_secs_f64());
        let micros = seconds * 1e6 / f64::from(iters);
        println!("{iters} iters in {seconds:.2} seconds = {micros:.3} usec/iter");
    }
}

/// The flags that set up an endpoint.
#[derive(Clone, Debug, clap::Args)]
pub struct Device {
    /// The device
    #[arg(short = 'd', long, default_value = "shm")]
    ib_dev: String,
    /// Sleep on completion events and never spin
    #[arg(short, long)]
    events: bool,
}

impl Device {
    /// An endpoint with the environment's settings, overridden by the flags.
    pub fn endpoint(&self) -> rdma_tokio::Result<Endpoint> {
        let config = Config::from_env()?.device(&self.ib_dev);
        Endpoint::new(match self.events {
            true => config.wait_mode(WaitMode::Events),
            false => config,
        })
    }
}

/// The processor time so far, in user and kernel mode.
pub fn cpu_time(of: UsageWho) -> nix::Result<Duration> {
    let usage = getrusage(of)?;
    Ok(Duration::from_micros(
        (usage.user_time() + usage.system_time()).num_microseconds() as u64,
    ))
}

/// The middle value; not a number if there is none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}
