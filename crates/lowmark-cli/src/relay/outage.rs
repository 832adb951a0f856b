//! Tells an outage of the service from the failures of single records, and keeps it from being flooded.
//!
//! Each record backs off by itself, but a backlog has a great many of them. So once many records have failed
//! in a row, the relay keeps only a few slots, and each waits before its request. The first good answer ends that.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use lowmark::{Control, Record};

/// The service counts as down once so many different records have failed since its last good answer.
const RECORDS: usize = 32;
/// That makes ten requests a second. There are several slots, so that one slow request stops nothing.
const SLOTS: usize = 8;
const PAUSE: Duration = Duration::from_millis(800);

/// Records, by topic, partition and offset.
type Failed = HashSet<(Box<str>, i32, i64)>;

pub(super) struct Outage {
    control: Control,
    concurrency: usize,
    failed: Mutex<Failed>,
    /// These change only under that lock. They keep the requests to a healthy service from taking it.
    has_failures: AtomicBool,
    is_slowed: AtomicBool,
}

impl Outage {
    pub(super) fn new(control: Control) -> Self {
        let concurrency = control.status().concurrency;
        let (failed, has_failures, is_slowed) = Default::default();
        Self { control, concurrency, failed, has_failures, is_slowed }
    }

    pub(super) async fn wait_for_turn(&self) {
        if self.is_slowed.load(Ordering::Relaxed) {
            tokio::time::sleep(PAUSE.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    /// Returns whether the service is down. Timeouts cannot flood it, so they slow nothing down.
    pub(super) fn note_timeout(&self, record: &Record) -> bool {
        self.add(record).len() == RECORDS
    }

    /// Returns whether the service is down.
    pub(super) fn note_failure(&self, record: &Record) -> bool {
        let failed = self.add(record);
        if failed.len() == RECORDS && !self.is_slowed.swap(true, Ordering::Relaxed) {
            self.control.set_concurrency(SLOTS.min(self.concurrency)).expect("it is above 0");
            tracing::warn!(target: "lowmark", "the service seems to be down, so requests are slowed");
        }
        failed.len() == RECORDS
    }

    pub(super) fn note_answer(&self) {
        if !self.has_failures.load(Ordering::Relaxed) {
            return;
        }
        let mut failed = self.lock();
        failed.clear();
        self.has_failures.store(false, Ordering::Relaxed);
        if self.is_slowed.swap(false, Ordering::Relaxed) {
            self.control.set_concurrency(self.concurrency).expect("it is above 0");
            tracing::info!(target: "lowmark", "the service answers again");
        }
    }

    fn add(&self, record: &Record) -> MutexGuard<'_, Failed> {
        let mut failed = self.lock();
        if failed.len() < RECORDS {
            failed.insert((record.topic().into(), record.partition(), record.offset()));
        }
        self.has_failures.store(true, Ordering::Relaxed);
        failed
    }

    fn lock(&self) -> MutexGuard<'_, Failed> {
        self.failed.lock().expect("nothing panics under this lock")
    }
}
