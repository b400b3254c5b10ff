use crate::process::{Running, device, listen, on_device, run};

#[tokio::test]
async fn a_pair_fetches_its_large_values_by_read() {
    let output = run(&mut on_device("kv", "--pair -c 8 -n 8")).await;
    let expected = format!(
        "8 clients connected on {}\n64 values stored and checked, 16 of them fetched by READ\n",
        device()
    );
    assert_eq!(output.success(), expected);
}

#[tokio::test]
async fn ctrl_c_closes_busy_clients_in_order() {
    let (server, target) = Running::server("kv").await;
    let mut busy = Running::start(&mut on_device("kv", &format!("-c 2 -n 1G {target}")));
    assert!(busy.line().await.starts_with("2 clients connected"));
    let brief = run(&mut on_device("kv", &format!("-c 2 -n 4 {target}"))).await;
    assert!(brief.success().contains("8 values stored"), "{brief:?}");

    let stopped = server.interrupt().await;
    assert_eq!(stopped.success(), "stopped with 4 keys\n");
    assert!(!stopped.stderr.contains("lost the client"), "{stopped:?}");
    busy.finish().await.assert_failure("the server is stopping");
}

#[tokio::test]
async fn a_server_that_forgets_fails_the_check() {
    let listener = listen().await;
    let target = format!("-c 1 -p {} 0.0.0.0", listener.local_addr().port());
    tokio::spawn(async move {
        let connection = listener.accept().await.unwrap();
        while let Ok(Some(_)) = connection.recv().await {
            connection.send("").await.unwrap();
        }
    });
    let output = run(&mut on_device("kv", &target)).await;
    output.assert_failure("came back changed");
}
