//! A server keeps changing one pool of pages, while its clients pull lists of them with no copy.
//!
//! ```text
//! cargo run --release --example pages -- --pair     both ends, on any machine
//! pages -d mlx5_0                                   a server, until Ctrl-C
//! pages -d mlx5_0 HOST                              its clients
//! ```

use anyhow::{Context, Result, ensure};
use bytes::Buf;
use clap::Parser;
use futures::future::join_all;
use rdma_examples::{
    pair, positive,
    service::{Placement, stop_signal},
};
use rdma_tokio::{BufferError, Bytes, Connection, Endpoint, Region, Token};
use std::{pin::pin, process::ExitCode, time::Duration};
use tokio::{
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep, timeout_at},
};

/// How often the server changes a page.
const TICK: Duration = Duration::from_millis(1);

/// Shares a pool of changing pages over RDMA, or pulls and checks them with many clients at once.
#[derive(Parser)]
#[command(name = "pages")]
struct Flags {
    #[command(flatten)]
    placement: Placement,
    /// The bytes in a page, a multiple of 8; the server decides
    #[arg(short, long, default_value = "32KiB", value_parser = page_size)]
    size: usize,
    /// The pages in the server's pool
    #[arg(long, default_value = "1024", value_parser = positive::<u32>)]
    pages: u32,
    /// The clients, each with a connection of its own
    #[arg(short, long, default_value = "3", value_parser = positive::<usize>)]
    clients: usize,
    /// The lists that each client pulls
    #[arg(short = 'n', long, default_value = "100", value_parser = positive::<u64>)]
    iters: u64,
    /// The pages in a list
    #[arg(short, long, default_value = "100", value_parser = positive::<usize>)]
    list: usize,
    /// How long a list may take
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    deadline: Duration,
}

fn page_size(text: &str) -> Result<usize, String> {
    let size = Some(positive::<usize>(text)?).filter(|size| size % 8 == 0);
    size.ok_or("valid values are multiples of 8".into())
}

// ANCHOR: stamp
/// Fills a page with its number and its version, over and over.
fn stamp(page: &mut [u8], number: u32, version: u32) {
    let word = [number.to_be_bytes(), version.to_be_bytes()].concat();
    page.copy_from_slice(&word.repeat(page.len() / 8));
}

/// A page's number and version, unless it was read in the middle of a change.
fn stamp_of(mut page: &[u8]) -> Option<(u32, u32)> {
    (page[8..] == page[..page.len() - 8]).then(|| (page.get_u32(), page.get_u32()))
}
// ANCHOR_END: stamp

async fn serve(flags: &Flags) -> Result<()> {
    let (mut stop, endpoint) = (pin!(stop_signal()?), flags.placement.endpoint()?);
    let length = flags.size.checked_mul(flags.pages as usize);
    let length = length.context("the pool is too large")?;
    // ANCHOR: serve
    let mut pool = endpoint.region(length).await?;
    for (number, page) in (0..).zip(pool.chunks_mut(flags.size)) {
        stamp(page, number, 0);
    }
    let listener = endpoint.listen(("::", flags.placement.port())).await?;
    pair::announce(listener.local_addr());
    let (mut ticks, mut version) = (interval(TICK), 0_u32);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        tokio::select! {
            () = &mut stop => return Ok(()),
            _ = ticks.tick() => {
                version = version.wrapping_add(1);
                let number = fastrand::u32(..flags.pages);
                stamp(&mut pool[number as usize * flags.size..][..flags.size], number, version);
            }
            accepted = listener.accept() => {
                if let Err(error) = admit(accepted?, &pool, flags.size).await {
                    eprintln!("lost a client: {error:#}");
                }
            }
        }
    }
    // ANCHOR_END: serve
}

// ANCHOR: admit
async fn admit(connection: Connection, pool: &Region, size: usize) -> Result<()> {
    let share = connection.share(pool).await?;
    let token = Bytes::from(share.token().to_bytes().to_vec());
    let size = Bytes::from((size as u64).to_be_bytes().to_vec());
    tokio::spawn(async move {
        // The client may READ until it has closed its end, or gone.
        if connection.send_vectored([size, token]).await.is_ok() {
            while let Ok(Some(_)) = connection.recv().await {}
        }
        drop(share);
    });
    Ok(())
}
// ANCHOR_END: admit

// ANCHOR: deadline
/// `read_list`, which gives the pages back by the deadline, with an error if it has to.
async fn read_by(
    deadline: Instant,
    connection: &Connection,
    token: &Token,
    list: Vec<(u64, Region)>,
) -> Result<Vec<Region>, BufferError<Vec<Region>>> {
    let mut reading = pin!(connection.read_list(token, list));
    if let Ok(outcome) = timeout_at(deadline, &mut reading).await {
        return outcome;
    }
    connection.abort().await;
    reading.await
}
// ANCHOR_END: deadline

