//! The consumers that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    LowmarkWithoutSubscriber,
    LowmarkBatch,
    LowmarkHealthyKey,
    LowmarkHotKey,
    LowmarkDeadKey,
    /// The process that takes over from a killed `LowmarkDeadKey`.
    #[value(skip)]
    LowmarkRestarted,
    LowmarkIdle,
    LowmarkExactlyOnce,
    LowmarkAtLeastOnce,
    LowmarkRouter,
    LowmarkLatest,
    LowmarkRetrying,
    LowmarkSkipping,
    LowmarkDeadLettering,
    LowmarkRelay,
    LowmarkPosting,
    BareLoop,
    TaskPerRecord,
    SyncCommit,
    Barrier,
    RdkafkaProducer,
    Ruststream,
    ParallelConsumer,
    ParallelConsumerReactor,
    ParallelConsumerTransactional,
    ParallelConsumerTransactionalEager,
    KafkaStreams,
    KafkaClients,
    KafkaClientsPoll,
    FranzGo,
    Krafka,
    LowmarkSql,
    WithoutStore,
    WithoutStoreInTransaction,
}

impl Contender {
    pub(crate) fn is_on_jvm(self) -> bool {
        use Contender::*;
        matches!(
            self,
            ParallelConsumerTransactional
                | ParallelConsumerTransactionalEager
                | KafkaStreams
                | ParallelConsumer
                | ParallelConsumerReactor
                | KafkaClients
                | KafkaClientsPoll
        )
    }

    /// Whether its consumer is lowmark's, and so has a memory budget.
    pub(crate) fn is_lowmark(self) -> bool {
        use Contender::*;
        match self {
            Lowmark
            | LowmarkWithoutMetrics
            | LowmarkWithoutSubscriber
            | LowmarkBatch
            | LowmarkHealthyKey
            | LowmarkHotKey
            | LowmarkDeadKey
            | LowmarkRestarted
            | LowmarkIdle
            | LowmarkExactlyOnce
            | LowmarkAtLeastOnce
            | LowmarkRouter
            | LowmarkLatest
            | LowmarkRetrying
            | LowmarkSkipping
            | LowmarkDeadLettering
            | LowmarkRelay
            | LowmarkPosting
            | LowmarkSql
            | WithoutStore
            | WithoutStoreInTransaction => true,
            BareLoop
            | TaskPerRecord
            | SyncCommit
            | Barrier
            | RdkafkaProducer
            | Ruststream
            | ParallelConsumer
            | ParallelConsumerReactor
            | ParallelConsumerTransactional
            | ParallelConsumerTransactionalEager
            | KafkaStreams
            | KafkaClients
            | KafkaClientsPoll
            | FranzGo
            | Krafka => false,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
