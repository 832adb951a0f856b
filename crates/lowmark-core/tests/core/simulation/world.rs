//! Virtual time, the settings of a run, and the steps that are planned.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, UNIX_EPOCH};

use fastrand::Rng;
use lowmark_core::marks::{self, Mark};
use lowmark_core::{
    BatchLimits, Commit, CommitError, Event, LaneRules, Limits, Order, OutOfRange, Outcome,
    OutputMode, ParkingLimits, ReadAheadLimits, Settings, Start, State, StoreKind, Ticket, TopicId,
};

use super::broker::Log;
use super::client::Protocol;
use super::downstream::Downstream;
use super::driver::Node;
use super::group::CommitRequest;
use super::handler::FailureSettings;
use super::keys::Keys;
use super::oracle::Oracle;
use super::outputs::Writing;
use super::requests::Requests;
use super::rules;
use super::store::Store;

/// Faults stop after this long, and everything must be done this much later.
const FAULT_PHASE: Duration = Duration::from_millis(1500);
const RECOVERY: Duration = Duration::from_secs(60);

pub(super) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Something that is going to happen. A node's number is never used twice.
pub(super) enum Step {
    Fault,
    Coordinate,
    Start,
    Check,
    Wake(usize),
    Fetch(usize),
    Observe(usize),
    Tell(usize, Event),
    Return {
        node: usize,
        job: u64,
    },
    /// A held record's dead letter and marker are written.
    Finish {
        node: usize,
        record: Ticket,
        outcome: Outcome,
    },
    /// A write's next request reaches the brokers.
    Write(Writing),
    DecideRefused {
        node: usize,
        record: Ticket,
    },
    GiveUpRefused {
        node: usize,
        record: Ticket,
    },
    /// A commit reaches the coordinator.
    Commit(CommitRequest),
    /// Its result reaches a node's client, unless that client has died.
    CommitResult {
        node: usize,
        client: u64,
        result: Result<(), CommitError>,
    },
    /// A save reaches the store, perhaps after its sender has given up.
    Save {
        node: usize,
        commits: Vec<Commit>,
        limit: usize,
        answers: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Summary {
    pub(super) steps: u64,
    pub(super) records: usize,
    pub(super) reached: Vec<Mark>,
    took: Duration,
    last_random: u64,
}

pub(super) struct World {
    pub(super) random: Rng,
    pub(super) now: Instant,
    pub(super) faults_end_at: Instant,
    planned: BTreeMap<(Instant, u64), Box<Step>>,
    pub(super) serial: u64,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) keys: Keys,
    pub(super) downstream: Downstream,
    pub(super) failures: FailureSettings,
    pub(super) requests: Requests,
    /// Whether a new process may have another order or other lanes than the others.
    pub(super) changes_order: bool,
    pub(super) batching: Option<BatchLimits>,
    pub(super) protocol: Protocol,
    pub(super) static_members: bool,
    pub(super) store: Option<Store>,
    pub(super) output: Option<OutputMode>,
    /// A time without faults in the middle of the run, which lets the rules' timers run out.
    pub(super) lull: Option<(Instant, Duration)>,
    /// Whether the coordinator is unreachable in the lull, so that every session ends.
    lull_is_outage: bool,
    pub(super) began: Instant,
    /// The broker's limit on metadata.
    pub(super) metadata_limit: usize,
    pub(super) logs: Vec<Log>,
    /// The node that each partition is to go to.
    pub(super) targets: Vec<Option<usize>>,
    pub(super) nodes: Vec<Option<Box<Node>>>,
    pub(super) oracle: Oracle,
    prints: bool,
}

impl World {
    pub(super) fn new(seed: u64, prints: bool) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Instant::now());
        let (r, downstream) = (&mut random, Downstream::choose(seed));
        let settings = Settings {
            start: Start::Earliest,
            end: None,
            built_at: UNIX_EPOCH,
            out_of_range: OutOfRange::Continue,
            commit_interval: pick(r, [Some(ms(40)), Some(ms(150)), Some(ms(150)), None]),
            checkpoint_limit: pick(r, [4096, 4096, 4096, 80, 48, 0]),
            drain_timeout: pick(r, [ms(0), ms(30), ms(300)]),
            hook_timeout: ms(100),
            close_timeout: ms(200),
        };
        let limits = Limits {
            order: pick(r, [Order::Key, Order::Key, Order::Partition, Order::Unordered]),
            concurrency: pick(r, [1, 3, 8, 100]),
            memory_budget: pick(r, [1, 4000, 4000, 1 << 20]),
            rate: pick(r, [None, None, None, Some(200)]),
            lanes: LaneRules::NONE,
            quick_workers: pick(r, [1, Limits::QUICK_WORKERS]),
            throttle: downstream.throttle,
            read_ahead: ReadAheadLimits {
                bytes_per_thread: 0,
                least_records: pick(r, [4, 16, 1000, 1000]),
            },
            parking: ParkingLimits {
                lanes: pick(r, [1, 3, 1024]),
                long_lane: pick(r, [1, 3]),
                long_span: pick(r, [1, 5]),
                marker_spans: pick(r, [0, 3]),
            },
        };
        // In half of the runs some keys are stuck, and the memory is small enough to park them.
        let keys = Keys::new(r);
        let limits = match keys.has_stuck() {
            true => Limits { order: Order::Key, memory_budget: pick(r, [2500, 6000]), ..limits },
            false => limits,
        };
        let (bytes, linger) = (pick(r, [usize::MAX, 60]), pick(r, [ms(0), ms(15)]));
        let batching =
            (r.u8(..3) == 0).then(|| BatchLimits { records: r.usize(1..8), bytes, linger });
        let log = |_| {
            let mut log = Log::new(pick(r, [0, 1 << 40]), TopicId(1), r.bool());
            log.shows_settings = r.u8(..4) > 0;
            log
        };
        let logs: Vec<_> = (0..1 + seed % 3).map(log).collect();
        let static_members = r.u8(..3) == 0;
        let lull =
            (static_members && r.u8(..3) == 0).then(|| pick(r, [ms(2000), ms(12_000), ms(65_000)]));
        let store = pick(r, [None, None, None, Some(StoreKind::Plain), Some(StoreKind::Leased)]);
        let (at_least, exactly) = (Some(OutputMode::AtLeastOnce), Some(OutputMode::ExactlyOnce));
        let output = match store {
            None => pick(r, [None, None, at_least, exactly, exactly]),
            Some(StoreKind::Plain) => pick(r, [None, None, None, at_least]),
            Some(StoreKind::Leased) => None,
        };
        let settings = match output == exactly {
            true => Settings {
                commit_interval: settings.commit_interval.or(Some(ms(10))),
                // A checkpoint of about 70 bytes has room for a few spans.
                checkpoint_limit: pick(r, [4096, 4096, 120, 90, 72, 0]),
                ..settings
            },
            false => settings,
        };
        let limits = Limits { lanes: rules::choose(r, output == exactly), ..limits };
        Self {
            output,
            failures: FailureSettings::choose(r, keys),
            requests: Requests::choose(r),
            protocol: pick(r, [Protocol::Eager, Protocol::Cooperative, Protocol::Consumer]),
            static_members,
            store: store.map(Store::new),
            changes_order: r.u8(..5) == 0,
            lull: lull.map(|length| (now + FAULT_PHASE / 2, length)),
            lull_is_outage: r.u8(..3) == 0,
            began: now,
            metadata_limit: pick(r, [4096, 4096, 4096, 50]),
            targets: vec![None; logs.len()],
            oracle: Oracle::new(keys, output.is_some()),
            faults_end_at: now + FAULT_PHASE + lull.unwrap_or_default(),
            planned: BTreeMap::new(),
            serial: 0,
            nodes: Vec::new(),
            random,
            now,
            settings,
            limits,
            keys,
            downstream,
            batching,
            logs,
            prints,
        }
    }

    pub(super) fn run(mut self) -> Summary {
        self.print(format_args!(
            "{:?}",
            (
                self.settings,
                self.limits,
                self.keys,
                self.failures,
                self.changes_order,
                self.requests,
                self.batching,
                self.protocol,
                self.output,
                self.store.as_ref().map(Store::kind)
            )
        ));
        // An earlier schedule on this thread may have failed.
        marks::take();
        self.after(ms(0), Step::Start);
        self.after(ms(0), Step::Fault);
        self.after(self.faults_end_at - self.now, Step::Check);
        if let Some((from, length)) = self.lull {
            self.after(from + length - self.now, Step::Coordinate);
        }
        for steps in 0.. {
            let ((at, _), step) = self.planned.pop_first().expect("a check is always planned");
            self.now = at;
            if matches!(*step, Step::Check) && self.is_done() {
                let (records, last_random) = (self.oracle.records(), self.random.u64(..));
                return Summary {
                    steps,
                    records,
                    reached: marks::take(),
                    took: at - self.began,
                    last_random,
                };
            }
            let views = || {
                Vec::from_iter(self.nodes.iter().flatten().map(|it| it.member.assignment().views()))
            };
            assert!(
                at < self.faults_end_at + RECOVERY && steps < 200_000,
                "it does not finish: {:?}",
                views()
            );
            self.take(*step);
        }
        unreachable!()
    }

    /// The wall clock, which starts at the Unix epoch.
    pub(super) fn elapsed(&self) -> Duration {
        self.now - self.began
    }

    pub(super) fn print(&self, what: std::fmt::Arguments<'_>) {
        if self.prints {
            println!("{:?}: {what}", self.now - self.began);
        }
    }

    pub(super) fn after(&mut self, wait: Duration, step: Step) {
        self.serial += 1;
        self.planned.insert((self.now + wait, self.serial), Box::new(step));
    }

    /// A short wait, or now and then during the faults a long one.
    pub(super) fn delay(&mut self) -> Duration {
        let longest = if self.happens(12) { 400 } else { 8 };
        ms(self.random.u64(..longest))
    }

    /// Whether a fault with these odds happens.
    pub(super) fn happens(&mut self, one_in: u32) -> bool {
        self.now < self.faults_end_at && !self.is_lull() && self.random.u32(..one_in) == 0
    }

    pub(super) fn is_lull(&self) -> bool {
        self.lull.is_some_and(|(from, length)| (from..from + length).contains(&self.now))
    }

    pub(super) fn is_outage(&self) -> bool {
        self.lull_is_outage && self.is_lull()
    }

    pub(super) fn running_nodes(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].is_some()).collect()
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Fault => self.fault(),
            Step::Coordinate => self.coordinate(),
            Step::Start => self.start_node(),
            Step::Check => self.end_faults(),
            Step::Wake(node) => self.visit(node, |_, _| {}),
            Step::Fetch(node) => self.visit(node, Self::fetch),
            Step::Observe(node) => self.visit(node, Self::observe),
            Step::Tell(node, event) => self.visit(node, |world, node| world.tell(node, event)),
            Step::Return { node, job } => self.visit(node, |world, node| world.end_job(node, job)),
            Step::Finish { node, record, outcome } => {
                self.visit(node, |world, node| world.finish_held(node, record, outcome));
            }
            Step::GiveUpRefused { node, record } => {
                self.visit(node, |world, node| world.give_up_refused(node, record));
            }
            Step::Write(writing) => self.continue_write(writing),
            Step::DecideRefused { node, record } => {
                self.visit(node, |world, node| world.decide_refused(node, record));
            }
            Step::Commit(request) => self.coordinator_commits(request),
            Step::CommitResult { node, client, result } => {
                self.visit(node, |world, node| world.commit_result(node, client, result));
            }
            Step::Save { node, commits, limit, answers } => {
                self.store_saves(node, &commits, limit, answers);
            }
        }
    }

    fn is_done(&self) -> bool {
        let is_done = |log: &Log| {
            let claimed = log.commit.as_ref().filter(|c| c.position.offset == log.bounds.end);
            claimed
                .is_some_and(|commit| log.claimed_by(commit, self.keys).len() == log.records.len())
                && log.records.iter().all(|record| self.oracle.is_finished(record.id))
        };
        let is_idle = |node: &Node| {
            let usage = node.member.pipeline().usage();
            node.asked.is_empty()
                && usage.memory == 0
                && usage.busy_slots == 0
                && node.member.state() != State::Starting
        };
        self.logs.iter().all(is_done) && self.nodes.iter().flatten().all(|it| is_idle(it))
    }
}

pub(super) fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).expect("there are choices")
}
