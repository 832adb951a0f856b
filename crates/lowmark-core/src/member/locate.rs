//! Where each ownership starts, and what to do when a position is no longer in the log.

use std::time::{Duration, Instant};

use super::queries::differ;
use super::seek::{Seek, SeekStart};
use super::start::{forget_epochs, furthest};
use super::stored::{adopted, checkpoint_of, is_other_cluster};
use super::{
    Action, AssignedPartition, Compaction, Fault, LogState, LookupResult, Member, Notice,
    OutOfRange, Query, Reset, Start,
};
use crate::fetch::Fetch;
use crate::marks::{Mark, mark};
use crate::pipeline::{Selection, SnapshotFor};
use crate::{
    Lease, NO_EPOCH, Position, Restored, StoreChange, StoreKind, Stored, StoredProgress, TopicId,
    TopicPartition, Unusable,
};

/// The wait before a lookup that repeats a failed one, or verifies a read position.
const LOOKUP_DELAY: Duration = Duration::from_millis(250);
/// The wait between lookups of a partition whose start time has not come.
const START_TIME_DELAY: Duration = Duration::from_secs(1);

impl Member {
    /// Looks up every claim that wants it. Returns the lookup's serial, if any claim did.
    pub(super) fn locate(&mut self) -> Option<u64> {
        self.locate_at = None;
        // No record may be read before it is known where reading stops.
        if self.end.is_missing(&self.pipeline) {
            return None;
        }
        let serial = self.next_serial();
        let time = match self.settings.start {
            Start::At(time) => Some(time),
            Start::Latest if self.rebalances.has_joined() => Some(self.settings.built_at),
            Start::Latest | Start::Earliest => None,
        };
        // A transaction of an ownership that has ended may still change where the next one starts.
        let unowned =
            self.assigned.iter().filter(|(_, assigned)| assigned.wants_lookup()).map(|it| it.0);
        let waiting = Vec::from_iter(unowned.filter(|it| self.is_in_transaction(it)).cloned());
        let mut queries = Vec::new();
        for (partition, assigned) in self.assigned.iter_mut() {
            // Loading a partition that is being revoked would take the lease from its next owner.
            let is_leaving = self.rebalances.takes_away(partition);
            if !is_leaving && waiting.binary_search(partition).is_err() && assigned.ask(serial) {
                let progress = assigned.owner().and_then(|owner| self.pipeline.progress(owner));
                let seek = self.seeks.get(partition).and_then(Seek::query_time);
                queries.push(Query {
                    serial,
                    partition: partition.clone(),
                    position: progress.map(|progress| progress.read),
                    needs_start: self.settings.start != Start::Earliest,
                    is_seek: seek.is_some(),
                    time: seek.unwrap_or(time),
                    store_change: assigned.store_change().cloned(),
                    stored: None,
                });
            }
        }
        (!queries.is_empty()).then(|| {
            self.actions.push_back(Action::Locate(queries));
            serial
        })
    }

