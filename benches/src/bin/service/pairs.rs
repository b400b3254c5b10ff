//! `--pairs`: copies of this program, each with its own server, that start at the same moment.

use crate::tally::Tally;
use anyhow::{Context, Result, ensure};
use std::{io::Read, process::Stdio};
use tokio::{io::AsyncReadExt, process::Command};

const COPY: &str = "RDMA_BENCHES_CLIENT";

pub fn is_one_of_many() -> bool {
    std::env::var_os(COPY).is_some()
}

/// A copy prints an empty line when it is ready, and starts when its input ends.
pub fn wait_for_the_others() -> Result<()> {
    if is_one_of_many() {
        println!();
        std::io::stdin().read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

pub async fn run(pairs: usize) -> Result<Tally> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(COPY, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut copies = Vec::new();
    while copies.len() < pairs {
        let mut copy = command.kill_on_drop(true).spawn()?;
        let output = copy.stdout.as_mut().context("a client has no output")?;
        output.read_u8().await.context("a client did not start")?;
        copies.push(copy);
    }
    copies.iter_mut().for_each(|copy| copy.stdin = None);
    let mut tallies = Vec::new();
    for copy in copies {
        let output = copy.wait_with_output().await?;
        ensure!(output.status.success(), "a client failed");
        tallies.push(Tally::from_text(str::from_utf8(&output.stdout)?)?);
    }
    Ok(tallies.into_iter().sum())
}
