//! Who may reach granted memory, and until when.

use crate::{pages::assert_refused, support::*};

fn all_rights() -> Rights {
    match attributes().atomics {
        true => Rights::all(),
        false => Rights::READ | Rights::WRITE,
    }
}

/// What a peer that skips its local checks would use.
fn altered(token: Token, change: impl FnOnce(&mut [u8])) -> Token {
    let mut bytes = token.to_bytes();
    change(&mut bytes);
    Token::from_bytes(&bytes).unwrap()
}

#[tokio::test]
async fn a_token_travels_as_bytes_and_revoking_returns_the_same_memory() {
    let (client, server) = pair().await;
    let memory = b"0123456789".to_vec();
    let address = memory.as_ptr();
    let grant = ok(server.grant(memory, Rights::READ | Rights::WRITE)).await;
    ok(server.send(grant.token().to_bytes().to_vec())).await;
    let token = Token::from_bytes(&ok(client.recv()).await.unwrap()).unwrap();
    assert_eq!(
        (token.size(), token.rights()),
        (10, Rights::READ | Rights::WRITE)
    );

    grant.copy_in(1, b"ab").unwrap();
    ok(client.write(&token, 8, "yz")).await;
    assert_eq!(ok(client.read(&token, 0, 10)).await, "0ab34567yz");
    let mut tail = [0; 3];
    grant.copy_out(7, &mut tail).unwrap();
    assert_eq!(&tail, b"7yz");
    assert_fails(grant.copy_out(8, &mut tail), ErrorKind::InvalidInput, &[]);
    assert_fails(
        grant.copy_in(usize::MAX, b"x"),
        ErrorKind::InvalidInput,
        &[],
    );
    let memory = ok(grant.revoke()).await;
    assert_eq!(
        (memory.as_ptr(), &memory[..]),
        (address, &b"0ab34567yz"[..])
    );
    assert_fails(
        Token::from_bytes(b"hello"),
        ErrorKind::InvalidData,
        &["token"],
    );
}

#[tokio::test]
async fn rights_and_bounds_are_checked_locally_and_the_connection_lives() {
    let pair = pair().await;
    let (client, server) = &pair;
    let readable = ok(server.grant(vec![7; 16], Rights::READ)).await;
    let writable = ok(server.grant(vec![7; 16], Rights::WRITE)).await;
    let (readable, writable) = (&readable.token(), &writable.token());
    let (denied, invalid) = (ErrorKind::PermissionDenied, ErrorKind::InvalidInput);
    assert_fails(client.write(readable, 0, "x").await, denied, &["WRITE"]);
    assert_fails(client.read(writable, 0, 1).await, denied, &["READ"]);
    for (offset, length) in [(0, 17), (16, 1), (17, 0), (u64::MAX, 2)] {
        let words = [&*format!("offset {offset}"), "of 16"];
        assert_fails(client.read(readable, offset, length).await, invalid, &words);
        let write = client.write_and_notify(writable, offset, vec![0; length], "lost");
        assert_fails(write.await, invalid, &words);
    }
    assert_fails(client.read(readable, 1, usize::MAX).await, invalid, &[]);
    assert_eq!(ok(client.read(readable, 16, 0)).await, "");
    ok(client.write(writable, 16, "")).await;
    assert_eq!(client.stats().one_sided_requests, 0);
    transfer_both_ways(&pair, &[1]).await;
}

#[tokio::test]
async fn a_grant_that_fails_gives_the_memory_back() {
    let device = Profile::new().install();
    let (client, _server) = pair_of(on(&device)).await;
    let failed = client.grant(vec![1, 2], Rights::empty()).await.unwrap_err();
    assert_eq!(
        (failed.error.kind(), &failed.buffer[..]),
        (ErrorKind::InvalidInput, &[1, 2][..])
    );
    let empty = client.grant(Vec::new(), Rights::READ).await;
    assert_fails(empty, ErrorKind::InvalidInput, &["1 to", "not 0"]);
    let huge = client.grant(vec![0; (1 << 31) + 1], Rights::READ).await;
    assert_fails(huge, ErrorKind::InvalidInput, &["to 2147483648 bytes"]);
    for object in [Object::Window, Object::Region] {
        device.fail_creation(object, 1, nix::libc::ENOMEM);
        let failed = client.grant(vec![3], Rights::READ).await.unwrap_err();
        assert_eq!(
            (failed.error.kind(), failed.buffer),
            (ErrorKind::OutOfMemory, vec![3])
        );
    }
    device.hold_send_completions(true);
    let grant = bounded(client.grant(vec![4], Rights::READ));
    let posted = eventually("the bind", || client.stats().one_sided_requests == 1);
    let (failed, ()) = tokio::join!(grant, async {
        posted.await;
        device.inject_event(DeviceEvent::Fatal);
    });
    assert_eq!(failed.unwrap_err().buffer, [4]);
}

