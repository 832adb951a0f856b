//! The records, and a handler that knows which of them are at fault.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lowmark::{FailedRecords, Failure, Record};
use lowmark_testkit::Input;

use super::features::Feature::*;
use super::features::Program;
use crate::helpers::ms;

pub(super) const PARTITIONS: i32 = 2;
pub(super) const RECORDS: i64 = 150;
/// Every policy gives a record up at this failure of its own.
pub(super) const MAX_ATTEMPTS: u32 = 3;

/// A partition and an offset.
pub(super) type Place = (i32, i64);
/// A partition, and what its records of one lane have in common.
pub(super) type Lane = (i32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    Good,
    /// It fails once less often than would give it up.
    Flaky,
    /// The same, but only in the calls in which it is alone.
    FlakyAlone,
    Bad,
}

/// What the handler has seen.
#[derive(Debug, Default)]
pub(super) struct History {
    /// The records of the calls that have succeeded, in that order.
    pub(super) succeeded: Vec<Place>,
    /// Those whose failure was permanent, or that have failed by themselves often enough to be given up.
    pub(super) at_fault: BTreeSet<Place>,
    /// How often each has made a call fail.
    faults: BTreeMap<Place, u32>,
    /// The failures in which it was alone, or was named.
    own_failures: BTreeMap<Place, u32>,
}

pub(super) struct Workload {
    program: Program,
    /// Each record's key and health.
    records: BTreeMap<Place, (u32, Health)>,
    /// Whether a deployment has made the bad records succeed.
    pub(super) is_fixed: AtomicBool,
    pub(super) is_down: AtomicBool,
    pub(super) history: Mutex<History>,
}

/// A call of the handler that has done its checks. It counts as failed unless it is finished.
pub(super) struct Call<'a> {
    workload: &'a Workload,
    /// The only record of the call, which a timeout or a panic is the fault of.
    alone: Option<Place>,
    /// The records to do the work for.
    pub(super) good: Vec<&'a Record>,
    /// Those that are to send an output which is too large.
    pub(super) refused: Vec<&'a Record>,
    result: Result<(), Failure>,
}

pub(super) fn place(record: &Record) -> Place {
    (record.partition(), record.offset())
}

impl Workload {
    /// A third of the records have one key, and each partition's first of those is bad.
    pub(super) fn new(program: Program) -> Self {
        let mut random = fastrand::Rng::with_seed(program.seed);
        let mut records = BTreeMap::new();
        for partition in 0..PARTITIONS {
            let other_bad = random.i64(1..RECORDS);
            for offset in 0..RECORDS {
                let key = if offset == 2 || random.u8(..3) == 0 { 0 } else { random.u32(1..40) };
                let health = match random.u8(..50) {
                    _ if offset == 2 || offset == other_bad => Health::Bad,
                    _ if offset == 3 || offset + 1 == other_bad => Health::FlakyAlone,
                    0 => Health::Flaky,
                    _ => Health::Good,
                };
                records.insert((partition, offset), (key, health));
            }
        }
        Self {
            program,
            records,
            is_fixed: AtomicBool::new(false),
            is_down: program.has(Outage).into(),
            history: Mutex::default(),
        }
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = Input> {
        self.records.iter().map(|(&(partition, _), (key, _))| {
            Input::to(partition).key(format!("tenant-{}/{key}", key / 2)).payload([b'x'; 1000])
        })
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        self.records.keys().copied()
    }

    pub(super) fn is_bad(&self, place: Place) -> bool {
        self.records[&place].1 == Health::Bad
    }

    pub(super) fn lane(&self, place: Place) -> Option<Lane> {
        let (key, _) = self.records[&place];
        let lanes = [(KeyOrder, key), (LaneBy, key / 2), (PartitionOrder, 0)];
        lanes.into_iter().find(|it| self.program.has(it.0)).map(|it| (place.0, it.1))
    }

    /// Fails, panics, defers or hangs for the records at fault, as the program says.
    pub(super) async fn call<'a>(&'a self, records: &'a [Record]) -> Call<'a> {
        let alone = (records.len() == 1).then(|| place(&records[0]));
        let (good, refused) = Default::default();
        let mut call = Call { workload: self, alone, good, refused, result: Ok(()) };
        tokio::task::yield_now().await;
        if self.is_down.load(Relaxed) {
            // With this wait, a record fails twice at most before the outage shows. Only those failures may count.
            call.alone.take_if(|_| records[0].attempt() > 2);
            call.result = Err(Failure::retry_after("it is down", ms(1100)));
            return call;
        }
        let (mut failed, mut failed_lanes) = (FailedRecords::new(), BTreeSet::new());
        let names_records = self.program.has(NamedRecords);
        for record in records {
            let (place, lane) = (place(record), self.lane(place(record)));
            if lane.is_some_and(|lane| failed_lanes.contains(&lane)) {
                continue;
            }
            if !self.fails(place, alone.is_some()) {
                call.good.push(record);
                continue;
            }
            let is_bad = self.is_bad(place);
            assert!(!self.program.has(Panics), "the handler panics, as the test wants");
            if self.program.has(Hangs) {
                std::future::pending::<()>().await;
            }
            if is_bad && (self.program.has(FailsForGood) || self.program.has(IsRefused)) {
                self.history.lock().unwrap().at_fault.insert(place);
            }
            let failure = match is_bad {
                true if self.program.has(IsRefused) => {
                    call.refused.push(record);
                    continue;
                }
                true if self.program.has(FailsForGood) => Failure::permanent("it is bad"),
                false if self.program.has(Defers) => Failure::defer(ms(5)),
                _ => "it has failed".into(),
            };
            if (names_records || alone.is_some()) && !failure.is_deferred() {
                self.count_own_failure(place);
            }
            if !names_records {
                (call.good, call.refused, call.result) = (Vec::new(), Vec::new(), Err(failure));
                return call;
            }
            failed.push(record, failure);
            failed_lanes.extend(lane);
        }
        call.result = failed.into_result();
        call
    }

    fn fails(&self, place: Place, is_alone: bool) -> bool {
        let mut history = self.history.lock().unwrap();
        let faults = history.faults.entry(place).or_default();
        // Deferrals use up no attempts, however many they are.
        let most = if self.program.has(Defers) { MAX_ATTEMPTS + 1 } else { MAX_ATTEMPTS - 1 };
        let fails = match self.records[&place].1 {
            Health::Good => false,
            Health::Flaky => *faults < most,
            Health::FlakyAlone => is_alone && *faults < most,
            Health::Bad => !self.is_fixed.load(Relaxed),
        };
        *faults += u32::from(fails);
        fails
    }

    fn count_own_failure(&self, place: Place) {
        let mut history = self.history.lock().unwrap();
        let failures = history.own_failures.entry(place).or_default();
        *failures += 1;
        if *failures >= MAX_ATTEMPTS {
            history.at_fault.insert(place);
        }
    }
}

impl Call<'_> {
    /// The work for the good records is done. Returns what the handler returns.
    pub(super) fn finish(mut self) -> Result<(), Failure> {
        self.alone = None;
        self.workload
            .history
            .lock()
            .unwrap()
            .succeeded
            .extend(self.good.iter().map(|it| place(it)));
        std::mem::replace(&mut self.result, Ok(()))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.alone.into_iter().for_each(|place| self.workload.count_own_failure(place));
    }
}
