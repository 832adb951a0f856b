//! What has really happened to each record, and the guarantees that follow from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use lowmark_core::{Checkpoint, LaneRules, Order, Settlement, StoredCommit};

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
    /// Whether an operator has decided about it, which may end a back-off.
    is_resolved: bool,
    /// The ids that finish with it, under `latest_only`.
    supersedes: Vec<usize>,
}

struct Ownership {
    order: Order,
    keys: Keys,
    latest_only: bool,
    /// Each lane's starts, if it has a rate limit.
    starts: BTreeMap<u64, Vec<Instant>>,
    /// Whether it began with a seek to the log's start.
    is_sought: bool,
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

    pub(super) fn own(
        &mut self,
        log: &Log,
        commit: Option<&StoredCommit>,
        (order, rules): (Order, LaneRules),
    ) -> usize {
        // A checkpoint that was made under another order or other lanes may be ignored.
        let is_other = |it: &StoredCommit| {
            Checkpoint::decode(&it.metadata)
                .is_ok_and(|it| (it.order, it.notes.lane_name) != (order, rules.name))
        };
        let commit = commit.filter(|commit| !log.rewritten && !is_other(commit));
        let claimed = commit.map(|commit| log.claimed_by(commit, self.keys));
        let recorded = claimed.into_iter().flatten().map(|record| record.id).collect();
        self.ownerships.push(Ownership {
            order,
            keys: self.keys.named(rules.name),
            latest_only: rules.latest_only,
            starts: BTreeMap::new(),
            is_sought: false,
            delivered: Vec::new(),
            recorded,
            unsure: false,
            has_refusals: false,
            revoked: false,
            ended: false,
        });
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
                delivered.insert(
                    at,
                    Delivered {
                        record,
                        state,
                        failures: 0,
                        has_started: false,
                        is_resolved: false,
                        supersedes: Vec::new(),
                    },
                );
            }
        }
    }

    pub(super) fn check_may_begin(&self, ownership: usize) {
        assert!(!self.ownerships[ownership].revoked, "a record starts after its revoke");
    }

    pub(super) fn record(&self, (number, id): (usize, usize)) -> Record {
        self.ownerships[number].delivered[self.ownerships[number].find(id)].record
    }

    /// Returns when the record's lane has started its records, this one included.
    pub(super) fn count_start(&mut self, tag: (usize, usize), now: Instant) -> &[Instant] {
        let Some(lane) = self.ownerships[tag.0].lane(&self.record(tag)) else { return &[] };
        let starts = self.ownerships[tag.0].starts.entry(lane).or_default();
        starts.push(now);
        starts
    }

    /// One call of the handler, with each record's tag and attempt.
    pub(super) fn start(&mut self, part: &[((usize, usize), u32, &Log)], now: Instant) {
        for (position, &((number, id), attempt, log)) in part.iter().enumerate() {
            let this = &self.ownerships[number].delivered[self.ownerships[number].find(id)];
            assert_eq!(attempt, this.failures + 1, "{this:?}");
            assert!(this.state_is_due(now) || this.is_resolved, "{this:?} is not due");
            let before = |id| part[..position].iter().any(|(tag, ..)| *tag == (number, id));
            self.occupy((number, id), log, before);
        }
    }

    /// Checks that it is a record's turn in its lane. `before` tells the records ahead of it in its batch.
    fn occupy(&mut self, (number, id): (usize, usize), log: &Log, before: impl Fn(usize) -> bool) {
        let ownership = &mut self.ownerships[number];
        let (index, mut supersedes) = (ownership.find(id), Vec::new());
        let this = &ownership.delivered[index];
        assert!(matches!(this.state, State::Waiting(_)), "{this:?} runs again");
        assert!(!ownership.recorded.contains(&id), "{this:?} was committed");
        for (at, other) in ownership.delivered.iter().enumerate() {
            let fits = match other.state {
                _ if at == index || !ownership.is_one_lane(&this.record, &other.record) => true,
                State::Running => at < index && before(other.record.id),
                // A parked lane can get records of a rewritten log until that is noticed.
                State::Finished => at < index || log.rewritten,
                State::Waiting(_) if ownership.latest_only && at < index => {
                    supersedes.push(other.record.id);
                    true
                }
                State::Waiting(_) if ownership.latest_only => !other.has_started || log.rewritten,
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
            let is_ahead = ownership.is_one_lane(earlier, &this.record)
                && !self.finished[earlier.id]
                && !ownership.has_run(earlier.id)
                && !supersedes.contains(&earlier.id)
                && !before(earlier.id);
            assert!(!is_ahead || log.rewritten, "{this:?} starts before {earlier:?}");
        }
        let this = &mut ownership.delivered[index];
        (this.state, this.has_started, this.supersedes) = (State::Running, true, supersedes);
    }

    /// One of an ownership's oldest unfinished records, for an operator to decide about.
    pub(super) fn choose_to_resolve(
        &mut self,
        number: usize,
        skip: usize,
    ) -> Option<(usize, usize)> {
        let delivered = &mut self.ownerships[number].delivered;
        let chosen = delivered.iter().filter(|it| !self.finished[it.record.id]).nth(skip)?.record;
        let at_offset = delivered.iter_mut().filter(|it| it.record.offset == chosen.offset);
        at_offset.for_each(|it| it.is_resolved = true);
        Some((number, chosen.id))
    }

    /// A decision takes a record. Returns `false` if that has run, and only its outputs were refused.
    pub(super) fn give_up(&mut self, (number, id): (usize, usize), log: &Log) -> bool {
        let ownership = &self.ownerships[number];
        let (this, has_run) = (&ownership.delivered[ownership.find(id)], ownership.has_run(id));
        assert!(this.is_resolved || log.rewritten, "{this:?} was not named");
        if !has_run {
            self.occupy((number, id), log, |_| false);
        }
        !has_run
    }

    pub(super) fn end_backoffs(&mut self, ownership: usize) {
        for it in &mut self.ownerships[ownership].delivered {
            if let State::Waiting(until) = &mut it.state {
                *until = None;
            }
        }
    }

    pub(super) fn note_seek(&mut self, ownership: usize) {
        self.ownerships[ownership].is_sought = true;
    }

    /// No result from before a seek moves the new position.
    pub(super) fn check_after_seek(&self, ownership: usize, claimed: &[Record]) {
        let ownership = &self.ownerships[ownership];
        for record in claimed.iter().filter(|_| ownership.is_sought) {
            assert!(ownership.has_run(record.id), "{record:?} is claimed after a seek");
        }
    }

    /// Marks a record as finished, and those that it supersedes. Returns those.
    fn finish(&mut self, (number, id): (usize, usize)) -> Vec<usize> {
        let ownership = &self.ownerships[number];
        let superseded = ownership.delivered[ownership.find(id)].supersedes.clone();
        superseded.iter().chain([&id]).for_each(|&id| self.finished[id] = true);
        superseded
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
            Settlement::Retry(at) | Settlement::Defer(at) if counted => State::Waiting(Some(at)),
            _ => State::Waiting(None),
        };
        if this.state == State::Finished {
            let ids = this.supersedes.clone();
            let superseded =
                ownership.delivered.iter_mut().filter(|it| ids.contains(&it.record.id));
            superseded.for_each(|it| it.state = State::Finished);
            if !self.has_outputs {
                self.finish(tag);
            }
        }
    }

    pub(super) fn note_refusal(&mut self, ownership: usize) {
        self.ownerships[ownership].has_refusals = true;
    }

    pub(super) fn has_refusals(&self, ownership: usize) -> bool {
        self.ownerships[ownership].has_refusals
    }

    pub(super) fn output_written(&mut self, (ownership, id): (usize, usize)) {
        assert!(self.ownerships[ownership].has_run(id), "a failed attempt has sent an output");
        self.finish((ownership, id));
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
            let is_ahead = ownership.is_one_lane(earlier, &this) && !self.finished[earlier.id];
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
    pub(super) fn apply(&mut self, tag @ (_, id): (usize, usize), log: &Log) {
        assert!(self.applied.insert(id) || log.rewritten, "record {id} is applied twice");
        let superseded = self.finish(tag);
        self.applied.extend(superseded);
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
                other.state != State::Finished && ownership.is_one_lane(&this.record, &other.record)
            };
            let may_wait = !this.state_is_due(now)
                || self.finished[this.record.id]
                || this.may_be_gone(log)
                || delivered[..index].iter().any(is_ahead)
                || delivered[index + 1..]
                    .iter()
                    .any(|it| ownership.latest_only && it.has_started && is_ahead(it));
            if !may_wait {
                waiting_lanes.insert(ownership.keys.hash(this.record.key));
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

    fn lane(&self, record: &Record) -> Option<u64> {
        match self.order {
            Order::Partition => Some(0),
            Order::Key => self.keys.hash(record.key),
            _ => None,
        }
    }

    fn is_one_lane(&self, a: &Record, b: &Record) -> bool {
        self.lane(a).is_some() && self.lane(a) == self.lane(b)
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
