//! The five consumers. Each runs until it has reached the end of every partition.
//!
//! All take fixed partitions, so that a restart does not wait for the dead member's session.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{CommitMode, Consumer as _, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, TopicPartitionList};
use serde::{Deserialize, Serialize};
use tokio::task::{JoinSet, block_in_place};

use super::child::{Brief, Line, handle};
use super::orders::PARTITIONS;
use super::sql;

/// The records that run at once, and the size of the barrier's batch.
pub(super) const CONCURRENCY: usize = 256;
const SYNC_BATCH: usize = 100;
/// The timer of both auto-commit and lowmark. It is short, because the demo is.
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);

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

    /// As many orders as it handles in about five seconds.
    pub(super) fn orders(self) -> usize {
        match self {
            Self::AutoCommit | Self::Lowmark => 100_000,
            Self::SyncCommit => 500,
            Self::Barrier => 2_400,
            Self::LowmarkSql => 21_000,
        }
    }

    pub(super) async fn consume(self, brief: &Brief) -> Result<()> {
        match self {
            Self::AutoCommit => auto_commit(Source::new(brief, true)?).await,
            Self::SyncCommit => sync_commit(Source::new(brief, false)?).await,
            Self::Barrier => barrier(Source::new(brief, false)?).await,
            Self::Lowmark | Self::LowmarkSql => lowmark(brief).await,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Concurrent handlers, and the client's own timer.
async fn auto_commit(mut source: Source) -> Result<()> {
    let mut running = JoinSet::new();
    while let Some(record) = source.next().await? {
        running.spawn(async move { handle(record.payload()).await.map(drop) });
        if running.len() >= CONCURRENCY {
            running.join_next().await.transpose()?.transpose()?;
        }
    }
    running.join_all().await.into_iter().collect()
}

/// Handles a batch in order, commits, and waits for the answer.
async fn sync_commit(mut source: Source) -> Result<()> {
    while let Some(batch) = source.batch(SYNC_BATCH).await? {
        for record in batch {
            handle(record.payload()).await?;
        }
        source.commit()?;
    }
    Ok(())
}

/// Runs a batch concurrently, each key in order, and commits when all of it is done.
async fn barrier(mut source: Source) -> Result<()> {
    while let Some(batch) = source.batch(CONCURRENCY).await? {
        let mut lanes: HashMap<_, Vec<_>> = HashMap::new();
        for record in batch {
            lanes.entry(record.key().map(Vec::from)).or_default().push(record);
        }
        let run = async |lane: Vec<OwnedMessage>| -> Result<()> {
            for record in lane {
                handle(record.payload()).await?;
            }
            Ok(())
        };
        futures::future::try_join_all(lanes.into_values().map(run)).await?;
        source.commit()?;
    }
    Ok(())
}

async fn lowmark(brief: &Brief) -> Result<()> {
    let builder = lowmark::Consumer::builder(&brief.access.brokers, &brief.name)
        .partitions(&brief.name, 0..PARTITIONS as i32)
        .concurrency(CONCURRENCY)
        .commit_interval(COMMIT_INTERVAL);
    let properties = brief.access.properties.iter();
    let consumer = properties.fold(builder, |b, (name, value)| b.set(name, value)).build()?;
    let control = consumer.control();
    let handler = async |record: lowmark::Record| Ok(handle(record.payload()).await.map(drop)?);
    let run = async {
        match &brief.folder {
            Some(folder) => sql::run(consumer, folder).await,
            None => Ok(consumer.run(handler).await?),
        }
    };
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_millis(40)).await;
            let partitions = control.status().partitions;
            Line::Watermarks(partitions.iter().filter_map(|p| p.watermark).collect()).write()?;
            if partitions.iter().filter(|p| p.lag == Some(0)).count() == PARTITIONS {
                control.shutdown();
                return anyhow::Ok(());
            }
        }
    };
    tokio::try_join!(run, watch).map(drop)
}

/// A plain rdkafka consumer that knows when it has read everything.
struct Source {
    consumer: StreamConsumer,
    ended: HashSet<i32>,
}

impl Source {
    fn new(brief: &Brief, auto_commit: bool) -> Result<Self> {
        let consumer: StreamConsumer = brief
            .access
            .config()
            .set("group.id", &brief.name)
            .set("auto.offset.reset", "earliest")
            .set("enable.partition.eof", "true")
            .set("enable.auto.commit", auto_commit.to_string())
            .set("auto.commit.interval.ms", COMMIT_INTERVAL.as_millis().to_string())
            .set("fetch.queue.backoff.ms", "10")
            .set("fetch.wait.max.ms", "50")
            .create()?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(&brief.name, 0, PARTITIONS as i32 - 1);
        consumer.assign(&partitions)?;
        Ok(Self { consumer, ended: HashSet::new() })
    }

    async fn next(&mut self) -> Result<Option<OwnedMessage>> {
        while self.ended.len() < PARTITIONS {
            match self.consumer.recv().await {
                Err(KafkaError::PartitionEOF(partition)) => _ = self.ended.insert(partition),
                record => return Ok(Some(record?.detach())),
            }
        }
        Ok(None)
    }

    /// A full batch, or the short last one.
    async fn batch(&mut self, size: usize) -> Result<Option<Vec<OwnedMessage>>> {
        let mut batch = Vec::new();
        while batch.len() < size
            && let Some(record) = self.next().await?
        {
            batch.push(record);
        }
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }

    /// Commits all that was read.
    fn commit(&self) -> Result<()> {
        Ok(block_in_place(|| self.consumer.commit_consumer_state(CommitMode::Sync))?)
    }
}
