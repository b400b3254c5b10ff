//! tonic's server and channel. The service is wired up directly, as generated code would do it.

use crate::common::{bounded, config, endpoint, pattern};
use axum::{Router, extract, routing::post};
use futures::{StreamExt, TryStreamExt, channel::mpsc, stream};
use rdma_tokio::Bytes;
use std::net::SocketAddr;
use tokio::{sync::oneshot, task::JoinHandle};
use tonic::{
    Request, Response, Status, Streaming, client, server,
    service::Routes,
    transport::{Channel, Server},
};
use tonic_prost::ProstCodec;
use tower::service_fn;

type Codec = ProstCodec<Bytes, Bytes>;

async fn addresses(request: Request<Bytes>) -> Result<Response<Bytes>, Status> {
    let (remote, local) = (request.remote_addr(), request.local_addr());
    let text = format!("{} {}", remote.unwrap(), local.unwrap());
    Ok(Response::new(text.into()))
}

async fn join(request: Request<Streaming<Bytes>>) -> Result<Response<Bytes>, Status> {
    let pieces: Vec<_> = request.into_inner().try_collect().await?;
    Ok(Response::new(pieces.concat().into()))
}

fn routes() -> Routes {
    let grpc = || server::Grpc::new(Codec::default());
    let repeat = service_fn(async |request: Request<Bytes>| {
        Ok(Response::new(
            stream::repeat(Ok(request.into_inner())).take(20),
        ))
    });
    let echo = service_fn(async |request: Request<Streaming<Bytes>>| {
        Ok(Response::new(request.into_inner()))
    });
    Router::new()
        .route(
            "/Test/Addresses",
            post(move |call: extract::Request| async move {
                grpc().unary(service_fn(addresses), call).await
            }),
        )
        .route(
            "/Test/Join",
            post(move |call: extract::Request| async move {
                grpc().client_streaming(service_fn(join), call).await
            }),
        )
        .route(
            "/Test/Repeat",
            post(move |call: extract::Request| async move {
                grpc().server_streaming(repeat, call).await
            }),
        )
        .route(
            "/Test/Echo",
            post(move |call: extract::Request| async move { grpc().streaming(echo, call).await }),
        )
        .into()
}

struct Running {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Running {
    async fn start() -> Self {
        let listener = endpoint(config()).listen("0.0.0.0:0").await.unwrap();
        let (address, (stop, stopped)) = (listener.local_addr(), oneshot::channel());
        let serving = Server::builder()
            .add_routes(routes())
            .serve_with_incoming_shutdown(listener.into_tonic(), async { drop(stopped.await) });
        let task = tokio::spawn(serving);
        Self {
            address,
            stop,
            task,
        }
    }

    async fn stop(self) {
        self.stop.send(()).unwrap();
        bounded(self.task).await.unwrap().unwrap();
    }
}

async fn connect(address: SocketAddr) -> Result<client::Grpc<Channel>, tonic::transport::Error> {
    let target = Channel::from_shared(format!("http://{address}")).unwrap();
    let channel = target.connect_with_connector(endpoint(config()).tonic_connector());
    let mut client = client::Grpc::new(bounded(channel).await?);
    client.ready().await?;
    Ok(client)
}

#[tokio::test]
async fn a_unary_handler_sees_both_addresses() {
    let server = Running::start().await;
    let mut client = connect(server.address).await.unwrap();
    let path = "/Test/Addresses".parse().unwrap();
    let call = client.unary(Request::new(Bytes::new()), path, Codec::default());
    let text = bounded(call).await.unwrap().into_inner();
    let (remote, local) = str::from_utf8(&text).unwrap().split_once(' ').unwrap();
    let [remote, local] = [remote, local].map(|text| text.parse::<SocketAddr>().unwrap());
    assert_eq!(local.port(), server.address.port());
    assert_eq!(remote.ip(), local.ip());
    assert!(![0, local.port()].contains(&remote.port()), "{remote}");
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_client_streams() {
    let server = Running::start().await;
    let mut client = connect(server.address).await.unwrap();
    let pieces: Vec<_> = (0..20).map(|n| pattern(n * 7000, n)).collect();
    let (request, path) = (Request::new(stream::iter(pieces.clone())), "/Test/Join");
    let call = client.client_streaming(request, path.parse().unwrap(), Codec::default());
    assert!(bounded(call).await.unwrap().into_inner() == pieces.concat());
    server.stop().await;
}

#[tokio::test]
async fn a_server_streams() {
    let server = Running::start().await;
    let mut client = connect(server.address).await.unwrap();
    let (request, path) = (Request::new(pattern(70_000, 3)), "/Test/Repeat");
    let call = client.server_streaming(request, path.parse().unwrap(), Codec::default());
    let replies = bounded(call).await.unwrap().into_inner();
    let replies: Vec<_> = bounded(replies.try_collect()).await.unwrap();
    assert!(replies == vec![pattern(70_000, 3); 20]);
    server.stop().await;
}

#[tokio::test]
async fn both_stream_in_turns() {
    let server = Running::start().await;
    let mut client = connect(server.address).await.unwrap();
    let ((requests, outgoing), path) = (mpsc::unbounded(), "/Test/Echo");
    let call = client.streaming(
        Request::new(outgoing),
        path.parse().unwrap(),
        Codec::default(),
    );
    let mut replies = bounded(call).await.unwrap().into_inner();
    for turn in 0..10 {
        requests.unbounded_send(pattern(100, turn)).unwrap();
        let reply = bounded(replies.message()).await.unwrap();
        assert_eq!(reply, Some(pattern(100, turn)));
    }
    drop(requests);
    assert_eq!(bounded(replies.message()).await.unwrap(), None);
    server.stop().await;
}

#[tokio::test]
async fn the_cause_of_a_refusal_reaches_the_caller() {
    let listening = endpoint(config()).listen_for_requests("0.0.0.0:0").await;
    let mut requests = listening.unwrap();
    let address = requests.local_addr();
    let refuse = async {
        requests
            .next()
            .await
            .unwrap()
            .reject(b"closed")
            .await
            .unwrap()
    };
    let (refused, ()) = tokio::join!(connect(address), bounded(refuse));
    let error = refused.unwrap_err();
    let first: &dyn std::error::Error = &error;
    let mut causes = std::iter::successors(Some(first), |error| error.source());
    let cause = causes.find_map(|cause| cause.downcast_ref::<rdma_tokio::Error>());
    assert_eq!(cause.unwrap().rejection(), Some(&b"closed"[..]));
}
