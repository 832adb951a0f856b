//! One schedule: a consumer's writes, the sender, and the network between it and the cluster.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_core::{
    CommitError, Delivery, Generation, Position, StoredCommit, TopicPartition, Write, Written,
};
use lowmark_wire::produce::{Channel, Command, Failure, Report, Request, Sender};
use lowmark_wire::{Address, ProduceConfig, Purpose, TransactionConfig};

use super::cluster::{Cluster, offsets_partition};
use super::coordinator::State;
use super::records::{Fate, Record, audit};
use super::{Mode, Reached};

const RECORDS: usize = 150;
const FAULTS_END: Duration = Duration::from_secs(20);
const MOST_STEPS: usize = 200_000;

enum Step {
    /// A request reaches its broker. The answer goes back on the channel, if that is still open.
    Arrive {
        to: Address,
        request: Request,
        write: usize,
        channel: Option<Channel>,
    },
    Report(Channel, Report),
    Write,
    /// The consumer reads the group's offsets, to learn what became of a write.
    LookUp(Vec<usize>),
    Marker,
    Change,
}

pub(super) struct World {
    mode: Mode,
    has_fixed_partitions: bool,
    sender: Sender,
    cluster: Cluster,
    records: Vec<Record>,
    /// The number of the last write, and its records while it is under way.
    write: usize,
    writing: Vec<usize>,
    /// Whether the member has given up a partition of that write.
    is_outdated: bool,
    busy: BTreeSet<Channel>,
    steps: BTreeMap<(Instant, u64), Step>,
    serial: u64,
    began: Instant,
    now: Instant,
    random: Rng,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mode = [Mode::Idempotent, Mode::WithoutKip890, Mode::WithKip890][seed as usize % 3];
        let has_fixed_partitions = mode != Mode::Idempotent && random.u8(..3) == 0;
        let purpose = match mode {
            Mode::Idempotent => Purpose::Outputs,
            _ => Purpose::Transactions(TransactionConfig {
                id: "id".into(),
                timeout: Duration::from_millis(random.u64(300..3000)),
                group: "group".into(),
                instance_id: None,
                has_fixed_partitions,
            }),
        };
        let own = [
            ("batch.size", *random.choice(&["100", "1000"]).unwrap()),
            ("max.in.flight", *random.choice(&["1", "3"]).unwrap()),
            ("delivery.timeout.ms", *random.choice(&["150", "2000"]).unwrap()),
            ("message.max.bytes", *random.choice(&["400", "100000"]).unwrap()),
        ];
        let config =
            ProduceConfig::new(purpose, [("bootstrap.servers", "broker:0,broker:1")], own).unwrap();
        let now = Instant::now();
        Self {
            mode,
            has_fixed_partitions,
            sender: Sender::new(Arc::new(config), seed),
            cluster: Cluster::new(mode, random.fork()),
            records: (0..RECORDS).map(|number| Record::new(number, &mut random)).collect(),
            write: 0,
            writing: Vec::new(),
            is_outdated: false,
            busy: BTreeSet::new(),
            steps: BTreeMap::new(),
            serial: 0,
            began: now,
            now,
            random,
        }
    }

    pub(super) fn run(mut self) -> Reached {
        self.after(0, Step::Write);
        self.after(0, Step::Change);
        for _ in 0..MOST_STEPS {
            self.plan();
            if self.is_at_rest() {
                audit(&self.records, &self.cluster, self.mode != Mode::Idempotent);
                return self.cluster.reached;
            }
            let (&(next, _), _) = self.steps.first_key_value().expect("changes never end");
            match self.sender.timeout().filter(|&at| at < next) {
                Some(at) => self.now = at,
                None => {
                    let (_, step) = self.steps.pop_first().unwrap();
                    self.now = next;
                    self.take(step);
                }
            }
        }
        panic!("it makes no progress");
    }

    fn is_at_rest(&self) -> bool {
        let is_under_way = |step: &Step| {
            matches!(step, Step::Arrive { channel: None, .. } | Step::Marker | Step::LookUp(_))
        };
        self.records.iter().all(|it| it.fate != Fate::Open)
            && self.writing.is_empty()
            && self.sender.readiness().is_ok()
            && !self.steps.values().any(is_under_way)
    }

    fn after(&mut self, most_millis: u64, step: Step) {
        self.serial += 1;
        let wait = Duration::from_micros(self.random.u64(..=most_millis * 1000));
        self.steps.insert((self.now + wait, self.serial), step);
    }

    fn plan(&mut self) {
        let (is_outdated, was_asked) = (self.is_outdated, Cell::new(false));
        self.sender.plan(self.now, &|| {
            was_asked.set(true);
            is_outdated
        });
        self.sender.verify();
        // From its question on, the next owner waits for the offsets.
        self.is_outdated |= !was_asked.get()
            && !self.has_fixed_partitions
            && self.cluster.happens()
            && self.random.u8(..8) == 0;
        assert!(self.sender.timeout().is_none_or(|at| at > self.now), "it would spin");
        while let Some(command) = self.sender.poll() {
            let commits = matches!(command.request, Request::EndTransaction { commits: true, .. });
            assert!(
                !(commits && was_asked.get() && is_outdated),
                "it commits an outdated transaction"
            );
            self.send(command);
        }
        if let Some(written) = self.sender.take_written() {
            self.written(written);
            self.plan();
        }
    }

    fn send(&mut self, Command { channel, address: to, request }: Command) {
        assert!(self.busy.insert(channel), "two requests on {channel:?}");
        let write = self.write;
        let late =
            || Step::Arrive { to: to.clone(), request: request.clone(), write, channel: None };
        if !self.cluster.happens() {
            // Only KIP-890 can make up for a network that repeats a request which has had its answer.
            if self.mode == Mode::WithKip890
                && self.cluster.happens()
                && !matches!(request, Request::InitProducerId)
            {
                self.after(500, late());
            }
            return self.after(3, Step::Arrive { to, request, write, channel: Some(channel) });
        }
        let was_sent = self.random.u8(..4) > 0;
        for _ in 0..if was_sent { self.random.usize(..3) } else { 0 } {
            let most = *self.random.choice(&[2, 100, 500, 3000]).unwrap();
            self.after(most, late());
        }
        let failure = Failure { why: "cut".into(), was_sent, is_unsupported: false };
        self.after(20, Step::Report(channel, Report::Failed(failure)));
    }

    fn take(&mut self, step: Step) {
        let was_prepared = matches!(self.cluster.coordinator.state, State::Prepared { .. });
        let is_marker = matches!(step, Step::Marker);
        match step {
            Step::Arrive { to, request, write, channel } => {
                let report = self.cluster.serve(&to, &request, write);
                if channel.is_none()
                    && write < self.write
                    && self.cluster.coordinator.state == State::Ongoing
                {
                    let kind = format!("{request:?}");
                    let kind = kind.split(['(', ' ']).next().unwrap();
                    self.cluster
                        .reached
                        .note(format!("{:?}: {kind} arrives in a later transaction", self.mode));
                }
                if let Some(channel) = channel {
                    self.after(3, Step::Report(channel, report));
                }
            }
            Step::Report(channel, report) => {
                self.busy.remove(&channel);
                self.sender.handle(channel, report, self.now);
            }
            Step::Write => self.begin_write(),
            Step::LookUp(records) => self.look_up(records),
            Step::Marker => self.cluster.write_marker(),
            Step::Change => {
                if self.now > self.began + FAULTS_END {
                    self.cluster.odds = 0;
                }
                self.cluster.change(self.has_fixed_partitions);
                self.after(600, Step::Change);
            }
        }
        if matches!(self.cluster.coordinator.state, State::Prepared { .. })
            && (is_marker || !was_prepared)
        {
            self.after(3, Step::Marker);
        }
    }

    fn begin_write(&mut self) {
        // The consumer reads no offsets before the producer is ready.
        if self.write == 0 {
            if self.sender.readiness().is_err() {
                return self.after(20, Step::Write);
            }
            self.cluster.has_had_rival = false;
        }
        let open = (0..RECORDS).filter(|&it| self.records[it].fate == Fate::Open);
        self.writing = open.take(self.random.usize(1..20)).collect();
        if self.writing.is_empty() {
            return;
        }
        (self.write, self.is_outdated) = (self.write + 1, false);
        self.writing.iter().for_each(|&it| self.records[it].writes += 1);
        let outputs = self.writing.iter().map(|&it| self.records[it].outputs.clone()).collect();
        let commit =
            StoredCommit { position: Position::at(self.write as i64), metadata: Vec::new() };
        let commits = Vec::from_iter(
            (self.mode != Mode::Idempotent).then(|| (TopicPartition::new("input", 0), commit)),
        );
        let generation = (!self.has_fixed_partitions)
            .then(|| Generation { member_id: "member".into(), number: 1 });
        self.sender.begin(Write { outputs, commits }, generation, 0, self.now);
    }

    fn written(&mut self, Written { deliveries, result }: Written) {
        let writing = std::mem::take(&mut self.writing);
        assert!(result.is_err() || deliveries == vec![Delivery::Acknowledged; writing.len()]);
        for (&number, delivery) in writing.iter().zip(deliveries) {
            match delivery {
                Delivery::Acknowledged if result.is_ok() || self.mode == Mode::Idempotent => {
                    self.records[number].fate = Fate::Written;
                }
                Delivery::Refused(why) => {
                    assert!(self.records[number].is_bad, "a good record is refused: {why}");
                    self.records[number].fate = Fate::Refused;
                }
                Delivery::Waiting(_) => self.cluster.reached.note("an output waits"),
                _ => {}
            }
        }
        match result {
            Err(CommitError::InDoubt(_)) => self.after(20, Step::LookUp(writing)),
            _ => self.after(50, Step::Write),
        }
    }

    /// It waits for a transaction that has offsets.
    fn look_up(&mut self, records: Vec<usize>) {
        let offsets = &self.cluster.partitions[&offsets_partition()];
        if !offsets.pending.is_empty() {
            return self.after(20, Step::LookUp(records));
        }
        let is_committed = offsets.committed.last().is_some_and(|entry| entry.write == self.write);
        self.cluster.reached.note(format!("a transaction in doubt is committed: {is_committed}"));
        records
            .iter()
            .filter(|_| is_committed)
            .for_each(|&it| self.records[it].fate = Fate::Written);
        self.cluster.has_had_rival = false;
        self.after(20, Step::Write);
    }
}