    pub(super) fn locate_by(&mut self, at: Instant) {
        self.locate_at = Some(self.locate_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Gives the fetcher the positions that were located for these partitions. A partition that is
    /// part of a rebalance or a restart waits for the end of that, so that no record runs before
    /// `on_assign`. One that is about to be moved waits too.
    pub(super) fn start_fetching(&mut self, partitions: &[TopicPartition]) {
        let is_changing = |partition| {
            self.rebalances.changes(partition)
                || self.restarts.contains(partition)
                || self.seek_checks.contains(partition)
        };
        let fetch = |partition: &TopicPartition| {
            let assigned = self.assigned.get_mut(partition)?;
            let owner = assigned.start_fetching()?;
            self.pipeline.change(owner, |it| it.reading().request_plan());
            Some(Fetch {
                owner,
                partition: partition.clone(),
                from: self.pipeline.progress(owner)?.read,
                leader_epoch: assigned.leader_epoch,
                topic_id: assigned.topic_id,
            })
        };
        let fetches: Vec<_> =
            partitions.iter().filter(|p| !is_changing(p)).filter_map(fetch).collect();
        if !fetches.is_empty() {
            self.actions.push_back(Action::Fetch(fetches));
        }
    }

    /// Stops reading a partition until a lookup has checked its read position against the log.
    pub(super) fn check_position(&mut self, partition: &TopicPartition, now: Instant) {
        self.check_position_at(partition, now + LOOKUP_DELAY);
    }

    fn check_position_at(&mut self, partition: &TopicPartition, at: Instant) {
        let Some(assigned) = self.assigned.get_mut(partition) else { return };
        if let Some(owner) = assigned.owner().filter(|_| assigned.begin_check()) {
            self.plan_catch_up(owner);
            self.locate_by(at);
            self.pipeline.request_wakeup();
        }
    }

    /// Goes on after the restored span that is being read, if that is long. The lookup checks the new
    /// position's leader epoch, and so shows whether the log still has the span's records.
    ///
    /// A compacted log is read through, because only a tombstone that was seen can be missed later.
    pub(super) fn skip_restored_span(&mut self, partition: &TopicPartition, now: Instant) {
        let assigned =
            self.assigned.get(partition).filter(|it| it.is_fetching() && !it.is_compacted);
        if let Some((owner, log)) =
            assigned.and_then(|assigned| assigned.owner().zip(assigned.bounds))
            && let log_end = log.end.min(self.end.stop(partition).unwrap_or(i64::MAX))
            && let least = self.pipeline.limits().parking.long_span
            && self.pipeline.change(owner, |it| it.reading().skip_restored_span(log_end, least))
                == Some(true)
        {
            self.check_position_at(partition, now);
        }
    }

    pub(super) fn logs_described(&mut self, logs: Vec<(TopicPartition, LogState)>, now: Instant) {
        for (partition, log) in logs {
            let Some(assigned) = self.assigned.get_mut(&partition) else { continue };
            assigned.bounds = Some(log.bounds);
            assigned.topic_id = assigned.topic_id.or(log.topic_id);
            assigned.tombstones_from = match log.compaction {
                Some(Compaction::On { tombstones_from }) => Some(tombstones_from),
                Some(Compaction::Off) | None => None,
            };
            let retries_batch = assigned.unreadable().is_some_and(|it| it.retry_at <= now);
            assigned.owner().into_iter().for_each(|it| {
                _ = self.pipeline.change(it, |it| it.reading().note_log_end(log.bounds.end))
            });
            // A parked lane may not be read for days, and its loss must not wait for that. After a
            // truncation, the second fetch waits at the log's end, and the first may have no room.
            let first_parked = assigned.owner().and_then(|owner| {
                self.pipeline.read(owner, |it| it.reading().first_parked()).flatten()
            });
            let offsets = log.bounds.start..log.bounds.end;
            let is_gone = first_parked.is_some_and(|offset| !offsets.contains(&offset));
            let is_other_topic = differ(assigned.topic_id, log.topic_id);
            let has_stopped_early =
                self.end.has_stopped_early(&partition, assigned, &self.pipeline);
            if is_gone || is_other_topic || retries_batch || has_stopped_early {
                self.check_position(&partition, now);
            }
        }
    }

    pub(super) fn located(&mut self, answers: Vec<(Query, Option<LookupResult>)>, now: Instant) {
        let Some(serial) = answers.first().map(|(query, _)| query.serial) else { return };
        let (mut answered, mut changes_store) = (Vec::new(), false);
        for (query, found) in answers {
            let partition = &query.partition;
            let assigned =
                self.assigned.get_mut(partition).filter(|assigned| assigned.awaits(query.serial));
            let Some(assigned) = assigned.filter(|_| !self.rebalances.is_shutting_down()) else {
                continue;
            };
            let change = match (found, query.position) {
                (None, _) => {
                    assigned.lookup_failed(query.serial);
                    self.locate_by(now + LOOKUP_DELAY);
                    None
                }
                (Some(found), None) => self.begin(&query, &found, now),
                (Some(found), Some(read)) => self.resume(partition, read, &found, now),
            };
            if let Some(change) = change {
                self.change_store(partition, change, now);
                changes_store = true;
            }
            answered.push(query.partition);
        }
        self.start_fetching(&answered);
        let follow_up = if changes_store { self.locate() } else { None };
        self.rebalances.lookup_done(serial, follow_up);
    }

    /// Begins the first ownership of a claim, from the store or else from the group's commit.
    /// Returns what the store must change first, if anything.
    fn begin(&mut self, query: &Query, found: &LookupResult, now: Instant) -> Option<StoreChange> {
        let (partition, LogState { bounds, topic_id: log_id, .. }) = (&query.partition, found.log);
        let leased = match &query.stored {
            Some(Stored::Leased(lease, saved)) => Some((*lease, saved)),
            _ => None,
        };
        match self.seek_start(query, found, leased) {
            SeekStart::Stored => {}
            SeekStart::Change(change) => return Some(change),
            SeekStart::At(offset) => {
                self.own(partition, (Position::at(offset), Restored::default()), (None, 0), found);
                self.commit_soon(partition, now);
                return None;
            }
        }
        let (lease, mut stored, (mut topic_id, mut restored)) = match (&query.stored, &found.commit)
        {
            (Some(Stored::Leased(lease, saved)), _) => {
                (Some(*lease), Some(saved.position), (saved.topic_id, Ok(saved.restored())))
            }
            (Some(Stored::Commit(commit)), _) | (None, Some(commit)) => {
                (None, Some(commit.position), self.read_checkpoint(commit, found))
            }
            (None, None) => (None, None, (None, Ok(Restored::default()))),
        };
        let is_mirror = self.is_mirror(topic_id, found);
        let is_copied = query.stored.is_none() && self.has_copied_commit(found);
        if let Some(position) = stored.filter(|_| is_mirror) {
            let end = restored.as_ref().map_or(position.offset, |it| furthest(position.offset, it));
            if end > bounds.end {
                self.fail(Fault::MirrorBehind(partition.clone(), bounds.end, end), now);
                return None;
            }
            if let Some(Stored::Leased(lease, saved)) = &query.stored {
                return Some(StoreChange::Adopt(*lease, adopted(saved.clone(), found)));
            }
            restored.iter_mut().for_each(|restored| forget_epochs(&mut restored.spans));
            stored = Some(Position::at(position.offset));
        }
        if is_copied {
            // Only the offset was translated.
            let has_claims = found
                .commit
                .as_ref()
                .and_then(checkpoint_of)
                .is_some_and(|it| !it.finished.is_empty());
            restored =
                if has_claims { Err(Unusable::OtherCluster) } else { Ok(Restored::default()) };
            (stored, topic_id) = (stored.map(|it| Position::at(it.offset)), None);
        }
        if topic_id.is_none() && found.leader_epoch != NO_EPOCH {
            // An epoch that this log has never had is another topic's, and would hide the next truncation.
            stored.iter_mut().for_each(|it| it.epoch = it.epoch.min(found.leader_epoch));
        }
        // The lookup has checked the first topic's leader epoch against the mirror.
        let found = &LookupResult {
            diverged_at: found.diverged_at.filter(|_| !is_mirror && !is_copied),
            ..found.clone()
        };
        let reset =
            stored.and_then(|it| find_reset(it.offset, topic_id.filter(|_| !is_mirror), found));
        if reset.is_some_and(|reset| !self.accept(partition, reset, now)) {
            return None;
        }
        if let Some(change) = rewind(lease, reset, found) {
            return Some(change);
        }
        let (start, restored) = match (reset, stored) {
            (None, Some(stored)) => (stored, restored),
            (None, None) => (self.choose_start(query, found, now)?, restored),
            (Some(Reset::Expired { to, .. }), _) => (Position::at(to), restored),
            (Some(Reset::Compacted { .. }), _) => unreachable!("only reading shows that"),
            (Some(Reset::Truncated { to, .. } | Reset::Recreated { to, .. }), _) => {
                (Position::at(to), Ok(Restored::default()))
            }
        };
        // Otherwise the ownership would skip to the same lost offset as the last one, and end in the same way.
        let end = self.assigned.get(partition)?.truncated_at;
        let restored = restored.map(|it| end.into_iter().fold(it, Restored::below));
        if self.has_other_lanes(query.stored.as_ref(), start) {
            self.fail(Fault::StoredUnderOtherLanes(partition.clone()), now);
            return None;
        }
        if let Some(fault) = self.find_transaction_fault(partition, &restored, found) {
            self.fail(fault, now);
            return None;
        }
        let restored = restored.unwrap_or_else(|why| {
            self.notify(Notice::CheckpointIgnored(partition.clone(), why));
            Restored::default()
        });
        if self.store == Some(StoreKind::Leased) && lease.is_none() {
            let seed =
                StoredProgress::new(with_epoch(start, found), log_id, restored.exact_spans());
            return Some(StoreChange::Seed(seed));
        }

        let serial = match &query.stored {
            Some(Stored::Leased(_, progress)) => progress.saved.serial,
            _ => 0,
        };
        self.own(partition, (start, restored), (lease, serial), found);
        let is_committed = reset.is_none()
            && !is_mirror
            && !is_copied
            && found.commit.as_ref().is_some_and(|commit| commit.position.offset == start.offset);
        if is_committed && (self.store.is_none() || query.stored.is_some() && topic_id == log_id) {
            self.assume_start_committed(partition, now);
        } else if self.store.is_some()
            || is_mirror
            || is_copied
            || stored.is_none() && self.settings.start != Start::Earliest
        {
            // The store and Kafka differ, the commit is of another topic id, or a restart without a commit would start later.
            self.commit_soon(partition, now);
        }
        None
    }

    /// The start of a partition for which nothing is stored. If there is none yet, it is looked up again.
    fn choose_start(
        &mut self,
        query: &Query,
        found: &LookupResult,
        now: Instant,
    ) -> Option<Position> {
        let assigned = self.assigned.get_mut(&query.partition)?;
        let Some(chosen) = self.settings.start.choose(query.partition.partition(), found) else {
            assigned.lookup_failed(query.serial);
            self.locate_by(now + START_TIME_DELAY);
            return None;
        };
        assigned.notes.first_partitions = chosen.first_partitions;
        assigned.notes.first_topics = chosen.first_topics;
        Some(Position::at(chosen.offset))
    }

    /// Continues after the reading stopped at `read`. Returns what the store must change first, if
    /// anything.
    fn resume(
        &mut self,
        partition: &TopicPartition,
        read: Position,
        found: &LookupResult,
        now: Instant,
    ) -> Option<StoreChange> {
        let assigned = &self.assigned[partition];
        let (owner, lease) = (assigned.owner()?, assigned.lease());
        if self.is_mirror(assigned.topic_id, found)
            || is_other_cluster(assigned.topic_id, &assigned.notes, found)
        {
            // The address now leads to the mirror. The partition starts there as after a restart.
            self.end_for_reload(partition, None);
            self.locate_by(now);
            return None;
        }
        let first_parked = self.pipeline.read(owner, |it| it.reading().first_parked()).flatten();
        let diverged_at = found
            .diverged_at
            .into_iter()
            .chain(self.pipeline.read(owner, |it| it.reading().diverged_at()).flatten())
            .min();
        let found = &LookupResult { diverged_at, ..found.clone() };
        let log_start = found.log.bounds.start;
        let reset = match find_reset(read.offset, assigned.topic_id, found) {
            None | Some(Reset::Expired { .. }) => {
                let from = first_parked.unwrap_or(read.offset);
                (from < log_start).then_some(Reset::Expired { from, to: log_start })
            }
            other => other,
        };
        if reset.is_some_and(|reset| !self.accept(partition, reset, now)) {
            return None;
        }
        if let Some(change) = rewind(lease, reset, found) {
            return Some(change);
        }
        let (start, restored) = match reset {
            None | Some(Reset::Expired { .. }) => {
                // The buffered records may be the last copies, so the ownership goes on.
                self.pipeline.change(owner, |it| it.reading().expire(log_start));
                if self.report_missing(partition, owner, &found.log, now) {
                    self.note_log(partition, found).end_check();
                }
                return None;
            }
            // A transaction may be in flight, so only the group's commit can tell what is finished.
            Some(Reset::Truncated { to, .. } | Reset::Recreated { to, .. })
                if self.is_transactional() =>
            {
                self.assigned.get_mut(partition)?.truncated_at = Some(to);
                self.end_for_reload(partition, None);
                self.locate_by(now);
                return None;
            }
            Some(Reset::Truncated { to, .. }) => {
                let kept =
                    self.pipeline.snapshot(owner, SnapshotFor::whole(), &Selection::default())?;
                match kept.checkpoint.offset {
                    offset if offset < to => (
                        Position { offset, epoch: kept.epoch },
                        Restored::from(kept.checkpoint).below(to),
                    ),
                    _ => (Position::at(to), Restored::default()),
                }
            }
            Some(Reset::Recreated { to, .. }) => (Position::at(to), Restored::default()),
            Some(Reset::Compacted { .. }) => unreachable!("only reading shows that"),
        };
        mark(Mark::RewrittenUnderOwner);
        self.restart(partition, owner, true);
        self.own(partition, (start, restored), (None, 0), found);
        None
    }

    /// Applies the out-of-range policy, and returns whether to go on.
    pub(super) fn accept(
        &mut self,
        partition: &TopicPartition,
        reset: Reset,
        now: Instant,
    ) -> bool {
        match self.settings.out_of_range {
            OutOfRange::Continue => self.notify(Notice::Reset(partition.clone(), reset)),
            OutOfRange::Stop => self.fail(Fault::OutOfRange(partition.clone(), reset), now),
        }
        self.settings.out_of_range == OutOfRange::Continue
    }

    fn own(
        &mut self,
        partition: &TopicPartition,
        (start, restored): (Position, Restored),
        (lease, serial): (Option<Lease>, u64),
        found: &LookupResult,
    ) {
        let owner = self.pipeline.own(partition.clone(), with_epoch(start, found), restored);
        self.pipeline.change(owner, |it| it.reading().note_log_end(found.log.bounds.end));
        if let Some(lease) = lease {
            self.pipeline.change(owner, |it| it.use_markers(lease, serial));
        }
        let restored = (self.is_transactional())
            .then(|| self.pipeline.snapshot(owner, SnapshotFor::whole(), &Selection::default()))
            .flatten();
        let assigned = self.note_log(partition, found);
        // An earlier truncation must not cut the checkpoint of a later ownership.
        assigned.truncated_at = None;
        assigned.own(owner, lease, restored.map(|it| it.checkpoint.into()));
        assigned.committed =
            found.commit.as_ref().map(|c| c.position.offset).or(assigned.committed);
        if let Some(committed) = found.commit.as_ref().and_then(checkpoint_of).map(|it| it.notes) {
            assigned.notes.first_partitions = committed.first_partitions;
            let first_topics = found.topics.map(|it| it.after(committed.first_topics));
            assigned.notes.first_topics = first_topics.or(committed.first_topics);
        }
    }

    fn note_log(
        &mut self,
        partition: &TopicPartition,
        found: &LookupResult,
    ) -> &mut AssignedPartition {
        let assigned =
            self.assigned.get_mut(partition).expect("only an assigned partition is located");
        assigned.bounds = Some(found.log.bounds);
        assigned.is_compacted = found.log.is_compacted();
        assigned.leader_epoch = found.leader_epoch;
        assigned.topic_id = found.log.topic_id.or(assigned.topic_id);
        assigned.notes.cluster = found.cluster.or(assigned.notes.cluster);
        assigned
    }
}

/// Gives the present leader's epoch to a position that has none. Any later truncation ends that
/// epoch, so it can then be detected (KIP-320).
fn with_epoch(start: Position, found: &LookupResult) -> Position {
    Position {
        epoch: if start.epoch == NO_EPOCH { found.leader_epoch } else { start.epoch },
        ..start
    }
}

fn rewind(lease: Option<Lease>, reset: Option<Reset>, found: &LookupResult) -> Option<StoreChange> {
    Some(StoreChange::Rewind(lease?, reset?.rewind(found)?))
}

/// The reset that is needed, if offset `from` of the topic `topic_id` is no longer in the log.
pub(super) fn find_reset(
    from: i64,
    topic_id: Option<TopicId>,
    found: &LookupResult,
) -> Option<Reset> {
    let bounds = found.log.bounds;
    if differ(topic_id, found.log.topic_id) {
        Some(Reset::Recreated { from, to: bounds.start })
    } else if from < bounds.start {
        Some(Reset::Expired { from, to: bounds.start })
    } else if let Some(cut) = found.diverged_at.filter(|&cut| cut < from) {
        Some(Reset::Truncated { from, to: cut.max(bounds.start) })
    } else if from > bounds.end {
        // The truncation point is unknown, so any record may be new.
        Some(Reset::Truncated { from, to: bounds.start })
    } else {
        None
    }
}
