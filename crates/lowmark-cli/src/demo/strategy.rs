//! The five ways to commit that the demo compares.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The records that run at once, and the size of the barrier's batch.
pub(super) const CONCURRENCY: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Strategy {
    AutoCommit,
    SyncCommit,
    Barrier,
    Lowmark,
    LowmarkSql,
}

impl Strategy {
    pub(super) const ALL: [Self; 5] =
        [Self::AutoCommit, Self::SyncCommit, Self::Barrier, Self::Lowmark, Self::LowmarkSql];

    /// The number of orders that this strategy handles in about five seconds.
    pub(super) fn orders(self) -> usize {
        match self {
            Self::AutoCommit | Self::Lowmark => 100_000,
            Self::SyncCommit => 500,
            Self::Barrier => 2_400,
            Self::LowmarkSql => 21_000,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
