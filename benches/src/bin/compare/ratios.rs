//! Rows that set one of our programs against a peer, each with a goal.

use crate::{programs::Program, runner::Runner, table::figure};
use anyhow::Result;
use std::fmt::Write;

/// What the ratio of a row is, and what it should be.
#[derive(Clone, Copy)]
pub enum Goal {
    TimeAtMost(f64),
    RateAtLeast(f64),
    /// For the p99, with none for the rate.
    TailAtMost(f64),
}

impl Goal {
    /// Two cells, from the time of an iteration: the ratio, and whether it meets the goal.
    pub fn judge(self, ours: f64, peer: f64) -> String {
        let (time, rate) = (ours / peer, peer / ours);
        match self {
            Self::TimeAtMost(most) => {
                format!("{time:.2} × the time | ≤ {most}: {}", verdict(time <= most))
            }
            Self::RateAtLeast(least) => {
                let verdict = verdict(rate >= least);
                format!("{rate:.2} × the rate | ≥ {least}: {verdict}")
            }
            Self::TailAtMost(_) => format!("{rate:.2} × the rate |"),
        }
    }
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

pub struct Comparison {
    pub work: &'static str,
    pub ours: Program,
    pub peer: (&'static str, Program),
    pub goal: Goal,
}

impl Comparison {
    /// Whether the work or the peer's name contains `words`, whatever their case and markup.
    pub fn mentions(&self, words: &str) -> bool {
        let plain = |text: &str| text.trim().to_lowercase().replace(['`', ','], "");
        let texts = [self.work, self.peer.0];
        texts.iter().any(|text| plain(text).contains(&plain(words)))
    }

    pub fn programs(&self) -> [Program; 2] {
        [self.ours.clone(), self.peer.1.clone()]
    }
}

pub fn table(runner: &Runner<'_>, rows: &[Comparison]) -> Result<String> {
    let mut table = "| work | ours, µs | peer | peer, µs | ours against the peer | goal |\n\
                     |---|--:|---|--:|---|---|\n"
        .to_owned();
    for row in rows {
        let micros = runner.medians(&row.programs())?;
        writeln!(
            table,
            "| {} | {} | {} | {} | {} |",
            row.work,
            figure(micros[0]),
            row.peer.0,
            figure(micros[1]),
            row.goal.judge(micros[0], micros[1])
        )?;
    }
    Ok(table)
}
