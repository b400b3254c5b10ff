//! Opens a thousand connections through one endpoint, and shows what they share:
//! `cargo run --release --example many_connections`.

use clap::Parser;
use futures::future::try_join_all;
use rdma_examples::{DeviceFlag, positive};
use rdma_tokio::{Connection, Endpoint, Listener, Result};

/// Opens many connections through one endpoint, and shows what they share.
#[derive(Parser)]
struct Flags {
    /// The number of connections
    #[arg(default_value = "1000", value_parser = positive::<usize>)]
    count: usize,
    #[command(flatten)]
    device: DeviceFlag,
}

async fn serve(listener: Listener) -> Result<()> {
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async move {
            while let Some(message) = connection.recv().await? {
                connection.feed(message).await?;
            }
            connection.close().await
        });
    }
}

async fn greet(connection: &Connection) -> Result<()> {
    connection.feed("hello").await?;
    assert_eq!(connection.recv().await?, Some("hello".into()));
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    rdma_examples::init();
    let Flags { count, device } = Flags::parse();

    // ANCHOR: connect
    let config = device.config()?;
    let listener = Endpoint::new(config.clone())?.listen("0.0.0.0:0").await?;
    let address = listener.local_addr();
    tokio::spawn(serve(listener));

    let endpoint = Endpoint::new(config)?;
    let connections = try_join_all((0..count).map(|_| endpoint.connect(address))).await?;
    try_join_all(connections.iter().map(greet)).await?;
    // ANCHOR_END: connect

    // ANCHOR: stats
    let stats = endpoint.stats();
    println!(
        "{} connections on {} completion queues, with {} of {} entries reserved and {} KiB of buffers",
        stats.connections,
        stats.completion_queues,
        stats.cq_entries_reserved,
        stats.cq_entries_requested,
        stats.pinned_bytes >> 10
    );
    // ANCHOR_END: stats
    try_join_all(connections.iter().map(Connection::close)).await?;
    Ok(())
}
