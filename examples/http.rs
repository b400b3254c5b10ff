//! An axum server, and a client that speaks HTTP on the byte stream: `cargo run --example http`.

use anyhow::{Result, ensure};
use axum::{Router, extract::ConnectInfo, routing::get};
use rdma_tokio::{Config, Endpoint};
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main]
async fn main() -> Result<()> {
    rdma_examples::init();
    let endpoint = Endpoint::new(Config::from_env()?)?;

    // ANCHOR: axum
    let greet = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| format!("hello, {peer}");
    let app = Router::new().route("/", get(greet));
    let app = app.into_make_service_with_connect_info::<SocketAddr>();

    let listener = endpoint.listen("0.0.0.0:0").await?;
    let address = listener.local_addr();
    tokio::spawn(axum::serve(listener.into_axum(), app).into_future());
    // ANCHOR_END: axum

    // ANCHOR: stream
    let mut stream = endpoint.connect(address).await?.into_stream();
    let request = "GET / HTTP/1.1\r\nhost: example\r\nconnection: close\r\n\r\n";
    stream.write_all(request.as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    // ANCHOR_END: stream

    println!("{response}");
    let greeting = format!("hello, {}", stream.connection().local_addr());
    ensure!(response.ends_with(&greeting), "expected {greeting:?}");
    Ok(())
}
