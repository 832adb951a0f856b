//! What to commit, and what a result leads to. One commit is in flight at a time, and it counts once
//! acknowledged.

use std::collections::BTreeMap;
use std::time::Instant;

use super::assigned::AssignedPartition;
use super::commit_schedule::{CommitSchedule, Due, REFRESH, Requests};
use super::commit_state::CommitState;
use super::committer::{Committer, FirstCommit};
use super::messages::{Action, Commit, CommitError, Destination};
use super::partitions::AssignedPartitions;
use super::rebalance::{LastCommit, Rebalances};
use super::settings::Settings;
use super::writes::Writes;
use crate::pipeline::Selection;
use crate::{Owner, Pipeline, TopicPartition};

pub(super) struct Commits {
    committer: Committer,
    schedule: CommitSchedule,
    /// The most bytes of metadata for each partition.
    limit: usize,
    in_flight: Option<InFlight>,
    last_error: Option<CommitError>,
}

/// The commit that has been sent and has no result yet.
struct InFlight {
    /// By partition.
    parts: Vec<Part>,
    /// The user's requests that its result answers.
    requests: Requests,
    /// The destinations that it has not been sent to.
    remaining: &'static [Destination],
}

struct Part {
    owner: Owner,
    commit: Commit,
}

impl Part {
    fn is_current(&self, assigned: &AssignedPartitions) -> bool {
        assigned.holds(&self.commit.partition, self.owner)
    }
}

/// What a plan leads to.
#[derive(Default)]
#[must_use]
pub(super) struct Planned {
    pub(super) actions: Vec<Action>,
    /// Whether outputs were left for another transaction.
    pub(super) has_more: bool,
}

/// What a destination's answer leads to.
#[derive(Default)]
#[must_use]
pub(super) struct Answered {
    /// Whether the group no longer knows this member.
    pub(super) is_evicted: bool,
    pub(super) actions: Vec<Action>,
}

/// The offsets of a commit that has ended.
#[derive(Default)]
struct Ended {
    taken: Vec<(TopicPartition, i64)>,
    failed: Vec<(TopicPartition, i64)>,
    /// Whether any of its ownerships goes on.
    has_current_owner: bool,
}

impl Commits {
    pub(super) fn new(settings: &Settings) -> Self {
        let mut schedule = CommitSchedule::default();
        schedule.set_interval(settings.commit_interval);
        let limit = settings.checkpoint_limit;
        Self { committer: Committer::GROUP, schedule, limit, in_flight: None, last_error: None }
    }

    pub(super) fn committer(&self) -> Committer {
        self.committer
    }

    pub(super) fn set_committer(&mut self, committer: Committer) {
        self.committer = committer;
    }

    pub(super) fn schedule(&self) -> &CommitSchedule {
        &self.schedule
    }

    pub(super) fn schedule_mut(&mut self) -> &mut CommitSchedule {
        &mut self.schedule
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.schedule.timeout().filter(|_| self.in_flight.is_none())
    }

    pub(super) fn last_error(&self) -> CommitError {
        let no_answer = || CommitError::Other("the broker did not answer in time".to_owned());
        self.last_error.clone().unwrap_or_else(no_answer)
    }

    fn parts_in_flight(&self) -> &[Part] {
        self.in_flight.as_ref().map_or(&[], |in_flight| &in_flight.parts)
    }

    /// Whether an ownership has ended since the commit in flight was planned.
    pub(super) fn is_outdated(&self, assigned: &AssignedPartitions) -> bool {
        self.parts_in_flight().iter().any(|part| !part.is_current(assigned))
    }

    /// Whether the commit in flight may still change where a partition's next ownership starts.
    pub(super) fn may_move_start(&self, name: &TopicPartition) -> bool {
        self.committer.outlives_ownership()
            && self.parts_in_flight().binary_search_by_key(&name, |it| &it.commit.partition).is_ok()
    }

