//! Moves a driver off a worker that one task keeps for long.
//!
//! A task that has yielded waits where no other worker can steal it. A driver yields with its queue
//! unarmed, so one long poll of a user's task would stop every connection on that queue. A wake-up
//! from another thread lets any worker take the driver. That thread runs only while drivers yield.

use parking_lot::Mutex;
use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::Duration,
};
use tokio::runtime::{Handle, RuntimeFlavor};

/// Each round takes a core from somebody, so they are frequent only while they find something.
const ROUND: Duration = Duration::from_millis(8);
const ALERT_ROUND: Duration = Duration::from_micros(500);
const ALERT_ROUNDS: u32 = 1000;
/// A driver that has not yielded for so many rounds is no longer watched.
const IDLE_ROUNDS: u32 = 16;

static PATROL: Mutex<Patrol> = Mutex::new(Patrol {
    watches: Vec::new(),
    has_thread: false,
});

struct Patrol {
    watches: Vec<Watch>,
    has_thread: bool,
}

struct Task {
    /// Odd while it has yielded.
    steps: AtomicU64,
    is_watched: AtomicBool,
    waker: Waker,
}

struct Watch {
    task: Arc<Task>,
    steps: u64,
    idle_rounds: u32,
}

/// A task's way to yield. A single thread has no other worker to move it to.
pub(super) struct Watched(Option<Arc<Task>>);

impl Watched {
    /// For the task that awaits it.
    pub async fn new() -> Self {
        let has_workers = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
        let task = Task {
            steps: AtomicU64::new(0),
            is_watched: AtomicBool::new(false),
            waker: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
        };
        Self(has_workers.then(|| Arc::new(task)))
    }

    pub async fn yield_now(&self) {
        if let Some(task) = &self.0 {
            task.step();
            if !task.is_watched.load(Relaxed) {
                watch(task);
            }
        }
        tokio::task::yield_now().await;
        self.0.as_deref().inspect(|task| task.step());
    }
}

/// A task that is cancelled while it has yielded must not count as held up for ever.
impl Drop for Watched {
    fn drop(&mut self) {
        (self.0.as_ref()).inspect(|task| task.steps.store(0, Relaxed));
    }
}

impl Task {
    fn step(&self) {
        self.steps.store(self.steps.load(Relaxed) + 1, Relaxed);
    }
}

#[cold]
fn watch(task: &Arc<Task>) {
    task.is_watched.store(true, Relaxed);
    let mut patrol = PATROL.lock();
    if !patrol.has_thread {
        let thread = std::thread::Builder::new().name("rdma-watchdog".into());
        patrol.has_thread = (thread.spawn(do_rounds))
            .inspect_err(
                |error| tracing::warn!(%error, "a long task can hold up other connections"),
            )
            .is_ok();
    }
    patrol.watches.push(Watch {
        task: task.clone(),
        steps: 0,
        idle_rounds: 0,
    });
}

fn do_rounds() {
    let mut alert_rounds = 0_u32;
    loop {
        std::thread::sleep(if alert_rounds > 0 { ALERT_ROUND } else { ROUND });
        alert_rounds = alert_rounds.saturating_sub(1);
        let mut patrol = PATROL.lock();
        if patrol.watches.is_empty() {
            patrol.has_thread = false;
            return;
        }
        patrol.watches.retain_mut(|watch| {
            let steps = watch.task.steps.load(Relaxed);
            if std::mem::replace(&mut watch.steps, steps) != steps {
                watch.idle_rounds = 0;
            } else if steps.is_multiple_of(2) {
                watch.idle_rounds += 1;
            } else {
                watch.task.waker.wake_by_ref();
                alert_rounds = ALERT_ROUNDS;
            }
            let is_busy = watch.idle_rounds < IDLE_ROUNDS;
            if !is_busy {
                watch.task.is_watched.store(false, Relaxed);
            }
            is_busy
        });
    }
}
