//! Makes a consumer's fetchers, and lets the driver use them as one.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::fetch::{Fetch, FirstOffsets};
use lowmark_core::{ClientError, Owner, Position, TopicPartition};
use lowmark_kafka::{LogSearch, Properties};
use lowmark_wire::plan::{Channel, Planner};
use lowmark_wire::{FetchConfig, Fetcher, TokenHandle};

use crate::{Error, ErrorKind};

/// The part of the memory budget that is for fetching. The rest is for decoded records.
pub(crate) fn share_of(memory_budget: usize) -> usize {
    memory_budget / 4
}

/// What every fetcher of a consumer is made from.
#[derive(Clone)]
pub(crate) struct FetcherSetup {
    pub(crate) config: Arc<FetchConfig>,
    pub(crate) token: TokenHandle,
}

impl FetcherSetup {
    /// Checks the properties, and logs those that do not apply to fetching.
    pub(crate) fn new(
        (brokers, group): (&str, &str),
        properties: &Properties,
        memory_budget: usize,
        token: TokenHandle,
    ) -> Result<Self, Error> {
        let config = FetchConfig::new(brokers, properties.iter(), share_of(memory_budget))
            .map_err(|why| Error::new(ErrorKind::Config, why))?;
        for unused in config.unused() {
            tracing::info!(target: "lowmark", group, "{} {}", unused.property, unused.reason);
        }
        Ok(Self { config: Arc::new(config), token })
    }
}

impl LogSearch for FetcherSetup {
    fn find_truncations(
        &self,
        positions: &[(&TopicPartition, Position)],
        timeout: Duration,
    ) -> FirstOffsets {
        lowmark_wire::find_truncations(&self.config, self.token.clone(), positions, timeout)
    }

    fn find_ends_before(
        &self,
        ranges: &[(&TopicPartition, Range<i64>)],
        time: i64,
    ) -> Result<Vec<i64>, ClientError> {
        lowmark_wire::find_ends_before(&self.config, self.token.clone(), ranges, time)
    }
}

/// The driver's fetchers. A fetcher reads a partition from one position at a time, so parked lanes are
/// read again by a second one, which exists only while it has something to read.
pub(crate) struct Fetchers<'a> {
    setup: &'a FetcherSetup,
    main: Fetcher,
    second: Option<Fetcher>,
}

impl<'a> Fetchers<'a> {
    /// They unpark the calling thread.
    pub(crate) fn new(setup: &'a FetcherSetup) -> Self {
        Self { setup, main: Fetcher::new(setup.config.clone(), setup.token.clone()), second: None }
    }

    /// Reads these partitions from their positions, in place of any earlier fetch of them.
    pub(crate) fn start(&mut self, fetches: Vec<Fetch>) {
        for fetch in fetches {
            if fetch.owner.is_second_fetch() && self.second.is_none() {
                let config = Arc::new(self.setup.config.with_least_memory());
                let second = self.second.insert(Fetcher::new(config, self.setup.token.clone()));
                second.planner().learn_brokers(self.main.state());
            }
            self.of(fetch.owner).start(fetch);
        }
    }

    /// Stops these fetches, and frees what was fetched for them.
    pub(crate) fn stop(&mut self, fetches: &[Owner]) {
        fetches.iter().for_each(|&fetch| self.of(fetch).stop(fetch));
    }

    /// Closes the second fetcher's connections, if it has nothing to read.
    pub(crate) fn close_if_unused(&mut self) {
        self.second.take_if(|fetcher| fetcher.is_idle());
    }

    /// The planner that reads for a fetch.
    pub(crate) fn of(&mut self, fetch: Owner) -> &mut Planner {
        self.second.as_mut().filter(|_| fetch.is_second_fetch()).unwrap_or(&mut self.main).planner()
    }

    /// Does what is due, and returns the fetches that have become readable.
    pub(crate) fn poll(&mut self, now: Instant) -> BTreeSet<Owner> {
        let poll = |fetcher: &mut Fetcher| {
            fetcher.poll(now);
            fetcher.planner().take_readable()
        };
        [&mut self.main].into_iter().chain(&mut self.second).flat_map(poll).collect()
    }

    /// When [`poll`](Self::poll) is next due.
    pub(crate) fn timeout(&self) -> Option<Instant> {
        self.all().filter_map(Planner::timeout).min()
    }

    /// The bytes that they hold or have asked for. A long poll may bring nothing, so it does not count.
    pub(crate) fn memory(&self) -> usize {
        self.all().map(|planner| planner.memory(Channel::is_backlog)).sum()
    }

    pub(crate) fn problem(&self) -> Option<&str> {
        self.all().find_map(Planner::problem)
    }

    /// See [`Planner::blocker`]. The second fetcher comes first, because its blocker is always discarded.
    pub(crate) fn blocker(&self, now: Instant) -> Option<Owner> {
        self.all().filter_map(|planner| planner.blocker(now)).last()
    }

    fn all(&self) -> impl Iterator<Item = &Planner> {
        [&self.main].into_iter().chain(&self.second).map(Fetcher::state)
    }
}
