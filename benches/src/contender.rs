//! The consumers that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    LowmarkBatch,
    LowmarkHealthyKey,
    LowmarkHotKey,
    LowmarkDeadKey,
    /// The process that takes over from a killed `LowmarkDeadKey`.
    #[value(skip)]
    LowmarkRestarted,
    LowmarkIdle,
    BareLoop,
    TaskPerRecord,
    SyncCommit,
    Barrier,
    Ruststream,
    ParallelConsumer,
    ParallelConsumerReactor,
    KafkaClients,
    KafkaClientsPoll,
    FranzGo,
    LowmarkSql,
    WithoutStore,
    WithoutStoreInTransaction,
}

impl Contender {
    pub(crate) fn is_on_jvm(self) -> bool {
        use Contender::*;
        matches!(self, ParallelConsumer | ParallelConsumerReactor | KafkaClients | KafkaClientsPoll)
    }

    /// Whether its consumer is lowmark's, and so has a memory budget.
    pub(crate) fn is_lowmark(self) -> bool {
        use Contender::*;
        match self {
            Lowmark
            | LowmarkWithoutMetrics
            | LowmarkBatch
            | LowmarkHealthyKey
            | LowmarkHotKey
            | LowmarkDeadKey
            | LowmarkRestarted
            | LowmarkIdle
            | LowmarkSql
            | WithoutStore
            | WithoutStoreInTransaction => true,
            BareLoop
            | TaskPerRecord
            | SyncCommit
            | Barrier
            | Ruststream
            | ParallelConsumer
            | ParallelConsumerReactor
            | KafkaClients
            | KafkaClientsPoll
            | FranzGo => false,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
