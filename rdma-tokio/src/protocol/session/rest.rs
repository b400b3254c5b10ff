//! Giving back what a burst has left behind.
//!
//! Only a frame of the peer's empties a receive. Any peer answers pings with one, and its receive
//! is then replaced by a small one. A peer that takes recalls also spends its data credits on empty
//! frames, whose receives are not replaced.

use super::Session;
use crate::protocol::Fault;

impl<H> Session<H> {
    /// Whether the peer gives data credits back.
    pub fn can_recall(&self) -> bool {
        self.takes_recalls
    }

    /// Starts to replace all receives by small ones, and as few as the peer allows.
    pub fn shrink_window(&mut self) {
        self.window.shrink();
        self.keepalive.ping();
    }

    /// Frees the memory that is kept only for speed.
    pub fn shrink_queues(&mut self) {
        self.inbox.shrink();
        self.outbox.shrink();
        self.queue.shrink();
    }

    /// Whether a `Credit` frame recalls data credits now.
    pub(super) fn is_recalling(&self) -> bool {
        self.takes_recalls && self.window.has_surplus()
    }

    /// Follows each control frame that arrives.
    pub(super) fn go_on_shrinking(&mut self, is_recall: bool) {
        if is_recall && self.takes_recalls {
            self.credits.recall();
        }
        if self.window.empty_stale() {
            self.keepalive.ping();
        }
    }

    #[cold]
    pub(super) fn handle_returned_credit(&mut self) -> Result<(), Fault> {
        self.window.consume_returned()?;
        // The rest of the surplus comes without further asking.
        if self.window.empty_stale() && !self.window.has_surplus() {
            self.keepalive.ping();
        }
        Ok(())
    }
}
