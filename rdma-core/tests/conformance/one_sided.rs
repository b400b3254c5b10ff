//! WRITEs, READs, atomics and memory windows.

use crate::support::*;

#[test]
fn writes_and_reads_move_exactly_their_bytes_in_both_directions() {
    let (client, server) = pair();
    for (seed, (active, passive)) in (0..).zip([(&client, &server), (&server, &client)]) {
        for length in [1, 4097, 100_000] {
            let data = pattern(seed + length as u64, length);
            passive.fill(0, &vec![0; length + 6]);
            active.run(write(passive.remote(3)), &[active.fill(0, &data)]);
            active.run(
                read(passive.remote(0)),
                &[active.segment(MEMORY / 2, length + 6)],
            );
            let expected = [&[0; 3], &data[..], &[0; 3]].concat();
            assert!(
                passive.bytes(0, length + 6) == expected,
                "WRITE of {length}"
            );
            assert!(
                active.bytes(MEMORY / 2, length + 6) == expected,
                "READ of {length}"
            );
        }
    }
    assert!(server.host.try_completion().is_none());
}

#[test]
fn a_write_is_visible_once_the_send_behind_it_arrives() {
    let (client, server) = pair();
    let data = pattern(3, 50_000);
    server.receive(1, &[server.segment(0, 8)]);
    client.post(1, write(server.remote(8)), &[client.fill(0, &data)]);
    client.post(2, SEND, &[]);
    server.succeeds(1);
    assert!(server.bytes(8, data.len()) == data);
}

#[test]
fn empty_reads_and_writes_need_no_key_even_in_a_slot_that_was_used() {
    let (client, server) = pair_with(|plan| plan.capacity.send_depth = 2);
    let slots = client.queue_pair.capacity().send_depth + 1;
    for empty in [
        read(RemoteAddress::default()),
        write(RemoteAddress::default()),
    ] {
        (0..slots).for_each(|_| client.run(write(server.remote(0)), &[client.segment(0, 64)]));
        (0..slots).for_each(|_| client.run(empty, &[]));
    }
    client.exchange(&server, 8);
}

#[test]
fn a_read_scatters_or_says_that_it_cannot() {
    let (client, server) = pair_with(|plan| plan.capacity.send_segments = 2);
    server.fill(0, b"scattered");
    let targets = [client.segment(100, 4), client.segment(0, 5)];
    match client.try_post(read(server.remote(0)), &targets) {
        Ok(()) => {
            client.succeeds(0);
            assert_eq!(
                [client.bytes(100, 4), client.bytes(0, 5)].concat(),
                b"scattered"
            );
        }
        refused => {
            assert!(is_iwarp(&client.host.device), "{refused:?}");
            assert_refused(refused, ErrorKind::Unsupported);
        }
    }
}

#[test]
fn reads_beyond_the_depth_wait_their_turn() {
    let (client, server) = pair();
    assert_eq!(client.queue_pair.query().unwrap().1.initiator_depth, 1);
    server.fill(0, &pattern(4, 6400));
    for id in 0..64 {
        client.post(
            id as u64,
            read(server.remote(id * 100)),
            &[client.segment(id * 100, 100)],
        );
    }
    (0..64).for_each(|id| _ = client.succeeds(id));
    assert!(client.bytes(0, 6400) == pattern(4, 6400));
}

#[test]
fn with_depth_zero_a_read_fails_locally_and_the_connection_survives() {
    let (mut connector, mut acceptor) = (Plan::new(), Plan::new());
    (
        connector.link.initiator_depth,
        acceptor.link.responder_resources,
    ) = (0, 0);
    let (client, server) = connector.connect(&acceptor);
    let posted = client.try_post(read(server.remote(0)), &[client.segment(0, 8)]);
    assert_refused(posted, ErrorKind::InvalidInput);
    client.exchange(&server, 8);
}

