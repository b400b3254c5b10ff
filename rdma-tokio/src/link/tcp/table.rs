//! The memory that one link's peer can reach. Its owner may be using it at any moment, so it is only
//! copied, with rdma-core's shared copies.

use crate::{
    Error, Result, Rights,
    memory::KeepAlive,
    protocol::{Verb, record::WORD},
};
use parking_lot::Mutex;
use rdma_core::{RemoteAddress, load_shared, store_shared};
use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    ops::Range,
    ptr::with_exposed_provenance_mut,
    sync::Arc,
};

/// By key. It is locked while a request is served, so an entry that has been removed is not in use.
#[derive(Default)]
pub(in crate::link) struct Table(Mutex<HashMap<u32, (Range<usize>, Rights)>>);

impl Table {
    /// # Safety
    /// `memory` must keep the `addresses` valid. If `rights` let the peer write, the addresses must
    /// be writable, and no reference to them may exist while `memory` is kept.
    pub unsafe fn open(
        self: &Arc<Self>,
        addresses: Range<usize>,
        rights: Rights,
        memory: KeepAlive,
    ) -> Entry {
        let mut entries = self.0.lock();
        // Random, so that a stale token, or that of another link, is not taken for this one.
        let key = loop {
            let key = RandomState::new().hash_one(()) as u32;
            if !entries.contains_key(&key) {
                break key;
            }
        };
        let (address, length) = (addresses.start as u64, addresses.len());
        entries.insert(key, (addresses, rights));
        Entry {
            table: self.clone(),
            remote: RemoteAddress { address, key },
            length,
            _memory: memory,
        }
    }

    /// Carries out a request for `length` bytes, which are the `payload` of a WRITE and one word for
    /// an atomic. Gives the answer, unless the peer has no right to ask.
    pub(super) fn serve(
        &self,
        verb: Verb,
        remote: RemoteAddress,
        length: usize,
        payload: &[u8],
    ) -> Option<Vec<u8>> {
        // As on a device, a request without bytes needs no key.
        if length == 0 {
            return Some(Vec::new());
        }
        let entries = self.0.lock();
        let (addresses, rights) = entries.get(&remote.key)?;
        let start = usize::try_from(remote.address).ok()?;
        let reach = |right, length| {
            let is_inside = start >= addresses.start && start.checked_add(length)? <= addresses.end;
            (is_inside && rights.contains(right)).then(|| with_exposed_provenance_mut::<u8>(start))
        };
        let update = |change: &dyn Fn(u64) -> Option<u64>| {
            let word = reach(Rights::ATOMIC, WORD).filter(|_| start % WORD == 0)?;
            let mut old = [0; WORD];
            // SAFETY: the word is within an entry that the peer may write.
            unsafe { load_shared(word, old.as_mut_ptr(), WORD) };
            let old = u64::from_ne_bytes(old);
            if let Some(new) = change(old) {
                // SAFETY: as above. Only this link's peer can write it, one request at a time.
                unsafe { store_shared(new.to_ne_bytes().as_ptr(), word, WORD) };
            }
            Some(old.to_be_bytes().to_vec())
        };
        match verb {
            Verb::Read => {
                let source = reach(Rights::READ, length)?;
                let mut bytes = Vec::with_capacity(length);
                // SAFETY: the range is within an entry, and the copy fills the vector.
                unsafe {
                    load_shared(source, bytes.as_mut_ptr(), length);
                    bytes.set_len(length);
                }
                Some(bytes)
            }
            Verb::Write | Verb::Bind => {
                let target = reach(Rights::WRITE, payload.len())?;
                // SAFETY: the range is within an entry that the peer may write.
                unsafe { store_shared(payload.as_ptr(), target, payload.len()) };
                Some(Vec::new())
            }
            Verb::CompareAndSwap { expected, new } => {
                update(&|old| (old == expected).then_some(new))
            }
            Verb::FetchAdd { addend } => update(&|old| Some(old.wrapping_add(addend))),
        }
    }
}

/// Dropping it ends the peer's access.
pub(crate) struct Entry {
    table: Arc<Table>,
    pub remote: RemoteAddress,
    length: usize,
    _memory: KeepAlive,
}

impl Entry {
    /// For memory that is writable, and to which no reference exists.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        let target = self.at(offset, source.len())?;
        // SAFETY: the range lies within the memory, and only a grant, which owns that, copies in.
        unsafe { store_shared(source.as_ptr(), target, source.len()) };
        Ok(())
    }

    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let source = self.at(offset, target.len())?;
        // SAFETY: the range lies within the memory.
        unsafe { load_shared(source, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    fn at(&self, offset: usize, length: usize) -> Result<*mut u8> {
        match offset
            .checked_add(length)
            .is_some_and(|end| end <= self.length)
        {
            true => Ok(with_exposed_provenance_mut(
                self.remote.address as usize + offset,
            )),
            false => Err(Error::invalid("the range is outside the memory")),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.table.0.lock().remove(&self.remote.key);
    }
}
