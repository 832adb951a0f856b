//! The consumers that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Lowmark,
    LowmarkWithoutMetrics,
    LowmarkStuck,
    /// The process that takes over from a killed `LowmarkStuck`.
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
    LowmarkSql,
    WithoutStore,
    WithoutStoreInTransaction,
}

impl Contender {
    pub(crate) fn is_on_jvm(self) -> bool {
        matches!(self, Self::ParallelConsumer | Self::ParallelConsumerReactor | Self::KafkaClients)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
