//! Detects a partition that librdkafka has stopped fetching without an error.
//!
//! After a fetch that was out of range, librdkafka queues one error and stops
//! (`rd_kafka_offset_reset` in rdkafka_offset.c). A pause drops what is queued, that error too
//! (`rd_kafka_toppar_pause_resume` in rdkafka_partition.c). The partition then gives neither
//! records nor an end-of-partition event, and only a new assignment starts it again.

use std::time::{Duration, Instant};

use lowmark_core::fetch::Next;

/// A fetch that gives nothing for this long, and is not at the log's end, has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The last read did not find the queue empty.
    Reading,
    /// The last read found the queue empty. The time is that of the first check since.
    Waiting(Option<Instant>),
    /// The wait has timed out. The next read reports that, unless it finds something.
    Stalled,
}

/// Watches the reads of one partition.
pub(super) struct StallDetector {
    state: State,
    /// The offset of the next record.
    position: i64,
    /// Whether an end-of-partition event has come since the last record, start or resume.
    is_at_end: bool,
    /// The position of the last report. A slow or unreachable broker looks like a stall, and
    /// restarting would not help it, so each position is reported once.
    reported_at: Option<i64>,
}

impl StallDetector {
    pub(super) fn new(position: i64) -> Self {
        Self { state: State::Reading, position, is_at_end: false, reported_at: None }
    }

    /// The detector for the fetch that replaces this one.
    pub(super) fn restarted_at(self, position: i64) -> Self {
        Self { reported_at: self.reported_at, ..Self::new(position) }
    }

    pub(super) fn on_resume(&mut self) {
        self.is_at_end = false;
        if self.state != State::Reading {
            self.state = State::Waiting(None);
        }
    }

    /// Takes note of a read, given the offset of its last record, and returns whether the read must
    /// report a stall.
    pub(super) fn on_read(&mut self, last_record: Option<i64>, next: &Next) -> bool {
        if let Some(offset) = last_record {
            (self.position, self.is_at_end, self.state) = (offset + 1, false, State::Reading);
        }
        match (next, self.state) {
            (Next::Empty, State::Reading) => self.state = State::Waiting(None),
            (Next::Empty, State::Waiting(_)) => {}
            (Next::Empty, State::Stalled) => {
                (self.reported_at, self.state) = (Some(self.position), State::Reading);
                return true;
            }
            (&Next::End(offset), _) => {
                (self.position, self.is_at_end, self.state) = (offset, true, State::Reading);
            }
            _ => self.state = State::Reading,
        }
        false
    }

    /// Returns whether the fetch has just stalled. Call it regularly while the queue is empty.
    pub(super) fn check(&mut self, now: Instant) -> bool {
        let State::Waiting(since) = &mut self.state else { return false };
        let has_stalled = *since.get_or_insert(now) + STALL_TIMEOUT <= now
            && !self.is_at_end
            && self.reported_at != Some(self.position);
        if has_stalled {
            self.state = State::Stalled;
        }
        has_stalled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Finds the queue empty, lets the timeout pass, and returns whether a stall is reported.
    fn stalls(detector: &mut StallDetector) -> bool {
        let now = Instant::now();
        assert!(!detector.on_read(None, &Next::Empty));
        assert!(!detector.check(now));
        assert!(!detector.check(now + STALL_TIMEOUT - Duration::from_millis(1)));
        let is_readable = detector.check(now + STALL_TIMEOUT);
        assert_eq!(detector.on_read(None, &Next::Empty), is_readable);
        is_readable
    }

    #[test]
    fn a_stall_is_reported_once_for_each_position() {
        let mut detector = StallDetector::new(5);
        assert!(stalls(&mut detector));
        let mut detector = detector.restarted_at(5);
        assert!(!stalls(&mut detector));
        detector.on_read(Some(5), &Next::More);
        assert!(stalls(&mut detector));
        assert!(!stalls(&mut detector.restarted_at(6)));
    }

    #[test]
    fn a_partition_at_its_end_stalls_only_after_a_record_or_a_resume() {
        let mut detector = StallDetector::new(5);
        detector.on_read(Some(5), &Next::End(7));
        assert!(!stalls(&mut detector));
        detector.on_resume();
        assert!(stalls(&mut detector));
        detector.on_read(None, &Next::End(7));
        detector.on_read(Some(7), &Next::Empty);
        assert!(stalls(&mut detector));
    }

    #[test]
    fn a_partition_that_waits_for_room_or_gives_a_late_record_has_not_stalled() {
        let (mut detector, now) = (StallDetector::new(5), Instant::now());
        detector.on_read(None, &Next::NeedsRoom(100));
        assert!(!detector.check(now) && !detector.check(now + STALL_TIMEOUT));
        detector.on_read(None, &Next::Empty);
        assert!(!detector.check(now) && detector.check(now + STALL_TIMEOUT));
        assert!(!detector.on_read(Some(5), &Next::Empty));
        assert!(!detector.on_read(None, &Next::Empty));
    }
}
