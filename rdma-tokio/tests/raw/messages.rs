//! Sends and receives on connected queue pairs.

use crate::support::*;

#[tokio::test]
async fn messages_of_any_length_cross_in_both_directions() {
    let (client, server) = pair(config()).await;
    for length in [1, 0, 80, 129, 4097, 100_000] {
        assert_carries(&client, &server, length).await;
        assert_carries(&server, &client, length).await;
    }
}

#[tokio::test]
async fn rc_and_uc_connect_by_exchanging_addresses() {
    let port = open(config()).await;
    for kind in [RC, UC] {
        let (near, far) = exchanged(&port, kind).await;
        let again = near.connect(far.address()).await;
        assert_fails(again, ErrorKind::InvalidInput, "once");
        assert_carries(&near, &far, 20_000).await;
        assert_carries(&far, &near, 1).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_receives_wait_ahead_of_pipelined_sends_and_keep_their_order() {
    let (client, server) = pair(config().recv_depth(200).send_depth(4)).await;
    for _ in 0..200 {
        post_receive(&server, 4).await;
    }
    let sender = tokio::spawn(async move {
        let mut posted = Vec::new();
        for number in 0..200_u32 {
            let message = filled(client.port(), &number.to_be_bytes()).await;
            posted.push(client.post(SEND, message).await.unwrap());
        }
        for (number, posted) in (0_u32..).zip(posted) {
            assert_eq!(contents(&posted.await.unwrap()), number.to_be_bytes());
        }
        client
    });
    for number in 0..200_u32 {
        assert_eq!(recv(&server).await, number.to_be_bytes());
    }
    bounded(sender).await.unwrap();
}

#[tokio::test]
async fn buffers_are_gathered_and_scattered_within_each_queues_own_limit() {
    let (client, server) = pair(config().send_segments(3).recv_segments(4)).await;
    let port = client.port();
    let refused = server.post_receive(buffers(port, &[1; 5]).await);
    assert_eq!(refused.as_ref().unwrap_err().buffer.len(), 5);
    assert_fails(refused, ErrorKind::InvalidInput, "takes 4");
    let scattered = buffers(port, &[3, 200, 200, 9]).await;
    server.post_receive(scattered).unwrap();

    let (message, mut parts) = (pattern(300, 0), Buffers::new());
    for part in [&message[..1], &[], &message[1..250], &message[250..], b"!"] {
        parts.push(filled(port, part).await);
    }
    let mut refused = client.send(parts).await.unwrap_err();
    assert!(refused.error.to_string().contains("takes 3"));
    refused.buffer.pop();
    bounded(client.send(refused.buffer)).await.unwrap();

    let got = bounded(server.recv()).await.unwrap().buffers;
    assert_eq!(
        Vec::from_iter(got.iter().map(|one| one.len())),
        [3, 200, 97, 0]
    );
    assert!(contents(&got) == message);
}

#[tokio::test]
async fn immediate_data_comes_with_its_message() {
    let (client, server) = pair(config()).await;
    post_receive(&server, 8).await;
    let (immediate, message) = (Some(0x0102_0304), filled(client.port(), b"marked").await);
    let sent = run(&client, Operation::Send { immediate }, message).await;
    let got = bounded(server.recv()).await.unwrap();
    assert_eq!((got.immediate, got.written), (immediate, None));
    assert_eq!(
        (got.queue_pair, got.sender),
        (server.address().queue_pair, None)
    );
    assert_eq!(contents(&got.buffers), contents(&sent.unwrap()));
}

#[tokio::test]
async fn a_cancelled_recv_loses_nothing() {
    let (client, server) = pair(config()).await;
    post_receive(&server, 8).await;
    assert_waits(server.recv()).await;
    send(&client, b"late").await;
    assert_eq!(recv(&server).await, b"late");
}

#[tokio::test]
async fn a_refused_request_hands_its_buffer_back_and_harms_nothing() {
    let mut host = Host::new(config()).await;
    let server = host.port.queue_pair(RC).await.unwrap();
    let early = server.send(filled(&host.port, b"early").await).await;
    assert_eq!(contents(&early.as_ref().unwrap_err().buffer), b"early");
    assert_fails(early, ErrorKind::NotConnected, "connected");

    let (client, other) = (host.client_of(&server).await, open(config()).await);
    let foreign = client.send(filled(&other, b"foreign").await).await;
    let foreign = server.post_receive(foreign.unwrap_err().buffer);
    assert_eq!(contents(&foreign.as_ref().unwrap_err().buffer), b"foreign");
    assert_fails(foreign, ErrorKind::InvalidInput, "not registered");
    assert_carries(&client, &server, 8).await;
}

#[test]
fn handles_and_futures_can_move_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Port, QueuePair, SharedReceiveQueue, Destination, Region)>();
    shareable::<(Listener, Request, Posted, Received)>();
    let _ = |endpoint: Endpoint, mut listener: Listener| {
        tokio::spawn(async move {
            let port = Port::toward(&endpoint, "host:1").await?;
            let shared = port.shared_receive_queue(1).await?;
            let queue_pair = shared.queue_pair(RC).await?;
            queue_pair.dial("host:1", b"").await?;
            queue_pair.accept(listener.next().await?, b"").await?;
            queue_pair.connect(queue_pair.address()).await?;
            port.expose(vec![0], Rights::READ).await?.revoke().await?;
            shared.limit_reached(1).await?;
            queue_pair.send(shared.recv().await?.buffers).await?;
            Ok::<_, Error>((queue_pair.close().await, shared.close().await))
        })
    };
}
