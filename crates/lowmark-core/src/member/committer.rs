//! All that depends on where progress is kept. No other part of the member tells the four ways apart.

use std::sync::Arc;

use super::assigned::AssignedPartition;
use super::commit_state::CommitState;
use super::messages::{Commit, Destination, Fault};
use super::queries::Query;
use super::writes::Writes;
use crate::checkpoint_growth::growth_limit;
use crate::pipeline::{Selection, Snapshot, SnapshotFor};
use crate::{
    Notes, Order, OutputMode, Owner, Pipeline, Restored, StoreKind, TopicPartition, Unusable,
};

/// How a member commits.
#[derive(Clone, Copy)]
pub(super) struct Committer(Kind);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Group,
    Store,
    LeasedStore,
    /// To the group, in the transaction that has the outputs.
    Transaction,
}

/// Where a new ownership's start position is known already.
pub(super) struct StartKnown {
    pub(super) to_group: bool,
    pub(super) to_store: bool,
    /// Whether the next owner would come to the same start without a commit.
    pub(super) to_next_owner: bool,
}

/// When a new ownership's start position is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FirstCommit {
    /// Every destination has it.
    Done,
    Now,
    /// With the first progress.
    Later,
}

impl Committer {
    pub(super) const GROUP: Self = Self(Kind::Group);

    pub(super) fn with_store(store: StoreKind) -> Self {
        match store {
            StoreKind::Plain => Self(Kind::Store),
            StoreKind::Leased => Self(Kind::LeasedStore),
        }
    }

    /// The builder refuses exactly-once outputs beside a store.
    pub(super) fn with_outputs(self, mode: OutputMode) -> Self {
        if mode == OutputMode::ExactlyOnce { Self(Kind::Transaction) } else { self }
    }

    fn has_store(self) -> bool {
        matches!(self.0, Kind::Store | Kind::LeasedStore)
    }

    /// The places that a commit is sent to in turn. It counts once all have taken it.
    pub(super) fn destinations(self) -> &'static [Destination] {
        match self.0 {
            Kind::Group => &[Destination::Group],
            // The store comes first, so that the group's offsets are never ahead of the store's.
            Kind::Store | Kind::LeasedStore => &[Destination::Store, Destination::Group],
            Kind::Transaction => &[],
        }
    }

    /// The writes that carry the commits, if those have no destination of their own.
    pub(super) fn carrier(self, writes: Option<&mut Writes>) -> Option<&mut Writes> {
        writes.filter(|_| self.0 == Kind::Transaction)
    }

    /// Whether a commit in flight can change where a partition starts after its ownership has ended.
    /// Only the group's commit can then tell what is finished.
    pub(super) fn outlives_ownership(self) -> bool {
        self.0 == Kind::Transaction
    }

    /// Whether the store must be given a row for the partition before an ownership can begin.
    pub(super) fn needs_seed(self, query: &Query) -> bool {
        self.0 == Kind::LeasedStore && query.leased().is_none()
    }

    /// Whether the next owner would start at or after the start of the partition's ownership. A store
    /// with leases has that position before the ownership begins.
    pub(super) fn has_kept_start(self, partition: &AssignedPartition) -> bool {
        self.0 == Kind::LeasedStore
            || partition.commits().is_some_and(CommitState::has_any_acknowledged)
    }

    pub(super) fn first_commit(self, known: StartKnown) -> FirstCommit {
        if known.to_group && (known.to_store || !self.has_store()) {
            FirstCommit::Done
        } else if self.has_store() || !known.to_next_owner {
            FirstCommit::Now
        } else {
            FirstCommit::Later
        }
    }

    /// Why exactly-once outputs cannot start from what was restored. Other metadata that cannot be
    /// used means that the offset was set from outside, or the log was truncated. That is reported.
    pub(super) fn find_start_fault(
        self,
        partition: &TopicPartition,
        restored: &Result<Restored, Unusable>,
        order: Order,
    ) -> Option<Fault> {
        let why = match restored {
            _ if self.0 != Kind::Transaction => return None,
            Ok(it) if !it.lanes.is_empty() && order != Order::Key => Unusable::NeedsKeyOrder,
            Err(
                why @ (Unusable::UnknownVersion
                | Unusable::Damaged
                | Unusable::LooserOrder
                | Unusable::OtherLanes),
            ) => *why,
            _ => return None,
        };
        Some(Fault::CheckpointNeeded(partition.clone(), why))
    }

    /// Prepares the commits of an ownership that has just begun from this query.
    pub(super) fn begin(self, owner: Owner, query: &Query, pipeline: &Pipeline) -> CommitState {
        if let Some((lease, progress)) = query.leased() {
            pipeline.change(owner, |it| it.use_markers(lease, progress.saved.serial));
            CommitState::leased(lease)
        } else if self.0 == Kind::Transaction
            && let Some(all) = whole_snapshot(owner, pipeline)
        {
            CommitState::restored_from(all.checkpoint)
        } else {
            CommitState::default()
        }
    }

    /// A partition's progress now, unless it has no position or is lost. For a transaction it also
    /// claims the selected records, and those that it has no room for are taken out of the selection.
    pub(super) fn snapshot(
        self,
        name: &TopicPartition,
        partition: &AssignedPartition,
        pipeline: &Pipeline,
        limit: usize,
        selection: &mut Selection,
    ) -> Option<Commit> {
        let (owner, state) = (partition.kept_owner()?, partition.commits()?);
        let lane_name = pipeline.limits().lanes.name;
        let notes = Notes { has_store: self.has_store(), lane_name, ..partition.notes() };
        let purpose = SnapshotFor { topic_id: partition.topic_id(), notes, limit };
        let snapshot = if self.0 == Kind::Transaction {
            let purpose = SnapshotFor { limit: growth_limit(limit), ..purpose };
            let all = pipeline.snapshot(owner, purpose, selection)?;
            let (checkpoint, cut_at) = all.checkpoint.grown_from(state.claimed()?, limit);
            selection.cut(cut_at);
            Snapshot { checkpoint, ..all }
        } else {
            pipeline.snapshot(owner, purpose, selection)?
        };
        Some(Commit {
            partition: name.clone(),
            epoch: snapshot.epoch,
            checkpoint: Arc::new(snapshot.checkpoint),
            lease: state.lease(),
            serial: snapshot.serial,
            covered: snapshot.covered,
            finished_offsets: snapshot.finished_offsets,
        })
    }

    pub(super) fn verify(self, state: &CommitState) {
        assert_eq!(state.lease().is_some(), self.0 == Kind::LeasedStore, "a lease needs its store");
        assert!(self.0 != Kind::Transaction || state.claimed().is_some(), "claims are forgotten");
    }
}

/// All that an ownership has finished, however long a checkpoint that makes.
pub(super) fn whole_snapshot(owner: Owner, pipeline: &Pipeline) -> Option<Snapshot> {
    pipeline.snapshot(owner, SnapshotFor::whole(), &Selection::default())
}
