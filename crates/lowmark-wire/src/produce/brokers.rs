//! The connections to the partitions' leaders.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::clock::Clock;
use super::messages::Channel;
use crate::config::ProduceConfig;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    Connecting,
    Idle,
    Busy,
}

#[derive(Default)]
struct Broker {
    connections: Vec<State>,
    /// The tries to connect that have failed in a row, and why the last one did.
    failures: u32,
    error: Option<String>,
    connects_at: Option<Instant>,
    throttled_until: Option<Instant>,
}

impl Broker {
    fn find(&self, state: State) -> Option<usize> {
        self.connections.iter().position(|&it| it == state)
    }

    fn is_open(&self) -> bool {
        self.find(State::Idle).or(self.find(State::Busy)).is_some()
    }
}

#[derive(Default)]
pub(super) struct Brokers(BTreeMap<i32, Broker>);

impl Brokers {
    pub(super) fn is_open(&self, broker: i32) -> bool {
        self.0.get(&broker).is_some_and(Broker::is_open)
    }

    /// Why a broker is taken to be down. It is until a connection to it succeeds.
    pub(super) fn error(&self, broker: i32) -> Option<&str> {
        self.0.get(&broker).filter(|it| !it.is_open())?.error.as_deref()
    }

    /// Whether the broker's quota allows a request.
    pub(super) fn is_within_quota(&self, broker: i32, clock: &mut Clock) -> bool {
        clock.has_reached(self.0.get(&broker).and_then(|it| it.throttled_until))
    }

    /// A broker whose quota allows no request.
    pub(super) fn throttling(&self, now: Instant) -> Option<i32> {
        self.0.iter().find(|(_, it)| it.throttled_until > Some(now)).map(|(&broker, _)| broker)
    }

    pub(super) fn take_idle(&mut self, broker: i32) -> Option<Channel> {
        let known = self.0.get_mut(&broker)?;
        let number = known.find(State::Idle)?;
        known.connections[number] = State::Busy;
        Some(Channel::Leader { broker, number })
    }

    /// A further connection to open now. They are opened one at a time.
    pub(super) fn connect(
        &mut self,
        broker: i32,
        config: &ProduceConfig,
        clock: &mut Clock,
    ) -> Option<Channel> {
        let known = self.0.entry(broker).or_default();
        known.connections.resize(config.connections, State::Closed);
        let number = known.find(State::Closed)?;
        if known.find(State::Connecting).is_some() || !clock.has_reached(known.connects_at) {
            return None;
        }
        known.connections[number] = State::Connecting;
        Some(Channel::Leader { broker, number })
    }

    /// Takes the reply to any request.
    pub(super) fn answered(
        &mut self,
        broker: i32,
        number: usize,
        throttle: Duration,
        now: Instant,
    ) {
        let known = self.get(broker);
        if std::mem::replace(&mut known.connections[number], State::Idle) == State::Connecting {
            (known.failures, known.error, known.connects_at) = (0, None, None);
        }
        known.throttled_until = known.throttled_until.max(Some(now + throttle));
    }

    pub(super) fn failed(
        &mut self,
        (broker, number): (i32, usize),
        why: &str,
        config: &ProduceConfig,
        now: Instant,
        jitter: f64,
    ) {
        let known = self.get(broker);
        if std::mem::replace(&mut known.connections[number], State::Closed) == State::Connecting {
            known.failures = known.failures.saturating_add(1);
            known.error = Some(why.to_owned());
            let wait = config.client.reconnect_backoff.delay(known.failures, jitter);
            known.connects_at = Some(now + wait);
        } else {
            // What has ended one has most likely ended the others, and a request would be left in doubt.
            let idle = known.connections.iter_mut().filter(|it| **it == State::Idle);
            idle.for_each(|it| *it = State::Closed);
        }
    }

    /// The Produce requests in flight.
    pub(super) fn busy(&self) -> usize {
        self.0.values().flat_map(|it| &it.connections).filter(|&&it| it == State::Busy).count()
    }

    fn get(&mut self, broker: i32) -> &mut Broker {
        self.0.get_mut(&broker).expect("a report follows a command")
    }
}
