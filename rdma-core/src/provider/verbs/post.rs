//! Turns requests into C's chains, on the stack, and finds out how much of a chain was taken.

use super::{
    context::Context,
    domain::{Address, Region, Window},
    outcome::{at_most, returned, unsupported},
    queue_pair::QueuePair,
    sys::*,
};
use crate::{
    Access, Operation, QueuePairType, ReceiveRequest, RemoteAddress, Segment, SendRequest,
    error::invalid,
    provider::{Refusal, own},
};
use libc::c_int;
use std::{io, mem::MaybeUninit, ptr::null_mut};

/// Requests for one doorbell. A longer chain takes several.
const BATCH: usize = 32;

/// Soft-iWARP refuses a receive without segments, and gives such a READ the first segment of
/// whichever request last used its slot. Both work with this.
static ONE_EMPTY_SEGMENT: [Segment; 1] = [Segment {
    address: 0,
    length: 0,
    key: 0,
}];

pub(super) type PostFn<Q, W> = unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> c_int;

pub(super) trait Chained {
    fn set_next(&mut self, next: *mut Self);
}

impl Chained for ibv_send_wr {
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
}

impl Chained for ibv_recv_wr {
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
}

/// Posts `requests` up to the first that `translate` or the driver refuses.
///
/// # Safety
/// `post` must be safe to call on `queue` with the translated requests.
#[inline]
pub(super) unsafe fn post_chain<'a, Q, R, W: Chained>(
    post: PostFn<Q, W>,
    queue: *mut Q,
    requests: &'a [R],
    translate: impl Fn(&'a R) -> io::Result<W>,
) -> Result<(), Refusal> {
    let mut storage = MaybeUninit::<[W; BATCH]>::uninit();
    let head = storage.as_mut_ptr().cast::<W>();
    let mut accepted = 0;
    for batch in requests.chunks(BATCH) {
        let (mut length, mut refused) = (0, None);
        for request in batch {
            match translate(request) {
                // SAFETY: a batch fits the storage, and the previous slot is initialised.
                Ok(work) => unsafe {
                    head.add(length).write(work);
                    if length > 0 {
                        (*head.add(length - 1)).set_next(head.add(length));
                    }
                    length += 1;
                },
                Err(cause) => {
                    refused = Some(cause);
                    break;
                }
            }
        }
        if length > 0 {
            let mut bad = null_mut();
            // SAFETY: the chain is initialised and ends with null; the rest is the caller's promise.
            let code = unsafe { post(queue, head, &mut bad) };
            if code != 0 || !bad.is_null() {
                let mut refusal = refusal(code, head, length, bad);
                refusal.accepted += accepted;
                return Err(refusal);
            }
        }
        accepted += length;
        if let Some(cause) = refused {
            return Err(Refusal { accepted, cause });
        }
    }
    Ok(())
}

#[cold]
fn refusal<W>(code: c_int, head: *mut W, length: usize, bad: *mut W) -> Refusal {
    // When the doorbell fails, no request is blamed and all of them stay in the ring.
    let blamed = (0..length).find(|&index| head.wrapping_add(index) == bad);
    // Soft-iWARP overwrites the code for a full queue with the doorbell's success.
    let full = || io::Error::from_raw_os_error(libc::ENOMEM);
    Refusal {
        accepted: blamed.unwrap_or(length),
        cause: returned(code).err().unwrap_or_else(full),
    }
}

#[inline]
pub(super) fn receive_request(
    context: &Context,
    max_segments: u32,
    request: &ReceiveRequest<'_>,
) -> io::Result<ibv_recv_wr> {
    let (mut segments, bytes) = measure(request.segments, max_segments)?;
    if bytes == 0 && context.soft_iwarp {
        segments = &ONE_EMPTY_SEGMENT;
    }
    Ok(ibv_recv_wr {
        wr_id: request.id,
        next: null_mut(),
        sg_list: segments.as_ptr().cast_mut().cast(),
        num_sge: segments.len() as c_int,
    })
}

