//! When a delayed record may start: the delay after its timestamp, or after it was first seen to be in
//! the log, whichever is earlier. So a timestamp in the future cannot hold a lane for long.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::clock::Clock;

/// Sightings are rounded up to this part of the delay, so that there are no more than so many.
const STEPS: u32 = 256;

pub(super) struct Delay {
    delay: Duration,
    /// Both fields rise.
    sightings: VecDeque<Sighting>,
}

/// The records below an offset may start from a time on.
struct Sighting {
    below: i64,
    start_at: Instant,
}

impl Delay {
    pub(super) fn new(delay: Duration) -> Self {
        Self { delay, sightings: VecDeque::new() }
    }

    /// Notes that the records below `end` are in the log by now.
    pub(super) fn note_log_end(&mut self, end: i64, now: Instant) {
        while self.sightings.get(1).is_some_and(|second| second.start_at <= now) {
            self.sightings.pop_front();
        }
        let start_at = now + self.delay;
        match self.sightings.back_mut() {
            Some(last) if end <= last.below => {}
            Some(last) if start_at <= last.start_at => last.below = end,
            _ => {
                let start_at = start_at + self.delay / STEPS;
                self.sightings.push_back(Sighting { below: end, start_at });
            }
        }
    }

    /// When the record with this offset and timestamp may start, unless it may now.
    #[inline]
    pub(super) fn ends_at(&self, offset: i64, timestamp: i64, clock: &Clock) -> Option<Instant> {
        let by_timestamp = match u64::try_from(timestamp) {
            Ok(millis) => Some(clock.reaches(Duration::from_millis(millis) + self.delay)?),
            Err(_) => None,
        };
        let first = self.sightings.partition_point(|it| it.below <= offset);
        let seen = self.sightings.get(first).expect("a record is seen before it is admitted");
        let at = by_timestamp.map_or(seen.start_at, |at| at.min(seen.start_at));
        (at > clock.now).then_some(at)
    }

    pub(super) fn verify(&self) {
        assert!(self.sightings.iter().is_sorted_by(|a, b| a.below < b.below));
        assert!(self.sightings.iter().is_sorted_by_key(|it| it.start_at));
    }
}
