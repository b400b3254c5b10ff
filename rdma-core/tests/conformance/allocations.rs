//! The data path stays clear of the allocator.

use crate::support::*;
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn posting_polling_and_arming_allocate_nothing_once_warm() {
    let (client, server) = pair();
    let allocations = |rounds| {
        let before = ALLOCATIONS.get();
        for id in 0..rounds {
            server.receive(id, &[server.segment(0, 64)]);
            server.host.queue.arm().unwrap();
            client.run(SEND, &[client.segment(0, 64)]);
            server.succeeds(id);
            server.host.channel.next_event().unwrap();
        }
        ALLOCATIONS.get() - before
    };
    assert!(ALLOCATIONS.get() > 0, "the allocator is not counting");
    allocations(20);
    assert_eq!(allocations(100), 0);
}
