//! One group's round: what is done to its workers, and how it ends.

use std::os::unix::process::ExitStatusExt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{Entry, Hold, Request, Resource, Scenario, Step, Traffic, until, until_eq};
use lowmark_tests::{
    EXIT_COMMIT_FAILED, KillPoint, ORDERS, Variant, Worker, WorkerConfig, mended_file,
};
use rustix::process::Signal;

use crate::plan::WORKERS;
use crate::producer::{FIRST_PARTITIONS, MOST_PARTITIONS, produce};
use crate::round::{Event, Round};

/// The faults of a worker. Each is listed as often as it is to be drawn.
const FAULTS: [Event; 12] = {
    use Event::*;
    use KillPoint::*;
    [
        WorkerKilledAt(MidBatch),
        WorkerKilledAt(MidBatch),
        WorkerKilledAt(MidBatch),
        WorkerKilledAt(InCommit),
        WorkerKilledAt(InCommit),
        WorkerKilledAt(InCommit),
        WorkerKilledAt(InDrain),
        WorkerKilledAt(InDrain),
        WorkerKilled,
        WorkerFrozen,
        WorkerFrozen,
        WorkerShutDown,
    ]
};

/// The faults within a transaction.
pub(crate) fn transaction_faults(has_kip_890: bool) -> Vec<Event> {
    let late = Request::of_transaction(has_kip_890).into_iter().map(Event::RequestDeliveredLate);
    let others = [Event::WorkerFrozenInTransaction, Event::RequestUnanswered];
    Step::all(has_kip_890).map(Event::WorkerKilledAtStep).chain(late).chain(others).collect()
}

/// How a group's workers are set up and reach their servers.
pub(crate) struct GroupConfig<'a> {
    pub(crate) variant: Variant,
    /// The brokers, for each worker.
    pub(crate) routes: &'a [String],
    /// What they need to connect to those.
    pub(crate) properties: &'a [(String, String)],
    pub(crate) database: Option<&'a str>,
    /// With outputs, each worker's traffic, in which its transactions can be held.
    pub(crate) traffic: &'a [Traffic],
    pub(crate) has_kip_890: bool,
}

struct Group<'a> {
    s: &'a Scenario,
    config: GroupConfig<'a>,
    round: &'a Round,
    workers: [Option<Worker>; WORKERS],
}

/// Returns the number of partitions, all of whose records must have run.
pub(crate) fn run(s: &Scenario, config: GroupConfig<'_>, mut random: Rng, round: &Round) -> i32 {
    s.set_order(ORDERS[config.variant.order]);
    // A transaction for each record is far more work.
    let burst = if config.database.is_some() { 40 } else { 150 };
    s.create(FIRST_PARTITIONS);
    round.count(Event::TopicsCreated, 1);
    s.watch(MOST_PARTITIONS);
    let Variant { dead_keys, outputs: has_outputs, .. } = config.variant;
    let mut group = Group { s, config, round, workers: Default::default() };
    let (admin, topic, writes) = (&s.admin, &s.topic, random.fork());
    let partitions = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(admin, topic, burst, dead_keys, writes, round));
        (0..2).for_each(|slot| group.start_worker(slot));
        while round.is_running() {
            sleep(Duration::from_millis(random.u64(500..if has_outputs { 2000 } else { 6000 })));
            if has_outputs && random.u8(..4) > 0 {
                group.interrupt_transaction(&mut random);
            } else {
                group.inject_fault(&mut random);
            }
            if round.needs(Event::LaneEntrySeen) {
                let is_seen = (0..FIRST_PARTITIONS).any(|it| s.committed_lanes(it) > 0);
                round.count(Event::LaneEntrySeen, is_seen.into());
            }
        }
        producer.join().unwrap()
    });

    std::fs::write(mended_file(s.ledger.path()), "").unwrap();

    // The workers that came through the faults must finish without a restart.
    let lag = |partition| Some(s.admin.log_end(topic, partition).ok()? - s.committed(partition)?);
    let lags = || {
        group.reap();
        if group.workers.iter().all(Option::is_none) {
            group.start_worker(0);
        }
        Vec::from_iter((0..partitions).map(lag))
    };
    until_eq(lags, vec![Some(0); partitions as usize]);
    group.workers.iter_mut().flatten().for_each(Worker::request_shutdown);
    until(|| {
        group.reap();
        group.workers.iter().all(Option::is_none)
    });
    let entries = s.ledger.entries();
    let count = |counts: fn(&Entry) -> bool| entries.iter().filter(|entry| counts(entry)).count();
    let commits = count(|entry| matches!(entry, Entry::Committed { .. }));
    let ownerships = count(|entry| matches!(entry, Entry::Assigned { .. }));
    let memory_readings = count(|e| matches!(e, Entry::Used { what: Resource::ResidentBytes, .. }));
    // The checkers would pass a ledger that lacks these entries.
    assert!(commits.min(ownerships) >= partitions as usize && memory_readings > 0);
    round.count(Event::CommitChecked, commits);
    let with_lanes = count(|e| matches!(e, Entry::Committed { lanes, .. } if !lanes.is_empty()));
    round.count(Event::CommitWithLanesChecked, with_lanes);
    round.count(Event::Ownership, ownerships);
    round.count(Event::OwnershipLost, count(|e| matches!(e, Entry::Revoked { lost: true, .. })));
    partitions
}

