//! Runs `pingpong` as a user does, on the device in `RDMA_TEST_DEVICE` or on shm.

#[allow(dead_code, reason = "each test binary uses a part")]
#[path = "programs/process.rs"]
mod process;

use process::{Running, device, example, listen, on_device, run};
use std::net::SocketAddr;

/// Checks the last two lines against those of `ibv_rc_pingpong`.
#[track_caller]
fn assert_report(output: &str, bytes: u64, iters: u64) {
    let lines: Vec<Vec<_>> = output
        .lines()
        .map(|line| line.split(' ').collect())
        .collect();
    let [.., first, second] = &lines[..] else {
        panic!("{output}");
    };
    let figure = |words: &[&str], count: u64, what, unit, decimals| {
        let expected = format!(
            "{count} {what} in {} seconds = {} {unit}",
            words[3], words[6]
        );
        assert_eq!(words.join(" "), expected);
        assert_eq!(words[6].split_once('.').unwrap().1.len(), decimals);
        [words[3], words[6]].map(|number| number.parse::<f64>().unwrap())
    };
    let [seconds, megabits] = figure(first, bytes, "bytes", "Mbit/sec", 2);
    let [_, micros] = figure(second, iters, "iters", "usec/iter", 3);
    let total_micros = micros * iters as f64;
    assert!((total_micros / 1e6 - seconds).abs() < 0.01, "{output}");
    let error = bytes as f64 * 8.0 / total_micros - megabits;
    assert!(error.abs() <= 0.01 + megabits / 100.0, "{output}");
}

#[tokio::test]
async fn a_pair_needs_no_other_flag_than_its_wait_mode() {
    let output = run(example("pingpong").args(["--pair", "--events"])).await;
    let output = output.success();
    assert!(
        output.starts_with("device shm port 1, mtu 4096,"),
        "{output}"
    );
    assert!(
        output.contains("p50") && output.contains("p99.9"),
        "{output}"
    );
    assert_report(output, 2 * 4096 * 1000, 1000);
}

#[tokio::test]
async fn a_pair_runs_in_every_mode() {
    for (flags, bytes, iters) in [
        ("-e -c -s 65536 -q 8 -n 5", 2 * 65536 * 40, 40),
        ("--poll -c -s 64 -n 20", 2 * 64 * 20, 20),
        ("-c -s 0 -n 20 -r 1 --await-sends", 0, 20),
        (
            "-c -s 5k -n 20 -q 2 -m 256 -i 1 --workers 2",
            2 * 5120 * 40,
            40,
        ),
        ("--stream -c -s 0x40 -n 2000", 64 * 2000, 2000),
    ] {
        let output = run(on_device("pingpong", flags).arg("--pair")).await;
        let output = output.success();
        assert!(
            output.starts_with(&format!("device {} ", device())),
            "{output}"
        );
        assert_report(output, bytes, iters);
    }
}

async fn server(flags: &str) -> (Running, u16) {
    let mut server = Running::start(example("pingpong").args(["-p", "0"]).args(flags.split(' ')));
    let line = server.line().await;
    let address = line.trim().strip_prefix("listening on ").expect(&line);
    (server, address.parse::<SocketAddr>().unwrap().port())
}

/// Across the virtual machine's link, whose far end has the smaller MTU; elsewhere `-m` lowers it.
#[tokio::test]
async fn a_server_and_a_client_agree_on_the_smaller_mtu_and_depth() {
    let [near, far] = match std::env::var_os("RDMA_TEST_VM") {
        Some(_) => [("192.0.2.1", "-r 64"), ("192.0.2.2", "-r 1")],
        None => [("127.0.0.1", "-r 64"), ("127.0.0.2", "-r 1 -m 1024")],
    };
    let both = "-e -c -s 100000 -n 3";
    for ((source, client_flags), (host, server_flags)) in [(near, far), (far, near)] {
        let (server, port) = server(&format!("{both} {server_flags}")).await;
        let flags = format!("{both} {client_flags} -p {port} -I {source} {host}");
        let client = run(example("pingpong").args(flags.split(' '))).await;
        for output in [client.success(), server.finish().await.success()] {
            assert!(
                output.contains("mtu 1024, send depth 1, recv depth 1"),
                "{output}"
            );
            assert!(output.contains(device().trim_end_matches('0')), "{output}");
            assert_report(output, 600_000, 3);
        }
    }
}

#[tokio::test]
async fn ends_with_different_sizes_both_fail() {
    let (server, port) = server(&format!("-d {} -s 10", device())).await;
    let client = run(&mut on_device(
        "pingpong",
        &format!("-s 20 -p {port} 0.0.0.0"),
    ))
    .await;
    client.assert_failure("error: ");
    server.finish().await.assert_failure("the same -s");
}

#[tokio::test]
async fn chk_finds_a_changed_message() {
    let listener = listen().await;
    let flags = format!("-c -s 4 -p {} 0.0.0.0", listener.local_addr().port());
    let client = Running::start(&mut on_device("pingpong", &flags));
    let mut finished = std::pin::pin!(client.finish());
    let connection = tokio::select! {
        accepted = listener.accept() => accepted.unwrap(),
        early = &mut finished => panic!("{early:?}"),
    };
    connection.feed("oops").await.unwrap();
    finished.await.assert_failure("wrong contents");
}

#[tokio::test]
async fn a_bad_flag_is_a_usage_error_that_says_what_is_valid() {
    for (flags, valid) in [
        ("--pair -m 1500", "256, 512, 1024, 2048 and 4096"),
        ("--pair -r 0", "1 and above"),
        ("--pair -q 0", "1 and above"),
        ("--pair -s many", "4096, 4k"),
        ("--pair -p 70000", "below 2^16"),
        ("--pair -e --poll", "cannot be used with"),
    ] {
        let output = on_device("pingpong", flags).output().await.unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{flags}: {stderr}");
        assert!(stderr.contains(valid), "{flags}: {stderr}");
    }
}

#[tokio::test]
async fn a_failure_gives_its_cause_and_a_status_of_1() {
    let unknown = run(example("pingpong").args(["--pair", "-d", "mlx9_9"])).await;
    unknown.assert_failure("no such device; this host has");
    let no_port = run(&mut on_device("pingpong", "--pair -i 2")).await;
    no_port.assert_failure("its ports are 1 to 1");
    let variable = run(on_device("pingpong", "--pair").env("RDMA_TOKIO_RECV_DEPTH", "0")).await;
    variable.assert_failure("RDMA_TOKIO_RECV_DEPTH");

    let listener = listen().await;
    let port = format!("-p {}", listener.local_addr().port());
    let taken = run(&mut on_device("pingpong", &port)).await;
    taken.assert_failure("in use");
    drop(listener);
    let alone = run(on_device("pingpong", &port).arg("0.0.0.0")).await;
    alone.assert_failure("nobody listens");
}
