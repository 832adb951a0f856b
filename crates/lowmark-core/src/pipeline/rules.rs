//! Applies the optional [rules of lanes](LaneRules) to the record that is next to start. A record that
//! must wait keeps its lane, takes no slot, and shares the timers of the retries.

use std::cmp::Reverse;
use std::time::Instant;

use super::chunk::{History, Id};
use super::delay::Delay;
use super::lane_rate::LaneRate;
use super::lanes::Lane;
use super::partition::Partition;
use super::ready::AttemptKind;
use super::superseded::Superseded;
use crate::LaneRules;
use crate::clock::Clock;

/// One partition's state for the rules. Without rules there is none.
pub(super) struct Rules {
    pub(super) rate: Option<LaneRate>,
    pub(super) delay: Option<Delay>,
    pub(super) superseded: Option<Superseded>,
    /// It is set before the partition is asked for a record.
    pub(super) clock: Option<Clock>,
}

impl Rules {
    pub(super) fn new(rules: &LaneRules) -> Option<Box<Self>> {
        rules.affect_starts().then(|| {
            Box::new(Self {
                rate: rules.rate.map(LaneRate::new),
                delay: rules.delay.map(Delay::new),
                superseded: rules.latest_only.then(Superseded::default),
                clock: None,
            })
        })
    }

    fn clock(&self) -> &Clock {
        self.clock.as_ref().expect("the pipeline is told the time before it starts a record")
    }
}

impl Partition {
    /// [`take`](Self::take), for a partition that has rules.
    pub(super) fn take_by_rules(&mut self, kind: AttemptKind) -> Option<Id> {
        if self.superseded().is_some() {
            // Only the records that are in a lane can supersede its first one.
            self.lanes.join_fresh(&mut self.window);
        }
        while self.is_within_limit(kind) {
            let id = self.lanes.take(kind, &mut self.window)?;
            match self.wait_ends_at(id) {
                None => {
                    if let Some(id) = self.supersede(id) {
                        return Some(id);
                    }
                }
                // It is looked at again when the batch with its predecessor has ended.
                Some(_) if self.window.cell(id).follows => {}
                Some(at) => self.retries.push(Reverse((at, id))),
            }
        }
        None
    }

    /// Whether a record may go in the batch that has its predecessor.
    #[inline]
    pub(super) fn may_follow(&self, id: Id) -> bool {
        self.rules.is_none() || self.superseded().is_none() && self.wait_ends_at(id).is_none()
    }

    /// Counts a record that starts against its lane's rate limit.
    #[inline]
    pub(super) fn count_start(&mut self, id: Id) {
        if let Some(rules) = &mut self.rules
            && let now = rules.clock().now
            && let Some(rate) = &mut rules.rate
            && let Some(lane) = self.window.lane(self.lanes.order, id)
        {
            rate.count_start(lane, now);
        }
    }

    /// When a record's delay ends, unless it has.
    pub(super) fn delay_ends_at(&self, id: Id) -> Option<Instant> {
        let rules = self.rules.as_ref()?;
        rules.delay.as_ref()?.ends_at(&self.window.record(id), rules.clock.as_ref()?)
    }

    /// Whether a lane is slowed down by its rate limit or by its handler's deferrals.
    pub(super) fn is_throttled(&self, lane: &Lane) -> bool {
        self.window.cell(lane.head).history == History::Deferred
            || self.lane_rate().is_some_and(|rate| rate.next_start(lane.hash).is_some())
    }

    #[inline]
    pub(super) fn lane_rate(&self) -> Option<&LaneRate> {
        self.rules.as_ref()?.rate.as_ref()
    }

    /// Notes that the records below `end` are in the log by now.
    pub(super) fn note_log_end(&mut self, end: i64) {
        if let Some(rules) = &mut self.rules
            && let Some((delay, clock)) = rules.delay.as_mut().zip(rules.clock)
        {
            delay.note_log_end(end, clock.now);
        }
    }

    fn wait_ends_at(&self, id: Id) -> Option<Instant> {
        let now = self.rules.as_ref()?.clock().now;
        let lane = self.lane_rate().zip(self.window.lane(self.lanes.order, id));
        let next_start = lane.and_then(|(rate, lane)| rate.next_start(lane));
        next_start.filter(|&at| at > now).max(self.delay_ends_at(id))
    }
}
