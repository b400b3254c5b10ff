//! Objects dropped in any order and at any step.

use crate::support::*;
use std::any::Any;

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Runs a handshake for `steps` steps, and hands over every object by itself.
fn partial_handshake(steps: usize) -> Vec<Box<dyn Any>> {
    let (connector, acceptor) = (Plan::new(), Plan::new());
    let listener = acceptor.listen();
    let client = connector.approach(None, listener.address());
    client.receive(1, &[]);
    client.host.queue.arm().unwrap();
    if steps >= 1 {
        connector.request(&client).unwrap();
        assert!(is_readable(&listener.channel, PATIENCE));
    }
    let server = (steps >= 2).then(|| acceptor.prepare(listener.request().0));
    if let (Some(server), 3..) = (&server, steps) {
        acceptor.accept(server).unwrap();
    }
    if steps >= 4 {
        connector.establish(&client);
    }
    // An iWARP id cannot go while its request is unanswered, so the listener's side goes first.
    let mut objects: Vec<Box<dyn Any>> = vec![Box::new(listener)];
    for end in server.into_iter().chain([client]) {
        let (Managed { id, channel }, host) = (end.managed.unwrap(), end.host);
        objects.extend::<[Box<dyn Any>; 8]>([
            Box::new(id),
            Box::new(channel),
            Box::new(end.queue_pair),
            Box::new(end.memory),
            Box::new(host.queue),
            Box::new(host.channel),
            Box::new(host.domain),
            Box::new(host.device),
        ]);
    }
    objects
}

#[test]
fn abandoning_a_handshake_at_any_step_in_any_order_leaks_nothing() {
    in_own_process(|| {
        // The libraries keep some descriptors for good.
        let _warm = pair();
        drop(partial_handshake(4));
        let (descriptors, pinned) = (open_descriptors(), pinned_bytes());
        for round in 0..25 {
            let (steps, stride) = (round % 5, round / 5 * 3 + 1);
            let mut objects = partial_handshake(steps);
            if let 1 | 2 = steps {
                objects.drain(..steps);
            }
            let mut position = 0;
            while !objects.is_empty() {
                position = (position + stride) % objects.len();
                objects.remove(position);
            }
        }
        assert_eq!(pinned_bytes(), pinned);
        eventually("descriptors to close", || {
            (open_descriptors() <= descriptors).then_some(())
        });
    });
}

#[test]
fn a_queue_pair_can_be_stopped_in_any_state() {
    let end = Host::new().end(RC, Capacity::new(1, 1));
    end.queue_pair.set_error().unwrap();
    let end = Host::new().end(RC, Capacity::new(1, 1));
    end.queue_pair.initialize(1, 0).unwrap();
    end.receive(1, &[end.segment(0, 8)]);
    end.queue_pair.set_error().unwrap();
    end.fails(1, Status::Flushed);
    end.queue_pair.set_error().unwrap();
}

#[test]
fn a_connection_outlives_its_listener_and_the_handles_of_its_parents() {
    let (client, server) = pair();
    let End {
        queue_pair,
        managed,
        memory,
        host,
    } = server;
    let (id, queue) = (managed.map(|managed| managed.id), host.queue.clone());
    drop(host);
    let segments = &[memory.segment(0, 8).unwrap()];
    // SAFETY: the memory is read, and dropped, only after the completion.
    unsafe { queue_pair.post_receive(&[ReceiveRequest { id: 1, segments }]) }.unwrap();
    client.run(SEND, &[client.fill(0, b"orphaned")]);
    let mut completion = [Completion::default()];
    eventually("the message", || {
        (queue.poll(&mut completion).unwrap() == 1).then_some(())
    });
    assert_eq!(contents(&memory, 0, 8), b"orphaned");
    drop(id);
}

#[test]
fn a_destroyed_queue_pair_writes_no_more_memory() {
    let (client, server) = pair();
    server.fill(0, &[0xaa; MEMORY]);
    (0..16).for_each(|id| client.post(id, read(server.remote(0)), &[client.segment(0, MEMORY)]));
    client.queue_pair.destroy().unwrap();
    client.memory.copy_in(0, &[0x55; MEMORY]).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!(contents(&client.memory, 0, MEMORY) == [0x55; MEMORY]);
}
