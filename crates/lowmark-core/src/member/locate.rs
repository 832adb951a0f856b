//! Where each ownership starts, and what to do when the log has moved from under a position.

use std::time::{Duration, Instant};

use super::{
    Action, Facts, Fault, Fetch, Member, Notice, OutOfRange, Query, Reset, Start, StoredCommit,
    Survey,
};
use crate::{
    Amendment, Checkpoint, Holding, Kept, Lease, NO_EPOCH, Position, Span, StoreKind, TopicId,
    TopicPartition, Unusable,
};

/// The wait before a lookup that repeats a failed one, or follows a refused fetch.
const LOOKUP_DELAY: Duration = Duration::from_millis(250);

/// A claim's need for facts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lookup {
    Wanted,
    Asked(u64),
}

impl Member {
    /// Asks about every claim that wants a lookup, and returns the lookup's serial.
    pub(super) fn locate(&mut self) -> Option<u64> {
        self.locate_at = None;
        let serial = self.next_serial();
        let time = match self.settings.start {
            Start::At(time) => Some(time),
            Start::Latest if self.joined => Some(self.settings.built_at),
            Start::Latest | Start::Earliest => None,
        };
        let mut queries = Vec::new();
        for (partition, claim) in &mut self.claims {
            // A load would take the lease from the partition's next owner.
            let is_leaving =
                claim.lost || self.rebalance.as_ref().is_some_and(|r| r.takes_away(partition));
            if claim.lookup == Some(Lookup::Wanted) && !is_leaving {
                claim.lookup = Some(Lookup::Asked(serial));
                let progress = claim.owner.and_then(|owner| self.pipeline.progress(owner));
                let position = progress.map(|progress| progress.read);
                let (partition, amendment) = (partition.clone(), claim.amendment.clone());
                queries.push(Query { serial, partition, position, time, amendment, kept: None });
            }
        }
        (!queries.is_empty()).then(|| {
            self.actions.push_back(Action::Locate(queries));
            serial
        })
    }

    pub(super) fn plan_lookups(&mut self, now: Instant) {
        if self.locate_at.is_some_and(|at| at <= now) {
            self.locate();
        }
        // The client would take a new assignment for the answer to a pending rebalance.
        if self.rebalance.is_none() && std::mem::take(&mut self.refetch) {
            let fetches = self.fetches(&self.assignment());
            if fetches.iter().any(|fetch| fetch.moved) {
                self.actions.push_back(Action::Refetch(fetches));
            }
        }
    }

    /// The positions to give to the client.
    pub(super) fn fetches(&mut self, partitions: &[TopicPartition]) -> Vec<Fetch> {
        let fetch = |partition: &TopicPartition| {
            let claim = self.claims.get_mut(partition)?;
            let owner = claim.owner.filter(|_| claim.lookup.is_none());
            let from = owner.and_then(|o| Some((o, self.pipeline.progress(o)?.read)));
            Some(Fetch {
                partition: partition.clone(),
                from,
                moved: std::mem::take(&mut claim.moved),
            })
        };
        partitions.iter().filter_map(fetch).collect()
    }

    pub(super) fn refetch_later(&mut self, partitions: Vec<TopicPartition>) {
        for partition in partitions {
            self.claims.entry(partition).and_modify(|claim| claim.moved = true);
        }
        self.refetch = true;
    }

    pub(super) fn displaced(&mut self, partition: &TopicPartition, now: Instant) {
        if let Some(claim) = self.claims.get_mut(partition) {
            claim.lookup = Some(Lookup::Wanted);
            self.locate_by(now + LOOKUP_DELAY);
        }
    }

