//! What to commit, and when. One commit is in flight at a time, and it counts once acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::assigned::Ownership;
use super::destination::InFlight;
use super::{Action, AssignedPartition, Commit, CommitError, Member};
use crate::checkpoint_growth::growth_limit;
use crate::pipeline::{Selection, Snapshot, SnapshotFor};
use crate::{Backoff, Notes, TopicPartition};

/// An idle partition is committed again this often, because the broker expires the old commits of
/// a group that has no subscription (KIP-211). Its shortest retention is a minute.
const REFRESH: Duration = Duration::from_secs(20);
pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), cap: Duration::from_secs(1) };

/// The timers and the requests that cause commits.
pub(super) struct Commits {
    /// The most bytes of metadata for each partition.
    limit: usize,
    /// The user's requests that no commit has been sent for.
    requests: Vec<u64>,
    /// Whether one of them is from a hook.
    is_requested_by_hook: bool,
    /// The last request that has been made.
    pub(super) last_request: u64,
    /// When the commit interval next ends.
    interval_ends_at: Option<Instant>,
    /// When idle partitions are next looked for, whatever the commit interval is.
    refresh_at: Option<Instant>,
    /// When the unsent commits are sent.
    retry_at: Option<Instant>,
    is_interval_ended: bool,
    failures: u32,
    last_error: Option<CommitError>,
}

impl Commits {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            requests: Vec::new(),
            is_requested_by_hook: false,
            last_request: 0,
            interval_ends_at: None,
            refresh_at: None,
            retry_at: None,
            is_interval_ended: false,
            failures: 0,
            last_error: None,
        }
    }

    /// Makes the next plan take all progress, as at the end of the commit interval.
    pub(super) fn end_interval(&mut self) {
        self.is_interval_ended = true;
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn request(&mut self, request: u64, is_from_hook: bool) {
        self.requests.push(request);
        self.is_requested_by_hook |= is_from_hook;
        self.last_request = request;
    }

    /// Repeats a commit at once. Its requests wait for that try.
    fn try_again(&mut self, requests: &mut Vec<u64>, is_from_hook: bool, now: Instant) {
        self.requests.splice(..0, requests.drain(..));
        self.is_requested_by_hook |= is_from_hook;
        self.retry_at = Some(now);
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.retry_at.or(self.interval_ends_at.into_iter().chain(self.refresh_at).min())
    }

    pub(super) fn last_error(&self) -> CommitError {
        let no_answer = || CommitError::Other("the broker did not answer in time".to_owned());
        self.last_error.clone().unwrap_or_else(no_answer)
    }
}

impl Member {
    /// Whether a request still waits for a commit to be sent. A later request can then share it.
    pub fn is_request_waiting(&self, request: u64) -> bool {
        self.commits.requests.last() == Some(&request)
    }

    /// Repeats each partition's last commit at once, because an older one may have replaced it.
    pub fn repeat_commits(&mut self, now: Instant) {
        for ownership in self.assigned.values_mut().filter_map(AssignedPartition::ownership_mut) {
            let last = ownership.acknowledged.take().map(|(commit, _)| commit);
            ownership.unsent = ownership.unsent.take().or(last);
        }
        self.commits.retry_at = Some(now);
    }