impl Group<'_> {
    fn inject_fault(&mut self, random: &mut Rng) {
        self.reap();
        let (slot, fault) = (random.usize(..WORKERS), self.round.choose(&FAULTS, random));
        let (frozen, returns) = (Duration::from_millis(random.u64(3500..6000)), random.u8(..8) > 0);
        let Some(worker) = &mut self.workers[slot] else { return self.start_worker(slot) };
        match fault {
            Event::WorkerFrozen => {
                worker.signal(Signal::STOP);
                sleep(frozen);
                worker.signal(Signal::CONT);
                self.round.count(fault, worker.status().is_none().into());
            }
            Event::WorkerShutDown => {
                worker.request_shutdown();
                until(|| worker.status().is_some());
                self.round.count(fault, 1);
            }
            _ => {
                if let Event::WorkerKilledAt(point) = fault {
                    worker.kill_at(point);
                    // A worker that has no records never reaches its kill point. The wait is longer
                    // when the round cannot end without this kill.
                    let seconds = if self.round.waits_for(fault) { 15 } else { 2 };
                    let deadline = Instant::now() + Duration::from_secs(seconds);
                    while worker.status().is_none() && Instant::now() < deadline {
                        sleep(Duration::from_millis(10));
                    }
                }
                let fault = if worker.status().is_some() { fault } else { Event::WorkerKilled };
                worker.signal(Signal::KILL);
                until(|| worker.status().is_some());
                self.round.count(fault, (worker.status().unwrap().signal() == Some(9)).into());
            }
        }
        self.reap();
        if returns {
            self.start_worker(slot);
        }
    }

    /// Holds the next transaction of any worker at one of its steps, and makes a fault happen there.
    fn interrupt_transaction(&mut self, random: &mut Rng) {
        self.reap();
        self.start_worker(random.usize(..WORKERS));
        let GroupConfig { traffic, has_kip_890, .. } = self.config;
        let fault = self.round.choose(&transaction_faults(has_kip_890), random);
        let step = match fault {
            Event::RequestDeliveredLate(request) => return self.deliver_late(request, random),
            Event::WorkerKilledAtStep(step) => step,
            _ => random.choice(Vec::from_iter(Step::all(has_kip_890))).unwrap(),
        };
        let Some((slot, hold)) = first_reached(traffic.iter().map(|it| it.hold(step))) else {
            return;
        };
        let Some(worker) = &mut self.workers[slot] else { return };
        // Both are longer than a session and a transaction.
        let long = Duration::from_millis(random.u64(3500..6000));
        match fault {
            Event::RequestUnanswered => sleep(long),
            Event::WorkerFrozenInTransaction => {
                worker.signal(Signal::STOP);
                // The broker gets the held request now, or only after the worker has been replaced.
                let _hold = random.bool().then_some(hold);
                sleep(long);
                worker.signal(Signal::CONT);
            }
            _ => {
                worker.signal(Signal::KILL);
                until(|| worker.status().is_some());
                self.reap();
                self.start_worker(slot);
                sleep(Duration::from_millis(random.u64(..500)));
            }
        }
        self.round.count(fault, 1);
    }

    /// Takes a request from a worker, and gives it to the broker when one of that worker's later transactions has
    /// written its outputs. That transaction then goes on, or its worker is killed.
    fn deliver_late(&mut self, request: Request, random: &mut Rng) {
        let traffic = self.config.traffic;
        let Some((slot, late)) = first_reached(traffic.iter().map(|it| it.hold_late(request)))
        else {
            return;
        };
        // The first of these steps may be of the same transaction.
        let step = |step| first_reached([traffic[slot].hold(step)].into_iter());
        drop(step(Step::After(Request::EndTxn)));
        let Some(later) = step(Step::Before(Request::TxnOffsetCommit)) else { return };
        late.deliver();
        if let Some(worker) = self.workers[slot].as_mut().filter(|_| random.bool()) {
            worker.signal(Signal::KILL);
            until(|| worker.status().is_some());
        }
        drop(later);
        self.round.count(Event::RequestDeliveredLate(request), 1);
    }

    fn start_worker(&mut self, slot: usize) {
        let program = env!("CARGO_BIN_EXE_lowmark-test-worker");
        let GroupConfig { variant, routes, properties, database, .. } = self.config;
        let (brokers, database) = (routes[slot].clone(), database.map(str::to_owned));
        let config = || WorkerConfig {
            variant,
            brokers,
            instance: slot,
            properties: properties.to_vec(),
            database,
            ..WorkerConfig::new(self.s)
        };
        let start = || Worker::start(program, &config());
        self.workers[slot].get_or_insert_with(start);
    }

    /// Removes the workers that have ended, and checks that each ended in an expected way.
    fn reap(&mut self) {
        for slot in &mut self.workers {
            if let Some(status) = slot.as_mut().and_then(Worker::status) {
                let commit_failed = status.code() == Some(EXIT_COMMIT_FAILED.into());
                assert!(
                    status.success() || commit_failed || status.signal() == Some(9),
                    "{status}"
                );
                *slot = None;
            }
        }
    }
}

/// Waits until one of the holds is reached, and ends the others. Returns it with its index.
fn first_reached(holds: impl Iterator<Item = Hold>) -> Option<(usize, Hold)> {
    let holds = Vec::from_iter(holds);
    // No transaction comes while the group waits for a dead member's session to end.
    let deadline = Instant::now() + Duration::from_secs(10);
    while !holds.iter().any(Hold::is_reached) && Instant::now() < deadline {
        sleep(Duration::from_millis(2));
    }
    holds.into_iter().enumerate().find(|(_, hold)| hold.is_reached())
}
