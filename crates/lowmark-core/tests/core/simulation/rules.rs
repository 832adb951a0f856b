//! The optional rules of lanes in a run, and what they promise of each start.

use std::time::Duration;

use fastrand::Rng;
use lowmark_core::{LaneRules, Limits, Order, Ticket};

use super::driver::Node;
use super::workers::untag;
use super::world::{World, ms, pick};

/// A lane may make up for a timer that was this late.
const RATE_SLACK: Duration = ms(5);

pub(super) fn choose(random: &mut Rng, is_exactly_once: bool) -> LaneRules {
    if random.bool() {
        return LaneRules::NONE;
    }
    LaneRules {
        name: pick(random, [None, Some(1)]),
        rate: pick(random, [None, None, Some(50), Some(300)]),
        delay: pick(random, [None, None, Some(ms(20)), Some(ms(200))]),
        latest_only: random.bool() && !is_exactly_once,
    }
}

impl World {
    /// The limits of a new process, without the rules that the builder refuses under its order.
    pub(super) fn choose_limits(&mut self) -> Limits {
        let Limits { mut order, mut lanes, .. } = self.limits;
        if self.changes_order && self.happens(2) {
            order = pick(&mut self.random, [Order::Key, Order::Partition, Order::Unordered]);
        }
        if self.changes_order && self.happens(2) {
            lanes.name = lanes.name.xor(Some(1));
        }
        lanes.name.take_if(|_| order != Order::Key);
        if order == Order::Unordered {
            (lanes.rate, lanes.latest_only) = (None, false);
        }
        Limits { order, lanes, ..self.limits }
    }

    pub(super) fn check_rules(&mut self, node: &Node, started: &Ticket) {
        let tag = untag(started);
        let record = self.oracle.record(tag);
        let is_early = |delay| self.elapsed() < ms(record.written) + delay;
        // A delay also counts from when the offset was first seen, which may have been another record's.
        let is_excused = self.oracle.has_seen_replaced(tag.0, &record);
        assert!(is_excused || !node.rules.delay.is_some_and(is_early), "{record:?} is early");
        // The records of a batch count from when they are gathered.
        if let Some(rate) = node.rules.rate.filter(|_| self.batching.is_none()) {
            let interval = Duration::from_secs(1) / rate;
            for (at, starts) in self.oracle.count_start(tag, self.now).iter().rev().zip(0..) {
                let is_within = *at + interval * starts <= self.now + RATE_SLACK;
                assert!(is_within, "the lane of {record:?} is over its rate");
            }
        }
    }
}
