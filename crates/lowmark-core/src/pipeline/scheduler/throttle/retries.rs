//! Whether the records that fail are bad ones. A refused record's retry succeeds as often as any other call, and a bad
//! record's never does.

/// The other calls' rate of success is a moving mean over about so many.
const RECENT_CALLS: f64 = 32.0;
/// Both sums are halved when so many successes were expected.
const MEMORY: f64 = 256.0;
/// With so many, the estimate is known.
const ENOUGH: f64 = 16.0;
/// The most successes that are expected of retries between two successes of other calls.
const MOST_CREDIT: f64 = 4.0;

/// So many changes between a first attempt that fails and a retry that succeeds show that first attempts always fail.
const ALWAYS: u8 = 12;

pub(super) struct Retries {
    /// How many such changes there have been without an exception. It is odd after a retry.
    only_retries_succeed: u8,
    others_succeed: f64,
    /// How many more successes may be expected of retries before another call succeeds. Without this, retries that come
    /// when a quota has just been used up would pass for bad records.
    credit: f64,
    /// How many first retries have succeeded, and how many would have if they fared like the other calls.
    succeeded: f64,
    expected: f64,
}

impl Retries {
    pub(super) fn new() -> Self {
        Self {
            only_retries_succeed: 0,
            others_succeed: 0.0,
            credit: 0.0,
            succeeded: 0.0,
            expected: 0.0,
        }
    }

    /// So many calls of records without a strike have ended. `success` is from 0 to 1.
    pub(super) fn note_others(&mut self, calls: u8, success: f64) {
        let kept = (1.0 - 1.0 / RECENT_CALLS).powi(calls.into());
        self.others_succeed = kept * self.others_succeed + (1.0 - kept) * success;
        self.credit = (self.credit + 2.0 * success * f64::from(calls)).min(MOST_CREDIT);
    }

    pub(super) fn note_first_attempt(&mut self, has_failed: bool) {
        self.note_change(has_failed, false);
    }

    pub(super) fn note_retry(&mut self, success: f64) {
        self.note_change(success == 1.0, true);
        self.succeeded += success;
        let expected =
            if success > 0.0 { self.others_succeed } else { self.others_succeed.min(self.credit) };
        self.credit = (self.credit - expected).max(0.0);
        self.expected += expected;
        if self.expected.max(self.succeeded) >= MEMORY {
            (self.succeeded, self.expected) = (self.succeeded / 2.0, self.expected / 2.0);
        }
    }

    /// A record that succeeds at last was not bad, though its first retry has failed.
    pub(super) fn note_later_retry(&mut self, success: f64) {
        self.succeeded = (self.succeeded + success).min(self.succeeded.max(self.expected));
    }

    /// Probes have shown that the records are bad.
    pub(super) fn note_bad_run(&mut self) {
        (self.succeeded, self.expected) = (0.0, 4.0 * ENOUGH);
    }

    /// The part of the failures that is the downstream's. It is 1 until retries show otherwise.
    pub(super) fn downstream_part(&self) -> f64 {
        // Such a handler defers each record once, or fails on purpose.
        if self.only_retries_succeed >= ALWAYS {
            return 0.0;
        }
        // So few retries can all have come just after a quota was used up.
        if self.expected <= MOST_CREDIT {
            return 1.0;
        }
        let prior = (1.0 - self.expected / ENOUGH).max(0.1);
        ((self.succeeded + prior) / (self.expected + prior)).min(1.0)
    }

    /// Whether nearly all that fails is a bad record.
    pub(super) fn are_of_bad_records(&self) -> bool {
        self.is_known() && self.succeeded < 0.1 * self.expected
    }

    pub(super) fn is_known(&self) -> bool {
        self.expected >= ENOUGH
    }

    fn note_change(&mut self, fits: bool, is_retry: bool) {
        let is_change = (self.only_retries_succeed % 2 == 1) != is_retry;
        self.only_retries_succeed =
            if fits { (self.only_retries_succeed + u8::from(is_change)).min(ALWAYS) } else { 0 };
    }
}
