//! The problems that the consumer waits out. They show in the status and, at a limited rate, in
//! the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Where a problem comes from. Each source has at most one, which its next success clears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Token,
    Client,
    Fetch,
    Room,
    Group,
    Lookup,
    Commit,
    Output,
    HeldBack,
    DeadLetter,
    Load,
    Leases,
    Marker,
    Transaction,
    Unreadable,
    Goal,
}

pub(crate) struct Problems {
    group: String,
    current: Mutex<BTreeMap<Source, String>>,
    log: Throttle,
}

impl Problems {
    pub(crate) fn new(group: &str) -> Self {
        Self { group: group.to_owned(), current: Mutex::default(), log: Throttle::default() }
    }

    pub(crate) fn set(&self, source: Source, problem: String) {
        let problem = printable(&problem);
        let is_new = self.current.lock().insert(source, problem.clone()).is_none();
        if self.log.admit(Instant::now()).is_some() || is_new && source != Source::DeadLetter {
            tracing::warn!(target: "lowmark", group = self.group, "{problem}");
        }
    }

    pub(crate) fn clear(&self, source: Source) {
        self.current.lock().remove(&source);
    }

    pub(crate) fn has(&self, source: Source) -> bool {
        self.current.lock().contains_key(&source)
    }

    pub(crate) fn list(&self) -> Vec<String> {
        self.current.lock().values().cloned().collect()
    }
}

/// Lets a few log lines through at once, and then one every few seconds.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    const PERIOD: Duration = Duration::from_secs(5);
    const BURST: u32 = 5;

    /// If a line may be written now, the number of lines that were held back before it.
    pub(crate) fn admit(&self, now: Instant) -> Option<u64> {
        let (paid_until, held_back) = &mut *self.0.lock();
        let next = paid_until.map_or(now, |until| until.max(now)) + Self::PERIOD;
        if next > now + Self::PERIOD * Self::BURST {
            *held_back += 1;
            return None;
        }
        *paid_until = Some(next);
        Some(std::mem::take(held_back))
    }
}

/// Text from elsewhere, made safe for one line of a log or a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| throttle.admit(start)).count(), 5);
        assert_eq!(throttle.admit(start + Duration::from_secs(5)), Some(95));
        assert_eq!(throttle.admit(start + Duration::from_secs(6)), None);
    }
}
