//! The state of one assigned partition.
//!
//! ```text
//! assigned ─► Locating ─► Located ─► Fetching ─►  Checking
//!                ▲           ▲                       │
//!                │           └───────────────────────┘ the position is checked, or reset
//!                └── from any state but Lost, when the store must be read again
//!
//! Any state becomes Lost when another member may have the partition.
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::commit_state::CommitState;
use super::queries::{Compaction, LogState, LookupResult, differ};
use super::start::ChosenStart;
use crate::fetch::{Fetch, Next, Read};
use crate::marks::{Mark, mark};
use crate::{
    Backoff, Lease, LogBounds, NO_EPOCH, Notes, Owner, Pipeline, Position, Progress, StoreChange,
    TopicId, TopicPartition,
};

/// The wait before a batch that could not be decoded is fetched again.
const UNREADABLE_RETRY: Duration = Duration::from_secs(10);
/// The wait before a reload. It grows while reloads follow each other, so that two consumers that
/// keep taking a partition from each other still get work done.
const RELOAD: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(4) };
/// After this long without a reload, the wait starts from the beginning.
const RELOAD_RESET: Duration = Duration::from_secs(10);

/// An assigned partition. Each reset of its position gives it a new [`Ownership`].
pub(super) struct AssignedPartition {
    phase: Phase,
    topic_id: Option<TopicId>,
    bounds: Option<LogBounds>,
    /// The epoch of the leader whose log the position was last checked against.
    leader_epoch: i32,
    /// The group's committed offset.
    committed: Option<i64>,
    /// What its checkpoints say of the cluster, and of where the group began.
    notes: Notes,
    /// See [`Compaction::On`]. The last description has it only if lanes were parked.
    tombstones_from: Option<i64>,
    /// Whether the last lookup has found its log compacted. It is known before any lane is parked.
    is_compacted: bool,
    /// Where the log was truncated, until the next ownership has dropped its checkpoint from there on.
    truncated_at: Option<i64>,
    /// The finished offsets that the last checkpoint had no room for.
    cut_offsets: u64,
    /// When the partition was last loaded from the store again.
    reloaded_at: Option<Instant>,
    /// How many times in a row that has happened.
    reloads: u32,
}

