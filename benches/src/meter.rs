//! The handler that every Rust contender calls, and the measurement of its steady state. The Rust
//! peer includes this file, and `Meter.java` and `meter.go` do the same for the other peers.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// The bytes of a record's value that say how many milliseconds the handler waits.
pub(crate) const WAIT_MILLIS: std::ops::Range<usize> = 0..2;
/// The byte that is 1 if the wait counts towards the utilisation, and otherwise 0.
pub(crate) const IS_COUNTED: usize = 2;
/// The bytes with the monotonic clock's nanoseconds at which the record was sent.
pub(crate) const SENT_AT: std::ops::Range<usize> = 8..16;

/// librdkafka's fetching, tuned for the contenders that leave it to the user.
pub(crate) const FETCH_TUNING: [(&str, &str); 4] = [
    // By default a full queue stops the fetching for a second (`rdkafka_conf.c`).
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "10"),
    // A short queue stays in the CPU's cache.
    ("queued.min.messages", "20000"),
    ("max.partition.fetch.bytes", "262144"),
];

const SPIN_TIME: Duration = Duration::from_micros(100);

/// With an empty handler, threads that share one counter would mostly measure that counter. So each
/// thread counts in one of this many, and adds them all up only once in `SUM_EVERY` records.
const COUNTERS: usize = 16;
const SUM_EVERY: u64 = 256;

/// What the handler does.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum HandlerWork {
    Nothing,
    /// It waits for as long as the value says.
    Wait,
    /// It uses 100 µs of its thread's CPU time.
    SpinCpu,
    /// It notes how long ago the value was sent.
    MeasureLatency,
}

/// One contender's run in one round.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunConfig {
    pub(crate) brokers: String,
    /// More librdkafka properties, for lowmark and the baselines.
    pub(crate) properties: Vec<(String, String)>,
    pub(crate) topic: String,
    pub(crate) group: String,
    pub(crate) work: HandlerWork,
    /// The concurrency. `None` leaves it to the contender.
    pub(crate) slots: Option<usize>,
    /// tokio's worker threads. `None` is one for each core.
    pub(crate) threads: Option<usize>,
    /// lowmark's `memory_budget`, in bytes.
    pub(crate) memory_budget: usize,
    pub(crate) records: u64,
    /// The numbers of finished records between which the run is timed.
    pub(crate) from: u64,
    pub(crate) to: u64,
}

/// The measurements of one run.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Sample {
    pub(crate) handled: u64,
    /// Records per second.
    pub(crate) rate: f64,
    /// The handlers' total time over the wall time.
    pub(crate) busy_slots: f64,
    /// The process's CPU time over the wall time.
    pub(crate) busy_cores: f64,
    /// `busy_cores`, by thread name.
    pub(crate) threads: BTreeMap<String, f64>,
    /// The start and the end of the timed part, on the monotonic clock.
    pub(crate) window: [Duration; 2],
    /// The peak resident memory, unless it says more about an adapter than about its contender.
    pub(crate) peak_mebibytes: Option<f64>,
    pub(crate) p99_millis: Option<f64>,
    /// The records that ran again after a kill.
    pub(crate) replayed: Option<u64>,
    /// After a kill: the records per second of the restarted process.
    pub(crate) catch_up_rate: Option<f64>,
    /// The bytes that the counting proxy saw in the whole run, with its restart.
    pub(crate) received_bytes: Option<u64>,
    /// For lowmark: what `peak_mebibytes` must not exceed.
    pub(crate) memory_bound_mebibytes: Option<f64>,
    /// What the counting proxy saw in the timed part.
    pub(crate) fetches_per_second: Option<f64>,
    pub(crate) received_bytes_per_second: Option<f64>,
    /// The bytes received, over the bytes of the values that were handled.
    pub(crate) received_per_handled: Option<f64>,
}

/// The counters at one moment.
pub(crate) struct CounterSnapshot {
    at: Duration,
    cpu: Duration,
    threads: BTreeMap<String, u64>,
    handled: u64,
    handler_nanos: u64,
}

/// A counter that shares its cache line with no other.
#[derive(Default)]
#[repr(align(128))]
struct PaddedCounter(AtomicU64);

pub(crate) struct Meter {
    pub(crate) config: RunConfig,
    snapshots: [OnceLock<CounterSnapshot>; 2],
    handled: Box<[PaddedCounter]>,
    /// Whether the counters are added up at every record, so that the last one is noticed.
    is_exact: AtomicBool,
    handler_nanos: AtomicU64,
    latencies: Mutex<Vec<Duration>>,
    pub(crate) done: Notify,
}

