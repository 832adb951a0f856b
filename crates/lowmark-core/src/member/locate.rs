//! Where each ownership starts, and what follows when a position is no longer in the log. These
//! functions only decide.

use super::assigned::AssignedPartition;
use super::committer::{Committer, FirstCommit, StartKnown, whole_snapshot};
use super::messages::Fault;
use super::queries::{KEEP_NOTHING, LogState, LookupResult, Query, Reset};
use super::settings::Start;
use super::start::{ChosenStart, TopicSet};
use super::stored::{Earlier, Origin, Restorer, adopted};
use crate::pipeline::Missing;
use crate::{
    LaneFault, Lease, NO_EPOCH, Owner, Pipeline, Position, Restored, StoreChange, StoredProgress,
    Unusable,
};

/// One partition's lookup, and all else that decides what follows it.
pub(super) struct Facts<'a> {
    pub(super) query: &'a Query,
    pub(super) found: &'a LookupResult,
    pub(super) partition: &'a AssignedPartition,
    pub(super) start: Start,
    pub(super) restorer: &'a Restorer,
    pub(super) committer: Committer,
    pub(super) pipeline: &'a Pipeline,
}

/// What a lookup leads to.
#[must_use]
pub(super) struct Located {
    /// The rest counts only if the out-of-range policy accepts this.
    pub(super) reset: Option<Reset>,
    /// The start that was chosen because nothing is stored.
    pub(super) chosen: Option<ChosenStart>,
    /// Why the commit's metadata is ignored.
    pub(super) ignored: Option<Unusable>,
    pub(super) step: LocateStep,
}

pub(super) enum LocateStep {
    Own(NewOwnership),
    /// The ownership goes on, without the records that the log no longer has.
    Continue(Owner),
    /// The log was rewritten under this ownership, so another replaces it.
    Replace(Owner, NewOwnership),
    /// The store must make this change, and is then read again.
    ChangeStore(StoreChange),
    /// The ownership ends, and the partition starts as after a restart.
    Reload {
        truncated_at: Option<i64>,
    },
    /// The start time has not come, and no record has reached it.
    AwaitStartTime,
    Fail(Fault),
}

pub(super) struct NewOwnership {
    pub(super) start: Position,
    pub(super) restored: Restored,
    pub(super) first_commit: FirstCommit,
}

impl From<LocateStep> for Located {
    fn from(step: LocateStep) -> Self {
        Self { reset: None, chosen: None, ignored: None, step }
    }
}

/// Begins an ownership at a seek's target.
pub(super) fn begin_at(offset: i64, found: &LookupResult) -> Located {
    let start = with_epoch(Position::at(offset), found);
    let new = NewOwnership { start, restored: Restored::default(), first_commit: FirstCommit::Now };
    LocateStep::Own(new).into()
}

/// Begins an ownership from the store, or else from the group's commit.
pub(super) fn begin(facts: &Facts) -> Located {
    let Facts { query, found, .. } = *facts;
    let earlier = facts.restorer.read(query.stored.as_ref(), found);
    if let Some(step) = adopt_mirror(&earlier, query, found) {
        return step.into();
    }
    let reset = earlier.find_reset(found);
    if let Some(step) = rewind(query.leased().map(|(lease, _)| lease), reset, found) {
        return Located { reset, ..step.into() };
    }
    let mut chosen = None;
    let start = match reset.and_then(Reset::to).map(Position::at).or(earlier.position) {
        Some(start) => start,
        None => match choose_start(facts.start, query.partition.partition(), found) {
            Some(start) => Position::at(chosen.insert(start).offset),
            None => return LocateStep::AwaitStartTime.into(),
        },
    };
    let start = with_epoch(start, found);
    let first_commit = first_commit(facts, &earlier, reset, start);
    let restored = match (reset.and_then(Reset::rewritten_from), facts.partition.truncated_at()) {
        (Some(_), _) => Ok(Restored::default()),
        // Otherwise the ownership would skip to the same lost offset as the last one, and end in the same way.
        (None, Some(end)) => earlier.restored.map(|restored| restored.below(end)),
        (None, None) => earlier.restored,
    };
    if let Some(fault) = find_start_fault(facts, start, &restored) {
        return Located { reset, chosen, ignored: None, step: LocateStep::Fail(fault) };
    }
    let ignored = restored.as_ref().err().copied();
    let restored = restored.unwrap_or_default();
    let step = if facts.committer.needs_seed(query) {
        let seed = StoredProgress::new(start, found.log.topic_id, restored.exact_spans());
        LocateStep::ChangeStore(StoreChange::Seed(seed))
    } else {
        LocateStep::Own(NewOwnership { start, restored, first_commit })
    };
    Located { reset, chosen, ignored, step }
}

/// What must happen before progress in a topic can be used in its mirror.
fn adopt_mirror(earlier: &Earlier, query: &Query, found: &LookupResult) -> Option<LocateStep> {
    let reached = earlier.end().filter(|_| earlier.origin == Origin::MirroredTopic)?;
    let log_end = found.log.bounds.end;
    if reached > log_end {
        return Some(LocateStep::Fail(Fault::MirrorBehind(
            query.partition.clone(),
            log_end,
            reached,
        )));
    }
    let (lease, progress) = query.leased()?;
    Some(LocateStep::ChangeStore(StoreChange::Adopt(lease, adopted(progress.clone(), found))))
}

fn find_start_fault(
    facts: &Facts,
    start: Position,
    restored: &Result<Restored, Unusable>,
) -> Option<Fault> {
    let Facts { query, restorer, .. } = *facts;
    if query.leased().is_some_and(|(_, progress)| restorer.has_other_lanes(progress, start)) {
        return Some(Fault::StoredUnderOtherLanes(query.partition.clone()));
    }
    facts.committer.find_start_fault(&query.partition, restored, restorer.order())
}