    /// Sends a commit if one is due. None may be in flight.
    pub(super) fn plan_commit(&mut self, now: Instant) {
        let is_transaction = self.is_transactional();
        let commits = &mut self.commits;
        let requested = !commits.requests.is_empty();
        if commits.retry_at.is_some_and(|at| now < at) {
            return;
        }
        let retrying = commits.retry_at.take().is_some();
        let interval = self.settings.commit_interval;
        let timed = interval.is_some_and(|every| fires(&mut commits.interval_ends_at, every, now));
        let refreshing = fires(&mut commits.refresh_at, REFRESH, now) || timed;
        let timed = std::mem::take(&mut commits.is_interval_ended) || timed;
        // A transaction is always planned anew, because its commits hold only with their outputs.
        let timed = timed || is_transaction && (retrying || self.is_transaction_due());
        let leaving = self.rebalances.last_commit().is_some();
        if !(requested || retrying || refreshing || timed || leaving) {
            return;
        }

        let (mut planned, mut selections) = (Vec::new(), Vec::new());
        for (partition, assigned) in self.assigned.iter() {
            let Some(ownership) = assigned.ownership().filter(|_| !assigned.is_lost()) else {
                continue;
            };
            let changing = self.rebalances.changes(partition);
            let in_hook = self.rebalances.is_in_hook(partition);
            let requested = requested && (!in_hook || self.commits.is_requested_by_hook);
            let due = (timed || leaving && changing) && !in_hook;
            let mut selection = Selection::default();
            if is_transaction && (requested || due) {
                selection = self.select(ownership.owner, requested && !self.is_retrying_write());
            }
            let snapshot =
                (requested || due).then(|| self.snapshot(partition, assigned, &mut selection));
            let snapshot = snapshot.flatten();
            if is_transaction && snapshot.is_some() {
                selections.push((ownership.owner, selection));
            }
            if let Some((_, commit)) = snapshot
                && (requested || !ownership.has_acknowledged(&commit))
            {
                planned.push((ownership.owner, commit));
            } else if let Some(unsent) = ownership.unsent.as_ref().filter(|_| !is_transaction) {
                planned.extend((!in_hook).then(|| (ownership.owner, unsent.clone())));
            } else if let Some((last, at)) = &ownership.acknowledged
                && refreshing
                && now.duration_since(*at) >= REFRESH
            {
                planned.push((ownership.owner, last.clone()));
            }
        }

        if is_transaction && self.send_write(&selections, &planned, now) {
            self.commits.retry_at = Some(now);
            self.pipeline.request_wakeup();
        }
        let requests = std::mem::take(&mut self.commits.requests);
        let is_from_hook = std::mem::take(&mut self.commits.is_requested_by_hook);
        if !planned.is_empty() {
            self.send_commit(planned, requests, is_from_hook);
        } else if requested {
            let lost = self.assigned.values().any(AssignedPartition::is_lost);
            let result = if lost { Err(CommitError::lost()) } else { Ok(()) };
            self.actions.push_back(Action::Report {
                requests,
                offsets: Vec::new(),
                result,
                is_partial: false,
            });
            // A revoke may have waited only for these requests, so it needs another tick.
            self.commits.retry_at = self.commits.retry_at.or(leaving.then_some(now));
        }
    }

    pub(super) fn commit_ended(
        &mut self,
        InFlight { commits, mut requests, is_from_hook, .. }: InFlight,
        result: Result<(), CommitError>,
        now: Instant,
    ) {
        let refusals = match &result {
            Err(CommitError::Refused(refusals)) => Some(refusals),
            _ => None,
        };
        let refused =
            BTreeMap::from_iter(refusals.into_iter().flatten().map(|it| (&it.partition, it)));
        let (mut taken, mut failed, mut has_current_owner) = (Vec::new(), Vec::new(), false);
        for (owner, commit) in commits {
            let refusal = refused.get(&commit.partition);
            let is_taken = result.is_ok() || refusals.is_some() && refusal.is_none();
            let offsets = if is_taken { &mut taken } else { &mut failed };
            offsets.push((commit.partition.clone(), commit.checkpoint.offset));
            let assigned = self.assigned.get_mut(&commit.partition);
            let Some(assigned) = assigned.filter(|assigned| assigned.owner() == Some(owner)) else {
                continue;
            };
            has_current_owner = true;
            if is_taken {
                assigned.committed = Some(commit.checkpoint.offset);
            }
            let ownership = assigned.ownership_mut().expect("the assigned has an owner");
            ownership.is_deleted = refusal.is_some_and(|refusal| refusal.is_deleted);
            match is_taken {
                true => (ownership.acknowledged, ownership.unsent) = (Some((commit, now)), None),
                false => ownership.unsent = Some(commit),
            }
        }
        // A deleted topic has nothing left to run again, so that is no failure.
        let result = match result {
            Err(CommitError::Refused(mut refusals)) => {
                refusals.retain(|refusal| !refusal.is_deleted);
                if refusals.is_empty() { Ok(()) } else { Err(CommitError::Refused(refusals)) }
            }
            other => other,
        };
        self.commits.last_error = result.clone().err();
        match &result {
            Ok(()) => self.commits.failures = 0,
            // Only a transaction's checkpoint can be over the limit. It cannot be cut, so it backs off.
            Err(CommitError::TooLarge(bytes @ 1..)) if *bytes <= self.commits.limit => {
                // The broker's error does not give its `offset.metadata.max.bytes`, so the limit is
                // halved until a commit fits.
                self.commits.limit = bytes / 2;
                self.commits.try_again(&mut requests, is_from_hook, now);
            }
            Err(CommitError::SomeTopicRefused | CommitError::OutputRefused) => {
                return self.commits.try_again(&mut requests, is_from_hook, now);
            }
            // The refused partitions go with the next commit, so that the others need not back off.
            Err(_) if !taken.is_empty() => self.commits.failures = 0,
            Err(error) => {
                self.commits.failures = self.commits.failures.saturating_add(1);
                self.commits.retry_at = Some(now + RETRY.delay(self.commits.failures, 0.0));
                if has_current_owner && matches!(error, CommitError::Evicted(_)) {
                    self.evicted();
                }
            }
        }
        let offsets = if result.is_ok() { std::mem::take(&mut taken) } else { failed };
        if !taken.is_empty() {
            let (requests, result) = (Vec::new(), Ok(()));
            self.actions.push_back(Action::Report {
                requests,
                offsets: taken,
                result,
                is_partial: true,
            });
        }
        self.actions.push_back(Action::Report { requests, offsets, result, is_partial: false });
    }

