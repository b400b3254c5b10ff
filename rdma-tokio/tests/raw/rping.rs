//! Against rdma-core's `rping`, which leaves its queue pair to librdmacm.
//!
//! Its client names a source, which the server READs, and then a sink, to which the server WRITEs
//! the same text. The server answers each with a message of the same length.

use crate::{common::in_vm, support::*};
use bytes::{Buf, BufMut};
use std::process::Stdio;
use tokio::process::{Child, Command};

const ADDRESS: &str = "192.0.2.1";
const SIZE: usize = 64;
const MESSAGE: usize = 16;

fn rping(role: &str, port: u16) -> Child {
    let mut command = Command::new("rping");
    command.args(format!("{role} -a {ADDRESS} -p {port} -S {SIZE} -C 1 -v -V").split(' '));
    let command = command.stdout(Stdio::piped()).kill_on_drop(true);
    command.spawn().unwrap()
}

/// A queue pair that is ready for both of the peer's messages.
async fn queue_pair(port: &Port) -> QueuePair {
    let queue_pair = port.queue_pair(RC).await.unwrap();
    for _ in 0..2 {
        post_receive(&queue_pair, MESSAGE).await;
    }
    queue_pair
}

async fn offer(client: &QueuePair, region: &Region) {
    let (RemoteAddress { address, key }, mut message) = (region.remote_address(), Vec::new());
    message.put_u64(address);
    message.put_u32(key);
    message.put_u32(SIZE as u32);
    send(client, &message).await;
    assert_eq!(recv(client).await.len(), MESSAGE);
}

async fn offered(server: &QueuePair) -> RemoteAddress {
    let mut message = &recv(server).await[..];
    let (address, key) = (message.get_u64(), message.get_u32());
    RemoteAddress { address, key }
}

#[tokio::test]
#[ignore = "needs the virtual machine"]
async fn a_stock_server_is_dialled_and_reaches_exposed_memory() {
    assert!(in_vm());
    // Below the ports that other tests are given. The server does not say when it listens.
    let address = (ADDRESS, 7174);
    let _server = rping("-s", address.1);
    let port = Port::toward(&endpoint(config()), address).await.unwrap();
    let client = bounded(async {
        loop {
            let client = queue_pair(&port).await;
            match client.dial(address, b"").await {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
                outcome => return outcome.map(|_| client).unwrap(),
            }
        }
    })
    .await;
    let text = [&[b'x'; SIZE - 1][..], b"\0"].concat();
    let source = port.expose(text.clone(), Rights::READ).await.unwrap();
    let sink = port.expose(vec![1; SIZE], Rights::WRITE).await.unwrap();
    offer(&client, &source).await;
    offer(&client, &sink).await;
    assert_eq!(sink.revoke().await.unwrap(), text);
}

#[tokio::test]
#[ignore = "needs the virtual machine"]
async fn a_stock_client_is_accepted_and_gets_its_text_back() {
    assert!(in_vm());
    let mut host = Host::new(config()).await;
    let client = rping("-c", host.listener.local_addr().port());
    let server = queue_pair(&host.port).await;
    let request = bounded(host.listener.next()).await.unwrap();
    bounded(server.accept(request, b"")).await.unwrap();

    let source = offered(&server).await;
    let empty = buffers(&host.port, &[SIZE]).await;
    let text = run(&server, Operation::Read { source }, empty).await;
    send(&server, &[0; MESSAGE]).await;
    let (target, immediate) = (offered(&server).await, None);
    let write = Operation::Write { target, immediate };
    run(&server, write, text.unwrap()).await.unwrap();
    // The client may hang up before this completes.
    let _ = run(&server, SEND, filled(&host.port, &[0; MESSAGE]).await).await;

    let output = bounded(client.wait_with_output()).await.unwrap();
    let echoed = output.stdout.starts_with(b"ping data: rdma-ping-0: ABC");
    assert!(output.status.success() && echoed, "{output:?}");
}
