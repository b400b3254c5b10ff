//! Where `kv` and `grpc` run: as a server, as its client, or as both.

use crate::{DeviceFlag, number, pair};
use anyhow::Result;
use rdma_tokio::Endpoint;
use tokio::signal::unix::{SignalKind, signal};

/// The flags that say where to listen or to connect.
#[derive(Clone, Debug, clap::Args)]
pub struct Placement {
    /// The server to connect to [default: be the server, until Ctrl-C]
    host: Option<String>,
    /// Start the server as a child process, and run against it
    #[arg(long, conflicts_with = "host")]
    pair: bool,
    /// The port to listen on or connect to [default: 18515, or a free one with --pair]
    #[arg(short, long, value_parser = number::<u16>)]
    port: Option<u16>,
    #[command(flatten)]
    device: DeviceFlag,
}

impl Placement {
    /// An endpoint with the environment's settings, on the device that was asked for.
    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::new(self.device.config()?)?)
    }

    /// Whether this process serves.
    pub fn is_server(&self) -> bool {
        pair::is_server() || (self.host.is_none() && !self.pair)
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(if self.pair { 0 } else { 18515 })
    }

    /// Runs `client` with the server's `HOST:PORT`. With `--pair` it starts the server first, and
    /// stops it afterwards as Ctrl-C does.
    pub async fn run_client(&self, client: impl AsyncFnOnce(&str) -> Result<()>) -> Result<()> {
        let Some(host) = &self.host else {
            // An unspecified address means this host: loopback on shm, or an adapter's own address.
            let server = pair::Server::start().await?;
            let outcome = client(&format!("0.0.0.0:{}", server.address.port())).await;
            server.interrupt()?;
            return server.finish(outcome).await;
        };
        let (host, port) = (host.trim_matches(['[', ']', ' ']), self.port());
        match host.contains(':') {
            true => client(&format!("[{host}]:{port}")).await,
            false => client(&format!("{host}:{port}")).await,
        }
    }
}

/// Resolves on Ctrl-C or SIGTERM. They are caught from this call on, and not from the first poll.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
