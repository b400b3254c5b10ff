//! The tables, in Markdown.

use crate::{
    programs::{Program, percentile},
    runner::{Runner, Sample},
};
use anyhow::Result;
use rdma_benches::median;
use std::fmt::Write;

/// What the ratio of a row is, and what it should be.
pub enum Goal {
    TimeAtMost(f64),
    RateAtLeast(f64),
    None,
}

pub struct Comparison {
    pub work: &'static str,
    pub ours: Program,
    pub peer: (&'static str, Program),
    pub goal: Goal,
}

pub fn ratios(
    runner: &Runner<'_>,
    comparisons: impl IntoIterator<Item = Comparison>,
) -> Result<String> {
    let mut table = "| work | ours, µs | peer | peer, µs | ours against the peer | goal |\n\
                     |---|--:|---|--:|---|---|\n"
        .to_owned();
    for Comparison {
        work,
        ours,
        peer: (name, peer),
        goal,
    } in comparisons
    {
        let medians = runner.medians(&[ours, peer])?;
        let (ours, peer) = (medians[0], medians[1]);
        let (time, rate) = (
            format!("{:.2} × the time", ours / peer),
            format!("{:.2} × the rate", peer / ours),
        );
        let verdict = |met| if met { "met" } else { "**missed**" };
        let (ratio, goal) = match goal {
            Goal::TimeAtMost(most) => (time, format!("≤ {most}: {}", verdict(ours / peer <= most))),
            Goal::RateAtLeast(least) => (
                rate,
                format!("≥ {least}: {}", verdict(peer / ours >= least)),
            ),
            Goal::None => (time, String::new()),
        };
        writeln!(
            table,
            "| {work} | {} | {name} | {} | {ratio} | {goal} |",
            figure(ours),
            figure(peer)
        )?;
    }
    Ok(table)
}

/// The percentiles, processor time and system calls of each way to run `pingpong`.
pub fn modes(runner: &Runner<'_>, modes: &[(String, Program)]) -> Result<String> {
    let mut table = "| 64 B round trip | p50, µs | p99 | p99.9 | CPU of both ends, µs | client's system calls |\n\
                     |---|--:|--:|--:|--:|--:|\n"
        .to_owned();
    for (name, program) in modes {
        let counted = program
            .clone()
            .under("perf stat -x ; -e raw_syscalls:sys_enter");
        let plain = runner.sample(std::slice::from_ref(program))?.remove(0);
        let at = |name| middle(&plain, |sample| percentile(&sample.output, name));
        let iters = runner.iters(program) as f64;
        let calls = match runner.sample(&[counted]) {
            Ok(samples) => middle(&samples[0], |sample| {
                Some(system_calls(&sample.output)? / iters)
            }),
            Err(error) => {
                eprintln!("no count of system calls, for which perf needs root: {error:#}");
                "not counted".to_owned()
            }
        };
        let cpu = middle(&plain, |sample| Some(sample.cpu_micros));
        writeln!(
            table,
            "| {name} | {} | {} | {} | {cpu} | {calls} |",
            at("p50"),
            at("p99"),
            at("p99.9")
        )?;
    }
    Ok(table)
}

fn system_calls(output: &str) -> Option<f64> {
    output
        .lines()
        .find(|line| line.contains("raw_syscalls"))?
        .split(';')
        .next()?
        .parse()
        .ok()
}

pub fn middle(samples: &[Sample], value: impl Fn(&Sample) -> Option<f64>) -> String {
    figure(median(samples.iter().filter_map(value)))
}

/// Three significant digits, and no exponent.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}
