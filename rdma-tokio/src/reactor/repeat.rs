//! Chores that run now and then, for as long as their owner lives.

use std::{sync::Arc, time::Duration};
use tokio::{runtime::Handle, task::spawn_blocking, time::sleep};
use tokio_util::sync::CancellationToken;

/// Ends its owner's chores.
#[derive(Default)]
pub(crate) struct Dropped(CancellationToken);

impl Drop for Dropped {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Runs `chore` on a blocking thread after each `interval` at which it `is_due`, or after which it
/// has asked to be run again by returning true.
pub(crate) fn repeat<T: Send + Sync + 'static>(
    runtime: &Handle,
    owner: &Arc<T>,
    dropped: &Dropped,
    interval: Duration,
    is_due: fn(&T) -> bool,
    mut chore: impl FnMut(&T) -> bool + Send + 'static,
) {
    let (owner, mut again) = (Arc::downgrade(owner), false);
    runtime.spawn(dropped.0.clone().run_until_cancelled_owned(async move {
        loop {
            sleep(interval).await;
            let Some(owner) = owner.upgrade().filter(|owner| again || is_due(owner)) else {
                continue;
            };
            match spawn_blocking(move || (chore(&owner), chore)).await {
                Ok(outcome) => (again, chore) = outcome,
                Err(_) => return,
            }
        }
    }));
}
