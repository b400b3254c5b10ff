use crate::process::{Running, device, listen, on_device, run};
use rdma_tokio::{Bytes, Rights};

#[tokio::test]
async fn a_pair_pulls_pages_that_change_and_copies_none() {
    let output = run(&mut on_device(
        "pages",
        "--pair --pages 1 -s 8k -n 5 -l 20 --deadline 90s",
    ))
    .await;
    let lines: Vec<_> = output.success().lines().collect();
    assert_eq!(lines[0], format!("3 clients connected on {}", device()));
    let counts = lines[1].strip_prefix("300 pages pulled and checked: ");
    assert!(!counts.expect(lines[1]).starts_with("0 "), "{output:?}");
    assert!(
        lines[2].ends_with(", 0 copied by the runtime"),
        "{output:?}"
    );
}

#[tokio::test]
async fn it_and_pingpong_print_their_rails() {
    for (name, flags) in [
        ("pages", "--pages 4 -c 1 -l 4 --deadline 90s"),
        ("pingpong", "-e -c"),
    ] {
        let flags = format!("--pair -n 2 {flags} --rails {}", device());
        let output = run(&mut on_device(name, &flags)).await;
        let rail = format!("\nrail {} ", device());
        assert_eq!(output.success().matches(&rail).count(), 1, "{output:?}");
    }
}

#[tokio::test]
async fn a_server_outlives_a_client_that_is_killed() {
    let (server, target) = Running::server_with("pages", "-p 0 --pages 64").await;
    let client = |flags| on_device("pages", &format!("-l 10 --deadline 90s {flags} {target}"));
    let mut busy = Running::start(&mut client("-c 1 -n 1G"));
    assert!(busy.line().await.starts_with("1 clients connected"));
    drop(busy);
    let brief = run(&mut client("-c 2 -n 3")).await;
    assert!(brief.success().contains("60 pages pulled"), "{brief:?}");
    server.interrupt().await.success();
}

/// Plays a server whose pool is one page, and gives the arguments of its client.
async fn serve(page: &'static [u8]) -> String {
    let listener = listen().await;
    let target = format!("-c 1 -l 1 -p {} 0.0.0.0", listener.local_addr().port());
    tokio::spawn(async move {
        let connection = listener.accept().await.unwrap();
        let grant = connection.grant(page.into(), Rights::READ).await.unwrap();
        let size = (page.len() as u64).to_be_bytes();
        let offer = [&size[..], &grant.token().to_bytes()].map(Bytes::copy_from_slice);
        _ = connection.send_vectored(offer).await;
        _ = connection.recv().await;
    });
    target
}

#[tokio::test]
async fn the_wrong_page_fails_the_check() {
    let arguments = format!("--deadline 90s {}", serve(&[0, 0, 0, 7, 0, 0, 0, 0]).await);
    let output = run(&mut on_device("pages", &arguments)).await;
    output.assert_failure("page 7 came in place of 0");
}

#[tokio::test]
async fn a_page_that_stays_torn_misses_the_deadline() {
    let target = serve(b"\0\0\0\0old!\0\0\0\0new!").await;
    let output = run(&mut on_device(
        "pages",
        &format!("--deadline 200ms {target}"),
    ))
    .await;
    output.assert_failure("missed its deadline");
}

#[tokio::test]
async fn a_size_that_holds_no_whole_stamps_is_refused() {
    let output = run(&mut on_device("pages", "--pair -s 12")).await;
    assert!(output.stderr.contains("multiples of 8"), "{output:?}");
}
