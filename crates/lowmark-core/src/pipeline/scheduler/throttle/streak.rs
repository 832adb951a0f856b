//! The calls that have failed in a row: those that began after the last call that succeeded.
//!
//! A failure is often quicker than a success, so the order in which calls end says little. Many failures can come
//! back while every other call is still on its way to succeed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Call;

/// So many lanes suffice if they have begun to fail at different times.
const LANES_OVER_TIME: usize = 8;
/// So many suffice if no other lane can run, and records wait behind them.
const BLOCKED_LANES: usize = 3;

#[derive(Default)]
pub(super) struct Streak {
    /// The calls in which lanes have failed for the first time, by serial: how many lanes, and when.
    new: BTreeMap<u64, (usize, Instant)>,
    /// The other calls that have ended without success since the first of those began.
    others: u64,
    /// The highest serial that has ended without success, and with it.
    last_failed: u64,
    last_succeeded: u64,
    /// First failures at the end of a turn of several records, whose serial is that of the turn's first.
    /// Any success ends their row. A success whose call is known to have begun later ends their count.
    unnumbered_row: usize,
    unnumbered: usize,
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
        self.calls() == 0
    }

    /// The calls with first failures.
    pub(super) fn calls(&self) -> usize {
        self.new.len() + self.unnumbered
    }

    /// `is_recent` says whether the call began after the first failure.
    pub(super) fn note_success(&mut self, call: &Call, is_recent: bool) {
        self.unnumbered_row = 0;
        self.unnumbered = if is_recent { 0 } else { self.unnumbered };
        self.last_succeeded = self.last_succeeded.max(call.serial);
        while self
            .new
            .first_entry()
            .filter(|it| *it.key() <= call.serial)
            .map(|it| it.remove())
            .is_some()
        {
            self.others = 0;
        }
    }

    /// `is_numbered` says whether the call began when it got its serial.
    pub(super) fn note_failure(
        &mut self,
        call: &Call,
        new_lanes: usize,
        is_numbered: bool,
        now: Instant,
    ) {
        if !is_numbered {
            self.unnumbered += new_lanes.min(1);
            self.unnumbered_row += new_lanes.min(1);
        } else if call.serial >= self.last_succeeded {
            self.last_failed = self.last_failed.max(call.serial);
            if new_lanes > 0 {
                self.new.insert(call.serial, (new_lanes, now));
            } else if self.new.first_key_value().is_none_or(|(&first, _)| first < call.serial) {
                self.others += u64::from(!self.is_empty());
            }
        }
    }

    /// Whether at least so many calls have failed in a row.
    pub(super) fn has(&self, calls: usize) -> bool {
        self.unnumbered_row >= calls
            || self.new.len() + self.unnumbered_row >= calls && self.is_unbroken()
    }

    /// Judges a streak that is too short by itself. `enough` lanes make an outage.
    pub(super) fn suspicion(&self, enough: usize, silence: Duration) -> Suspicion {
        let lanes = self.unnumbered + self.new.values().map(|&(lanes, _)| lanes).sum::<usize>();
        let times = || self.new.values().map(|&(_, at)| at);
        let spread = times().max().zip(times().min()).map(|(last, first)| last - first);
        let is_spread = lanes >= LANES_OVER_TIME && spread.is_some_and(|it| it >= silence);
        match self.is_unbroken() {
            true if is_spread || lanes >= enough && self.others > 0 => Suspicion::Outage,
            true if lanes >= BLOCKED_LANES && self.others > 0 => Suspicion::IfLanesAreBlocked,
            _ => Suspicion::None,
        }
    }

    /// Whether three quarters of the calls between its first and its last have failed. The rest still run.
    fn is_unbroken(&self) -> bool {
        let Some((first, _)) = self.new.first_key_value() else { return true };
        4 * (self.new.len() as u64 + self.others) >= 3 * (self.last_failed - first + 1)
    }

    pub(super) fn verify(&self) {
        let serials = self.last_succeeded..=self.last_failed;
        assert!(self.new.keys().all(|serial| serials.contains(serial)));
    }
}
