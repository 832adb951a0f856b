//! What a test does to a broker besides consuming: topics, records and commits.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::executor::block_on;
use lowmark_kafka::Properties;
use lowmark_kafka::admin::Group;
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::OwnedMessage;
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::producer::Written;
use crate::{Producer, until};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A record to write.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// Its partition.
    pub partition: i32,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// Its value.
    pub payload: Option<Vec<u8>>,
    /// Its headers.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    /// Its timestamp in milliseconds, if not the present.
    pub timestamp: Option<i64>,
}

impl Input {
    /// A record with a short value and no key.
    pub fn to(partition: i32) -> Self {
        Self { partition, payload: Some(b"value".into()), ..Self::default() }
    }

    /// Sets the key.
    pub fn key(self, key: impl ToString) -> Self {
        Self { key: Some(key.to_string().into()), ..self }
    }

    /// Sets the value.
    pub fn payload(self, payload: impl Into<Vec<u8>>) -> Self {
        Self { payload: Some(payload.into()), ..self }
    }
}

/// Plain rdkafka clients for one cluster.
#[derive(Clone)]
pub struct Admin(ClientConfig);

impl Admin {
    /// For these brokers.
    pub fn new(brokers: &str) -> Self {
        let mut config = ClientConfig::new();
        // The client connects before rdkafka has set its level, so the property is needed too.
        config.set("log_level", "2").set_log_level(RDKafkaLogLevel::Critical);
        config.set("bootstrap.servers", brokers);
        Self(config)
    }