fn first_commit(
    facts: &Facts,
    earlier: &Earlier,
    reset: Option<Reset>,
    start: Position,
) -> FirstCommit {
    let Facts { query, found, .. } = *facts;
    let is_from_here = earlier.origin == Origin::Here;
    let is_committed = found.commit.as_ref().is_some_and(|it| it.position.offset == start.offset);
    facts.committer.first_commit(StartKnown {
        to_group: is_committed && is_from_here && reset.is_none(),
        to_store: query.stored.is_some() && earlier.topic_id == found.log.topic_id,
        to_next_owner: is_from_here
            && (earlier.position.is_some() || facts.start == Start::Earliest),
    })
}

/// The start of a partition for which nothing is stored. It is `None` while the start time has not
/// come, and no record has reached it.
fn choose_start(start: Start, partition: i32, found: &LookupResult) -> Option<ChosenStart> {
    let log = found.log.bounds;
    let at = |offset| ChosenStart { offset, first_partitions: 0, first_topics: None };
    let Some(facts) = found.start.filter(|_| start != Start::Earliest) else {
        return (start == Start::Earliest).then_some(at(log.start));
    };
    let end = facts.readable_end.max(log.start);
    match (start, facts.at_time) {
        (Start::At(_), None) if facts.is_early => None,
        (Start::At(_), at_time) => Some(at(at_time.unwrap_or(end))),
        (_, at_time) => {
            let first_new = facts.first_new.or(facts.is_new_topic.then_some(0));
            let first_partitions = first_new.unwrap_or(facts.partitions);
            if first_new.is_some_and(|first| first <= partition) {
                let first_topics = found.topics.map(TopicSet::without_topics);
                return Some(ChosenStart { offset: log.start, first_partitions, first_topics });
            }
            let offset = at_time.map_or(end, |at| at.min(end));
            Some(ChosenStart { offset, first_partitions, first_topics: found.topics })
        }
    }
}

/// Continues an ownership whose reading has stopped at `read`. It is `None` if that has ended.
#[must_use]
pub(super) fn resume(facts: &Facts, read: Position) -> Option<Located> {
    let Facts { found, partition, pipeline, .. } = *facts;
    let owner = partition.owner()?;
    if facts.restorer.has_moved(partition.topic_id(), &partition.notes(), found) {
        return Some(LocateStep::Reload { truncated_at: None }.into());
    }
    let seen = pipeline.read(owner, |it| it.reading().diverged_at()).flatten();
    let diverged_at = found.diverged_at.into_iter().chain(seen).min();
    let reset = found.log.find_reset(read.offset, partition.topic_id(), diverged_at);
    let Some(to) = reset.and_then(Reset::rewritten_from) else {
        let from = partition.first_parked(pipeline).unwrap_or(read.offset);
        let to = found.log.bounds.start;
        // The buffered records may be the last copies, so the ownership goes on.
        let reset = (from < to).then_some(Reset::Expired { from, to });
        return Some(Located { reset, ..LocateStep::Continue(owner).into() });
    };
    let step = if let Some(step) = rewind(partition.lease(), reset, found) {
        step
    } else if facts.committer.outlives_ownership() {
        LocateStep::Reload { truncated_at: Some(to) }
    } else {
        let mut start = Position::at(to);
        let mut restored = Restored::default();
        if let Some(Reset::Truncated { .. }) = reset {
            let kept = whole_snapshot(owner, pipeline)?;
            if kept.checkpoint.offset < to {
                start = Position { offset: kept.checkpoint.offset, epoch: kept.epoch };
                restored = Restored::from(kept.checkpoint).below(to);
            }
        }
        let start = with_epoch(start, found);
        LocateStep::Replace(
            owner,
            NewOwnership { start, restored, first_commit: FirstCommit::Later },
        )
    };
    Some(Located { reset, ..step.into() })
}

/// What is lost, if anything, when reading has passed unfinished records of a parked lane without finding
/// them. A lookup has ruled out retention and truncation.
pub(super) fn find_loss(
    missing: Missing,
    has_own_lanes: bool,
    log: &LogState,
) -> Result<Option<Reset>, LaneFault> {
    let Missing { from, records, tombstones, has_newest, is_whole_entry } = missing;
    // If the topic's settings are unknown, stopping is the safe answer to records that `lane_by` has lost.
    if has_own_lanes && records > 0 && !log.is_compacted() {
        return Err(LaneFault::Changed(records, from));
    }
    // A record that a newer one of its key has replaced is no loss. A lane that `lane_by` gives can have
    // many keys.
    let lost = if is_whole_entry {
        1
    } else if has_newest || has_own_lanes {
        tombstones
    } else {
        0
    };
    Ok((lost > 0).then_some(Reset::Compacted { from, records: lost }))
}

/// Gives the present leader's epoch to a position that has none. Any later truncation ends that
/// epoch, so it can then be detected (KIP-320).
fn with_epoch(start: Position, found: &LookupResult) -> Position {
    if start.epoch == NO_EPOCH { Position { epoch: found.leader_epoch, ..start } } else { start }
}

/// Makes a store with leases forget the offsets that other records now have.
fn rewind(lease: Option<Lease>, reset: Option<Reset>, found: &LookupResult) -> Option<LocateStep> {
    let rewind = match reset? {
        Reset::Expired { .. } | Reset::Compacted { .. } => return None,
        Reset::Truncated { to, .. } => found.rewind(to, to),
        Reset::Recreated { to, .. } => found.rewind(to, KEEP_NOTHING),
    };
    Some(LocateStep::ChangeStore(StoreChange::Rewind(lease?, rewind)))
}
