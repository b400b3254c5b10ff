//! The program's memory: who may touch it, and the copies to and from it.

mod copy;
mod keys;
mod region;
mod stores;

pub use copy::{Segments, gather, scatter, total_length};
pub use keys::{Extent, KeyTable, LocalKeys};
pub use region::{Region, Window};
pub use stores::{StoreTuner, Stores};
