//! The problems that the consumer waits out. They show in the status and, at a limited rate, in
//! the log.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Where a problem comes from. Each source has at most one, which its next success clears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Token,
    Client,
    Fetch,
    Room,
    Outage,
    Hang,
    Group,
    Coordinator,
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

impl Source {
    /// How long its problem must last before it is logged. The status shows it at once. Only a
    /// source that reports a lasting problem again and again may have such a time.
    fn patience(self, has_started: bool) -> Duration {
        match self {
            // The broker refuses the commits that meet a rebalance, and they are repeated.
            Self::Commit => Duration::from_secs(5),
            // A new cluster creates its internal topics for the first request that needs them.
            Self::Lookup => Duration::from_secs(5),
            Self::Output if !has_started => Duration::from_secs(10),
            // A healthy rebalance waits for its slowest member's drain.
            Self::Coordinator => Duration::from_secs(15),
            _ => Duration::ZERO,
        }
    }
}

struct Problem {
    text: String,
    /// When it is to be logged, until it has been.
    log_at: Option<Instant>,
}

pub(crate) struct Problems {
    group: String,
    current: Mutex<BTreeMap<Source, Problem>>,
    has_started: AtomicBool,
    log: Throttle,
}

impl Problems {
    pub(crate) fn new(group: &str) -> Self {
        let (current, has_started, log) = Default::default();
        Self { group: group.to_owned(), current, has_started, log }
    }

    /// The cluster has answered, and the outputs are ready.
    pub(crate) fn note_started(&self) {
        self.has_started.store(true, Ordering::Relaxed);
    }

    pub(crate) fn set(&self, source: Source, problem: String) {
        let text = printable(&problem);
        if self.note(source, text.clone(), Instant::now()) {
            tracing::warn!(target: "lowmark", group = self.group, "{text}");
        }
    }

    /// Changes the text of a problem that has been logged.
    pub(crate) fn update(&self, source: Source, problem: &str) {
        self.current.lock().entry(source).and_modify(|it| it.text = printable(problem));
    }

    /// Stores a problem, and returns whether to log it.
    fn note(&self, source: Source, text: String, now: Instant) -> bool {
        let patience = source.patience(self.has_started.load(Ordering::Relaxed));
        let mut current = self.current.lock();
        let new = || Problem { text: String::new(), log_at: Some(now + patience) };
        let problem = current.entry(source).or_insert_with(new);
        problem.text = text;
        if problem.log_at.is_some_and(|at| now < at) {
            return false;
        }
        let is_new = problem.log_at.take().is_some();
        self.log.admit(now).is_some() || is_new && source != Source::DeadLetter
    }

    pub(crate) fn clear(&self, source: Source) {
        self.current.lock().remove(&source);
    }

    pub(crate) fn has(&self, source: Source) -> bool {
        self.current.lock().contains_key(&source)
    }

    pub(crate) fn list(&self) -> Vec<String> {
        self.current.lock().values().map(|problem| problem.text.clone()).collect()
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
    fn a_failed_commit_shows_at_once_and_is_logged_if_it_lasts() {
        let (problems, start) = (Problems::new("group"), Instant::now());
        let is_logged_after = |source, seconds| {
            problems.note(source, "refused".to_owned(), start + Duration::from_secs(seconds))
        };
        assert!(!is_logged_after(Source::Commit, 0));
        assert_eq!(problems.list(), ["refused"]);
        problems.clear(Source::Commit);
        let logged = [4, 8, 9].map(|seconds| is_logged_after(Source::Commit, seconds));
        assert_eq!(logged, [false, false, true]);
        assert!(is_logged_after(Source::Token, 9));
    }

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| throttle.admit(start)).count(), 5);
        assert_eq!(throttle.admit(start + Duration::from_secs(5)), Some(95));
        assert_eq!(throttle.admit(start + Duration::from_secs(6)), None);
    }
}
