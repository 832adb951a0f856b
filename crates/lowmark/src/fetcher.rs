//! Chooses between lowmark's own fetcher and librdkafka's.

use std::sync::Arc;

use lowmark_core::fetch::Fetcher as Fetches;
use lowmark_core::{ClientError, Owner};
use lowmark_fetch::{Config, NativeFetcher, TokenHandle};
use lowmark_kafka::{Connector, ConsumerConfig, Properties, RdKafkaFetcher, TruncationSearch};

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

/// The part of the memory budget that is for fetching. The rest is for decoded records.
pub(crate) fn share_of(memory_budget: usize) -> usize {
    memory_budget / 4
}

/// The settings of lowmark's own fetcher, if that is the one to start with.
pub(crate) struct FetcherChoice {
    native: Option<Arc<Config>>,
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
            match (wanted, Config::new(brokers, properties.iter(), share_of(memory_budget))) {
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

    /// Makes the fetcher, which unparks the calling thread.
    pub(crate) fn start(
        &self,
        connector: &Connector,
        config: &ConsumerConfig,
    ) -> Result<ActiveFetcher, ClientError> {
        Ok(match self.native.clone() {
            Some(native) => {
                ActiveFetcher::Native(Box::new(NativeFetcher::new(native, self.token.clone())))
            }
            None => ActiveFetcher::Librdkafka(RdKafkaFetcher::new(connector, config)?),
        })
    }

    /// How a lookup checks a position from an earlier leader, before it turns to librdkafka.
    pub(crate) fn truncation_search(&self) -> TruncationSearch {
        let (native, token) = (self.native.clone(), self.token.clone());
        Box::new(move |positions, timeout| {
            lowmark_fetch::find_truncations(native.as_ref()?, token.clone(), positions, timeout)
        })
    }
}

/// The fetcher that the driver reads.
pub(crate) enum ActiveFetcher {
    Native(Box<NativeFetcher>),
    Librdkafka(RdKafkaFetcher),
}

impl ActiveFetcher {
    pub(crate) fn get(&mut self) -> &mut dyn Fetches {
        match self {
            Self::Native(fetcher) => &mut **fetcher,
            Self::Librdkafka(fetcher) => fetcher,
        }
    }

    /// Changes to librdkafka's fetcher, if lowmark's own has met a broker or a message format that
    /// is too old for it. Returns the ownerships whose fetches have ended with that.
    pub(crate) fn fall_back_if_needed(
        &mut self,
        group: &str,
        connector: &Connector,
        config: &ConsumerConfig,
    ) -> Result<Vec<Owner>, ClientError> {
        let Self::Native(native) = self else { return Ok(Vec::new()) };
        let Some(why) = native.unsupported() else { return Ok(Vec::new()) };
        log_fallback(group, why);
        let owners = native.owners();
        *self = Self::Librdkafka(RdKafkaFetcher::new(connector, config)?);
        Ok(owners)
    }
}

fn log_fallback(group: &str, why: &str) {
    tracing::info!(target: "lowmark", group, "reading with librdkafka's fetcher, because {why}");
}
