//! What to commit, and when. One commit is in flight at a time, and counts once acknowledged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rebalance::Stage;
use super::{Action, Claim, Commit, CommitError, Member};
use crate::{Backoff, Checkpoint, Owner, TopicPartition};

/// An idle partition is committed again this often, because the broker expires the old commits
/// of a group without a subscription. Its shortest retention is a minute.
const REFRESH: Duration = Duration::from_secs(20);
const RETRY: Backoff = Backoff { first: Duration::from_millis(50), cap: Duration::from_secs(1) };

pub(super) struct Commits {
    limit: usize,
    requests: Vec<u64>,
    flight: Option<Flight>,
    /// When the user's timer next fires.
    tick_at: Option<Instant>,
    /// When idle partitions are next looked for, whatever that timer's period.
    refresh_at: Option<Instant>,
    /// When what is owed is sent.
    retry_at: Option<Instant>,
    failures: u32,
    last_error: Option<CommitError>,
}

struct Flight {
    commits: Vec<(Owner, Commit)>,
    requests: Vec<u64>,
}

impl Commits {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            requests: Vec::new(),
            flight: None,
            tick_at: None,
            refresh_at: None,
            retry_at: None,
            failures: 0,
            last_error: None,
        }
    }

    pub(super) fn request(&mut self, request: u64) {
        self.requests.push(request);
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        let timer = self.tick_at.into_iter().chain(self.refresh_at).min();
        self.retry_at.or(timer).filter(|_| self.flight.is_none())
    }

    pub(super) fn last_error(&self) -> CommitError {
        let silence = || CommitError::Other("the broker did not answer in time".to_owned());
        self.last_error.clone().unwrap_or_else(silence)
    }
}

impl Member {
    pub(super) fn plan_commit(&mut self, now: Instant) {
        let commits = &mut self.commits;
        let requested = !commits.requests.is_empty();
        if commits.flight.is_some() || !requested && commits.retry_at.is_some_and(|at| now < at) {
            return;
        }
        let retrying = commits.retry_at.take().is_some();
        let interval = self.settings.commit_interval;
        let timed = interval.is_some_and(|every| fires(&mut commits.tick_at, every, now));
        let ticked = fires(&mut commits.refresh_at, REFRESH, now) || timed;
        let stage = self.rebalance.as_ref().map(|rebalance| rebalance.stage);
        let leaving = stage == Some(Stage::Committing);
        if !(requested || retrying || ticked || leaving) {
            return;
        }

        let mut planned = Vec::new();
        for (partition, claim) in self.claims.iter().filter(|(_, claim)| !claim.lost) {
            let Some((owner, commit)) = self.snapshot(partition, claim) else { continue };
            let age = claim.acknowledged.as_ref().map(|(_, at)| now.duration_since(*at));
            let changing = self.rebalance.as_ref().is_some_and(|r| r.changes(partition));
            // Only the hook itself may commit its partitions before it has succeeded.
            let in_hook = changing && matches!(stage, Some(Stage::Hook(..)));
            let due = (timed || leaving && changing) && !in_hook;
            if requested || due && !claim.has_acknowledged(&commit) {
                planned.push((owner, commit));
            } else if let Some(owed) = &claim.owed {
                planned.extend((!in_hook).then(|| (owner, owed.clone())));
            } else if let Some((last, _)) = &claim.acknowledged
                && ticked
                && age >= Some(REFRESH)
            {
                planned.push((owner, last.clone()));
            }
        }

        let requests = std::mem::take(&mut self.commits.requests);
        if !planned.is_empty() {
            let commits = planned.iter().map(|(_, commit)| commit.clone()).collect();
            let limit = self.commits.limit;
            self.actions.push_back(match self.store {
                Some(_) => Action::Save { commits, limit },
                None => Action::Commit { commits, limit },
            });
            self.commits.flight = Some(Flight { commits: planned, requests });
        } else if requested {
            let lost = self.claims.values().any(|claim| claim.lost);
            let result = if lost { Err(CommitError::lost()) } else { Ok(()) };
            self.actions.push_back(Action::Report { requests, offsets: Vec::new(), result });
            // A revoke may have waited for only these requests, and must look again.
            self.commits.retry_at = leaving.then_some(now);
        }
    }

    /// Kafka gets what the store has taken, so its offsets are never ahead of the store's.
    pub(super) fn saved(&mut self, result: Result<(), CommitError>, now: Instant) {
        let Some(Flight { commits, .. }) = self.commits.flight.as_mut().filter(|_| result.is_ok())
        else {
            return self.committed(result, now);
        };
        commits.retain(|(owner, commit)| {
            self.claims.get(&commit.partition).is_some_and(|c| c.owner == Some(*owner) && !c.lost)
        });
        if commits.is_empty() {
            return self.committed(Err(CommitError::lost()), now);
        }
        let commits = commits.iter().map(|(_, commit)| commit.clone()).collect();
        self.actions.push_back(Action::Commit { commits, limit: self.commits.limit });
    }