    /// Whether a partition has progress that may be committed, and is not known to be.
    pub(super) fn has_uncommitted(
        &self,
        name: &TopicPartition,
        assigned: &AssignedPartitions,
        pipeline: &Pipeline,
    ) -> bool {
        let Some(partition) = assigned.get(name) else { return false };
        let Some((owner, state)) = partition.kept_owner().zip(partition.commits()) else {
            return false;
        };
        let mut selection = pipeline.outputs().select(owner, usize::MAX, false);
        let commit = self.committer.snapshot(name, partition, pipeline, self.limit, &mut selection);
        commit.is_some_and(|commit| {
            !selection.is_empty()
                || !state.is_deleted_at(&commit) && !state.has_acknowledged(&commit)
        })
    }

    /// Whether the broker has all the progress of its partitions, and its requests are answered. Lost
    /// partitions do not count.
    pub(super) fn has_ended(
        &self,
        last: &LastCommit,
        assigned: &AssignedPartitions,
        pipeline: &Pipeline,
    ) -> bool {
        let sent = self.in_flight.iter().flat_map(|commit| &commit.requests.numbers);
        let is_requested = sent.chain(self.schedule.waiting()).any(|&it| it <= last.last_request);
        let mut kept = last.partitions.iter().filter(|name| assigned.is_kept(name));
        kept.all(|name| !is_requested && !self.has_uncommitted(name, assigned, pipeline))
    }

    /// Takes a partition's present progress as committed, or commits it at the next chance, as `when` says.
    pub(super) fn note_progress(
        &mut self,
        name: &TopicPartition,
        partition: &mut AssignedPartition,
        when: FirstCommit,
        pipeline: &Pipeline,
        now: Instant,
    ) {
        match when {
            FirstCommit::Later => return,
            FirstCommit::Now => self.schedule.retry_soon(now),
            FirstCommit::Done => {}
        }
        let nothing = &mut Selection::default();
        let commit = self.committer.snapshot(name, partition, pipeline, self.limit, nothing);
        match partition.commits_mut().zip(commit) {
            Some((state, commit)) if when == FirstCommit::Now => state.send_soon(commit),
            Some((state, commit)) => state.acknowledge(commit, now),
            None => {}
        }
    }

    /// Plans to send the commits that were held back while a hook ran.
    pub(super) fn retry_unsent(&mut self, assigned: &AssignedPartitions, now: Instant) {
        if assigned.values().filter_map(AssignedPartition::commits).any(|it| it.unsent().is_some())
        {
            self.schedule.retry_soon(now);
        }
    }

    /// Sends each partition's last commit again.
    pub(super) fn repeat(&mut self, assigned: &mut AssignedPartitions, now: Instant) {
        assigned
            .values_mut()
            .filter_map(AssignedPartition::commits_mut)
            .for_each(CommitState::repeat);
        self.schedule.retry_now(Requests::default(), now);
    }

    /// Sends a commit, if one is due and none is in flight.
    pub(super) fn plan(
        &mut self,
        assigned: &AssignedPartitions,
        rebalances: &Rebalances,
        writes: Option<&mut Writes>,
        pipeline: &Pipeline,
        now: Instant,
    ) -> Planned {
        let mut planned = Planned::default();
        if self.in_flight.is_some() {
            return planned;
        }
        let Some(mut due) = self.schedule.take_due(now) else { return planned };
        let carrier = self.committer.carrier(writes);
        if carrier.is_some() && !due.is_interval_end {
            let open = assigned.iter().filter(|(name, _)| !rebalances.is_in_hook(name));
            let owners = open.filter_map(|(_, partition)| partition.kept_owner());
            // A transaction is always planned anew, because its commits hold only with their outputs.
            due.is_interval_end = due.is_retry || pipeline.outputs().is_write_due(owners);
        }
        let is_requested = !due.requests.numbers.is_empty();
        let is_leaving = rebalances.last_commit().is_some();
        if !(is_requested || due.is_retry || due.is_refresh || due.is_interval_end || is_leaving) {
            return planned;
        }

        let (parts, selections) =
            self.choose(&due, assigned, rebalances, carrier.as_deref(), pipeline, now);
        if let Some(writes) = carrier {
            let commits = parts.iter().map(|part| part.commit.encode_whole(self.limit)).collect();
            planned.actions.extend(writes.send(&selections, commits, pipeline, now));
            planned.has_more = selections.iter().any(|(_, selection)| selection.has_more);
        }
        if planned.has_more {
            self.schedule.retry_soon(now);
        }
        if !parts.is_empty() {
            let remaining = self.committer.destinations();
            planned.actions.extend(self.send(InFlight {
                parts,
                requests: due.requests,
                remaining,
            }));
        } else if is_requested {
            let is_lost = assigned.values().any(AssignedPartition::is_lost);
            let result = if is_lost { Err(CommitError::lost()) } else { Ok(()) };
            planned.actions.push(report(due.requests, Vec::new(), result));
            // A revoke may have waited only for these requests, so it needs another tick.
            if is_leaving {
                self.schedule.retry_soon(now);
            }
        }
        planned
    }

