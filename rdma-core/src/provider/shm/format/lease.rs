//! The keys under which a peer may copy memory itself, in place of asking for each READ.
//!
//! Each slot is a sequence lock. The owner of the memory publishes a lease with a serial number
//! that it never uses again, and clears the number before deregistration returns. The peer copies
//! first and looks at the number afterwards: if it is still there, so was the key, throughout.

use super::sync::{AtomicU64, fence};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const LEASES: usize = if cfg!(all(test, rdma_loom)) { 1 } else { 32 };

/// In a slot's key word.
const CONSTANT: u64 = 1 << 32;

/// A range of the owner's addresses that `key` opens for reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub slot: u8,
    /// Never 0.
    pub serial: u64,
    pub key: u32,
    pub start: u64,
    pub length: u64,
    /// No request writes there, so a READ need not wait for earlier ones.
    pub is_constant: bool,
}

impl Lease {
    /// Where `length` bytes at `address` start in the range, if they lie in it.
    #[inline]
    pub fn offset_of(&self, address: u64, length: u32) -> Option<usize> {
        let offset = address.checked_sub(self.start)?;
        (offset.checked_add(length.into())? <= self.length).then_some(offset as usize)
    }
}

#[derive(Default)]
#[repr(C)]
struct Slot {
    /// 0 while it is vacant.
    serial: AtomicU64,
    key: AtomicU64,
    start: AtomicU64,
    length: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
pub struct LeaseTable([Slot; LEASES]);

impl LeaseTable {
    /// Finds `lease` a slot, unless the table is full. Only one thread may publish at a time.
    pub fn publish(&self, mut lease: Lease) -> Option<Lease> {
        let index = self
            .0
            .iter()
            .position(|slot| slot.serial.load(Acquire) == 0)?;
        let slot = &self.0[index];
        fence(Release);
        let flags = CONSTANT * u64::from(lease.is_constant);
        slot.key.store(flags | u64::from(lease.key), Relaxed);
        slot.start.store(lease.start, Relaxed);
        slot.length.store(lease.length, Relaxed);
        slot.serial.store(lease.serial, Release);
        lease.slot = index as u8;
        Some(lease)
    }

    /// A peer that sees anything written after this sees the revocation too.
    pub fn revoke(&self, lease: &Lease) {
        self.0[usize::from(lease.slot)].serial.store(0, Release);
        fence(SeqCst);
    }

    pub fn find(&self, key: u32) -> Option<Lease> {
        self.0.iter().zip(0..).find_map(|(slot, index)| {
            let serial = slot.serial.load(Acquire);
            let word = slot.key.load(Relaxed);
            if serial == 0 || word as u32 != key {
                return None;
            }
            let (start, length) = (slot.start.load(Relaxed), slot.length.load(Relaxed));
            Some(Lease {
                slot: index,
                serial,
                key,
                start,
                length,
                is_constant: word & CONSTANT != 0,
            })
            .filter(|lease| self.holds(lease))
        })
    }

    /// Whether `lease` has outlasted everything that this thread has read so far.
    #[inline]
    pub fn holds(&self, lease: &Lease) -> bool {
        fence(Acquire);
        self.0[usize::from(lease.slot)].serial.load(Relaxed) == lease.serial
    }
}
