//! What has really happened to each record, and the guarantees that follow from it.

use std::collections::BTreeSet;
use std::time::Instant;

use lowmark_core::{Checkpoint, Order, Settlement, StoredCommit};

use super::broker::{Log, Record};
use super::keys::Keys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting(Option<Instant>),
    Running,
    /// Its lane goes on. With outputs, it counts as finished only once those are written.
    Finished,
}

#[derive(Debug)]
struct Delivered {
    record: Record,
    state: State,
    failures: u32,
    has_started: bool,
}

#[derive(Default)]
struct Ownership {
    order: Order,
    /// By offset, unless the log was rewritten.
    delivered: Vec<Delivered>,
    /// The ids that the commit which it started from had recorded as finished.
    recorded: Vec<usize>,
    /// Whether its log was rewritten. Until it notices, it may trust what it should not.
    unsure: bool,
    /// Whether one of its outputs was refused, which holds up a lane.
    has_refusals: bool,
    revoked: bool,
    ended: bool,
}

pub(super) struct Oracle {
    keys: Keys,
    has_outputs: bool,
    /// By record id: whether its handler ever finished it within an ownership.
    finished: Vec<bool>,
    /// The ids that a store with leases has applied, or whose outputs a transaction has committed.
    applied: BTreeSet<usize>,
    ownerships: Vec<Ownership>,
}

impl Oracle {
    pub(super) fn new(keys: Keys, has_outputs: bool) -> Self {
        let (finished, applied, ownerships) = Default::default();
        Self { keys, has_outputs, finished, applied, ownerships }
    }

    pub(super) fn write(&mut self) -> usize {
        self.finished.push(false);
        self.finished.len() - 1
    }

    pub(super) fn records(&self) -> usize {
        self.finished.len()
    }

    pub(super) fn is_finished(&self, id: usize) -> bool {
        self.finished[id]
    }

    pub(super) fn own(&mut self, log: &Log, commit: Option<&StoredCommit>, order: Order) -> usize {
        // A checkpoint that was made under another order may be ignored.
        let is_other =
            |it: &StoredCommit| Checkpoint::decode(&it.metadata).is_ok_and(|it| it.order != order);
        let commit = commit.filter(|commit| !log.rewritten && !is_other(commit));
        let claimed = commit.map(|commit| log.claimed_by(commit, self.keys));
        let recorded = claimed.into_iter().flatten().map(|record| record.id).collect();
        self.ownerships.push(Ownership { order, recorded, ..Ownership::default() });
        self.ownerships.len() - 1
    }

    pub(super) fn revoke(&mut self, ownership: usize, at_once: bool) {
        self.ownerships[ownership].revoked = true;
        self.ownerships[ownership].ended |= at_once;
    }

