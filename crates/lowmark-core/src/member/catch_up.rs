//! The second fetch of a partition, which reads its parked lanes again.

use std::time::Instant;

use super::{Action, Member};
use crate::fetch::{Fetch, Next, Read};
use crate::pipeline::{SecondFetchChange, SecondFetchStart};
use crate::{Admitted, Owner, TopicPartition};

impl Member {
    pub(super) fn plan_catch_ups(&mut self) {
        self.pipeline.intake().take_plans_due().for_each(|owner| self.plan_catch_up(owner));
    }

    /// A partition whose position is being checked has no second fetch.
    pub(super) fn plan_catch_up(&mut self, owner: Owner) {
        let Some(partition) = self.pipeline.partition(owner) else { return };
        let Some(assigned) = self.assigned.get(&partition) else { return };
        let SecondFetchChange { stop, start } =
            self.pipeline.intake().plan_second_fetch(owner, assigned.is_fetching());
        self.actions.extend(stop.map(|fetch| Action::StopFetching(vec![fetch])));
        if let Some(SecondFetchStart { name: owner, from, epoch }) = start {
            // The first fetch may have read on under later leaders than the one that was looked up.
            let (leader_epoch, topic_id) = (assigned.leader_epoch.max(epoch), assigned.topic_id);
            let fetch = Fetch { owner, partition, from, leader_epoch, topic_id };
            self.actions.push_back(Action::Fetch(vec![fetch]));
        }
    }

    pub(super) fn admit_again(
        &mut self,
        owner: Owner,
        partition: &TopicPartition,
        Read { slabs, next }: Read,
        now: Instant,
    ) {
        let (end, needed) = match next {
            Next::End(offset) => (Some(offset), None),
            Next::NeedsRoom(bytes) => (None, Some(bytes)),
            _ if slabs.is_empty() && next != Next::OutOfRange => return,
            _ => (None, None),
        };
        let admitted = self.pipeline.intake().admit_again(owner, slabs, end, needed);
        if let Admitted::Untrusted(why) = admitted {
            self.distrust_lanes(partition, why, now);
        } else if admitted == Admitted::Diverged || next == Next::OutOfRange {
            self.check_position(partition, now);
        }
    }
}
