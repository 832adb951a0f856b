//! When a delayed record may start: the delay after its timestamp, or after it was first seen to be in
//! the log, whichever is earlier. So a timestamp in the future cannot hold a lane for long.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::RawRecord;
use crate::clock::Clock;

/// Sightings are rounded up to this part of the delay, so that there are no more than so many.
const STEPS: u32 = 256;

pub(super) struct Delay {
    delay: Duration,
    /// The records below each offset may start from its time on. Both rise.
    sightings: VecDeque<(i64, Instant)>,
}

impl Delay {
    pub(super) fn new(delay: Duration) -> Self {
        Self { delay, sightings: VecDeque::new() }
    }

    /// Notes that the records below `end` are in the log by now.
    pub(super) fn note_log_end(&mut self, end: i64, now: Instant) {
        while self.sightings.get(1).is_some_and(|second| second.1 <= now) {
            self.sightings.pop_front();
        }
        match self.sightings.back_mut() {
            Some(last) if end <= last.0 => {}
            Some(last) if now + self.delay <= last.1 => last.0 = end,
            _ => self.sightings.push_back((end, now + self.delay + self.delay / STEPS)),
        }
    }

    /// When a record may start, unless it may now.
    pub(super) fn ends_at(&self, record: &RawRecord<'_>, clock: &Clock) -> Option<Instant> {
        let first = self.sightings.partition_point(|it| it.0 <= record.offset);
        let latest = self.sightings.get(first).expect("a record is seen before it is admitted").1;
        let at = match u64::try_from(record.timestamp) {
            Ok(millis) => clock.reaches(Duration::from_millis(millis) + self.delay)?.min(latest),
            Err(_) => latest,
        };
        (at > clock.now).then_some(at)
    }
}
