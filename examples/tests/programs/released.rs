//! Today's programs against the released ones, which `.ci/released build` makes.
//!
//! The promise covers the wire. It does not cover shm, whose own format may change.

use crate::process::{DEADLINE, Running, device, on_device, run};
use rdma_tokio::{Bytes, Config, Endpoint};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Each way round, the names of the server and of the client.
fn roles(name: &str) -> [[String; 2]; 2] {
    let released = format!("released_{name}");
    [[released.clone(), name.into()], [name.into(), released]]
}

#[tokio::test]
#[ignore = "needs the virtual machine and the released programs"]
async fn pingpong_works_in_both_roles() {
    for [server, client] in roles("pingpong") {
        for (flags, report) in [
            ("-e -c -s 64 -n 50 -r 2 --await-sends", "50 iters"),
            ("-e -c -s 200000 -n 3 -q 2", "6 iters"),
            ("-e -c -s 100 -n 2000 --stream", "2000 iters"),
        ] {
            let (serving, target) = Running::server_with(&server, &format!("{flags} -p 0")).await;
            let called = run(&mut on_device(&client, &format!("{flags} {target}"))).await;
            for output in [called, serving.finish().await] {
                assert!(output.success().contains(report), "{server}: {output:?}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs the virtual machine and the released programs"]
async fn an_end_with_rails_gets_one_link_in_both_roles() {
    let flags = |name: &str, place: &str| match name {
        "pingpong" => format!("--rails all -e -c -s 100000 -n 3 {place}"),
        _ => format!("-e -c -s 100000 -n 3 {place}"),
    };
    for [server, client] in roles("pingpong") {
        let (serving, target) = Running::server_with(&server, &flags(&server, "-p 0")).await;
        let called = run(&mut on_device(&client, &flags(&client, &target))).await;
        for output in [called, serving.finish().await] {
            let report = output.success();
            assert!(
                report.contains("3 iters") && !report.contains("rail "),
                "{output:?}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs the virtual machine and the released programs"]
async fn kv_works_in_both_roles() {
    for [server, client] in roles("kv") {
        let (serving, target) = Running::server(&server).await;
        let called = run(&mut on_device(&client, &format!("-c 2 -n 8 {target}"))).await;
        let report = "16 values stored and checked, 4 of them fetched by READ";
        assert!(called.success().contains(report), "{server}: {called:?}");
        let stopped = serving.interrupt().await;
        assert!(!stopped.stderr.contains("lost the client"), "{stopped:?}");
        stopped.success();
    }
}

#[tokio::test]
#[ignore = "needs the virtual machine and the released programs"]
async fn large_receives_are_given_back_although_the_peer_takes_no_recalls() {
    /// A full window of small receives.
    const RESTED: u64 = 20 * 4160;
    let (_server, target) = Running::server("released_echo_server").await;
    let port: u16 = target.split(' ').nth(1).unwrap().parse().unwrap();
    let config = Config::default().device(device());
    let endpoint = Endpoint::new(config.connect_timeout(DEADLINE).keepalive(DEADLINE)).unwrap();
    let connection = endpoint.connect(("0.0.0.0", port)).await.unwrap();
    let held = || connection.stats().pinned_bytes;
    let message = Bytes::from_iter((0..300_000).map(|index| (index % 251) as u8));
    let burst = async || {
        while held() <= 2 * RESTED {
            connection.send(message.clone()).await.unwrap();
            assert!(connection.recv().await.unwrap().unwrap() == message);
        }
    };
    let scenario = async {
        burst().await;
        while held() > RESTED {
            sleep(Duration::from_millis(100)).await;
        }
        burst().await;
    };
    timeout(DEADLINE, scenario).await.unwrap();
    connection.close().await.unwrap();
}