    pub(super) fn committed(&mut self, result: Result<(), CommitError>, now: Instant) {
        let Some(Flight { commits, mut requests }) = self.commits.flight.take() else { return };
        let offsets = commits.iter().map(|(_, c)| (c.partition.clone(), c.checkpoint.offset));
        let offsets = offsets.collect();
        self.commits.last_error = result.clone().err();
        let mut is_current = false;
        for (owner, commit) in commits {
            let claim = self.claims.get_mut(&commit.partition);
            let Some(claim) = claim.filter(|claim| claim.owner == Some(owner)) else { continue };
            is_current = true;
            claim.owed = result.is_err().then(|| commit.clone());
            if result.is_ok() {
                claim.committed = Some(commit.checkpoint.offset);
                claim.acknowledged = Some((commit, now));
            }
        }
        match &result {
            Ok(()) => self.commits.failures = 0,
            Err(CommitError::TooLarge(bytes @ 1..)) => {
                // The broker does not say what its limit is. The requests wait for the next try.
                self.commits.limit = self.commits.limit.min(*bytes) / 2;
                self.commits.requests.append(&mut requests);
                self.commits.retry_at = Some(now);
            }
            Err(error) => {
                self.commits.failures = self.commits.failures.saturating_add(1);
                self.commits.retry_at = Some(now + RETRY.delay(self.commits.failures, 0.0));
                if is_current && matches!(error, CommitError::Evicted(_)) {
                    self.evicted();
                }
            }
        }
        self.actions.push_back(Action::Report { requests, offsets, result });
    }

    /// Whether the broker has all that may be committed for these partitions, and no commit is
    /// asked for or on its way.
    pub(super) fn is_committed(&self, partitions: &[TopicPartition]) -> bool {
        let awaited = self.commits.flight.as_ref().is_some_and(|f| !f.requests.is_empty());
        let is_asked = awaited || !self.commits.requests.is_empty();
        let mut held = partitions.iter().filter(|p| self.claims.get(p).is_some_and(|c| !c.lost));
        held.all(|partition| !is_asked && !self.has_uncommitted(partition))
    }

    /// Whether a partition has progress that may be committed, and is not known to be.
    pub(super) fn has_uncommitted(&self, partition: &TopicPartition) -> bool {
        let Some(claim) = self.claims.get(partition).filter(|claim| !claim.lost) else {
            return false;
        };
        self.snapshot(partition, claim).is_some_and(|(_, commit)| !claim.has_acknowledged(&commit))
    }

    /// Notes that a new ownership starts from what the broker has.
    pub(super) fn assume_acknowledged(&mut self, partition: &TopicPartition, now: Instant) {
        let snapshot = self.snapshot(partition, &self.claims[partition]);
        if let Some(claim) = self.claims.get_mut(partition) {
            claim.acknowledged = snapshot.map(|(_, commit)| (commit, now));
        }
    }

    /// Has a new ownership's start committed as soon as may be.
    pub(super) fn owe_start(&mut self, partition: &TopicPartition, now: Instant) {
        let snapshot = self.snapshot(partition, &self.claims[partition]);
        if let Some(claim) = self.claims.get_mut(partition) {
            claim.owed = snapshot.map(|(_, commit)| commit);
        }
        self.commits.retry_at.get_or_insert(now);
    }

    /// Plans to send what a hook has held back.
    pub(super) fn remember_owed(&mut self, now: Instant) {
        if self.claims.values().any(|claim| claim.owed.is_some()) {
            self.commits.retry_at.get_or_insert(now);
        }
    }

    fn snapshot(&self, partition: &TopicPartition, claim: &Claim) -> Option<(Owner, Commit)> {
        let (owner, watermark) = (claim.owner?, self.progress(claim)?.watermark);
        // One span more than can fit lets the encoder see that it cuts.
        let most = Checkpoint::most_spans(self.commits.limit).saturating_add(1);
        let checkpoint = Arc::new(Checkpoint {
            offset: watermark.offset,
            order: self.pipeline.limits().order,
            topic_id: claim.topic_id,
            finished: self.pipeline.finished(owner, most),
        });
        let (partition, epoch, lease) = (partition.clone(), watermark.epoch, claim.lease);
        Some((owner, Commit { partition, epoch, checkpoint, lease }))
    }
}

/// Whether a timer is due. It starts the timer again if so, and also on the first call.
fn fires(timer: &mut Option<Instant>, period: Duration, now: Instant) -> bool {
    let is_due = timer.take_if(|at| *at <= now).is_some();
    timer.get_or_insert(now + period);
    is_due
}

impl Claim {
    fn has_acknowledged(&self, commit: &Commit) -> bool {
        self.acknowledged.as_ref().is_some_and(|(last, _)| last == commit)
    }
}
