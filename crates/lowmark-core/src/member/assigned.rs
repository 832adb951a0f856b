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
use std::time::Instant;

use super::Commit;
use crate::{
    Checkpoint, Lease, LogBounds, NO_EPOCH, Notes, Owner, Pipeline, Progress, StoreChange, TopicId,
};

/// An assigned partition. Each reset of its position gives it a new [`Ownership`].
pub(super) struct AssignedPartition {
    state: Phase,
    pub(super) topic_id: Option<TopicId>,
    pub(super) bounds: Option<LogBounds>,
    /// The epoch of the leader whose log the position was last checked against.
    pub(super) leader_epoch: i32,
    /// The group's committed offset.
    pub(super) committed: Option<i64>,
    /// What its checkpoints say of the cluster, and of where the group began.
    pub(super) notes: Notes,
    /// See [`Compaction::On`](super::Compaction::On). It is known while lanes are parked.
    pub(super) tombstones_from: Option<i64>,
    /// Whether a lookup has found its log compacted.
    pub(super) is_compacted: bool,
    /// Where the log was truncated, until the next ownership has dropped its checkpoint from there on.
    pub(super) truncated_at: Option<i64>,
    /// The finished offsets that the last checkpoint had no room for.
    pub(super) cut_offsets: u64,
    /// When the partition was last loaded from the store again, and how many times in a row.
    pub(super) reloads: Option<(Instant, u32)>,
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
pub(super) struct Ownership {
    pub(super) owner: Owner,
    pub(super) lease: Option<Lease>,
    /// The last commit that the broker is known to have, and since when.
    pub(super) acknowledged: Option<(Commit, Instant)>,
    /// With transactions, what was finished when it began.
    pub(super) restored: Option<Arc<Checkpoint>>,
    /// A commit to send without waiting for the timer: one that failed, or a chosen start position.
    /// It is sent as it is, so that under manual commits nothing newer is committed unasked.
    pub(super) unsent: Option<Commit>,
    /// Whether the broker refused the last commit because the partition does not exist.
    pub(super) is_deleted: bool,
    /// Whether reading has come to the end of a bounded run, and has dropped the records past it.
    pub(super) is_at_end: bool,
    pub(super) unreadable: Option<Unreadable>,
}

/// A batch that a fetch cannot decode. That fetch waits there.
pub(super) struct Unreadable {
    pub(super) why: Arc<str>,
    pub(super) is_catch_up: bool,
    /// When it is fetched again, because the damage may be one reply's or one replica's.
    pub(super) retry_at: Instant,
}

impl Ownership {
    /// With transactions, all that the next one must claim again.
    pub(super) fn committed_claims(&self) -> Option<&Checkpoint> {
        let last = self.acknowledged.as_ref().map(|(commit, _)| &commit.checkpoint);
        last.or(self.restored.as_ref()).map(|checkpoint| &**checkpoint)
    }

    pub(super) fn has_acknowledged(&self, commit: &Commit) -> bool {
        self.acknowledged.as_ref().is_some_and(|(last, _)| is_same(last, commit))
    }

    /// Whether this very commit was refused because the partition does not exist. A newer one must
    /// still be tried: the client gives one partition's error to its whole topic.
    pub(super) fn is_deleted_at(&self, commit: &Commit) -> bool {
        self.is_deleted && self.unsent.as_ref().is_some_and(|last| is_same(last, commit))
    }
}

fn is_same(a: &Commit, b: &Commit) -> bool {
    (a.epoch, &a.checkpoint) == (b.epoch, &b.checkpoint)
}

impl AssignedPartition {
    pub(super) fn new() -> Self {
        let state = Phase::Locating(LookupState::Wanted, None);
        Self {
            state,
            topic_id: None,
            bounds: None,
            leader_epoch: NO_EPOCH,
            committed: None,
            notes: Notes::default(),
            tombstones_from: None,
            is_compacted: false,
            truncated_at: None,
            cut_offsets: 0,
            reloads: None,
        }
    }

    pub(super) fn ownership(&self) -> Option<&Ownership> {
        use Phase::*;
        match &self.state {
            Locating(..) | Lost(None) => None,
            Located(it) | Fetching(it) | Checking(_, it) | Lost(Some(it)) => Some(it),
        }
    }

    pub(super) fn ownership_mut(&mut self) -> Option<&mut Ownership> {
        use Phase::*;
        match &mut self.state {
            Locating(..) | Lost(None) => None,
            Located(it) | Fetching(it) | Checking(_, it) | Lost(Some(it)) => Some(it),
        }
    }

