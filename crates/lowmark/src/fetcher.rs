//! Chooses between lowmark's own fetcher and librdkafka's.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::fetch::{Fetch, Fetcher as Fetches, Read};
use lowmark_core::{ClientError, Owner, ParseSettingError, Room, parse_choice};
use lowmark_kafka::{Connector, ConsumerConfig, Properties, RdKafkaFetcher, TruncationSearch};
use lowmark_wire::decode::{FinishedJob, ReadJob};
use lowmark_wire::plan::Planner;
use lowmark_wire::{FetchConfig, NativeFetcher, TokenHandle};

/// What reads the records from the brokers; see [`fetcher`](crate::Builder::fetcher).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fetcher {
    /// lowmark's own fetcher, unless a property, a broker or a message format needs librdkafka's.
    #[default]
    Auto,
    /// librdkafka's fetcher. It is slower, and its prefetch is outside the memory budget.
    Librdkafka,
}

/// `auto` or `librdkafka`.
impl FromStr for Fetcher {
    type Err = ParseSettingError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(text, &[("auto", Self::Auto), ("librdkafka", Self::Librdkafka)])
    }
}

/// The part of the memory budget that is for fetching. The rest is for decoded records.
pub(crate) fn share_of(memory_budget: usize) -> usize {
    memory_budget / 4
}

/// The settings of lowmark's own fetcher, if that is the one to start with.
pub(crate) struct FetcherChoice {
    native: Option<Arc<FetchConfig>>,
    pub(crate) token: TokenHandle,
}

impl FetcherChoice {
    /// Decides, and logs what the user may not expect.
    pub(crate) fn new(
        wanted: Fetcher,
        (brokers, group): (&str, &str),
        properties: &Properties,
        memory_budget: usize,
    ) -> Self {
        let native =
            match (wanted, FetchConfig::new(brokers, properties.iter(), share_of(memory_budget))) {
                (Fetcher::Librdkafka, _) => None,
                (Fetcher::Auto, Ok(config)) => Some(Arc::new(config)),
                (Fetcher::Auto, Err(why)) => {
                    log_fallback(group, &why.to_string());
                    None
                }
            };
        for unused in native.iter().flat_map(|config| config.unused()) {
            tracing::info!(target: "lowmark", group, "{} {}", unused.property, unused.reason);
        }
        Self { native, token: TokenHandle::default() }
    }

    /// Makes a fetcher, which unparks the calling thread.
    fn start(
        &self,
        is_second_fetch: bool,
        connector: &Connector,
        config: &ConsumerConfig,
    ) -> Result<ActiveFetcher, ClientError> {
        let Some(native) = &self.native else {
            return Ok(ActiveFetcher::Librdkafka(RdKafkaFetcher::new(connector, config)?));
        };
        let native =
            if is_second_fetch { Arc::new(native.with_least_memory()) } else { native.clone() };
        Ok(ActiveFetcher::Native(Box::new(NativeFetcher::new(native, self.token.clone()))))
    }

    /// How a lookup checks a position from an earlier leader, before it turns to librdkafka.
    pub(crate) fn truncation_search(&self) -> TruncationSearch {
        let (native, token) = (self.native.clone(), self.token.clone());
        Box::new(move |positions, timeout| {
            lowmark_wire::find_truncations(native.as_ref()?, token.clone(), positions, timeout)
        })
    }
}

/// The driver's fetchers, as one. A fetcher reads a partition from one position at a time, so parked
/// lanes are read again by a second one, which exists only while it has something to read.
pub(crate) struct Fetchers<'a> {
    choice: &'a FetcherChoice,
    connector: &'a Connector,
    config: &'a ConsumerConfig,
    main: ActiveFetcher,
    second: Option<ActiveFetcher>,
    second_fetches: BTreeSet<Owner>,
}

enum ActiveFetcher {
    Native(Box<NativeFetcher>),
    Librdkafka(RdKafkaFetcher),
}

impl ActiveFetcher {
    fn planner(&mut self) -> Option<&mut Planner> {
        match self {
            Self::Native(fetcher) => Some(fetcher.planner()),
            Self::Librdkafka(_) => None,
        }
    }

    fn get(&self) -> &dyn Fetches {
        match self {
            Self::Native(fetcher) => &**fetcher,
            Self::Librdkafka(fetcher) => fetcher,
        }
    }

    fn get_mut(&mut self) -> &mut dyn Fetches {
        match self {
            Self::Native(fetcher) => &mut **fetcher,
            Self::Librdkafka(fetcher) => fetcher,
        }
    }
}

