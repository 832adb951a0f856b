//! The timers and the requests that cause commits.

use std::time::{Duration, Instant};

use crate::Backoff;

/// An idle partition is committed again this often, because the broker expires the old commits of
/// a group that has no subscription (KIP-211). Its shortest retention is a minute.
pub(super) const REFRESH: Duration = Duration::from_secs(20);
/// The wait after a commit or a write that has failed.
pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), cap: Duration::from_secs(1) };

#[derive(Default)]
pub(super) struct CommitSchedule {
    /// `None` for commits on request only.
    interval: Option<Duration>,
    interval_ends_at: Option<Instant>,
    /// Whether the next plan takes all progress, though the interval has not ended.
    is_interval_cut_short: bool,
    /// When idle partitions are next looked for, whatever the commit interval is.
    refresh_at: Option<Instant>,
    /// When the unsent commits are sent. Nothing is sent before.
    retry_at: Option<Instant>,
    /// The commits that have failed in a row.
    failures: u32,
    /// The requests that no commit has been sent for.
    waiting: Requests,
    last_request: u64,
}

/// Some of the user's requests for a commit, oldest first.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) numbers: Vec<u64>,
    /// Whether one of them is from a hook.
    pub(super) has_hook: bool,
}

/// The reasons to commit now. There may be none.
#[must_use]
pub(super) struct Due {
    /// The plan must answer these.
    pub(super) requests: Requests,
    pub(super) is_retry: bool,
    pub(super) is_refresh: bool,
    pub(super) is_interval_end: bool,
}

impl CommitSchedule {
    pub(super) fn set_interval(&mut self, interval: Option<Duration>) {
        self.interval = interval;
    }

    pub(super) fn has_interval(&self) -> bool {
        self.interval.is_some()
    }

    pub(super) fn waiting(&self) -> &[u64] {
        &self.waiting.numbers
    }

    pub(super) fn last_request(&self) -> u64 {
        self.last_request
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.retry_at.or(self.interval_ends_at.into_iter().chain(self.refresh_at).min())
    }

    pub(super) fn request(&mut self, request: u64, is_from_hook: bool) {
        self.waiting.numbers.push(request);
        self.waiting.has_hook |= is_from_hook;
        self.last_request = request;
    }

    pub(super) fn cut_interval_short(&mut self) {
        self.is_interval_cut_short = true;
    }

    /// Sends the unsent commits now, or at the end of a back-off.
    pub(super) fn retry_soon(&mut self, now: Instant) {
        self.retry_at.get_or_insert(now);
    }

    /// Sends the unsent commits now. These requests wait for that try.
    pub(super) fn retry_now(&mut self, requests: Requests, now: Instant) {
        self.waiting.numbers.splice(..0, requests.numbers);
        self.waiting.has_hook |= requests.has_hook;
        self.retry_at = Some(now);
    }

    pub(super) fn succeeded(&mut self) {
        self.failures = 0;
    }

    pub(super) fn back_off(&mut self, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        self.retry_at = Some(now + RETRY.delay(self.failures, 0.0));
    }

    /// Takes what is due, unless a back-off is running.
    #[must_use]
    pub(super) fn take_due(&mut self, now: Instant) -> Option<Due> {
        if self.retry_at.is_some_and(|at| now < at) {
            return None;
        }
        let has_ended = self.interval.is_some_and(|it| fires(&mut self.interval_ends_at, it, now));
        Some(Due {
            requests: std::mem::take(&mut self.waiting),
            is_retry: self.retry_at.take().is_some(),
            is_refresh: fires(&mut self.refresh_at, REFRESH, now) || has_ended,
            is_interval_end: std::mem::take(&mut self.is_interval_cut_short) || has_ended,
        })
    }

    pub(super) fn verify(&self) {
        assert!(!self.waiting.has_hook || !self.waiting.numbers.is_empty(), "no hook has asked");
        assert!(self.waiting.numbers.last().is_none_or(|&last| last <= self.last_request));
        assert!(self.interval.is_some() || self.interval_ends_at.is_none(), "commits are manual");
    }
}

/// Whether a timer is due. If it is, or is not running, it is started again.
fn fires(timer: &mut Option<Instant>, period: Duration, now: Instant) -> bool {
    let is_due = timer.take_if(|at| *at <= now).is_some();
    timer.get_or_insert(now + period);
    is_due
}
