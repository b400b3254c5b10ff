//! READs, WRITEs and atomics.

use crate::support::*;

#[tokio::test]
async fn writes_and_reads_reach_exposed_memory() {
    let (client, server) = pair(config()).await;
    let (port, message) = (client.port(), pattern(9000, 3));
    let region = server
        .port()
        .expose(vec![0; 9008], Rights::READ | Rights::WRITE);
    let region = region.await.unwrap();
    let mut target = region.remote_address();
    target.address += 8;
    let write = Operation::Write {
        target,
        immediate: None,
    };
    run(&client, write, filled(port, &message).await)
        .await
        .unwrap();
    let (read, parts) = (
        Operation::Read { source: target },
        buffers(port, &[1000, 8000]).await,
    );
    assert!(contents(&run(&client, read, parts).await.unwrap()) == message);
    assert!(region.revoke().await.unwrap()[8..] == message);
}

#[tokio::test]
async fn a_write_with_immediate_data_takes_a_receive() {
    let (client, server) = pair(config()).await;
    let region = server
        .port()
        .expose(vec![0; 100], Rights::WRITE)
        .await
        .unwrap();
    let (target, immediate) = (region.remote_address(), Some(5));
    post_receive(&server, 8).await;
    let data = filled(client.port(), &[7; 100]).await;
    run(&client, Operation::Write { target, immediate }, data)
        .await
        .unwrap();
    let got = bounded(server.recv()).await.unwrap();
    assert_eq!((got.immediate, got.written), (Some(5), Some(100)));
    assert_eq!(contents(&got.buffers), []);
    assert_eq!(region.revoke().await.unwrap(), [7; 100]);
}

#[tokio::test]
async fn atomics_give_the_old_value() {
    let (client, server) = pair(config()).await;
    let region = server.port().expose(vec![0; 8], Rights::ATOMIC).await;
    let (region, mut word) = (region.unwrap(), [0; 8]);
    region.copy_in(0, &40_u64.to_ne_bytes()).unwrap();
    let target = region.remote_address();
    let swap = |expected, new| Operation::CompareAndSwap {
        target,
        expected,
        new,
    };
    let add = Operation::FetchAdd { target, addend: 2 };
    for (operation, old) in [(add, 40_u64), (swap(1, 5), 42), (swap(42, 7), 42)] {
        let got = run(&client, operation, buffers(client.port(), &[8]).await).await;
        assert_eq!(contents(&got.unwrap()), old.to_ne_bytes());
    }
    region.copy_out(0, &mut word).unwrap();
    assert_eq!(word, 7_u64.to_ne_bytes());
}

#[tokio::test]
async fn a_read_works_where_its_destination_needs_remote_write() {
    let device = Profile::new().iwarp().install();
    let (client, server) = pair(on(&device)).await;
    let region = server
        .port()
        .expose(b"iwarp".to_vec(), Rights::READ)
        .await
        .unwrap();
    let source = region.remote_address();
    let parts = buffers(client.port(), &[2, 3]).await;
    let got = run(&client, Operation::Read { source }, parts)
        .await
        .unwrap();
    assert_eq!(contents(&got), b"iwarp");
}

#[tokio::test]
async fn an_abandoned_read_touches_no_later_buffer_and_completes_no_later_request() {
    const SIZE: usize = 256 << 10;
    let (client, server) = pair(config().read_depth(1)).await;
    let (port, message) = (client.port(), pattern(SIZE, 9));
    let region = server
        .port()
        .expose(message.to_vec(), Rights::READ)
        .await
        .unwrap();
    let source = region.remote_address();
    for abandon in [drop, std::mem::forget] {
        let read = Operation::Read { source };
        abandon(
            client
                .post(read, buffers(port, &[SIZE]).await)
                .await
                .unwrap(),
        );
        let next = filled(port, &vec![0xee; SIZE]).await;
        let later = run(&client, read, buffers(port, &[100]).await)
            .await
            .unwrap();
        assert!(contents(&later) == message[..100]);
        assert!(next[..] == vec![0xee; SIZE]);
    }
}

#[tokio::test]
async fn an_abandoned_buffer_is_freed_by_its_completion_and_no_sooner() {
    let device = Profile::new().install();
    let (client, server) = pair(on(&device)).await;
    let port = client.port();
    let region = port.expose(vec![1; 5000], Rights::READ).await.unwrap();
    let (source, first) = (region.remote_address(), buffers(port, &[5000]).await);
    let place = first[0].as_ptr();
    device.hold_send_completions(true);
    drop(
        client
            .post(Operation::Read { source }, first)
            .await
            .unwrap(),
    );
    let second = port.buffer(5000).await.unwrap();
    assert_ne!(second.as_ptr(), place);
    device.hold_send_completions(false);
    assert_carries(&client, &server, 1).await;
    assert_eq!(port.buffer(5000).await.unwrap().as_ptr(), place);
}
