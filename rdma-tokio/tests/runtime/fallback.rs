//! Falling back to TCP. `shm` stands for RDMA, whichever device is under test.

use crate::support::*;
use std::net::TcpListener;

const HERE: &str = "127.0.0.1:0";

fn rdma_only() -> Config {
    config().device("shm")
}

fn tcp_only() -> Config {
    config().device("tcp")
}

/// Nothing but a failure makes it fall back.
fn patient() -> Config {
    rdma_only().tcp_fallback(true).fallback_delay(DEADLINE)
}

/// A device of its own, on which nobody listens.
fn stranded(device: &TestDevice) -> Config {
    patient().device(device.name())
}

#[tokio::test]
async fn a_listener_takes_the_tcp_port_only_if_asked_to() {
    let taken = TcpListener::bind(HERE).unwrap();
    let (address, device) = (taken.local_addr().unwrap(), Profile::new().install());
    let plain = ok(endpoint(on(&device)).listen(address)).await;
    assert_eq!(plain.devices(), [device.name()]);
    drop(plain);
    let asked = endpoint(stranded(&device));
    drop(ok(raw::Listener::bind(&asked, address)).await);
    let words = ["in use on TCP", "tcp_port"];
    assert_fails(asked.listen(address).await, ErrorKind::AddrInUse, &words);
    drop(taken);
    for _ in 0..2 {
        let listener = ok(asked.listen(address)).await;
        assert_eq!(listener.devices(), [device.name(), "tcp"]);
        assert!(TcpListener::bind(address).is_err());
    }
}

#[tokio::test]
async fn rdma_is_taken_where_both_ends_have_it() {
    let client = endpoint(patient());
    let listener = ok(endpoint(patient()).listen(HERE)).await;
    let connection = ok(client.connect(listener.local_addr())).await;
    assert_eq!(connection.params().device(), "shm");
    assert!(connection.params().fallback_reason().is_none());
    assert_eq!(client.stats().fallbacks, 0);
}

#[test]
fn a_fallback_keeps_logs_and_counts_its_reason() {
    let output = output_of(&[], async || {
        let device = Profile::new().install();
        let client = endpoint(stranded(&device));
        let listener = ok(endpoint(patient()).listen(HERE)).await;
        let near = ok(client.connect(listener.local_addr())).await;
        let pair = (near, ok(listener.accept()).await);
        transfer_both_ways(&pair, &[1, 100_000]).await;
        let reason = pair.0.params().fallback_reason().unwrap().clone();
        assert_fails(
            Err::<(), _>(reason),
            ErrorKind::ConnectionRefused,
            &["nobody listens"],
        );
        assert_eq!(
            [pair.0.params().device(), pair.1.params().device()],
            ["tcp"; 2]
        );
        assert_eq!([pair.0.stats().fallbacks, pair.1.stats().fallbacks], [1, 0]);
        drop(pair);
        eventually("the teardown", || client.stats().connections == 0).await;
        assert_eq!(client.stats().fallbacks, 1);
    });
    let Some(output) = output else { return };
    assert_line(&output, &["WARN", "fell back to TCP", "nobody listens"]);
    assert_eq!(output.matches("fell back").count(), 1);
}

#[tokio::test]
async fn tcp_is_tried_once_rdma_has_had_its_delay() {
    let client = endpoint(patient().fallback_delay(A_WHILE));
    let mut requests = ok(endpoint(patient()).listen_for_requests(HERE)).await;
    let connect = client.connect(requests.local_addr());
    let serve = async {
        let mut both = [ok(requests.next()).await, ok(requests.next()).await];
        // Only shm knows its peer's credentials.
        both.sort_by_key(|request| request.peer_credentials().is_some());
        let [on_tcp, on_rdma] = both;
        (ok(on_tcp.accept(&[])).await, on_rdma)
    };
    let (near, (far, late)) = tokio::join!(ok(connect), serve);
    let reason = near.params().fallback_reason().unwrap().clone();
    assert_fails(
        Err::<(), _>(reason),
        ErrorKind::TimedOut,
        &["100ms", "fallback_delay"],
    );
    assert!(bounded(late.accept(&[])).await.is_err());
    transfer_both_ways(&(near, far), &[1]).await;
}

#[tokio::test]
async fn a_listener_yields_one_connection_when_both_attempts_run() {
    let client = endpoint(patient().fallback_delay(Duration::ZERO));
    let listener = ok(endpoint(patient()).listen(HERE)).await;
    for _ in 0..20 {
        let near = ok(client.connect(listener.local_addr())).await;
        transfer_both_ways(&(near, ok(listener.accept()).await), &[1]).await;
    }
    assert!(stays_pending(listener.accept()).await);
}

#[tokio::test]
async fn slow_rdma_is_still_taken_when_tcp_fails() {
    let other = tokio::net::TcpListener::bind(HERE).await.unwrap();
    let port = other.local_addr().unwrap().port();
    let client = endpoint(patient().fallback_delay(Duration::ZERO).tcp_port(port));
    let mut requests = ok(endpoint(rdma_only()).listen_for_requests(HERE)).await;
    let connect = client.connect(requests.local_addr());
    let serve = async {
        drop(ok(other.accept()).await);
        tokio::time::sleep(A_WHILE).await;
        ok(ok(requests.next()).await.accept(&[])).await
    };
    assert_eq!(tokio::join!(ok(connect), serve).0.params().device(), "shm");
}

#[tokio::test]
async fn a_rejection_is_final() {
    let mut requests = ok(endpoint(patient()).listen_for_requests(HERE)).await;
    let (client, address) = (endpoint(patient()), requests.local_addr());
    let reject = async { ok(ok(requests.next()).await.reject(b"no")).await };
    let (refused, ()) = tokio::join!(bounded(client.connect(address)), reject);
    assert_eq!(refused.unwrap_err().rejection(), Some(&b"no"[..]));
    assert!(stays_pending(requests.next()).await);
}

#[tokio::test]
async fn when_both_fail_the_error_has_both_causes() {
    // Bound and not listening, so that the port is nobody else's.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(HERE.parse().unwrap()).unwrap();
    let device = Profile::new().install();
    let failed = endpoint(stranded(&device))
        .connect(closed.local_addr().unwrap())
        .await;
    let words = [device.name(), "nobody listens there on tcp"];
    assert_fails(failed, ErrorKind::ConnectionRefused, &words);
}

#[tokio::test]
async fn tcp_port_moves_both_ends_to_another_port() {
    // A listener may share the port of this socket, which keeps it from everybody else.
    let spare = tokio::net::TcpSocket::new_v4().unwrap();
    spare.set_reuseaddr(true).unwrap();
    spare.bind(HERE.parse().unwrap()).unwrap();
    let port = spare.local_addr().unwrap().port();
    let (taken, device) = (TcpListener::bind(HERE).unwrap(), Profile::new().install());
    let address = taken.local_addr().unwrap();
    let listener = ok(endpoint(stranded(&device).tcp_port(port)).listen(address)).await;
    assert_eq!(listener.local_addr(), address);
    let connection = ok(endpoint(tcp_only().tcp_port(port)).connect(address)).await;
    assert_eq!(connection.peer_addr().port(), port);
    assert!(connection.params().fallback_reason().is_none());
}

#[tokio::test]
async fn raw_queue_pairs_say_that_tcp_has_none() {
    let refused = raw::Listener::bind(&endpoint(tcp_only()), HERE).await;
    assert_fails(refused, ErrorKind::Unsupported, &["need an RDMA device"]);
}