#[tokio::test]
async fn the_device_enforces_rights_and_bounds_against_an_altered_token() {
    let (client, server) = pair().await;
    let grant = ok(server.grant(vec![7; 16], Rights::READ)).await;
    let token = altered(grant.token(), |bytes| bytes[3] = Rights::all().bits());
    // On iWARP only a later request learns of it.
    let write = async {
        client.write(&token, 0, "x").await?;
        client.read(&token, 0, 1).await
    };
    assert_refused(bounded(write).await);
    assert_eq!(ok(grant.revoke()).await, [7; 16]);

    let (client, server) = pair().await;
    let grant = ok(server.grant(vec![7; 16], Rights::READ)).await;
    let token = altered(grant.token(), |bytes| bytes[23] = 17);
    assert_refused(bounded(client.read(&token, 0, 17)).await);
}

#[tokio::test]
async fn a_revoked_token_ends_only_the_connection_that_uses_it() {
    let (client, server) = (endpoint(config()), endpoint(config()));
    let pairs = pairs(&client, &server, 2).await;
    let grant = ok(pairs[0].1.grant(vec![7; 16], all_rights())).await;
    let token = grant.token();
    ok(pairs[0].0.read(&token, 0, 16)).await;
    ok(grant.revoke()).await;
    assert_refused(bounded(pairs[0].0.read(&token, 0, 16)).await);
    assert_refused(bounded(pairs[0].0.send("sticky")).await);
    transfer_both_ways(&pairs[1], &[1]).await;
}

#[tokio::test]
async fn dropping_a_grant_revokes_it() {
    let device = Profile::new().install();
    let (client, server) = pair_of(on(&device)).await;
    let token = ok(server.grant(vec![7; 16], Rights::READ)).await.token();
    eventually("the revocation", || device.live(Object::Window) == 0).await;
    let failed = bounded(client.read(&token, 0, 1)).await;
    assert_fails(failed, ErrorKind::PermissionDenied, &["revoked"]);
}

#[tokio::test]
async fn a_window_ties_a_token_to_its_connection_and_without_one_the_grant_says_so() {
    let (client, server) = (endpoint(config()), endpoint(config()));
    let pairs = pairs(&client, &server, 2).await;
    let grant = ok(pairs[0].1.grant(b"secret".to_vec(), Rights::READ)).await;
    assert_eq!(grant.is_exclusive(), attributes().memory_windows);
    let stranger = bounded(pairs[1].0.read(&grant.token(), 0, 6)).await;
    match grant.is_exclusive() {
        true => assert_refused(stranger),
        false => assert_eq!(stranger.unwrap(), "secret"),
    }
    assert_eq!(ok(pairs[0].0.read(&grant.token(), 0, 6)).await, "secret");
}

#[tokio::test]
async fn a_grant_outlives_its_connection_without_holding_it_open() {
    let endpoint = endpoint(config());
    let (client, server) = connect(&endpoint, &endpoint).await;
    let grant = ok(server.grant(vec![0; 4], all_rights())).await;
    ok(client.write_and_notify(&grant.token(), 0, "last", "")).await;
    ok(server.recv()).await;
    drop((client, server));
    eventually("the teardown", || endpoint.stats().connections == 0).await;
    eventually("only the grant", || {
        endpoint.stats().pinned_bytes == unless_tcp(4)
    })
    .await;
    assert_eq!(ok(grant.revoke()).await, b"last");
    assert_eq!(endpoint.stats().pinned_bytes, 0);
}

#[tokio::test]
async fn a_grant_counts_as_pinned_until_it_is_revoked() {
    const SIZE: u64 = 32 << 20;
    let (client, server) = (endpoint(config()), endpoint(config()));
    let (_client, connection) = connect(&client, &server).await;
    let before = server.stats().pinned_bytes;
    let grant = ok(connection.grant(vec![0; SIZE as usize], Rights::READ)).await;
    let during = server.stats().pinned_bytes;
    assert!(during >= before + SIZE, "from {before} to {during}");
    ok(grant.revoke()).await;
    let after = server.stats().pinned_bytes;
    assert!(
        after < before + SIZE / 2,
        "from {before} to {during} to {after}"
    );
}
