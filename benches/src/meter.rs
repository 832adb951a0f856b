//! The handler that every Rust contender calls, and the measurement of its steady state. The Rust
//! peer includes this file, and `Meter.java` and `meter.go` do the same for the other peers.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::hint::black_box;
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
const CACHE_LINE_BYTES: usize = 64;

/// With a quick handler, threads that share one counter would mostly measure that counter. So each
/// thread counts in one of this many, and adds them all up only once in `SUM_EVERY` records.
const COUNTERS: usize = 16;
const SUM_EVERY: u64 = 256;

/// What the handler does.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum HandlerWork {
    Nothing,
    /// It reads the value, and awaits once unless its contender only polls.
    Yield,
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
    /// The busiest single thread that is not tokio's. More cores would not share its work.
    pub(crate) busiest_thread: Option<ThreadLoad>,
    /// For lowmark's `run`: the size of the future that the handler returns.
    pub(crate) handler_future_bytes: Option<usize>,
    /// The time from the consumer's start to the end of its shutdown.
    pub(crate) whole_run: Option<Duration>,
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

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ThreadLoad {
    pub(crate) name: String,
    /// The thread's CPU time over the wall time.
    pub(crate) busy_cores: f64,
}

/// A thread's CPU time since it started.
struct ThreadTime {
    name: String,
    nanos: u64,
}

/// The counters at one moment.
pub(crate) struct CounterSnapshot {
    at: Duration,
    cpu: Duration,
    /// By thread id.
    threads: BTreeMap<OsString, ThreadTime>,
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
        let is_quick = matches!(config.work, HandlerWork::Nothing | HandlerWork::Yield);
        let counters = if is_quick && is_long { COUNTERS } else { 1 };
        let handled = (0..counters).map(|_| PaddedCounter::default()).collect();
        let is_exact = AtomicBool::new(counters == 1);
        let (snapshots, handler_nanos, latencies, done) = Default::default();
        let meter = Self { config, snapshots, handled, is_exact, handler_nanos, latencies, done };
        Box::leak(Box::new(meter))
    }

    /// Does any work. Its future has room for a timer even if the work needs none.
    #[inline]
    pub(crate) async fn handle(&self, value: Option<&[u8]>) {
        match self.config.work {
            HandlerWork::Yield => self.read_and_yield(value).await,
            HandlerWork::Wait => self.sleep(value.unwrap_or_default()).await,
            _ => self.handle_blocking(value),
        }
    }

    #[inline]
    pub(crate) async fn read_and_yield(&self, value: Option<&[u8]>) {
        read(value.unwrap_or_default());
        tokio::task::yield_now().await;
        self.count(1);
    }

    #[inline]
    pub(crate) async fn sleep(&self, value: &[u8]) {
        let start = Instant::now();
        tokio::time::sleep(wait(value)).await;
        self.waited(value, start);
        self.count(1);
    }

    #[inline]
    pub(crate) fn handle_blocking(&self, value: Option<&[u8]>) {
        match (self.config.work, value.unwrap_or_default()) {
            (HandlerWork::Nothing, _) => {}
            (HandlerWork::Yield, value) => read(value),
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
            threads: thread_times(),
        }
    }

    pub(crate) fn sample(&self) -> Result<Sample> {
        let [start, end] = self.snapshots.each_ref().map(OnceLock::get);
        let (start, end) = start.zip(end).context("it ended before its records did")?;
        self.between(start, end)
    }

    pub(crate) fn between(&self, start: &CounterSnapshot, end: &CounterSnapshot) -> Result<Sample> {
        let nanos = (end.at - start.at).as_nanos() as f64;
        let mut loads = Vec::new();
        let mut threads = BTreeMap::new();
        for (id, thread) in &end.threads {
            let before = start.threads.get(id).map_or(0, |thread| thread.nanos);
            let busy_cores = thread.nanos.saturating_sub(before) as f64 / nanos;
            *threads.entry(thread.name.clone()).or_default() += busy_cores;
            loads.push(ThreadLoad { name: thread.name.clone(), busy_cores });
        }
        // There are as many of these threads as cores.
        let is_in_pool = |name: &str| name.starts_with("tokio-") || name == "lowmark-decode";
        let serial = loads.into_iter().filter(|thread| !is_in_pool(&thread.name));
        let handled = self.handled();
        let mut latencies = self.latencies.lock().expect("no handler panics");
        latencies.sort();
        Ok(Sample {
            handled,
            rate: (end.handled - start.handled) as f64 * 1e9 / nanos,
            busy_slots: (end.handler_nanos - start.handler_nanos) as f64 / nanos,
            busy_cores: (end.cpu - start.cpu).as_nanos() as f64 / nanos,
            threads,
            busiest_thread: serial.max_by(|a, b| a.busy_cores.total_cmp(&b.busy_cores)),
            window: [start.at, end.at],
            peak_mebibytes: Some(peak_kibibytes()? / 1024.0),
            p99_millis: latencies.get(latencies.len() * 99 / 100).map(|t| t.as_secs_f64() * 1e3),
            ..Sample::default()
        })
    }
}

/// Reads a byte in each cache line of a value, which brings all of it to this core.
#[inline]
pub(crate) fn read(value: &[u8]) {
    black_box(value.iter().step_by(CACHE_LINE_BYTES).fold(0, |sum, byte| sum ^ byte));
}

fn wait(value: &[u8]) -> Duration {
    Duration::from_millis(
        u16::from_le_bytes(value[WAIT_MILLIS].try_into().expect("it has 2 bytes")).into(),
    )
}

pub(crate) fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().expect("it is positive")
}

fn thread_times() -> BTreeMap<OsString, ThreadTime> {
    let mut all = BTreeMap::new();
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let read = |file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
        let nanos = read("schedstat").split(' ').next().and_then(|nanos| nanos.parse().ok());
        let name = read("comm").trim().to_owned();
        all.insert(task.file_name(), ThreadTime { name, nanos: nanos.unwrap_or(0) });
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

    fn meter() -> &'static Meter {
        let (brokers, properties, topic, group, slots, threads, memory_budget) = Default::default();
        Meter::new(RunConfig {
            brokers,
            properties,
            topic,
            group,
            work: HandlerWork::Yield,
            slots,
            threads,
            memory_budget,
            records: 300_001,
            from: 30_000,
            to: 270_000,
        })
    }

    #[test]
    fn counters_of_several_threads_notice_exactly_the_last_record() {
        let meter = meter();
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

    #[test]
    fn the_busiest_thread_is_one_thread_and_not_tokios() {
        let snapshot = |millis, threads: [(&str, u64); 4]| {
            let thread = |(id, (name, millis)): (usize, (&str, u64))| {
                let time = ThreadTime { name: name.to_owned(), nanos: millis * 1_000_000 };
                (id.to_string().into(), time)
            };
            let threads = threads.into_iter().enumerate().map(thread).collect();
            let at = Duration::from_millis(millis);
            CounterSnapshot { at, cpu: at, threads, handled: 0, handler_nanos: 0 }
        };
        let start =
            snapshot(0, [("tokio-rt-worker", 0), ("fetch", 900), ("fetch", 0), ("driver", 0)]);
        let end = snapshot(
            1000,
            [("tokio-rt-worker", 900), ("fetch", 1150), ("fetch", 250), ("driver", 375)],
        );
        let sample = meter().between(&start, &end).unwrap();
        let busiest = sample.busiest_thread.unwrap();
        assert_eq!((busiest.name.as_str(), busiest.busy_cores), ("driver", 0.375));
        assert_eq!(sample.threads["fetch"], 0.5);
    }
}