struct Client {
    connection: Connection,
    token: Token,
    size: u64,
    /// The pages that had changed since the server started, and the reads that met a change.
    changed: u64,
    torn: u64,
}

impl Client {
    // ANCHOR: pull
    /// Fills each page from its offset, and reads again those that the server was changing.
    async fn pull(
        &mut self,
        mut list: Vec<(u64, Region)>,
        deadline: Instant,
    ) -> Result<Vec<Region>> {
        let mut whole = Vec::new();
        loop {
            let offsets: Vec<_> = list.iter().map(|&(offset, _)| offset).collect();
            let read = read_by(deadline, &self.connection, &self.token, list).await;
            ensure!(Instant::now() < deadline, "a list missed its deadline");
            list = Vec::new();
            for (offset, page) in offsets.into_iter().zip(read?) {
                let Some((number, version)) = stamp_of(&page) else {
                    list.push((offset, page));
                    continue;
                };
                let wanted = offset / self.size;
                ensure!(
                    wanted == number.into(),
                    "page {number} came in place of {wanted}"
                );
                self.changed += u64::from(version > 0);
                whole.push(page);
            }
            if list.is_empty() {
                return Ok(whole);
            }
            self.torn += list.len() as u64;
            sleep(TICK).await;
        }
    }
    // ANCHOR_END: pull

    async fn connect(endpoint: &Endpoint, server: &str) -> Result<Self> {
        let connection = endpoint.connect(server).await?;
        let mut offer = connection.recv().await?.context("the server is stopping")?;
        let (size, token) = (offer.try_get_u64()?, Token::from_bytes(&offer)?);
        let is_valid = size % 8 == 0 && (8..=token.size()).contains(&size);
        ensure!(is_valid, "the server offers pages of {size} bytes");
        Ok(Self {
            connection,
            token,
            size,
            changed: 0,
            torn: 0,
        })
    }

    async fn run(
        mut self,
        endpoint: Endpoint,
        iters: u64,
        count: usize,
        patience: Duration,
    ) -> Result<Self> {
        let (size, in_pool) = (self.size, self.token.size() / self.size);
        let length = count
            .checked_mul(size as usize)
            .context("the list is too long")?;
        // ANCHOR: run
        let mut cache = endpoint.region(length).await?;
        let mut pages: Vec<_> = (0..count).map(|_| cache.split_to(size as usize)).collect();
        for _ in 0..iters {
            let anywhere = |page| (fastrand::u64(..in_pool) * size, page);
            let list = pages.into_iter().map(anywhere).collect();
            pages = self.pull(list, Instant::now() + patience).await?;
        }
        // ANCHOR_END: run
        Ok(self)
    }
}

async fn run_clients(flags: &Flags, server: &str) -> Result<()> {
    let (endpoint, mut clients) = (flags.placement.endpoint()?, Vec::new());
    while clients.len() < flags.clients {
        clients.push(Client::connect(&endpoint, server).await?);
    }
    let device = clients[0].connection.params().device();
    println!("{} clients connected on {device}", flags.clients);
    let (before, started) = (endpoint.stats(), Instant::now());
    let run =
        |client: Client| client.run(endpoint.clone(), flags.iters, flags.list, flags.deadline);
    let finished = JoinSet::from_iter(clients.into_iter().map(run))
        .join_all()
        .await;
    let clients = finished.into_iter().collect::<Result<Vec<_>>>()?;
    let (seconds, after) = (started.elapsed().as_secs_f64(), endpoint.stats());
    rdma_examples::print_rails(&clients[0].connection);
    for closed in join_all(clients.iter().map(|client| client.connection.close())).await {
        closed?;
    }

    let pages = flags.iters * (flags.clients * flags.list) as u64;
    let changed: u64 = clients.iter().map(|client| client.changed).sum();
    let torn: u64 = clients.iter().map(|client| client.torn).sum();
    println!("{pages} pages pulled and checked: {changed} had changed, {torn} reads were torn");
    let bytes = after.one_sided_bytes - before.one_sided_bytes;
    let copied = after.copied_bytes - before.copied_bytes;
    let rate = bytes as f64 * 8e-6 / seconds;
    println!(
        "{bytes} bytes in {seconds:.2} seconds = {rate:.2} Mbit/sec, {copied} copied by the runtime"
    );
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    rdma_examples::init();
    let clients = async |server: &str| run_clients(&flags, server).await;
    rdma_examples::exit_status(match flags.placement.is_server() {
        true => serve(&flags).await,
        false => flags.placement.run_client(clients).await,
    })
}
