//! What each rail has carried.

use super::{Rails, rail::Member};
use crate::{Stats, link::Link};
use std::net::IpAddr;

/// The rails that are down and still reported.
const MOST_REMEMBERED: usize = 64;

/// One path of a connection over [rails](crate::Config::rails), from
/// [`Connection::rails`](crate::Connection::rails).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rail {
    /// This end's device.
    pub device: String,
    /// This end's address.
    pub local_ip: IpAddr,
    /// The peer's address.
    pub peer_ip: IpAddr,
    /// Whether it carries traffic now. If not, the connector keeps trying it.
    pub is_up: bool,
    /// Its counters since it first joined. Its messages are the slices, headers and acknowledgements
    /// that it has carried.
    pub stats: Stats,
}

impl Rail {
    fn of(link: &Link, is_up: bool, stats: Stats) -> Self {
        Self {
            device: link.details.params.device().to_owned(),
            local_ip: link.details.local_addr.ip(),
            peer_ip: link.details.peer_addr.ip(),
            is_up,
            stats,
        }
    }

    fn merge_into(self, all: &mut Vec<Self>) {
        let is_same = |one: &&mut Self| {
            (&one.device, one.local_ip, one.peer_ip) == (&self.device, self.local_ip, self.peer_ip)
        };
        match all.iter_mut().find(is_same) {
            Some(known) => {
                known.stats.add(&self.stats);
                known.is_up |= self.is_up;
            }
            None => all.push(self),
        }
    }
}

/// The links that have ended, by their paths, in the order in which those first joined.
#[derive(Clone, Default)]
pub(super) struct History {
    paths: Vec<Rail>,
    total: Stats,
}

impl History {
    pub fn note_joined(&mut self, link: &Link) {
        Rail::of(link, false, Stats::default()).merge_into(&mut self.paths);
        if self.paths.len() > MOST_REMEMBERED {
            self.paths.remove(0);
        }
    }

    pub fn note_ended(&mut self, link: &Link, stats: Stats) {
        self.total.add(&stats.clone().of_rail());
        self.note_joined(link);
        Rail::of(link, false, stats).merge_into(&mut self.paths);
    }
}

impl Rails {
    pub fn report(&self) -> Vec<Rail> {
        let (mut all, members) = self.monitor.inspect(|state| {
            let with_state =
                |rail: &std::sync::Arc<Member>| (rail.clone(), state.bond.is_up(rail.id));
            let members = Vec::from_iter(state.members.iter().map(with_state));
            (state.history.paths.clone(), members)
        });
        for (rail, is_up) in members {
            Rail::of(&rail.link, is_up, rail.link.stats()).merge_into(&mut all);
        }
        all
    }

    pub fn stats(&self) -> Stats {
        let (mut sum, members) = self.monitor.inspect(|state| {
            let mut sum = state.stats();
            sum.add(&state.history.total);
            (sum, state.members.clone())
        });
        (members.iter()).for_each(|rail| sum.add(&rail.link.stats().of_rail()));
        sum
    }
}
