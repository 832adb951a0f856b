//! Reports to the `metrics` facade. The driver publishes once a second, from totals that the
//! pipeline keeps anyway, so the record path only times a sample of its attempts.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use lowmark_core::{Counters, PartitionView, Usage};
use metrics::{Label, SharedString, Unit, counter, gauge, histogram};
use parking_lot::Mutex;

use crate::failure::Cause;
use crate::{Failure, OutputStatus, PartitionStatus, Throttle, ThrottleReason, TopicPartition};

/// How often the metrics are published.
pub(crate) const PERIOD: Duration = Duration::from_secs(1);
/// Above this many attempts per period, a random sample of about as many is timed.
const SAMPLES: u32 = 1000;

const WRITE_DURATION: &str = "lowmark_consumer_write_duration_seconds";

type Reading = fn(&PartitionStatus) -> Option<f64>;

/// A metric's name and description, or a label's name and value.
type Pair = (&'static str, &'static str);

const PARTITION_GAUGES: [(&str, &str, Reading); 14] = [
    ("lowmark_consumer_partition_watermark", "The lowest unfinished offset", |p| {
        Some(p.watermark? as f64)
    }),
    ("lowmark_consumer_partition_committed_offset", "The committed offset", |p| {
        Some(p.committed? as f64)
    }),
    ("lowmark_consumer_partition_lag", "Log end minus watermark", |p| Some(p.lag? as f64)),
    ("lowmark_consumer_partition_lead", "Watermark minus log start", |p| Some(p.lead? as f64)),
    ("lowmark_consumer_partition_buffered_records", "Unfinished records in memory", |p| {
        Some(p.buffered as f64)
    }),
    ("lowmark_consumer_partition_failing_records", "Unfinished records that have failed", |p| {
        Some(p.failing as f64)
    }),
    (
        "lowmark_consumer_partition_queued_records",
        "Records whose outputs are not written yet",
        |p| Some(p.queued as f64),
    ),
    ("lowmark_consumer_partition_parked_lanes", "Keys whose records are to be read again", |p| {
        Some(p.parked_lanes as f64)
    }),
    (
        "lowmark_consumer_partition_parked_records",
        "Unfinished records that are not in memory",
        |p| Some(p.parked_records as f64),
    ),
    ("lowmark_consumer_partition_waits_for_room", "1 if it is out of both work and memory", |p| {
        Some(f64::from(p.waits_for_room))
    }),
    (
        "lowmark_consumer_partition_cut_records",
        "Finished records that the checkpoint leaves out",
        |p| Some(p.cut_records as f64),
    ),
    (
        "lowmark_consumer_partition_oldest_unfinished_age_seconds",
        "Time since the timestamp of the record at the watermark",
        |p| p.oldest_unfinished.map_or(Some(0.0), |oldest| Some(oldest.age?.as_secs_f64())),
    ),
    (
        "lowmark_consumer_partition_longest_attempt_seconds",
        "How long the longest attempt has been running",
        |p| Some(p.longest_attempt.map_or(0.0, |it| it.running_for.as_secs_f64())),
    ),
    ("lowmark_consumer_partition_longest_attempt_offset", "The record of that attempt", |p| {
        Some(p.longest_attempt?.offset as f64)
    }),
];

/// Something that happens off the record path, and is counted.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    Commits,
    CommitFailures,
    CutCheckpoints,
    Rebalances,
    Resets,
    LostRecords,
    DeadLetterFailures,
    RefusedOutputs,
    Resolved,
}

/// Each [`Count`]'s name and description, in the enum's order.
const COUNTS: [(&str, &str); 9] = [
    ("lowmark_consumer_commits_total", "Acknowledged commits"),
    ("lowmark_consumer_commit_failures_total", "Commits that failed"),
    ("lowmark_consumer_cut_checkpoints_total", "Checkpoints that did not fit whole"),
    ("lowmark_consumer_rebalances_total", "Assignments received from the group"),
    ("lowmark_consumer_resets_total", "Positions that were no longer in the log"),
    ("lowmark_consumer_lost_records_total", "Offsets that retention or compaction deleted unread"),
    ("lowmark_consumer_dead_letter_failures_total", "Dead-letter writes that failed"),
    ("lowmark_consumer_refused_outputs_total", "Records with an output that cannot be written"),
    (
        "lowmark_consumer_resolved_records_total",
        "Records that an operator skipped or dead-lettered",
    ),
];