/// Refuses what some driver would crash on, drop without a word, or wait on for ever.
#[inline]
pub(super) fn send_request(
    queue_pair: &QueuePair,
    request: &SendRequest<'_>,
) -> io::Result<ibv_send_wr> {
    let context = &*queue_pair.context;
    check_transport(queue_pair.kind, &request.operation)?;
    let (mut segments, bytes) = measure(request.segments, queue_pair.capacity.send_segments)?;
    let mut work = ibv_send_wr {
        wr_id: request.id,
        send_flags: if request.signaled {
            IBV_SEND_SIGNALED
        } else {
            0
        },
        ..Default::default()
    };
    if !request.signaled {
        let limit = context.attributes.max_unsignaled_length;
        at_most("the size of an unsignalled request", bytes, limit.into())?;
    }
    if request.inline {
        use Operation::{Send, SendTo, Write};
        if !matches!(
            request.operation,
            Send { .. } | SendTo { .. } | Write { .. }
        ) {
            return Err(invalid("only sends and WRITEs can be inline"));
        }
        at_most("the inline size", bytes, queue_pair.capacity.inline.into())?;
        work.send_flags |= IBV_SEND_INLINE;
    }
    match request.operation {
        Operation::Send { immediate } => {
            work.opcode = IBV_WR_SEND;
            add_immediate(context, &mut work, immediate, IBV_WR_SEND_WITH_IMM)?;
        }
        Operation::SendTo {
            address,
            queue_pair: destination,
            queue_key,
            immediate,
        } => {
            let address: &Address = own(address.ops())?;
            context.require_same(&address.context)?;
            let mtu = queue_pair.progress.datagram_limit();
            at_most("the datagram's size", bytes, mtu.into())?;
            work.opcode = IBV_WR_SEND;
            work.wr.ud.ah = address.handle.get();
            work.wr.ud.remote_qpn = destination;
            work.wr.ud.remote_qkey = queue_key;
            add_immediate(context, &mut work, immediate, IBV_WR_SEND_WITH_IMM)?;
        }
        Operation::Write { target, immediate } => {
            work.opcode = IBV_WR_RDMA_WRITE;
            work.wr.rdma.remote_addr = target.address;
            work.wr.rdma.rkey = target.key;
            add_immediate(context, &mut work, immediate, IBV_WR_RDMA_WRITE_WITH_IMM)?;
        }
        Operation::Read { source } => {
            require_read_depth(queue_pair)?;
            let limit = context.max_read_segments as usize;
            if segments.len() > limit {
                let reason = format!("the device's limit on the segments of a READ is {limit}");
                return Err(unsupported(reason));
            }
            if bytes == 0 && context.soft_iwarp {
                segments = &ONE_EMPTY_SEGMENT;
            }
            work.opcode = IBV_WR_RDMA_READ;
            work.wr.rdma.remote_addr = source.address;
            work.wr.rdma.rkey = source.key;
        }
        Operation::CompareAndSwap {
            target,
            expected,
            new,
        } => {
            set_atomic_target(queue_pair, &mut work, target, segments)?;
            work.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
            work.wr.atomic.compare_add = expected;
            work.wr.atomic.swap = new;
        }
        Operation::FetchAdd { target, addend } => {
            set_atomic_target(queue_pair, &mut work, target, segments)?;
            work.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
            work.wr.atomic.compare_add = addend;
        }
        Operation::Bind {
            window,
            region,
            access,
        } => {
            set_binding(context, &mut work, window, region, access)?;
            segments = &[];
        }
    }
    work.sg_list = segments.as_ptr().cast_mut().cast();
    work.num_sge = segments.len() as c_int;
    Ok(work)
}

/// Gives the segments to post and their bytes. Some hardware reads an empty segment as 2 GiB.
#[inline]
fn measure(segments: &[Segment], limit: u32) -> io::Result<(&[Segment], u64)> {
    at_most("the segment count", segments.len(), limit as usize)?;
    match segments.iter().map(|part| u64::from(part.length)).sum() {
        0 => Ok((&[], 0)),
        _ if segments.iter().any(|part| part.length == 0) => Err(invalid("a segment is empty")),
        bytes => Ok((segments, bytes)),
    }
}

#[inline]
fn check_transport(kind: QueuePairType, operation: &Operation<'_>) -> io::Result<()> {
    use {Operation::*, QueuePairType::*};
    match (kind, operation) {
        (UnreliableDatagram, SendTo { .. }) => Ok(()),
        (UnreliableDatagram, _) => Err(invalid("a UD queue pair can only send to an address")),
        (_, SendTo { .. }) => Err(invalid("only a UD queue pair can send to an address")),
        (UnreliableConnected, Read { .. } | CompareAndSwap { .. } | FetchAdd { .. }) => {
            Err(invalid("a UC queue pair has no READs or atomics"))
        }
        _ => Ok(()),
    }
}

