//! Moves the position of a partition that the member has.
//!
//! The partition drains and commits, as in a revoke. Its ownership then ends, so that no earlier result
//! counts, and a new one begins at the target. The seek is answered when the target is committed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::seek_checks::SeekStep;
use super::{Action, AssignedPartition, LookupResult, Member, Query, SeekError, SeekTo};
use crate::marks::{Mark, mark};
use crate::{
    Lease, Owner, Position, Rewind, StoreChange, StoreKind, StoredProgress, TopicPartition,
};

/// How long the lookup and the commit of the new position may take.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Draining(Owner),
    /// What has finished is committed, in case the target is refused.
    Saving(Owner),
    Locating,
    /// A store with leases is being moved to this offset.
    Storing(i64),
    Committing(i64),
}

pub(super) struct Seek {
    /// It is taken when the request is answered.
    request: Option<u64>,
    to: SeekTo,
    stage: Stage,
    deadline: Instant,
}

pub(super) type Seeks = BTreeMap<TopicPartition, Seek>;

/// What a seek makes of a lookup.
#[expect(clippy::large_enum_variant, reason = "it is only ever a return value")]
pub(super) enum SeekStart {
    /// Nothing: the partition starts from what is stored.
    Stored,
    At(i64),
    Change(StoreChange),
}

impl Seek {
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.request.map(|_| self.deadline)
    }

    /// The time that the next lookup must find, if that is to find the target.
    pub(super) fn query_time(&self) -> Option<Option<SystemTime>> {
        let time = if let SeekTo::At(time) = self.to { Some(time) } else { None };
        (self.stage == Stage::Locating).then_some(time)
    }
}

impl Member {
    fn begin_seek(&mut self, request: u64, partition: TopicPartition, to: SeekTo, now: Instant) {
        let owner = self.assigned.get(&partition).and_then(AssignedPartition::owner);
        let Some(owner) =
            owner.filter(|&it| self.assigned.holds(&partition, it) && !self.is_leaving(&partition))
        else {
            return self.actions.push_back(Action::SeekEnded(request, Err(SeekError::NotOwned)));
        };
        self.end_seek(&partition, Err(SeekError::Replaced));
        self.pipeline.drain(owner);
        let (stage, deadline) = (Stage::Draining(owner), now + self.settings.drain_timeout);
        self.seeks.insert(partition, Seek { request: Some(request), to, stage, deadline });
    }

    pub(super) fn advance_seeks(&mut self, now: Instant) {
        while let Some(step) = self.seek_checks.poll(now) {
            match step {
                SeekStep::LookUp(serial, partitions) => {
                    self.actions.push_back(Action::FindBounds(serial, partitions));
                }
                SeekStep::Begin(sought, to) => {
                    for (request, partition) in sought {
                        self.begin_seek(request, partition.clone(), to, now);
                        self.start_fetching(&[partition]);
                    }
                }
                SeekStep::Refuse(refused) => {
                    mark(Mark::SeekRefused);
                    for (request, partition, why) in refused {
                        self.actions.push_back(Action::SeekEnded(request, Err(why)));
                        self.start_fetching(&[partition]);
                    }
                }
            }
        }
        for partition in Vec::from_iter(self.seeks.keys().cloned()) {
            while self.advance_seek(&partition, now) {}
        }
    }

    /// Returns whether the seek has entered another stage.
    fn advance_seek(&mut self, partition: &TopicPartition, now: Instant) -> bool {
        let (Seek { stage, deadline, .. }, assigned) =
            (&self.seeks[partition], &self.assigned[partition]);
        let (stage, is_overdue) = (*stage, *deadline <= now);
        let is_drained = self.progress(assigned).is_none_or(|it| it.running + it.queued == 0);
        let (next, wait) = match stage {
            Stage::Committing(offset)
                if assigned.ownership().is_some_and(|it| it.acknowledged.is_some()) =>
            {
                self.end_seek(partition, Ok(offset));
                return false;
            }
            // The end of the claim answers it.
            _ if assigned.is_lost() || self.is_leaving(partition) => {
                self.seeks
                    .entry(partition.clone())
                    .and_modify(|it| it.deadline = it.deadline.max(now + MOVE_TIMEOUT));
                return false;
            }
            Stage::Draining(owner)
                if assigned.owner() != Some(owner) || is_drained || is_overdue =>
            {
                if !is_drained {
                    self.abort(std::slice::from_ref(partition));
                }
                self.commit_soon(partition, now);
                (Stage::Saving(owner), self.settings.close_timeout)
            }
            Stage::Saving(owner)
                if assigned.owner() != Some(owner)
                    || is_overdue
                    || !self.has_uncommitted(partition) =>
            {
                let change = assigned.store_change().cloned();
                let is_lost = !is_drained || self.has_uncommitted(partition);
                self.end_to_restart(partition, change, is_lost);
                self.locate_by(now);
                (Stage::Locating, MOVE_TIMEOUT)
            }
            _ => {
                let request =
                    self.seeks.get_mut(partition).and_then(|it| it.request.take_if(|_| is_overdue));
                self.actions
                    .extend(request.map(|it| Action::SeekEnded(it, Err(SeekError::TimedOut))));
                return false;
            }
        };
        self.seeks
            .entry(partition.clone())
            .and_modify(|it| (it.stage, it.deadline) = (next, now + wait));
        true
    }

