//! One group's round: what is done to its workers, and how it ends.

use std::os::unix::process::ExitStatusExt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{Entry, Scenario, until, until_eq};
use lowmark_tests::{Doom, EXCUSED, ORDERS, Variant, Worker};
use rustix::process::Signal;

use crate::producer::{FIRST_PARTITIONS, MOST_PARTITIONS, produce};
use crate::{Tally, WORKERS};

/// How a group's workers are set up and reach their servers.
pub(crate) struct Cast<'a> {
    pub(crate) variant: Variant,
    /// The brokers, for each worker.
    pub(crate) routes: &'a [String],
    pub(crate) database: Option<&'a str>,
}

struct Group<'a> {
    s: &'a Scenario,
    cast: Cast<'a>,
    tally: &'a Tally,
    workers: [Option<Worker>; WORKERS],
}

/// Returns the number of partitions, all of whose records must have run.
pub(crate) fn play(
    s: &Scenario,
    cast: Cast<'_>,
    mut random: Rng,
    calm_at: Instant,
    tally: &Tally,
) -> i32 {
    s.set_order(ORDERS[cast.variant.order]);
    // A transaction for each record is far more work.
    let burst = if cast.database.is_some() { 40 } else { 150 };
    s.create(FIRST_PARTITIONS);
    s.watch(MOST_PARTITIONS);
    let mut group = Group { s, cast, tally, workers: Default::default() };
    let (admin, topic, writes) = (&s.admin, &s.topic, random.fork());
    let partitions = thread::scope(|scope| {
        let producer = scope.spawn(|| produce(admin, topic, burst, writes, calm_at, tally));
        (0..2).for_each(|slot| group.fill(slot));
        while Instant::now() < calm_at {
            sleep(Duration::from_millis(random.u64(500..6000)));
            group.strike(&mut random);
        }
        producer.join().unwrap()
    });

    // The workers that came through the faults must finish without a restart.
    let lag = |partition| Some(s.admin.log_end(topic, partition).ok()? - s.committed(partition)?);
    let lags = || {
        group.bury();
        if group.workers.iter().all(Option::is_none) {
            group.fill(0);
        }
        Vec::from_iter((0..partitions).map(lag))
    };
    until_eq(lags, vec![Some(0); partitions as usize]);
    group.workers.iter_mut().flatten().for_each(Worker::dismiss);
    until(|| {
        group.bury();
        group.workers.iter().all(Option::is_none)
    });
    let entries = s.ledger.entries();
    let count = |counts: fn(&Entry) -> bool| entries.iter().filter(|entry| counts(entry)).count();
    tally.add("commits checked", count(|entry| matches!(entry, Entry::Committed { .. })));
    tally.add("ownerships", count(|entry| matches!(entry, Entry::Assigned { .. })));
    tally.add("ownerships lost", count(|e| matches!(e, Entry::Revoked { lost: true, .. })));
    partitions
}

impl Group<'_> {
    fn strike(&mut self, random: &mut Rng) {
        self.bury();
        let (slot, fault) = (random.usize(..WORKERS), random.u8(..12));
        let (frozen, returns) = (Duration::from_millis(random.u64(3500..6000)), random.u8(..8) > 0);
        let Some(worker) = &mut self.workers[slot] else { return self.fill(slot) };
        let mut kill = |what, doom: Option<Doom>| {
            // One that has no records cannot meet its doom.
            let deadline = Instant::now() + Duration::from_secs(2);
            doom.inspect(|&doom| worker.doom(doom));
            while doom.is_some() && worker.status().is_none() && Instant::now() < deadline {
                sleep(Duration::from_millis(10));
            }
            let what = if worker.status().is_some() { what } else { "kills: at any moment" };
            worker.signal(Signal::KILL);
            until(|| worker.status().is_some());
            self.tally.add(what, (worker.status().unwrap().signal() == Some(9)).into());
        };
        match fault {
            0..3 => kill("kills: mid-batch", Some(Doom::MidBatch)),
            3..6 => kill("kills: in a commit", Some(Doom::InCommit)),
            6..8 => kill("kills: in a drain", Some(Doom::InDrain)),
            8 => kill("kills: at any moment", None),
            9..11 => {
                worker.signal(Signal::STOP);
                sleep(frozen);
                worker.signal(Signal::CONT);
                self.tally.add("freezes", 1);
            }
            _ => {
                worker.dismiss();
                until(|| worker.status().is_some());
                self.tally.add("members that left", 1);
            }
        }
        self.bury();
        if returns {
            self.fill(slot);
        }
    }

    fn fill(&mut self, slot: usize) {
        let program = env!("CARGO_BIN_EXE_lowmark-test-worker");
        let Cast { variant, routes, database } = self.cast;
        let start = || Worker::start(program, self.s, &routes[slot], variant, slot, database);
        self.workers[slot].get_or_insert_with(start);
    }

    /// Takes away the workers that have ended, which none may have done for no reason.
    fn bury(&mut self) {
        for slot in &mut self.workers {
            if let Some(status) = slot.as_mut().and_then(Worker::status) {
                let excused = status.code() == Some(EXCUSED.into());
                assert!(status.success() || excused || status.signal() == Some(9), "{status}");
                *slot = None;
            }
        }
    }
}
