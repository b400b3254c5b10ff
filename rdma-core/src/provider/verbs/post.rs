//! Builds C's chains on the stack, and finds out how much of a chain was taken.

use super::{outcome::decode, sys::*};
use crate::provider::Refusal;
use libc::c_int;
use std::{io, mem::MaybeUninit, ptr::null_mut};

/// Requests for one doorbell. A longer chain takes several.
const BATCH: usize = 32;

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

/// Posts `requests` up to the first that `translate` or the driver refuses. One for which `leads`
/// holds begins a new chain.
///
/// # Safety
/// `post` must be safe to call on `queue` with the translated requests.
#[inline]
pub(super) unsafe fn post_chain<'a, Q, R, W: Chained>(
    post: PostFn<Q, W>,
    queue: *mut Q,
    requests: &'a [R],
    translate: impl Fn(&'a R) -> io::Result<W>,
    leads: impl Fn(&W) -> bool,
) -> Result<(), Refusal> {
    let mut storage = MaybeUninit::<[W; BATCH]>::uninit();
    let head = storage.as_mut_ptr().cast::<W>();
    let mut accepted = 0;
    while accepted < requests.len() {
        let (mut length, mut refused) = (0, None);
        for request in requests[accepted..].iter().take(BATCH) {
            match translate(request) {
                Ok(work) if length > 0 && leads(&work) => break,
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
        cause: decode(code).err().unwrap_or_else(full),
    }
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
            let refusal =
                unsafe { post_chain(post, &mut driver, &ids, translate, |_| false) }.unwrap_err();
            assert_eq!(refusal.accepted, kept);
            assert_eq!(driver.taken, ids[..kept]);
            assert_eq!(refusal.cause.raw_os_error(), Some(libc::ENOMEM));
        }
    }
}