enum Phase {
    /// Its position is unknown. The store must make the change, if any, before it is read.
    Locating(LookupState, Option<StoreChange>),
    /// Its position is known, and the fetcher has not been given it.
    Located(Ownership),
    /// The fetcher reads it.
    Fetching(Ownership),
    /// The log may not continue at its read position. Its records run, and no more are read.
    Checking(LookupState, Ownership),
    /// Another member may have it, so nothing is looked up, read or committed for it.
    Lost(Option<Ownership>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LookupState {
    Wanted,
    /// Only the answer with this serial counts.
    Asked(u64),
}

/// What lasts for one ownership, besides its records.
struct Ownership {
    owner: Owner,
    commits: CommitState,
    /// Whether reading has come to the end of a bounded run, and has dropped the records past it.
    is_at_end: bool,
    unreadable: Option<Unreadable>,
}

/// A batch that a fetch cannot decode. That fetch waits there.
struct Unreadable {
    why: Arc<str>,
    is_second_fetch: bool,
    /// When it is fetched again, because the damage may be one reply's or one replica's.
    retry_at: Instant,
}

/// # Its phase and its ownership
impl AssignedPartition {
    pub(super) fn new() -> Self {
        Self {
            phase: Phase::Locating(LookupState::Wanted, None),
            topic_id: None,
            bounds: None,
            leader_epoch: NO_EPOCH,
            committed: None,
            notes: Notes::default(),
            tombstones_from: None,
            is_compacted: false,
            truncated_at: None,
            cut_offsets: 0,
            reloaded_at: None,
            reloads: 0,
        }
    }

    fn ownership(&self) -> Option<&Ownership> {
        use Phase::*;
        match &self.phase {
            Locating(..) | Lost(None) => None,
            Located(it) | Fetching(it) | Checking(_, it) | Lost(Some(it)) => Some(it),
        }
    }

    fn ownership_mut(&mut self) -> Option<&mut Ownership> {
        use Phase::*;
        match &mut self.phase {
            Locating(..) | Lost(None) => None,
            Located(it) | Fetching(it) | Checking(_, it) | Lost(Some(it)) => Some(it),
        }
    }

    /// Leaves the partition lost, until the caller gives it its next phase.
    fn take_ownership(&mut self) -> Option<Ownership> {
        use Phase::*;
        match std::mem::replace(&mut self.phase, Lost(None)) {
            Locating(..) | Lost(None) => None,
            Located(it) | Fetching(it) | Checking(_, it) | Lost(Some(it)) => Some(it),
        }
    }

    /// Takes the ownership to another phase.
    fn enter(&mut self, phase: impl FnOnce(Ownership) -> Phase) {
        self.phase = phase(self.take_ownership().expect("the phase has an ownership"));
    }

    pub(super) fn owner(&self) -> Option<Owner> {
        Some(self.ownership()?.owner)
    }

    /// The ownership, unless the partition is lost.
    pub(super) fn kept_owner(&self) -> Option<Owner> {
        self.owner().filter(|_| !self.is_lost())
    }

    pub(super) fn progress(&self, pipeline: &Pipeline) -> Option<Progress> {
        pipeline.progress(self.owner()?)
    }

    /// The first offset that a parked lane has to read again.
    pub(super) fn first_parked(&self, pipeline: &Pipeline) -> Option<i64> {
        pipeline.read(self.owner()?, |it| it.reading().first_parked())?
    }

    pub(super) fn commits(&self) -> Option<&CommitState> {
        Some(&self.ownership()?.commits)
    }

    pub(super) fn commits_mut(&mut self) -> Option<&mut CommitState> {
        Some(&mut self.ownership_mut()?.commits)
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        self.commits()?.lease()
    }

    pub(super) fn store_change(&self) -> Option<&StoreChange> {
        if let Phase::Locating(_, change) = &self.phase { change.as_ref() } else { None }
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.phase, Phase::Lost(_))
    }

    pub(super) fn is_checking(&self) -> bool {
        matches!(self.phase, Phase::Checking(..))
    }

    pub(super) fn is_fetching(&self) -> bool {
        matches!(self.phase, Phase::Fetching(_))
    }

    fn lookup(&self) -> Option<LookupState> {
        let (Phase::Locating(lookup, _) | Phase::Checking(lookup, _)) = self.phase else {
            return None;
        };
        Some(lookup)
    }

    fn set_lookup(&mut self, state: LookupState) {
        if let Phase::Locating(lookup, _) | Phase::Checking(lookup, _) = &mut self.phase {
            *lookup = state;
        }
    }

    pub(super) fn wants_lookup(&self) -> bool {
        self.lookup() == Some(LookupState::Wanted)
    }

    /// Whether it waits for the answer to the lookup with this serial.
    pub(super) fn awaits(&self, serial: u64) -> bool {
        self.lookup() == Some(LookupState::Asked(serial))
    }

    pub(super) fn set_asked(&mut self, serial: u64) {
        self.set_lookup(LookupState::Asked(serial));
    }

    /// The lookup that it awaited has given no position, so it wants another.
    pub(super) fn set_unanswered(&mut self) {
        self.set_lookup(LookupState::Wanted);
    }

    /// A lookup has begun a new ownership.
    pub(super) fn own(&mut self, owner: Owner, commits: CommitState, found: &LookupResult) {
        debug_assert!(self.lookup().is_some());
        self.phase =
            Phase::Located(Ownership { owner, commits, is_at_end: false, unreadable: None });
        self.note_lookup(found);
        // An earlier truncation must not cut the checkpoint of a later ownership.
        self.truncated_at = None;
        self.committed = found.commit.as_ref().map(|it| it.position.offset).or(self.committed);
        if let Some(committed) = found.checkpoint().map(|it| it.notes) {
            self.notes.first_partitions = committed.first_partitions;
            let first_topics = found.topics.map(|it| it.after(committed.first_topics));
            self.notes.first_topics = first_topics.or(committed.first_topics);
        }
    }

    /// Returns the ownership to fetch for, if the fetcher has not been given its position.
    #[must_use]
    pub(super) fn start_fetching(&mut self) -> Option<Owner> {
        let Phase::Located(Ownership { owner, .. }) = self.phase else { return None };
        self.enter(Phase::Fetching);
        Some(owner)
    }

    /// Stops the reading until a lookup has checked the read position. Returns the ownership, if that
    /// lookup is newly wanted.
    #[must_use]
    pub(super) fn begin_check(&mut self) -> Option<Owner> {
        let (Phase::Located(_) | Phase::Fetching(_)) = self.phase else { return None };
        self.enter(|ownership| Phase::Checking(LookupState::Wanted, ownership));
        self.owner()
    }

    /// A lookup has found that the ownership can go on. The fetch starts again from the read position.
    pub(super) fn end_check(&mut self, found: &LookupResult) {
        self.note_lookup(found);
        if self.is_checking() {
            self.enter(|ownership| Phase::Located(Ownership { is_at_end: false, ..ownership }));
        }
    }

    /// Ends the ownership, and returns it. Unless the partition is lost, the store is then read again.
    #[must_use]
    pub(super) fn end_ownership(&mut self, change: Option<StoreChange>) -> Option<Owner> {
        let is_lost = self.is_lost();
        let ended = self.take_ownership();
        if !is_lost {
            self.phase = Phase::Locating(LookupState::Wanted, change);
        }
        Some(ended?.owner)
    }

    pub(super) fn lose(&mut self) {
        self.phase = Phase::Lost(self.take_ownership());
    }

    /// Counts a reload from the store, and returns the wait before it.
    #[must_use]
    pub(super) fn count_reload(&mut self, now: Instant) -> Duration {
        let is_in_a_row = self.reloaded_at.replace(now).is_some_and(|at| now < at + RELOAD_RESET);
        self.reloads = if is_in_a_row { self.reloads.saturating_add(1) } else { 1 };
        RELOAD.delay(self.reloads, 0.0)
    }

    pub(super) fn verify(&self, name: &TopicPartition, pipeline: &Pipeline) {
        let Some(Ownership { owner, commits, .. }) = self.ownership() else { return };
        commits.verify();
        assert_eq!(
            pipeline.partition(*owner).as_ref(),
            Some(name),
            "the pipeline lacks the ownership"
        );
        assert!(self.bounds.is_some(), "{name} is owned without a lookup");
        assert!(self.truncated_at.is_none(), "an old truncation would cut a later checkpoint");
    }
}

/// # Its log and its commits
impl AssignedPartition {
    pub(super) fn topic_id(&self) -> Option<TopicId> {
        self.topic_id
    }

