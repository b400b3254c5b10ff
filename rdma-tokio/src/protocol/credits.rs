//! The sender's view of the receives that the peer has posted.

use super::{
    CONTROL_SLOTS, Fault, Size,
    header::{CONTROL_MASK, CreditUpdate, DATA_MASK},
    sizing,
};

pub(super) struct Credits {
    depth: u32,
    data: u32,
    control: u32,
    latest: CreditUpdate,
    /// The data credits that the peer has asked for, and has not been given.
    recalled: u32,
    /// The latest data frames that all only gave their credit back.
    returned: u32,
}

impl Credits {
    pub fn new(depth: u32) -> Self {
        let data = sizing::initial_window(depth);
        Self {
            depth,
            data,
            control: CONTROL_SLOTS,
            latest: CreditUpdate::default(),
            recalled: 0,
            returned: 0,
        }
    }

    pub fn data(&self) -> u32 {
        self.data
    }

    pub fn control(&self) -> u32 {
        self.control
    }

    #[inline]
    pub fn update(&mut self, grant: CreditUpdate) -> Result<(), Fault> {
        let data = self.data + (grant.data.wrapping_sub(self.latest.data) & DATA_MASK);
        let control =
            self.control + (grant.control.wrapping_sub(self.latest.control) & CONTROL_MASK);
        if data > self.depth || control > CONTROL_SLOTS {
            return Err(Fault::Violation("more credits than the agreed depth"));
        }
        (self.data, self.control, self.latest) = (data, control, grant);
        Ok(())
    }

    /// The next frame lands in the oldest of the peer's free receives, whatever its kind.
    #[inline]
    pub fn next_size(&self) -> Size {
        match self.latest.large_run >= self.data + self.control {
            true => Size::Large,
            false => Size::Small,
        }
    }

    /// Whether the latest frame, a `Stop`, counts every frame with data that has been sent.
    pub fn all_data_arrived(&self) -> bool {
        let granted = sizing::initial_window(self.depth) + self.latest.data;
        let sent = granted.wrapping_sub(self.data);
        sent.wrapping_sub(self.latest.large_run) & DATA_MASK <= self.returned
    }

    pub fn spend_data(&mut self) {
        self.data -= 1;
        (self.recalled, self.returned) = (0, 0);
    }

    /// The peer wants all data credits back but those of the handshake.
    pub fn recall(&mut self) {
        self.recalled = (self.data).saturating_sub(sizing::initial_window(self.depth));
    }

    #[inline]
    pub fn is_recalled(&self) -> bool {
        self.recalled > 0
    }

    pub fn give_back(&mut self) {
        self.data -= 1;
        self.recalled -= 1;
        self.returned = self.returned.saturating_add(1);
    }

    pub fn spend_control(&mut self) {
        self.control -= 1;
    }
}