    /// Whether the broker has all the progress of these partitions, and no request up to
    /// `last_request` waits for its answer. Lost partitions do not count.
    pub(super) fn is_committed(&self, partitions: &[TopicPartition], last_request: u64) -> bool {
        let sent = self.in_flight.iter().flat_map(|commit| &commit.requests);
        let is_requested = sent.chain(&self.commits.requests).any(|&it| it <= last_request);
        let mut owned =
            partitions.iter().filter(|p| self.assigned.get(p).is_some_and(|c| !c.is_lost()));
        owned.all(|partition| !is_requested && !self.has_uncommitted(partition))
    }

    /// Whether a partition has progress that may be committed, and is not known to be.
    pub(super) fn has_uncommitted(&self, partition: &TopicPartition) -> bool {
        let Some(assigned) = self.assigned.get(partition) else { return false };
        let mut selection =
            assigned.owner().map(|owner| self.select(owner, true)).unwrap_or_default();
        self.snapshot(partition, assigned, &mut selection).is_some_and(|(ownership, commit)| {
            !selection.is_empty()
                || !ownership.is_deleted_at(&commit) && !ownership.has_acknowledged(&commit)
        })
    }

    /// Notes that the broker already has a new ownership's start position.
    pub(super) fn assume_start_committed(&mut self, partition: &TopicPartition, now: Instant) {
        self.with_snapshot(partition, |ownership, start| {
            ownership.acknowledged = Some((start, now));
        });
    }

    /// Commits a partition's present progress at the next chance.
    pub(super) fn commit_soon(&mut self, partition: &TopicPartition, now: Instant) {
        self.with_snapshot(partition, |ownership, commit| ownership.unsent = Some(commit));
        self.commits.retry_at.get_or_insert(now);
    }

    /// Plans to send the commits that were held back while a hook ran.
    pub(super) fn retry_unsent(&mut self, now: Instant) {
        if self
            .assigned
            .values()
            .filter_map(AssignedPartition::ownership)
            .any(|it| it.unsent.is_some())
        {
            self.commits.retry_at.get_or_insert(now);
        }
    }

    fn with_snapshot(&mut self, name: &TopicPartition, keep: impl FnOnce(&mut Ownership, Commit)) {
        let commit = self.snapshot(name, &self.assigned[name], &mut Selection::default());
        let commit = commit.map(|(_, commit)| commit);
        let ownership = self.assigned.get_mut(name).and_then(AssignedPartition::ownership_mut);
        if let Some((ownership, commit)) = ownership.zip(commit) {
            keep(ownership, commit);
        }
    }

    /// A partition's progress now, unless it has no position or is lost. For a transaction it also
    /// claims the selected records, and those that it has no room for are taken out of the selection.
    fn snapshot<'a>(
        &self,
        partition: &TopicPartition,
        assigned: &'a AssignedPartition,
        selection: &mut Selection,
    ) -> Option<(&'a Ownership, Commit)> {
        let ownership = assigned.ownership().filter(|_| !assigned.is_lost())?;
        let notes = Notes {
            has_store: self.store.is_some(),
            lane_name: self.lane_name(),
            ..assigned.notes
        };
        let (owner, limit) = (ownership.owner, self.commits.limit);
        let purpose = SnapshotFor { topic_id: assigned.topic_id, notes, limit };
        let snapshot = match ownership.committed_claims().filter(|_| self.is_transactional()) {
            None => self.pipeline.snapshot(owner, purpose, selection)?,
            Some(committed) => {
                let purpose = SnapshotFor { limit: growth_limit(limit), ..purpose };
                let all = self.pipeline.snapshot(owner, purpose, selection)?;
                let (checkpoint, cut_at) = all.checkpoint.grown_from(committed, limit);
                selection.cut(cut_at);
                Snapshot { checkpoint, ..all }
            }
        };
        let commit = Commit {
            partition: partition.clone(),
            epoch: snapshot.epoch,
            checkpoint: Arc::new(snapshot.checkpoint),
            lease: ownership.lease,
            serial: snapshot.serial,
            covered: snapshot.covered,
            finished_offsets: snapshot.finished_offsets,
        };
        Some((ownership, commit))
    }
}

/// Whether a timer is due. If it is, or is not running, it is started again.
fn fires(timer: &mut Option<Instant>, period: Duration, now: Instant) -> bool {
    let is_due = timer.take_if(|at| *at <= now).is_some();
    timer.get_or_insert(now + period);
    is_due
}
