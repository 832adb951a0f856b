//! One group's round: what is done to its workers, and how it ends.

use std::os::unix::process::ExitStatusExt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{Entry, Scenario, until, until_eq};
use lowmark_tests::{EXIT_COMMIT_FAILED, KillPoint, ORDERS, Variant, Worker};
use rustix::process::Signal;

use crate::counters::Counters;
use crate::plan::WORKERS;
use crate::producer::{FIRST_PARTITIONS, MOST_PARTITIONS, produce};

/// How a group's workers are set up and reach their servers.
pub(crate) struct GroupConfig<'a> {
    pub(crate) variant: Variant,
    /// The brokers, for each worker.
    pub(crate) routes: &'a [String],
    pub(crate) database: Option<&'a str>,
}

struct Group<'a> {
    s: &'a Scenario,
    config: GroupConfig<'a>,
    counters: &'a Counters,
    workers: [Option<Worker>; WORKERS],
}

/// Returns the number of partitions, all of whose records must have run.
pub(crate) fn run(
    s: &Scenario,
    config: GroupConfig<'_>,
    mut random: Rng,
    faults_end: Instant,
    counters: &Counters,
) -> i32 {
    s.set_order(ORDERS[config.variant.order]);
    // A transaction for each record is far more work.
    let burst = if config.database.is_some() { 40 } else { 150 };
    s.create(FIRST_PARTITIONS);
    s.watch(MOST_PARTITIONS);
    let mut group = Group { s, config, counters, workers: Default::default() };
    let (admin, topic, writes) = (&s.admin, &s.topic, random.fork());
    let partitions = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(admin, topic, burst, writes, faults_end, counters));
        (0..2).for_each(|slot| group.start_worker(slot));
        while Instant::now() < faults_end {
            sleep(Duration::from_millis(random.u64(500..6000)));
            group.inject_fault(&mut random);
        }
        producer.join().unwrap()
    });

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
    counters.add("commits checked", count(|entry| matches!(entry, Entry::Committed { .. })));
    counters.add("ownerships", count(|entry| matches!(entry, Entry::Assigned { .. })));
    counters.add("ownerships lost", count(|e| matches!(e, Entry::Revoked { lost: true, .. })));
    partitions
}

impl Group<'_> {
    fn inject_fault(&mut self, random: &mut Rng) {
        self.reap();
        let (slot, fault) = (random.usize(..WORKERS), random.u8(..12));
        let (frozen, returns) = (Duration::from_millis(random.u64(3500..6000)), random.u8(..8) > 0);
        let Some(worker) = &mut self.workers[slot] else { return self.start_worker(slot) };
        let mut kill = |what, kill_point: Option<KillPoint>| {
            // A worker that has no records never reaches its kill point.
            let deadline = Instant::now() + Duration::from_secs(2);
            kill_point.inspect(|&kill_point| worker.kill_at(kill_point));
            while kill_point.is_some() && worker.status().is_none() && Instant::now() < deadline {
                sleep(Duration::from_millis(10));
            }
            let what = if worker.status().is_some() { what } else { "kills: at any moment" };
            worker.signal(Signal::KILL);
            until(|| worker.status().is_some());
            self.counters.add(what, (worker.status().unwrap().signal() == Some(9)).into());
        };
        match fault {
            0..3 => kill("kills: mid-batch", Some(KillPoint::MidBatch)),
            3..6 => kill("kills: in a commit", Some(KillPoint::InCommit)),
            6..8 => kill("kills: in a drain", Some(KillPoint::InDrain)),
            8 => kill("kills: at any moment", None),
            9..11 => {
                worker.signal(Signal::STOP);
                sleep(frozen);
                worker.signal(Signal::CONT);
                self.counters.add("freezes", 1);
            }
            _ => {
                worker.request_shutdown();
                until(|| worker.status().is_some());
                self.counters.add("members that left", 1);
            }
        }
        self.reap();
        if returns {
            self.start_worker(slot);
        }
    }

    fn start_worker(&mut self, slot: usize) {
        let program = env!("CARGO_BIN_EXE_lowmark-test-worker");
        let GroupConfig { variant, routes, database } = self.config;
        let start = || Worker::start(program, self.s, &routes[slot], variant, slot, database);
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
