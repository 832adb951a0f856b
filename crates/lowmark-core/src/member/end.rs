//! Keeps a bounded run from reading past its end.

use std::time::UNIX_EPOCH;

use super::{Claim, Member};
use crate::fetch::{Next, Read};
use crate::{Owner, RawRecord, TopicPartition};

impl Member {
    pub(super) fn is_at_end(&self, owner: Owner) -> bool {
        let claim = self.settings.end.and_then(|_| self.claims.get(self.partition(owner)?));
        claim.and_then(Claim::ownership).is_some_and(|it| it.is_at_end)
    }

    /// The part of a read that is before the end, and whether it reaches that. An end in the future has
    /// no offsets yet, so the records' timestamps count too.
    pub(super) fn cut_at_end(
        &self,
        owner: Owner,
        partition: &TopicPartition,
        read: Read,
    ) -> (Read, bool) {
        if self.settings.end.is_none() {
            return (read, false);
        }
        let (mut slabs, stop) = (Vec::new(), self.goals.stop(partition));
        if self.is_at_end(owner) {
            return (Read { slabs, next: Next::Empty }, false);
        }
        let millis =
            self.end_time().map(|it| it.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis());
        let from = self.pipeline.progress(owner).map_or(0, |progress| progress.read.offset);
        let is_past = |record: &RawRecord<'_>| {
            let is_late = millis
                .is_some_and(|end| record.timestamp.try_into().is_ok_and(|it: u128| it >= end));
            record.offset >= from && (record.offset >= stop || is_late)
        };
        for slab in read.slabs {
            let (before, end) = slab.cut(is_past);
            slabs.extend(before);
            if let Some(end) = end {
                return (Read { slabs, next: Next::End(end) }, true);
            }
        }
        (Read { slabs, next: read.next }, false)
    }

    /// The fetcher has delivered a record past the end, which was dropped.
    pub(super) fn stop_at_end(&mut self, owner: Owner, partition: &TopicPartition) {
        let ownership = self.claims.get_mut(partition).and_then(Claim::ownership_mut);
        if let Some(ownership) = ownership.filter(|it| it.owner == owner) {
            ownership.is_at_end = true;
        }
    }
}