#[inline]
fn add_immediate(
    context: &Context,
    work: &mut ibv_send_wr,
    immediate: Option<u32>,
    opcode: ibv_wr_opcode,
) -> io::Result<()> {
    if let Some(value) = immediate {
        if !context.attributes.immediate_data {
            return Err(unsupported("the device has no immediate data"));
        }
        work.opcode = opcode;
        work.__bindgen_anon_1.imm_data = value.to_be();
    }
    Ok(())
}

#[inline]
fn require_read_depth(queue_pair: &QueuePair) -> io::Result<()> {
    match queue_pair.progress.can_read() {
        true => Ok(()),
        false => Err(invalid("READs and atomics need an initiator depth above 0")),
    }
}

fn set_atomic_target(
    queue_pair: &QueuePair,
    work: &mut ibv_send_wr,
    target: RemoteAddress,
    segments: &[Segment],
) -> io::Result<()> {
    if !queue_pair.context.attributes.atomics {
        return Err(unsupported("the device has no atomics"));
    }
    require_read_depth(queue_pair)?;
    if !matches!(segments, [Segment { length: 8, .. }]) {
        return Err(invalid("an atomic needs one segment of 8 bytes"));
    }
    if !target.address.is_multiple_of(8) {
        return Err(invalid(
            "the target of an atomic must be aligned to 8 bytes",
        ));
    }
    work.wr.atomic.remote_addr = target.address;
    work.wr.atomic.rkey = target.key;
    Ok(())
}

fn set_binding(
    context: &Context,
    work: &mut ibv_send_wr,
    window: &crate::MemoryWindow,
    memory: &crate::MemoryRegion,
    access: Access,
) -> io::Result<()> {
    let (addr, length) = window.extent_in(memory)?;
    let (window, region): (&Window, &Region) = (own(window.ops())?, own(memory.ops())?);
    context.require_same(&window.context)?;
    context.require_same(&region.context)?;
    let handle = window.handle.lock().get();
    if handle.is_null() {
        return Err(invalid("the window ended with its queue pair"));
    }
    let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    work.opcode = IBV_WR_BIND_MW;
    work.__bindgen_anon_2.bind_mw.mw = handle;
    work.__bindgen_anon_2.bind_mw.rkey = window.key;
    work.__bindgen_anon_2.bind_mw.bind_info = ibv_mw_bind_info {
        mr: region.handle.get(),
        addr,
        length,
        mw_access_flags: access.intersection(remote).bits(),
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A driver that takes requests until it has no room, and then answers as told.
    struct Driver {
        room: usize,
        code: c_int,
        blames: bool,
        taken: Vec<u64>,
    }

    unsafe extern "C" fn post(
        driver: *mut Driver,
        mut work: *mut ibv_recv_wr,
        bad: *mut *mut ibv_recv_wr,
    ) -> c_int {
        // SAFETY: `post_chain` passes the driver, a valid chain and a place for the pointer.
        unsafe {
            let driver = &mut *driver;
            while !work.is_null() {
                if driver.taken.len() >= driver.room && driver.blames {
                    *bad = work;
                    return driver.code;
                }
                driver.taken.push((*work).wr_id);
                work = (*work).next;
            }
            if driver.taken.len() > driver.room {
                driver.code
            } else {
                0
            }
        }
    }

    #[test]
    fn a_refusal_counts_exactly_the_requests_that_the_driver_kept() {
        let ids: Vec<u64> = (0..100).collect();
        let translate = |&wr_id: &u64| {
            Ok(ibv_recv_wr {
                wr_id,
                ..Default::default()
            })
        };
        for (room, code, blames, kept) in [
            (0, libc::ENOMEM, true, 0),
            (3, -libc::ENOMEM, true, 3),
            (BATCH + 3, 0, true, BATCH + 3),
            (3, libc::ENOMEM, false, BATCH),
        ] {
            let mut driver = Driver {
                room,
                code,
                blames,
                taken: Vec::new(),
            };
            // SAFETY: this driver reads only the ids and the links.
            let refusal = unsafe { post_chain(post, &mut driver, &ids, translate) }.unwrap_err();
            assert_eq!(refusal.accepted, kept);
            assert_eq!(driver.taken, ids[..kept]);
            assert_eq!(refusal.cause.raw_os_error(), Some(libc::ENOMEM));
        }
    }
}
