use crate::process::{Running, example, listen, on_device, run};
use axum::{Router, extract};
use tonic::{Request, Response, Status, server::Grpc, transport::Server};
use tonic_prost::ProstCodec;
use tower::service_fn;

#[track_caller]
fn assert_timed(output: &str, calls: &str) {
    let words: Vec<_> = output.lines().last().unwrap().split(' ').collect();
    let [
        count,
        "calls",
        "in",
        seconds,
        "seconds",
        "=",
        rate,
        "calls/sec",
    ] = words[..]
    else {
        panic!("no timing in {output:?}");
    };
    assert_eq!(count, calls);
    assert!(
        seconds.parse::<f64>().is_ok() && rate.parse::<f64>().is_ok(),
        "{output}"
    );
}

#[tokio::test]
async fn a_pair_times_its_calls() {
    assert_timed(
        run(&mut on_device("grpc", "--pair -n 20")).await.success(),
        "20",
    );
}

#[tokio::test]
async fn the_same_service_runs_over_tcp() {
    let output = run(example("grpc").args(["--pair", "--tcp", "-n", "5"])).await;
    assert_timed(output.success(), "5");
}

#[tokio::test]
async fn a_server_names_each_client_and_stops_on_ctrl_c() {
    let (server, target) = Running::server("grpc").await;
    for _ in 0..2 {
        assert_timed(
            run(&mut on_device("grpc", &format!("-n 3 {target}")))
                .await
                .success(),
            "3",
        );
    }
    let stopped = server.interrupt().await;
    assert_eq!(stopped.success().matches("counting for ").count(), 2);
}

#[tokio::test]
async fn a_wrong_answer_fails_the_check() {
    let listener = listen().await;
    let target = format!("-p {} 0.0.0.0", listener.local_addr().port());
    let always_seven = async |call: extract::Request| {
        let seven = service_fn(async |_: Request<u64>| Ok::<_, Status>(Response::new(7)));
        Grpc::new(ProstCodec::<u64, u64>::default())
            .unary(seven, call)
            .await
    };
    let server = Server::builder().add_routes(Router::new().fallback(always_seven).into());
    tokio::spawn(server.serve_with_incoming(listener.into_tonic()));
    let output = run(&mut on_device("grpc", &target)).await;
    output.assert_failure("the server miscounted");
}
