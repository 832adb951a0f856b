//! The calls that have failed in a row: those that began after the last call that succeeded.
//!
//! A failure is often quicker than a success, so the order in which calls end says little. Many failures can come
//! back while every other call is still on its way to succeed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Call;
use crate::Owner;
use crate::evidence::FirstFailures;

/// So many lanes suffice if they have begun to fail at different times.
pub(super) const LANES_OVER_TIME: usize = 8;
/// So many suffice if no other lane can run, and records wait behind them.
const BLOCKED_LANES: usize = 3;

#[derive(Default)]
pub(super) struct Streak {
    /// The calls with first failures, by serial.
    calls: BTreeMap<u64, FailedCall>,
    /// The lanes that those have named.
    lanes: BTreeSet<(Owner, u64)>,
    /// The sums over them.
    first: FirstFailures,
    others: u64,
    /// The highest serial that has ended without success, and with it.
    last_failed: u64,
    last_succeeded: u64,
    /// First failures at the end of a turn of several records, whose serial is that of the turn's first. Any success
    /// ends their row. One whose call is known to have begun later ends their count.
    unnumbered_row: usize,
    unnumbered: usize,
}

struct FailedCall {
    first: FirstFailures,
    at: Instant,
    /// The calls without first failures that began between it and the next of these, and have ended.
    others: u64,
}

/// What a streak amounts to when nothing has succeeded for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspicion {
    None,
    IfLanesAreBlocked,
    Outage,
}

impl Streak {
    pub(super) fn is_empty(&self) -> bool {
        self.lanes() == 0
    }

    /// The lanes that have failed for the first time.
    pub(super) fn lanes(&self) -> usize {
        self.first.lanes + self.unnumbered
    }

    /// `is_recent` says whether the call began after the first failure.
    pub(super) fn note_success(&mut self, call: &Call, is_recent: bool) {
        self.unnumbered_row = 0;
        self.unnumbered = if is_recent { 0 } else { self.unnumbered };
        self.last_succeeded = self.last_succeeded.max(call.serial);
        while let Some(earlier) = self.calls.first_entry().filter(|it| *it.key() <= call.serial) {
            let FailedCall { first, others, .. } = earlier.remove();
            self.first.lanes -= first.lanes;
            self.first.failures -= first.failures;
            self.others -= others;
            first.only_lane.iter().for_each(|lane| _ = self.lanes.remove(lane));
        }
    }

    /// `is_numbered` says whether the call began when it got its serial.
    pub(super) fn note_failure(
        &mut self,
        call: &Call,
        first: FirstFailures,
        is_numbered: bool,
        now: Instant,
    ) {
        if !is_numbered {
            self.unnumbered += first.lanes;
            self.unnumbered_row += first.lanes;
        } else if call.serial >= self.last_succeeded {
            self.last_failed = self.last_failed.max(call.serial);
            if first.lanes > 0 && first.only_lane.is_none_or(|lane| self.lanes.insert(lane)) {
                self.first.lanes += first.lanes;
                self.first.failures += first.failures;
                self.calls.insert(call.serial, FailedCall { first, at: now, others: 0 });
            } else if let Some((_, before)) = self.calls.range_mut(..call.serial).next_back() {
                before.others += 1;
                self.others += 1;
            }
        }
    }

    /// Whether it has at least so many first failures.
    pub(super) fn has(&self, failures: usize) -> bool {
        self.unnumbered_row >= failures
            || self.first.failures + self.unnumbered_row >= failures && self.is_unbroken()
    }

    /// Judges a streak that is too short by itself. `enough` lanes make an outage.
    pub(super) fn suspicion(&self, enough: usize, silence: Duration) -> Suspicion {
        let times = || self.calls.values().map(|call| call.at);
        let spread = times().max().zip(times().min()).map(|(last, first)| last - first);
        let is_spread = self.lanes() >= LANES_OVER_TIME && spread.is_some_and(|it| it >= silence);
        match self.is_unbroken() {
            true if is_spread || self.lanes() >= enough => Suspicion::Outage,
            true if self.lanes() >= BLOCKED_LANES => Suspicion::IfLanesAreBlocked,
            _ => Suspicion::None,
        }
    }

    /// Whether few of the calls between its first and its last are still running.
    fn is_unbroken(&self) -> bool {
        let Some((first, _)) = self.calls.first_key_value() else { return true };
        let running = self.last_failed - first + 1 - self.calls.len() as u64 - self.others;
        3 * running <= self.calls.len() as u64
    }

    pub(super) fn verify(&self) {
        let serials = self.last_succeeded..=self.last_failed;
        assert!(self.calls.keys().all(|serial| serials.contains(serial)));
        assert_eq!(self.others, self.calls.values().map(|call| call.others).sum());
        assert_eq!(self.first.lanes, self.calls.values().map(|call| call.first.lanes).sum());
    }
}
