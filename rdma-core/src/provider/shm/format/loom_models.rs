//! Every interleaving of the own code of rings, doorbells and leases, on loom's atomics.
//!
//! `.ci/run loom` runs them.

use super::{
    doorbell::{Doorbell, Parking},
    lease::{Lease, LeaseTable},
    ring::{Consumer, Head, LINE, Producer, Tail},
    sync::{AtomicU64, fence},
};
use loom::{cell::UnsafeCell, sync::Arc, thread};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const LINES: usize = 3;
const SLOT: usize = 70;

/// A ring with one value a line. loom fails any access to a line that races with another.
struct Shared {
    tail: Tail,
    head: Head,
    lines: [UnsafeCell<usize>; LINES],
    parking: Parking,
    doorbell: Doorbell,
}

impl Shared {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            tail: Tail::default(),
            head: Head::default(),
            lines: Default::default(),
            parking: Parking::default(),
            doorbell: Doorbell::new(),
        })
    }

    fn push(&self, producer: &mut Producer, value: usize) -> bool {
        let space = producer.reserve(LINE, &self.tail, &self.head).unwrap();
        if !space.is_empty() {
            // SAFETY: loom checks it.
            self.lines[space.start / LINE].with_mut(|line| unsafe { *line = value });
            producer.advance(LINE);
            producer.publish(&self.tail);
        }
        !space.is_empty()
    }

    fn pop(&self, consumer: &mut Consumer) -> Option<usize> {
        consumer.refresh(&self.tail).unwrap();
        let bytes = Some(consumer.peek(LINE)).filter(|bytes| !bytes.is_empty())?;
        // SAFETY: loom checks it.
        let value = self.lines[bytes.start / LINE].with(|line| unsafe { *line });
        consumer.advance(LINE);
        consumer.publish(&self.head);
        Some(value)
    }

    /// Sends one message, and says whether it woke the receiver.
    fn send(&self) -> bool {
        assert!(self.push(&mut Producer::new(LINES * LINE), 1));
        fence(SeqCst);
        self.doorbell.mark(&self.parking, SLOT);
        self.doorbell.claim_wake_up()
    }
}

/// A completion queue with one queue pair.
struct Poller {
    shared: Arc<Shared>,
    consumer: Consumer,
    watched: bool,
    received: bool,
}

impl Poller {
    fn new(watched: bool) -> Self {
        let shared = Shared::new();
        if watched {
            shared.parking.unpark();
        }
        Self {
            shared,
            consumer: Consumer::new(LINES * LINE),
            watched,
            received: false,
        }
    }

    fn spawn_sender(&self) -> thread::JoinHandle<bool> {
        let shared = self.shared.clone();
        thread::spawn(move || shared.send())
    }

    fn poll(&mut self) {
        self.shared.doorbell.answer(|slot| {
            assert_eq!(slot, SLOT);
            self.shared.parking.unpark();
            self.watched = true;
        });
        if self.watched {
            self.received |= self.shared.pop(&mut self.consumer).is_some();
        }
    }

    fn park(&mut self) {
        self.shared.parking.park();
        self.watched = false;
        self.received |= self.shared.pop(&mut self.consumer).is_some();
    }
}

#[test]
fn a_ring_keeps_order_through_wrapping_and_restarting() {
    const MESSAGES: usize = LINES + 1;
    for restarting in [false, true] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let shared = Shared::new();
            let sender = shared.clone();
            let sender = thread::spawn(move || {
                let mut producer = Producer::new(LINES * LINE);
                let accepted = (1..=MESSAGES).take_while(|value| {
                    if restarting {
                        producer.restart(&sender.tail, &sender.head).unwrap();
                    }
                    sender.push(&mut producer, *value)
                });
                accepted.collect::<Vec<_>>()
            });
            let mut consumer = Consumer::new(LINES * LINE);
            let mut received: Vec<_> = (0..3).filter_map(|_| shared.pop(&mut consumer)).collect();
            let sent = sender.join().unwrap();
            received.extend(std::iter::from_fn(|| shared.pop(&mut consumer)));
            assert!(sent.len() >= LINES);
            assert_eq!(received, sent);
        });
    }
}

#[test]
fn a_receiver_that_arms_and_polls_again_sees_the_message_or_is_woken() {
    for watched in [false, true] {
        loom::model(move || {
            let mut poller = Poller::new(watched);
            let sender = poller.spawn_sender();
            poller.poll();
            poller.shared.doorbell.arm();
            poller.poll();
            let woken = sender.join().unwrap();
            assert!(poller.received || woken, "asleep with a message waiting");
            poller.poll();
            assert!(poller.received, "woken, but the poll found nothing");
        });
    }
}

#[test]
#[should_panic = "asleep with a message waiting"]
fn a_receiver_that_sleeps_straight_after_arming_can_miss_it() {
    loom::model(|| {
        let mut poller = Poller::new(true);
        let sender = poller.spawn_sender();
        poller.poll();
        poller.shared.doorbell.arm();
        let woken = sender.join().unwrap();
        assert!(poller.received || woken, "asleep with a message waiting");
    });
}

#[test]
fn a_message_that_races_with_parking_is_found() {
    loom::model(|| {
        let mut poller = Poller::new(true);
        let sender = poller.spawn_sender();
        poller.park();
        poller.shared.doorbell.arm();
        poller.poll();
        let woken = sender.join().unwrap();
        assert!(poller.received || woken, "asleep with a message waiting");
        poller.poll();
        assert!(poller.received, "the ring stayed parked");
    });
}

#[test]
fn a_read_that_passes_its_check_has_nothing_from_after_the_revocation() {
    loom::model(|| {
        let shared = Arc::new((LeaseTable::default(), AtomicU64::new(1)));
        let nth = |serial: u64| Lease {
            serial,
            key: 4 + serial as u32,
            start: 100 * serial,
            length: 8 * serial,
            ..Lease::default()
        };
        let lease = shared.0.publish(nth(1)).unwrap();
        let owner = shared.clone();
        let owner = thread::spawn(move || {
            owner.0.revoke(&lease);
            owner.1.store(2, Relaxed);
            owner.0.publish(nth(2)).unwrap();
        });
        if let Some(found) = shared.0.find(5) {
            assert_eq!(found, lease);
            let word = shared.1.load(Relaxed);
            assert!(word == 1 || !shared.0.holds(&found));
        }
        owner.join().unwrap();
    });
}