    pub(super) fn notes(&self) -> Notes {
        self.notes
    }

    pub(super) fn committed(&self) -> Option<i64> {
        self.committed
    }

    pub(super) fn cut_offsets(&self) -> u64 {
        self.cut_offsets
    }

    pub(super) fn truncated_at(&self) -> Option<i64> {
        self.truncated_at
    }

    /// The log's offsets. While lanes are parked, a compacted log starts where tombstones are safe.
    pub(super) fn safe_bounds(&self) -> Option<LogBounds> {
        let log = self.bounds?;
        Some(LogBounds { start: log.start.max(self.tombstones_from.unwrap_or(0)), ..log })
    }

    pub(super) fn note_committed(&mut self, offset: i64) {
        self.committed = Some(offset);
    }

    pub(super) fn note_cut_offsets(&mut self, offsets: u64) {
        self.cut_offsets = offsets;
    }

    pub(super) fn note_truncation(&mut self, offset: i64) {
        self.truncated_at = Some(offset);
    }

    pub(super) fn note_start(&mut self, chosen: ChosenStart) {
        self.notes.first_partitions = chosen.first_partitions;
        self.notes.first_topics = chosen.first_topics;
    }

    fn note_lookup(&mut self, found: &LookupResult) {
        self.bounds = Some(found.log.bounds);
        self.is_compacted = found.log.is_compacted();
        self.leader_epoch = found.leader_epoch;
        self.topic_id = found.log.topic_id.or(self.topic_id);
        self.notes.cluster = found.cluster.or(self.notes.cluster);
    }