    /// Each partition's part of a commit, and the records whose outputs go with it.
    fn choose(
        &self,
        due: &Due,
        assigned: &AssignedPartitions,
        rebalances: &Rebalances,
        carrier: Option<&Writes>,
        pipeline: &Pipeline,
        now: Instant,
    ) -> (Vec<Part>, Vec<(Owner, Selection)>) {
        let (mut parts, mut selections) = (Vec::new(), Vec::new());
        for (name, partition) in assigned.iter() {
            let Some((owner, state)) = partition.kept_owner().zip(partition.commits()) else {
                continue;
            };
            // While a hook runs, its partitions are committed only at its own request, because it may
            // still have to save their work.
            let is_in_hook = rebalances.is_in_hook(name);
            let is_requested =
                !due.requests.numbers.is_empty() && (!is_in_hook || due.requests.has_hook);
            let is_leaving = rebalances.last_commit().is_some() && rebalances.changes(name);
            let mut fresh = None;
            if is_requested || (due.is_interval_end || is_leaving) && !is_in_hook {
                let selection = carrier.map(|writes| writes.select(owner, is_requested, pipeline));
                let mut selection = selection.unwrap_or_default();
                fresh =
                    self.committer.snapshot(name, partition, pipeline, self.limit, &mut selection);
                if fresh.is_some() && carrier.is_some() {
                    selections.push((owner, selection));
                }
            }
            let commit = if let Some(fresh) = fresh
                && (is_requested || !state.has_acknowledged(&fresh))
            {
                Some(fresh)
            } else if let Some(unsent) = state.unsent().filter(|_| carrier.is_none()) {
                (!is_in_hook).then(|| unsent.clone())
            } else {
                state.older_than(REFRESH, now).filter(|_| due.is_refresh).cloned()
            };
            parts.extend(commit.map(|commit| Part { owner, commit }));
        }
        (parts, selections)
    }

    /// Sends a commit to its next destination, unless a write carries it.
    fn send(&mut self, commit: InFlight) -> Option<Action> {
        let in_flight = self.in_flight.insert(commit);
        let &to = in_flight.remaining.split_off_first()?;
        let commits = in_flight.parts.iter().map(|part| part.commit.clone()).collect();
        Some(Action::Commit { to, commits, limit: self.limit })
    }

    /// Takes one destination's result, and sends the commit on or ends it.
    pub(super) fn answered(
        &mut self,
        mut result: Result<(), CommitError>,
        assigned: &mut AssignedPartitions,
        now: Instant,
    ) -> Answered {
        let Some(mut commit) = self.in_flight.take() else { return Answered::default() };
        if result.is_ok() && !commit.remaining.is_empty() {
            commit.parts.retain(|part| part.is_current(assigned));
            if !commit.parts.is_empty() {
                return Answered { is_evicted: false, actions: Vec::from_iter(self.send(commit)) };
            }
            result = Err(CommitError::lost());
        }
        let ended = note_result(commit.parts, &result, assigned, now);
        self.end(ended, commit.requests, without_deleted(result), now)
    }

