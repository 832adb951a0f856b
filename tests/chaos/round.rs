//! Counts the faults that a round has injected, and the work that it has checked.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{Engine, Request, Security, Step};
use lowmark_tests::KillPoint;

/// A round that is still short of a minimum this long after its planned end fails.
const LONGEST_EXTENSION: Duration = Duration::from_secs(240);

/// Something that a round counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    WorkerKilledAt(KillPoint),
    WorkerKilled,
    /// A worker was killed while its transaction was held at this step.
    WorkerKilledAtStep(Step),
    WorkerFrozenInTransaction,
    /// A request of a transaction had no answer until the transaction had timed out.
    RequestUnanswered,
    /// Such a request reached the broker during a later transaction.
    RequestDeliveredLate(Request),
    WorkerFrozen,
    WorkerShutDown,
    CoordinatorKilled,
    TransactionCoordinatorKilled,
    LeaderKilled,
    LeaderMoved,
    LinkCut,
    LinkDelayed,
    DatabaseCrashed(Engine),
    ConnectionCutAtCommit,
    TransactionCommitted,
    TransactionAborted,
    /// A group has created all of its topics.
    TopicsCreated,
    PartitionAdded,
    ReportedCommitChecked,
    ReportedLogEndChecked,
    RecordChecked,
    OutputChecked,
    DeadLetterChecked,
    /// A record was handled by a group that connects like this.
    RecordHandledOver(Security),
    CommitChecked,
    CommitWithLanesChecked,
    /// A commit had lane entries while the faults went on.
    LaneEntrySeen,
    Ownership,
    OwnershipLost,
}

/// The rates that every chaos test must reach, in events per minute over all groups. These and the
/// tests' own rates are well below what the schedules usually reach, so rounds are seldom extended.
const COMMON_RATES: [(Event, f64); 9] = [
    (Event::WorkerKilledAt(KillPoint::MidBatch), 2.0),
    (Event::WorkerKilledAt(KillPoint::InCommit), 2.0),
    (Event::WorkerKilledAt(KillPoint::InDrain), 2.0),
    (Event::WorkerKilled, 2.0),
    (Event::WorkerFrozen, 2.0),
    (Event::WorkerShutDown, 1.0),
    (Event::TransactionCommitted, 6.0),
    (Event::TransactionAborted, 6.0),
    (Event::PartitionAdded, 0.5),
];

/// One round's counts, and the minimums that they must reach.
///
/// The faults go on past the planned end until every minimum is reached, so neither a seed nor a
/// slow machine can leave a kind of fault out.
pub(crate) struct Round {
    pub(crate) planned_end: Instant,
    minimums: BTreeMap<Event, usize>,
    counts: Mutex<BTreeMap<Event, usize>>,
}

impl Round {
    /// Starts a round. Each minimum is its rate per minute times the length, and at least 1.
    pub(crate) fn start(length: Duration, rates: &[(Event, f64)]) -> Self {
        let minutes = length.as_secs_f64() / 60.0;
        let minimum = |&(event, rate): &(Event, f64)| (event, ((rate * minutes) as usize).max(1));
        let minimums = COMMON_RATES.iter().chain(rates).map(minimum).collect();
        Self { planned_end: Instant::now() + length, minimums, counts: Mutex::default() }
    }

    pub(crate) fn count(&self, event: Event, times: usize) {
        *self.counts.lock().unwrap().entry(event).or_default() += times;
    }

    /// Whether the faults go on. Once it is false, it stays false.
    pub(crate) fn is_running(&self) -> bool {
        Instant::now() < self.planned_end || self.minimums.keys().any(|&event| self.needs(event))
    }

    /// Whether an event is below its minimum, and there is still time to reach it.
    pub(crate) fn needs(&self, event: Event) -> bool {
        self.is_below_minimum(event) && Instant::now() < self.planned_end + LONGEST_EXTENSION
    }

    /// Whether the planned end has passed, and the round still needs this event.
    pub(crate) fn waits_for(&self, event: Event) -> bool {
        self.planned_end <= Instant::now() && self.needs(event)
    }

    /// Picks one of the events at random, or one that the round waits for.
    pub(crate) fn choose(&self, events: &[Event], random: &mut Rng) -> Event {
        let drawn = events[random.usize(..events.len())];
        events.iter().copied().find(|&event| self.waits_for(event)).unwrap_or(drawn)
    }

    /// The count of an event so far.
    pub(crate) fn counted(&self, event: Event) -> usize {
        self.counts.lock().unwrap().get(&event).copied().unwrap_or(0)
    }

    /// Adds the counts to those of the earlier rounds, prints the sums, and checks the minimums.
    pub(crate) fn finish(self, number: usize, totals: &mut BTreeMap<Event, usize>) {
        let counts = self.counts.lock().unwrap().clone();
        counts.iter().for_each(|(&event, count)| *totals.entry(event).or_default() += count);
        println!("after round {number}: {totals:?}");
        let missed = Vec::from_iter(self.minimums.iter().filter(|m| self.is_below_minimum(*m.0)));
        assert!(missed.is_empty(), "round {number} missed the minimums {missed:?}: {counts:?}");
    }

    fn is_below_minimum(&self, event: Event) -> bool {
        self.minimums.get(&event).is_some_and(|&minimum| self.counted(event) < minimum)
    }
}

#[test]
#[should_panic(expected = "missed the minimums [(LinkCut, 3)]")]
fn a_round_with_too_few_faults_of_one_kind_fails() {
    let round = Round::start(Duration::from_secs(180), &[(Event::LinkCut, 1.0)]);
    COMMON_RATES.iter().for_each(|&(event, _)| round.count(event, 1000));
    round.count(Event::LinkCut, 2);
    round.finish(1, &mut BTreeMap::new());
}

#[test]
fn a_round_is_extended_for_the_fault_that_it_lacks() {
    let round = Round::start(Duration::ZERO, &[(Event::LinkCut, 1.0)]);
    COMMON_RATES.iter().for_each(|&(event, _)| round.count(event, 1));
    assert!(round.is_running());
    let choose =
        |seed| round.choose(&[Event::LinkDelayed, Event::LinkCut], &mut Rng::with_seed(seed));
    assert!((0..20).all(|seed| choose(seed) == Event::LinkCut));
    round.count(Event::LinkCut, 1);
    assert!(!round.is_running());
}
