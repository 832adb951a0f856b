//! Waits until the group has finished everything below given offsets: at the end of a bounded run, and
//! for the user's `caught_up`.
//!
//! The member judges its own partitions by their watermarks, and the others by the group's commits. So
//! it stays in the group, and can take over from a member that dies, until all the work is done.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::locate::differ;
use super::{Action, Claim, End, Fault, LookupResult, Member, State};
use crate::marks::{Mark, mark};
use crate::{Position, Progress, TopicId, TopicPartition};

/// How often the member's own partitions are compared with the goals.
const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// The wait between lookups, while the member waits only for them.
const LOOKUP_PERIOD: Duration = Duration::from_millis(250);
/// The same, while it has work of its own. A lookup then only shows a log that has become shorter.
const BUSY_LOOKUP_PERIOD: Duration = Duration::from_secs(3);

type Offsets = BTreeMap<TopicPartition, i64>;

/// The ends of the logs, looked up twice in a row.
///
/// Each member looks them up for itself. With one lookup, two members could each stop a partition just
/// short of where the other waits for it. With two, that would need each one's second lookup to come
/// before the other's first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndOffsets {
    /// The first result: what the member waits for.
    pub goals: BTreeMap<TopicPartition, LogEnd>,
    /// The second: where it stops reading.
    pub stops: Offsets,
}

/// A log's end at one moment, with what shows a later truncation or recreation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogEnd {
    /// The end offset, with the leader's epoch.
    pub position: Position,
    /// The topic's id.
    pub topic_id: Option<TopicId>,
}

/// How far a group has come in a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupProgress {
    /// The partition no longer exists.
    Deleted,
    /// The partition exists.
    Found {
        /// The log, and the group's commit as checked against it.
        found: Box<LookupResult>,
        /// If the log was truncated below the end that was asked about, the first offset that may differ.
        end_diverged_at: Option<i64>,
        /// The log's end, or under `read_committed` the first offset of an open transaction.
        readable_end: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    End,
    CatchUp(u64),
}

struct Goal {
    purposes: Vec<Purpose>,
    targets: BTreeMap<TopicPartition, Target>,
}

struct Target {
    end: LogEnd,
    /// Whether the group's commit has been seen to reach it.
    is_committed: bool,
}

#[derive(Default)]
pub(super) struct Goals {
    /// What waits for a lookup of the ends.
    unasked: Vec<Purpose>,
    /// Present while a lookup is in flight, with what it finds the ends for.
    asked: Option<Vec<Purpose>>,
    answered_at: Option<Instant>,
    found: Vec<Goal>,
    /// Where a bounded run stops reading, once that is known.
    stops: Option<Offsets>,
    /// The open transaction that a goal was last seen to lie behind.
    open_transaction: Option<(TopicPartition, i64)>,
    pub(super) check_at: Option<Instant>,
    /// Set when other members may wait for this one's commit.
    pub(super) is_commit_due: bool,
}

impl Goals {
    pub(super) fn new(end: Option<End>) -> Self {
        Self { unasked: Vec::from_iter(end.map(|_| Purpose::End)), ..Self::default() }
    }

    /// The offset at which a partition's reading stops, once that is known. One that was added after the
    /// end has no record before it.
    pub(super) fn stop(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.stops.as_ref()?.get(partition).copied().unwrap_or(0))
    }

    pub(super) fn forget_catch_up(&mut self, request: u64) {
        let found = self.found.iter_mut().map(|goal| &mut goal.purposes);
        for purposes in found.chain(&mut self.asked).chain([&mut self.unasked]) {
            purposes.retain(|&purpose| purpose != Purpose::CatchUp(request));
        }
        self.found.retain(|goal| !goal.purposes.is_empty());
    }

    pub(super) fn request_catch_up(&mut self, request: u64) {
        self.unasked.push(Purpose::CatchUp(request));
    }
}

impl Member {
    /// Whether the end of a bounded run has come, and its offsets are not known yet.
    pub(super) fn is_end_missing(&self) -> bool {
        let is_ahead = |time: SystemTime| {
            let time = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            self.pipeline.clock.expect("the clock is set").reaches(time).is_some()
        };
        self.goals.stops.is_none()
            && self.settings.end.is_some()
            && !self.end_time().is_some_and(is_ahead)
    }