/// What any thread can add to.
pub(crate) struct Meters {
    group: Label,
    counts: [AtomicU64; COUNTS.len()],
    failures: [AtomicU64; Cause::ALL.len()],
    /// An attempt is timed if a random number has none of these bits.
    sample_mask: AtomicU32,
    samples: Mutex<Vec<Duration>>,
}

impl Meters {
    pub(crate) fn new(group: &str) -> Self {
        Self {
            group: Label::new("group", SharedString::from_shared(group.into())),
            counts: Default::default(),
            failures: Default::default(),
            sample_mask: AtomicU32::new(0),
            samples: Mutex::default(),
        }
    }

    pub(crate) fn count(&self, count: Count, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Relaxed);
    }

    pub(crate) fn count_failure(&self, failure: &Failure) {
        self.failures[failure.cause() as usize].fetch_add(1, Relaxed);
    }

    /// Whether to time the next attempt.
    #[inline]
    pub(crate) fn is_sampled(&self) -> bool {
        fastrand::u32(..) & self.sample_mask.load(Relaxed) == 0
    }

    pub(crate) fn time_commit(&self, took: Duration) {
        histogram!("lowmark_consumer_commit_duration_seconds", self.labels(None)).record(took);
    }

    pub(crate) fn time_write(&self, took: Duration) {
        histogram!(WRITE_DURATION, self.labels(None)).record(took);
    }

    /// Whenever the samples reach twice their number, half of them go and the rate is halved, so
    /// that every attempt of a period has the same chance.
    pub(crate) fn time_attempt(&self, took: Duration) {
        let mut samples = self.samples.lock();
        samples.push(took);
        if samples.len() >= 2 * SAMPLES as usize {
            samples.retain(|_| fastrand::bool());
            self.sample_mask.store(self.sample_mask.load(Relaxed) << 1 | 1, Relaxed);
        }
    }

    fn add(&self, (name, description): Pair, label: Option<Pair>, amount: u64) {
        metrics::describe_counter!(name, description);
        counter!(name, self.labels(label)).increment(amount);
    }

    fn set(&self, name: &'static str, description: &'static str, value: Option<u64>) {
        metrics::describe_gauge!(name, description);
        gauge!(name, self.labels(None)).set(value.map_or(f64::NAN, |value| value as f64));
    }

    fn labels(&self, extra: Option<Pair>) -> Vec<Label> {
        let extra = extra.map(|(name, value)| Label::from_static_parts(name, value));
        [self.group.clone()].into_iter().chain(extra).collect()
    }
}

/// Publishes the metrics. It registers each one again every time, because an exporter may have
/// dropped it as idle, or been installed late.
#[derive(Default)]
pub(crate) struct Publisher {
    published: Counters,
    output: OutputStatus,
    partitions: BTreeSet<TopicPartition>,
}

impl Publisher {
    pub(crate) fn publish(
        &mut self,
        meters: &Meters,
        usage: Usage,
        totals: Counters,
        views: Vec<PartitionView>,
    ) {
        let now = SystemTime::now();
        let statuses = Vec::from_iter(views.into_iter().map(|v| PartitionStatus::new(v, now)));
        let add = |metric, label, amount| meters.add(metric, label, amount);
        let before = std::mem::replace(&mut self.published, totals);
        let finished = ("lowmark_consumer_records_total", "Finished records");
        add(finished, Some(("outcome", "succeeded")), totals.succeeded - before.succeeded);
        add(finished, Some(("outcome", "skipped")), totals.skipped - before.skipped);
        add(
            finished,
            Some(("outcome", "dead_lettered")),
            totals.dead_lettered - before.dead_lettered,
        );
        add(finished, Some(("outcome", "superseded")), totals.superseded - before.superseded);
        let deferrals = ("lowmark_consumer_deferrals_total", "Attempts that the handler deferred");
        add(deferrals, None, totals.deferrals - before.deferrals);
        let retries = ("lowmark_consumer_retries_total", "Failed attempts that are to be repeated");
        add(retries, None, totals.retries - before.retries);
        let parked =
            ("lowmark_consumer_parked_records_total", "Records dropped to park their lanes");
        add(parked, None, totals.parked - before.parked);
        for (metric, count) in COUNTS.into_iter().zip(&meters.counts) {
            add(metric, None, count.swap(0, Relaxed));
        }
        let failures = ("lowmark_consumer_failures_total", "Failed attempts at records");
        for (cause, count) in Cause::ALL.into_iter().zip(&meters.failures) {
            add(failures, Some(("cause", cause.name())), count.swap(0, Relaxed));
        }

        let samples = {
            let mut samples = meters.samples.lock();
            meters.sample_mask.store(0, Relaxed);
            std::mem::take(&mut *samples)
        };
        let (handler, commit) = (
            "lowmark_consumer_handler_duration_seconds",
            "lowmark_consumer_commit_duration_seconds",
        );
        metrics::describe_histogram!(handler, Unit::Seconds, "The time of an attempt, sampled");
        metrics::describe_histogram!(commit, Unit::Seconds, "The time until a commit's answer");
        let handler = histogram!(handler, meters.labels(None));
        samples.into_iter().for_each(|took| handler.record(took));

        let set = |name, description, value| meters.set(name, description, value);
        let partitions = || statuses.iter();
        set(
            "lowmark_consumer_lag_max",
            "The highest lag",
            partitions().filter_map(|p| p.lag).max(),
        );
        set(
            "lowmark_consumer_lead_min",
            "The lowest lead",
            partitions().filter_map(|p| p.lead).min(),
        );
        set("lowmark_consumer_partitions", "Assigned partitions", Some(partitions().len() as u64));
        set("lowmark_consumer_busy_slots", "Slots in use", Some(usage.busy_slots as u64));
        set("lowmark_consumer_memory_bytes", "The memory budget in use", Some(usage.memory as u64));
        publish_throttle(meters, &usage);
        self.publish_partitions(meters, &statuses);
    }

