//! Counts the allocations of both ends per 64-byte message, in the steady state.

use anyhow::{Context, Result};
use rdma_tokio::{Bytes, Config, Connection, Endpoint};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use std::alloc::System;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MESSAGE: Bytes = Bytes::from_static(&[7; 64]);
const MESSAGES: u32 = 200_000;

async fn round_trips(client: &Connection, server: &Connection) -> Result<()> {
    for _ in 0..MESSAGES / 2 {
        client.send(MESSAGE).await?;
        server
            .send(server.recv().await?.context("the client ended")?)
            .await?;
        client.recv().await?;
    }
    Ok(())
}

async fn stream(client: &Connection, server: &Connection) -> Result<()> {
    let pour = async {
        for _ in 0..MESSAGES {
            client.feed(MESSAGE).await?;
        }
        client.flush().await
    };
    let drink = async {
        for _ in 0..MESSAGES {
            server.recv().await?;
        }
        Ok(())
    };
    Ok(tokio::try_join!(pour, drink).map(drop)?)
}

async fn count(name: &str, work: impl AsyncFn() -> Result<()>) -> Result<()> {
    work().await?;
    let region = Region::new(ALLOCATOR);
    work().await?;
    let counted = region.change();
    println!(
        "| {name} | {} |",
        counted.allocations + counted.reallocations
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = Endpoint::new(Config::from_env()?)?;
    let listener = endpoint.listen("0.0.0.0:0").await?;
    let (client, server) = (
        endpoint.connect(listener.local_addr()).await?,
        listener.accept().await?,
    );
    println!("| 64 B messages | allocations at both ends in {MESSAGES} messages |\n|---|--:|");
    count("round trips", async || round_trips(&client, &server).await).await?;
    count("stream", async || stream(&client, &server).await).await
}
