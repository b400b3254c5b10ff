//! Times lists of scattered pages: by RDMA, by TCP into the same pages, or by `memcpy`.
//!
//! An iteration is one page. The clock runs from when all clients are ready until all are done.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use rdma_benches::{Device, Run};
use rdma_examples::positive;
use rdma_tokio::{Bytes, Connection, Endpoint, Region, Rights, Token};
use std::{
    io::{ErrorKind, IoSlice, IoSliceMut},
    sync::Arc,
    time::Instant,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::Barrier,
    task::JoinSet,
};

/// Set in the clients that the first one starts.
const CLIENT: &str = "RDMA_BENCHES_CLIENT";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    run: Run,
    #[command(flatten)]
    device: Device,
    /// How the pages move; `memcpy` needs no server, and `tcp` is on loopback
    #[arg(long, default_value = "read-list")]
    by: By,
    /// The client processes, which share the iterations
    #[arg(long, default_value = "1", value_parser = positive::<usize>)]
    clients: usize,
    /// The pages in a list
    #[arg(long, default_value = "300", value_parser = positive::<usize>)]
    entries: usize,
    /// The bytes in the server's pool
    #[arg(long, default_value = "256MiB", value_parser = positive::<usize>)]
    pool: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum By {
    ReadList,
    WriteList,
    Read,
    Write,
    Tcp,
    Memcpy,
}

impl Flags {
    fn writes(&self) -> bool {
        matches!(self.by, By::WriteList | By::Write)
    }

    /// What fills the page at `offset` of the pool.
    fn byte_at(&self, offset: usize) -> u8 {
        (offset / self.run.size % 251) as u8 + 1
    }

    async fn new_pool(&self, endpoint: &Endpoint) -> Result<Region> {
        let mut pool = endpoint.region(self.pool).await?;
        for (index, page) in pool.chunks_mut(self.run.size).enumerate() {
            page.fill(self.byte_at(index * self.run.size));
        }
        Ok(pool)
    }
}

/// A client's way to the pool.
enum Path {
    Rdma(Connection, Token),
    Tcp(TcpStream),
    Local(Region),
}

impl Path {
    async fn transfer(&mut self, by: By, list: Vec<(u64, Region)>) -> Result<Vec<Region>> {
        let (offsets, mut pages): (Vec<_>, Vec<_>) = match (&*self, by) {
            (Self::Rdma(server, token), By::ReadList) => {
                return Ok(server.read_list(token, list).await?);
            }
            (Self::Rdma(server, token), By::WriteList) => {
                return Ok(server.write_list(token, list).await?);
            }
            _ => list.into_iter().unzip(),
        };
        let entries = offsets.iter().zip(&mut pages);
        match self {
            Self::Rdma(server, token) => {
                let one = async |(&offset, page): (_, &mut Region)| {
                    match by {
                        By::Write => server.write(token, offset, page.to_vec()).await?,
                        _ => {
                            let bytes = server.read(token, offset, page.len()).await?;
                            page.copy_from_slice(&bytes);
                        }
                    }
                    anyhow::Ok(())
                };
                try_join_all(entries.map(one)).await?;
            }
            Self::Tcp(socket) => {
                let request = [offsets.len() as u64].into_iter().chain(offsets);
                let request: Vec<_> = request.flat_map(u64::to_be_bytes).collect();
                socket.write_all(&request).await?;
                read_pages(socket, &mut pages).await?;
            }
            Self::Local(pool) => {
                for (&offset, page) in entries {
                    let source = &pool[offset as usize..][..page.len()];
                    page.copy_from_slice(source);
                }
            }
        }
        Ok(pages)
    }

    /// Waits until every client has come this far. The messages are empty, so nothing copies them.
    async fn meet(&mut self) -> Result<()> {
        match self {
            Self::Rdma(server, _) => {
                server.send("").await?;
                server.recv().await?.context("the server has gone")?;
            }
            Self::Tcp(socket) => {
                socket.write_u64(0).await?;
                socket.read_u8().await?;
            }
            Self::Local(_) => {}
        }
        Ok(())
    }