impl Meter {
    pub(crate) fn new(config: RunConfig) -> &'static Self {
        // The records after the timed part must be enough for a sum to notice that it has ended.
        let is_long = config.records.saturating_sub(config.to) > 4 * COUNTERS as u64 * SUM_EVERY;
        let counters = if config.work == HandlerWork::Nothing && is_long { COUNTERS } else { 1 };
        let handled = (0..counters).map(|_| PaddedCounter::default()).collect();
        let is_exact = AtomicBool::new(counters == 1);
        let (snapshots, handler_nanos, latencies, done) = Default::default();
        let meter = Self { config, snapshots, handled, is_exact, handler_nanos, latencies, done };
        Box::leak(Box::new(meter))
    }

    #[inline]
    pub(crate) async fn handle(&self, value: Option<&[u8]>) {
        let Some(value) = value.filter(|_| self.config.work == HandlerWork::Wait) else {
            return self.handle_blocking(value);
        };
        let start = Instant::now();
        tokio::time::sleep(wait(value)).await;
        self.waited(value, start);
        self.count(1);
    }

    #[inline]
    pub(crate) fn handle_blocking(&self, value: Option<&[u8]>) {
        match (self.config.work, value.unwrap_or_default()) {
            (HandlerWork::Nothing, _) => {}
            (HandlerWork::Wait, value) => {
                let start = Instant::now();
                std::thread::sleep(wait(value));
                self.waited(value, start);
            }
            (HandlerWork::SpinCpu, _) => {
                let end = clock(ClockId::ThreadCPUTime) + SPIN_TIME;
                while clock(ClockId::ThreadCPUTime) < end {}
            }
            (HandlerWork::MeasureLatency, value) => {
                let sent = u64::from_le_bytes(value[SENT_AT].try_into().expect("it has 8 bytes"));
                let latency = clock(ClockId::Monotonic) - Duration::from_nanos(sent);
                if (self.config.from..self.config.to).contains(&self.handled()) {
                    self.latencies.lock().expect("no handler panics").push(latency);
                }
            }
        }
        self.count(1);
    }

    fn waited(&self, value: &[u8], start: Instant) {
        let nanos = start.elapsed().as_nanos() as u64 * u64::from(value[IS_COUNTED]);
        self.handler_nanos.fetch_add(nanos, Relaxed);
    }

    /// Counts finished records.
    #[inline]
    pub(crate) fn count(&self, records: u64) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed) % COUNTERS);
        let counter = self.handled.get(THREAD.with(|&thread| thread)).unwrap_or(&self.handled[0]);
        let before = counter.0.fetch_add(records, SeqCst);
        if before % SUM_EVERY + records >= SUM_EVERY || self.is_exact.load(SeqCst) {
            self.check_progress();
        }
    }

    /// Takes the snapshots at the start and the end of the timed part, and signals the last record.
    fn check_progress(&self) {
        let handled = self.handled();
        if handled >= self.config.to {
            self.is_exact.store(true, SeqCst);
        }
        for (edge, snapshot) in [self.config.from, self.config.to].iter().zip(&self.snapshots) {
            if handled >= *edge {
                snapshot.get_or_init(|| self.snapshot());
            }
        }
        if handled >= self.config.records {
            self.done.notify_one();
        }
    }

    fn handled(&self) -> u64 {
        self.handled.iter().map(|counter| counter.0.load(SeqCst)).sum()
    }

    pub(crate) fn snapshot(&self) -> CounterSnapshot {
        CounterSnapshot {
            at: clock(ClockId::Monotonic),
            cpu: clock(ClockId::ProcessCPUTime),
            handled: self.handled(),
            handler_nanos: self.handler_nanos.load(Relaxed),
            threads: thread_nanos(),
        }
    }

    pub(crate) fn sample(&self) -> Result<Sample> {
        let [start, end] = self.snapshots.each_ref().map(OnceLock::get);
        let (start, end) = start.zip(end).context("it ended before its records did")?;
        self.between(start, end)
    }

    pub(crate) fn between(&self, start: &CounterSnapshot, end: &CounterSnapshot) -> Result<Sample> {
        let nanos = (end.at - start.at).as_nanos() as f64;
        let thread = |(name, &total): (&String, &u64)| {
            let used = total.saturating_sub(start.threads.get(name).copied().unwrap_or(0));
            (name.clone(), used as f64 / nanos)
        };
        let handled = self.handled();
        let mut latencies = self.latencies.lock().expect("no handler panics");
        latencies.sort();
        Ok(Sample {
            handled,
            rate: (end.handled - start.handled) as f64 * 1e9 / nanos,
            busy_slots: (end.handler_nanos - start.handler_nanos) as f64 / nanos,
            busy_cores: (end.cpu - start.cpu).as_nanos() as f64 / nanos,
            threads: end.threads.iter().map(thread).collect(),
            window: [start.at, end.at],
            peak_mebibytes: Some(peak_kibibytes()? / 1024.0),
            p99_millis: latencies.get(latencies.len() * 99 / 100).map(|t| t.as_secs_f64() * 1e3),
            ..Sample::default()
        })
    }
}

fn wait(value: &[u8]) -> Duration {
    Duration::from_millis(
        u16::from_le_bytes(value[WAIT_MILLIS].try_into().expect("it has 2 bytes")).into(),
    )
}

pub(crate) fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().expect("it is positive")
}

fn thread_nanos() -> BTreeMap<String, u64> {
    let mut all = BTreeMap::new();
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let read = |file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
        let nanos = read("schedstat").split(' ').next().and_then(|nanos| nanos.parse().ok());
        *all.entry(read("comm").trim().to_owned()).or_default() += nanos.unwrap_or(0);
    }
    all
}

/// `getrusage` would count the parent's memory at the time of the fork, so this reads `VmHWM`.
fn peak_kibibytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status").context("benchmarks need Linux")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("the kernel gives no peak memory")?.trim().parse()?)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn counters_of_several_threads_notice_exactly_the_last_record() {
        let (brokers, properties, topic, group, slots, threads, memory_budget) = Default::default();
        let meter = Meter::new(RunConfig {
            brokers,
            properties,
            topic,
            group,
            work: HandlerWork::Nothing,
            slots,
            threads,
            memory_budget,
            records: 300_001,
            from: 30_000,
            to: 270_000,
        });
        assert_eq!(meter.handled.len(), COUNTERS);
        std::thread::scope(|scope| {
            for batch in [1, 1, 500] {
                scope.spawn(move || (0..100_000 / batch).for_each(|_| meter.count(batch)));
            }
        });
        assert!(meter.done.notified().now_or_never().is_none());
        meter.count(1);
        assert!(meter.done.notified().now_or_never().is_some());
        assert_eq!(meter.sample().unwrap().handled, 300_001);
    }
}
