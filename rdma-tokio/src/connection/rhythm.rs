//! Guesses from a connection's traffic what its task does next.

#[derive(Default)]
pub(super) struct Rhythm {
    /// The messages that are fed between two that are received.
    this_turn: u32,
    last_turn: u32,
    /// Nothing has been sent since a message was received.
    unanswered: bool,
}

impl Rhythm {
    #[inline]
    pub fn received(&mut self) {
        self.unanswered = true;
        if self.this_turn > 0 {
            self.last_turn = std::mem::take(&mut self.this_turn);
        }
    }

    #[inline]
    pub fn sent(&mut self) {
        self.unanswered = false;
    }

    /// For a task that waits again: it has probably left the latest message to another task.
    #[inline]
    pub fn take_unanswered(&mut self) -> bool {
        std::mem::take(&mut self.unanswered)
    }

    /// Counts a fed message, and says whether it looks like the only one of its turn, which need
    /// not wait for company.
    #[inline]
    pub fn fed(&mut self) -> bool {
        self.this_turn = self.this_turn.saturating_add(1);
        (self.this_turn, self.last_turn) == (1, 1)
    }
}
