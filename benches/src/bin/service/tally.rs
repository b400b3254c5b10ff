//! What was measured.

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use std::{iter::Sum, time::Duration};

pub struct Tally {
    /// Those that ended in time.
    calls: u64,
    /// Of every call, so that one which starves until the end shows.
    nanos: Histogram<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            calls: 0,
            nanos: Histogram::new(2).expect("two significant digits are valid"),
        }
    }
}

impl Tally {
    pub fn record(&mut self, latency: Duration, ended_in_time: bool) {
        self.calls += u64::from(ended_in_time);
        self.nanos += latency.as_nanos() as u64;
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// The calls, and then a line for each latency with its count.
    pub fn to_text(&self) -> String {
        let lines = (self.nanos.iter_recorded())
            .map(|bin| format!("{} {}\n", bin.value_iterated_to(), bin.count_at_value()));
        format!("{}\n{}", self.calls, lines.collect::<String>())
    }

    pub fn from_text(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let mut tally = Self {
            calls: lines.next().context("no result")?.parse()?,
            ..Self::default()
        };
        for line in lines {
            let (nanos, count) = line.split_once(' ').context("no count")?;
            tally.nanos.record_n(nanos.parse()?, count.parse()?)?;
        }
        Ok(tally)
    }

    pub fn report(&self, time: Duration) -> Result<()> {
        let (calls, seconds) = (self.calls, time.as_secs_f64());
        ensure!(calls > 0, "no call ended within {time:?}; raise --time");
        let at = |quantile| self.nanos.value_at_quantile(quantile) as f64 / 1000.0;
        let (rate, p50, p99, max) = (calls as f64 / seconds, at(0.5), at(0.99), at(1.0));
        println!("call usec: p50 {p50:.3}, p99 {p99:.3}, max {max:.3}");
        println!("{calls} calls in {seconds:.2} seconds = {rate:.0} calls/sec");
        Ok(())
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, tally| Self {
            calls: sum.calls + tally.calls,
            nanos: sum.nanos + tally.nanos,
        })
    }
}
