//! Waits until the group has finished everything below given offsets: at the end of a bounded run, and
//! for the user's `caught_up`.
//!
//! The member judges its own partitions by their watermarks, and the others by the group's commits. So
//! it stays in the group, and can take over from a member that dies, until all the work is done.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::assigned::AssignedPartition;
use super::end::{RunEnd, Stops};
use super::messages::{Action, Fault};
use super::partitions::AssignedPartitions;
use super::queries::{EndOffsets, GroupProgress, LogEnd, LookupResult, differ};
use crate::marks::{Mark, mark};
use crate::{Pipeline, Position, Progress, TopicPartition};

/// How often the member's own partitions are compared with the goals.
const CHECK_PERIOD: Duration = Duration::from_millis(50);
/// The wait between lookups, while the member waits only for them.
const LOOKUP_PERIOD: Duration = Duration::from_millis(250);
/// The same, while it has work of its own. A lookup then only shows a log that has become shorter.
const BUSY_LOOKUP_PERIOD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Goals {
    /// What waits for a lookup of the ends.
    unasked: Vec<Purpose>,
    /// Present while a lookup is in flight, with what it finds the ends for.
    asked: Option<Vec<Purpose>>,
    answered_at: Option<Instant>,
    found: Vec<Goal>,
    /// The open transaction that a goal was last seen to lie behind.
    open_transaction: Option<(TopicPartition, i64)>,
    check_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// Whether the member's position has been sent to a lookup for it.
    is_checked: bool,
}

/// What a check of the goals reads.
pub(super) struct Facts<'a> {
    pub(super) assigned: &'a AssignedPartitions,
    pub(super) pipeline: &'a Pipeline,
    pub(super) end: &'a RunEnd,
    /// Whether the member has had its first assignment, and no change is under way.
    pub(super) is_running: bool,
    pub(super) is_shutting_down: bool,
}

/// What must follow a check of the goals.
pub(super) enum GoalStep {
    Act(Action),
    /// Look up whether the log still has the partition's read position.
    CheckPosition(TopicPartition),
    /// Commit now, because other members may wait for that.
    Commit,
    ShutDown,
    Fail(Fault),
}

impl Goals {
    pub(super) fn new(is_bounded: bool) -> Self {
        Self { unasked: Vec::from_iter(is_bounded.then_some(Purpose::End)), ..Self::default() }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.check_at
    }

    pub(super) fn request_catch_up(&mut self, request: u64) {
        self.unasked.push(Purpose::CatchUp(request));
    }

    pub(super) fn ask_again_now(&mut self) {
        (self.answered_at, self.check_at) = (None, None);
    }

    pub(super) fn forget_catch_up(&mut self, request: u64) {
        let found = self.found.iter_mut().map(|goal| &mut goal.purposes);
        for purposes in found.chain(&mut self.asked).chain([&mut self.unasked]) {
            purposes.retain(|&purpose| purpose != Purpose::CatchUp(request));
        }
        self.found.retain(|goal| !goal.purposes.is_empty());
    }

    /// Returns where reading stops, if these are the ends of a bounded run.
    #[must_use]
    pub(super) fn ends_found(&mut self, found: Option<EndOffsets>, now: Instant) -> Option<Stops> {
        let purposes = self.asked.take().unwrap_or_default();
        let Some(EndOffsets { goals, stops }) = found else {
            self.unasked.extend(purposes);
            self.answered_at = Some(now);
            return None;
        };
        self.answered_at = None;
        self.check_at = Some(now);
        let is_end = purposes.contains(&Purpose::End);
        if !purposes.is_empty() {
            let target = |end| Target { end, is_committed: false, is_checked: false };
            let targets = goals.into_iter().map(|(name, end)| (name, target(end))).collect();
            self.found.push(Goal { purposes, targets });
        }
        is_end.then_some(stops)
    }

