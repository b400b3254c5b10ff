//! What the kernel counts against `RLIMIT_MEMLOCK`.

use crate::error::advised;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::{
    io,
    ptr::null_mut,
    sync::atomic::{AtomicUsize, Ordering},
};

static PINNED: AtomicUsize = AtomicUsize::new(0);

/// The bytes that this process has registered through this crate on devices that pin memory. Like
/// the kernel, it counts every page that a region touches, once for each region.
pub fn pinned_bytes() -> usize {
    PINNED.load(Ordering::Relaxed)
}

/// The size of the system's pages, which is the unit of pinning.
pub fn page_size() -> usize {
    // SAFETY: the call has no precondition, and Linux always knows this value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The most bytes that this process may pin; `None` if `RLIMIT_MEMLOCK` is unlimited, or if
/// `CAP_IPC_LOCK` lifts it. Each call asks the kernel.
pub fn pin_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit != RLIM_INFINITY && !may_lock_more_than(limit)).then_some(limit)
}

/// Tries it, because root in a user namespace has the capability and is held to the limit all the
/// same. Pages that cannot be accessed are counted, but take no memory.
fn may_lock_more_than(limit: u64) -> bool {
    let length = usize::try_from(limit).map_or(usize::MAX, |limit| limit.saturating_add(1));
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_LOCKED;
    // SAFETY: the mapping is new, and nothing refers to it.
    unsafe {
        let start = libc::mmap(null_mut(), length, libc::PROT_NONE, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, length) == 0
    }
}

/// The bytes of the pages that a region touches.
pub(super) fn footprint(address: usize, length: usize) -> usize {
    let page = page_size();
    let pages = (address % page).saturating_add(length).div_ceil(page);
    pages.saturating_mul(page)
}

pub(super) fn count_pinned(bytes: usize) {
    PINNED.fetch_add(bytes, Ordering::Relaxed);
}

pub(super) fn count_unpinned(bytes: usize) {
    PINNED.fetch_sub(bytes, Ordering::Relaxed);
}

/// Adds the limit to the failure to pin `bytes`, if there is a limit.
pub(super) fn explain_memlock(cause: io::Error, bytes: usize) -> io::Error {
    let limit = match (cause.raw_os_error(), pin_limit()) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => limit,
        _ => return cause,
    };
    let pinned = pinned_bytes();
    let advice = match pinned.saturating_add(bytes) {
        needed if needed as u64 > limit => {
            format!("Raise it to at least {} KiB", needed.div_ceil(1024))
        }
        _ => "If queues or other libraries have taken the rest, raise it".to_owned(),
    };
    let advice = format!(
        "RLIMIT_MEMLOCK is {limit} bytes and {pinned} are pinned already. {advice} with \
         `ulimit -l`, or LimitMEMLOCK= in a systemd unit"
    );
    advised(io::ErrorKind::OutOfMemory, cause, advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_costs_every_page_that_it_touches() {
        let page = page_size();
        assert_eq!(footprint(page, 1), page);
        assert_eq!(footprint(page, page), page);
        assert_eq!(footprint(2 * page - 1, 2), 2 * page);
    }
}
