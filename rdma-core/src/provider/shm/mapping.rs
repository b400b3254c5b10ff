//! Anonymous shared memory that cannot shrink, so that touching it never raises `SIGBUS`.

use super::Violation;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        statfs::{TMPFS_MAGIC, fstatfs},
    },
};
use std::{fs::File, io, ops::Range, os::fd::OwnedFd};

pub(super) struct Mapping(MmapRaw);

impl Mapping {
    /// Zeroed memory, and the descriptor through which a peer maps it.
    pub(super) fn create(size: usize) -> io::Result<(Self, OwnedFd)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"rdma-shm", flags)?);
        file.set_len(size as u64)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let mapping = Self::new(MmapOptions::new().len(size).map_raw(&file)?);
        Ok((mapping, file.into()))
    }

    /// Maps a peer's memory.
    pub(super) fn adopt(descriptor: OwnedFd, size: usize, writable: bool) -> io::Result<Self> {
        let file = File::from(descriptor);
        // The seals come first: only memory files have them, and other files could block.
        let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
            || fstatfs(&file)?.filesystem_type() != TMPFS_MAGIC
            || file.metadata()?.len() != size as u64
        {
            return Err(Violation("memory that is not sealed, or has the wrong size").into());
        }
        let mut options = MmapOptions::new();
        Ok(Self::new(match writable {
            true => options.len(size).map_raw(&file)?,
            false => options.len(size).map_raw_read_only(&file)?,
        }))
    }

    fn new(pages: MmapRaw) -> Self {
        // A huge page would make an idle ring resident. Kernels without them refuse the advice.
        let _ = pages.advise(Advice::NoHugePage);
        Self(pages)
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Gives back the whole pages within `range`, which then read as zeros.
    pub(super) fn release(&self, range: Range<usize>) {
        let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
        let Ok(Some(page)) = page else { return };
        let start = range.start.next_multiple_of(page as usize);
        let end = range.end.min(self.0.len()) / page as usize * page as usize;
        if start < end {
            // SAFETY: the range is in the mapping, whose bytes a peer may change at any time, so
            // nothing relies on them. Failure only leaves the pages resident.
            let _ = unsafe {
                self.0
                    .unchecked_advise_range(UncheckedAdvice::Remove, start, end - start)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(descriptor: OwnedFd, size: usize) -> bool {
        let adopted = Mapping::adopt(descriptor, size, false);
        adopted.is_err_and(|error| error.kind() == io::ErrorKind::InvalidData)
    }

    #[test]
    fn only_sealed_memory_of_the_right_size_is_mapped() {
        let sealed = || Mapping::create(8192).unwrap().1;
        assert!(Mapping::adopt(sealed(), 8192, true).is_ok());
        assert!(refused(sealed(), 16384));

        let unsealed = File::from(memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap());
        unsealed.set_len(8192).unwrap();
        assert!(refused(unsealed.into(), 8192));
        assert!(refused(io::pipe().unwrap().0.into(), 0));
    }

    #[test]
    fn a_peer_cannot_shrink_it() {
        let (_mapping, descriptor) = Mapping::create(8192).unwrap();
        let error = File::from(descriptor).set_len(0).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    }
}
