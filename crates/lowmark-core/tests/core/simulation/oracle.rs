//! What has really happened to each record, and the guarantees that follow from it.

use std::collections::BTreeSet;
use std::time::Instant;

use lowmark_core::{Order, Settlement, StoredCommit};

use super::broker::{Log, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting(Option<Instant>),
    Running,
    Finished,
}

#[derive(Debug)]
struct Delivered {
    record: Record,
    state: State,
    failures: u32,
}

#[derive(Default)]
struct Ownership {
    delivered: Vec<Delivered>,
    /// The ids that the commit which it started from had recorded as finished.
    recorded: Vec<usize>,
    /// Whether its log was rewritten. Until it notices, it may trust what it should not.
    unsure: bool,
    revoked: bool,
    ended: bool,
}

pub(super) struct Oracle {
    order: Order,
    /// By record id: whether its handler ever finished it within an ownership.
    finished: Vec<bool>,
    /// The ids that a store with leases has applied.
    applied: BTreeSet<usize>,
    ownerships: Vec<Ownership>,
}

impl Oracle {
    pub(super) fn new(order: Order) -> Self {
        Self { order, finished: Vec::new(), applied: BTreeSet::new(), ownerships: Vec::new() }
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

    pub(super) fn own(&mut self, log: &Log, commit: Option<&StoredCommit>) -> usize {
        let claimed = commit.filter(|_| !log.rewritten).map(|commit| log.claimed_by(commit));
        let recorded = claimed.into_iter().flatten().map(|record| record.id).collect();
        self.ownerships.push(Ownership { recorded, ..Ownership::default() });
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
        let delivered = |&record| Delivered { record, state: State::Waiting(None), failures: 0 };
        ownership.delivered.extend(records.map(delivered));
    }

    pub(super) fn check_may_begin(&self, ownership: usize) {
        assert!(!self.ownerships[ownership].revoked, "a record starts after its revoke");
    }

    /// One call of the handler, with each record's tag and attempt.
    pub(super) fn start(&mut self, part: &[((usize, usize), u32)], now: Instant) {
        for (position, &((number, id), attempt)) in part.iter().enumerate() {
            let ownership = &mut self.ownerships[number];
            let index = ownership.find(id);
            let this = &ownership.delivered[index];
            assert!(matches!(this.state, State::Waiting(_)), "{this:?} runs again");
            assert!(!ownership.recorded.contains(&id), "{this:?} was committed");
            assert_eq!(attempt, this.failures + 1, "{this:?}");
            assert!(this.state_is_due(now), "{this:?} is still backing off");
            let before = |id| part[..position].iter().any(|(tag, _)| *tag == (number, id));
            for (at, other) in ownership.delivered.iter().enumerate() {
                let fits = match other.state {
                    _ if at == index || !share_lane(self.order, this, other) => true,
                    State::Running => at < index && before(other.record.id),
                    State::Finished => at < index,
                    // An earlier ownership may have finished it.
                    State::Waiting(_) => {
                        at > index || self.finished[other.record.id] || ownership.unsure
                    }
                };
                assert!(fits, "{this:?} starts out of order with {other:?}");
            }
            ownership.delivered[index].state = State::Running;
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
        self.finished[tag.1] |= this.state == State::Finished;
    }

    /// A store with leases has committed a record's transaction. After a truncation whose place is
    /// unknown, or a recreation, the whole log may run again.
    pub(super) fn apply(&mut self, id: usize, log: &Log) {
        assert!(self.applied.insert(id) || log.rewritten, "record {id} is applied twice");
        self.finished[id] = true;
    }

    pub(super) fn check_commit(&self, log: &Log, commit: &StoredCommit) {
        for record in log.claimed_by(commit) {
            assert!(self.finished[record.id], "{:?} claims {record:?}", commit.position);
        }
    }

    /// After a clean revoke, the broker knows of all that finished.
    pub(super) fn check_handed_over(&self, number: usize, log: &Log, known: Option<StoredCommit>) {
        let claimed = known.map_or_else(Vec::new, |commit| log.claimed_by(&commit));
        for Delivered { record, state, .. } in &self.ownerships[number].delivered {
            let is_gone = log.rewritten || log.records.iter().all(|r| r.id != record.id);
            let is_known = is_gone || claimed.iter().any(|claimed| claimed.id == record.id);
            assert!(*state != State::Finished || is_known, "{record:?} was not handed over");
        }
    }

    /// With a slot free, no record that heads its lane is waiting.
    pub(super) fn check_no_stall(&self, ownership: usize, log: &Log, now: Instant) {
        let Ownership { delivered, revoked, .. } = &self.ownerships[ownership];
        for (index, this) in delivered.iter().enumerate().filter(|_| !revoked && !log.rewritten) {
            let is_ahead = |other: &Delivered| {
                other.state != State::Finished && share_lane(self.order, this, other)
            };
            let may_wait = !this.state_is_due(now)
                || self.finished[this.record.id]
                || delivered[..index].iter().any(is_ahead);
            assert!(may_wait, "{this:?} waits for nothing");
        }
    }
}

impl Ownership {
    fn find(&self, id: usize) -> usize {
        self.delivered.iter().rposition(|d| d.record.id == id).expect("it was delivered")
    }
}

impl Delivered {
    fn state_is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Waiting(until) if until.is_none_or(|until| until <= now))
    }
}

fn share_lane(order: Order, a: &Delivered, b: &Delivered) -> bool {
    order == Order::Partition
        || order == Order::Key && a.record.key.is_some() && a.record.key == b.record.key
}