    pub(super) fn end_time(&self) -> Option<SystemTime> {
        if let Some(End::At(time)) = self.settings.end { Some(time) } else { None }
    }

    pub(super) fn ends_found(&mut self, found: Option<EndOffsets>, now: Instant) {
        let purposes = self.goals.asked.take().unwrap_or_default();
        let Some(EndOffsets { goals, stops }) = found else {
            self.goals.unasked.extend(purposes);
            return self.goals.answered_at = Some(now);
        };
        if purposes.contains(&Purpose::End) {
            self.goals.stops = Some(stops);
            self.locate_by(now);
        }
        let target = |(partition, end)| (partition, Target { end, is_committed: false });
        if !purposes.is_empty() {
            self.goals
                .found
                .push(Goal { purposes, targets: goals.into_iter().map(target).collect() });
        }
        (self.goals.answered_at, self.goals.check_at) = (None, Some(now));
    }

    pub(super) fn group_described(
        &mut self,
        all: Vec<(TopicPartition, GroupProgress)>,
        now: Instant,
    ) {
        (self.goals.asked, self.goals.answered_at, self.goals.check_at) =
            (None, Some(now), Some(now));
        let mut open_transaction = None;
        for (partition, progress) in all {
            let GroupProgress::Found { found, end_diverged_at, readable_end } = progress else {
                self.goals.found.iter_mut().for_each(|goal| _ = goal.targets.remove(&partition));
                continue;
            };
            let finished_below = self.committed_below(&found);
            for Goal { purposes, targets } in &mut self.goals.found {
                let Some(target) = targets.get_mut(&partition) else { continue };
                target.follow_log(
                    &found,
                    purposes.contains(&Purpose::End).then_some(end_diverged_at),
                );
                let offset = target.end.position.offset;
                target.is_committed = finished_below >= offset;
                if readable_end < offset {
                    open_transaction.get_or_insert((partition.clone(), readable_end));
                }
            }
        }
        self.show_open_transaction(open_transaction);
    }

    fn show_open_transaction(&mut self, open: Option<(TopicPartition, i64)>) {
        if open != self.goals.open_transaction {
            self.goals.open_transaction.clone_from(&open);
            self.actions.push_back(Action::ShowOpenTransaction(open));
        }
    }

    pub(super) fn check_goals(&mut self, now: Instant) {
        if self.goals.check_at.is_some_and(|at| now < at) {
            return;
        }
        let Goals { unasked, asked, found, .. } = &self.goals;
        let is_idle = unasked.is_empty() && asked.is_none() && found.is_empty();
        self.goals.check_at = (!is_idle && self.drain_by.is_none()).then_some(now + CHECK_PERIOD);
        if self.goals.check_at.is_none() {
            return self.show_open_transaction(None);
        }
        let mut waits_for_others = false;
        for goal in std::mem::take(&mut self.goals.found) {
            let is_known = |(partition, it): (_, &Target)| {
                it.is_committed || self.claims.contains_key(partition)
            };
            let has_finished = self.has_finished_own_part(&goal);
            if let Some(fault) = self.find_unreadable_end(&goal) {
                return self.fail(fault, now);
            }
            if has_finished && goal.targets.iter().all(is_known) {
                goal.purposes.into_iter().for_each(|purpose| self.reach(purpose, now));
                continue;
            }
            waits_for_others |= has_finished;
            self.goals.is_commit_due |= has_finished && goal.purposes.contains(&Purpose::End);
            self.goals.found.push(goal);
        }
        if self.goals.asked.is_none() {
            self.plan_goal_lookup(waits_for_others, now);
        }
    }

    /// With a store, a group's commit can be ahead of the truth until its partition is loaded. So a
    /// member first takes its assignment, and then trusts only its watermarks for that.
    fn has_finished_own_part(&self, goal: &Goal) -> bool {
        self.state() == State::Running && self.unfinished_claims(goal).next().is_none()
    }

