//! UD queue pairs.

use crate::support::*;

/// A sender and a receiver.
pub async fn ends(config: Config) -> (QueuePair, QueuePair) {
    let port = open(config).await;
    let sender = port.queue_pair(UD).await;
    (sender.unwrap(), port.queue_pair(UD).await.unwrap())
}

pub async fn send_to(from: &QueuePair, to: Address, key: u32, message: &[u8]) -> Result<(), Error> {
    let send = Operation::SendTo {
        destination: &from.port().destination(to, key).await?,
        immediate: Some(7),
    };
    run(from, send, filled(from.port(), message).await).await?;
    Ok(())
}

#[tokio::test]
async fn a_datagram_lands_behind_its_header_and_can_be_answered() {
    let (near, far) = ends(config().recv_segments(2)).await;
    let message = pattern(near.port().mtu().bytes() as usize, 1);
    let apart = buffers(far.port(), &[GRH_LENGTH, message.len()]).await;
    far.post_receive(apart).unwrap();
    post_receive(&near, 64).await;
    for (key, message) in [(QUEUE_KEY + 1, &b"wrong key"[..]), (QUEUE_KEY, &message)] {
        send_to(&near, far.address(), key, message).await.unwrap();
    }
    let got = bounded(far.recv()).await.unwrap();
    assert!(got.buffers[1][..] == message && got.immediate == Some(7));
    let (sender, expected) = (got.sender.unwrap(), near.address());
    assert_eq!(
        (sender.gid, sender.queue_pair),
        (expected.gid, expected.queue_pair)
    );
    send_to(&far, sender, QUEUE_KEY, b"answer").await.unwrap();
    assert_eq!(&recv(&near).await[GRH_LENGTH..], b"answer");
}

#[tokio::test]
async fn a_datagram_above_the_mtu_setting_is_refused() {
    let (near, far) = ends(config().mtu(Mtu::MIN)).await;
    post_receive(&far, 1024).await;
    let oversize = send_to(&near, far.address(), QUEUE_KEY, &[1; 257]).await;
    assert_fails(oversize, ErrorKind::InvalidInput, "at most 256");
    let nowhere = near.send(filled(near.port(), b"to whom").await).await;
    assert_fails(nowhere, ErrorKind::InvalidInput, "queue pair");
    send_to(&near, far.address(), QUEUE_KEY, &[2; 256])
        .await
        .unwrap();
    assert_eq!(recv(&far).await[GRH_LENGTH..], [2; 256]);
}

#[tokio::test]
async fn a_datagram_that_is_too_long_for_its_receive_spares_the_queue_pair() {
    let (near, far) = ends(config()).await;
    post_receive(&far, GRH_LENGTH + 4).await;
    post_receive(&far, GRH_LENGTH + 4).await;
    for message in [&[1; 100][..], b"fits"] {
        send_to(&near, far.address(), QUEUE_KEY, message)
            .await
            .unwrap();
    }
    // Soft-RoCE drops it, and keeps the receive.
    let got = match bounded(far.recv()).await {
        Ok(got) => contents(&got.buffers),
        Err(failed) => {
            assert_eq!(failed.error.kind(), ErrorKind::InvalidData);
            far.post_receive(failed.buffer).unwrap();
            recv(&far).await
        }
    };
    assert_eq!(&got[GRH_LENGTH..], b"fits");
}

#[tokio::test]
async fn datagrams_arrive_on_a_shared_queue_with_their_sender() {
    let (near, _) = ends(config()).await;
    let shared = near.port().shared_receive_queue(1).await.unwrap();
    let far = shared.queue_pair(UD).await.unwrap();
    shared
        .post_receive(buffers(near.port(), &[64]).await)
        .unwrap();
    send_to(&near, far.address(), QUEUE_KEY, b"shared")
        .await
        .unwrap();
    let got = bounded(shared.recv()).await.unwrap();
    assert_eq!(&got.buffers[0][GRH_LENGTH..], b"shared");
    assert_eq!(got.sender.unwrap().queue_pair, near.address().queue_pair);
}
