//! The brokers, and when and whom to ask for metadata.

use std::collections::BTreeMap;
use std::time::Instant;

use kafka_protocol::ResponseError;

use crate::config::{Address, ClientConfig};
use crate::plan::describe;

pub(crate) struct Cluster {
    brokers: BTreeMap<i32, Address>,
    /// Who is asked for metadata.
    asked: Address,
    next_candidate: usize,
    is_asking: bool,
    /// Whether something has shown that the metadata is out of date.
    is_stale: bool,
    answered_at: Option<Instant>,
    /// The earliest time for the next request, and how many have followed each other.
    not_before: Option<Instant>,
    repeats: u32,
    failing_since: Option<Instant>,
    problem: Option<String>,
    random: fastrand::Rng,
}

impl Cluster {
    pub(crate) fn new(config: &ClientConfig, random: &mut fastrand::Rng) -> Self {
        let first = random.usize(..config.bootstrap.len());
        Self {
            brokers: BTreeMap::new(),
            asked: config.bootstrap[first].clone(),
            next_candidate: first + 1,
            is_asking: false,
            is_stale: false,
            answered_at: None,
            not_before: None,
            repeats: 0,
            failing_since: None,
            problem: None,
            random: random.fork(),
        }
    }

    /// Starts from brokers that are known already, because the bootstrap servers may be gone.
    pub(crate) fn learn(&mut self, known: &Self) {
        if !known.brokers.is_empty() {
            (self.brokers, self.asked) = (known.brokers.clone(), known.asked.clone());
        }
    }

    pub(crate) fn address(&self, broker: i32) -> Option<&Address> {
        self.brokers.get(&broker)
    }

    pub(crate) fn addresses(&self) -> impl ExactSizeIterator<Item = &Address> {
        self.brokers.values()
    }

    pub(crate) fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub(crate) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// New partitions wait for their leaders, so earlier requests must not delay this one.
    pub(crate) fn refresh_at_once(&mut self) {
        self.is_stale = true;
        if self.failing_since.is_none() {
            (self.not_before, self.repeats) = (None, 0);
        }
    }

    /// When to ask next. While some partition cannot be fetched, that is again and again.
    pub(crate) fn due_at(
        &self,
        config: &ClientConfig,
        has_trouble: bool,
        now: Instant,
    ) -> Option<Instant> {
        match self.answered_at {
            _ if self.is_asking => None,
            Some(last) if !self.is_stale && !has_trouble => Some(last + config.metadata_interval?),
            _ => Some(self.not_before.unwrap_or(now)),
        }
    }

    pub(crate) fn ask(&mut self, config: &ClientConfig, now: Instant) -> Address {
        if self.not_before.is_some_and(|at| at + config.metadata_backoff.cap < now) {
            self.repeats = 0;
        }
        // A broker that is cut off from the controller goes on answering, with old leaders. So the
        // periodic refresh turns to the next broker, and so does a question that is repeated.
        let turns = self.failing_since.is_none() && (!self.is_stale || self.repeats >= 2);
        if turns && !self.brokers.is_empty() {
            let known = Vec::from_iter(self.brokers.values());
            self.asked = known[self.next_candidate % known.len()].clone();
            self.next_candidate += 1;
        }
        (self.is_asking, self.is_stale) = (true, false);
        self.asked.clone()
    }

    /// Returns whether the rest of the reply can be used.
    pub(crate) fn answered(
        &mut self,
        error: Option<ResponseError>,
        brokers: Vec<(i32, Address)>,
        config: &ClientConfig,
        now: Instant,
    ) -> bool {
        if error.is_some() || brokers.is_empty() {
            let why = error.map_or_else(|| "it names no broker".to_owned(), describe);
            self.failed(&why, error == Some(ResponseError::RebootstrapRequired), config, now);
            return false;
        }
        self.brokers = brokers.into_iter().collect();
        (self.answered_at, self.failing_since, self.problem) = (Some(now), None, None);
        self.pace(config, now);
        true
    }

    /// Turns to the next known broker, and after all of them to the bootstrap servers (KIP-899).
    pub(crate) fn failed(
        &mut self,
        why: &str,
        must_rebootstrap: bool,
        config: &ClientConfig,
        now: Instant,
    ) {
        if self.failing_since.is_some() {
            self.problem = Some(format!("no metadata from {}: {why}", self.asked));
        }
        let since = *self.failing_since.get_or_insert(now);
        // The known brokers are given up when the cluster says so, or after a time (KIP-1102).
        if config.rebootstrap_after.is_some_and(|after| must_rebootstrap || since + after <= now) {
            self.brokers.clear();
        }
        let may_bootstrap = config.rebootstrap_after.is_some() || self.brokers.is_empty();
        let bootstrap = config.bootstrap.iter().filter(|_| may_bootstrap);
        let candidates = Vec::from_iter(self.brokers.values().chain(bootstrap));
        self.asked = candidates[self.next_candidate % candidates.len()].clone();
        self.next_candidate += 1;
        self.is_stale = true;
        self.pace(config, now);
    }

    pub(crate) fn verify(&self) {
        assert!(self.problem.is_none() || self.failing_since.is_some());
        assert!(self.failing_since.is_none() || self.is_stale || self.is_asking, "it gives up");
    }

    fn pace(&mut self, config: &ClientConfig, now: Instant) {
        (self.is_asking, self.repeats) = (false, self.repeats.saturating_add(1));
        // All the clients of a broker lose it at once, and must not all come back at once.
        self.not_before =
            Some(now + config.metadata_backoff.delay(self.repeats, self.random.f64()));
    }
}
