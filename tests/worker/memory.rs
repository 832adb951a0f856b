//! Writes this process's peak resident memory to the ledger, for the `Bounded` checker.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lowmark_testkit::{PeakResidentMemory, Recorder, Resource};

const PERIOD: Duration = Duration::from_millis(50);

/// A thread that records each new peak at once, because the process may be killed at any moment.
/// Dropping the watcher takes a last sample.
pub(crate) struct MemoryWatcher(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl MemoryWatcher {
    pub(crate) fn start(recorder: Recorder, allowed: u64) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let (mut memory, mut recorded) = (PeakResidentMemory::default(), 0);
            let mut is_last = false;
            loop {
                let peak = memory.sample();
                if peak > recorded {
                    recorder.used(Resource::ResidentBytes, peak, allowed);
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
