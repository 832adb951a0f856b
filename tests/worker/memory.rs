//! Writes this process's peak resident memory to the ledger, for the `Bounded` checker.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lowmark::Control;
use lowmark_testkit::{
    PeakResidentMemory, Recorder, Resource, allowed_resident_bytes, librdkafka_prefetch_bytes,
};

const PERIOD: Duration = Duration::from_millis(50);

/// What decides how much resident memory the process is allowed.
pub(crate) struct MemoryBound {
    pub(crate) budget: usize,
    pub(crate) largest_batch: usize,
    /// Whether it uses librdkafka's fetcher, whose prefetch is outside the budget.
    pub(crate) fallback: bool,
}

impl MemoryBound {
    fn allowed(&self, partitions: usize) -> u64 {
        let prefetch = librdkafka_prefetch_bytes(self.budget as u64, partitions as u64);
        allowed_resident_bytes(self.budget as u64, self.largest_batch as u64)
            + if self.fallback { prefetch } else { 0 }
    }
}

/// A thread that records each new peak at once, because the process may be killed at any moment.
/// Dropping the watcher takes a last sample.
pub(crate) struct MemoryWatcher(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl MemoryWatcher {
    pub(crate) fn start(recorder: Recorder, control: Control, bound: MemoryBound) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let (mut memory, mut recorded, mut partitions) = (PeakResidentMemory::default(), 0, 0);
            let mut is_last = false;
            loop {
                let peak = memory.sample();
                partitions = control.status().partitions.len().max(partitions);
                if peak > recorded {
                    recorder.used(Resource::ResidentBytes, peak, bound.allowed(partitions));
                    recorded = peak;
                }
                if is_last {
                    return;
                }
                is_last = stopped.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout);
            }
        });
        Self(Some((stop, thread)))
    }
}

impl Drop for MemoryWatcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().expect("the memory can be read");
        }
    }
}
