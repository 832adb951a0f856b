//! What has really happened to each record, and the guarantees that follow from it.
//!
//! A truncation or recreation excuses only the ownerships that had read past it without knowing, and only
//! for the records at the offsets that it has given to others. A seek allows each record one more run.

mod claims;
mod ownership;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use lowmark_core::{
    Checkpoint, LaneRules, Order, Settlement, StoredCommit, TopicId, Trouble, Verdict,
};

use self::ownership::{Delivered, Ownership, State};
use super::broker::{Log, Record};
use super::handler::{Failure, FailureSettings};
use super::keys::Keys;

/// A log as a lookup saw it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sight {
    pub(super) topic_id: TopicId,
    rewrites: usize,
    end: i64,
}

impl Sight {
    pub(super) fn of(log: &Log) -> Self {
        Self { topic_id: log.topic_id, rewrites: log.rewrites.len(), end: log.bounds.end }
    }
}

pub(super) struct Oracle {
    keys: Keys,
    has_outputs: bool,
    /// By record id: whether its handler ever finished it within an ownership.
    finished: Vec<bool>,
    /// The ids that a store with leases has applied, or whose outputs a transaction has committed.
    applied: BTreeSet<usize>,
    /// Those of them that may be applied once more.
    repeatable: BTreeSet<usize>,
    /// The commits that had no room for their topics' ids, as offset, epoch and that id.
    blind_commits: BTreeSet<(i64, i32, u128)>,
    ownerships: Vec<Ownership>,
}

impl Oracle {
    pub(super) fn new(keys: Keys, has_outputs: bool) -> Self {
        let (finished, applied, repeatable, blind_commits, ownerships) = Default::default();
        Self { keys, has_outputs, finished, applied, repeatable, blind_commits, ownerships }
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
        (commit, sight): (Option<&StoredCommit>, Sight),
        (order, rules): (Order, LaneRules),
    ) -> usize {
        // A checkpoint that was made under another order or other lanes may be ignored.
        let is_other = |it: &StoredCommit| {
            Checkpoint::decode(&it.metadata)
                .is_ok_and(|it| (it.order, it.notes.lane_name) != (order, rules.name))
        };
        let commit = commit.filter(|commit| !is_other(commit) && !self.is_blind(log, commit));
        let claimed = commit.map(|commit| log.claimed_by(commit, self.keys));
        let recorded = claimed.into_iter().flatten().map(|record| record.id).collect();
        self.ownerships.push(Ownership {
            topic_id: sight.topic_id,
            order,
            keys: self.keys.named(rules.name),
            latest_only: rules.latest_only,
            starts: BTreeMap::new(),
            is_sought: false,
            delivered: Vec::new(),
            recorded,
            restored_below: sight.end,
            replaced: Vec::new(),
            misled: Vec::new(),
            has_reported_loss: false,
            is_reset: false,
            revoked: false,
            ended: false,
        });
        let number = self.ownerships.len() - 1;
        for offsets in &log.rewrites[sight.rewrites..] {
            self.note_rewrite(number, offsets, sight.end);
        }
        number
    }

    /// These offsets now stand for other records, and an ownership has read up to `read`.
    pub(super) fn note_rewrite(&mut self, ownership: usize, offsets: &Range<i64>, read: i64) {
        let ownership = &mut self.ownerships[ownership];
        // Only the topic's id shows a recreation, and the model fetcher does not know that.
        let is_recreation = offsets.end == i64::MAX;
        let known_below = if is_recreation { i64::MAX } else { read.max(ownership.restored_below) };
        ownership.replaced.push(offsets.clone());
        ownership.misled.push(offsets.start..offsets.end.min(known_below));
    }

    pub(super) fn topic_id(&self, ownership: usize) -> TopicId {
        self.ownerships[ownership].topic_id
    }

    pub(super) fn is_misled_from(&self, ownership: usize, offset: i64) -> bool {
        self.ownerships[ownership].misled.iter().any(|it| it.start.max(offset) < it.end)
    }

    pub(super) fn is_misled(&self, ownership: usize, record: &Record) -> bool {
        self.ownerships[ownership].is_misled(record)
    }

    pub(super) fn has_seen_replaced(&self, ownership: usize, record: &Record) -> bool {
        self.ownerships[ownership].replaced.iter().any(|offsets| offsets.contains(&record.offset))
    }

    pub(super) fn revoke(&mut self, ownership: usize, at_once: bool) {
        self.ownerships[ownership].revoked = true;
        self.ownerships[ownership].ended |= at_once;
    }

