//! What a call needs before it may start: a slot, a token of the rate limit, and room under the throttle's limit.

use std::time::Instant;

use super::rate::{self, Rate};
use super::slot_count::SlotCount;
use super::throttle::{Call, CallsEnded, Probe, Throttle, Throttled};
use crate::evidence::{Standing, Trouble};
use crate::pipeline::limits::Limits;
use crate::pipeline::partition::{Backlog, Pick};
use crate::pipeline::ticket::{AttemptKind, Ticket};

/// A slot, with the records of its one call: a batch, or a probe.
pub(in crate::pipeline) struct Job {
    pub(in crate::pipeline) call: Call,
    pub(in crate::pipeline) records: Vec<Ticket>,
}

/// In its methods, `ready` says for each kind of attempt whether any partition has one ready.
pub(in crate::pipeline) struct Permits {
    pub(in crate::pipeline) slots: SlotCount,
    rate: Option<Rate>,
    throttle: Throttle,
}

impl Permits {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            slots: SlotCount::new(limits.concurrency),
            rate: limits.rate.map(|rate| Rate::new(rate.into(), rate::BURST_SECONDS)),
            throttle: Throttle::new(limits.throttle),
        }
    }

    pub(in crate::pipeline) fn trouble(&self) -> Trouble {
        self.throttle.trouble()
    }

    pub(in crate::pipeline) fn throttled(&self) -> Option<Throttled> {
        self.throttle.throttled()
    }

    /// Whether the throttle lets only probes start.
    pub(in crate::pipeline) fn is_probing(&self) -> bool {
        self.trouble() == Trouble::Outage
    }

    /// Whether the throttle must hear of each slow call as it ends.
    pub(super) fn is_watching(&self) -> bool {
        self.throttle.is_watching()
    }

    /// Whether every turn must end with its present record.
    pub(super) fn recalls_workers(&self) -> bool {
        self.slots.busy() > self.slots.concurrency() || self.trouble() != Trouble::None
    }

    /// Whether the throttle lets a call start now.
    pub(super) fn may_call(&self) -> bool {
        self.throttle.may_call()
    }

    /// How many records may start now, given a slot.
    pub(super) fn tokens(&self) -> usize {
        if self.may_call() { self.rate.as_ref().map_or(usize::MAX, Rate::tokens) } else { 0 }
    }

    /// Under the throttle the kinds do not simply alternate. A downstream that refuses every other call would then
    /// refuse every retry, and its records would pass for bad ones.
    pub(super) fn next_kind(&self, ready: [bool; 2]) -> Option<AttemptKind> {
        let is_throttled = self.trouble() != Trouble::None;
        self.slots.next_kind(ready, is_throttled.then(|| self.throttle.random().is_multiple_of(2)))
    }

    /// The probe that is due, and which record it is to take.
    pub(super) fn next_probe(&self, ready: [bool; 2]) -> Option<(Probe, AttemptKind, Pick)> {
        use AttemptKind::{First, Retry};
        let ((probe, is_after_first_burst), random) =
            (self.throttle.next_probe()?, self.throttle.random());
        Some(match (probe, ready) {
            // The run of bad records may also be the last thing that has been read.
            (Probe::Far, [true, _]) if is_after_first_burst && random.is_multiple_of(4) => {
                (probe, First, Pick::Any(random / 4))
            }
            (Probe::Far, [true, _]) => (probe, First, Pick::Highest),
            (_, [_, true]) => (Probe::Near, Retry, Pick::Any(random)),
            _ => (Probe::Near, First, Pick::Lowest),
        })
    }

    /// Takes a slot for a turn of up to so many records. Returns how many it gets tokens for.
    pub(super) fn begin_turn(
        &mut self,
        kind: AttemptKind,
        records: usize,
        ready: [bool; 2],
        now: Instant,
    ) -> (Call, u8) {
        self.slots.take(kind);
        self.slots.count_starts(kind, 1, ready);
        // The two kinds take turns record by record, and the throttle paces each call.
        let is_short = ready[AttemptKind::Retry as usize] || self.trouble() != Trouble::None;
        let (most, slots) = (if is_short { 0 } else { records - 1 }, self.slots.concurrency());
        let further = self.rate.as_mut().map_or(most, |rate| rate.spend_and_lend(most, slots));
        (self.throttle.begin(kind, None, now), 1 + further as u8)
    }

    /// Takes a turn's unspent tokens back.
    pub(super) fn end_turn(&mut self, granted: u8, started: u8) {
        if let Some(rate) = &mut self.rate {
            rate.take_back(usize::from(granted - 1), usize::from(granted - started));
        }
    }

    /// Takes the tokens for so many records of a job.
    pub(super) fn spend(&mut self, kind: AttemptKind, records: usize, ready: [bool; 2]) {
        self.slots.count_starts(kind, records, ready);
        self.rate.iter_mut().for_each(|rate| rate.spend(records));
    }

    /// Takes a slot for records that have their tokens. A batch that was gathered before the probes began serves as one.
    pub(super) fn begin_job(
        &mut self,
        kind: AttemptKind,
        probe: Option<Probe>,
        records: Vec<Ticket>,
        now: Instant,
    ) -> Job {
        let probe = probe.or(self.throttle.next_probe().map(|_| Probe::Near));
        let mut call = self.throttle.begin(kind, probe, now);
        call.standing = Standing::of(&records);
        self.slots.take(kind);
        Job { call, records }
    }

    /// Takes a slot back, and tells the throttle how its calls have ended.
    pub(super) fn end_calls(
        &mut self,
        ended: CallsEnded,
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) {
        self.throttle.end(ended, (self.slots.concurrency(), self.slots.busy()), backlog, now);
        self.slots.throttle_to(self.throttle.slots());
        self.slots.give_back(ended.call.kind);
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.rate.as_ref().and_then(Rate::timeout).into_iter().chain(self.throttle.timeout()).min()
    }

    /// Whether [`handle_timeout`](Self::handle_timeout) must be called, to start a timer.
    pub(super) fn needs_timer(&self) -> bool {
        self.rate.as_ref().is_some_and(Rate::needs_timer) || self.throttle.needs_timer()
    }

    pub(super) fn handle_timeout(
        &mut self,
        ready: [bool; 2],
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) {
        self.rate.iter_mut().for_each(|rate| rate.refill(now));
        let slots = (self.slots.concurrency(), self.slots.busy());
        self.throttle.handle_timeout(slots, ready.contains(&true), backlog, now);
        self.slots.throttle_to(self.throttle.slots());
    }

    pub(super) fn verify(&self) {
        self.rate.iter().for_each(Rate::verify);
        self.throttle.verify(self.slots.busy());
    }
}