    /// Creates a topic on Apache Kafka, and waits until its partitions serve.
    pub fn create_topic(
        &self,
        name: &str,
        partitions: i32,
        settings: &[(&str, &str)],
    ) -> Result<()> {
        let admin = self.admin()?;
        let create = |replicas| {
            let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(replicas));
            topic.config = settings.to_vec();
            block_on(admin.create_topics([&topic], &options()))
        };
        first(match create(-1) {
            // Before Kafka 2.4, a request cannot leave the number of replicas to the broker (KIP-464).
            Err(KafkaError::AdminOp(RDKafkaErrorCode::UnsupportedFeature)) => create(1),
            result => result,
        }?)?;
        self.await_partitions(name, partitions)
    }

    /// Raises the number of a topic's partitions on Apache Kafka.
    pub fn grow_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let more = NewPartitions::new(name, partitions.try_into()?);
        first(block_on(self.admin()?.create_partitions([&more], &options()))?)?;
        self.await_partitions(name, partitions)
    }

    /// Replaces a topic's settings with this one.
    pub fn set_topic_config(&self, topic: &str, name: &str, value: &str) -> Result<()> {
        let change = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(name, value);
        let results = block_on(self.admin()?.alter_configs([&change], &options()))?;
        results.into_iter().try_for_each(|it| it.map(drop)).map_err(|(_, code)| code.into())
    }

    /// Deletes a topic on Apache Kafka.
    pub fn delete_topic(&self, name: &str) -> Result<()> {
        first(block_on(self.admin()?.delete_topics(&[name], &options()))?)
    }

    /// Deletes a partition's records before an offset on Apache Kafka, as retention does.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) -> Result<()> {
        let list = at(topic, partition, Offset::Offset(before))?;
        Ok(block_on(self.admin()?.delete_records(&list, &options()))?.elements()[0].error()?)
    }

    /// The names of all topics.
    pub fn topics(&self) -> Result<Vec<String>> {
        Ok(self.metadata()?.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    /// The cluster's topics, leaders and replicas.
    pub fn metadata(&self) -> Result<Metadata> {
        Ok(self.admin()?.inner().fetch_metadata(None, TIMEOUT)?)
    }

    /// Writes records, with more producer properties. With `transaction`, they are in one, which
    /// is committed or aborted as it says.
    pub fn write(
        &self,
        topic: &str,
        inputs: impl IntoIterator<Item = Input>,
        properties: &[(&str, &str)],
        transaction: Option<bool>,
    ) -> Result<Vec<Written>> {
        let id = transaction.map(|_| ("transactional.id", topic));
        let producer = self.producer(topic, &[properties, id.as_slice()].concat())?;
        if transaction.is_some() {
            producer.begin_transaction()?;
        }
        let written = producer.write(topic, inputs);
        if let Some(commit) = transaction {
            producer.end_transaction(commit)?;
        }
        written
    }

    /// An idempotent producer with more properties, which is ready to write to `topic`.
    pub fn producer(&self, topic: &str, properties: &[(&str, &str)]) -> Result<Producer> {
        let mut config = self.0.clone();
        config.set("enable.idempotence", "true");
        config.extend(properties.iter().map(|&(name, value)| (name.into(), value.into())));
        Producer::new(&config, topic)
    }

    /// Reads a partition from its start to its end.
    pub fn read(&self, topic: &str, partition: i32) -> Result<Vec<OwnedMessage>> {
        self.read_all(&at(topic, partition, Offset::Beginning)?, topic)
    }

    /// The same from an offset on, under an isolation level.
    pub fn read_from(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        isolation: &str,
    ) -> Result<Vec<OwnedMessage>> {
        self.with_isolation(isolation)
            .read_all(&at(topic, partition, Offset::Offset(offset))?, topic)
    }

    fn with_isolation(&self, isolation: &str) -> Self {
        let mut this = self.clone();
        this.0.set("isolation.level", isolation);
        this
    }

    fn read_all(&self, start: &TopicPartitionList, topic: &str) -> Result<Vec<OwnedMessage>> {
        let consumer = self.consumer("reader")?;
        consumer.assign(start)?;
        let mut records = Vec::new();
        loop {
            match consumer.poll(TIMEOUT).ok_or_else(|| anyhow!("{topic} does not end"))? {
                Err(KafkaError::PartitionEOF(_)) => return Ok(records),
                // The client goes on with another broker.
                Err(KafkaError::MessageConsumption(RDKafkaErrorCode::BrokerTransportFailure)) => {}
                record => records.push(record?.detach()),
            }
        }
    }

    /// Commits for a group that has no members.
    pub fn commit(
        &self,
        group: &str,
        topic: &str,
        partition: i32,
        offset: i64,
        metadata: &str,
    ) -> Result<()> {
        let list = at(topic, partition, Offset::Offset(offset))?;
        list.elements()[0].set_metadata(metadata);
        self.commit_list(group, &list)
    }

    /// Commits one offset in each of a topic's partitions, for a group that has no members.
    pub fn commit_all(&self, group: &str, topic: &str, partitions: i32, offset: i64) -> Result<()> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions - 1);
        list.set_all_offsets(Offset::Offset(offset))?;
        self.commit_list(group, &list)
    }

    /// Commits an offset in each of these partitions, for a group that has no members.
    pub fn commit_each(&self, group: &str, topic: &str, offsets: &[(i32, i64)]) -> Result<()> {
        let mut list = TopicPartitionList::new();
        for &(partition, offset) in offsets {
            list.add_partition_offset(topic, partition, Offset::Offset(offset))?;
        }
        self.commit_list(group, &list)
    }

    /// One past a partition's last offset.
    pub fn log_end(&self, topic: &str, partition: i32) -> Result<i64> {
        Ok(self.admin()?.inner().fetch_watermarks(topic, partition, TIMEOUT)?.1)
    }

    /// Whether an open transaction hides the end of a partition from `read_committed` readers.
    pub fn has_open_transaction(&self, topic: &str, partition: i32) -> Result<bool> {
        let end = |isolation| {
            let consumer = self.with_isolation(isolation).consumer("reader")?;
            anyhow::Ok(consumer.fetch_watermarks(topic, partition, TIMEOUT)?.1)
        };
        Ok(end("read_uncommitted")? > end("read_committed")?)
    }

    /// A group's committed offset in each of a topic's partitions.
    pub fn committed(&self, group: &str, topic: &str, partitions: i32) -> Result<Vec<Option<i64>>> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions - 1);
        let commits = self.consumer(group)?.committed_offsets(list, TIMEOUT)?;
        let offsets = commits.elements().into_iter().map(|commit| commit.offset().to_raw());
        Ok(offsets.map(|offset| offset.filter(|&offset| offset >= 0)).collect())
    }

    /// Describes a group on Apache Kafka, unless its coordinator does not answer.
    pub fn group(&self, name: &str) -> Option<Group> {
        let mut properties = Properties::default();
        let brokers = self.0.get("bootstrap.servers")?;
        let admin =
            lowmark_kafka::admin::Admin::new(brokers, properties.set("log_level", 2), TIMEOUT);
        admin.ok()?.group(name).ok()
    }

    /// A consumer that has not joined `group`.
    pub fn consumer(&self, group: &str) -> Result<BaseConsumer> {
        let mut config = self.0.clone();
        config.set("group.id", group).set("enable.auto.commit", "false");
        Ok(config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10").create()?)
    }

    fn commit_list(&self, group: &str, list: &TopicPartitionList) -> Result<()> {
        let consumer = self.consumer(group)?;
        // A new broker's coordinator takes a moment to load.
        until(|| consumer.commit(list, CommitMode::Sync).is_ok());
        Ok(())
    }

    fn await_partitions(&self, topic: &str, partitions: i32) -> Result<()> {
        // A new client each time, because one can keep a lagging broker's count of partitions.
        let all_serve = |admin: AdminClient<DefaultClientContext>| {
            let serves =
                |p| admin.inner().fetch_watermarks(topic, p, Duration::from_secs(2)).is_ok();
            [partitions - 1, 0].into_iter().all(serves)
        };
        until(|| self.admin().is_ok_and(all_serve));
        Ok(())
    }

    fn admin(&self) -> Result<AdminClient<DefaultClientContext>> {
        Ok(self.0.create()?)
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().operation_timeout(Some(TIMEOUT))
}

fn first(results: Vec<Result<String, (String, RDKafkaErrorCode)>>) -> Result<()> {
    results
        .into_iter()
        .try_for_each(|r| r.map(drop).map_err(|(topic, code)| anyhow!("{topic}: {code}")))
}

fn at(topic: &str, partition: i32, offset: Offset) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, offset)?;
    Ok(list)
}
