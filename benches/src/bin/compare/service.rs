//! An echo service on shm, against the same code on loopback TCP.

use crate::{
    programs::{percentile, service},
    ratios::{self, Comparison, Goal},
    runner::{Runner, Sample},
    table::figure,
};
use anyhow::Result;
use rdma_benches::median;
use std::fmt::Write;

const MILLIS: u64 = 800;
/// The most that a row's p99 may be of TCP's, unless the row says otherwise.
const TAIL: f64 = 2.0;

pub fn rows() -> Vec<Comparison> {
    let row = |work, flags: &str, goal| Comparison {
        work,
        ours: service(flags, MILLIS),
        peer: ("tokio TCP", service(&format!("--tcp {flags}"), MILLIS)),
        goal,
    };
    let rate = |work, flags, least| row(work, flags, Goal::RateAtLeast(least));
    let mut beside = row(
        "codec, 64 B, beside 64 MiB messages",
        "--beside 64MiB",
        Goal::TailAtMost(1.5),
    );
    // Long enough for several of those.
    (beside.ours.iters, beside.peer.1.iters) = (3 * MILLIS, 3 * MILLIS);
    vec![
        rate("codec, 64 B", "", 5.0),
        rate("codec, 64 B, 32 connections", "-q 32", 3.5),
        rate("codec, 64 B, from `main`", "--from-main", 1.2),
        rate("codec, 64 B, 16 pairs of processes", "--pairs 16", 0.9),
        Comparison {
            ours: service("--pairs 16 -e", MILLIS),
            ..rate("codec, 64 B, 16 pairs with events", "--pairs 16", 0.9)
        },
        beside,
        rate("codec, 1 MiB", "-s 1MiB", 1.2),
        rate("codec, 1 MiB, 8 connections", "-s 1MiB -q 8", 1.0),
        rate(
            "HTTP/1, 64 B, 32 connections",
            "--protocol http1 -q 32",
            1.3,
        ),
        rate("HTTP/1, 1 MiB", "--protocol http1 -s 1MiB", 1.0),
        rate("HTTP/2, 1 MiB", "--protocol http2 -s 1MiB", 1.0),
        row("connect and one call", "--reconnect", Goal::TimeAtMost(2.0)),
    ]
}

pub fn table(runner: &Runner<'_>, rows: &[Comparison]) -> Result<String> {
    let mut table = "| echo service | calls a second | TCP's | against TCP | goal | p99, µs | TCP's | against TCP | goal |\n\
                     |---|--:|--:|---|---|--:|--:|---|---|\n"
        .to_owned();
    for row in rows {
        let samples = runner.sample(&row.programs())?;
        let of_both = |value: fn(&Sample) -> Option<f64>| {
            [0, 1].map(|side| median(samples[side].iter().filter_map(value)))
        };
        let micros = of_both(|sample| Some(sample.micros));
        let tails = of_both(|sample| percentile(&sample.output, "p99"));
        let tail = tails[0] / tails[1];
        let most = match row.goal {
            Goal::TailAtMost(most) => most,
            _ => TAIL,
        };
        writeln!(
            table,
            "| {} | {} | {} | {} | {} | {} | {tail:.2} × | ≤ {most}: {} |",
            row.work,
            figure(1e6 / micros[0]),
            figure(1e6 / micros[1]),
            row.goal.judge(micros[0], micros[1]),
            figure(tails[0]),
            figure(tails[1]),
            ratios::verdict(tail <= most)
        )?;
    }
    Ok(table)
}
