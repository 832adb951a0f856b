//! Reads records without a group, and prints them.

pub(crate) mod print;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lowmark_core::TopicPartition;
use lowmark_kafka::ConsumerConfig;
use lowmark_kafka::admin::{Admin, Point};
use lowmark_wire::{FetchConfig, LogReader, TokenHandle};

/// A reader of the cluster's records.
pub(crate) fn log_reader(config: &ConsumerConfig) -> Result<LogReader> {
    let config = FetchConfig::new(config.brokers(), config.properties().iter(), LogReader::MEMORY)?;
    for unused in config.unused() {
        tell!("{} {}", unused.property, unused.reason);
    }
    Ok(LogReader::new(&config, TokenHandle::default()))
}

/// The offsets that a reader can get from each partition now.
pub(crate) fn readable(
    admin: &Admin,
    config: &ConsumerConfig,
    partitions: &[TopicPartition],
) -> Result<BTreeMap<TopicPartition, Range<i64>>> {
    let topics = admin.topics(partitions.iter().map(TopicPartition::topic))?;
    for partition in partitions {
        topics.require_leader(partition).context(partition.to_string())?;
    }
    let find =
        |point| admin.offsets(partitions.iter().map(|it| (it, point)), config.reads_committed());
    let bounds = find(Point::Start)?.into_iter().zip(find(Point::End)?.into_values());
    bounds
        .map(|((partition, start), end)| {
            Ok((partition, start?.position.offset..end?.position.offset))
        })
        .collect()
}

/// The same for one partition, from an offset on, which must be in the log.
pub(crate) fn readable_from(
    admin: &Admin,
    config: &ConsumerConfig,
    partition: &TopicPartition,
    offset: i64,
) -> Result<Range<i64>> {
    let log = readable(admin, config, std::slice::from_ref(partition))?
        .remove(partition)
        .unwrap_or_default();
    ensure!(!log.is_empty(), "{partition} has no records");
    ensure!(
        log.contains(&offset),
        "{partition} has no offset {offset}: it has {} to {}",
        log.start,
        log.end - 1
    );
    Ok(offset..log.end)
}

/// The offsets that a group with this commit has still to run.
pub(crate) fn from_commit(log: &Range<i64>, commit: i64) -> Range<i64> {
    commit.max(log.start)..log.end
}
