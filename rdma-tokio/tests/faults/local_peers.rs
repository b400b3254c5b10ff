//! Processes that meet on shm, and are stopped, killed, interrupted or limited.

use crate::support::*;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rdma_tokio::Token;
use std::{env, fs, process::Stdio};
use tokio::process::Child;

const PARENT: &str = "RDMA_TEST_PARENT";

fn shm() -> Config {
    config().device("shm")
}

/// Runs the calling test again in a new process, where `PARENT` is `port`.
fn spawn_child(port: u16) -> Child {
    let mut command = process::test_command(std::thread::current().name().unwrap());
    command.env(PARENT, port.to_string()).stdout(Stdio::null());
    command.spawn().unwrap()
}

fn parent_port() -> Option<u16> {
    Some(env::var(PARENT).ok()?.parse().unwrap())
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().unwrap() as i32), signal).unwrap();
}

async fn stop(child: &Child) {
    signal(child, Signal::SIGSTOP);
    let threads = format!("/proc/{}/task", child.id().unwrap());
    let is_stopped = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("status")).is_ok_and(|own| own.contains("(stopped)"))
    };
    let all_stopped = || fs::read_dir(&threads).unwrap().flatten().all(is_stopped);
    eventually("the child stops", all_stopped).await;
}

#[tokio::test]
async fn a_stopped_peer_is_not_declared_dead_whatever_waits_for_it() {
    const KEEPALIVE: Duration = Duration::from_millis(500);
    if let Some(port) = parent_port() {
        let client = endpoint(shm());
        let serve = async |_| {
            let connection = client.connect(("127.0.0.1", port)).await.unwrap();
            let grant = connection.grant(vec![7; 8], Rights::READ | Rights::WRITE);
            let grant = grant.await.unwrap();
            let token = grant.token().to_bytes().to_vec();
            connection.send(token).await.unwrap();
            while let Ok(Some(_)) = connection.recv().await {}
        };
        futures::future::join_all((0..3).map(serve)).await;
        return;
    }
    let server = endpoint(shm().keepalive(KEEPALIVE));
    let listener = server.listen("127.0.0.1:0").await.unwrap();
    let child = spawn_child(listener.local_addr().port());
    let accept = async || {
        let connection = bounded(listener.accept()).await.unwrap();
        let token = bounded(connection.recv()).await.unwrap().unwrap();
        (connection, Token::from_bytes(&token).unwrap())
    };
    let (reader, writer, (sender, _)) = (accept().await, accept().await, accept().await);
    let long = pattern(2 << 20, 0);
    for _ in 0..4 {
        bounded(sender.send(long.clone())).await.unwrap();
    }

    stop(&child).await;
    let (read, written, sent, ()) = tokio::join!(
        bounded(reader.0.read(&reader.1, 0, 8)),
        bounded(writer.0.write(&writer.1, 0, "12345678")),
        bounded(sender.send(long)),
        async {
            sleep(3 * KEEPALIVE).await;
            signal(&child, Signal::SIGCONT);
        },
    );
    assert_eq!(read.unwrap(), [7; 8][..]);
    written.unwrap();
    sent.unwrap();
}
