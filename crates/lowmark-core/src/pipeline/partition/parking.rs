//! Parking: a lane that fills the memory keeps its first records, and the rest are dropped. Reading
//! goes on for the other lanes. `second_fetch.rs` reads the dropped records again.

use std::cmp::Reverse;

use super::lanes::Lane;
use super::rules::Rules;
use super::run_queue::RunQueue;
use super::window::Window;
use crate::Order;

/// A parked lane whose first record has failed this often needs no records behind it for now.
const STUCK_AFTER_FAILURES: u32 = 2;

/// Chooses the lanes to park.
#[derive(Default)]
pub(super) struct Parking {
    /// Whether the last look found more lanes to park than the limit allows.
    is_at_limit: bool,
    /// The window's count of admitted records when lanes were last parked.
    admitted: u64,
    /// The same for the records that found their lanes busy.
    queued: u64,
}

/// Under the other orders, all records are in one lane or none queues behind another.
pub(super) fn may_park(queue: &RunQueue) -> bool {
    queue.lanes.order() == Order::Key
}

/// Under `latest_only` no lane is, because the records behind its first one can replace that.
pub(super) fn is_stuck(lane: &Lane, window: &Window, rules: &Rules) -> bool {
    !rules.is_latest_only() && window.cell(lane.head).failures >= STUCK_AFTER_FAILURES
}

impl Parking {
    pub(super) fn is_at_limit(&self) -> bool {
        self.is_at_limit
    }

    /// Parks the lanes that hold the partition's memory, if that frees a good part of it. `share` is
    /// an equal share of the pool. Returns the number of records dropped.
    pub(super) fn park(
        &mut self,
        queue: &mut RunQueue,
        rules: &Rules,
        share: usize,
        most_lanes: usize,
    ) -> u64 {
        // A fresh record could belong to a lane that is being parked.
        if !may_park(queue) || queue.window.fresh() > 0 {
            return 0;
        }
        let already = queue.window.parked.len();
        let (mut chosen, mut new): (Vec<_>, Vec<_>) =
            self.candidates(queue, rules).partition(|it| queue.window.parked.contains(it.hash));
        let vacant = most_lanes.saturating_sub(already);
        self.is_at_limit = new.len() > vacant;
        if self.is_at_limit {
            new.select_nth_unstable_by_key(vacant, |lane| (Reverse(lane.queued_bytes), lane.hash));
            new.truncate(vacant);
        }
        queue.window.parked.divide(share, already + new.len());
        chosen.append(&mut new);
        let to_keep = |lane: &Lane| bytes_to_keep(lane, &queue.window, rules);
        // A refill can pass what a lane keeps, so only a lane with twice as much is cut back.
        chosen.retain(|lane| lane.queued_bytes > 2 * to_keep(lane));
        let freed: usize = chosen.iter().map(|lane| lane.queued_bytes - to_keep(lane)).sum();
        if freed < queue.window.bytes() / 16 {
            queue.window.parked.divide(share, already);
            return 0;
        }
        self.admitted = queue.window.admitted();
        self.queued = queue.lanes.queued();
        // The table's order differs between processes, and would decide which ids are used again.
        chosen.sort_unstable_by_key(|lane| lane.hash);
        let dropped = chosen.iter().map(|lane| park_lane(lane, queue, rules)).sum();
        queue.window.parked.request_plan();
        queue.counters.parked += dropped;
        dropped
    }

    /// Parking costs a second download. It gains nothing when all lanes are equally slow, because
    /// then nearly every record queues, and no lane stands out.
    fn candidates(&self, queue: &RunQueue, rules: &Rules) -> impl Iterator<Item = Lane> {
        let window = &queue.window;
        let admitted = window.admitted() - self.admitted;
        let others_keep_up = (queue.lanes.queued() - self.queued) * 10 <= admitted * 9;
        queue.lanes.with_queues().copied().filter(move |lane| {
            let head = window.cell(lane.head);
            others_keep_up
                || lane.queued_bytes >= window.bytes() / 8
                || head.failures > 0
                || head.history.is_deferred()
                || rules.limits_rate_of(lane.hash)
                || window.parked.contains(lane.hash)
        })
    }
}

fn bytes_to_keep(lane: &Lane, window: &Window, rules: &Rules) -> usize {
    if is_stuck(lane, window, rules) { 0 } else { window.parked.lane_bytes() }
}

fn park_lane(lane: &Lane, queue: &mut RunQueue, rules: &Rules) -> u64 {
    let window = &queue.window;
    let mut wanted = bytes_to_keep(lane, window, rules);
    let mut last = lane.head;
    for id in window.lane_from(lane.head).skip(1) {
        if wanted == 0 && !window.cell(id).has_started() {
            break;
        }
        wanted = wanted.saturating_sub(window.footprint(id));
        last = id;
    }
    queue.lanes.drop_after(&mut queue.window, lane.hash, last)
}
