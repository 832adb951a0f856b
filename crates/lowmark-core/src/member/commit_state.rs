//! What one ownership has committed, and what it still has to send.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::Commit;
use crate::{Checkpoint, Lease};

#[derive(Default)]
pub(super) struct CommitState {
    lease: Option<Lease>,
    /// The last commit that the broker is known to have.
    acknowledged: Option<Acknowledged>,
    /// With transactions, what was finished when the ownership began.
    restored: Option<Arc<Checkpoint>>,
    /// A commit to send without waiting for the timer: one that failed, or a chosen start position.
    /// It is sent as it is, so that under manual commits nothing newer is committed unasked.
    unsent: Option<Commit>,
    /// Whether the broker refused the last commit because the partition does not exist.
    is_deleted: bool,
}

struct Acknowledged {
    commit: Commit,
    at: Instant,
}

impl CommitState {
    pub(super) fn leased(lease: Lease) -> Self {
        Self { lease: Some(lease), ..Self::default() }
    }

    pub(super) fn restored_from(checkpoint: Checkpoint) -> Self {
        Self { restored: Some(Arc::new(checkpoint)), ..Self::default() }
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        self.lease
    }

    pub(super) fn unsent(&self) -> Option<&Commit> {
        self.unsent.as_ref()
    }

    /// With transactions, all that the next one must claim again.
    pub(super) fn claimed(&self) -> Option<&Checkpoint> {
        let last = self.acknowledged.as_ref().map(|it| &*it.commit.checkpoint);
        last.or(self.restored.as_deref())
    }

    pub(super) fn has_any_acknowledged(&self) -> bool {
        self.acknowledged.is_some()
    }

    pub(super) fn has_acknowledged(&self, commit: &Commit) -> bool {
        self.acknowledged.as_ref().is_some_and(|last| is_same(&last.commit, commit))
    }

    /// The last commit, if it was acknowledged at least so long ago.
    pub(super) fn older_than(&self, age: Duration, now: Instant) -> Option<&Commit> {
        let old = self.acknowledged.as_ref().filter(|last| now.duration_since(last.at) >= age)?;
        Some(&old.commit)
    }

    /// Whether this very commit was refused because the partition does not exist. A newer one must
    /// still be tried: the client gives one partition's error to its whole topic.
    pub(super) fn is_deleted_at(&self, commit: &Commit) -> bool {
        self.is_deleted && self.unsent.as_ref().is_some_and(|last| is_same(last, commit))
    }

    pub(super) fn send_soon(&mut self, commit: Commit) {
        self.unsent = Some(commit);
    }

    pub(super) fn acknowledge(&mut self, commit: Commit, now: Instant) {
        self.acknowledged = Some(Acknowledged { commit, at: now });
        self.unsent = None;
        self.is_deleted = false;
    }

    pub(super) fn fail(&mut self, commit: Commit, is_deleted: bool) {
        self.unsent = Some(commit);
        self.is_deleted = is_deleted;
    }

    /// The last commit no longer counts as acknowledged, and is sent again.
    pub(super) fn repeat(&mut self) {
        let last = self.acknowledged.take().map(|it| it.commit);
        self.unsent = self.unsent.take().or(last);
    }

    pub(super) fn verify(&self) {
        assert!(!self.is_deleted || self.unsent.is_some(), "the refused commit is forgotten");
        for commit in self.acknowledged.iter().map(|it| &it.commit).chain(&self.unsent) {
            assert_eq!(commit.lease, self.lease, "the commit is another ownership's");
        }
    }
}

fn is_same(a: &Commit, b: &Commit) -> bool {
    a.epoch == b.epoch && a.checkpoint == b.checkpoint
}