    /// Where a seek makes an ownership begin. `stored` is what a store with leases has.
    pub(super) fn seek_start(
        &mut self,
        query: &Query,
        found: &LookupResult,
        stored: Option<(Lease, &StoredProgress)>,
    ) -> SeekStart {
        // A store with leases must have the partition's row before it can be moved.
        let has_row = stored.is_some() || self.store != Some(StoreKind::Leased);
        let Some(seek) = self.seeks.get_mut(&query.partition).filter(|_| has_row) else {
            return SeekStart::Stored;
        };
        let log = found.log.bounds;
        // The store ignores a rewind whose lease has ended, and its watermark may be the target anyway.
        let is_rewound_to = |offset| {
            stored.is_some_and(|(_, it)| {
                it.position.offset == offset && it.restored().spans.is_empty()
            })
        };
        let offset = match (seek.stage, seek.to, found.start.filter(|_| query.is_seek)) {
            (Stage::Storing(offset), ..) if is_rewound_to(offset) => {
                seek.stage = Stage::Committing(offset);
                return SeekStart::Stored;
            }
            // A store with leases has the new position already, whatever has caused this load.
            (Stage::Committing(offset), ..) if stored.is_some() => {
                self.end_seek(&query.partition, Ok(offset));
                return SeekStart::Stored;
            }
            (Stage::Storing(_) | Stage::Committing(_), ..) => Err(SeekError::Replaced),
            (Stage::Draining(_) | Stage::Saving(_), ..) | (_, _, None) => return SeekStart::Stored,
            (_, SeekTo::Earliest, _) => Ok(log.start),
            (_, SeekTo::Offset(offset), _) if (log.start..=log.end).contains(&offset) => Ok(offset),
            (_, SeekTo::Offset(_), _) => Err(SeekError::OutsideLog(log.start, log.end)),
            // A record that was written since the log's end was read would look like a truncation.
            (_, _, Some(facts)) => {
                Ok(facts.at_time.unwrap_or(facts.readable_end).clamp(log.start, log.end))
            }
        };
        match (offset, stored) {
            (Ok(offset), None) => {
                mark(Mark::Sought);
                seek.stage = Stage::Committing(offset);
                SeekStart::At(offset)
            }
            (Ok(offset), Some((lease, _))) => {
                seek.stage = Stage::Storing(offset);
                let (to, topic_id) =
                    (Position { offset, epoch: found.leader_epoch }, found.log.topic_id);
                SeekStart::Change(StoreChange::Rewind(
                    lease,
                    Rewind { keep_below: -1, to, topic_id },
                ))
            }
            (Err(error), _) => {
                self.end_seek(&query.partition, Err(error));
                SeekStart::Stored
            }
        }
    }

    /// Answers the seek of a partition whose claim is about to end.
    pub(super) fn abandon_seek(&mut self, partition: &TopicPartition) {
        let ownership = self.assigned.get(partition).and_then(AssignedPartition::ownership);
        let is_committed = self.store == Some(StoreKind::Leased)
            || ownership.is_some_and(|it| it.acknowledged.is_some());
        match self.seeks.get(partition).map(|seek| seek.stage) {
            Some(Stage::Committing(offset)) if is_committed => self.end_seek(partition, Ok(offset)),
            Some(Stage::Storing(_) | Stage::Committing(_)) => {
                self.end_seek(partition, Err(SeekError::TimedOut));
            }
            _ => self.end_seek(partition, Err(SeekError::NotOwned)),
        }
    }

    fn end_seek(&mut self, partition: &TopicPartition, result: Result<i64, SeekError>) {
        let request = self.seeks.remove(partition).and_then(|seek| seek.request);
        self.actions.extend(request.map(|request| Action::SeekEnded(request, result)));
    }
}
