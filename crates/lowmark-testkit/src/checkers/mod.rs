//! A checker for each guarantee. They read a history, and use none of lowmark's internal state.

mod members;
mod partition;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::BTreeMap;

use self::members::Members;
use self::partition::Partition;
use crate::{Entry, Log};

/// One of lowmark's guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// No commit or checkpoint claims an unfinished record.
    NoSkip,
    /// Within an ownership, a lane's records start in order and never overlap.
    Order,
    /// The first unfinished record of every lane starts by the end, and soon after its turn has come.
    NoStall,
    /// Nothing runs again that was committed, or that finished before a clean revoke.
    NoNeedlessReplay,
    /// No commit counts work that ended after its ownership, or falls back.
    Fenced,
    /// Resident and self-reported memory stay within their bounds, and a shutdown within its
    /// deadline.
    Bounded,
}

/// A broken guarantee.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Which one.
    pub guarantee: Guarantee,
    /// What happened.
    pub details: String,
}

/// Every violation in a history.
pub fn check(history: &[Entry]) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut allowed_ticks = 0;
    let mut logs: BTreeMap<Log, Vec<(usize, &Entry)>> = BTreeMap::new();
    for (time, entry) in history.iter().enumerate() {
        match entry {
            Entry::Written { log, .. }
            | Entry::Exempt { log, .. }
            | Entry::LatestOnly { log }
            | Entry::Truncated { log, .. }
            | Entry::Assigned { log, .. }
            | Entry::Revoked { log, .. }
            | Entry::Started { log, .. }
            | Entry::Ended { log, .. }
            | Entry::GivenUp { log, .. }
            | Entry::Tick { log, .. }
            | Entry::Committed { log, .. } => logs.entry(*log).or_default().push((time, entry)),
            Entry::MayWait { ticks } => allowed_ticks = allowed_ticks.max(*ticks),
            Entry::Used { member, what, used, allowed } if used > allowed => {
                let details = format!("member {member} used {used} {what:?}, of {allowed} allowed");
                violations.push(Violation { guarantee: Guarantee::Bounded, details });
            }
            _ => {}
        }
    }
    let members = Members::new(history);
    for (log, entries) in logs {
        violations.extend(Partition::new(log, &members, allowed_ticks).check(&entries));
    }
    violations
}
