//! Makes the sender's requests in Kafka's protocol.
//!
//! A request's version tells the broker whether the producer follows KIP-890. So the versions that say so are
//! used only on a cluster that has the feature, and there always.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{self as kafka, TransactionalId};
use lowmark_core::{Generation, StoredCommit, TopicPartition};

use super::connection::Connection;
use super::error::Error;
use super::produce_replies::{
    Answered, answer, answer_of_partitions, name_records_without_keys, produce_reply,
};
use super::wire::{self, text};
use crate::config::{Address, ProduceConfig, TransactionConfig};
use crate::produce::{
    BatchEncoder, CoordinatorKind, Granted, ProduceReply, ProduceRequest, ProducerId, Report,
    Request,
};

pub(super) struct Requests {
    config: Arc<ProduceConfig>,
    encoder: BatchEncoder,
}

impl Requests {
    pub(super) fn new(config: Arc<ProduceConfig>) -> Self {
        Self { encoder: BatchEncoder::new(config.transaction.is_some(), config.level), config }
    }

    pub(super) fn call(
        &mut self,
        connection: &mut Connection,
        request: Request,
    ) -> Result<Report, Error> {
        let answered = match request {
            Request::Connect => return Ok(Report::Connected),
            Request::Metadata(topics) => {
                let request = wire::metadata_request(&topics)
                    .with_allow_auto_topic_creation(self.config.creates_topics);
                return Ok(Report::Metadata(wire::metadata(
                    connection.call(&request, wire::METADATA_VERSIONS)?,
                )));
            }
            Request::Produce(request) => {
                return self.produce(connection, &request).map(Report::Produced);
            }
            Request::FindCoordinator(kind) => self.find_coordinator(connection, kind),
            Request::InitProducerId => self.init_producer_id(connection),
            Request::AddPartitions(producer, partitions) => {
                self.add_partitions(connection, producer, &partitions)
            }
            Request::AddOffsets(producer) => self.add_offsets(connection, producer),
            Request::CommitOffsets { producer, generation, commits } => {
                self.commit_offsets(connection, producer, generation, &commits)
            }
            Request::EndTransaction { producer, commits } => {
                self.end_transaction(connection, producer, commits)
            }
        };
        answered.map(Report::Answered)
    }

    fn produce(
        &mut self,
        connection: &mut Connection,
        request: &ProduceRequest,
    ) -> Result<ProduceReply, Error> {
        let mut topics = Vec::new();
        for run in request.batches.chunk_by(|a, b| a.partition.topic() == b.partition.topic()) {
            let mut topic =
                TopicProduceData::default().with_name(text(run[0].partition.topic()).into());
            for batch in run {
                let records = self.encoder.encode(batch, &request.outputs, request.producer)?;
                let data = PartitionProduceData::default().with_index(batch.partition.partition());
                topic.partition_data.push(data.with_records(Some(records.into())));
            }
            topics.push(topic);
        }
        // The broker's own error comes before the connection's timeout, and leaves no request under way.
        let timeout = self.config.request_timeout.mul_f64(0.9);
        let message = kafka::ProduceRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_acks(-1)
            .with_timeout_ms(timeout.as_millis() as i32)
            .with_topic_data(topics);
        let has_kip_890 = request.producer.is_some_and(|it| it.has_kip_890);
        let versions = if has_kip_890 { 12..=12 } else { 3..=11 };
        let mut reply =
            produce_reply(&connection.call(&message, versions.clone())?, &request.batches)?;
        if connection.version::<kafka::ProduceRequest>(versions)? < 8 {
            name_records_without_keys(&mut reply, request);
        }
        Ok(reply)
    }

    fn find_coordinator(&self, connection: &mut Connection, kind: CoordinatorKind) -> Answered {
        let key = match kind {
            CoordinatorKind::Group => &self.transaction().group,
            CoordinatorKind::Transaction => &self.transaction().id,
        };
        let request =
            kafka::FindCoordinatorRequest::default().with_key(text(key)).with_key_type(kind as i8);
        let reply = connection.call(&request, 1..=2)?;
        // A reply with an error has the port -1.
        let address = Address::new(&reply.host, reply.port.try_into().unwrap_or(0));
        Ok(answer(reply.error_code, Granted::Coordinator(address)))
    }

    fn init_producer_id(&self, connection: &mut Connection) -> Answered {
        let transaction = self.config.transaction.as_ref();
        let has_kip_890 = transaction.is_some() && check_transactions(connection)?;
        let request = kafka::InitProducerIdRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_transaction_timeout_ms(
                transaction.map_or(i32::MAX, |it| it.timeout.as_millis() as i32),
            );
        let reply = connection.call(&request, 0..=4)?;
        let producer =
            ProducerId { id: reply.producer_id.0, epoch: reply.producer_epoch, has_kip_890 };
        Ok(answer(reply.error_code, Granted::Producer(producer)))
    }

