//! The receives of one queue, from their post until the program takes them.

use super::{Address, Buffers, GRH_LENGTH, Port, Returning, buffers::set_filled};
use crate::{BufferError, Error, error::completion_error, queue_pair::RECEIVE_TAG};
use rdma_core::{Completion, Status};
use std::collections::VecDeque;

/// A finished receive.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// The receive's buffers, each filled before the next. A datagram's payload starts
    /// [`GRH_LENGTH`] bytes in, so a first buffer of that capacity keeps the two apart.
    pub buffers: Buffers,
    /// The sender's immediate data.
    pub immediate: Option<u32>,
    /// If a WRITE with immediate data used up the receive, its length. The buffers are then empty.
    pub written: Option<usize>,
    /// The number of the local queue pair, as in its [`Address`].
    pub queue_pair: u32,
    /// The sender of a datagram.
    pub sender: Option<Address>,
}

#[derive(Default)]
pub(super) struct Receives {
    /// By serial number, which is nearly always the order of their completions.
    posted: VecDeque<(u64, Buffers)>,
    finished: VecDeque<Returning<Received>>,
    serial: u64,
}

fn tag_for(serial: u64) -> u32 {
    serial as u32 | RECEIVE_TAG
}

impl Receives {
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    pub fn finished(&self) -> usize {
        self.finished.len()
    }

    pub fn take(&mut self) -> Option<Returning<Received>> {
        self.finished.pop_front()
    }

    /// The tag of the next receive, which no posted one has. On a shared queue some may never
    /// complete, and so still be there when the tags come round.
    pub fn unused_tag(&mut self) -> u32 {
        loop {
            self.serial += 1;
            let tag = tag_for(self.serial);
            let mut lapped = (self.posted.iter().map(|posted| posted.0))
                .take_while(|old| self.serial - old >= RECEIVE_TAG.into());
            if lapped.all(|old| tag_for(old) != tag) {
                return tag;
            }
        }
    }

    /// Keeps the receive that was posted with the latest `unused_tag`.
    pub fn add(&mut self, mut buffers: Buffers) {
        set_filled(&mut buffers, 0);
        self.posted.push_back((self.serial, buffers));
    }

    pub fn position(&self, tag: u32) -> Option<usize> {
        self.posted
            .iter()
            .position(|posted| tag_for(posted.0) == tag)
    }

    /// Hands the receive at `position` to the program, whatever its outcome.
    pub fn finish(&mut self, position: usize, completion: &Completion, datagrams: Option<&Port>) {
        let Some((_, mut buffers)) = self.posted.remove(position) else {
            return;
        };
        if completion.status != Status::Success {
            let context = format!("a receive of queue pair {} failed", completion.queue_pair);
            let error = completion_error(completion.status).context(context);
            return (self.finished).push_back(Err(BufferError::new(error, buffers)));
        }
        let length = completion.length as usize;
        set_filled(&mut buffers, if completion.written { 0 } else { length });
        let sender = datagrams.map(|port| {
            let mut bytes = buffers.iter().flat_map(|buffer| buffer.iter());
            let header = [(); GRH_LENGTH].map(|()| bytes.next().copied().unwrap_or(0));
            Address::of_sender(completion, &header, port.is_ipv4())
        });
        self.finished.push_back(Ok(Received {
            buffers,
            immediate: completion.immediate,
            written: completion.written.then_some(length),
            queue_pair: completion.queue_pair,
            sender,
        }));
    }

    /// Fails what is still posted. `keep` gives what the program gets of its buffers.
    pub fn release(&mut self, error: &Error, keep: &mut impl FnMut(Buffers) -> Buffers) {
        let fail = |(_, buffers)| Err(BufferError::new(error.clone(), keep(buffers)));
        self.finished.extend(self.posted.drain(..).map(fail));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_come_round_pass_over_every_receive_that_is_still_posted() {
        let mut receives = Receives::default();
        for position in 0..6 {
            if position == 3 {
                receives.serial = RECEIVE_TAG.into();
            }
            let tag = receives.unused_tag();
            receives.add(Buffers::new());
            assert_eq!(receives.position(tag), Some(position));
        }
    }
}
