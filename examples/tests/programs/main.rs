//! Runs the example programs as a user does, on the device in `RDMA_TEST_DEVICE` or on shm.

mod doctor;
mod grpc;
mod kv;
mod process;

use process::{device, example, run};

#[tokio::test]
async fn echo_echoes() {
    let output = run(example("echo").env("RDMA_TOKIO_DEVICE", device())).await;
    assert_eq!(output.success(), format!("echoed over {}\n", device()));
}

#[tokio::test]
async fn http_greets() {
    let output = run(example("http").env("RDMA_TOKIO_DEVICE", device())).await;
    assert!(
        output.success().starts_with("HTTP/1.1 200 OK"),
        "{output:?}"
    );
}

#[tokio::test]
async fn many_connections_share_queues() {
    let mut program = example("many_connections");
    program
        .env("RDMA_TOKIO_DEVICE", device())
        .env("RDMA_TOKIO_CONNECTIONS_PER_CQ", "8")
        .arg("20");
    let output = run(&mut program).await;
    let expected = "20 connections on 3 completion queues, with 960 of 1152 entries reserved";
    assert!(output.success().starts_with(expected), "{output:?}");
}

#[test]
fn the_readme_shows_the_echo_example() {
    let lines = include_str!("../../echo.rs").lines().skip(2);
    let code: Vec<_> = lines.filter(|line| !line.contains("ANCHOR")).collect();
    assert!(include_str!("../../../README.md").contains(&code.join("\n")));
}
