//! Replays the history of one partition.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::members::Members;
use super::waits::{Tick, Wait};
use super::{Guarantee, Violation};
use crate::{Entry, Log};

#[derive(Default)]
struct Record {
    lane: Option<u64>,
    /// The record before it in its lane.
    previous: Option<i64>,
    started: bool,
    /// Whether it finished, but only after its ownership had ended.
    finished_late: bool,
    /// From this time on, a new owner must know that the record is finished.
    handed_over: Option<usize>,
}

#[derive(Default)]
struct Ownership {
    began: usize,
    /// The open calls, by offset and by lane.
    open: HashMap<i64, u64>,
    open_lanes: HashMap<u64, u64>,
    last_finished: HashMap<u64, i64>,
    finished: HashSet<i64>,
    wait: Wait,
}

pub(super) struct Partition<'a> {
    log: Log,
    members: &'a Members,
    /// What the scenario adds to the bound of a wait.
    allowed_ticks: u64,
    /// The offsets that need not run, also those that the history says so of only later.
    exempt: Vec<Range<i64>>,
    now: usize,
    latest_only: bool,
    records: BTreeMap<i64, Record>,
    unfinished: BTreeSet<i64>,
    /// The records that no commit has claimed yet.
    unclaimed: BTreeSet<i64>,
    owners: HashMap<u32, Ownership>,
    committed: Option<i64>,
    /// The commit from before a truncation. The broker keeps it until the consumer notices.
    stale_commit: Option<i64>,
    violations: Vec<Violation>,
}

impl<'a> Partition<'a> {
    pub(super) fn new(log: Log, members: &'a Members, allowed_ticks: u64) -> Self {
        let (records, unfinished, unclaimed, owners, violations) = Default::default();
        let (committed, stale_commit) = (None, None);
        Self {
            log,
            members,
            allowed_ticks,
            exempt: Vec::new(),
            now: 0,
            latest_only: false,
            records,
            unfinished,
            unclaimed,
            owners,
            committed,
            stale_commit,
            violations,
        }
    }

    pub(super) fn check(mut self, entries: &[(usize, &Entry)]) -> Vec<Violation> {
        for period in entries.split_inclusive(|(_, entry)| matches!(entry, Entry::Truncated { .. }))
        {
            self.learn_records(period);
            for &(time, entry) in period {
                self.now = time;
                self.replay(entry);
            }
        }
        for offset in self.unfinished.clone() {
            let record = &self.records[&offset];
            let mut later = self.records.range(offset..).filter(|_| self.latest_only);
            let is_superseded = later.any(|(_, it)| it.started && it.lane == record.lane);
            if !record.started
                && !is_superseded
                && record.previous.is_none_or(|p| !self.unfinished.contains(&p))
            {
                self.violate(
                    Guarantee::NoStall,
                    format!("{offset} is first in its lane and never started"),
                );
            }
        }
        self.violations
    }

    fn learn_records(&mut self, period: &[(usize, &Entry)]) {
        self.exempt.clear();
        for (_, entry) in period {
            if let Entry::Exempt { offsets, .. } = entry {
                self.exempt.push(offsets.clone());
            }
            if let Entry::Written { offset, lane, .. } = **entry {
                self.records.insert(offset, Record { lane, ..Record::default() });
                self.unfinished.insert(offset);
                self.unclaimed.insert(offset);
            }
        }
        let mut tails = HashMap::new();
        for (&offset, record) in &mut self.records {
            record.previous = record.lane.and_then(|lane| tails.insert(lane, offset));
        }
    }

    fn replay(&mut self, entry: &Entry) {
        match *entry {
            Entry::Exempt { ref offsets, .. } => {
                self.unfinished.extract_if(offsets.clone(), |_| true).for_each(drop);
            }
            Entry::LatestOnly { .. } => self.latest_only = true,
            Entry::Truncated { from, .. } => {
                self.records.split_off(&from);
                self.unfinished.split_off(&from);
                self.unclaimed.split_off(&from);
                self.owners.values_mut().for_each(|owner| *owner = Ownership::default());
                self.stale_commit = self.committed.take();
            }
            Entry::Assigned { member, .. } => {
                let began = if self.members.was_member_at(member, self.now) { self.now } else { 0 };
                self.owners.insert(member, Ownership { began, ..Ownership::default() });
            }
            Entry::Revoked { member, lost, .. } => {
                let owner = self.owners.remove(&member).unwrap_or_default();
                if !lost && self.members.committed_after(member, self.now) {
                    owner.finished.into_iter().for_each(|offset| self.hand_over(offset));
                }
            }
            Entry::Started { member, offset, call, .. } => self.start(member, offset, call),
            Entry::Ended { member, offset, call, finished, .. } => {
                self.end(member, offset, call, finished)
            }
            Entry::GivenUp { member, offset, .. } => {
                self.owners.entry(member).and_modify(|owner| owner.wait.given_up(offset));
                self.finish(member, offset);
            }
            Entry::Tick { member, ref unfinished, has_free_slot, is_parking, .. } => {
                self.tick(member, unfinished, has_free_slot, is_parking)
            }
            Entry::Committed { offset, ref finished, ref lanes, .. } => {
                self.commit(offset, finished, lanes)
            }
            _ => {}
        }
    }