    pub(super) fn note_description(&mut self, log: &LogState) {
        self.bounds = Some(log.bounds);
        self.topic_id = self.topic_id.or(log.topic_id);
        self.tombstones_from = match log.compaction {
            Some(Compaction::On { tombstones_from }) => Some(tombstones_from),
            Some(Compaction::Off) | None => None,
        };
    }

    /// Whether a description of the log gives reason to check the read position.
    pub(super) fn needs_check(&self, log: &LogState, pipeline: &Pipeline, now: Instant) -> bool {
        let Some(Ownership { unreadable, .. }) = self.ownership() else { return false };
        let offsets = log.bounds.start..log.bounds.end;
        // A parked lane may not be read for days, and its loss must not wait for that. After a
        // truncation, the second fetch waits at the log's end, and the first may have no room.
        self.first_parked(pipeline).is_some_and(|offset| !offsets.contains(&offset))
            || differ(self.topic_id, log.topic_id)
            || unreadable.as_ref().is_some_and(|it| it.retry_at <= now)
    }
}

/// # Its reading
impl AssignedPartition {
    pub(super) fn fetch(&self, partition: TopicPartition, owner: Owner, from: Position) -> Fetch {
        Fetch { owner, partition, from, leader_epoch: self.leader_epoch, topic_id: self.topic_id }
    }

    /// The epoch of the last leader whose log is known to have had the read position.
    pub(super) fn last_leader_epoch(&self, pipeline: &Pipeline) -> i32 {
        self.progress(pipeline).map_or(NO_EPOCH, |it| it.read.epoch).max(self.leader_epoch)
    }

    /// The log's end, if reading may skip restored spans. A compacted log is read through, because only
    /// a tombstone that was seen can be missed later.
    pub(super) fn may_skip_below(&self) -> Option<i64> {
        Some(self.bounds.filter(|_| self.is_fetching() && !self.is_compacted)?.end)
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.ownership().is_some_and(|it| it.is_at_end)
    }

    /// The fetcher has delivered a record past the end of a bounded run, which was dropped.
    pub(super) fn stop_at_end(&mut self, owner: Owner) {
        if let Some(ownership) = self.ownership_mut().filter(|it| it.owner == owner) {
            ownership.is_at_end = true;
        }
    }

    /// Why a batch cannot be decoded, if reading waits at one.
    pub(super) fn why_unreadable(&self) -> Option<Arc<str>> {
        Some(self.ownership()?.unreadable.as_ref()?.why.clone())
    }

    /// Notes whether a fetch has come to a batch that it cannot decode, or has passed that.
    pub(super) fn note_readability(&mut self, fetch: Owner, read: &Read, now: Instant) {
        let Some(ownership) = self.ownership_mut() else { return };
        let is_second_fetch = fetch != ownership.owner;
        if let Next::Unreadable(why) = &read.next {
            mark(Mark::Unreadable);
            let (why, retry_at) = (why.as_str().into(), now + UNREADABLE_RETRY);
            ownership.unreadable = Some(Unreadable { why, is_second_fetch, retry_at });
        } else if !read.slabs.is_empty() || matches!(read.next, Next::End(_)) {
            ownership.unreadable.take_if(|it| it.is_second_fetch == is_second_fetch);
        }
    }
}
