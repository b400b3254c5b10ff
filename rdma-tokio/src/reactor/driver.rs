//! The task that owns one completion channel. It alone arms the queue, sleeps and spins.

use super::{
    SharedCq,
    imports::{AsyncFd, CompletionChannel, CompletionQueue, Handle, Watched},
    pacing::{LONGEST_BULK_TURN, Spin, SpinPolicy},
    source::{self, Source},
};
use crate::{Error, Result, WaitMode};
use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

pub(super) fn spawn(
    runtime: &Handle,
    channel: CompletionChannel,
    queue: Arc<SharedCq>,
    mode: WaitMode,
    spin_time: Duration,
) -> Result<()> {
    let channel = source::register(runtime, channel)?;
    let (completions, running) = (queue.completion_queue()?, Running(queue.clone()));
    let policy = SpinPolicy::new(spin_time);
    runtime.spawn(async move {
        let _running = running;
        let mut driver = Driver {
            queue,
            completions,
            channel,
            armed: false,
            task: Watched::new().await,
        };
        let Err(error) = match mode {
            WaitMode::Events => driver.run_on_events().await,
            WaitMode::Poll => driver.run_polling().await,
            WaitMode::Adaptive => driver.run_adaptively(policy).await,
        };
        driver.queue.fail(error);
    });
    Ok(())
}

type Forever = Result<std::convert::Infallible>;

struct Driver {
    queue: Arc<SharedCq>,
    completions: CompletionQueue,
    channel: AsyncFd<Source<CompletionChannel>>,
    /// An event has been asked for and not yet read.
    armed: bool,
    task: Watched,
}

impl Driver {
    async fn run_on_events(&mut self) -> Forever {
        loop {
            self.arm_and_drain().await?;
            self.sleep().await?;
        }
    }

    async fn run_polling(&mut self) -> Forever {
        loop {
            self.take_turn().await?;
        }
    }

    async fn run_adaptively(&mut self, mut policy: SpinPolicy) -> Forever {
        loop {
            while policy.should_spin() {
                let spin = self.spin(&mut policy).await?;
                policy.record_spin(spin);
                if spin != Spin::PaidOff {
                    break;
                }
            }
            self.arm_and_drain().await?;
            let asleep = Instant::now();
            if self.sleep().await? {
                policy.record_sleep(asleep.elapsed());
            }
        }
    }

    /// Polls until a completion comes, and offers the core to other threads in between.
    async fn spin(&mut self, policy: &mut SpinPolicy) -> Result<Spin> {
        let (started, seen) = (Instant::now(), self.queue.completions());
        let mut is_in_vain = false;
        loop {
            if !policy.offer_core(self.queue.pacer(), started, is_in_vain) {
                return Ok(Spin::Displaced);
            }
            self.take_turn().await?;
            if self.queue.completions() != seen {
                return Ok(Spin::PaidOff);
            }
            if started.elapsed() >= policy.spin_time() {
                return Ok(Spin::Wasted);
            }
            is_in_vain = true;
        }
    }

    /// Polls until there is work for another task, or for a short while, and then lets others run.
    async fn take_turn(&mut self) -> Result<()> {
        let pacer = self.queue.pacer();
        let polls = match self.attend()? {
            true => 1,
            false => pacer.polls_in_turn(),
        };
        let mut bulk_since = None;
        for _ in 0..polls {
            let polled = self.queue.poll();
            let has_had_enough = polled.was_long
                && bulk_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_BULK_TURN;
            if polled.woke || polled.more || has_had_enough {
                break;
            }
            std::hint::spin_loop();
        }
        // A task that was woken here waits in this worker's LIFO slot until the driver yields. The
        // driver is sure to come back after it, so the task can do the spinning meanwhile.
        pacer.lend_spin();
        self.task.yield_now().await;
        pacer.end_loan();
        Ok(())
    }

    // ANCHOR: drain
    /// Arming covers only later completions, so the queue is emptied after it.
    async fn arm_and_drain(&mut self) -> Result<()> {
        let mut has_worked = self.attend()?;
        if !self.armed {
            self.completions.arm()?;
            self.armed = true;
        }
        while self.queue.poll().more || has_worked {
            self.task.yield_now().await;
            has_worked = self.attend()?;
        }
        Ok(())
    }
    // ANCHOR_END: drain

    /// Does deferred work, and says whether that has taken long enough to let others run.
    fn attend(&self) -> Result<bool> {
        let was_long = self.queue.resume_deferred();
        self.queue.failure().cloned().map_or(Ok(was_long), Err)
    }

    /// Says whether it was a completion event that ended the sleep.
    async fn sleep(&mut self) -> Result<bool> {
        poll_fn(|cx| match self.poll_event(cx) {
            Poll::Pending if self.queue.needs_driver(cx.waker()) => Poll::Ready(Ok(false)),
            event => event.map_ok(|()| true),
        })
        .await
    }

    // ANCHOR: event
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            let ready = ready!(self.channel.poll_read_ready(cx));
            // One arming gives one event, so none is left behind by the read below.
            ready.map_err(|_| Error::runtime_gone())?.clear_ready();
            if self.channel.get_ref().0.next_edge()?.is_some() {
                self.armed = false;
                self.queue.count_wakeup();
                return Poll::Ready(Ok(()));
            }
        }
    }
    // ANCHOR_END: event
}

/// Fails the queue if the runtime drops its driver, even before the first poll.
struct Running(Arc<SharedCq>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.fail(Error::runtime_gone());
    }
}
