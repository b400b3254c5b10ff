//! The interleavings of the driver's and the queue's own code with a device and with other tasks.
//! A lost wake-up leaves a thread waiting, which loom reports as a deadlock.
//!
//! `.ci/run loom` runs them. Set `LOOM_MAX_PREEMPTIONS=2` to look deeper at the models with three
//! threads.
#![allow(
    dead_code,
    clippy::duplicate_mod,
    reason = "two files are compiled again, whole"
)]

#[path = "../driver.rs"]
mod driver;
mod imports;
#[path = "../queue.rs"]
mod queue;

mod source {
    use super::imports::{AsyncFd, Handle};

    pub struct Source<T>(pub T);

    pub fn register<T>(_: &Handle, object: T) -> crate::Result<AsyncFd<Source<T>>> {
        Ok(AsyncFd(Source(object)))
    }
}

mod pacing {
    pub(super) use crate::reactor::pacing::{LONGEST_BULK_TURN, Pacer, Spin};
    use std::time::Duration;

    /// Spins for one turn before every sleep, whatever the clock says.
    pub struct SpinPolicy;

    impl SpinPolicy {
        pub fn new(_: Duration) -> Self {
            Self
        }

        pub fn spin_time(&self) -> Duration {
            Duration::ZERO
        }

        pub fn should_spin(&self) -> bool {
            true
        }

        pub fn offer_core(&mut self, _: &Pacer, _: std::time::Instant, _: bool) -> bool {
            true
        }

        pub fn record_spin(&mut self, _: Spin) {}

        pub fn record_sleep(&mut self, _: Duration) {}
    }
}

use super::{AfterUnlock, Slot, slots};
use crate::{Error, WaitMode};
use imports::{Device, Handle, Mutex};
use loom::thread;
use queue::{Handler, SharedCq};
use rdma_core::Completion;
use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

#[derive(Default)]
struct Heard {
    completions: usize,
    resumes: usize,
    failed: bool,
    waiter: Option<Waker>,
}

#[derive(Default)]
struct Owner(Mutex<Heard>);

impl Owner {
    fn hear(&self, after: &mut AfterUnlock, change: impl FnOnce(&mut Heard)) {
        let mut heard = self.0.lock();
        change(&mut heard);
        if let Some(waiter) = heard.waiter.take() {
            after.wake(waiter);
        }
    }

    fn wait_for(&self, condition: impl Fn(&Heard) -> bool) {
        loom::future::block_on(poll_fn(|cx| {
            let mut heard = self.0.lock();
            if condition(&heard) {
                return Poll::Ready(());
            }
            heard.waiter = Some(cx.waker().clone());
            Poll::Pending
        }));
    }
}

impl Handler for Owner {
    fn complete(&self, completions: &[Completion], after: &mut AfterUnlock) -> bool {
        self.hear(after, |heard| heard.completions += completions.len());
        false
    }

    fn resume(&self, _: bool, after: &mut AfterUnlock) -> bool {
        self.hear(after, |heard| heard.resumes += 1);
        false
    }

    fn fail(&self, _: &Error, after: &mut AfterUnlock) {
        self.hear(after, |heard| heard.failed = true);
    }
}

#[derive(Clone)]
struct World {
    device: Device,
    queue: Arc<SharedCq>,
    owner: Arc<Owner>,
    slot: Slot,
}

impl World {
    fn complete(&self, count: usize) {
        self.device.complete(self.slot.request_id(0), count);
    }

    fn beside(&self, work: fn(&Self)) -> thread::JoinHandle<()> {
        let world = self.clone();
        thread::spawn(move || work(&world))
    }
}

/// Runs `scene` beside a driver, which a failure of the queue must then end.
fn check(mode: WaitMode, preemptions: usize, scene: fn(&World)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.max(Some(preemptions));
    model.max_branches = 10_000;
    model.check(move || {
        let (device, runtime) = (Device::default(), Handle::default());
        let queue = Arc::new(SharedCq::new(device.clone()));
        let (slot, owner) = (queue.claim().unwrap(), Arc::new(Owner::default()));
        queue.attach(slot, owner.clone());
        driver::spawn(
            &runtime,
            device.clone(),
            queue.clone(),
            mode,
            Duration::ZERO,
        )
        .unwrap();
        let world = World {
            device,
            queue,
            owner,
            slot,
        };
        scene(&world);
        world.queue.fail(Error::runtime_gone());
        runtime.join();
    });
}

fn two_completions_in_turn(world: &World) {
    for count in 1..=2 {
        world.complete(1);
        world.owner.wait_for(|heard| heard.completions == count);
    }
}

#[test]
fn no_completion_is_slept_through() {
    check(WaitMode::Events, 3, two_completions_in_turn);
}

#[test]
fn no_completion_is_lost_between_spinning_and_sleeping() {
    check(WaitMode::Adaptive, 1, two_completions_in_turn);
}

#[test]
fn a_helping_task_leaves_nothing_unattended() {
    check(WaitMode::Events, 1, |world| {
        let device = world.beside(|world| world.complete(2 * queue::BATCH + 1));
        world.queue.help(false);
        world
            .owner
            .wait_for(|heard| heard.completions == 2 * queue::BATCH + 1);
        device.join().unwrap();
    });
}

#[test]
fn all_deferred_work_is_resumed() {
    check(WaitMode::Events, 1, |world| {
        let other = world.beside(|world| world.queue.defer(world.slot));
        world.queue.defer(world.slot);
        world.owner.wait_for(|heard| heard.resumes == 2);
        other.join().unwrap();
    });
}

#[test]
fn deferred_work_and_a_completion_do_not_hide_each_other() {
    check(WaitMode::Events, 1, |world| {
        let device = world.beside(|world| world.complete(1));
        world.queue.defer(world.slot);
        world
            .owner
            .wait_for(|heard| heard.resumes == 1 && heard.completions == 1);
        device.join().unwrap();
    });
}

#[test]
fn an_owner_that_arrives_during_a_failure_hears_of_it() {
    check(WaitMode::Events, 1, |world| {
        let failing = world.beside(|world| world.queue.fail(Error::runtime_gone()));
        let (slot, late) = (world.queue.claim().unwrap(), Arc::new(Owner::default()));
        world.queue.attach(slot, late.clone());
        late.wait_for(|heard| heard.failed);
        failing.join().unwrap();
    });
}
