//! All that differs between the service on rdma-tokio and on TCP.

use anyhow::Result;
use rdma_examples::pair;
use rdma_tokio::{ByteStream, Endpoint};
use std::net::SocketAddr;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};

const LOOPBACK: &str = "127.0.0.1:0";

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static> Stream for S {}

pub trait Transport: Clone + Send + Sync + 'static {
    type Stream: Stream;

    fn connect(&self, server: SocketAddr) -> impl Future<Output = Result<Self::Stream>> + Send;

    /// Listens, says where, and passes on every stream that it accepts.
    async fn serve(&self, accepted: impl Fn(Self::Stream)) -> Result<()>;
}

impl Transport for Endpoint {
    type Stream = ByteStream;

    async fn connect(&self, server: SocketAddr) -> Result<ByteStream> {
        Ok(Endpoint::connect(self, server).await?.into_stream())
    }

    async fn serve(&self, accepted: impl Fn(ByteStream)) -> Result<()> {
        let listener = self.listen(LOOPBACK).await?;
        pair::announce(listener.local_addr());
        loop {
            accepted(listener.accept().await?.into_stream());
        }
    }
}

#[derive(Clone)]
pub struct Tcp;

fn without_delay(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Transport for Tcp {
    type Stream = TcpStream;

    async fn connect(&self, server: SocketAddr) -> Result<TcpStream> {
        without_delay(TcpStream::connect(server).await?)
    }

    async fn serve(&self, accepted: impl Fn(TcpStream)) -> Result<()> {
        let listener = TcpListener::bind(LOOPBACK).await?;
        pair::announce(listener.local_addr()?);
        loop {
            accepted(without_delay(listener.accept().await?.0)?);
        }
    }
}
