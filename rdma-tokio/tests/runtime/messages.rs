use crate::common::{bounded, pair, pattern};

#[tokio::test]
async fn messages_keep_their_boundaries_at_every_size() {
    let (client, server) = pair().await;
    for length in [0, 1, 128, 129, 4096, 4097, 65535, 65536, 65537, 1 << 20] {
        let message = pattern(length, length);
        let (sent, received) =
            bounded(async { tokio::join!(client.send(message.clone()), server.recv()) }).await;
        sent.unwrap();
        assert!(
            received.unwrap() == Some(message),
            "{length} bytes arrived changed"
        );
    }
    bounded(client.close()).await.unwrap();
    assert_eq!(bounded(server.recv()).await.unwrap(), None);
}
