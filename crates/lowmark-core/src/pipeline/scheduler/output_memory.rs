//! The memory for queued outputs, and how it slows the partitions down.
//!
//! Outputs that a write can take free their memory by themselves, so while there are too many of
//! them, no record starts. Outputs that are held back wait for other records. While there are too
//! many of those, their partitions start only the records before them.

use crate::pipeline::partition::OutputBytes;

/// The queued outputs of all partitions.
#[derive(Default)]
pub(in crate::pipeline) struct OutputMemory {
    /// Their part of the budget. It is 0 if no outputs are used.
    size: usize,
    bytes: OutputBytes,
    /// A write is due from so many writable bytes on.
    due_at: usize,
    /// Whether a write is in flight, whose end will wake the driver anyway.
    is_writing: bool,
}

impl OutputMemory {
    pub(in crate::pipeline) fn new(size: usize, writes_at_once: bool) -> Self {
        Self { size, due_at: if writes_at_once { 1 } else { size / 4 }, ..Self::default() }
    }

    pub(super) fn is_used(&self) -> bool {
        self.size > 0
    }

    pub(in crate::pipeline) fn used(&self) -> usize {
        self.bytes.writable + self.bytes.held_back
    }

    /// Whether no record may start.
    pub(in crate::pipeline) fn is_full(&self) -> bool {
        self.is_used() && self.bytes.writable >= self.size / 4 * 3
    }

    /// Whether the partitions that hold outputs back may start only the records before those.
    pub(in crate::pipeline) fn holds_back_too_much(&self) -> bool {
        self.bytes.held_back >= self.size / 4
    }

    /// Whether all partitions together have enough outputs for a write.
    pub(in crate::pipeline) fn is_write_due(&self) -> bool {
        self.is_enough(self.bytes.writable)
    }

    pub(in crate::pipeline) fn is_enough(&self, writable: usize) -> bool {
        self.is_used() && writable >= self.due_at
    }

    /// A partition's part of a write of about `most_bytes`. They share it as they share the outputs.
    pub(in crate::pipeline) fn share_of_write(&self, own: OutputBytes, most_bytes: usize) -> usize {
        if self.bytes.writable <= most_bytes && self.bytes.held_back == 0 {
            return usize::MAX;
        }
        let part = (own.writable + own.held_back) as f64 / self.bytes.writable.max(1) as f64;
        ((most_bytes as f64 * part.min(1.0)) as usize).max(1)
    }

    pub(in crate::pipeline) fn set_writing(&mut self, is_writing: bool) {
        self.is_writing = is_writing;
    }

    /// Replaces one partition's bytes. Returns whether the driver must begin a write.
    #[must_use]
    pub(super) fn change(&mut self, before: OutputBytes, now: OutputBytes) -> bool {
        self.bytes.writable = self.bytes.writable - before.writable + now.writable;
        self.bytes.held_back = self.bytes.held_back - before.held_back + now.held_back;
        now.writable > before.writable && self.is_write_due() && !self.is_writing
    }
}
