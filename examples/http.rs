//! An axum server with metrics for Prometheus, a client that speaks HTTP on the byte stream, and
//! hyper's pooled client: `cargo run --example http`.
//!
//! With `--metrics 127.0.0.1:9464` it then serves the metrics on that TCP address until Ctrl-C.

use anyhow::{Result, ensure};
use axum::{Router, extract::ConnectInfo, routing::get};
use clap::Parser;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use metrics_exporter_prometheus::PrometheusBuilder;
use rdma_tokio::Endpoint;
use std::net::SocketAddr;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
};

#[derive(Parser)]
struct Arguments {
    /// Goes on serving /metrics at this TCP address, until Ctrl-C.
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    device: rdma_examples::DeviceFlag,
}

#[tokio::main]
async fn main() -> Result<()> {
    rdma_examples::init();
    let arguments = Arguments::parse();
    let endpoint = Endpoint::new(arguments.device.config()?)?;

    // ANCHOR: metrics
    let (exporter, watched) = (
        PrometheusBuilder::new().install_recorder()?,
        endpoint.clone(),
    );
    let scrape = async move || {
        watched.publish_metrics("http");
        exporter.render()
    };
    let metrics = Router::new().route("/metrics", get(scrape));
    // ANCHOR_END: metrics

    // ANCHOR: axum
    let greet = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| format!("hello, {peer}");
    let app = Router::new().route("/", get(greet)).merge(metrics.clone());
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

    // ANCHOR: hyper
    let client: Client<_, String> =
        Client::builder(TokioExecutor::new()).build(endpoint.hyper_connector());
    let response = client
        .get(format!("http://{address}/metrics").parse()?)
        .await?;
    // ANCHOR_END: hyper
    let page = response.collect().await?.to_bytes();
    for line in str::from_utf8(&page)?
        .lines()
        .filter(|line| line.contains("accepts_total"))
    {
        println!("{line}");
    }

    if let Some(address) = arguments.metrics {
        let mut interrupts = signal(SignalKind::interrupt())?;
        // Prometheus speaks only TCP.
        let listener = tokio::net::TcpListener::bind(address).await?;
        println!("metrics at http://{}/metrics", listener.local_addr()?);
        let interrupted = async move { interrupts.recv().await.unwrap_or_default() };
        axum::serve(listener, metrics)
            .with_graceful_shutdown(interrupted)
            .await?;
    }
    endpoint.shutdown().await;
    Ok(())
}
