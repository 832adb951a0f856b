//! Keeps the limit from growing into a downstream's queue.
//!
//! A downstream that queues refuses nothing until its calls time out, and then they all do. If it also serves callers
//! who have left, nothing succeeds for a long time. So once calls have timed out, the slots grow only while that brings
//! more successes a second, or their queue is far shorter than the timeout. A limit that is lowered for its latency goes
//! back up if the latency does not fall with it.

/// The latency may be this part of the timeout, which leaves room for the capacity to halve.
const PART_OF_TIMEOUT: f64 = 1.0 / 3.0;
/// Up to this multiple of the least latency, more slots still bring more successes.
const NO_QUEUE: f64 = 1.5;
/// The least latency is raised by this factor in each round that is slower, because the downstream may have become so
/// for good.
const AGEING: f64 = 1.002;

/// Times are in seconds.
#[derive(Default)]
pub(super) struct Queueing {
    /// How long the calls took to fail, the last time that too many did.
    failure_time: f64,
    least_latency: Option<f64>,
    /// The slots and the latency when that became too high.
    too_slow: Option<(f64, f64)>,
}

impl Queueing {
    pub(super) fn note_failure_time(&mut self, seconds: f64) {
        // Quick failures, such as those of an outage, say nothing new about the queue.
        if self.least_latency.is_none_or(|least| seconds > least) {
            self.failure_time = seconds;
        }
    }

    /// So many calls have been running in a round with this latency.
    pub(super) fn note_latency(&mut self, running: f64, latency: f64) {
        self.least_latency =
            Some(self.least_latency.map_or(latency, |least| latency.min(least * AGEING)));
        let is_too_slow = self.most_latency().is_some_and(|most| latency > most);
        self.too_slow = is_too_slow.then(|| self.too_slow.unwrap_or((running, latency)));
        if self
            .too_slow
            .take_if(|(more, before)| running <= 0.6 * *more && latency >= 0.9 * *before)
            .is_some()
        {
            self.least_latency = Some(latency);
        }
    }

    /// The most slots that are safe at so many successes a second, by Little's law, if calls have timed out.
    pub(super) fn most_slots(&self, goodput: f64) -> Option<f64> {
        self.most_latency().map(|latency| (goodput * latency).ceil())
    }

    fn most_latency(&self) -> Option<f64> {
        let without_queue = NO_QUEUE * self.least_latency?;
        (self.failure_time > without_queue)
            .then(|| without_queue.max(PART_OF_TIMEOUT * self.failure_time))
    }
}
