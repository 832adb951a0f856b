//! The workloads: their records, and what the handler does with one.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use lowmark_testkit::{Admin, Engine, Input};
use serde::{Deserialize, Serialize};

pub(crate) const PARTITIONS: i32 = 16;
const KEYS: u64 = 100_000;
const VALUE_BYTES: usize = 100;
/// The first byte of the one value in a hundred that is slow in `tail`.
const SLOW: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Workload {
    /// The handler does nothing.
    Noop,
    /// 5 ms, but 500 ms for 1 record in 100, in 1,000 slots.
    Tail,
    /// One insert into PostgreSQL for each record.
    SqlPostgres,
    /// The same, in batches of 100.
    SqlPostgresBatch,
    /// One insert into MySQL for each record.
    SqlMysql,
    /// The same, in batches of 100.
    SqlMysqlBatch,
}

impl Workload {
    /// The records in its topic.
    pub(crate) fn records(self) -> u64 {
        match self {
            Self::Noop => 8_000_000,
            _ => 800_000,
        }
    }

    /// The database that it writes to.
    pub(crate) fn engine(self) -> Option<Engine> {
        match self {
            Self::SqlPostgres | Self::SqlPostgresBatch => Some(Engine::Postgres),
            Self::SqlMysql | Self::SqlMysqlBatch => Some(Engine::MySql),
            Self::Noop | Self::Tail => None,
        }
    }

    pub(crate) fn is_batched(self) -> bool {
        matches!(self, Self::SqlPostgresBatch | Self::SqlMysqlBatch)
    }

    /// The slots, unless the workload leaves them to each contender.
    pub(crate) fn slots(self) -> Option<usize> {
        (self == Self::Tail).then_some(1_000)
    }

    /// How long the handler waits.
    #[inline]
    pub(crate) fn wait(self, value: Option<&[u8]>) -> Option<Duration> {
        let millis = || if value.and_then(<[u8]>::first) == Some(&SLOW) { 500 } else { 5 };
        (self == Self::Tail).then(|| Duration::from_millis(millis()))
    }

    /// Writes as many records to each partition, with keys drawn evenly from that partition's.
    pub(crate) fn fill(self, admin: &Admin, topic: &str) -> Result<()> {
        const CHUNK: u64 = 800_000;
        let (mut random, partitions) = (fastrand::Rng::with_seed(1), PARTITIONS as u64);
        for _ in 0..self.records() / CHUNK {
            let input = |number| {
                let partition = number % partitions;
                let key = random.u64(..KEYS / partitions) * partitions + partition;
                let mut value = [0; VALUE_BYTES];
                random.fill(&mut value);
                value[0] = if random.u32(..100) == 0 { SLOW } else { 0 };
                Input::to(partition as i32).key(key).payload(value)
            };
            admin.write(topic, (0..CHUNK).map(input), &[], None)?;
        }
        Ok(())
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
