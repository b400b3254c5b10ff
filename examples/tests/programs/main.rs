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
