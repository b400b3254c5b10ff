//! The server and the client of each protocol, with their libraries' default settings.

use crate::transport::Stream;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Protocol {
    /// tokio-util's `LengthDelimitedCodec`
    Codec,
    /// hyper's HTTP/1.1
    Http1,
    /// hyper's HTTP/2
    Http2,
}

fn framed<S: Stream>(stream: S) -> Framed<S, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder()
        .max_frame_length(usize::MAX)
        .new_framed(stream)
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.collect().await?.to_bytes();
    Ok(Response::new(Full::new(body)))
}

/// Answers until the client goes. A failure here fails the client's call too.
pub async fn serve(stream: impl Stream, protocol: Protocol) -> Result<()> {
    match protocol {
        Protocol::Codec => {
            let mut frames = framed(stream);
            while let Some(request) = frames.try_next().await? {
                frames.send(request.freeze()).await?;
            }
        }
        Protocol::Http1 => {
            server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service_fn(answer))
                .await?;
        }
        Protocol::Http2 => {
            server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service_fn(answer))
                .await?;
        }
    }
    Ok(())
}

pub enum Client<S> {
    Codec(Framed<S, LengthDelimitedCodec>),
    Http1(client::conn::http1::SendRequest<Full<Bytes>>),
    Http2(client::conn::http2::SendRequest<Full<Bytes>>),
}

impl<S: Stream> Client<S> {
    pub async fn new(stream: S, protocol: Protocol) -> Result<Self> {
        Ok(match protocol {
            Protocol::Codec => Self::Codec(framed(stream)),
            Protocol::Http1 => {
                let (sender, driver) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
                tokio::spawn(driver);
                Self::Http1(sender)
            }
            Protocol::Http2 => {
                let (executor, stream) = (TokioExecutor::new(), TokioIo::new(stream));
                let (sender, driver) = client::conn::http2::handshake(executor, stream).await?;
                tokio::spawn(driver);
                Self::Http2(sender)
            }
        })
    }

    pub async fn call(&mut self, request: &Bytes) -> Result<()> {
        let post = |uri| Request::post(uri).body(Full::new(request.clone()));
        let answer = match self {
            Self::Codec(frames) => {
                frames.send(request.clone()).await?;
                let answer = frames.try_next().await?;
                answer.context("the server has gone")?.freeze()
            }
            Self::Http1(sender) => {
                sender.ready().await?;
                let response = sender.send_request(post("/")?).await?;
                response.collect().await?.to_bytes()
            }
            Self::Http2(sender) => {
                sender.ready().await?;
                let response = sender.send_request(post("http://localhost/")?).await?;
                response.collect().await?.to_bytes()
            }
        };
        // Comparing every byte would add the same time to both, and hide part of their difference.
        let is_echo = answer.len() == request.len() && answer.last() == request.last();
        ensure!(is_echo, "the answer is not the request");
        Ok(())
    }
}
