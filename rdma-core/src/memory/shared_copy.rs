//! Copies to and from memory that a peer may be changing.
//!
//! Every access is an atomic one on an aligned 8-byte word or, at the ragged ends, on a byte, so a
//! concurrent change gives a mix of old and new words and never undefined values.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// # Safety
/// `length` bytes at `start` must stay valid for `'a`, with no reference to them but atomic ones.
unsafe fn as_atomics<'a>(
    start: *mut u8,
    length: usize,
) -> (&'a [AtomicU8], &'a [AtomicU64], &'a [AtomicU8]) {
    // SAFETY: the caller vouches for the range, and any eight bytes are a valid `AtomicU64`.
    unsafe { std::slice::from_raw_parts(start.cast::<AtomicU8>(), length).align_to() }
}

/// # Safety
/// `source.len()` bytes at `target` must be valid, with no reference to them but atomic ones.
pub(crate) unsafe fn store_shared(target: *mut u8, source: &[u8]) {
    // SAFETY: the caller's promise.
    let (head, words, tail) = unsafe { as_atomics(target, source.len()) };
    let (source_head, rest) = source.split_at(head.len());
    let (source_words, source_tail) = rest.split_at(words.len() * 8);
    for (cell, byte) in head
        .iter()
        .zip(source_head)
        .chain(tail.iter().zip(source_tail))
    {
        cell.store(*byte, Relaxed);
    }
    for (cell, word) in words.iter().zip(source_words.as_chunks().0) {
        cell.store(u64::from_ne_bytes(*word), Relaxed);
    }
}

/// # Safety
/// `target.len()` bytes at `source` must be valid, with no reference to them but atomic ones.
pub(crate) unsafe fn load_shared(source: *mut u8, target: &mut [u8]) {
    // SAFETY: the caller's promise.
    let (head, words, tail) = unsafe { as_atomics(source, target.len()) };
    let (target_head, rest) = target.split_at_mut(head.len());
    let (target_words, target_tail) = rest.split_at_mut(words.len() * 8);
    for (cell, byte) in head
        .iter()
        .zip(target_head)
        .chain(tail.iter().zip(target_tail))
    {
        *byte = cell.load(Relaxed);
    }
    for (cell, word) in words.iter().zip(target_words.as_chunks_mut().0) {
        *word = cell.load(Relaxed).to_ne_bytes();
    }
}
