//! A peer that breaks the protocol ends its own connection and no other.

use crate::support::{rogue::*, *};
use rdma_core::{Operation, RemoteAddress};

fn first(announced: u32, start: &[u8]) -> Vec<u8> {
    frame(FIRST, &[&announced.to_be_bytes(), start].concat())
}

/// Each case is some frames, and what the error says about them.
async fn each_ends_its_connection(settings: Config, cases: &[(&[Vec<u8>], &str)]) {
    let _turn = machine::share().await;
    let (victim, hideout) = (Victim::new(settings).await, Hideout::new());
    for (frames, words) in cases {
        let (mut rogue, connection) = victim.admit(&hideout).await;
        frames.iter().for_each(|frame| rogue.send(frame));
        rogue.is_thrown_out().await;
        assert_error(
            &connection.send("x").await.unwrap_err(),
            ErrorKind::InvalidData,
            words,
        );
    }
    victim.is_unharmed().await;
}

#[tokio::test]
async fn malformed_frames() {
    let cases: &[(&[_], _)] = &[
        (&[vec![]], "without a header"),
        (&[vec![0x10, 0]], "without a header"),
        (&[frame(15 << 28, b"")], "unknown kind"),
        (&[frame(0, b""), frame(WHOLE, b"behind")], "unknown kind"),
        (&[frame(CREDIT, b"x")], "control frame with a payload"),
        (&[frame(PACKED, b"\x00\x09short")], "do not add up"),
        (&[frame(FIRST, b"\x00")], "without a length"),
    ];
    each_ends_its_connection(config(), cases).await;
}

#[tokio::test]
async fn frames_out_of_order() {
    let cases: &[(&[_], _)] = &[
        (&[frame(READY, b"")], "ready frame"),
        (&[frame(MORE, b"x")], "never began"),
        (&[first(9, b"x"), frame(WHOLE, b"x")], "inside another"),
        (&[first(9, b"x"), frame(END, b"")], "inside a message"),
        (&[frame(END, b""), frame(WHOLE, b"x")], "after its end"),
        (&[frame(END_ACK, b"")], "was not sent"),
    ];
    each_ends_its_connection(config(), cases).await;
}

#[tokio::test]
async fn forged_credits() {
    let (data, control) = (100 << 12, 3 << 24);
    let cases: &[(&[_], _)] = &[
        (&[frame(CREDIT | data, b"")], "more credits"),
        (&[frame(WHOLE | control, b"x")], "more credits"),
    ];
    each_ends_its_connection(config(), cases).await;
}

/// The first frame fills the window of a connection that nobody reads.
#[tokio::test]
async fn a_frame_without_credit() {
    let full = frame(WHOLE, &[7; 256]);
    let settings = config().recv_depth(1).buffer_size(256);
    each_ends_its_connection(settings, &[(&[full.clone(), full], "no credit")]).await;
}

#[tokio::test]
async fn lengths_past_the_limit() {
    let packed = [&1001_u16.to_be_bytes()[..], &[0; 1001]].concat();
    let cases: &[(&[_], _)] = &[
        (
            &[first(u32::MAX, b"x")],
            "4294967295 bytes, over the limit of 1000",
        ),
        (&[frame(WHOLE, &[0; 1001])], "over the limit"),
        (&[frame(PACKED, &packed)], "over the limit"),
        (
            &[first(2, b"x"), frame(MORE, b"xx")],
            "more bytes than it announced",
        ),
    ];
    each_ends_its_connection(config().max_message_size(1000), cases).await;
}

#[tokio::test]
async fn an_announced_length_takes_no_memory_until_its_bytes_come() {
    let _turn = machine::share().await;
    process::alone(async {
        let victim = Victim::new(config().max_message_size(1 << 30)).await;
        let (mut rogue, connection) = victim.admit(&Hideout::new()).await;
        let (allocated, completions) = (process::allocated_bytes(), connection.stats().completions);
        rogue.send(&first(1 << 30, b"x"));
        // A second frame, since the first new completion may be that of a credit update.
        rogue.send(&frame(MORE, b"x"));
        eventually("the frames arrive", || {
            connection.stats().completions >= completions + 2
        })
        .await;
        assert!(process::allocated_bytes() < allocated + (128 << 20));
        drop(rogue);
        assert_eq!(
            bounded(connection.recv()).await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        victim.is_unharmed().await;
    })
    .await;
}

/// The device itself refuses these, and each kind of device has its own words for that.
#[tokio::test]
async fn a_frame_longer_than_its_receive_and_a_write_to_a_guessed_key() {
    let _turn = machine::share().await;
    let (victim, hideout) = (Victim::new(config()).await, Hideout::new());
    for is_write in [false, true] {
        let (mut rogue, connection) = victim.admit(&hideout).await;
        let mut private = connection.buffer(64).await.unwrap();
        bytes::BufMut::put_bytes(&mut private, 1, 64);
        let target = RemoteAddress {
            address: private.as_ptr().addr() as u64,
            key: 0x100,
        };
        match is_write {
            true => rogue.post(
                Operation::Write {
                    target,
                    immediate: None,
                },
                &[2; 64],
            ),
            false => rogue.send(&frame(WHOLE, &[0; 8000])),
        }
        bounded(connection.recv()).await.unwrap_err();
        assert_eq!(private[..], [1; 64]);
    }
    victim.is_unharmed().await;
}

#[tokio::test]
async fn garbage_in_a_shared_memory_ring() {
    let rig = Rig::new(config());
    let (bystander, its_server) = rig.pair().await;
    for in_cursors in [false, true] {
        let (near, far) = rig.pair().await;
        match in_cursors {
            true => rig
                .near_device
                .corrupt_cursors(rig.near_queue_pair(), 0, &[0x7f; 8]),
            false => rig
                .near_device
                .corrupt_ring(rig.near_queue_pair(), &[0xa5; 4096]),
        }
        bounded(far.recv()).await.unwrap_err();
        bounded(near.recv()).await.unwrap_err();
        exchange(&bystander, &its_server).await;
    }
    eventually("both are torn down", || rig.far.stats().connections == 1).await;
}
