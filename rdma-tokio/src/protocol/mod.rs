//! The wire protocol as state machines, with no I/O and no clock.
#![forbid(unsafe_code)]

mod credits;
#[cfg(feature = "__fuzzing")]
pub mod fuzzing;
pub(crate) mod handshake;
mod header;
mod inbox;
mod outbox;
mod recycler;
mod send_queue;
mod session;
#[cfg(test)]
mod simulation;
pub(crate) mod sizing;
mod window;

pub(crate) use handshake::Terms;
pub(crate) use header::{HEADER_LENGTH, Kind};
pub(crate) use inbox::Payload;
pub(crate) use outbox::{DataFrame, LENGTH_PREFIX};
pub(crate) use send_queue::Posting;
pub(crate) use session::{Role, Session, Stall, Tuning};
pub(crate) use window::Size;

/// Receives that each end keeps posted for frames that carry no data.
pub(crate) const CONTROL_SLOTS: u32 = 4;

/// Why a frame ends its connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The peer broke this rule.
    Violation(&'static str),
    TooLong {
        length: usize,
        limit: usize,
    },
    OutOfMemory {
        length: usize,
    },
}

impl From<Fault> for crate::Error {
    fn from(fault: Fault) -> Self {
        use std::io::ErrorKind::{InvalidData, OutOfMemory};
        match fault {
            Fault::Violation(rule) => Self::new(
                InvalidData,
                format!("the peer broke the protocol with {rule}"),
            ),
            Fault::TooLong { length, limit } => Self::new(
                InvalidData,
                format!("the peer sent a message of {length} bytes, over the limit of {limit}"),
            ),
            Fault::OutOfMemory { length } => Self::new(
                OutOfMemory,
                format!("no memory for a message of {length} bytes"),
            ),
        }
    }
}