    pub(crate) fn publish_output(&mut self, meters: &Meters, now: OutputStatus) {
        let before = std::mem::replace(&mut self.output, now);
        let now = &self.output;
        let outputs = ("lowmark_consumer_outputs_total", "Outputs that were written");
        meters.add(outputs, None, now.written - before.written);
        for (outcome, amount) in [
            ("committed", now.committed_transactions - before.committed_transactions),
            ("aborted", now.aborted_transactions - before.aborted_transactions),
            ("unknown", now.unknown_transactions - before.unknown_transactions),
        ] {
            let transactions = ("lowmark_consumer_transactions_total", "Kafka transactions");
            meters.add(transactions, Some(("outcome", outcome)), amount);
        }
        let memory = Some(now.memory as u64);
        meters.set("lowmark_consumer_output_memory_bytes", "The memory of queued outputs", memory);
        metrics::describe_histogram!(
            WRITE_DURATION,
            Unit::Seconds,
            "The time of a write or transaction"
        );
    }

    fn publish_partitions(&mut self, meters: &Meters, partitions: &[PartitionStatus]) {
        let set = |partition: &TopicPartition, status: Option<&PartitionStatus>| {
            let labels = [
                meters.group.clone(),
                Label::new("topic", SharedString::from_shared(partition.topic().into())),
                Label::new(
                    "partition",
                    SharedString::from_shared(partition.partition().to_string().into()),
                ),
            ];
            for (name, _, read) in PARTITION_GAUGES {
                gauge!(name, labels.iter()).set(status.and_then(read).unwrap_or(f64::NAN));
            }
        };
        for (name, description, _) in PARTITION_GAUGES {
            metrics::describe_gauge!(name, description);
        }
        let current = partitions.iter().map(|status| status.partition.clone()).collect();
        // The facade cannot remove a series, so a revoked partition's gauges are set to NaN.
        self.partitions.difference(&current).for_each(|revoked| set(revoked, None));
        partitions.iter().for_each(|status| set(&status.partition, Some(status)));
        self.partitions = current;
    }
}

fn publish_throttle(meters: &Meters, usage: &Usage) {
    let (throttle, limit) = Throttle::of(usage);
    meters.set("lowmark_consumer_slot_limit", "The slots that may be in use", Some(limit as u64));
    let rate = throttle.and_then(|it| it.calls_per_second).map(|rate| rate.ceil() as u64);
    meters.set(
        "lowmark_consumer_call_rate_limit",
        "The calls a second that an overloaded downstream gets",
        rate,
    );
    let throttled = "lowmark_consumer_throttled";
    metrics::describe_gauge!(throttled, "1 while the downstream gets fewer calls for this reason");
    for (reason, name) in
        [(ThrottleReason::Overload, "overload"), (ThrottleReason::Outage, "outage")]
    {
        let holds = throttle.is_some_and(|it| it.reason == reason);
        gauge!(throttled, meters.labels(Some(("reason", name)))).set(f64::from(holds));
    }
}
