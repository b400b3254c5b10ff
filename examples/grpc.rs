//! A tonic service. Only where it listens and connects differs between RDMA and TCP.
//!
//! ```text
//! cargo run --release --example grpc -- --pair          both ends, on any machine
//! cargo run --release --example grpc -- --pair --tcp    the same over loopback TCP
//! grpc -d mlx5_0                                        a server, until Ctrl-C
//! grpc -d mlx5_0 HOST                                   its client
//! ```

use anyhow::{Error, Result, anyhow, ensure};
use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use generated::{
    calculator_client::CalculatorClient,
    calculator_server::{Calculator, CalculatorServer},
};
use rdma_examples::{
    pair, positive,
    service::{Placement, stop_signal},
};
use std::{net::Ipv4Addr, process::ExitCode, time::Instant};
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Channel, Server, server::TcpIncoming},
};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/example.Calculator.rs"));
}

/// Serves a gRPC calculator over RDMA, or checks one and times its unary calls.
#[derive(Parser)]
#[command(name = "grpc")]
struct Flags {
    #[command(flatten)]
    placement: Placement,
    /// Use TCP on loopback, with TCP_NODELAY, for comparison
    #[arg(long, conflicts_with = "ib_dev")]
    tcp: bool,
    /// The unary calls to time, one after another
    #[arg(short = 'n', long, default_value = "1000", value_parser = positive::<u64>)]
    iters: u64,
}

/// What every method takes and gives.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Number {
    #[prost(uint64, tag = "1")]
    value: u64,
}

struct Arithmetic;

// ANCHOR: handlers
#[tonic::async_trait]
impl Calculator for Arithmetic {
    async fn double(&self, request: Request<Number>) -> Result<Response<Number>, Status> {
        let value = request.get_ref().value.wrapping_mul(2);
        Ok(Response::new(Number { value }))
    }

    type CountStream = BoxStream<'static, Result<Number, Status>>;

    async fn count(&self, request: Request<Number>) -> Result<Response<Self::CountStream>, Status> {
        if let Some(peer) = request.remote_addr() {
            println!("counting for {peer}");
        }
        let numbers = (1..=request.get_ref().value).map(|value| Ok(Number { value }));
        Ok(Response::new(stream::iter(numbers).boxed()))
    }

    async fn sum(&self, request: Request<Streaming<Number>>) -> Result<Response<Number>, Status> {
        let add = async |sum: u64, number: Number| Ok(sum.wrapping_add(number.value));
        let value = request.into_inner().try_fold(0, add).await?;
        Ok(Response::new(Number { value }))
    }
}
// ANCHOR_END: handlers

async fn serve(flags: &Flags) -> Result<()> {
    let (port, stop) = (flags.placement.port(), stop_signal()?);
    // ANCHOR: serve
    let server = Server::builder().add_service(CalculatorServer::new(Arithmetic));
    if flags.tcp {
        let incoming = TcpIncoming::bind((Ipv4Addr::LOCALHOST, port).into())?;
        pair::announce(incoming.local_addr()?);
        let incoming = incoming.with_nodelay(Some(true));
        server.serve_with_incoming_shutdown(incoming, stop).await?;
    } else {
        let listener = flags.placement.endpoint()?.listen(("::", port)).await?;
        pair::announce(listener.local_addr());
        let incoming = listener.into_tonic();
        server.serve_with_incoming_shutdown(incoming, stop).await?;
    }
    // ANCHOR_END: serve
    Ok(())
}

async fn connect(flags: &Flags, server: &str) -> Result<CalculatorClient<Channel>> {
    // ANCHOR: connect
    let target = Channel::from_shared(format!("http://{server}"))?;
    let channel = if flags.tcp {
        target.tcp_nodelay(true).connect().await?
    } else {
        let connector = flags.placement.endpoint()?.tonic_connector();
        target.connect_with_connector(connector).await?
    };
    // ANCHOR_END: connect
    Ok(CalculatorClient::new(channel))
}

async fn check_streaming(client: &mut CalculatorClient<Channel>) -> Result<()> {
    let expected: Vec<_> = (1..=100).map(|value| Number { value }).collect();
    let counted = client.count(Number { value: 100 }).await?.into_inner();
    let counted: Vec<_> = counted.try_collect().await?;
    ensure!(counted == expected, "the server miscounted to 100");
    let sum = client.sum(stream::iter(counted)).await?.into_inner().value;
    ensure!(sum == 5050, "the server summed 1 to 100 as {sum}");
    println!("streaming works in both directions");
    Ok(())
}

async fn call(flags: &Flags, server: &str) -> Result<()> {
    // tonic's chain of errors repeats the cause.
    let describe = |error: Error| anyhow!("no channel to {server}: {}", error.root_cause());
    let mut client = connect(flags, server).await.map_err(describe)?;
    check_streaming(&mut client).await?;
    let (calls, started) = (flags.iters, Instant::now());
    for value in 0..calls {
        let doubled = client.double(Number { value }).await?.into_inner().value;
        ensure!(
            doubled == value * 2,
            "the server doubled {value} to {doubled}"
        );
    }
    let seconds = started.elapsed().as_secs_f64();
    let rate = calls as f64 / seconds;
    println!("{calls} calls in {seconds:.3} seconds = {rate:.1} calls/sec");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    rdma_examples::init();
    let client = async |server: &str| call(&flags, server).await;
    rdma_examples::exit_status(match flags.placement.is_server() {
        true => serve(&flags).await,
        false => flags.placement.run_client(client).await,
    })
}
