//! `pingpong` over tokio's TCP, as the peer to compare with.

use anyhow::Result;
use clap::Parser;
use rdma_benches::Run;
use std::time::Instant;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufStream},
    net::{TcpListener, TcpStream},
};

const BUFFER: usize = 64 << 10;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    run: Run,
    /// The address that the server listens on
    #[arg(long, default_value = "127.0.0.1")]
    bind: String,
    /// Send one way, through a buffer
    #[arg(long)]
    stream: bool,
}

async fn bounce(mut socket: TcpStream, run: &Run) -> Result<()> {
    let mut message = vec![7; run.size];
    for _ in 0..run.iters {
        if run.host.is_some() {
            socket.write_all(&message).await?;
        }
        socket.read_exact(&mut message).await?;
        if run.host.is_none() {
            socket.write_all(&message).await?;
        }
    }
    Ok(())
}

async fn stream(socket: TcpStream, run: &Run) -> Result<()> {
    let (mut socket, mut message) = (
        BufStream::with_capacity(BUFFER, BUFFER, socket),
        vec![7; run.size],
    );
    for _ in 0..run.iters {
        match run.host {
            Some(_) => socket.write_all(&message).await?,
            None => drop(socket.read_exact(&mut message).await?),
        }
    }
    socket.shutdown().await?;
    socket.read_to_end(&mut message).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    let socket = match &flags.run.host {
        Some(host) => TcpStream::connect((host.as_str(), flags.run.port)).await?,
        None => {
            TcpListener::bind((flags.bind.as_str(), flags.run.port))
                .await?
                .accept()
                .await?
                .0
        }
    };
    socket.set_nodelay(true)?;
    let timed = async move {
        let started = Instant::now();
        match flags.stream {
            true => stream(socket, &flags.run).await?,
            false => bounce(socket, &flags.run).await?,
        }
        flags.run.report(started.elapsed());
        Ok(())
    };
    tokio::spawn(timed).await?
}