    /// `committed_below` gives the offset below which the group's commit has every record as finished.
    #[must_use]
    pub(super) fn group_described(
        &mut self,
        all: Vec<(TopicPartition, GroupProgress)>,
        committed_below: impl Fn(&LookupResult) -> i64,
        now: Instant,
    ) -> Option<Action> {
        self.asked = None;
        self.answered_at = Some(now);
        self.check_at = Some(now);
        let mut open_transaction = None;
        for (partition, progress) in all {
            let GroupProgress::Found { found, end_diverged_at, readable_end } = progress else {
                self.found.iter_mut().for_each(|goal| _ = goal.targets.remove(&partition));
                continue;
            };
            let finished_below = committed_below(&found);
            for goal in &mut self.found {
                // The lookup has checked only the end of a bounded run against the log.
                let is_end = goal.is_end();
                let Some(target) = goal.targets.get_mut(&partition) else { continue };
                target.follow_log(&found, end_diverged_at.filter(|_| is_end));
                if is_end {
                    target.end.position.epoch = found.leader_epoch;
                }
                let offset = target.end.position.offset;
                target.is_committed = finished_below >= offset;
                if readable_end < offset {
                    open_transaction.get_or_insert((partition.clone(), readable_end));
                }
            }
        }
        self.show_open_transaction(open_transaction)
    }

    fn show_open_transaction(&mut self, open: Option<(TopicPartition, i64)>) -> Option<Action> {
        let shown = std::mem::replace(&mut self.open_transaction, open.clone());
        (open != shown).then_some(Action::ShowOpenTransaction(open))
    }

    /// Compares the goals with the progress, if that is due.
    #[must_use]
    pub(super) fn check(&mut self, mut facts: Facts, now: Instant) -> Vec<GoalStep> {
        let mut steps = Vec::new();
        if self.check_at.is_some_and(|at| now < at) {
            return steps;
        }
        let is_idle = self.unasked.is_empty() && self.asked.is_none() && self.found.is_empty();
        if is_idle || facts.is_shutting_down {
            self.check_at = None;
            steps.extend(self.show_open_transaction(None).map(GoalStep::Act));
            return steps;
        }
        self.check_at = Some(now + CHECK_PERIOD);
        let mut waits_for_others = false;
        for mut goal in std::mem::take(&mut self.found) {
            if let Some(fault) = goal.find_unreadable_end(&facts) {
                steps.push(GoalStep::Fail(fault));
                return steps;
            }
            // With a store, a group's commit can be ahead of the truth until its partition is loaded. So a
            // member first takes its assignment, and then trusts only its watermarks for that.
            let is_reached = facts.is_running && goal.unfinished(&facts).next().is_none();
            // This must come second. A worker could otherwise move a watermark to its target between the
            // two calls, and that position would not be checked against the log.
            let doubted = goal.take_doubted(&facts);
            let has_finished = is_reached && doubted.is_empty();
            steps.extend(doubted.into_iter().map(GoalStep::CheckPosition));
            if has_finished && goal.have_others_finished(facts.assigned) {
                facts.is_running &= !goal.is_end();
                goal.reach(&mut steps);
                continue;
            }
            waits_for_others |= has_finished;
            if has_finished && goal.is_end() {
                steps.push(GoalStep::Commit);
            }
            self.found.push(goal);
        }
        steps.extend(self.plan_lookup(&facts, waits_for_others, now).map(GoalStep::Act));
        steps
    }

    fn plan_lookup(
        &mut self,
        facts: &Facts,
        waits_for_others: bool,
        now: Instant,
    ) -> Option<Action> {
        let has_waited = |period| self.answered_at.is_none_or(|at| at + period <= now);
        if self.asked.is_some() || !has_waited(LOOKUP_PERIOD) {
            return None;
        }
        let is_end_missing = facts.end.is_missing(facts.pipeline);
        let is_due = |it: &mut Purpose| (*it == Purpose::End) == is_end_missing;
        let purposes = Vec::from_iter(self.unasked.extract_if(.., is_due));
        let action = if !purposes.is_empty() {
            Action::FindEnds(facts.end.time().filter(|_| is_end_missing))
        } else if !self.found.is_empty() && (waits_for_others || has_waited(BUSY_LOOKUP_PERIOD)) {
            Action::DescribeGroup(self.unfinished_targets(facts))
        } else {
            return None;
        };
        self.asked = Some(purposes);
        Some(action)
    }

    /// The partitions that a goal waits for, each with its end if the run is bounded.
    fn unfinished_targets(&self, facts: &Facts) -> Vec<(TopicPartition, Option<Position>)> {
        let mut unfinished = BTreeSet::new();
        for goal in &self.found {
            let uncommitted = goal.targets.iter().filter(|(_, target)| !target.is_committed);
            unfinished.extend(uncommitted.map(|(name, _)| name));
            unfinished.extend(goal.unfinished(facts).map(|(name, _)| name));
        }
        let end = self.found.iter().find(|goal| goal.is_end());
        let position = |partition| Some(end?.targets.get(partition)?.end.position);
        unfinished.into_iter().map(|partition| (partition.clone(), position(partition))).collect()
    }