    pub(super) fn deliver<'a>(
        &mut self,
        ownership: usize,
        log: &Log,
        records: impl Iterator<Item = &'a Record>,
    ) {
        let ownership = &mut self.ownerships[ownership];
        ownership.unsure |= log.topic_id.0 != 1;
        for &record in records {
            let delivered = &mut ownership.delivered;
            if delivered.iter().all(|other| other.record.id != record.id) {
                let at = delivered.partition_point(|other| other.record.offset <= record.offset);
                let state = State::Waiting(None);
                delivered.insert(at, Delivered { record, state, failures: 0, has_started: false });
            }
        }
    }

    pub(super) fn check_may_begin(&self, ownership: usize) {
        assert!(!self.ownerships[ownership].revoked, "a record starts after its revoke");
    }

    /// One call of the handler, with each record's tag and attempt.
    pub(super) fn start(&mut self, part: &[((usize, usize), u32, &Log)], now: Instant) {
        for (position, &((number, id), attempt, log)) in part.iter().enumerate() {
            let ownership = &mut self.ownerships[number];
            let index = ownership.find(id);
            let this = &ownership.delivered[index];
            assert!(matches!(this.state, State::Waiting(_)), "{this:?} runs again");
            assert!(!ownership.recorded.contains(&id), "{this:?} was committed");
            assert_eq!(attempt, this.failures + 1, "{this:?}");
            assert!(this.state_is_due(now), "{this:?} is still backing off");
            let before = |id| part[..position].iter().any(|(tag, ..)| *tag == (number, id));
            for (at, other) in ownership.delivered.iter().enumerate() {
                let fits = match other.state {
                    _ if at == index || !ownership.share_lane(self.keys, this, other) => true,
                    State::Running => at < index && before(other.record.id),
                    // A parked lane can get records of a rewritten log until that is noticed.
                    State::Finished => at < index || log.rewritten,
                    // An earlier ownership may have finished it.
                    State::Waiting(_) => {
                        at > index
                            || self.finished[other.record.id]
                            || ownership.unsure
                            || other.may_be_gone(log)
                            // A second fetch has brought it from the log that replaced this one's.
                            || other.record.epoch > this.record.epoch
                    }
                };
                assert!(fits, "{this:?} starts out of order with {other:?}");
            }
            // The records that this ownership has skipped without reading them count too.
            for earlier in log.records.iter().take_while(|it| it.offset < this.record.offset) {
                let is_ahead = ownership.is_one_lane(self.keys, earlier, &this.record)
                    && !self.finished[earlier.id]
                    && !ownership.has_run(earlier.id)
                    && !before(earlier.id);
                assert!(!is_ahead || log.rewritten, "{this:?} starts before {earlier:?}");
            }
            let this = &mut ownership.delivered[index];
            (this.state, this.has_started) = (State::Running, true);
        }
    }

    /// `counted` is the member's answer to the settlement, if it was given one.
    pub(super) fn end(
        &mut self,
        tag: (usize, usize),
        settlement: Settlement,
        counted: Option<bool>,
    ) {
        let (ownership, counted) = (&mut self.ownerships[tag.0], counted == Some(true));
        assert!(!(counted && ownership.ended), "a result counts after its ownership");
        let index = ownership.find(tag.1);
        let this = &mut ownership.delivered[index];
        let failed =
            matches!(settlement, Settlement::Retry(_)) || counted && settlement == Settlement::Hold;
        this.failures += u32::from(failed);
        this.state = match settlement {
            Settlement::Finished(_) if counted => State::Finished,
            Settlement::Hold if counted => State::Running,
            Settlement::Retry(at) if counted => State::Waiting(Some(at)),
            _ => State::Waiting(None),
        };
        self.finished[tag.1] |= this.state == State::Finished && !self.has_outputs;
    }

    pub(super) fn note_refusal(&mut self, ownership: usize) {
        self.ownerships[ownership].has_refusals = true;
    }

    pub(super) fn has_refusals(&self, ownership: usize) -> bool {
        self.ownerships[ownership].has_refusals
    }

    pub(super) fn output_written(&mut self, (ownership, id): (usize, usize)) {
        assert!(self.ownerships[ownership].has_run(id), "a failed attempt has sent an output");
        self.finished[id] = true;
    }

    /// A transaction has committed a record's output, which must be its first, and in its lane's order.
    pub(super) fn output_committed(&mut self, (number, id): (usize, usize), logs: &[Log]) {
        self.output_written((number, id));
        let is_first = self.applied.insert(id);
        let is_in = |log: &&Log| log.records.iter().any(|record| record.id == id);
        let Some(log) = logs.iter().find(is_in).filter(|log| !log.rewritten) else { return };
        assert!(is_first, "the output of record {id} is committed twice");
        let ownership = &self.ownerships[number];
        let this = ownership.delivered[ownership.find(id)].record;
        for earlier in log.records.iter().take_while(|it| it.id != id) {
            let is_ahead =
                ownership.is_one_lane(self.keys, earlier, &this) && !self.finished[earlier.id];
            assert!(!is_ahead, "the output of {this:?} comes before that of {earlier:?}");
        }
    }

    /// A transaction's commit claims the records whose outputs are committed, and no others.
    pub(super) fn check_claims_exactly(&self, log: &Log, commit: &StoredCommit) {
        self.check_commit(log, commit);
        let claimed = log.claimed_by(commit, self.keys);
        let written = log.records.iter().filter(|record| self.applied.contains(&record.id));
        assert!(log.rewritten || written.count() == claimed.len(), "an output is not claimed");
    }

    /// A store with leases has committed a record's transaction. After a truncation whose place is
    /// unknown, or a recreation, the whole log may run again.
    pub(super) fn apply(&mut self, id: usize, log: &Log) {
        assert!(self.applied.insert(id) || log.rewritten, "record {id} is applied twice");
        self.finished[id] = true;
    }

    pub(super) fn check_commit(&self, log: &Log, commit: &StoredCommit) {
        for record in log.claimed_by(commit, self.keys) {
            assert!(self.finished[record.id], "{:?} claims {record:?}", commit.position);
        }
    }

    /// After a clean revoke, the broker knows of all that finished.
    pub(super) fn check_handed_over(&self, number: usize, log: &Log, known: Option<StoredCommit>) {
        let claimed = known.map_or_else(Vec::new, |commit| log.claimed_by(&commit, self.keys));
        for Delivered { record, state, .. } in &self.ownerships[number].delivered {
            let is_gone = self.ownerships[number].has_refusals
                || log.rewritten
                || log.records.iter().all(|r| r.id != record.id);
            let is_known = is_gone || claimed.iter().any(|claimed| claimed.id == record.id);
            assert!(*state != State::Finished || is_known, "{record:?} was not handed over");
        }
    }

    /// With a slot free, no record that heads its lane is waiting, except in the parked lanes.
    pub(super) fn check_no_stall(&self, ownership: usize, log: &Log, parked: usize, now: Instant) {
        let ownership @ Ownership { delivered, revoked, .. } = &self.ownerships[ownership];
        let mut waiting_lanes = BTreeSet::new();
        let is_checked = !revoked && !log.rewritten && !ownership.has_refusals;
        for (index, this) in delivered.iter().enumerate().filter(|_| is_checked) {
            let is_ahead = |other: &Delivered| {
                other.state != State::Finished && ownership.share_lane(self.keys, this, other)
            };
            let may_wait = !this.state_is_due(now)
                || self.finished[this.record.id]
                || this.may_be_gone(log)
                || delivered[..index].iter().any(is_ahead);
            if !may_wait {
                waiting_lanes.insert(self.keys.hash(this.record.key));
                let is_parked = !this.has_started && waiting_lanes.len() <= parked;
                assert!(is_parked, "{this:?} waits for nothing");
            }
        }
    }
}

impl Ownership {
    fn find(&self, id: usize) -> usize {
        self.delivered.iter().rposition(|d| d.record.id == id).expect("it was delivered")
    }

    fn has_run(&self, id: usize) -> bool {
        self.delivered.iter().any(|it| it.record.id == id && it.state == State::Finished)
    }

    fn share_lane(&self, keys: Keys, a: &Delivered, b: &Delivered) -> bool {
        self.is_one_lane(keys, &a.record, &b.record)
    }

    fn is_one_lane(&self, keys: Keys, a: &Record, b: &Record) -> bool {
        self.order == Order::Partition
            || self.order == Order::Key && a.key.is_some() && keys.hash(a.key) == keys.hash(b.key)
    }
}

impl Delivered {
    /// Whether it may have been parked, and then removed from the log before it was read again.
    fn may_be_gone(&self, log: &Log) -> bool {
        !self.has_started && log.records.iter().all(|record| record.id != self.record.id)
    }

    fn state_is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Waiting(until) if until.is_none_or(|until| until <= now))
    }
}
