//! What a process holds and has used, from `/proc`.

use anyhow::{Context, Result};
use nix::{time::clock_getcpuclockid, unistd::Pid};
use std::{fs, time::Duration};

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn this() -> Self {
        Self(std::process::id())
    }

    fn status(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        let value = value.with_context(|| format!("the status has no {field}"))?;
        Ok(value.trim_end_matches("kB").trim().parse()?)
    }

    /// The resident set and the page tables. A page that both ends map counts at both.
    pub fn kib(self) -> Result<f64> {
        Ok(self.status("VmRSS:")? + self.status("VmPTE:")?)
    }

    pub fn descriptors(self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.0))?.count())
    }

    pub fn mappings(self) -> Result<usize> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.0))?;
        Ok(maps.lines().count())
    }

    pub fn cpu_time(self) -> Result<Duration> {
        let clock = clock_getcpuclockid(Pid::from_raw(self.0.try_into()?))?;
        Ok(clock.now()?.into())
    }
}
