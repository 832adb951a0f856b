//! Virtual time, and all that lives in it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, UNIX_EPOCH};

use fastrand::Rng;
use lowmark_core::{
    BatchLimits, Event, Limits, Order, OutOfRange, Settings, Start, StoredCommit, Ticket, TopicId,
};

use super::broker::Log;
use super::driver::Node;
use super::oracle::Oracle;

/// Faults stop after this long, and everything must be done this much later.
const STORM: Duration = Duration::from_millis(1500);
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
    Survey(usize),
    Tell(usize, Event),
    Return { node: usize, job: u64 },
    Acknowledge { node: usize, ticket: Ticket, tag: (usize, usize) },
    Store { node: usize, generation: u32, commits: Vec<(usize, StoredCommit)>, answers: bool },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Summary {
    pub(super) steps: u64,
    pub(super) records: usize,
    took: Duration,
    last_random: u64,
}

pub(super) struct World {
    pub(super) random: Rng,
    pub(super) now: Instant,
    pub(super) calm_at: Instant,
    agenda: BTreeMap<(Instant, u64), Step>,
    pub(super) serial: u64,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) batching: Option<BatchLimits>,
    pub(super) eager: bool,
    /// The broker's limit on metadata.
    pub(super) metadata_limit: usize,
    pub(super) logs: Vec<Log>,
    /// The node that each partition is to go to.
    pub(super) targets: Vec<Option<usize>>,
    pub(super) nodes: Vec<Option<Node>>,
    pub(super) oracle: Oracle,
    narrates: bool,
}

impl World {
    pub(super) fn new(seed: u64, narrates: bool) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Instant::now());
        let r = &mut random;
        let settings = Settings {
            start: Start::Earliest,
            built_at: UNIX_EPOCH,
            out_of_range: OutOfRange::Continue,
            commit_interval: pick(r, [Some(ms(40)), Some(ms(150)), Some(ms(150)), None]),
            checkpoint_limit: pick(r, [4096, 4096, 4096, 48, 0]),
            drain_timeout: pick(r, [ms(0), ms(30), ms(300)]),
            hook_timeout: ms(100),
            close_timeout: ms(200),
        };
        let limits = Limits {
            order: pick(r, [Order::Key, Order::Key, Order::Partition, Order::Unordered]),
            concurrency: pick(r, [1, 3, 8, 100]),
            memory_budget: pick(r, [1, 4000, 1 << 20]),
            rate: pick(r, [None, None, None, Some(200)]),
        };
        let (bytes, linger) = (pick(r, [usize::MAX, 60]), pick(r, [ms(0), ms(15)]));
        let batching =
            (r.u8(..3) == 0).then(|| BatchLimits { records: r.usize(1..8), bytes, linger });
        let log = |_| Log::new(pick(r, [0, 1 << 40]), TopicId(1));
        let logs: Vec<_> = (0..1 + seed % 3).map(log).collect();
        Self {
            eager: r.bool(),
            metadata_limit: pick(r, [4096, 4096, 4096, 50]),
            targets: vec![None; logs.len()],
            oracle: Oracle::new(limits.order),
            calm_at: now + STORM,
            agenda: BTreeMap::new(),
            serial: 0,
            nodes: Vec::new(),
            random,
            now,
            settings,
            limits,
            batching,
            logs,
            narrates,
        }
    }

    pub(super) fn run(mut self) -> Summary {
        let began = self.now;
        self.narrate(format_args!("{:?}", (self.settings, self.limits, self.batching, self.eager)));
        self.after(ms(0), Step::Start);
        self.after(ms(0), Step::Fault);
        self.after(STORM, Step::Check);
        for steps in 0.. {
            let ((at, _), step) = self.agenda.pop_first().expect("a check is always planned");
            self.now = at;
            if matches!(step, Step::Check) && self.is_done() {
                let (records, last_random) = (self.oracle.records(), self.random.u64(..));
                return Summary { steps, records, took: at - began, last_random };
            }
            assert!(at < self.calm_at + RECOVERY && steps < 200_000, "it does not finish");
            self.take(step);
        }
        unreachable!()
    }

    pub(super) fn narrate(&self, what: std::fmt::Arguments<'_>) {
        if self.narrates {
            println!("{:?}: {what}", self.now + STORM - self.calm_at);
        }
    }

    pub(super) fn after(&mut self, wait: Duration, step: Step) {
        self.serial += 1;
        self.agenda.insert((self.now + wait, self.serial), step);
    }

    /// A short wait, or now and then in the storm a long one.
    pub(super) fn delay(&mut self) -> Duration {
        let longest = if self.strikes(12) { 400 } else { 8 };
        ms(self.random.u64(..longest))
    }

    /// Whether a fault with these odds happens.
    pub(super) fn strikes(&mut self, one_in: u32) -> bool {
        self.now < self.calm_at && self.random.u32(..one_in) == 0
    }

    pub(super) fn living(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].is_some()).collect()
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Fault => self.fault(),
            Step::Coordinate => self.coordinate(),
            Step::Start => self.start_node(),
            Step::Check => self.calm(),
            Step::Wake(node) => self.visit(node, |_, _| {}),
            Step::Fetch(node) => self.visit(node, Self::fetch),
            Step::Survey(node) => self.visit(node, Self::survey),
            Step::Tell(node, event) => self.visit(node, |world, node| world.tell(node, event)),
            Step::Return { node, job } => self.visit(node, |world, node| world.end_job(node, job)),
            Step::Acknowledge { node, ticket, tag } => {
                self.visit(node, |world, node| world.acknowledge(node, ticket, tag));
            }
            Step::Store { node, generation, commits, answers } => {
                self.store(node, generation, commits, answers);
            }
        }
    }

    fn is_done(&self) -> bool {
        let is_done = |log: &Log| {
            let claimed = log.commit.as_ref().filter(|c| c.position.offset == log.bounds.end);
            claimed.is_some_and(|commit| log.claimed_by(commit).len() == log.records.len())
                && log.records.iter().all(|record| self.oracle.is_finished(record.id))
        };
        let is_empty = |node: &Node| {
            node.member.pipeline.memory() == 0 && node.member.pipeline.busy_slots() == 0
        };
        self.logs.iter().all(is_done) && self.nodes.iter().flatten().all(is_empty)
    }
}

pub(super) fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).expect("there are choices")
}