    fn end(
        &mut self,
        Ended { taken, failed, has_current_owner }: Ended,
        mut requests: Requests,
        result: Result<(), CommitError>,
        now: Instant,
    ) -> Answered {
        let mut answered = Answered::default();
        self.last_error = result.clone().err();
        match &result {
            Ok(()) => {
                self.schedule.succeeded();
                answered.actions.push(report(requests, taken, result));
                return answered;
            }
            // Only a transaction's checkpoint can be over the limit. It cannot be cut, so it backs off.
            Err(CommitError::TooLarge(bytes @ 1..)) if *bytes <= self.limit => {
                // The broker's error does not give its `offset.metadata.max.bytes`, so the limit is
                // halved until a commit fits.
                self.limit = bytes / 2;
                self.schedule.retry_now(std::mem::take(&mut requests), now);
            }
            Err(CommitError::SomeTopicRefused | CommitError::OutputRefused) => {
                self.schedule.retry_now(requests, now);
                return answered;
            }
            // The refused partitions go with the next commit, so that the others need not back off.
            Err(_) if !taken.is_empty() => {
                self.schedule.succeeded();
                answered.actions.push(Action::Report {
                    requests: Vec::new(),
                    offsets: taken,
                    result: Ok(()),
                    is_partial: true,
                });
            }
            Err(error) => {
                self.schedule.back_off(now);
                answered.is_evicted = has_current_owner && matches!(error, CommitError::Evicted(_));
            }
        }
        answered.actions.push(report(requests, failed, result));
        answered
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions) {
        self.schedule.verify();
        for state in assigned.values().filter_map(AssignedPartition::commits) {
            self.committer.verify(state);
        }
        let Some(InFlight { parts, requests, .. }) = &self.in_flight else { return };
        assert!(!parts.is_empty(), "an empty commit is in flight");
        assert!(parts.is_sorted_by(|a, b| a.commit.partition < b.commit.partition));
        let is_waiting = |request| self.schedule.waiting().contains(request);
        assert!(!requests.numbers.iter().any(is_waiting), "a request would be answered twice");
    }
}

/// Tells each ownership what became of its part.
fn note_result(
    parts: Vec<Part>,
    result: &Result<(), CommitError>,
    assigned: &mut AssignedPartitions,
    now: Instant,
) -> Ended {
    let (refusals, are_others_taken) = match result {
        Err(CommitError::Refused(refusals)) => (&refusals[..], true),
        other => (&[][..], other.is_ok()),
    };
    let refusals = BTreeMap::from_iter(refusals.iter().map(|it| (&it.partition, it)));
    let mut ended = Ended::default();
    for Part { owner, commit } in parts {
        let refusal = refusals.get(&commit.partition);
        let is_taken = are_others_taken && refusal.is_none();
        let offsets = if is_taken { &mut ended.taken } else { &mut ended.failed };
        offsets.push((commit.partition.clone(), commit.checkpoint.offset));
        let partition = assigned.get_mut(&commit.partition);
        let Some(partition) = partition.filter(|it| it.owner() == Some(owner)) else { continue };
        ended.has_current_owner = true;
        if is_taken {
            partition.note_committed(commit.checkpoint.offset);
        }
        let state = partition.commits_mut().expect("the partition has an owner");
        if is_taken {
            state.acknowledge(commit, now);
        } else {
            state.fail(commit, refusal.is_some_and(|refusal| refusal.is_deleted));
        }
    }
    ended
}

/// A deleted topic has nothing left to run again, so that is no failure.
fn without_deleted(result: Result<(), CommitError>) -> Result<(), CommitError> {
    let Err(CommitError::Refused(mut refusals)) = result else { return result };
    refusals.retain(|refusal| !refusal.is_deleted);
    if refusals.is_empty() { Ok(()) } else { Err(CommitError::Refused(refusals)) }
}

fn report(
    requests: Requests,
    offsets: Vec<(TopicPartition, i64)>,
    result: Result<(), CommitError>,
) -> Action {
    Action::Report { requests: requests.numbers, offsets, result, is_partial: false }
}