    pub(super) fn owner(&self) -> Option<Owner> {
        Some(self.ownership()?.owner)
    }

    pub(super) fn progress(&self, pipeline: &Pipeline) -> Option<Progress> {
        pipeline.progress(self.owner()?)
    }

    pub(super) fn topic_id(&self) -> Option<TopicId> {
        self.topic_id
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
        Some(self.unreadable()?.why.clone())
    }

    pub(super) fn unreadable(&self) -> Option<&Unreadable> {
        self.ownership()?.unreadable.as_ref()
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        self.ownership()?.lease
    }

    pub(super) fn store_change(&self) -> Option<&StoreChange> {
        match &self.state {
            Phase::Locating(_, change) => change.as_ref(),
            _ => None,
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state, Phase::Lost(_))
    }

    pub(super) fn is_checking(&self) -> bool {
        matches!(self.state, Phase::Checking(..))
    }

    pub(super) fn is_fetching(&self) -> bool {
        matches!(self.state, Phase::Fetching(_))
    }

    /// Whether it waits for the answer to the lookup with this serial.
    pub(super) fn awaits(&self, serial: u64) -> bool {
        matches!(self.state, Phase::Locating(lookup, _) | Phase::Checking(lookup, _)
            if lookup == LookupState::Asked(serial))
    }

    pub(super) fn wants_lookup(&self) -> bool {
        matches!(self.state, Phase::Locating(LookupState::Wanted, _))
    }

    /// Marks a wanted lookup as asked. Returns whether one was wanted.
    pub(super) fn ask(&mut self, serial: u64) -> bool {
        self.replace_lookup(LookupState::Wanted, LookupState::Asked(serial))
    }

    /// The lookup with this serial failed, and is wanted again.
    pub(super) fn lookup_failed(&mut self, serial: u64) {
        self.replace_lookup(LookupState::Asked(serial), LookupState::Wanted);
    }

    /// A lookup has begun a new ownership.
    pub(super) fn own(
        &mut self,
        owner: Owner,
        lease: Option<Lease>,
        restored: Option<Arc<Checkpoint>>,
    ) {
        debug_assert!(matches!(self.state, Phase::Locating(..) | Phase::Checking(..)));
        self.state = Phase::Located(Ownership {
            owner,
            lease,
            acknowledged: None,
            restored,
            unsent: None,
            is_deleted: false,
            is_at_end: false,
            unreadable: None,
        });
    }

    /// A lookup has found that the ownership can go on.
    pub(super) fn end_check(&mut self) {
        self.state = match self.take_state() {
            // The fetch starts again from the read position.
            Phase::Checking(_, it) => Phase::Located(Ownership { is_at_end: false, ..it }),
            other => other,
        };
    }

    /// Returns the ownership to fetch for, if the fetcher has not been given its position.
    pub(super) fn start_fetching(&mut self) -> Option<Owner> {
        let (state, owner) = match self.take_state() {
            Phase::Located(it @ Ownership { owner, .. }) => (Phase::Fetching(it), Some(owner)),
            other => (other, None),
        };
        self.state = state;
        owner
    }

    /// Stops the reading until a lookup has checked the read position. Returns whether that lookup
    /// is newly wanted.
    pub(super) fn begin_check(&mut self) -> bool {
        let (state, is_new) = match self.take_state() {
            Phase::Located(it) | Phase::Fetching(it) => {
                (Phase::Checking(LookupState::Wanted, it), true)
            }
            other => (other, false),
        };
        self.state = state;
        is_new
    }

    /// Ends the ownership, and returns it. Unless the claim is lost, the store is then read again.
    pub(super) fn reload(&mut self, change: Option<StoreChange>) -> Option<Owner> {
        let owner = self.owner();
        self.state = match self.state {
            Phase::Lost(_) => Phase::Lost(None),
            _ => Phase::Locating(LookupState::Wanted, change),
        };
        owner
    }

    pub(super) fn lose(&mut self) {
        use Phase::*;
        self.state = Lost(match self.take_state() {
            Locating(..) => None,
            Located(it) | Fetching(it) | Checking(_, it) => Some(it),
            Lost(ownership) => ownership,
        });
    }

    fn replace_lookup(&mut self, from: LookupState, to: LookupState) -> bool {
        let (Phase::Locating(lookup, _) | Phase::Checking(lookup, _)) = &mut self.state else {
            return false;
        };
        let matches = *lookup == from;
        if matches {
            *lookup = to;
        }
        matches
    }

    fn take_state(&mut self) -> Phase {
        std::mem::replace(&mut self.state, Phase::Lost(None))
    }
}