    fn copied_bytes(&self) -> u64 {
        match self {
            Self::Rdma(server, _) => server.stats().copied_bytes,
            _ => 0,
        }
    }
}

async fn read_pages(socket: &TcpStream, pages: &mut [Region]) -> Result<()> {
    let mut slices: Vec<_> = pages.iter_mut().map(|page| IoSliceMut::new(page)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        socket.readable().await?;
        match socket.try_read_vectored(rest) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) => anyhow::bail!("the server has gone"),
            read => IoSliceMut::advance_slices(&mut rest, read?),
        }
    }
    Ok(())
}

async fn measure(mut path: Path, endpoint: &Endpoint, flags: &Flags) -> Result<()> {
    let (size, mut random) = (flags.run.size, fastrand::Rng::new());
    let mut cache = endpoint.region(flags.entries * size).await?;
    let mut pages: Vec<_> = (0..flags.entries).map(|_| cache.split_to(size)).collect();
    random.shuffle(&mut pages);
    let mut repeat = async |path: &mut Path, lists| {
        for _ in 0..lists {
            let mut place = |_| random.usize(..flags.pool / size) * size;
            let offsets: Vec<_> = pages.iter().map(&mut place).collect();
            if flags.writes() {
                let entries = pages.iter_mut().zip(&offsets);
                entries.for_each(|(page, &offset)| page[size - 1] = flags.byte_at(offset));
            }
            let list = offsets
                .iter()
                .map(|&offset| offset as u64)
                .zip(pages.drain(..));
            pages = path.transfer(flags.by, list.collect()).await?;
            let is_right = |(page, offset): (&Region, _)| page[size - 1] == flags.byte_at(offset);
            ensure!(pages.iter().zip(offsets).all(is_right), "a page is wrong");
        }
        Ok(())
    };
    let lists = (flags.run.iters as usize).div_ceil(flags.entries * flags.clients);
    // A long run has by then touched nearly all of the pool, so that it times no page faults.
    repeat(&mut path, lists.div_ceil(4)).await?;
    path.meet().await?;
    let (started, copied) = (Instant::now(), path.copied_bytes());
    repeat(&mut path, lists).await?;
    path.meet().await?;
    let (elapsed, copied) = (started.elapsed(), path.copied_bytes() - copied);
    let iters = lists * flags.entries * flags.clients;
    if let Path::Rdma(server, _) = path {
        server.send("").await?;
        let there = server.recv().await?.context("the server has gone")?;
        let (moved, there) = (lists * flags.entries * size, str::from_utf8(&there)?);
        println!("{moved} moved, {copied} copied-here {there} copied-there");
        server.close().await?;
    }
    let iters = iters.try_into()?;
    Run {
        iters,
        ..flags.run.clone()
    }
    .report(elapsed);
    Ok(())
}

async fn run_clients(endpoint: &Endpoint, flags: &Flags, host: &str) -> Result<()> {
    let path = if flags.by == By::Tcp {
        let socket = TcpStream::connect((host, flags.run.port)).await?;
        socket.set_nodelay(true)?;
        Path::Tcp(socket)
    } else {
        let server = endpoint.connect((host, flags.run.port)).await?;
        let token = Token::from_bytes(&server.recv().await?.context("no token came")?)?;
        Path::Rdma(server, token)
    };
    let mut others = Vec::new();
    while others.len() + 1 < flags.clients && std::env::var_os(CLIENT).is_none() {
        let mut other = Command::new(std::env::current_exe()?);
        other.args(std::env::args_os().skip(1)).env(CLIENT, "1");
        others.push(
            other
                .stdout(std::process::Stdio::null())
                .kill_on_drop(true)
                .spawn()?,
        );
    }
    measure(path, endpoint, flags).await?;
    for mut other in others {
        ensure!(other.wait().await?.success(), "another client failed");
    }
    Ok(())
}

