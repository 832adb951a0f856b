//! The buffers of segments that have been read, which the next replies are read into.
//!
//! glibc gives the pages of a large freed buffer back to the system. Faulting them in again costs a
//! connection's thread as much as reading the socket does.

use std::collections::VecDeque;

use parking_lot::Mutex;

/// The allocator reuses smaller buffers by itself.
const SMALLEST: usize = 32 << 10;

/// The connections' threads take buffers, and the decoding threads give them back.
pub struct SpareBuffers {
    most_bytes: usize,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// The newest is last.
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl SpareBuffers {
    /// It keeps up to so many bytes.
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, kept: Mutex::default() }
    }

    /// An empty buffer for `size` bytes, with up to an eighth more.
    pub(crate) fn take(&self, size: usize) -> Vec<u8> {
        if !(SMALLEST..=self.most_bytes).contains(&size) {
            return Vec::with_capacity(size);
        }
        let mut kept = self.kept.lock();
        let fits = |it: &Vec<u8>| (size..=size + size / 8).contains(&it.capacity());
        let spare = kept.buffers.iter().rposition(fits).and_then(|at| kept.buffers.remove(at));
        kept.bytes -= spare.as_ref().map_or(0, Vec::capacity);
        drop(kept);
        // Rounded up, it also fits the replies that are a little larger.
        let rounded = size.next_multiple_of(size.next_power_of_two() / 16);
        spare.unwrap_or_else(|| Vec::with_capacity(rounded))
    }

    /// Keeps a buffer, in place of the oldest ones if need be.
    pub(super) fn give_back(&self, mut buffer: Vec<u8>) {
        if !(SMALLEST..=self.most_bytes).contains(&buffer.capacity()) {
            return;
        }
        buffer.clear();
        let mut kept = self.kept.lock();
        kept.bytes += buffer.capacity();
        kept.buffers.push_back(buffer);
        while kept.bytes > self.most_bytes {
            kept.bytes -= kept.buffers.pop_front().map_or(0, |oldest| oldest.capacity());
        }
    }

    pub(crate) fn clear(&self) {
        *self.kept.lock() = Kept::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_serves_a_reply_of_about_its_size() {
        let spares = SpareBuffers::new(1 << 20);
        let mut first = spares.take(100_000);
        first.push(1);
        let address = first.as_ptr();
        spares.give_back(first);
        let [smaller, larger, similar] = [80_000, 120_000, 101_000].map(|size| spares.take(size));
        assert!(smaller.as_ptr() != address && larger.as_ptr() != address);
        assert_eq!((similar.as_ptr(), similar.len()), (address, 0));
    }

    #[test]
    fn it_keeps_the_newest_buffers_within_its_limit() {
        let spares = SpareBuffers::new(250_000);
        for size in [100_000, 100_001, 100_002, 250_001] {
            spares.give_back(Vec::with_capacity(size));
        }
        let kept = Vec::from_iter(spares.kept.lock().buffers.iter().map(Vec::capacity));
        assert_eq!(kept, [100_001, 100_002]);
    }
}
