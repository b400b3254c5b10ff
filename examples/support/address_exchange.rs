//! How `ibv_{rc,uc,ud,srq}_pingpong` exchange addresses over TCP.

use crate::{
    pair,
    verbs_pingpong::{Flags, Transport},
};
use anyhow::{Context, Result, ensure};
use rdma_tokio::raw::Address;
use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

/// `LID:QPN:PSN:GID` in hexadecimal, and a NUL.
const RECORD: usize = 52;
/// `ibv_srq_pingpong` always sends this many, with zeros in those that it does not use.
const SHARED_RECORDS: usize = 256;
const DONE: &[u8; 5] = b"done\0";
const PATIENCE: Duration = Duration::from_secs(60);

/// The TCP connection between the two ends.
#[derive(Debug)]
pub struct Exchange {
    stream: TcpStream,
    records: usize,
}

impl Exchange {
    /// Waits for one client, on all addresses.
    pub async fn accept(flags: &Flags) -> Result<Self> {
        let port = flags.port();
        let anywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let listener = TcpListener::bind(&anywhere.map(|ip| SocketAddr::new(ip, port))[..]).await;
        let listener = listener.with_context(|| format!("cannot listen on TCP port {port}"))?;
        pair::announce(listener.local_addr()?);
        Ok(Self::new(listener.accept().await?.0, flags))
    }

    /// Connects to a server.
    pub async fn connect(host: &str, port: u16, flags: &Flags) -> Result<Self> {
        let stream = TcpStream::connect((host.trim_matches(['[', ']', ' ']), port)).await;
        let stream = stream.with_context(|| format!("cannot connect to {host} port {port}"))?;
        Ok(Self::new(stream, flags))
    }

    fn new(stream: TcpStream, flags: &Flags) -> Self {
        let is_shared = flags.transport == Transport::Srq;
        let records = if is_shared { SHARED_RECORDS } else { 1 };
        Self { stream, records }
    }

    /// Sends this end's addresses in one call, since the stock programs fail on a short read.
    pub async fn write(&mut self, addresses: &[Address]) -> Result<()> {
        let unused = std::iter::repeat(Address::new(0, None, 0, 0));
        let all = addresses.iter().copied().chain(unused).take(self.records);
        let records: String = all.map(encode).collect();
        let written = self.stream.write_all(records.as_bytes()).await;
        written.context("cannot send this end's address")
    }

    /// The peer's addresses.
    pub async fn read(&mut self) -> Result<Vec<Address>> {
        let mut records = vec![0; self.records * RECORD];
        let read = self.read_exact(&mut records).await;
        read.context("cannot read the peer's address; has it the same transport?")?;
        let mut addresses = Vec::new();
        for record in records.chunks(RECORD) {
            let malformed = || format!("the peer sent \"{}\", no address", record.escape_ascii());
            addresses.push(decode(record).with_context(malformed)?);
        }
        addresses.retain(|address| address.queue_pair != 0);
        Ok(addresses)
    }

    /// The client says that it has the addresses, and the server waits for that.
    pub async fn finish(mut self, flags: &Flags) -> Result<()> {
        if !flags.is_server() {
            return Ok(self.stream.write_all(DONE).await?);
        }
        let mut word = [0; DONE.len()];
        let read = self.read_exact(&mut word).await;
        read.context("the client did not finish the exchange")?;
        ensure!(word == *DONE, "give both ends the same transport");
        Ok(())
    }

    async fn read_exact(&mut self, bytes: &mut [u8]) -> Result<usize> {
        Ok(timeout(PATIENCE, self.stream.read_exact(bytes)).await??)
    }
}

fn encode(address: Address) -> String {
    let (lid, number, psn) = (address.lid, address.queue_pair, address.first_packet);
    let gid = address.gid.map_or(0, Ipv6Addr::to_bits);
    format!("{lid:04x}:{number:06x}:{psn:06x}:{gid:032x}\0")
}

fn decode(record: &[u8]) -> Option<Address> {
    let text = str::from_utf8(record).ok()?.strip_suffix('\0')?;
    let mut fields = text.split(':');
    let mut next = || u128::from_str_radix(fields.next()?, 16).ok();
    let (lid, number, psn, gid) = (next()?, next()?, next()?, next()?);
    Some(Address::new(
        lid.try_into().ok()?,
        Some(gid.into()),
        number.try_into().ok()?,
        psn.try_into().ok()?,
    ))
}