#[test]
fn atomics_and_windows_exist_where_the_device_says_so() {
    let (client, server) = pair();
    let (claims, target) = (client.host.device.attributes(), server.remote(8));
    let add = Operation::FetchAdd { target, addend: 1 };
    let swap = Operation::CompareAndSwap {
        target,
        expected: 0,
        new: 1,
    };
    for operation in [add, swap] {
        let posted = client.try_post(operation, &[client.segment(0, 8)]);
        assert_supported(posted.map_err(|refusal| refusal.error), claims.atomics);
    }
    assert_supported(
        MemoryWindow::new(&client.host.domain),
        claims.memory_windows,
    );
}

#[test]
fn atomics_return_the_old_value_and_store_the_new() {
    let (client, server) = pair();
    let (target, result) = (server.remote(8), [client.segment(0, 8)]);
    let add = |addend| Operation::FetchAdd { target, addend };
    let swap = |expected, new| Operation::CompareAndSwap {
        target,
        expected,
        new,
    };
    server.fill(8, &40_u64.to_ne_bytes());
    let steps: [(_, u64, u64); 4] = [
        (add(2), 40, 42),
        (swap(41, 7), 42, 42),
        (swap(42, 7), 42, 7),
        (add(u64::MAX), 7, 6),
    ];
    for (operation, old, new) in steps {
        client.run(operation, &result);
        assert_eq!(client.bytes(0, 8), old.to_ne_bytes(), "{operation:?}");
        assert_eq!(server.bytes(8, 8), new.to_ne_bytes(), "{operation:?}");
    }
    let misaligned = Operation::FetchAdd {
        target: server.remote(4),
        addend: 1,
    };
    assert_refused(
        client.try_post(misaligned, &result),
        ErrorKind::InvalidInput,
    );
    assert_refused(
        client.try_post(add(1), &[client.segment(0, 4)]),
        ErrorKind::InvalidInput,
    );
}

/// A region that `owner`'s peer may read only through the window.
fn windowed(owner: &End) -> (MemoryWindow, MemoryRegion, RemoteAddress) {
    let window = MemoryWindow::new(&owner.host.domain).unwrap();
    let region = owner
        .host
        .region(64, Access::LOCAL_WRITE | Access::BIND_WINDOW);
    region.copy_in(0, b"windowed").unwrap();
    let access = Access::REMOTE_READ;
    owner.run(
        Operation::Bind {
            window: &window,
            region: &region,
            access,
        },
        &[],
    );
    let mut address = remote(&region, 0);
    address.key = window.remote_key();
    (window, region, address)
}

#[test]
fn a_window_opens_a_region_until_it_is_dropped() {
    let (client, server) = pair();
    let (window, region, address) = windowed(&client);
    server.run(read(address), &[server.segment(0, 8)]);
    assert_eq!(server.bytes(0, 8), b"windowed");
    drop(window);
    server.post(1, read(address), &[server.segment(0, 8)]);
    server.fails(1, Status::RemoteAccess);
    region.deregister().unwrap();
}

#[test]
fn a_window_gives_only_its_own_rights() {
    let (client, server) = pair();
    let (window, region, address) = windowed(&client);
    server.post(1, write(address), &[server.segment(0, 8)]);
    server.fails(1, Status::RemoteAccess);
    drop(window);
    assert_eq!(&region.deregister().unwrap()[..8], b"windowed");
}

#[test]
fn a_window_is_closed_to_other_connections() {
    let owner = Plan::new();
    let ((first, _peer), (_second, stranger)) =
        (owner.connect(&Plan::new()), owner.connect(&Plan::new()));
    let (window, _region, address) = windowed(&first);
    stranger.post(1, read(address), &[stranger.segment(0, 8)]);
    stranger.fails(1, Status::RemoteAccess);
    drop(window);
}

#[test]
fn a_bound_window_may_outlive_its_queue_pair() {
    let (client, _server) = pair();
    let (window, region, _) = windowed(&client);
    client.queue_pair.destroy().unwrap();
    drop(window);
    region.deregister().unwrap();
}