    pub(super) fn locate_by(&mut self, at: Instant) {
        self.locate_at = Some(self.locate_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub(super) fn surveyed(&mut self, surveys: Vec<(TopicPartition, Survey)>, now: Instant) {
        for (partition, survey) in surveys {
            let Some(claim) = self.claims.get_mut(&partition) else { continue };
            claim.bounds = Some(survey.bounds);
            claim.topic_id = claim.topic_id.or(survey.topic_id);
            // The client can stop fetching without a word: the pause of a rebalance drops a queued
            // error if it races with a read. An open transaction looks the same, so this looks once.
            let progress = claim.owner.and_then(|owner| self.pipeline.progress(owner));
            let hungry = progress.filter(|p| !p.full && p.read.offset != survey.bounds.end);
            claim.starved = hungry.map(|progress| match claim.starved {
                Some((at, surveys)) if at == progress.read.offset => {
                    (at, surveys.saturating_add(1))
                }
                _ => (progress.read.offset, 1),
            });
            let is_silent = matches!(claim.starved, Some((_, 2)));
            if (is_silent || differ(claim.topic_id, survey.topic_id)) && claim.lookup.is_none() {
                self.displaced(&partition, now);
            }
        }
    }

    pub(super) fn located(&mut self, answers: Vec<(Query, Option<Facts>)>, now: Instant) {
        let Some(serial) = answers.first().map(|(query, _)| query.serial) else { return };
        let mut is_amended = false;
        for (query, facts) in answers {
            let (partition, asked) = (&query.partition, Some(Lookup::Asked(query.serial)));
            let claim = self.claims.get(partition);
            if self.drain_by.is_some() || claim.is_none_or(|claim| claim.lookup != asked) {
                continue;
            }
            let amendment = match (facts, query.position) {
                (None, _) => {
                    self.displaced(partition, now);
                    None
                }
                (Some(facts), None) => self.begin(&query, &facts, now),
                (Some(facts), Some(read)) => self.resume(partition, read, &facts, now),
            };
            if let Some(amendment) = amendment {
                self.amend(partition, amendment, now);
                is_amended = true;
            }
        }
        let follow_up = if is_amended { self.locate() } else { None };
        self.lookup_done(serial, follow_up, now);
    }

    /// Begins the first ownership of a claim, from the store or else from the group's commit.
    /// Returns what the store must change first, if anything.
    fn begin(&mut self, query: &Query, facts: &Facts, now: Instant) -> Option<Amendment> {
        let (partition, Survey { bounds, topic_id: log_id }) = (&query.partition, facts.survey);
        let (lease, stored, (topic_id, finished)) = match (&query.kept, &facts.commit) {
            (Some(Kept::Leased(lease, held)), _) => {
                (Some(*lease), Some(held.position), (held.topic_id, Ok(held.finished.clone())))
            }
            (Some(Kept::Commit(commit)), _) | (None, Some(commit)) => {
                (None, Some(commit.position), self.read_checkpoint(commit, bounds.end))
            }
            (None, None) => (None, None, (None, Ok(Vec::new()))),
        };
        let reset = stored.and_then(|stored| find_reset(stored.offset, topic_id, facts));
        if reset.is_some_and(|reset| !self.accept(partition, reset, now)) {
            return None;
        }
        if let Some(amendment) = rewind(lease, reset, facts) {
            return Some(amendment);
        }
        let (start, finished) = match (reset, self.settings.start) {
            (None, Start::Earliest) => (stored.unwrap_or(Position::at(bounds.start)), finished),
            (None, Start::Latest | Start::At(_)) => {
                (stored.unwrap_or(Position::at(facts.at_time.unwrap_or(bounds.end))), finished)
            }
            (Some(Reset::Expired { to, .. }), _) => (Position::at(to), finished),
            (Some(Reset::Truncated { to, .. } | Reset::Recreated { to, .. }), _) => {
                (Position::at(to), Ok(Vec::new()))
            }
        };
        let finished = finished.unwrap_or_else(|why| {
            self.notify(Notice::CheckpointIgnored(partition.clone(), why));
            Vec::new()
        });
        if self.store == Some(StoreKind::Leased) && lease.is_none() {
            return Some(Amendment::Seed(Holding::new(with_epoch(start, facts), log_id, finished)));
        }

        self.own(partition, start, finished, facts);
        self.claims.entry(partition.clone()).and_modify(|claim| claim.lease = lease);
        let is_committed = reset.is_none()
            && facts.commit.as_ref().is_some_and(|commit| commit.position.offset == start.offset);
        if is_committed && (self.store.is_none() || query.kept.is_some() && topic_id == log_id) {
            self.assume_acknowledged(partition, now);
        } else if self.store.is_some() || stored.is_none() && self.settings.start != Start::Earliest
        {
            // The store and Kafka differ, or a restart would choose a later start.
            self.owe_start(partition, now);
        }
        None
    }

    /// Goes on after reading stopped at `read`. Returns what the store must change first.
    fn resume(
        &mut self,
        partition: &TopicPartition,
        read: Position,
        facts: &Facts,
        now: Instant,
    ) -> Option<Amendment> {
        let claim = &self.claims[partition];
        let (owner, progress, lease) = (claim.owner?, self.progress(claim)?, claim.lease);
        let reset = find_reset(read.offset, claim.topic_id, facts);
        if reset.is_some_and(|reset| !self.accept(partition, reset, now)) {
            return None;
        }
        if let Some(amendment) = rewind(lease, reset, facts) {
            return Some(amendment);
        }
        let (start, finished) = match reset {
            None | Some(Reset::Expired { .. }) => {
                // The buffered records may be the last copies, so the ownership goes on.
                self.pipeline.advance(owner, facts.survey.bounds.start);
                self.mark_located(partition, facts);
                return None;
            }
            Some(Reset::Truncated { to, .. }) if progress.watermark.offset < to => {
                let spans = self.pipeline.finished(owner, usize::MAX).into_iter();
                let kept = spans.filter(|span| span.start < to);
                (progress.watermark, kept.map(|s| Span { end: s.end.min(to), ..s }).collect())
            }
            Some(Reset::Truncated { to, .. } | Reset::Recreated { to, .. }) => {
                (Position::at(to), Vec::new())
            }
        };
        self.pipeline.release(owner);
        self.actions.push_back(Action::Interrupt);
        self.own(partition, start, finished, facts);
        None
    }

    /// The topic id and the finished spans in a commit's metadata.
    fn read_checkpoint(
        &self,
        commit: &StoredCommit,
        log_end: i64,
    ) -> (Option<TopicId>, Result<Vec<Span>, Unusable>) {
        if commit.metadata.is_empty() {
            return (None, Ok(Vec::new()));
        }
        let order = self.pipeline.limits().order;
        match Checkpoint::decode(&commit.metadata) {
            Err(why) => (None, Err(why)),
            Ok(checkpoint) => match checkpoint.check(commit.position.offset, order, log_end) {
                Err(Unusable::OtherOffset) => (None, Err(Unusable::OtherOffset)),
                checked => (checkpoint.topic_id, checked.map(|()| checkpoint.finished)),
            },
        }
    }

    /// Applies the out-of-range policy, and returns whether to go on.
    fn accept(&mut self, partition: &TopicPartition, reset: Reset, now: Instant) -> bool {
        match self.settings.out_of_range {
            OutOfRange::Continue => self.notify(Notice::Reset(partition.clone(), reset)),
            OutOfRange::Stop => self.fail(Fault::OutOfRange(partition.clone(), reset), now),
        }
        self.settings.out_of_range == OutOfRange::Continue
    }

    fn own(&mut self, name: &TopicPartition, start: Position, finished: Vec<Span>, facts: &Facts) {
        let owner = self.pipeline.own(name.clone(), with_epoch(start, facts), finished);
        let claim = self.claims.get_mut(name).expect("only a claim is located");
        claim.owner = Some(owner);
        (claim.acknowledged, claim.owed, claim.amendment) = (None, None, None);
        claim.committed = facts.commit.as_ref().map(|c| c.position.offset).or(claim.committed);
        self.mark_located(name, facts);
    }

    fn mark_located(&mut self, partition: &TopicPartition, facts: &Facts) {
        let claim = self.claims.get_mut(partition).expect("only a claim is located");
        claim.lookup = None;
        claim.moved = true;
        claim.bounds = Some(facts.survey.bounds);
        claim.topic_id = facts.survey.topic_id.or(claim.topic_id);
        self.refetch = true;
    }
}

/// Without an epoch, a later cut below a start would go unnoticed. Any cut that is still to come
/// ends the present leader's epoch.
fn with_epoch(start: Position, facts: &Facts) -> Position {
    Position {
        epoch: if start.epoch == NO_EPOCH { facts.leader_epoch } else { start.epoch },
        ..start
    }
}

fn rewind(lease: Option<Lease>, reset: Option<Reset>, facts: &Facts) -> Option<Amendment> {
    Some(Amendment::Rewind(lease?, reset?.rewind(facts.survey.topic_id)?))
}

/// Whether `from`, a position in the topic `topic_id`, is still in the log.
fn find_reset(from: i64, topic_id: Option<TopicId>, facts: &Facts) -> Option<Reset> {
    let bounds = facts.survey.bounds;
    if differ(topic_id, facts.survey.topic_id) {
        Some(Reset::Recreated { from, to: bounds.start })
    } else if from < bounds.start {
        Some(Reset::Expired { from, to: bounds.start })
    } else if let Some(cut) = facts.diverged_at.filter(|&cut| cut < from) {
        Some(Reset::Truncated { from, to: cut.max(bounds.start) })
    } else if from > bounds.end {
        // Nothing says where the cut was, so any record may be new.
        Some(Reset::Truncated { from, to: bounds.start })
    } else {
        None
    }
}

fn differ(a: Option<TopicId>, b: Option<TopicId>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