    fn add_partitions(
        &self,
        connection: &mut Connection,
        producer: ProducerId,
        partitions: &[TopicPartition],
    ) -> Answered {
        let topics = partitions.chunk_by(|a, b| a.topic() == b.topic()).map(|run| {
            let topic = AddPartitionsToTxnTopic::default().with_name(text(run[0].topic()).into());
            topic.with_partitions(run.iter().map(TopicPartition::partition).collect())
        });
        let request = kafka::AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.transaction().id).into())
            .with_v3_and_below_producer_id(producer.id.into())
            .with_v3_and_below_producer_epoch(producer.epoch)
            .with_v3_and_below_topics(topics.collect());
        let reply = connection.call(&request, 0..=2)?;
        let codes = reply.results_by_topic_v3_and_below.iter().flat_map(|topic| {
            let name = |number| TopicPartition::new(topic.name.as_str(), number);
            topic
                .results_by_partition
                .iter()
                .map(move |it| (name(it.partition_index), it.partition_error_code))
        });
        answer_of_partitions(codes.collect(), partitions.iter())
    }

    fn add_offsets(&self, connection: &mut Connection, producer: ProducerId) -> Answered {
        let request = kafka::AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(&self.transaction().id).into())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_group_id(text(&self.transaction().group).into());
        Ok(answer(connection.call(&request, 0..=2)?.error_code, Granted::Done))
    }

    fn commit_offsets(
        &self,
        connection: &mut Connection,
        producer: ProducerId,
        generation: Option<Generation>,
        commits: &[(TopicPartition, StoredCommit)],
    ) -> Answered {
        let partition = |(partition, commit): &(TopicPartition, StoredCommit)| {
            TxnOffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition())
                .with_committed_offset(commit.position.offset)
                .with_committed_leader_epoch(commit.position.epoch)
                .with_committed_metadata(Some(text(&String::from_utf8_lossy(&commit.metadata))))
        };
        let topics = commits.chunk_by(|(a, _), (b, _)| a.topic() == b.topic()).map(|run| {
            let (first, _) = &run[0];
            let topic =
                TxnOffsetCommitRequestTopic::default().with_name(text(first.topic()).into());
            topic.with_partitions(run.iter().map(partition).collect())
        });
        let mut request = kafka::TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.transaction().id).into())
            .with_group_id(text(&self.transaction().group).into())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_topics(topics.collect());
        if let Some(generation) = generation {
            request = request
                .with_generation_id(generation.number)
                .with_member_id(text(&generation.member_id))
                .with_group_instance_id(self.transaction().instance_id.as_deref().map(text));
        }
        let reply = connection.call(&request, offset_commit_versions(producer.has_kip_890))?;
        let codes = reply.topics.iter().flat_map(|topic| {
            let name = |number| TopicPartition::new(topic.name.as_str(), number);
            topic.partitions.iter().map(move |it| (name(it.partition_index), it.error_code))
        });
        answer_of_partitions(codes.collect(), commits.iter().map(|(partition, _)| partition))
    }

    fn end_transaction(
        &self,
        connection: &mut Connection,
        producer: ProducerId,
        commits: bool,
    ) -> Answered {
        let request = kafka::EndTxnRequest::default()
            .with_transactional_id(text(&self.transaction().id).into())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_committed(commits);
        let reply = connection.call(&request, if producer.has_kip_890 { 5..=5 } else { 0..=2 })?;
        let next = ProducerId { id: reply.producer_id.0, epoch: reply.producer_epoch, ..producer };
        let has_next = producer.has_kip_890 && next.id >= 0 && next != producer;
        Ok(answer(reply.error_code, if has_next { Granted::Producer(next) } else { Granted::Done }))
    }

    fn transactional_id(&self) -> Option<TransactionalId> {
        self.config.transaction.as_ref().map(|it| text(&it.id).into())
    }

    fn transaction(&self) -> &TransactionConfig {
        self.config.transaction.as_ref().expect("only a transaction has this request")
    }
}

/// Version 3 is the first with the group's generation (KIP-447).
fn offset_commit_versions(has_kip_890: bool) -> RangeInclusive<i16> {
    if has_kip_890 { 5..=5 } else { 3..=4 }
}

/// Checks that the broker can fence a member's transaction, and returns whether the cluster has KIP-890.
fn check_transactions(connection: &mut Connection) -> Result<bool, Error> {
    if let Err(error) = connection.version::<kafka::TxnOffsetCommitRequest>(3..=5) {
        return Err(Error::Unsupported(format!(
            "exactly-once outputs need Kafka 2.5 or later: {error}"
        )));
    }
    let has_versions = connection.version::<kafka::ProduceRequest>(12..=12).is_ok()
        && connection
            .version::<kafka::TxnOffsetCommitRequest>(offset_commit_versions(true))
            .is_ok()
        && connection.version::<kafka::EndTxnRequest>(5..=5).is_ok();
    if !has_versions {
        return Ok(false);
    }
    // Version 3 is the first with the cluster's features (KIP-584).
    let request = kafka::ApiVersionsRequest::default()
        .with_client_software_name(text("lowmark"))
        .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
    let features = connection.call(&request, 3..=4)?.finalized_features;
    Ok(features
        .iter()
        .any(|it| it.name.as_str() == "transaction.version" && it.max_version_level >= 2))
}
