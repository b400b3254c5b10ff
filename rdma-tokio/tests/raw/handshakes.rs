//! Connecting through rdma_cm.

use crate::support::*;

#[tokio::test]
async fn private_data_crosses_whole_up_to_its_limits() {
    let endpoint = endpoint(config());
    let mut listener = Listener::bind(&endpoint, "0.0.0.0:0").await.unwrap();
    let (address, hello, welcome) = (listener.local_addr(), pattern(57, 1), pattern(196, 2));
    let port = Port::toward(&endpoint, address).await.unwrap();
    let client = port.queue_pair(RC).await.unwrap();
    let too_long = client.dial(address, &hello).await;
    assert_fails(too_long, ErrorKind::InvalidInput, "limit of 56");
    let serve = async {
        let request = listener.next().await?;
        assert_eq!(request.data(), &hello[..56]);
        let server = request.port().await?.queue_pair(RC).await?;
        post_receive(&server, 8).await;
        server.accept(request, &welcome).await?;
        Ok(server)
    };
    let both = async { tokio::try_join!(client.dial(address, &hello[..56]), serve) };
    let (answer, server) = bounded(both).await.unwrap();
    assert_eq!(answer, welcome);
    send(&client, b"first").await;
    assert_eq!(recv(&server).await, b"first");
}

#[tokio::test]
async fn a_rejection_carries_its_data_and_hands_the_receives_back() {
    let mut host = Host::new(config()).await;
    let (client, address) = (
        host.port.queue_pair(RC).await.unwrap(),
        host.listener.local_addr(),
    );
    post_receive(&client, 77).await;
    let reject = async { host.listener.next().await?.reject(b"not today").await };
    let (dialled, rejected) =
        bounded(async { tokio::join!(client.dial(address, b""), reject) }).await;
    rejected.unwrap();
    assert!(
        dialled
            .unwrap_err()
            .rejection()
            .unwrap()
            .starts_with(b"not today")
    );
    let failed = bounded(client.recv()).await.unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(failed.buffer[0].capacity(), 77);
}

#[tokio::test]
async fn dialling_a_port_without_a_listener_is_refused() {
    let Host { port, listener, .. } = Host::new(config()).await;
    let address = listener.local_addr();
    drop(listener);
    let client = port.queue_pair(RC).await.unwrap();
    let dialled = bounded(client.dial(address, b"")).await;
    assert_fails(dialled, ErrorKind::ConnectionRefused, "cannot dial");
}

#[tokio::test]
async fn an_unanswered_or_cancelled_dial_ends_the_queue_pair() {
    let device = Profile::new().install();
    let host = Host::new(on(&device)).await;
    let address = host.listener.local_addr();
    let cancelled = host.port.queue_pair(RC).await.unwrap();
    assert_waits(cancelled.dial(address, b"")).await;
    assert!(
        bounded(cancelled.closed())
            .await
            .to_string()
            .contains("cancelled")
    );

    let hasty = open(on(&device).connect_timeout(Duration::from_millis(50))).await;
    let dialled = hasty.queue_pair(RC).await.unwrap().dial(address, b"").await;
    assert_fails(dialled, ErrorKind::TimedOut, "connect_timeout");
}

#[tokio::test]
async fn closing_ends_a_dial_that_waits_for_its_answer() {
    let device = Profile::new().install();
    let mut host = Host::new(on(&device).connect_timeout(Duration::from_secs(3600))).await;
    let address = host.listener.local_addr();
    let client = host.port.queue_pair(RC).await.unwrap();
    let close = async {
        let unanswered = host.listener.next().await.unwrap();
        client.close().await;
        unanswered
    };
    let (dialled, _unanswered) =
        bounded(async { tokio::join!(client.dial(address, b""), close) }).await;
    assert_fails(dialled, ErrorKind::BrokenPipe, "closed");
}

#[tokio::test]
async fn a_disconnection_comes_after_the_messages_and_hands_the_receives_back() {
    let (client, server) = pair(config()).await;
    post_receive(&server, 8).await;
    post_receive(&server, 9).await;
    send(&client, b"last").await;
    bounded(client.close()).await;
    assert_eq!(
        bounded(server.closed()).await.kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(recv(&server).await, b"last");
    assert_eq!(server.recv().await.unwrap_err().buffer[0].capacity(), 9);
    assert!(server.recv().await.unwrap_err().buffer.is_empty());
    let late = client.send(filled(client.port(), b"late").await).await;
    assert_fails(late, ErrorKind::BrokenPipe, "closed");
}
