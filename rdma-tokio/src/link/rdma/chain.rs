//! Gathers work requests, so that one call posts them all.

use super::Target;
use crate::{Result, queue_pair::RECEIVE_TAG};
use rdma_core::{Operation, Segment, SendRequest};
use smallvec::SmallVec;
use std::mem::MaybeUninit;

const LONGEST: usize = 16;
/// The most bytes that one request may put in the scratch space.
pub(super) const LONGEST_INLINE: usize = 1024;

/// A chain that is not full has room for one more inline request.
pub(super) type Scratch = [MaybeUninit<u8>; 2 * LONGEST_INLINE];
pub(super) const EMPTY_SCRATCH: Scratch = [MaybeUninit::uninit(); 2 * LONGEST_INLINE];

/// Where a request's bytes are.
#[derive(Clone, Copy)]
pub(super) enum Segments {
    Empty,
    Inline([Segment; 1]),
    One([Segment; 1]),
    Two([Segment; 2]),
}

struct Request {
    sequence: u64,
    operation: Operation<'static>,
    segments: Segments,
    signaled: bool,
}

pub(super) struct Chain<'a> {
    requests: SmallVec<[Request; LONGEST]>,
    scratch: &'a mut Scratch,
    used: usize,
    pub target: Target<'a>,
    /// The inline requests so far.
    pub inline_requests: u64,
}

impl<'a> Chain<'a> {
    #[inline]
    pub fn new(scratch: &'a mut Scratch, target: Target<'a>) -> Self {
        Self {
            requests: SmallVec::new(),
            scratch,
            used: 0,
            target,
            inline_requests: 0,
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.requests.len() == LONGEST || self.used > LONGEST_INLINE
    }

    /// Lets `fill` write all of `length` bytes, which are at most [`LONGEST_INLINE`].
    #[inline]
    pub fn inline(&mut self, length: usize, fill: impl FnOnce(&mut [MaybeUninit<u8>])) -> Segments {
        if length == 0 {
            return Segments::Empty;
        }
        let space = &mut self.scratch[self.used..self.used + length];
        fill(space);
        self.used += length;
        self.inline_requests += 1;
        let address = space.as_ptr().expose_provenance() as u64;
        Segments::Inline([Segment {
            address,
            length: length as u32,
            key: 0,
        }])
    }

    /// # Safety
    /// Inline segments must last until the post. Others must stay registered and alive until the
    /// request has retired or the queue pair is destroyed. For that long nothing may change those
    /// that the device reads, or touch those that it writes.
    #[inline]
    pub unsafe fn push(
        &mut self,
        sequence: u64,
        operation: Operation<'static>,
        segments: Segments,
    ) {
        self.requests.push(Request {
            sequence,
            operation,
            segments,
            signaled: false,
        });
    }

    #[inline]
    pub fn signal_latest(&mut self) {
        if let Some(latest) = self.requests.last_mut() {
            latest.signaled = true;
        }
    }

    #[inline]
    pub fn post(&mut self) -> Result<()> {
        let mut requests = SmallVec::<[SendRequest<'_>; LONGEST]>::new();
        for staged in &self.requests {
            let segments = match &staged.segments {
                Segments::Empty => &[][..],
                Segments::Inline(one) | Segments::One(one) => one,
                Segments::Two(two) => two,
            };
            let mut request =
                SendRequest::new(self.id(staged.sequence), staged.operation, segments);
            request.signaled = staged.signaled;
            request.inline = matches!(staged.segments, Segments::Inline(_));
            requests.push(request);
        }
        // SAFETY: whoever pushed the segments has vouched for them, after a partial post too.
        let posted = unsafe { self.target.queue_pair.post_send(&requests) };
        drop(requests);
        self.requests.clear();
        self.used = 0;
        posted.map_err(|refusal| refusal.error.into())
    }

    /// Posts a signalled request that has no segments, by itself.
    ///
    /// # Safety
    /// What the operation names must live until the request has retired or the queue pair has stopped.
    pub unsafe fn post_alone(&self, sequence: u64, operation: Operation<'_>) -> Result<()> {
        let request = SendRequest::new(self.id(sequence), operation, &[]);
        // SAFETY: the caller's promise.
        unsafe { self.target.queue_pair.post_send(&[request]) }
            .map_err(|refusal| refusal.error.into())
    }

    #[inline]
    fn id(&self, sequence: u64) -> u64 {
        self.target.slot.request_id(sequence as u32 & !RECEIVE_TAG)
    }
}
