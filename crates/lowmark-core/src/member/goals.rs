//! Waits until the group has finished everything below given offsets: at the end of a bounded run, and
//! for the user's `caught_up`.
//!
//! The member judges its own partitions by their watermarks, and the others by the group's commits. So
//! it stays in the group, and can take over from a member that dies, until all the work is done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::{Action, End, Member, State};
use crate::TopicPartition;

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
    pub goals: Offsets,
    /// The second: where it stops reading.
    pub stops: Offsets,
}

/// How far a group has come in a partition. Both are 0 if the partition has been deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupProgress {
    /// The group's commit, or the log's start if that is higher.
    pub finished_below: i64,
    /// The log's end.
    pub log_end: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    End,
    CatchUp(u64),
}

struct Goal {
    purposes: Vec<Purpose>,
    /// Each partition's offset, and whether the group's commit has been seen to reach it.
    offsets: BTreeMap<TopicPartition, (i64, bool)>,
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
    pub(super) check_at: Option<Instant>,
    /// Set when other members may wait for this one's commit.
    pub(super) is_commit_due: bool,
}

impl Goals {
    pub(super) fn new(end: Option<End>) -> Self {
        Self { unasked: Vec::from_iter(end.map(|_| Purpose::End)), ..Self::default() }
    }

    /// The offset at which a partition's reading stops. One that was added after the end has no record
    /// before it.
    pub(super) fn stop(&self, partition: &TopicPartition) -> i64 {
        self.stops.as_ref().map_or(i64::MAX, |stops| stops.get(partition).copied().unwrap_or(0))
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
        let offsets =
            goals.into_iter().map(|(partition, goal)| (partition, (goal, false))).collect();
        self.goals.found.push(Goal { purposes, offsets });
        (self.goals.answered_at, self.goals.check_at) = (None, Some(now));
    }

    pub(super) fn group_described(
        &mut self,
        all: Vec<(TopicPartition, GroupProgress)>,
        now: Instant,
    ) {
        (self.goals.asked, self.goals.answered_at, self.goals.check_at) =
            (None, Some(now), Some(now));
        for (partition, progress) in all {
            let offsets =
                self.goals.found.iter_mut().filter_map(|it| it.offsets.get_mut(&partition));
            for (goal, is_committed) in offsets {
                // The log may have been truncated or recreated.
                *goal = progress.log_end.min(*goal);
                *is_committed = progress.finished_below >= *goal;
            }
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
            return;
        }
        let mut waits_for_others = false;
        for goal in std::mem::take(&mut self.goals.found) {
            let is_known =
                |(partition, it): (_, &(i64, bool))| it.1 || self.claims.contains_key(partition);
            let has_finished = self.has_finished_own_part(&goal);
            if has_finished && goal.offsets.iter().all(is_known) {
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
        let is_finished = |(partition, &(offset, _)): (_, &(i64, bool))| {
            self.claims.get(partition).is_none_or(|claim| {
                offset == 0
                    || !claim.is_lost()
                        && self.progress(claim).is_some_and(|it| it.watermark.offset >= offset)
            })
        };
        self.state() == State::Running && goal.offsets.iter().all(is_finished)
    }

    fn reach(&mut self, purpose: Purpose, now: Instant) {
        match purpose {
            Purpose::CatchUp(request) => self.actions.push_back(Action::CaughtUp(request)),
            Purpose::End => {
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
            let mut partitions =
                Vec::from_iter(goals.found.iter().flat_map(|it| it.offsets.keys().cloned()));
            partitions.sort();
            partitions.dedup();
            self.actions.push_back(Action::DescribeGroup(partitions));
        } else {
            return;
        }
        goals.asked = Some(purposes);
    }
}
