//! The flags, the payload and the report of `verbs_pingpong`, all as the stock programs have them.

use crate::pair;
use anyhow::{Result, ensure};
use bytes::BufMut;
use rdma_tokio::{
    Config, Mtu, RegisteredBuf, WaitMode,
    raw::{Address, Port},
};
use std::{net::Ipv6Addr, time::Duration};

/// The queue key of `ibv_ud_pingpong`.
pub const QUEUE_KEY: u32 = 0x1111_1111;

/// Which of the stock programs to speak with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// ibv_rc_pingpong
    Rc,
    /// ibv_uc_pingpong
    Uc,
    /// ibv_ud_pingpong
    Ud,
    /// ibv_srq_pingpong
    Srq,
}

/// Bounces messages over raw queue pairs, with itself or with ibv_{rc,uc,ud,srq}_pingpong.
///
/// Without HOST this is the server. Only addresses are exchanged, so give both ends the same
/// transport, size, MTU and counts. RDMA_TOKIO_* variables set what has no flag.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "verbs_pingpong")]
pub struct Flags {
    /// The server, with which addresses are exchanged over TCP
    pub host: Option<String>,
    /// Start the server as a child process, and run against it
    #[arg(long, conflicts_with = "host")]
    pair: bool,
    /// The kind of queue pair
    #[arg(long, default_value = "rc", ignore_case = true)]
    pub transport: Transport,
    /// The TCP port to listen on or connect to [default: 18515, or a free one with --pair]
    #[arg(short, long, value_parser = number::<u16>)]
    port: Option<u16>,
    /// The device, such as mlx5_0 or shm [default: the first that is active]
    #[arg(short = 'd', long)]
    ib_dev: Option<String>,
    /// The device's port [default: the first that is active]
    #[arg(short, long, value_parser = number::<u32>)]
    ib_port: Option<u32>,
    /// The slot of the local GID [default: a routable RoCE v2 one]
    #[arg(short, long, value_parser = number::<u32>)]
    gid_idx: Option<u32>,
    /// The service level
    #[arg(short = 'l', long, value_parser = number::<u32>)]
    sl: Option<u32>,
    /// The bytes in a message [default: 4096, or 1024 for ud]
    #[arg(short, long, value_parser = number::<usize>)]
    size: Option<usize>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096; not for ud
    #[arg(short, long, default_value = "1024", value_parser = mtu)]
    mtu: Mtu,
    /// The receives that are posted ahead
    #[arg(short, long, default_value = "500", value_parser = number::<u32>)]
    pub rx_depth: u32,
    /// The exchanges, over all queue pairs
    #[arg(short = 'n', long, default_value = "1000", value_parser = number::<usize>)]
    pub iters: usize,
    /// The queue pairs, for srq: at most 255, and at most the receive depth
    #[arg(short = 'q', long, default_value = "16", value_parser = number::<u8>)]
    pub num_qp: u8,
    /// Sleep on completion events [default: poll]
    #[arg(short, long)]
    events: bool,
    /// Check what arrives; the client needs this too
    #[arg(short, long)]
    chk: bool,
}

/// As in C, a leading 0 means octal.
fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    match text.trim().strip_prefix('0') {
        Some(digits) if digits.starts_with(|first: char| first.is_ascii_digit()) => {
            crate::number(&format!("0o{digits}"))
        }
        _ => crate::number(text),
    }
}

fn mtu(text: &str) -> Result<Mtu, String> {
    Mtu::try_from(number::<u32>(text)?).map_err(|error| error.to_string())
}

impl Flags {
    /// The environment's settings, overridden by the flags and by what the protocol expects.
    pub fn config(&self) -> Result<Config> {
        ensure!(self.iters > 0, "--iters is 0; valid values are 1 and above");
        let most = self.rx_depth.clamp(1, u8::MAX.into());
        ensure!(
            self.transport != Transport::Srq || (1..=most).contains(&self.num_qp.into()),
            "--num-qp is {}; with this --rx-depth, valid values are 1 to {most}",
            self.num_qp
        );
        let mut config = Config::from_env()?.recv_depth(self.rx_depth);
        config = config.send_depth(1).rnr_retry_count(7).retry_count(7);
        config = self.ib_dev.iter().fold(config, Config::device);
        config = self.ib_port.into_iter().fold(config, Config::port);
        config = self.gid_idx.into_iter().fold(config, Config::gid_index);
        config = self.sl.into_iter().fold(config, Config::service_level);
        config = match self.transport {
            Transport::Ud => config.recv_segments(2),
            _ => config.mtu(self.mtu),
        };
        Ok(config.wait_mode(match self.events {
            true => WaitMode::Events,
            false => WaitMode::Poll,
        }))
    }

    /// Refuses what would otherwise leave the peer waiting.
    pub fn check_port(&self, port: &Port) -> Result<()> {
        let (flag, bytes) = match self.transport {
            Transport::Ud => ("--size", self.size()),
            _ => ("--mtu", self.mtu.bytes() as usize),
        };
        let (device, mtu) = (port.device(), port.mtu());
        ensure!(
            bytes <= mtu.bytes() as usize,
            "{flag} is {bytes}, and the MTU of {device} is {mtu}"
        );
        Ok(())
    }

    /// Whether this process serves.
    pub fn is_server(&self) -> bool {
        pair::is_server() || (self.host.is_none() && !self.pair)
    }

    /// The server's TCP port.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(if self.pair { 0 } else { 18515 })
    }

    /// The bytes in a message.
    pub fn size(&self) -> usize {
        let is_datagram = self.transport == Transport::Ud;
        self.size.unwrap_or(if is_datagram { 1024 } else { 4096 })
    }

    /// Makes `buffer` the client's message. With `--chk` each page starts with 0.
    pub fn fill(&self, mut buffer: RegisteredBuf) -> RegisteredBuf {
        let is_shared = self.transport == Transport::Srq;
        buffer.put_bytes(if is_shared { 0 } else { 0x7b }, self.size());
        if self.chk {
            (buffer.chunks_mut(page_size::get())).for_each(|page| page[0] = 0);
        }
        buffer
    }

    /// Checks the payload, which is the last of `buffers`.
    pub fn check(&self, buffers: &[RegisteredBuf]) -> Result<()> {
        let payload = buffers.last().map_or(&[][..], |payload| payload);
        let (length, size) = (payload.len(), self.size());
        ensure!(
            length == size,
            "a message has {length} bytes, not {size}; give both ends the same --size"
        );
        ensure!(
            !self.chk || payload.chunks(page_size::get()).all(|page| page[0] == 0),
            "a message has invalid data; does the client have --chk?"
        );
        Ok(())
    }

    /// The last two lines.
    pub fn print_report(&self, elapsed: Duration) {
        let (iters, seconds) = (self.iters, elapsed.as_secs_f64());
        let bytes = self.size() as u128 * iters as u128 * 2;
        let (rate, each) = (bytes as f64 * 8e-6 / seconds, seconds * 1e6 / iters as f64);
        println!("{bytes} bytes in {seconds:.2} seconds = {rate:.2} Mbit/sec");
        println!("{iters} iters in {seconds:.2} seconds = {each:.2} usec/iter");
    }
}

/// One line for each address.
pub fn print_addresses(label: &str, addresses: &[Address]) {
    for address in addresses {
        let (lid, number, psn) = (address.lid, address.queue_pair, address.first_packet);
        let gid = address.gid.unwrap_or(Ipv6Addr::UNSPECIFIED);
        println!("  {label} LID {lid:#06x}, QPN {number:#08x}, PSN {psn:#08x}, GID {gid}");
    }
}
