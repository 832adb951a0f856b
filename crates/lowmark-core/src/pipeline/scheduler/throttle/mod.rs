//! Protects the downstream: finds its capacity, and waits out its outages.
//!
//! ```text
//! Throttle    numbers the calls, and does nothing else until one fails
//! Watch       from then on gives each call's end to the parts below
//! Outage      Streak: do all calls fail?   Probes: is it back, or are the records bad?
//! Capacity    Round: what has a Level led to?   Baseline, Retries, Queueing: why?
//! Running     which calls hang?
//! ```
//!
//! A *call* is one attempt at a record or a batch.

mod baseline;
mod capacity;
mod level;
mod outage;
mod probes;
mod queueing;
mod retries;
mod round;
mod running;
mod streak;
mod watch;

use std::time::Instant;

pub(in crate::pipeline) use self::probes::Probe;
use self::watch::Watch;
use crate::evidence::{Evidence, Standing, Trouble};
use crate::hash_key;
use crate::pipeline::limits::ThrottleLimits;
use crate::pipeline::partition::Backlog;
use crate::pipeline::ticket::AttemptKind;

/// Why fewer calls are made than the settings allow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Throttled {
    /// The downstream fails under more than so many calls at once, or so many a second.
    Overload {
        /// The most calls at once.
        slots: usize,
        /// The most calls a second.
        rate: f64,
    },
    /// Calls have just failed in a row, and probes are to show why.
    Doubt,
    /// The probes fail too.
    Outage {
        /// When they began.
        since: Instant,
    },
}

/// A call that has begun, or the first one of a turn.
#[derive(Clone, Copy, Debug)]
pub(in crate::pipeline) struct Call {
    serial: u64,
    began: Instant,
    pub(in crate::pipeline) kind: AttemptKind,
    pub(in crate::pipeline) standing: Standing,
    probe: Option<Probe>,
}

/// A turn's calls. All but the last have succeeded.
#[derive(Clone, Copy)]
pub(in crate::pipeline) struct CallsEnded {
    pub(in crate::pipeline) call: Call,
    pub(in crate::pipeline) calls: u8,
    pub(in crate::pipeline) last: Evidence,
    pub(in crate::pipeline) is_quick: bool,
}

/// What the throttle needs to know of the scheduler.
struct Situation<B> {
    /// The user's number of slots, and those in use.
    ceiling: usize,
    busy: usize,
    backlog: B,
    next_call: u64,
}

pub(super) struct Throttle {
    /// There are none if it is turned off.
    limits: Option<ThrottleLimits>,
    next_call: u64,
    /// The latest time that it has been told. A quick worker's may be a little old.
    now: Option<Instant>,
    last_success: Option<Instant>,
    watch: Option<Box<Watch>>,
}

impl Throttle {
    pub(super) fn new(limits: Option<ThrottleLimits>) -> Self {
        Self { limits, next_call: 0, now: None, last_success: None, watch: None }
    }

    pub(super) fn trouble(&self) -> Trouble {
        self.watch.as_ref().map_or(Trouble::None, |watch| watch.trouble())
    }

    pub(super) fn throttled(&self) -> Option<Throttled> {
        self.watch.as_ref()?.throttled()
    }

    /// Whether calls have lately failed, so that it must hear of each slow one as it ends.
    pub(super) fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    /// The most slots that may be in use.
    pub(super) fn slots(&self) -> usize {
        self.watch.as_ref().map_or(usize::MAX, |watch| watch.slots())
    }

    pub(super) fn may_call(&self) -> bool {
        self.watch.as_ref().is_none_or(|watch| watch.may_call())
    }

    /// A number that is the same for a schedule, but follows no pattern from call to call.
    pub(super) fn random(&self) -> u64 {
        hash_key(&self.next_call.to_le_bytes())
    }

    /// The probe that the next call is to be, and whether their first burst is over.
    pub(super) fn next_probe(&self) -> Option<(Probe, bool)> {
        self.watch.as_ref()?.next_probe()
    }

    pub(super) fn begin(&mut self, kind: AttemptKind, probe: Option<Probe>, now: Instant) -> Call {
        let call = Call {
            serial: self.next_call,
            began: self.note_time(now),
            kind,
            standing: Standing::Clean,
            probe,
        };
        self.next_call += 1;
        self.watch.iter_mut().for_each(|watch| watch.begin(&call));
        call
    }

    /// `ceiling` is the user's number of slots, and `busy` those in use, this call's included.
    pub(super) fn end(
        &mut self,
        ended: CallsEnded,
        (ceiling, busy): (usize, usize),
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) {
        let now = self.note_time(now);
        if ended.calls > 1 || ended.calls == 1 && ended.last == Evidence::Succeeded {
            self.last_success = Some(now);
        }
        if matches!(ended.last, Evidence::Failed(it) if it.standing == Standing::Clean)
            && self.watch.is_none()
        {
            let new = |limits| {
                Box::new(Watch::new(limits, (self.next_call, busy), self.last_success, now))
            };
            self.watch = self.limits.map(new);
        }
        match &mut self.watch {
            Some(watch) if ended.calls == 0 => watch.take_back(&ended.call, now),
            Some(watch) => watch.end(
                ended,
                &Situation { ceiling, busy, backlog, next_call: self.next_call },
                now,
            ),
            None => {}
        }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.watch.as_ref()?.timeout()
    }

    /// See [`Rate::needs_timer`](super::rate::Rate::needs_timer).
    pub(super) fn needs_timer(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.needs_timer())
    }

    pub(super) fn handle_timeout(
        &mut self,
        (ceiling, busy): (usize, usize),
        has_ready_records: bool,
        backlog: impl Fn() -> Backlog,
        now: Instant,
    ) {
        let now = self.note_time(now);
        let is_holding = has_ready_records && (!self.may_call() || busy >= self.slots());
        let situation = Situation { ceiling, busy, backlog, next_call: self.next_call };
        self.watch.take_if(|watch| !watch.handle_timeout(&situation, is_holding, now));
    }

    fn note_time(&mut self, now: Instant) -> Instant {
        *self.now.insert(self.now.map_or(now, |known| known.max(now)))
    }

    pub(super) fn verify(&self, busy: usize) {
        self.watch.iter().for_each(|watch| watch.verify(busy));
    }
}
