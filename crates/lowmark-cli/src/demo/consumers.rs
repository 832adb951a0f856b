//! The five consumers. Each runs until it has reached the end of every partition.
//!
//! All of them assign their partitions by hand. In a group, a restarted child would have to wait
//! for the killed member's session to time out.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{CommitMode, Consumer as _, DefaultConsumerContext, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, TopicPartitionList};
use tokio::task::{JoinSet, block_in_place};

use super::handler::{handle, handle_with_retries};
use super::messages::{ChildConfig, ChildEvent};
use super::orders::PARTITIONS;
use super::sql;
use super::strategy::{CONCURRENCY, Strategy};

const SYNC_BATCH: usize = 100;
/// The commit interval of both auto-commit and lowmark. It is short because a strategy runs for
/// only a few seconds.
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn run(config: &ChildConfig) -> Result<()> {
    match config.strategy {
        Strategy::AutoCommit => auto_commit(RdkafkaConsumer::new(config, true)?).await,
        Strategy::SyncCommit => sync_commit(RdkafkaConsumer::new(config, false)?).await,
        Strategy::Barrier => barrier(RdkafkaConsumer::new(config, false)?).await,
        Strategy::Lowmark | Strategy::LowmarkSql => lowmark(config).await,
    }
}

/// Runs handlers concurrently, and lets librdkafka commit on its timer whatever was read.
async fn auto_commit(mut consumer: RdkafkaConsumer) -> Result<()> {
    let mut running = JoinSet::new();
    while let Some(record) = consumer.next().await? {
        running.spawn(async move { handle_with_retries(record.payload()).await.map(drop) });
        if running.len() >= CONCURRENCY {
            running.join_next().await.transpose()?.transpose()?;
        }
    }
    running.join_all().await.into_iter().collect()
}

/// Handles a batch in order, commits, and waits for the answer.
async fn sync_commit(mut consumer: RdkafkaConsumer) -> Result<()> {
    while let Some(batch) = consumer.batch(SYNC_BATCH).await? {
        for record in batch {
            handle_with_retries(record.payload()).await?;
        }
        consumer.commit()?;
    }
    Ok(())
}

/// Runs a batch concurrently, each key in order, and commits when all of it is done.
async fn barrier(mut consumer: RdkafkaConsumer) -> Result<()> {
    while let Some(batch) = consumer.batch(CONCURRENCY).await? {
        let mut lanes: HashMap<_, Vec<_>> = HashMap::new();
        for record in batch {
            lanes.entry(record.key().map(Vec::from)).or_default().push(record);
        }
        let run = async |lane: Vec<OwnedMessage>| -> Result<()> {
            for record in lane {
                handle_with_retries(record.payload()).await?;
            }
            Ok(())
        };
        futures::future::try_join_all(lanes.into_values().map(run)).await?;
        consumer.commit()?;
    }
    Ok(())
}

async fn lowmark(config: &ChildConfig) -> Result<()> {
    let builder = lowmark::Consumer::builder(&config.access.brokers, &config.name)
        .partitions(&config.name, 0..PARTITIONS as i32)
        .concurrency(CONCURRENCY)
        .commit_interval(COMMIT_INTERVAL);
    let properties = config.access.properties.iter();
    let consumer = properties.fold(builder, |b, (name, value)| b.set(name, value)).build()?;
    let control = consumer.control();
    let handler = async |record: lowmark::Record| Ok(handle(record.payload()).await.map(drop)?);
    let run = async {
        match &config.folder {
            Some(folder) => sql::run(consumer, folder).await,
            None => Ok(consumer.run(handler).await?),
        }
    };
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_millis(40)).await;
            let partitions = control.status().partitions;
            ChildEvent::Watermarks(partitions.iter().filter_map(|p| p.watermark).collect())
                .write()?;
            if partitions.iter().filter(|p| p.lag == Some(0)).count() == PARTITIONS {
                control.shutdown();
                return anyhow::Ok(());
            }
        }
    };
    tokio::try_join!(run, watch).map(drop)
}

/// A plain rdkafka consumer that knows when it has read everything.
struct RdkafkaConsumer {
    consumer: StreamConsumer,
    ended: HashSet<i32>,
}

impl RdkafkaConsumer {
    fn new(config: &ChildConfig, auto_commit: bool) -> Result<Self> {
        let settings = [
            ("group.id", &*config.name),
            ("auto.offset.reset", "earliest"),
            ("enable.partition.eof", "true"),
            ("enable.auto.commit", &auto_commit.to_string()),
            ("auto.commit.interval.ms", &COMMIT_INTERVAL.as_millis().to_string()),
            ("fetch.queue.backoff.ms", "10"),
            ("fetch.wait.max.ms", "50"),
        ];
        let consumer: StreamConsumer =
            config.access.connect(&settings, DefaultConsumerContext, StreamConsumer::client)?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(&config.name, 0, PARTITIONS as i32 - 1);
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

    /// Returns `size` records, or fewer at the end of the topic.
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
