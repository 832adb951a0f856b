//! Whether the records that fail are bad ones. A refused record's retry succeeds as often as any other call, and a bad
//! record's never does.

/// The other calls' rate of success is a moving mean over about so many.
const RECENT_CALLS: f64 = 32.0;
/// Both sums are halved when so many successes were expected.
const MEMORY: f64 = 256.0;
/// With so many, the estimate is known.
const ENOUGH: f64 = 16.0;

/// So many first attempts that fail, between as many retries that succeed, show that first attempts always fail.
const ALWAYS: u8 = 12;

pub(super) struct Retries {
    /// How many first retries have succeeded, and how many first attempts have failed since the first of them, without an
    /// exception to either.
    only_retries_succeed: (u8, u8),
    others_succeed: f64,
    /// How many first retries have succeeded, and how many would have if they fared like the other calls.
    succeeded: f64,
    expected: f64,
}

impl Retries {
    pub(super) fn new() -> Self {
        Self { only_retries_succeed: (0, 0), others_succeed: 0.0, succeeded: 0.0, expected: 0.0 }
    }

    /// So many calls of records without a strike have ended. `success` is from 0 to 1.
    pub(super) fn note_others(&mut self, calls: u8, success: f64) {
        let kept = (1.0 - 1.0 / RECENT_CALLS).powi(calls.into());
        self.others_succeed = kept * self.others_succeed + (1.0 - kept) * success;
    }

    pub(super) fn note_first_attempt(&mut self, has_failed: bool) {
        let (retries, first_attempts) = self.only_retries_succeed;
        self.only_retries_succeed = if has_failed && retries > 0 {
            (retries, first_attempts.saturating_add(1))
        } else {
            (0, 0)
        };
    }

    pub(super) fn note_retry(&mut self, success: f64) {
        let (retries, first_attempts) = self.only_retries_succeed;
        self.only_retries_succeed =
            if success == 1.0 { (retries.saturating_add(1), first_attempts) } else { (0, 0) };
        self.succeeded += success;
        self.expected += self.others_succeed;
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
        if self.only_retries_succeed.0.min(self.only_retries_succeed.1) >= ALWAYS {
            return 0.0;
        }
        let doubt = (1.0 - self.expected / ENOUGH).max(0.1);
        ((self.succeeded + doubt) / (self.expected + doubt)).min(1.0)
    }

    /// Whether nearly all that fails is a bad record.
    pub(super) fn are_of_bad_records(&self) -> bool {
        self.is_known() && self.succeeded < 0.1 * self.expected
    }

    pub(super) fn is_known(&self) -> bool {
        self.expected >= ENOUGH
    }
}
