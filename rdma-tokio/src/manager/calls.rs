//! Has an endpoint's connects to one address take turns. Thousands at once would overflow the
//! listener's backlog, and each refusal costs a queue pair.

use parking_lot::Mutex;
use std::{
    collections::HashMap,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::{sync::Semaphore, time::timeout};

const CONCURRENT_CALLS: usize = 128;
/// A listener may hold requests until more have come.
const LONGEST_TURN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Calls(Mutex<HashMap<SocketAddr, Weak<Semaphore>>>);

impl Calls {
    pub async fn in_turn<T>(&self, destination: SocketAddr, call: impl Future<Output = T>) -> T {
        let (line, mut call) = (self.line_to(destination), pin!(call));
        let turn = line.acquire().await;
        if let Ok(outcome) = timeout(LONGEST_TURN, &mut call).await {
            return outcome;
        }
        drop(turn);
        call.await
    }

    fn line_to(&self, destination: SocketAddr) -> Arc<Semaphore> {
        let mut lines = self.0.lock();
        if let Some(line) = lines.get(&destination).and_then(Weak::upgrade) {
            return line;
        }
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| line.strong_count() > 0);
        }
        let line = Arc::new(Semaphore::new(CONCURRENT_CALLS));
        lines.insert(destination, Arc::downgrade(&line));
        line
    }
}