impl<'a> Fetchers<'a> {
    /// They unpark the calling thread.
    pub(crate) fn new(
        choice: &'a FetcherChoice,
        connector: &'a Connector,
        config: &'a ConsumerConfig,
    ) -> Result<Self, ClientError> {
        let main = choice.start(false, connector, config)?;
        Ok(Self { choice, connector, config, main, second: None, second_fetches: BTreeSet::new() })
    }

    /// Changes to librdkafka's fetcher, if lowmark's own has met a broker or a message format that
    /// is too old for it. Returns the fetches that have ended with that.
    pub(crate) fn fall_back_if_needed(&mut self, group: &str) -> Result<Vec<Owner>, ClientError> {
        let mut ended = Vec::new();
        for fetcher in self.second.iter_mut().chain([&mut self.main]) {
            let Some(native) = fetcher.planner() else { continue };
            let Some(why) = native.unsupported() else { continue };
            log_fallback(group, why);
            ended.extend(native.owners());
            *fetcher = ActiveFetcher::Librdkafka(RdKafkaFetcher::new(self.connector, self.config)?);
        }
        Ok(ended)
    }

    /// Closes the second fetcher's connections, if it has nothing to read. It stays if it had to fall
    /// back, because a new one would meet the same log.
    pub(crate) fn close_if_unused(&mut self) {
        let is_native = |it: &mut ActiveFetcher| matches!(it, ActiveFetcher::Native(_));
        self.second.take_if(|fetcher| self.second_fetches.is_empty() && is_native(fetcher));
    }

    /// A read that another thread can carry out. After `None`, only [`read`](Fetches::read) can go on.
    pub(crate) fn lend(&mut self, fetch: Owner, room: Room) -> Option<ReadJob> {
        self.of(fetch).planner()?.lend(fetch, room)
    }

    /// What a job has read, unless its fetch was stopped, started again or discarded since.
    pub(crate) fn take_back(&mut self, job: FinishedJob) -> Option<Read> {
        self.of(job.owner()).planner()?.take_back(job)
    }

    fn all(&self) -> impl Iterator<Item = &dyn Fetches> {
        [&self.main].into_iter().chain(&self.second).map(ActiveFetcher::get)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn Fetches> {
        [&mut self.main].into_iter().chain(&mut self.second).map(ActiveFetcher::get_mut)
    }

    fn of(&mut self, fetch: Owner) -> &mut ActiveFetcher {
        self.second.as_mut().filter(|_| fetch.is_second_fetch()).unwrap_or(&mut self.main)
    }
}

impl Fetches for Fetchers<'_> {
    fn start(&mut self, fetches: Vec<Fetch>) -> Result<(), ClientError> {
        let (again, first): (Vec<_>, Vec<_>) =
            fetches.into_iter().partition(|it| it.owner.is_second_fetch());
        if !again.is_empty() {
            let fetcher = match &mut self.second {
                Some(fetcher) => fetcher,
                none => {
                    let mut new = self.choice.start(true, self.connector, self.config)?;
                    if let Some((new, main)) = new.planner().zip(self.main.planner()) {
                        new.learn_brokers(main);
                    }
                    none.insert(new)
                }
            };
            self.second_fetches.extend(again.iter().map(|fetch| fetch.owner));
            fetcher.get_mut().start(again)?;
        }
        self.main.get_mut().start(first)
    }

    fn stop(&mut self, owners: &[Owner]) -> Result<(), ClientError> {
        owners.iter().for_each(|owner| _ = self.second_fetches.remove(owner));
        self.all_mut().try_for_each(|fetcher| fetcher.stop(owners))
    }

    fn take_readable(&mut self) -> BTreeSet<Owner> {
        self.all_mut().flat_map(|fetcher| fetcher.take_readable()).collect()
    }

    fn read(&mut self, owner: Owner, room: Room) -> Read {
        self.of(owner).get_mut().read(owner, room)
    }

    fn poll(&mut self, now: Instant) -> Option<ClientError> {
        self.all_mut().find_map(|fetcher| fetcher.poll(now))
    }

    fn timeout(&self) -> Option<Instant> {
        self.all().filter_map(Fetches::timeout).min()
    }

    fn memory(&self) -> usize {
        self.all().map(Fetches::memory).sum()
    }

    fn problem(&self) -> Option<String> {
        self.all().find_map(Fetches::problem)
    }

    /// The second fetcher comes first, because its blocker is always discarded.
    fn blocker(&self, now: Instant) -> Option<Owner> {
        self.all().filter_map(|fetcher| fetcher.blocker(now)).last()
    }

    fn discard(&mut self, owner: Owner) {
        self.of(owner).get_mut().discard(owner);
    }
}

fn log_fallback(group: &str, why: &str) {
    tracing::info!(target: "lowmark", group, "reading with librdkafka's fetcher, because {why}");
}
