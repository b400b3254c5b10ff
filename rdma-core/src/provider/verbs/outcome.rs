//! The ways in which the C calls report failure.

use crate::error::invalid;
use libc::c_int;
use nix::sys::resource::{Resource, getrlimit};
use std::{fmt::Display, io, ptr::NonNull};

/// For calls that give a null pointer and set `errno`.
pub(super) fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// For calls that give 0 on success. Most return the code and leave `errno` alone, some drivers
/// negate it, and the rest give -1 and set `errno`.
#[inline]
pub(super) fn returned(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// For calls that read one event from a non-blocking descriptor: says whether there was one.
pub(super) fn got_event(code: c_int) -> io::Result<bool> {
    match returned(code) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// Adapters pin the memory of their queues, which counts against the limit as regions do.
pub(super) fn explain_lock_limit(cause: io::Error) -> io::Error {
    match (cause.raw_os_error(), getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (Some(libc::ENOMEM), Ok((limit, _))) if limit != libc::RLIM_INFINITY => {
            let advice = "queues count against RLIMIT_MEMLOCK (`ulimit -l`)";
            io::Error::new(
                cause.kind(),
                format!("{cause}; {advice}, which is {limit} bytes"),
            )
        }
        _ => cause,
    }
}

#[cold]
pub(super) fn unsupported(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, reason.into())
}

/// Names the value that a driver would refuse with a bare `EINVAL`, or truncate.
#[inline]
pub(super) fn at_most<T: PartialOrd + Display>(what: &str, value: T, limit: T) -> io::Result<()> {
    if value > limit {
        return Err(invalid(format!("{what} is {value}; the limit is {limit}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::errno::Errno;

    #[test]
    fn every_convention_gives_the_code_and_not_a_stale_errno() {
        for (code, errno) in [
            (libc::ENOMEM, Errno::EAGAIN),
            (-libc::ENOMEM, Errno::EAGAIN),
            (-1, Errno::ENOMEM),
        ] {
            errno.set();
            let error = returned(code).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::ENOMEM), "for {code}");
        }
    }
}
