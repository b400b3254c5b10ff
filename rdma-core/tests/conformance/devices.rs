//! Opening a device, and what it says about itself.

use crate::support::*;
use nix::{
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    sys::resource::{Resource, setrlimit},
    unistd::{Uid, setuid},
};
use std::{net::SocketAddr, os::fd::AsFd};

#[test]
fn an_unknown_name_is_answered_with_the_valid_ones() {
    let name = device().name().to_owned();
    assert!(Device::names().contains(&name));
    let message = assert_fails(Device::open("no_such_device"), ErrorKind::NotFound);
    assert!(message.contains(&name), "{message}");
}

#[test]
fn the_first_port_is_active_and_has_a_gid() {
    let device = device();
    let port = device.port(1).unwrap();
    assert_eq!((port.number, port.state), (1, PortState::Active));
    assert!(port.max_message_size as usize >= MEMORY);
    let gids = device.gids(1).unwrap();
    assert!(!gids.is_empty());
    assert!(
        gids.iter().all(|entry| entry.gid != Gid::default()),
        "{gids:?}"
    );
}

#[test]
fn ports_that_do_not_exist_are_refused() {
    let host = Host::new();
    let queue_pair = host.queue_pair(RC, Capacity::new(1, 1)).unwrap();
    for port in [0, host.device.attributes().ports + 1] {
        assert_fails(host.device.port(port), ErrorKind::InvalidInput);
        assert_fails(queue_pair.initialize(port, 0), ErrorKind::InvalidInput);
    }
}

#[test]
fn addresses_are_ordered_and_scoped() {
    let addresses = device().addresses(1).unwrap();
    let rank = |address: &SocketAddr| match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            assert_ne!(v6.scope_id(), 0);
            2
        }
        SocketAddr::V6(_) => 1,
    };
    let ranks: Vec<_> = addresses.iter().map(rank).collect();
    assert!(!ranks.is_empty() && ranks.is_sorted(), "{addresses:?}");
    assert!(addresses.iter().all(|address| address.port() == 0));
}

#[test]
fn descriptors_are_non_blocking_and_close_on_exec() {
    let host = Host::new();
    let cm = CmChannel::new(host.device.provider()).unwrap();
    for descriptor in [host.device.as_fd(), host.channel.as_fd(), cm.as_fd()] {
        let status = fcntl(descriptor, FcntlArg::F_GETFL).unwrap();
        assert!(OFlag::from_bits_retain(status).contains(OFlag::O_NONBLOCK));
        let flags = fcntl(descriptor, FcntlArg::F_GETFD).unwrap();
        assert!(FdFlag::from_bits_retain(flags).contains(FdFlag::FD_CLOEXEC));
    }
    assert_eq!(host.channel.next_event().unwrap(), None);
    assert!(cm.next_event().unwrap().is_none());
    eventually("no more events", || {
        host.device.next_event().unwrap().is_none().then_some(())
    });
}

#[test]
fn sizes_beyond_the_limits_are_refused() {
    let host = Host::new();
    let limits = host.device.attributes();
    let invalid = ErrorKind::InvalidInput;
    let queue = |entries, vector| CompletionQueue::new(&host.channel, entries, vector);
    assert_fails(queue(0, 0), invalid);
    assert_fails(queue(limits.max_cq_entries + 1, 0), invalid);
    assert_fails(queue(1, limits.completion_vectors), invalid);
    assert!(
        queue(100, limits.completion_vectors - 1)
            .unwrap()
            .capacity()
            >= 100
    );

    let too_deep = limits.max_queue_depth + 1;
    let mut too_wide = Capacity::new(1, 1);
    too_wide.send_segments = limits.max_segments + 1;
    for capacity in [
        Capacity::new(too_deep, 1),
        Capacity::new(1, too_deep),
        too_wide,
    ] {
        assert_fails(host.queue_pair(RC, capacity), invalid);
    }
}

#[test]
fn granted_sizes_cover_those_requested() {
    let mut wish = Capacity::new(100, 33);
    (wish.send_segments, wish.recv_segments) = (3, 2);
    let granted = Host::new().queue_pair(RC, wish).unwrap().capacity();
    assert!(
        granted.send_depth >= 100 && granted.recv_depth >= 33,
        "{granted:?}"
    );
    assert!(
        granted.send_segments >= 3 && granted.recv_segments >= 2,
        "{granted:?}"
    );
}

#[test]
fn a_queue_of_another_context_is_refused() {
    let (host, other) = (Host::new(), Host::new());
    let mixed = QueuePair::new(&host.domain, RC, &other.queue, None, Capacity::new(1, 1));
    assert_fails(mixed, ErrorKind::InvalidInput);
}

#[test]
fn remote_writes_need_local_write() {
    let host = Host::new();
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_fails(
            MemoryRegion::allocate(&host.domain, 64, access),
            ErrorKind::InvalidInput,
        );
    }
}

#[test]
fn the_lock_limit_is_explained_where_it_applies() {
    in_own_process(|| {
        setrlimit(Resource::RLIMIT_MEMLOCK, 1 << 20, 1 << 20).unwrap();
        // The limit does not bind root.
        if Uid::effective().is_root() {
            setuid(Uid::from_raw(65534)).unwrap();
        }
        let host = Host::new();
        let region = MemoryRegion::allocate(&host.domain, 2 << 20, Access::LOCAL_WRITE);
        if host.device.attributes().pins_memory {
            let message = assert_fails(region, ErrorKind::OutOfMemory);
            assert!(message.contains("ulimit -l"), "{message}");
        } else {
            assert_eq!(region.unwrap().size(), 2 << 20);
        }
        assert_eq!(pinned_bytes(), 0);
    });
}
