//! Model downstreams, on virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use lowmark_core::Class;

use crate::helpers::ms;

/// What a downstream does with more calls than it can serve.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Unlimited,
    /// It refuses a call at once while so many run.
    Refuses(usize),
    /// So many workers serve a queue, also for callers who have left.
    Queues(usize),
    /// A pool of so many connections, which a caller stops waiting for.
    Pool(usize),
    /// It takes so many calls a second, and saves up for a second.
    Bucket(f64),
    /// It takes so many calls in each second of the clock.
    Window(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Downstream {
    /// Each kind, and the time from which it holds.
    pub(super) kinds: Vec<(Duration, Kind)>,
    /// The mean time that it takes to serve a call.
    pub(super) latency: Duration,
    /// From this time on, calls take four times as long.
    pub(super) slows_at: Duration,
    /// Whether one call in a hundred takes fifty times as long.
    pub(super) has_long_tail: bool,
    /// When the caller gives a call up.
    pub(super) timeout: Duration,
    pub(super) down: Range<Duration>,
    /// A time within that in which it is up.
    pub(super) gap: Range<Duration>,
    /// Whether calls hang while it is down.
    pub(super) hangs: bool,
    /// How a call fails that its rate limit refuses.
    pub(super) refusal: Class,
    /// How long that takes.
    pub(super) refusal_time: Duration,
    /// What its clock shows at the start.
    pub(super) clock: Duration,
}

impl Downstream {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            kinds: vec![(ms(0), kind)],
            latency: ms(50),
            slows_at: Duration::MAX,
            has_long_tail: false,
            timeout: ms(30_000),
            down: ms(0)..ms(0),
            gap: ms(0)..ms(0),
            hangs: false,
            refusal_time: ROUND_TRIP,
            clock: ms(0),
            refusal: Class::RetryAfter(ms(1000)),
        }
    }
}

pub(super) struct Server {
    pub(super) setup: Downstream,
    /// When each call that it has taken ends.
    busy: BinaryHeap<Reverse<Duration>>,
    tokens: f64,
    last_call: Duration,
}

/// The time of a refusal.
pub(super) const ROUND_TRIP: Duration = Duration::from_micros(500);

impl Server {
    pub(super) fn new(setup: Downstream) -> Self {
        Self { setup, busy: BinaryHeap::new(), tokens: 0.0, last_call: ms(0) }
    }

    pub(super) fn service_time(&self, random: &mut Rng) -> Duration {
        let tail = if self.setup.has_long_tail && random.u8(..100) == 0 { 50.0 } else { 1.0 };
        self.setup.latency.mul_f64(tail * (0.8 + 0.4 * random.f64()))
    }

    /// How long a call takes, and how it fails, if it does.
    pub(super) fn call(&mut self, now: Duration, random: &mut Rng) -> (Duration, Option<Class>) {
        let Downstream { timeout, hangs, refusal, clock, .. } = self.setup;
        if self.setup.down.contains(&now) && !self.setup.gap.contains(&now) {
            return (if hangs { timeout } else { ROUND_TRIP }, Some(Class::Retry));
        }
        while self.busy.peek().is_some_and(|&Reverse(end)| end <= now) {
            self.busy.pop();
        }
        let last_call = std::mem::replace(&mut self.last_call, now.max(Duration::from_nanos(1)));
        let kind = self.setup.kinds.iter().rfind(|(from, _)| *from <= now).unwrap().1;
        let mut starts = now;
        match kind {
            Kind::Refuses(most) if self.busy.len() >= most => {
                return (ROUND_TRIP, Some(Class::Retry));
            }
            Kind::Queues(workers) | Kind::Pool(workers) => {
                while self.busy.len() >= workers {
                    starts = self.busy.peek().unwrap().0;
                    if matches!(kind, Kind::Pool(_)) && starts > now + timeout {
                        return (timeout, Some(Class::Retry));
                    }
                    self.busy.pop();
                }
            }
            Kind::Bucket(rate) => {
                self.tokens =
                    rate.min(self.tokens + rate * now.saturating_sub(last_call).as_secs_f64())
            }
            Kind::Window(calls)
                if last_call.is_zero()
                    || (now + clock).as_secs() > (last_call + clock).as_secs() =>
            {
                self.tokens = calls as f64
            }
            _ => {}
        }
        if matches!(kind, Kind::Bucket(_) | Kind::Window(_)) {
            if self.tokens < 1.0 {
                return (self.setup.refusal_time.mul_f64(0.5 + random.f64()), Some(refusal));
            }
            self.tokens -= 1.0;
        }
        let ends =
            starts + self.service_time(random) * if now < self.setup.slows_at { 1 } else { 4 };
        self.busy.push(Reverse(ends));
        match kind {
            Kind::Queues(_) if ends > now + timeout => (timeout, Some(Class::Retry)),
            _ => (ends - now, None),
        }
    }
}
