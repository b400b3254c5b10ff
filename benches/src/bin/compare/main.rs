//! Runs rdma-tokio and its peers in turn, and writes tables and charts of the medians.

mod chart;
mod programs;
mod runner;
mod shm;
mod table;
mod verbs;

use anyhow::{Context, Result};
use clap::Parser;
use rdma_examples::positive;
use std::{path::PathBuf, process::ExitCode};

/// Compares rdma-tokio with TCP and UCX on shm, or with rdma-core's and perftest's programs on an
/// adapter. `benches/run` builds what this needs.
#[derive(Parser)]
#[command(name = "benches/run")]
struct Flags {
    /// The device
    #[arg(short = 'd', long, default_value = "shm")]
    ib_dev: String,
    /// Run the servers on this host, which has the same build at the same path and the same device
    /// name. It must name the adapter's address [default: both ends on this host]
    host: Option<String>,
    /// The program that runs a command on HOST
    #[arg(long, default_value = "ssh")]
    remote_shell: String,
    /// The GID index for the C programs, which do not choose one
    #[arg(short, long, default_value = "1")]
    gid_index: u8,
    /// How often each measurement is repeated
    #[arg(long, default_value = "9", value_parser = positive::<usize>)]
    rounds: usize,
    /// Multiplies the length of each measurement
    #[arg(long, default_value = "1")]
    effort: f64,
    /// Only these parts [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Only the ratios whose work contains one of these, such as "pages,KiB stream"
    #[arg(long, value_delimiter = ',', conflicts_with = "only")]
    rows: Vec<String>,
    /// The folder for the tables and charts
    #[arg(long, default_value = "target/benchmarks")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Ratios,
    Copies,
    Charts,
    Costs,
    Scale,
}

fn run(flags: &Flags) -> Result<()> {
    let folder = &flags.out;
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let runner = runner::Runner::new(flags)?;
    let on_shm = flags.ib_dev == "shm";
    anyhow::ensure!(
        !on_shm || flags.host.is_none(),
        "shm reaches only this host; name an adapter with -d"
    );
    for part in [
        Part::Ratios,
        Part::Copies,
        Part::Charts,
        Part::Costs,
        Part::Scale,
    ] {
        let is_chosen = flags.only.is_empty() || flags.only.contains(&part);
        if !is_chosen || (!flags.rows.is_empty() && part != Part::Ratios) {
            continue;
        }
        match (part, on_shm) {
            (Part::Ratios, true) => shm::ratios(&runner)?,
            (Part::Ratios, false) => verbs::ratios(&runner)?,
            (Part::Copies, _) => runner.save("copies.md", &table::copies(&runner)?)?,
            (Part::Charts, true) => shm::charts(&runner)?,
            (Part::Charts, false) => verbs::charts(&runner)?,
            (Part::Costs, true) => shm::costs(&runner)?,
            (Part::Costs, false) => verbs::costs(&runner)?,
            (Part::Scale, _) => {
                let connections = if on_shm { 10_000 } else { 1000 };
                let scale = format!("scale -d {} -q {connections}", flags.ib_dev);
                runner.save("scale.md", &runner.output_of(&scale)?)?;
            }
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    rdma_examples::exit_status(run(&Flags::parse()))
}
