//! The handler that every contender calls, and the measurement of its steady state.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::workload::Workload;

/// One heat's figures.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// Records per second.
    pub(crate) rate: f64,
    /// Total handler time / (slots × wall time).
    pub(crate) utilisation: Option<f64>,
    pub(crate) cpu_micros_per_record: f64,
    pub(crate) peak_mebibytes: f64,
}

struct Mark {
    at: Instant,
    cpu: Duration,
    handler_nanos: u64,
}

/// Measures from the end of the first tenth of the records to the start of the last.
pub(crate) struct Meter {
    workload: Workload,
    records: u64,
    window: [u64; 2],
    marks: [OnceLock<Mark>; 2],
    handled: AtomicU64,
    handler_nanos: AtomicU64,
    pub(crate) done: Notify,
}

impl Meter {
    pub(crate) fn new(workload: Workload, records: u64) -> Self {
        let (marks, handled, handler_nanos, done) = Default::default();
        let window = [records / 10, records - records / 10];
        Self { workload, records, window, marks, handled, handler_nanos, done }
    }

    #[inline]
    pub(crate) async fn handle(&self, value: Option<&[u8]>) {
        if let Some(wait) = self.workload.wait(value) {
            let start = Instant::now();
            tokio::time::sleep(wait).await;
            self.handler_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
        self.count();
    }

    #[inline]
    pub(crate) fn handle_blocking(&self, value: Option<&[u8]>) {
        if let Some(wait) = self.workload.wait(value) {
            std::thread::sleep(wait);
            self.handler_nanos.fetch_add(wait.as_nanos() as u64, Relaxed);
        }
        self.count();
    }

    #[inline]
    pub(crate) fn count(&self) {
        let handled = self.handled.fetch_add(1, Relaxed) + 1;
        if let Some(edge) = self.window.iter().position(|&edge| edge == handled) {
            self.marks[edge].get_or_init(|| Mark {
                at: Instant::now(),
                cpu: clock_gettime(ClockId::ProcessCPUTime).try_into().expect("it is positive"),
                handler_nanos: self.handler_nanos.load(Relaxed),
            });
        } else if handled == self.records {
            self.done.notify_one();
        }
    }

    pub(crate) fn sample(&self) -> Result<Sample> {
        let handled = self.handled.load(Relaxed);
        ensure!(handled == self.records, "{handled} records were handled, of {}", self.records);
        let [start, end] = self.marks.each_ref().map(|mark| mark.get().expect("all were handled"));
        let (records, seconds) = ((self.window[1] - self.window[0]) as f64, end.at - start.at);
        let busy = Duration::from_nanos(end.handler_nanos - start.handler_nanos);
        Ok(Sample {
            rate: records / seconds.as_secs_f64(),
            utilisation: self.workload.slots().map(|n| busy.div_duration_f64(seconds) / n as f64),
            cpu_micros_per_record: (end.cpu - start.cpu).as_secs_f64() * 1e6 / records,
            peak_mebibytes: peak_kibibytes()? / 1024.0,
        })
    }
}

/// `getrusage` would count the parent's memory at the time of the fork.
fn peak_kibibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status").context("benchmarks need Linux")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("the kernel gives no peak memory")?.trim().parse()?)
}
