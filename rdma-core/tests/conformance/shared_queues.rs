//! Shared receive queues.

use crate::support::*;

/// A host whose queue pairs share 8 posted receives of 8 bytes each.
struct Pool {
    plan: Plan,
    queue: SharedReceiveQueue,
    memory: MemoryRegion,
}

impl Pool {
    fn new() -> Self {
        let mut host = Host::new();
        let queue = SharedReceiveQueue::new(&host.domain, 8, 1);
        let (queue, memory) = (queue.unwrap(), host.region(64, Access::LOCAL_WRITE));
        host.shared = Some(queue.clone());
        let pool = Self {
            plan: Plan::on(host),
            queue,
            memory,
        };
        (0..8).for_each(|id| pool.post(id).unwrap());
        pool
    }

    fn post(&self, id: u64) -> Result<(), PostError> {
        let segments = &[self.memory.segment(id as usize * 8, 8).unwrap()];
        // SAFETY: the memory is dropped after the queue, and read only after a completion.
        unsafe { self.queue.post_receive(&[ReceiveRequest { id, segments }]) }
    }

    fn connect(&self) -> (End, End) {
        Plan::new().connect(&self.plan)
    }

    /// Sends a message, and says which receive took it.
    fn deliver(&self, (client, server): &(End, End), message: &[u8]) -> u64 {
        client.run(SEND, &[client.fill(0, message)]);
        let got = self.plan.host.completion();
        assert_eq!(
            (got.status, got.queue_pair),
            (Status::Success, server.queue_pair.number())
        );
        assert_eq!(
            contents(&self.memory, got.id as usize * 8, got.length as usize),
            message
        );
        got.id
    }
}

#[test]
fn shared_queues_exist_where_the_device_says_so() {
    let host = Host::new();
    let claimed = host.device.attributes().max_srq_depth > 0;
    assert_supported(SharedReceiveQueue::new(&host.domain, 8, 1), claimed);
}

#[test]
fn connections_take_turns_at_the_shared_receives() {
    let pool = Pool::new();
    let connections = [pool.connect(), pool.connect()];
    for turn in 0..20 {
        let id = pool.deliver(&connections[turn % 2], &pattern(turn as u64, 8));
        assert_eq!(id as usize, turn % 8);
        pool.post(id).unwrap();
    }
}

#[test]
fn a_queue_pair_on_a_shared_queue_takes_no_receives_of_its_own() {
    let pool = Pool::new();
    let (_client, server) = pool.connect();
    let request = ReceiveRequest {
        id: 1,
        segments: &[server.segment(0, 8)],
    };
    assert_refused(server.receive_all(&[request]), ErrorKind::InvalidInput);
}

#[test]
fn the_granted_depth_is_what_fits() {
    let pool = Pool::new();
    (8..pool.queue.depth()).for_each(|_| pool.post(0).unwrap());
    assert_refused(pool.post(0), ErrorKind::OutOfMemory);
}

#[test]
fn the_limit_fires_once_for_each_arming() {
    let pool = Pool::new();
    let (connection, device) = (pool.connect(), &pool.plan.host.device);
    let reached = DeviceEvent::SharedQueueLimitReached(pool.queue.id());
    let deliver = |count| (0..count).for_each(|_| _ = pool.deliver(&connection, b"x"));
    let assert_quiet = || {
        let mut events = std::iter::from_fn(|| device.next_event().unwrap());
        assert!(events.all(|event| event != reached));
    };
    assert_fails(
        pool.queue.arm_limit(pool.queue.depth() + 1),
        ErrorKind::InvalidInput,
    );
    pool.queue.arm_limit(6).unwrap();
    deliver(1);
    assert_quiet();
    deliver(2);
    await_device_event(device, reached);
    deliver(1);
    assert_quiet();
    pool.queue.arm_limit(3).unwrap();
    deliver(2);
    await_device_event(device, reached);
}

#[test]
fn closing_a_queue_pair_leaves_the_shared_receives_to_the_others() {
    let pool = Pool::new();
    let (survivor, device) = (pool.connect(), &pool.plan.host.device);
    for id in 0..4 {
        let closing = pool.connect();
        assert_eq!(pool.deliver(&closing, b"closing"), id);
        let queue_pair = closing.1.queue_pair;
        queue_pair.set_error().unwrap();
        // Soft-iWARP never raises this event.
        if !is_iwarp(device) {
            await_device_event(device, DeviceEvent::LastReceiveReached(queue_pair.number()));
        }
        queue_pair.destroy().unwrap();
    }
    (4..8).for_each(|id| assert_eq!(pool.deliver(&survivor, b"survivor"), id));
}

#[test]
fn a_shared_queue_is_destroyed_only_after_its_queue_pairs() {
    let pool = Pool::new();
    let queue_pair = pool.plan.host.queue_pair(RC, Capacity::new(1, 0)).unwrap();
    drop(pool.plan);
    assert_fails(pool.queue.clone().destroy(), ErrorKind::ResourceBusy);
    drop(queue_pair);
    pool.queue.destroy().unwrap();
}
