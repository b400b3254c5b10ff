//! hyper's HTTP/1.1 and HTTP/2, and `axum::serve`.

use crate::{
    byte_stream::streams,
    common::{bounded, config, endpoint, pattern},
};
use axum::{Router, extract::ConnectInfo, routing::post};
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, Version, body::Incoming, client, server, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use rdma_tokio::Bytes;
use std::{convert::Infallible, error::Error, io, net::SocketAddr};
use tokio::sync::oneshot;

const LENGTHS: [usize; 4] = [0, 100, 700_000, 5000];

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, Infallible> {
    Ok(Response::new(request.into_body()))
}

fn request(length: usize) -> Request<Full<Bytes>> {
    let body = Full::new(pattern(length, 5));
    Request::post("http://service/").body(body).unwrap()
}

async fn body(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
    version: Version,
) -> Bytes {
    let response = bounded(response).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), response.version()),
        (200, version)
    );
    bounded(response.collect()).await.unwrap().to_bytes()
}

#[tokio::test]
async fn http1_keeps_the_connection_alive_and_ends_cleanly() {
    let (near, far) = streams().await;
    let serving = server::conn::http1::Builder::new();
    let serving = tokio::spawn(serving.serve_connection(TokioIo::new(far), service_fn(echo)));
    let (mut sender, driving) = client::conn::http1::handshake(TokioIo::new(near))
        .await
        .unwrap();
    let driving = tokio::spawn(driving);
    for length in LENGTHS {
        bounded(sender.ready()).await.unwrap();
        let echoed = body(sender.send_request(request(length)), Version::HTTP_11).await;
        assert!(echoed == pattern(length, 5));
    }
    drop(sender);
    bounded(driving).await.unwrap().unwrap();
    bounded(serving).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn http2_runs_requests_at_once() {
    let (near, far) = streams().await;
    let serving = server::conn::http2::Builder::new(TokioExecutor::new());
    let serving = tokio::spawn(serving.serve_connection(TokioIo::new(far), service_fn(echo)));
    let handshake = client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near));
    let (mut sender, driving) = bounded(handshake).await.unwrap();
    let driving = tokio::spawn(driving);
    let calls = LENGTHS.map(|length| body(sender.send_request(request(length)), Version::HTTP_2));
    let echoed = futures::future::join_all(calls).await;
    assert!(echoed == LENGTHS.map(|length| pattern(length, 5)));
    drop(sender);
    bounded(driving).await.unwrap().unwrap();
    // The client drops its end without waiting for the server's GOAWAY.
    if let Err(error) = bounded(serving).await.unwrap() {
        let cause = error.source().and_then(|cause| cause.downcast_ref());
        let kind = cause.map(io::Error::kind);
        assert_eq!(kind, Some(io::ErrorKind::BrokenPipe), "{error:?}");
    }
}

#[tokio::test]
async fn axum_gives_handlers_the_peer_and_shuts_down_gracefully() {
    let listener = endpoint(config()).listen("0.0.0.0:0").await.unwrap();
    let address = listener.local_addr();
    let describe = async |ConnectInfo(peer): ConnectInfo<SocketAddr>, body: Bytes| {
        format!("{} bytes from {peer}", body.len())
    };
    let app = Router::new().route("/", post(describe));
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    let (stop, stopped) = oneshot::channel();
    let serving = axum::serve(listener.into_axum(), app)
        .with_graceful_shutdown(async { stopped.await.unwrap() });
    let serving = tokio::spawn(serving.into_future());

    let connection = bounded(endpoint(config()).connect(address)).await.unwrap();
    let expected = format!("70000 bytes from {}", connection.local_addr());
    let handshake = client::conn::http1::handshake(TokioIo::new(connection.into_stream()));
    let (mut sender, driving) = handshake.await.unwrap();
    let driving = tokio::spawn(driving);
    let answer = body(sender.send_request(request(70_000)), Version::HTTP_11).await;
    assert_eq!(answer, expected);

    stop.send(()).unwrap();
    bounded(serving).await.unwrap().unwrap();
    bounded(driving).await.unwrap().unwrap();
}

#[tokio::test]
async fn the_pooled_client_reuses_its_connection_and_sends_no_https_in_the_clear() {
    let (near, far) = (endpoint(config()), endpoint(config()));
    let listener = far.listen("0.0.0.0:0").await.unwrap();
    let address = listener.local_addr();
    let echo = async |ConnectInfo(peer): ConnectInfo<SocketAddr>, body: Bytes| {
        ([("peer", peer.to_string())], body)
    };
    let app = Router::new().route("/", post(echo));
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener.into_axum(), app).into_future());
    let request = |scheme, length| {
        let body = Full::new(pattern(length, 5));
        Request::post(format!("{scheme}://{address}/"))
            .body(body)
            .unwrap()
    };
    let client = Client::builder(TokioExecutor::new()).build(near.hyper_connector());
    let mut peers = std::collections::HashSet::new();
    for length in LENGTHS {
        let response = bounded(client.request(request("http", length)))
            .await
            .unwrap();
        peers.insert(response.headers()["peer"].clone());
        assert!(bounded(response.collect()).await.unwrap().to_bytes() == pattern(length, 5));
    }
    // The pool may dial again before the last connection is back in it, but not every time.
    assert!(peers.len() < LENGTHS.len());

    let refused = client.request(request("https", 0)).await.unwrap_err();
    assert!(refused.source().unwrap().to_string().contains("has no TLS"));
    let under_tls = near.hyper_connector().enforce_http(false);
    let client = Client::builder(TokioExecutor::new()).build(under_tls);
    bounded(client.request(request("https", 0))).await.unwrap();
}
