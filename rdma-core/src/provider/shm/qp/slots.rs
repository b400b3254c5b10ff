//! The occupancy of a work queue. As on the strictest adapters, a slot is free only once a
//! completion for its request, or for a later one, has been polled.

use std::collections::VecDeque;

pub(super) struct Slots {
    free: u32,
    /// Requests that have finished since the last completion.
    unreported: u32,
    /// For each completion that may be unpolled: its ticket, and the slots that it frees.
    reported: VecDeque<(u64, u32)>,
}

impl Slots {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            free: depth,
            unreported: 0,
            reported: VecDeque::new(),
        }
    }

    /// Takes a slot, if one is free after this many completions have been `polled`.
    #[inline]
    pub(super) fn take(&mut self, polled: u64) -> bool {
        while let Some(&(ticket, slots)) = self.reported.front()
            && ticket <= polled
        {
            self.free += slots;
            self.reported.pop_front();
        }
        let has_room = self.free > 0;
        self.free -= u32::from(has_room);
        has_room
    }

    /// The oldest request has finished, with the ticket of its completion if it has one.
    #[inline]
    pub(super) fn finish(&mut self, ticket: Option<u64>) {
        self.unreported += 1;
        if let Some(ticket) = ticket {
            let slots = std::mem::take(&mut self.unreported);
            self.reported.push_back((ticket, slots));
        }
    }
}
