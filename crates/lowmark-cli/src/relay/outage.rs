//! Keeps a service that is down from being flooded.
//!
//! Each record backs off by itself, but a backlog has a great many of them. So after many failures in a row
//! the relay keeps only a few slots, and each waits before its request. The first good answer ends that.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use lowmark::Control;

/// The service counts as down after so many failures without a good answer between them.
const FAILURES: u32 = 32;
/// That makes ten requests a second. There are several slots, so that one slow request stops nothing.
const SLOTS: usize = 8;
const PAUSE: Duration = Duration::from_millis(800);

pub(super) struct Outage {
    control: Control,
    concurrency: usize,
    failures: AtomicU32,
    /// Whether the slots have been reduced.
    is_slowed: Mutex<bool>,
}

impl Outage {
    pub(super) fn new(control: Control) -> Self {
        let concurrency = control.status().concurrency;
        Self { control, concurrency, failures: AtomicU32::new(0), is_slowed: Mutex::new(false) }
    }

    pub(super) fn is_down(&self) -> bool {
        self.failures.load(Ordering::Relaxed) >= FAILURES
    }

    pub(super) async fn wait_for_turn(&self) {
        if self.is_down() {
            tokio::time::sleep(PAUSE.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    pub(super) fn note_failure(&self) {
        let count = |failures| (failures < FAILURES).then_some(failures + 1);
        if self.failures.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count)
            == Ok(FAILURES - 1)
        {
            self.set_slots();
        }
    }

    pub(super) fn note_answer(&self) {
        if self.failures.load(Ordering::Relaxed) > 0
            && self.failures.swap(0, Ordering::Relaxed) >= FAILURES
        {
            self.set_slots();
        }
    }

    /// It reads the state under the lock, so that the last of two racing calls is right.
    fn set_slots(&self) {
        let mut is_slowed = self.is_slowed.lock().expect("nothing panics under this lock");
        if *is_slowed != self.is_down() {
            *is_slowed = !*is_slowed;
            let slots = if *is_slowed { SLOTS.min(self.concurrency) } else { self.concurrency };
            self.control.set_concurrency(slots).expect("it is above 0");
            match *is_slowed {
                true => {
                    tracing::warn!(target: "lowmark", "the service seems to be down, so requests are slowed")
                }
                false => tracing::info!(target: "lowmark", "the service answers again"),
            }
        }
    }
}
