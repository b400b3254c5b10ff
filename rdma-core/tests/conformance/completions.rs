//! Completion queues and their events.

use crate::support::*;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::{thread, time::Duration};

fn await_event(host: &Host) -> u64 {
    when_readable(&host.channel, "a completion event", || {
        host.channel.next_event().unwrap()
    })
}

#[test]
fn arming_gives_one_event_for_the_next_completion() {
    let (client, server) = pair();
    (1..=3).for_each(|id| server.receive(id, &[]));
    server.host.queue.arm().unwrap();
    assert_eq!(server.host.channel.next_event().unwrap(), None);
    client.run(SEND, &[]);
    assert_eq!(await_event(&server.host), server.host.queue.id());
    server.succeeds(1);

    client.run(SEND, &[]);
    server.succeeds(2);
    assert_eq!(server.host.channel.next_event().unwrap(), None);

    server.host.queue.arm().unwrap();
    client.run(SEND, &[]);
    assert_eq!(await_event(&server.host), server.host.queue.id());
    server.succeeds(3);
}

#[test]
fn a_failed_send_wakes_the_channel() {
    let (client, _server) = pair();
    client.host.queue.arm().unwrap();
    client.post(
        1,
        read(RemoteAddress {
            address: 8,
            key: 0x7777_7777,
        }),
        &[client.segment(0, 8)],
    );
    assert_eq!(await_event(&client.host), client.host.queue.id());
    client.fails(1, Status::RemoteAccess);
}

/// Waits as a reactor does: on an edge, with one event taken for each, and never on a timer.
struct Sleeper<'a>(&'a Host, Epoll);

impl<'a> Sleeper<'a> {
    fn new(host: &'a Host) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        epoll.add(&host.channel, interest).unwrap();
        Self(host, epoll)
    }

    fn completion(&self) -> Completion {
        let Self(host, epoll) = self;
        eventually("a completion", || {
            host.try_completion().or_else(|| {
                host.queue.arm().unwrap();
                host.try_completion().or_else(|| {
                    let patience = EpollTimeout::try_from(PATIENCE).unwrap();
                    let edges = epoll.wait(&mut [EpollEvent::empty()], patience);
                    assert_ne!(edges, Ok(0), "a wake-up was lost");
                    host.channel.next_event().unwrap();
                    host.try_completion()
                })
            })
        })
    }
}

#[test]
fn no_completion_is_stranded_between_polling_and_arming() {
    const ROUNDS: u64 = 300;
    let (client, server) = pair();
    let play = |end: &End, serves: bool| {
        let sleeper = Sleeper::new(&end.host);
        let (mut sent, mut received, mut completed) = (0, 0, 0);
        while received < ROUNDS || completed < ROUNDS {
            if sent < ROUNDS && sent < received + u64::from(serves) {
                end.post(0, SEND, &[]);
                sent += 1;
            }
            let completion = sleeper.completion();
            assert_eq!(completion.status, Status::Success);
            if completion.id == 0 {
                completed += 1;
            } else {
                received += 1;
                end.receive(1, &[]);
            }
        }
    };
    client.receive(1, &[]);
    server.receive(1, &[]);
    thread::scope(|scope| {
        scope.spawn(|| play(&server, false));
        play(&client, true);
    });
}

#[test]
fn a_poll_takes_no_more_than_it_has_room_for_and_loses_nothing() {
    let (client, server) = pair();
    for id in 0..120 {
        server.receive(id, &[]);
        client.run(SEND, &[]);
    }
    assert_eq!(server.host.queue.poll(&mut []).unwrap(), 0);
    let mut ids = Vec::new();
    let mut rooms = [3, 100, 1].into_iter().cycle();
    eventually("every completion", || {
        let mut batch = vec![Completion::default(); rooms.next()?];
        let count = server.host.queue.poll(&mut batch).unwrap();
        ids.extend(batch[..count].iter().map(|completion| completion.id));
        (ids.len() >= 120).then_some(())
    });
    assert_eq!(ids, Vec::from_iter(0..120));
}

#[test]
fn two_queues_on_one_channel_are_told_apart_and_destroyed_promptly() {
    let first = Host::new();
    let mut second = first.clone();
    second.queue = CompletionQueue::new(&second.channel, 256, 0).unwrap();
    let busy = Plan::new().connect(&Plan::on(first));
    let quiet = Plan::new().connect(&Plan::on(second));
    for (client, server) in [&busy, &busy, &quiet, &busy, &busy, &busy] {
        server.receive(1, &[]);
        server.host.queue.arm().unwrap();
        client.run(SEND, &[]);
        assert_eq!(await_event(&server.host), server.host.queue.id());
        assert_eq!(server.host.channel.next_event().unwrap(), None);
        server.succeeds(1);
    }
    // An event that nobody reads must not hold up the end either.
    quiet.1.receive(1, &[]);
    quiet.1.host.queue.arm().unwrap();
    quiet.0.run(SEND, &[]);
    assert!(is_readable(&quiet.1.host.channel, PATIENCE));
    let dropping = thread::spawn(|| drop((busy, quiet)));
    eventually("the queues to be destroyed", || {
        dropping.is_finished().then_some(())
    });
}

#[test]
fn an_overrun_is_reported_to_the_context_that_owns_the_queue() {
    let (mut host, bystander) = (Host::new(), device());
    host.queue = CompletionQueue::new(&host.channel, 2, 0).unwrap();
    let overflow = host.queue.capacity() + 2;
    let mut connector = Plan::on(host);
    connector.capacity.send_depth = overflow;
    let mut acceptor = Plan::new();
    acceptor.capacity.recv_depth = overflow;
    let (client, server) = connector.connect(&acceptor);
    (0..overflow).for_each(|id| server.receive(id.into(), &[]));
    let request = SendRequest::new(1, SEND, &[]);
    // The queue pair may fail, and refuse the rest, as soon as the queue overruns.
    let _ = client.post_all(&vec![request; overflow as usize]);
    let overrun = DeviceEvent::CompletionQueueError(client.host.queue.id());
    await_device_event(&client.host.device, overrun);
    while is_readable(&bystander, Duration::ZERO) {
        assert_ne!(bystander.next_event().unwrap(), Some(overrun));
    }
}