/// The server's side of [`Path::meet`], twice, and then what it copied in between.
async fn attend(client: &Connection, token: Token, everyone: &Barrier) -> Result<()> {
    client.send(token.to_bytes().to_vec()).await?;
    let mut copied = [0; 2];
    for copied in &mut copied {
        client.recv().await?.context("a client has gone")?;
        *copied = client.stats().copied_bytes;
        everyone.wait().await;
        client.send("").await?;
    }
    client.recv().await?;
    client.send((copied[1] - copied[0]).to_string()).await?;
    client.recv().await?;
    Ok(())
}

async fn serve(endpoint: &Endpoint, flags: &Flags) -> Result<()> {
    let (pool, everyone) = (flags.new_pool(endpoint).await?, Barrier::new(flags.clients));
    let listener = endpoint.listen(("::", flags.run.port)).await?;
    if flags.writes() {
        let client = listener.accept().await?;
        let grant = client.grant_region(pool, Rights::WRITE).await?;
        attend(&client, grant.token(), &everyone).await?;
        let (pool, size) = (grant.revoke().await?, flags.run.size);
        let mut pages = pool.chunks_exact(size).enumerate();
        let is_right = pages.all(|(index, page)| page[size - 1] == flags.byte_at(index * size));
        ensure!(is_right && pool.contains(&0), "the pool is wrong");
        return Ok(());
    }
    let serve_one = async |_| {
        let client = listener.accept().await?;
        let share = client.share(&pool).await?;
        attend(&client, share.token(), &everyone).await
    };
    try_join_all((0..flags.clients).map(serve_one)).await?;
    Ok(())
}

/// A request is a count and that many offsets. A count of 0 is [`Path::meet`].
async fn attend_tcp(
    socket: TcpStream,
    pool: Bytes,
    size: usize,
    everyone: Arc<Barrier>,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let (mut socket, mut meetings) = (tokio::io::BufReader::new(socket), 0);
    while meetings < 2 {
        let mut slices = Vec::new();
        for _ in 0..socket.read_u64().await? {
            let rest = pool.get(socket.read_u64().await? as usize..);
            let page = rest.and_then(|rest| rest.get(..size));
            slices.push(IoSlice::new(page.context("a page is outside the pool")?));
        }
        if slices.is_empty() {
            everyone.wait().await;
            socket.write_u8(0).await?;
            meetings += 1;
        }
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = socket.write_vectored(rest).await?;
            IoSlice::advance_slices(&mut rest, written);
        }
    }
    Ok(())
}

async fn serve_tcp(endpoint: &Endpoint, flags: &Flags) -> Result<()> {
    let pool = flags.new_pool(endpoint).await?.freeze();
    let listener = TcpListener::bind(("127.0.0.1", flags.run.port)).await?;
    let (everyone, mut tasks) = (Arc::new(Barrier::new(flags.clients)), JoinSet::new());
    for _ in 0..flags.clients {
        let socket = listener.accept().await?.0;
        tasks.spawn(attend_tcp(
            socket,
            pool.clone(),
            flags.run.size,
            everyone.clone(),
        ));
    }
    while let Some(task) = tasks.join_next().await {
        task??;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    ensure!(flags.run.size <= flags.pool, "a page must fit in the pool");
    let is_alone = flags.writes() || flags.by == By::Memcpy;
    ensure!(
        !is_alone || flags.clients == 1,
        "WRITEs and memcpy take one client"
    );
    let endpoint = flags.device.endpoint()?;
    match (flags.by, &flags.run.host) {
        (By::Memcpy, _) => {
            measure(
                Path::Local(flags.new_pool(&endpoint).await?),
                &endpoint,
                &flags,
            )
            .await
        }
        (_, Some(host)) => run_clients(&endpoint, &flags, host).await,
        (By::Tcp, None) => serve_tcp(&endpoint, &flags).await,
        (_, None) => serve(&endpoint, &flags).await,
    }
}