    fn unfinished_claims(&self, goal: &Goal) -> impl Iterator<Item = (&TopicPartition, &Claim)> {
        self.claims.iter().filter(|(partition, claim)| {
            goal.targets.get(*partition).is_some_and(|target| !self.has_reached(claim, &target.end))
        })
    }

    fn has_reached(&self, claim: &Claim, end: &LogEnd) -> bool {
        let is_past = |it: Progress| it.watermark.offset >= end.position.offset;
        end.position.offset == 0
            || !claim.is_lost()
                // Reading may have skipped a restored span that the log no longer has.
                && !claim.is_verifying()
                && !differ(claim.topic_id, end.topic_id)
                && self.progress(claim).is_some_and(is_past)
    }

    /// A bounded run cannot end behind a batch that cannot be decoded. It stops once nothing else is left.
    fn find_unreadable_end(&self, goal: &Goal) -> Option<Fault> {
        let mut fault = None;
        for (partition, claim) in self.unfinished_claims(goal) {
            let is_idle = |_: &_| self.progress(claim).is_some_and(|it| it.buffered == 0);
            let unreadable = claim.unreadable().filter(is_idle)?;
            fault.get_or_insert(Fault::Unreadable(partition.clone(), unreadable.why.clone()));
        }
        fault.filter(|_| goal.purposes.contains(&Purpose::End))
    }

    fn reach(&mut self, purpose: Purpose, now: Instant) {
        match purpose {
            Purpose::CatchUp(request) => {
                mark(Mark::CaughtUp);
                self.actions.push_back(Action::CaughtUp(request));
            }
            Purpose::End => {
                mark(Mark::EndReached);
                self.actions.push_back(Action::EndReached);
                self.shut_down(now + self.settings.drain_timeout);
            }
        }
    }

    fn plan_goal_lookup(&mut self, waits_for_others: bool, now: Instant) {
        let (is_end_missing, time) = (self.is_end_missing(), self.end_time());
        let goals = &mut self.goals;
        let has_waited = |period| goals.answered_at.is_none_or(|at| at + period <= now);
        if !has_waited(LOOKUP_PERIOD) {
            return;
        }
        let is_due = |it: &mut Purpose| (*it == Purpose::End) == is_end_missing;
        let purposes = Vec::from_iter(goals.unasked.extract_if(.., is_due));
        if !purposes.is_empty() {
            self.actions.push_back(Action::FindEnds(time.filter(|_| is_end_missing)));
        } else if !goals.found.is_empty() && (waits_for_others || has_waited(BUSY_LOOKUP_PERIOD)) {
            self.actions.push_back(Action::DescribeGroup(self.unfinished_targets()));
        } else {
            return;
        }
        self.goals.asked = Some(purposes);
    }

    /// The partitions that a goal waits for, each with its end if the run is bounded.
    fn unfinished_targets(&self) -> Vec<(TopicPartition, Option<Position>)> {
        let mut unfinished = BTreeSet::new();
        for Goal { targets, .. } in &self.goals.found {
            for (partition, Target { end, is_committed }) in targets {
                let claim = self.claims.get(partition);
                if !is_committed || claim.is_some_and(|claim| !self.has_reached(claim, end)) {
                    unfinished.insert(partition);
                }
            }
        }
        let end = self.goals.found.iter().find(|goal| goal.purposes.contains(&Purpose::End));
        let position = |partition| Some(end?.targets.get(partition)?.end.position);
        unfinished.into_iter().map(|partition| (partition.clone(), position(partition))).collect()
    }
}

impl Target {
    /// Lowers the end to what is left of the records before it. A member that has started since a
    /// truncation stops there, so waiting for the old offset could last for ever. `checked` is present if
    /// the lookup was asked about this end.
    fn follow_log(&mut self, found: &LookupResult, checked: Option<Option<i64>>) {
        let (position, log) = (&mut self.end.position, found.log);
        let kept =
            if differ(self.end.topic_id, log.topic_id) { Some(0) } else { checked.flatten() };
        if let Some(kept) = kept.filter(|&kept| kept < position.offset) {
            mark(Mark::EndLowered);
            position.offset = kept;
        }
        position.offset = position.offset.min(log.bounds.end);
        if checked.is_some() {
            position.epoch = found.leader_epoch;
        }
    }
}
