use bytes::{Bytes, BytesMut};

const SMALLEST_ARENA: usize = 256;
const LARGEST_ARENA: usize = 64 << 10;

/// Memory for small messages that is reused once they have been dropped. It has two halves, since
/// the latest message is often still alive when the next arrives.
#[derive(Default)]
pub(super) struct Arena {
    current: BytesMut,
    previous: BytesMut,
    size: usize,
}

impl Arena {
    /// Up to this length, copying is cheaper than handing a buffer over.
    pub const LONGEST: usize = 16 << 10;

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if !self.current.try_reclaim(bytes.len()) {
            std::mem::swap(&mut self.current, &mut self.previous);
            if !self.current.try_reclaim(bytes.len()) {
                self.size = (self.size * 2)
                    .clamp(SMALLEST_ARENA, LARGEST_ARENA)
                    .max(bytes.len());
                self.current = BytesMut::with_capacity(self.size);
            }
        }
        self.current.extend_from_slice(bytes);
        self.current.split().freeze()
    }
}
