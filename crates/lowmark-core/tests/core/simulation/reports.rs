//! The checks of what a member reports: why it stops, and what the log has lost.

use lowmark_core::{Fault, LaneFault, Reset};

use super::driver::{Node, number};
use super::world::World;

impl World {
    pub(super) fn check_fault(&mut self, node: &Node, fault: Fault) {
        match fault {
            Fault::Lanes(partition, why) => {
                let (log, reader) =
                    (&self.logs[number(&partition)], &node.readers[&number(&partition)]);
                let is_ambiguous = match why {
                    LaneFault::Changed(_, from) => {
                        !log.shows_settings && from < log.lost_below
 // A truncation goes unnoticed if only markers have taken its records' place.
 || self.oracle.is_misled_from(reader.ownership, from)
                    }
                    LaneFault::PanickedLater(at) => {
                        self.oracle.is_misled(reader.ownership, &log.from(at)[0])
                    }
                    LaneFault::KeepsPanicking(..) => false,
                };
                assert!(node.has_lost_lane || is_ambiguous, "a sound lane_by is distrusted");
            }
            Fault::CheckpointNeeded(it, _) | Fault::StoredUnderOtherLanes(it) => {
                self.reset_to_watermark(number(&it))
            }
            _ => {}
        }
    }

    pub(super) fn check_reset(&mut self, node: &mut Node, partition: usize, reset: Reset) {
        let ownership = node.readers.get(&partition).map(|reader| reader.ownership);
        match reset {
            Reset::Truncated { .. } => {
                node.asked.values_mut().for_each(|it| it.note_truncation(partition));
                ownership.into_iter().for_each(|it| self.oracle.note_reset(it));
            }
            Reset::Recreated { .. } => {
                ownership.into_iter().for_each(|it| self.oracle.note_reset(it))
            }
            Reset::Compacted { from, .. } => {
                // An owner that has not come to the log's end passes a missing entry on, with a later offset.
                let log = &self.logs[partition];
                assert!(
                    from < log.lost_below || log.has_deleted_key,
                    "a loss is reported for nothing"
                );
                self.oracle.note_loss_report(ownership.expect("only reading shows that"));
            }
            Reset::Expired { .. } => {}
        }
    }
}
