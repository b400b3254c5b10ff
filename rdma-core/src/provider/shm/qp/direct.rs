//! Copies that the requester makes by itself, between its memory and the peer's.
//!
//! These are only shortcuts. One that cannot be taken, or that is cut off, leaves the request to the
//! rings, where the responder checks it and gives the verdict.

use crate::{
    Access, RemoteAddress, Segment,
    memory::{load_shared, store_shared},
    provider::shm::{
        fabric::Link,
        format::{Attach, Header, Lease, ResponderState, Rings, Verb},
        memory::{KeyTable, for_each_run},
        os::{Mapping, Process},
    },
};
use std::{ops::Range, sync::Arc};

/// Within one process, smaller requests go through the rings, with every check of an adapter's.
const MIN_LOCAL: u32 = 4 << 10;
/// Smaller READs are not worth a system call.
const MIN_PROCESS_READ: u32 = 16 << 10;

/// The other end of a connection within one process.
pub(super) struct Neighbour {
    pub keys: Arc<KeyTable>,
    pub queue_pair: u64,
}

/// A way to the peer's memory.
#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    Neighbour,
    /// With this index.
    Mapping(usize),
    Process(Process, Lease),
}

#[derive(Default)]
pub(super) struct Direct {
    /// Whether the peer gets leases.
    pub gives_leases: bool,
    neighbour: Option<Neighbour>,
    /// Until the kernel has refused to read it.
    process: Option<Process>,
    mappings: Vec<(Lease, Mapping)>,
}

impl Direct {
    /// For two ends that both allow it.
    pub fn new(link: &Link, attach: &Attach, neighbour: Option<Neighbour>) -> Self {
        let pid = link.own_users_pid.filter(|_| neighbour.is_none());
        Self {
            gives_leases: pid.is_some(),
            neighbour,
            process: pid.filter(|pid| *pid != 0).map(|pid| Process {
                pid,
                cookie: attach.from.node,
                cookie_address: attach.cookie_address,
            }),
            mappings: Vec::new(),
        }
    }

    pub fn add_mapping(&mut self, lease: Lease, mapping: Mapping) {
        self.mappings.push((lease, mapping));
    }

    /// Takes the mappings whose leases have ended, or have been given another since.
    pub fn take_stale_mappings(
        &mut self,
        peer: &Rings,
        renewed: Option<u8>,
    ) -> Vec<(Lease, Mapping)> {
        let is_stale =
            |(lease, _): &mut (Lease, _)| renewed == Some(lease.slot) || !is_valid(peer, lease);
        self.mappings.extract_if(.., is_stale).collect()
    }

    /// Whether a lease would open a shortcut for this request.
    #[inline]
    pub fn wants_lease(&self, request: &Header) -> bool {
        request.verb == Verb::Read && request.length >= MIN_PROCESS_READ && self.process.is_some()
    }

    /// The fastest way that is open to the whole of a READ, or of a WRITE without immediate data.
    #[inline]
    pub fn shortcut(&self, peer: &Rings, request: &Header) -> Option<Shortcut> {
        if self.neighbour.is_some() {
            return (request.length >= MIN_LOCAL).then_some(Shortcut::Neighbour);
        }
        let table = peer.leases();
        let opens = |lease: &Lease| {
            request.verb == Verb::Read
                && lease.key == request.key
                && lease.offset_of(request.address, request.length).is_some()
                && table.holds(lease)
        };
        if let Some(index) = self.mappings.iter().position(|(lease, _)| opens(lease)) {
            return Some(Shortcut::Mapping(index));
        }
        let process = self.process.filter(|_| self.wants_lease(request))?;
        Some(Shortcut::Process(
            process,
            table.find(request.key).filter(opens)?,
        ))
    }

    /// Whether the memory behind `shortcut` is the same before and after any request.
    pub fn is_constant(&self, shortcut: Shortcut) -> bool {
        match shortcut {
            Shortcut::Neighbour => false,
            Shortcut::Mapping(index) => self.mappings[index].0.is_constant,
            Shortcut::Process(_, lease) => lease.is_constant,
        }
    }

    /// Carries out `part` of a request, and says whether the peer's key held throughout.
    ///
    /// # Safety
    /// The shortcut must just have been found for this request, whose segments must be valid.
    pub unsafe fn copy(
        &mut self,
        shortcut: Shortcut,
        peer: &Rings,
        request: &Header,
        segments: &[Segment],
        part: Range<usize>,
    ) -> bool {
        let runs = |copy: &mut dyn FnMut(*mut u8, usize, usize)| {
            for_each_run(segments, part.clone(), |run, at, length| {
                copy(run, part.start + at, length)
            });
        };
        let mut is_whole = true;
        let lease = match shortcut {
            Shortcut::Neighbour => {
                let copy = |start: *mut u8| {
                    // SAFETY: the request's range is held registered, and the run lies in it.
                    runs(&mut |run, at, length| unsafe {
                        match request.verb {
                            Verb::Read => load_shared(start.add(at), run, length),
                            _ => store_shared(run, start.add(at), length),
                        }
                    });
                };
                return (self.neighbour.as_ref()).is_some_and(|own| own.reach(peer, request, copy));
            }
            Shortcut::Mapping(index) => {
                let (lease, mapping) = &self.mappings[index];
                let start = (request.address - lease.start) as usize;
                // SAFETY: the mapping has the length of the lease, in which the request lies.
                runs(&mut |run, at, length| unsafe {
                    load_shared(mapping.start().add(start + at), run, length);
                });
                *lease
            }
            Shortcut::Process(process, lease) => {
                runs(&mut |run, at, length| {
                    let address = request.address.wrapping_add(at as u64);
                    // SAFETY: the run is writable.
                    is_whole = is_whole && unsafe { process.read(address, run, length) };
                });
                lease
            }
        };
        let has_held = is_valid(peer, &lease);
        if has_held && is_whole {
            return true;
        }
        if has_held {
            tracing::debug!("cannot read the peer process, so its memory comes through the rings");
            self.process = None;
        }
        // These bytes may be anything of the peer's, and a failed READ hands its buffer back.
        // SAFETY: the run is writable.
        runs(&mut |run, _, length| unsafe { run.write_bytes(0, length) });
        false
    }
}

impl Neighbour {
    /// Runs `touch` on the first byte of the request if the peer would, and says whether it did.
    fn reach(&self, peer: &Rings, request: &Header, touch: impl FnOnce(*mut u8)) -> bool {
        let target = RemoteAddress {
            address: request.address,
            key: request.key,
        };
        let access = match request.verb {
            Verb::Read => Access::REMOTE_READ,
            _ => Access::REMOTE_WRITE,
        };
        // Asked under the lock of the keys, for which a peer waits when it has closed.
        let touch = |start| is_open(peer).then(|| touch(start));
        let length = request.length as usize;
        let reached = self
            .keys
            .reach(self.queue_pair, target, length, access, touch);
        reached.flatten().is_some()
    }
}

fn is_open(peer: &Rings) -> bool {
    ResponderState::load(&peer.control().flags) == ResponderState::Open
}

fn is_valid(peer: &Rings, lease: &Lease) -> bool {
    peer.leases().holds(lease) && is_open(peer)
}