    fn start(&mut self, member: u32, offset: i64, call: u64) {
        let (Some(record), Some(owner)) =
            (self.records.get_mut(&offset), self.owners.get_mut(&member))
        else {
            let details =
                format!("member {member} started {offset}, which is not there or not its own");
            return self.violate(Guarantee::Fenced, details);
        };
        record.started = true;
        owner.wait.started(offset, record.lane);
        let replayed = owner.finished.contains(&offset)
            || record.handed_over.is_some_and(|at| at < owner.began);
        let mut overlaps = owner.open.insert(offset, call).is_some();
        let mut overtakes = false;
        if let Some(lane) = record.lane {
            overlaps |= owner.open_lanes.insert(lane, call).is_some_and(|other| other != call);
            overtakes = owner.last_finished.get(&lane).is_some_and(|&last| offset < last)
                || record.previous.filter(|_| !self.latest_only).is_some_and(|previous| {
                    self.unfinished.contains(&previous) && owner.open.get(&previous) != Some(&call)
                });
        }
        for (broken, guarantee, how) in [
            (replayed, Guarantee::NoNeedlessReplay, "again"),
            (overlaps, Guarantee::Order, "while its lane was busy"),
            (overtakes, Guarantee::Order, "out of its lane's order"),
        ] {
            if broken {
                self.violate(guarantee, format!("member {member} started {offset} {how}"));
            }
        }
    }

    fn end(&mut self, member: u32, offset: i64, call: u64, finished: bool) {
        let Some(record) = self.records.get_mut(&offset) else { return };
        let owner =
            self.owners.get_mut(&member).filter(|owner| owner.open.get(&offset) == Some(&call));
        let Some(owner) = owner else { return record.finished_late |= finished };
        owner.open.remove(&offset);
        record.lane.and_then(|lane| owner.open_lanes.remove(&lane));
        if finished {
            self.finish(member, offset);
        }
    }

    fn finish(&mut self, member: u32, offset: i64) {
        if let (Some(record), Some(owner)) =
            (self.records.get(&offset), self.owners.get_mut(&member))
        {
            owner.last_finished.extend(record.lane.map(|lane| (lane, offset)));
            owner.wait.finished(offset, record.lane);
            let mut next = Some(offset);
            while let Some(offset) = next {
                owner.finished.insert(offset);
                self.unfinished.remove(&offset);
                next = self.records[&offset]
                    .previous
                    .filter(|it| self.latest_only && self.unfinished.contains(it));
            }
        }
    }

    /// Finds the record whose turn it is, and counts the tick as part of its wait.
    fn tick(&mut self, member: u32, range: &Range<i64>, has_free_slot: bool, is_parking: bool) {
        let Some(Ownership { wait, .. }) = self.owners.get_mut(&member) else { return };
        let is_next = |&&offset: &&i64| {
            let record = &self.records[&offset];
            !wait.has_started(offset, record.lane)
                && record.previous.is_none_or(|previous| !self.unfinished.contains(&previous))
                && !self.exempt.iter().any(|exempt| exempt.contains(&offset))
        };
        let from = wait.search_from().clamp(range.start, range.end);
        let next = self.unfinished.range(from..range.end).find(is_next).copied();
        wait.set_next(next, range.end);
        let Some(offset) = next else { return };
        let tick = Tick { has_free_slot, is_parking, previous: self.records[&offset].previous };
        if let Some(how) = wait.tick(tick, self.allowed_ticks) {
            self.violate(Guarantee::NoStall, format!("member {member} let {offset} wait {how}"));
        }
    }

    /// Under `latest_only`, each lane's last record that has been tried and has a newer one behind it. It
    /// may finish ahead of that one, with the records that it has superseded.
    fn outdated_failures(&self) -> HashMap<Option<u64>, i64> {
        let records = self.records.values().take_while(|_| self.latest_only);
        let with_newer = records.filter_map(|newer| Some((newer.lane, newer.previous?)));
        with_newer.filter(|(_, offset)| self.records[offset].started).collect()
    }

    fn commit(&mut self, offset: i64, finished: &[Range<i64>], lanes: &[(u64, i64)]) {
        if self.stale_commit == Some(offset) {
            return;
        }
        self.stale_commit = None;
        if let Some(before) = self.committed.replace(offset).filter(|&before| offset < before) {
            self.violate(Guarantee::Fenced, format!("the commit fell from {before} to {offset}"));
        }
        let outdated = self.outdated_failures();
        for range in std::iter::once(0..offset).chain(finished.iter().cloned()) {
            let is_claimed = |records: &BTreeMap<i64, Record>, at: i64| {
                let excepts =
                    |&(lane, from): &(u64, i64)| records[&at].lane == Some(lane) && from <= at;
                at < offset || !lanes.iter().any(excepts)
            };
            let is_outdated = |&at: &i64| {
                let lane = self.records[&at].lane;
                is_claimed(&self.records, at) && outdated.get(&lane).is_some_and(|&last| at <= last)
            };
            self.unfinished.extract_if(range.clone(), is_outdated).for_each(drop);
            let mut unfinished = self.unfinished.range(range.clone());
            if let Some(&claimed) = unfinished.find(|&&at| is_claimed(&self.records, at)) {
                let late = self.records[&claimed].finished_late;
                let guarantee = if late { Guarantee::Fenced } else { Guarantee::NoSkip };
                self.violate(
                    guarantee,
                    format!("commit {offset} claims {claimed}, which is unfinished"),
                );
            }
            let claimed: Vec<_> =
                self.unclaimed.extract_if(range, |&at| is_claimed(&self.records, at)).collect();
            claimed.into_iter().for_each(|offset| self.hand_over(offset));
        }
    }

    fn hand_over(&mut self, offset: i64) {
        if let Some(record) = self.records.get_mut(&offset) {
            record.handed_over.get_or_insert(self.now);
        }
    }

    fn violate(&mut self, guarantee: Guarantee, details: String) {
        let details = format!("partition {}: {details}", self.log.1);
        self.violations.push(Violation { guarantee, details });
    }
}
