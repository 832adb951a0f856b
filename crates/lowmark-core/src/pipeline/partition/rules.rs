//! Applies the optional [rules of lanes](LaneRules) to the record that is next to start. A record that
//! must wait keeps its lane, takes no slot, and shares the timers of the retries.

use std::time::Instant;

use super::delay::Delay;
use super::lane_rate::LaneRate;
use super::run_queue::RunQueue;
use super::superseded::Superseded;
use crate::LaneRules;
use crate::clock::Clock;
use crate::pipeline::ids::Id;

/// One partition's state for the rules.
pub(super) struct Rules {
    rate: Option<LaneRate>,
    delay: Option<Delay>,
    superseded: Option<Superseded>,
    /// Present if any rule is set.
    surroundings: Option<Surroundings>,
}

/// What the rules need to know from outside their partition.
#[derive(Clone, Copy)]
pub(in crate::pipeline) struct Surroundings {
    pub(in crate::pipeline) clock: Clock,
    /// The partition's equal share of the pool.
    pub(in crate::pipeline) share: usize,
}

impl Rules {
    pub(super) fn new(rules: &LaneRules) -> Self {
        Self {
            rate: rules.rate.map(LaneRate::new),
            delay: rules.delay.map(Delay::new),
            superseded: rules.latest_only.then(Superseded::default),
            surroundings: None,
        }
    }

    #[inline]
    pub(super) fn are_set(&self) -> bool {
        self.surroundings.is_some()
    }

    /// The scheduler gives these before any record comes, if any rule is set.
    pub(super) fn set_surroundings(&mut self, surroundings: Surroundings) {
        let before = self.surroundings.replace(surroundings);
        before.into_iter().for_each(|before| self.note_time(before.clock.now));
    }

    #[inline]
    pub(super) fn note_time(&mut self, now: Instant) {
        if let Some(surroundings) = &mut self.surroundings {
            surroundings.clock.note_time(now);
        }
    }

    /// Notes that the records below `end` are in the log by now.
    pub(super) fn note_log_end(&mut self, end: i64) {
        if let Some((delay, surroundings)) = self.delay.as_mut().zip(self.surroundings) {
            delay.note_log_end(end, surroundings.clock.now);
        }
    }

    pub(super) fn use_batches(&mut self) {
        self.rate.iter_mut().for_each(LaneRate::use_batches);
    }

    #[inline]
    pub(super) fn is_latest_only(&self) -> bool {
        self.superseded.is_some()
    }

    /// Takes a record whose lane is free. Returns the one to start, unless the lane must wait.
    #[inline]
    pub(super) fn choose(&mut self, queue: &mut RunQueue, id: Id) -> Option<Id> {
        if !self.are_set() {
            return Some(id);
        }
        if let Some(at) = self.wait_ends_at(queue, id) {
            // A follower is looked at again when the batch with its predecessor has ended.
            if !queue.window.cell(id).follows {
                queue.set_timer(id, at);
            }
            return None;
        }
        let Some(superseded) = &mut self.superseded else { return Some(id) };
        let Surroundings { clock, share } = self.surroundings.as_ref()?;
        let is_delayed = |queue: &_, id| delay_ends_at(&self.delay, queue, id, clock).is_some();
        let strikes = queue.window.cell(id).history.strikes();
        let chosen = superseded.choose(queue, id, *share, is_delayed)?;
        // A key whose states keep failing is no evidence for the throttle.
        queue.window.cell_mut(chosen).history.raise_strikes_to(strikes);
        Some(chosen)
    }

    /// Whether a record may go in the batch that has its predecessor.
    #[inline]
    pub(super) fn may_follow(&mut self, queue: &RunQueue, id: Id) -> bool {
        !self.is_latest_only() && self.wait_ends_at(queue, id).is_none()
    }

    /// Counts a record that starts against its lane's rate limit.
    #[inline]
    pub(super) fn count_start(&mut self, queue: &RunQueue, id: Id) {
        if let Some(rate) = &mut self.rate
            && let Some(surroundings) = &self.surroundings
            && let Some(lane) = queue.lane(id)
        {
            rate.count_start(lane, surroundings.clock.now);
        }
    }

    /// When a record's delay ends, unless it has.
    #[inline]
    pub(super) fn delay_ends_at(&self, queue: &RunQueue, id: Id) -> Option<Instant> {
        delay_ends_at(&self.delay, queue, id, &self.surroundings.as_ref()?.clock)
    }

    /// Whether a lane has lately waited for its rate limit.
    pub(super) fn limits_rate_of(&self, lane: u64) -> bool {
        self.rate.as_ref().is_some_and(|rate| rate.has_waited(lane))
    }

    /// The records that finish with this one.
    pub(super) fn superseded_by(&self, id: Id) -> &[Id] {
        self.superseded.as_ref().map_or(&[], |superseded| superseded.by(id))
    }

    /// Finishes those records.
    #[inline]
    pub(super) fn finish_superseded(&mut self, queue: &mut RunQueue, id: Id) {
        if let Some(superseded) = &mut self.superseded {
            superseded.finish(queue, id);
        }
    }

    #[inline]
    pub(super) fn has_overflow(&self) -> bool {
        self.superseded.as_ref().is_some_and(Superseded::has_overflow)
    }

    /// See [`Superseded::take_overflow`].
    pub(super) fn take_overflow(&mut self) -> Option<Id> {
        self.superseded.as_mut()?.take_overflow()
    }

    /// What they count against the memory budget.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.rate.as_ref().map_or(0, LaneRate::bytes)
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.rate.as_ref()?.timeout()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.rate.iter_mut().for_each(|rate| rate.handle_timeout(now));
    }

    #[inline]
    fn wait_ends_at(&mut self, queue: &RunQueue, id: Id) -> Option<Instant> {
        let now = self.surroundings.as_ref()?.clock.now;
        let next_start =
            self.rate.as_mut().and_then(|rate| rate.wait_ends_at(queue.lane(id)?, now));
        next_start.max(self.delay_ends_at(queue, id))
    }

    pub(super) fn verify(&self, queue: &RunQueue) {
        self.rate.iter().for_each(LaneRate::verify);
        self.delay.iter().for_each(Delay::verify);
        self.superseded.iter().for_each(|superseded| superseded.verify(queue));
    }
}

#[inline(always)]
fn delay_ends_at(
    delay: &Option<Delay>,
    queue: &RunQueue,
    id: Id,
    clock: &Clock,
) -> Option<Instant> {
    let (delay, record) = (delay.as_ref()?, queue.window.record(id));
    delay.ends_at(record.offset, record.timestamp, clock)
}
