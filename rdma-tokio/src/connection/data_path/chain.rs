//! Gathers sends, so that one call posts them all.

use super::{RECEIVE_TAG, Session, Wire};
use crate::{Result, Stats, protocol::Posting};
use rdma_core::{Operation, Segment, SendRequest};
use smallvec::SmallVec;
use std::mem::MaybeUninit;

const LONGEST: usize = 16;
/// Twice the largest inline limit.
const SCRATCH: usize = 2048;

pub(super) type Scratch = [MaybeUninit<u8>; SCRATCH];
pub(super) const EMPTY_SCRATCH: Scratch = [MaybeUninit::uninit(); SCRATCH];

/// Where a frame's bytes are.
#[derive(Clone, Copy)]
pub(super) enum Body {
    Empty,
    Inline([Segment; 1]),
    One([Segment; 1]),
    Two([Segment; 2]),
}

struct Link {
    posting: Posting,
    immediate: Option<u32>,
    body: Body,
}

pub(super) struct Chain<'a> {
    links: SmallVec<[Link; LONGEST]>,
    scratch: &'a mut Scratch,
    used: usize,
    pub holds_memory: bool,
}

impl<'a> Chain<'a> {
    #[inline]
    pub fn new(scratch: &'a mut Scratch) -> Self {
        Self {
            links: SmallVec::new(),
            scratch,
            used: 0,
            holds_memory: false,
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.links.len() == LONGEST || self.used > SCRATCH / 2
    }

    /// Lets `fill` write all of `length` bytes, which are within the inline limit.
    #[inline]
    pub fn inline(&mut self, length: usize, fill: impl FnOnce(&mut [MaybeUninit<u8>])) -> Body {
        let space = &mut self.scratch[self.used..self.used + length];
        fill(space);
        self.used += length;
        let address = space.as_ptr().expose_provenance() as u64;
        match length {
            0 => Body::Empty,
            _ => Body::Inline([Segment {
                address,
                length: length as u32,
                key: 0,
            }]),
        }
    }

    /// The session holds the memory of `body` under this posting, unless it is inline.
    #[inline]
    pub fn push(&mut self, posting: Posting, immediate: Option<u32>, body: Body) {
        self.links.push(Link {
            posting,
            immediate,
            body,
        });
    }

    #[inline]
    pub fn post(&mut self, session: &mut Session, wire: &Wire, stats: &mut Stats) -> Result<()> {
        let Some(last) = self.links.last_mut() else {
            return Ok(());
        };
        // Without a completion, the memory that the chain holds would not come back.
        if std::mem::take(&mut self.holds_memory) || !session.may_end_chain_quietly() {
            last.posting.signaled = true;
            session.end_chain();
        }
        let mut requests = SmallVec::<[SendRequest<'_>; LONGEST]>::new();
        for Link {
            posting,
            immediate,
            body,
        } in &self.links
        {
            let segments = match body {
                Body::Empty => &[][..],
                Body::Inline(one) | Body::One(one) => one,
                Body::Two(two) => two,
            };
            let id = wire.slot.request_id(posting.sequence as u32 & !RECEIVE_TAG);
            let mut request = SendRequest::new(
                id,
                Operation::Send {
                    immediate: *immediate,
                },
                segments,
            );
            (request.signaled, request.inline) =
                (posting.signaled, matches!(body, Body::Inline(_)));
            stats.signaled_requests += u64::from(request.signaled);
            stats.inline_requests += u64::from(request.inline);
            requests.push(request);
        }
        stats.work_requests += requests.len() as u64;
        // SAFETY: inline bytes are in the scratch space, which outlives the call. All others are
        // registered and stay unwritten until their request retires or the queue pair is destroyed,
        // since `Sends` and the session hold them that long, after a partial post too.
        let posted = unsafe { wire.queue_pair.post_send(&requests) };
        drop(requests);
        self.links.clear();
        self.used = 0;
        posted.map_err(|refusal| refusal.error.into())
    }
}
