//! What follows when reading has passed unfinished records of a parked lane without finding them.
//!
//! A lookup first rules out retention and truncation, and says whether the topic is compacted.

use std::time::Instant;

use super::{Compaction, Fault, LogState, Member, Reset};
use crate::marks::{Mark, mark};
use crate::pipeline::Missing;
use crate::{LaneFault, Owner, TopicPartition};

impl Member {
    /// Reports the missing records that are a loss, and returns whether the ownership goes on.
    pub(super) fn report_missing(
        &mut self,
        partition: &TopicPartition,
        owner: Owner,
        log: &LogState,
        now: Instant,
    ) -> bool {
        // If the topic's settings are unknown, stopping is the safe answer to records that `lane_by` has lost.
        let is_compacted = matches!(log.compaction, Some(Compaction::On { .. }));
        let has_own_lanes = self.lane_name().is_some();
        for missing in self.pipeline.read(owner, |it| it.reading().missing()).unwrap_or_default() {
            let Missing { from, records, tombstones, has_newest, is_whole_entry } = missing;
            if has_own_lanes && records > 0 && !is_compacted {
                self.distrust_lanes(partition, LaneFault::Changed(records, from), now);
                return false;
            }
            // A record that a newer one of its key has replaced is no loss. A lane that
            // `lane_by` gives can have many keys.
            let lost = if is_whole_entry {
                1
            } else if has_newest || has_own_lanes {
                tombstones
            } else {
                0
            };
            if lost > 0 {
                mark(Mark::TombstoneRemoved);
                if !self.accept(partition, Reset::Compacted { from, records: lost }, now) {
                    return false;
                }
            }
        }
        self.pipeline.change(owner, |it| it.reading().give_up_missing());
        true
    }

    pub(super) fn distrust_lanes(
        &mut self,
        partition: &TopicPartition,
        why: LaneFault,
        now: Instant,
    ) {
        mark(Mark::LanesDistrusted);
        self.fail(Fault::Lanes(partition.clone(), why), now);
        self.pipeline.request_wakeup();
    }
}
