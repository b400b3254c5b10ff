//! Traffic that fills, wraps, parks and empties the rings.

use crate::*;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::thread;

/// Several times the size of a ring.
const LARGE: usize = (5 << 20) + 13;

/// Both ends are in this process, and would otherwise copy directly.
fn plain_pair() -> (TestDevice, End, End) {
    pair_on(Profile::new(), |plan| plan.link.direct = false)
}

fn large(end: &End, seed: u64) -> (MemoryRegion, [Segment; 1]) {
    let region = end.host.region(LARGE, Access::all());
    region.copy_in(0, &pattern(seed, LARGE)).unwrap();
    let segments = [region.segment(0, LARGE as u32).unwrap()];
    (region, segments)
}

#[test]
fn a_large_send_flows_while_either_program_calls_nothing() {
    let (_device, client, server) = plain_pair();
    let ((_source, message), (sink, room)) = (large(&client, 1), large(&server, 2));
    server.receive(1, &room);
    client.run(SEND, &message);
    server.succeeds(1);
    assert!(contents(&sink, 0, LARGE) == pattern(1, LARGE));

    server.receive(2, &room);
    client.post(3, SEND, &message);
    server.succeeds(2);
    client.succeeds(3);
}

#[test]
fn large_reads_in_both_directions_do_not_block_each_other() {
    let (_device, client, server) = plain_pair();
    let ends = [&client, &server];
    let sources = [large(&client, 1), large(&server, 2)];
    let sinks = [large(&client, 3), large(&server, 4)];
    for side in 0..2 {
        for id in 0..2 {
            let source = remote(&sources[1 - side].0, 0);
            ends[side].post(id, read(source), &sinks[side].1);
        }
    }
    for side in 0..2 {
        ends[side].succeeds(0);
        ends[side].succeeds(1);
        assert!(contents(&sinks[side].0, 0, LARGE) == pattern(2 - side as u64, LARGE));
    }
}

#[test]
fn one_sided_operations_go_on_when_the_target_stops_polling() {
    let (_device, client, server) = plain_pair();
    let add = Operation::FetchAdd {
        target: server.remote(0),
        addend: 1,
    };
    for round in 1..=10_u64 {
        for _ in 0..100 {
            client.post(1, add, &[client.segment(0, 8)]);
            while client.host.try_completion().is_none() {
                assert!(server.host.try_completion().is_none());
                thread::yield_now();
            }
        }
        client.run(add, &[client.segment(0, 8)]);
        assert_eq!(server.bytes(0, 8), (round * 101).to_ne_bytes());
    }
}

#[test]
fn a_parked_ring_is_noticed_by_the_very_next_poll() {
    let (_device, client, server) = plain_pair();
    for id in 0..3 {
        server.receive(id, &[]);
        (0..5000).for_each(|_| assert!(server.host.try_completion().is_none()));
        client.run(SEND, &[]);
        assert_eq!(server.host.try_completion().unwrap().id, id);
    }
}

type ReadEvent = fn(&CompletionChannel) -> rdma_core::Result<Option<u64>>;

/// Waits as an edge-triggered runtime does: it reads one event for each edge.
fn next_completion(host: &Host, edges: &Epoll, read_event: ReadEvent) -> Completion {
    loop {
        if let Some(completion) = host.try_completion() {
            return completion;
        }
        host.queue.arm().unwrap();
        if let Some(completion) = host.try_completion() {
            return completion;
        }
        let patience = EpollTimeout::try_from(PATIENCE).unwrap();
        let woken = edges.wait(&mut [EpollEvent::empty()], patience);
        assert_ne!(woken, Ok(0), "a wake-up was lost");
        read_event(&host.channel).unwrap();
    }
}

#[test]
fn sleepers_lose_no_wake_up_and_no_byte_over_messages_of_every_size() {
    sleep_between_messages(CompletionChannel::next_event);
}

#[test]
fn sleepers_that_leave_the_descriptor_readable_lose_no_wake_up() {
    sleep_between_messages(CompletionChannel::next_edge);
}

fn sleep_between_messages(read_event: ReadEvent) {
    const MESSAGES: u64 = 3000;
    const SLOT: usize = 80_000;
    let length = |index: u64| 1 + (index * 7919) as usize % [64, 5000, SLOT][index as usize % 3];
    let run = |end: &End, sends: bool| {
        let edges = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        edges.add(&end.host.channel, interest).unwrap();
        let bytes = pattern(0, SLOT + 251);
        for index in 0..MESSAGES {
            let message = &bytes[index as usize % 251..][..length(index)];
            match sends {
                true => end.post(index, SEND, &[end.fill(0, message)]),
                false => end.receive(index, &[end.segment(0, SLOT)]),
            }
            let completion = next_completion(&end.host, &edges, read_event);
            assert_eq!((completion.id, completion.status), (index, Status::Success));
            assert!(sends || end.bytes(0, completion.length as usize) == message);
        }
    };
    let (_device, client, server) = plain_pair();
    thread::scope(|scope| {
        scope.spawn(|| run(&client, true));
        run(&server, false);
    });
}

#[test]
fn inline_data_that_has_to_wait_is_copied_during_the_post() {
    let (_device, client, server) = pair_on(Profile::new(), |plan| plan.capacity.inline = 256);
    let segments = [client.fill(0, &pattern(1, 256))];
    let mut request = SendRequest::new(1, SEND, &segments);
    request.inline = true;
    client.post_all(&[request]).unwrap();
    client.fill(0, &[0; 256]);
    server.receive(2, &[server.segment(0, 256)]);
    server.succeeds(2);
    assert_eq!(server.bytes(0, 256), pattern(1, 256));
}

#[test]
fn inline_data_under_the_source_key_may_outgrow_the_ring() {
    let (_device, client, server) = plain_pair();
    let (mut bytes, (sink, room)) = (pattern(1, LARGE), large(&server, 2));
    server.receive(2, &room);
    let segments = [Segment {
        address: bytes.as_ptr().expose_provenance() as u64,
        length: LARGE as u32,
        key: client.host.device.attributes().source_key.unwrap(),
    }];
    let mut request = SendRequest::new(1, SEND, &segments);
    request.inline = true;
    client.post_all(&[request]).unwrap();
    std::hint::black_box(&mut bytes).fill(0);
    server.succeeds(2);
    assert!(contents(&sink, 0, LARGE) == pattern(1, LARGE));
}

#[test]
fn a_send_that_completed_is_delivered_ahead_of_the_flush() {
    let (_device, client, server) = plain_pair();
    (1..=2).for_each(|id| server.receive(id, &[]));
    client.run(SEND, &[]);
    server.queue_pair.set_error().unwrap();
    server.succeeds(1);
    server.fails(2, Status::Flushed);
}

#[test]
fn an_idle_connection_gives_back_the_pages_that_traffic_touched() {
    in_own_process(|| {
        let (_device, client, server) = plain_pair();
        client.exchange(&server, 8);
        server.exchange(&client, 8);
        let (idle, _) = shared_memory();
        for _ in 0..2 {
            let ((_source, source), (target, _)) = (large(&client, 1), large(&server, 2));
            client.run(write(remote(&target, 0)), &source);
            assert!(contents(&target, 0, LARGE) == pattern(1, LARGE));
            client.run(read(remote(&target, 0)), &source);
            eventually("idle size", || (shared_memory().0 <= idle).then_some(()));
        }
    });
}
