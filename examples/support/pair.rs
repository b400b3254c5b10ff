//! `--pair`: a program starts a copy of itself as its server.

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{io::Read, net::SocketAddr, path::Path, process::Stdio, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStdin, Command},
    time::timeout,
};

const CHILD: &str = "RDMA_EXAMPLES_PAIR_SERVER";
/// How long a copy whose client has failed may take to end by itself.
const GRACE: Duration = Duration::from_secs(3);

/// Whether this process is the copy, which has the same arguments and must serve.
pub fn is_server() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Tells the parent, or else the user, where the server listens. The copy ends with its parent.
pub fn announce(address: SocketAddr) {
    println!("listening on {address}");
    if is_server() {
        std::thread::spawn(|| {
            let _ = std::io::stdin().read(&mut [0]);
            std::process::exit(1);
        });
    }
}

/// The copy. It is killed if this is dropped.
#[derive(Debug)]
pub struct Server {
    child: Child,
    _lifeline: Option<ChildStdin>,
    _output: BufReader<tokio::process::ChildStdout>,
    /// Where it listens.
    pub address: SocketAddr,
}

impl Server {
    /// Starts the copy, and waits for its [`announce`].
    pub async fn start() -> Result<Self> {
        Self::start_as(&std::env::current_exe()?).await
    }

    /// As [`start`](Self::start), with another program that takes the same arguments.
    pub async fn start_as(program: &Path) -> Result<Self> {
        let mut child = Command::new(program)
            .args(std::env::args_os().skip(1))
            .env(CHILD, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start the server")?;
        let mut output = BufReader::new(child.stdout.take().context("the server has no output")?);
        let mut line = String::new();
        output.read_line(&mut line).await?;
        let address = line
            .trim()
            .strip_prefix("listening on ")
            .context("the server did not start")?;
        Ok(Self {
            address: address.parse()?,
            _lifeline: child.stdin.take(),
            _output: output,
            child,
        })
    }

    /// Its process id, while it runs.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// Sends it Ctrl-C.
    pub fn interrupt(&self) -> Result<()> {
        let id = self.id().context("the server has ended")?;
        Ok(kill(Pid::from_raw(id.try_into()?), Signal::SIGINT)?)
    }

    /// Waits for it to end after its client has, and succeeds if both did.
    pub async fn finish(mut self, client: Result<()>) -> Result<()> {
        if client.is_err() {
            // A server that fails hangs up first, and prints the cause after that.
            let _ = timeout(GRACE, self.child.wait()).await;
            return client;
        }
        let status = self.child.wait().await?;
        ensure!(status.success(), "the server ended with {status}");
        Ok(())
    }
}
