//! The range of each setting.

use crate::{
    Config, Error, Result,
    protocol::{
        rails::MOST_PORTS,
        sizing::{MAX_BUFFER, MIN_BUFFER},
    },
};
use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

const POSITIVE: RangeInclusive<u32> = 1..=u32::MAX;
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const DEADLINE: RangeInclusive<Duration> = Duration::from_millis(1)..=YEAR;

fn check<T: PartialOrd + Debug>(
    name: &str,
    value: impl Into<Option<T>>,
    valid: RangeInclusive<T>,
) -> Result<()> {
    match value.into() {
        Some(value) if !valid.contains(&value) => Err(Error::invalid(format!(
            "{name} is {value:?}; valid values are {:?} to {:?}",
            valid.start(),
            valid.end()
        ))),
        _ => Ok(()),
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        self.overrides()?;
        check("the number of rails", self.rails.len(), 0..=MOST_PORTS)?;
        check("port", self.port, 1..=255)?;
        check("gid_index", self.gid_index, 0..=255)?;
        check("service_level", self.service_level, 0..=15)?;
        check("traffic_class", self.traffic_class, 0..=255)?;
        check("lid_offset", self.lid_offset, 0..=127)?;
        check("send_depth", self.send_depth, POSITIVE)?;
        check("recv_depth", self.recv_depth, POSITIVE)?;
        check("read_depth", self.read_depth, 0..=255)?;
        check(
            "buffer_size",
            self.buffer_size,
            MIN_BUFFER as usize..=MAX_BUFFER as usize,
        )?;
        check(
            "max_message_size",
            self.max_message_size,
            1..=u32::MAX as usize,
        )?;
        check("connections_per_cq", self.connections_per_cq, POSITIVE)?;
        check("cq_entries", self.cq_entries, POSITIVE)?;
        check("global_send_buffers", self.global_send_buffers, POSITIVE)?;
        check("credit_threshold", self.credit_threshold, POSITIVE)?;
        check("signal_interval", self.signal_interval, POSITIVE)?;
        check("inline_limit", self.inline_limit, 0..=1024)?;
        check("send_segments", self.send_segments, POSITIVE)?;
        check("recv_segments", self.recv_segments, POSITIVE)?;
        check("backlog", self.backlog, 1..=1 << 20)?;
        check("connect_timeout", self.connect_timeout, DEADLINE)?;
        check("close_timeout", self.close_timeout, Duration::ZERO..=YEAR)?;
        check("fallback_delay", self.fallback_delay, Duration::ZERO..=YEAR)?;
        check("tcp_port", self.tcp_port, 1..=u16::MAX)?;
        let ack_timeouts = Duration::from_micros(1)..=Duration::from_secs(8796);
        check("ack_timeout", self.ack_timeout, ack_timeouts)?;
        check("retry_count", self.retry_count, 0..=7)?;
        check("rnr_retry_count", self.rnr_retry_count, 0..=7)?;
        check("keepalive", self.keepalive, DEADLINE)?;
        check(
            "spin_time",
            self.spin_time,
            Duration::ZERO..=Duration::from_secs(1),
        )
    }
}
