//! Tells a dialogue from a stream, so that a lone fed message need not wait for company.

/// Counts the messages that are fed between two that are received.
#[derive(Default)]
pub(super) struct Rhythm {
    this_turn: u32,
    last_turn: u32,
}

impl Rhythm {
    #[inline]
    pub fn received(&mut self) {
        if self.this_turn > 0 {
            self.last_turn = std::mem::take(&mut self.this_turn);
        }
    }

    /// Counts a fed message, and says whether it looks like the only one of its turn.
    #[inline]
    pub fn fed(&mut self) -> bool {
        self.this_turn = self.this_turn.saturating_add(1);
        (self.this_turn, self.last_turn) == (1, 1)
    }
}