    pub(super) fn deliver<'a>(
        &mut self,
        ownership: usize,
        is_first_fetched: bool,
        records: impl Iterator<Item = &'a Record>,
    ) {
        let ownership = &mut self.ownerships[ownership];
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
                        own_failures: 0,
                        is_refused: false,
                        has_started: false,
                        is_first_fetched,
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

    /// A record's ownership and lane, unless it is a lane of its own.
    pub(super) fn lane(&self, tag: (usize, usize)) -> Option<(usize, u64)> {
        Some((tag.0, self.ownerships[tag.0].lane(&self.record(tag))?))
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
                State::Waiting(_)
                    if at < index && ownership.supersedes(&this.record, &other.record) =>
                {
                    supersedes.push(other.record.id);
                    true
                }
                // A second fetch can bring records of a rewritten log until that is noticed.
                _ if ownership.is_misled(&other.record)
                    && !other.has_started
                    && log.contains(&other.record) =>
                {
                    true
                }
                State::Running => at < index && before(other.record.id),
                State::Finished => at < index || ownership.is_misled(&this.record),
                State::Waiting(_) if ownership.latest_only && at > index => {
                    !other.has_started || ownership.is_misled(&this.record)
                }
                // An earlier ownership may have finished it.
                State::Waiting(_) => {
                    at > index
                        || self.finished[other.record.id]
                        || other.may_be_gone(log)
                        || ownership.is_misled(&this.record) && !log.contains(&other.record)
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
            assert!(
                !is_ahead || ownership.is_misled(earlier),
                "{this:?} starts before {earlier:?}"
            );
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
        assert!(this.is_resolved || ownership.is_misled(&this.record), "{this:?} was not named");
        if !has_run {
            self.occupy((number, id), log, |_| false);
        }
        !has_run
    }

    /// A record is to finish without a run, which a later record of its key must stand for.
    pub(super) fn supersede(&mut self, (number, id): (usize, usize), log: &Log) {
        let ownership = &self.ownerships[number];
        let (this, later) =
            ownership.delivered[ownership.find(id)..].split_first().expect("it is there");
        let stands_for_it = |it: &Delivered| {
            it.state != State::Finished && ownership.supersedes(&it.record, &this.record)
        };
        assert!(later.iter().any(stands_for_it), "nothing supersedes {this:?}");
        self.occupy((number, id), log, |_| false);
    }

    /// A record succeeds only if the handler has done its work. It is given up only for its own fault, and
    /// only if the user's settings say so for its own failures.
    pub(super) fn check_verdict(
        &self,
        (number, id): (usize, usize),
        Verdict { settlement, blame }: &Verdict<Failure>,
        is_done: bool,
        (settings, trouble): (&FailureSettings, Trouble),
    ) {
        let this = &self.ownerships[number].delivered[self.ownerships[number].find(id)];
        match (settlement, blame) {
            (Settlement::Finished(_), _) => assert!(is_done, "{this:?} succeeds without its work"),
            (Settlement::Retry(_) | Settlement::Hold, Some((failure, _))) => {
                assert_eq!(failure.culprit, id, "{this:?} is blamed for another's fault");
                let is_wanted = settings.wants_given_up(failure, this.own_failures + 1, trouble);
                assert!(
                    is_wanted || *settlement != Settlement::Hold,
                    "{this:?} is given up too soon"
                );
            }
            (Settlement::Retry(_) | Settlement::Hold, None) => panic!("{this:?} fails for nothing"),
            (Settlement::Excused(_), _) => {
                assert_ne!(trouble, Trouble::None, "{this:?} is excused for nothing")
            }
            _ => {}
        }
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

    /// Marks a record as finished, and those that it supersedes. Returns those.
    fn finish(&mut self, (number, id): (usize, usize)) -> Vec<usize> {
        let ownership = &self.ownerships[number];
        let superseded = ownership.delivered[ownership.find(id)].supersedes.clone();
        superseded.iter().chain([&id]).for_each(|&id| self.finished[id] = true);
        superseded
    }

    /// `counted` is the member's answer to the settlement.
    pub(super) fn end(&mut self, tag: (usize, usize), settlement: Settlement, counted: bool) {
        let ownership = &mut self.ownerships[tag.0];
        assert!(!(counted && ownership.ended), "a result counts after its ownership");
        let index = ownership.find(tag.1);
        let this = &mut ownership.delivered[index];
        let is_blamed = counted
            && matches!(settlement, Settlement::Retry(_) | Settlement::Hold | Settlement::Stop);
        this.own_failures += u32::from(is_blamed);
        let is_excused = counted && matches!(settlement, Settlement::Excused(_));
        this.failures +=
            u32::from(is_blamed || is_excused || matches!(settlement, Settlement::RetryBatch(_)));
        this.state = match settlement {
            Settlement::Finished(_) if counted => State::Finished,
            Settlement::Hold if counted => State::Running,
            Settlement::Retry(at)
            | Settlement::Excused(at)
            | Settlement::RetryBatch(at)
            | Settlement::Halve(at)
            | Settlement::Defer(at)
                if counted =>
            {
                State::Waiting(Some(at))
            }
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

    pub(super) fn note_refusal(&mut self, (number, id): (usize, usize)) {
        let index = self.ownerships[number].find(id);
        self.ownerships[number].delivered[index].is_refused = true;
    }

    pub(super) fn output_written(&mut self, (ownership, id): (usize, usize)) {
        assert!(self.ownerships[ownership].has_run(id), "a failed attempt has sent an output");
        self.finish((ownership, id));
    }

    /// With a slot free, no record that heads its lane is waiting, except in the parked lanes.
    pub(super) fn check_no_stall(
        &self,
        ownership: usize,
        log: &Log,
        (parked, stop): (usize, i64),
        now: Instant,
    ) {
        let ownership @ Ownership { delivered, revoked, .. } = &self.ownerships[ownership];
        let mut waiting_lanes = BTreeSet::new();
        for (index, this) in delivered.iter().enumerate().filter(|_| !revoked) {
            let is_ahead = |other: &Delivered| {
                other.state != State::Finished && ownership.is_one_lane(&this.record, &other.record)
            };
            let may_wait = !this.state_is_due(now)
                || self.finished[this.record.id]
                || this.record.offset >= stop
                || delivered[..index].iter().any(is_ahead)
                || this.may_be_gone(log)
                || ownership.is_misled(&this.record) && !this.has_started
                || ownership.is_behind_refusal(&this.record)
                || delivered[index + 1..]
                    .iter()
                    .any(|it| ownership.latest_only && it.has_started && is_ahead(it));
            if !may_wait {
                waiting_lanes.insert(ownership.keys.lane(&this.record));
                let is_parked = !this.has_started && waiting_lanes.len() <= parked;
                assert!(is_parked, "{this:?} waits for nothing");
            }
        }
    }
}
