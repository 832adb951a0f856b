//! Keeps a bounded run from reading past its end.

use std::time::UNIX_EPOCH;

use super::{Claim, Member};
use crate::fetch::{Next, Read};
use crate::{Attempt, Owner, Slab, TopicPartition};

impl Member {
    pub(super) fn is_at_end(&self, owner: Owner) -> bool {
        let claim = self.settings.end.and_then(|_| self.claims.get(self.partition(owner)?));
        claim.and_then(Claim::ownership).is_some_and(|it| it.is_at_end)
    }

    /// The part of a read that is before the end, and whether it reaches that.
    pub(super) fn cut_at_end(
        &self,
        owner: Owner,
        partition: &TopicPartition,
        read: Read,
    ) -> (Read, bool) {
        if self.settings.end.is_none() {
            return (read, false);
        }
        if self.is_at_end(owner) {
            return (Read { slabs: Vec::new(), next: Next::Empty }, false);
        }
        let from = self.pipeline.progress(owner).map_or(0, |progress| progress.read.offset);
        let stop = self.goals.stop(partition).unwrap_or_else(|| self.stop_by_time(&read));
        let stop = stop.max(from);
        let reaching = read.slabs.iter().filter(|slab| slab.offsets().end > stop);
        let end = reaching.flat_map(Slab::attempts).map(|it| it.offset()).find(|&it| it >= stop);
        let Some(end) = end else { return (read, false) };
        let slabs = read.slabs.into_iter().filter_map(|slab| slab.below(end)).collect();
        (Read { slabs, next: Next::End(end) }, true)
    }

    /// An end in the future has no offsets yet. So a read counts up to its last record before that time,
    /// and the rest is read again later: an earlier record may still follow it.
    fn stop_by_time(&self, read: &Read) -> i64 {
        let end = self.end_time().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let millis = end.unwrap_or_default().as_millis();
        let is_early =
            |it: &Attempt| !it.record().timestamp.try_into().is_ok_and(|it: u128| it >= millis);
        let early = read.slabs.iter().flat_map(Slab::attempts).filter(is_early);
        early.map(|it| it.offset() + 1).max().unwrap_or(0)
    }

    /// Whether reading has stopped at a record that may be before the end after all.
    pub(super) fn has_stopped_early(&self, partition: &TopicPartition) -> bool {
        let claim = &self.claims[partition];
        let is_before = |stop| self.progress(claim).is_some_and(|it| it.read.offset < stop);
        claim.ownership().is_some_and(|it| it.is_at_end)
            && self.goals.stop(partition).is_none_or(is_before)
    }

    /// The fetcher has delivered a record past the end, which was dropped.
    pub(super) fn stop_at_end(&mut self, owner: Owner, partition: &TopicPartition) {
        let ownership = self.claims.get_mut(partition).and_then(Claim::ownership_mut);
        if let Some(ownership) = ownership.filter(|it| it.owner == owner) {
            ownership.is_at_end = true;
        }
    }
}
