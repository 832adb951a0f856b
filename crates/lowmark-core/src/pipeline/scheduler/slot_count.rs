//! How many slots are in use, and whether the next goes to a first attempt or to a retry.
//!
//! While both kinds of attempt are ready, each gets half of the slots and half of the starts at least,
//! and so half of a rate limit.

use crate::pipeline::ticket::AttemptKind;

pub(in crate::pipeline) struct SlotCount {
    concurrency: usize,
    /// The most that `concurrency` may be set to.
    cap: usize,
    /// The most that the throttle lets be used.
    throttled_to: usize,
    /// For each kind of attempt, the slots in use.
    busy: [usize; 2],
    /// The retries less the first attempts that have started while both kinds were ready.
    balance: isize,
    /// The workers that hold no slot, and are about to ask for one.
    searching: usize,
}

impl SlotCount {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            concurrency,
            cap: usize::MAX,
            throttled_to: usize::MAX,
            busy: [0; 2],
            balance: 0,
            searching: 0,
        }
    }

    pub(in crate::pipeline) fn concurrency(&self) -> usize {
        self.concurrency
    }

    pub(in crate::pipeline) fn set_concurrency(&mut self, concurrency: usize) {
        self.concurrency = concurrency.min(self.cap);
    }

    pub(in crate::pipeline) fn cap(&mut self, most: usize) {
        self.cap = most;
        self.set_concurrency(self.concurrency);
    }

    pub(super) fn throttle_to(&mut self, most: usize) {
        self.throttled_to = most;
    }

    /// How many may be in use.
    pub(in crate::pipeline) fn limit(&self) -> usize {
        self.concurrency.min(self.throttled_to)
    }

    pub(in crate::pipeline) fn busy(&self) -> usize {
        self.busy.iter().sum()
    }

    pub(in crate::pipeline) fn free(&self) -> usize {
        self.limit().saturating_sub(self.busy())
    }

    pub(super) fn take(&mut self, kind: AttemptKind) {
        self.busy[kind as usize] += 1;
    }

    pub(in crate::pipeline) fn give_back(&mut self, kind: AttemptKind) {
        self.busy[kind as usize] -= 1;
    }

    /// The kind whose turn it is, of those that are `ready`. With a `coin`, that decides in place of the turns.
    pub(super) fn next_kind(&self, ready: [bool; 2], coin: Option<bool>) -> Option<AttemptKind> {
        let has_half = |kind: AttemptKind| self.busy[kind as usize] >= self.limit().div_ceil(2);
        Some(match ready {
            [false, false] => return None,
            [true, false] => AttemptKind::First,
            [false, true] => AttemptKind::Retry,
            _ if coin == Some(true) && self.limit() <= 2 => AttemptKind::First,
            _ if coin == Some(false) && self.limit() <= 2 => AttemptKind::Retry,
            _ if has_half(AttemptKind::Retry) => AttemptKind::First,
            _ if has_half(AttemptKind::First) => AttemptKind::Retry,
            _ if coin.unwrap_or(self.balance > 0) => AttemptKind::First,
            _ => AttemptKind::Retry,
        })
    }

    /// Counts records that have started. They count only against a kind that is `ready`, and a kind
    /// that goes out of turn, because the other has its slots, owes nothing for it.
    pub(super) fn count_starts(&mut self, kind: AttemptKind, records: usize, ready: [bool; 2]) {
        match kind {
            AttemptKind::First if self.balance > 0 => self.balance -= records as isize,
            AttemptKind::Retry if self.balance <= 0 && ready[AttemptKind::First as usize] => {
                self.balance += records as isize;
            }
            _ => {}
        }
    }

    /// How many more workers should look for work, if there is some and `most` may search at once.
    pub(super) fn workers_needed(&self, most: usize) -> usize {
        self.free().min(most).saturating_sub(self.searching)
    }

    pub(in crate::pipeline) fn begin_search(&mut self, workers: usize) {
        self.searching += workers;
    }

    pub(in crate::pipeline) fn end_search(&mut self) {
        self.searching = self.searching.saturating_sub(1);
    }
}