    pub(super) fn verify(&self) {
        assert!(self.found.iter().all(|goal| !goal.purposes.is_empty()), "nobody waits for a goal");
        let found = self.found.iter().flat_map(|goal| &goal.purposes);
        let mut seen = BTreeSet::new();
        for purpose in found.chain(self.asked.iter().flatten()).chain(&self.unasked) {
            assert!(seen.insert(purpose), "{purpose:?} would be answered twice");
        }
    }
}

impl Goal {
    fn is_end(&self) -> bool {
        self.purposes.contains(&Purpose::End)
    }

    /// The member's own partitions that have not reached their targets.
    fn unfinished<'a>(
        &self,
        facts: &Facts<'a>,
    ) -> impl Iterator<Item = (&'a TopicPartition, &'a AssignedPartition)> {
        facts.assigned.iter().filter(|(name, partition)| {
            self.targets.get(*name).is_some_and(|it| !it.is_reached(partition, facts.pipeline))
        })
    }

    /// The member's own partitions that have reached their targets under an earlier leader than the one
    /// that has given the end. A truncation may have put other records at those offsets, and a fetch would
    /// notice that only later.
    fn take_doubted(&mut self, facts: &Facts) -> Vec<TopicPartition> {
        let mut doubted = Vec::new();
        for (name, target) in self.targets.iter_mut().filter(|(_, it)| !it.is_checked) {
            let Position { offset, epoch } = target.end.position;
            if let Some(partition) = facts.assigned.get(name)
                && offset > 0
                && partition.last_leader_epoch(facts.pipeline) < epoch
                && target.is_reached(partition, facts.pipeline)
            {
                target.is_checked = true;
                doubted.push(name.clone());
            }
        }
        doubted
    }

    fn have_others_finished(&self, assigned: &AssignedPartitions) -> bool {
        self.targets.iter().all(|(name, target)| target.is_committed || assigned.contains_key(name))
    }

    /// A bounded run cannot end behind a batch that cannot be decoded. It stops once nothing else is left.
    fn find_unreadable_end(&self, facts: &Facts) -> Option<Fault> {
        let mut fault = None;
        for (name, partition) in self.unfinished(facts) {
            let is_idle = partition.progress(facts.pipeline).is_some_and(|it| it.buffered == 0);
            let why = partition.why_unreadable().filter(|_| is_idle)?;
            fault.get_or_insert(Fault::Unreadable(name.clone(), why));
        }
        fault.filter(|_| self.is_end())
    }

    fn reach(self, steps: &mut Vec<GoalStep>) {
        for purpose in self.purposes {
            match purpose {
                Purpose::CatchUp(request) => {
                    mark(Mark::CaughtUp);
                    steps.push(GoalStep::Act(Action::CaughtUp(request)));
                }
                Purpose::End => {
                    mark(Mark::EndReached);
                    steps.extend([GoalStep::Act(Action::EndReached), GoalStep::ShutDown]);
                }
            }
        }
    }
}

impl Target {
    fn is_reached(&self, partition: &AssignedPartition, pipeline: &Pipeline) -> bool {
        let is_past = |it: Progress| it.watermark.offset >= self.end.position.offset;
        self.end.position.offset == 0
            || !partition.is_lost()
                // Reading may have skipped a restored span that the log no longer has.
                && !partition.is_checking()
                && !differ(partition.topic_id(), self.end.topic_id)
                && partition.progress(pipeline).is_some_and(is_past)
    }

    /// Lowers the end to what is left of the records before it. A member that has started since a
    /// truncation stops there, so waiting for the old offset could last for ever.
    fn follow_log(&mut self, found: &LookupResult, diverged_at: Option<i64>) {
        let offset = &mut self.end.position.offset;
        let kept =
            if differ(self.end.topic_id, found.log.topic_id) { Some(0) } else { diverged_at };
        if let Some(kept) = kept.filter(|kept| kept < offset) {
            mark(Mark::EndLowered);
            *offset = kept;
        }
        *offset = found.log.bounds.end.min(*offset);
    }
}
