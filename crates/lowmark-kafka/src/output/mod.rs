//! Carries out the core's writes, one at a time, with or without a transaction.
//!
//! After an error that is not a broker's clear answer, requests may still be on their way. They must
//! not join a later transaction (KIP-890), so the client is then replaced. That raises the producer's
//! epoch, and ends the open transaction.

mod config;
mod forbidden;
mod send;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lowmark_core::{
    Cause, ClientError as Error, CommitError, Delivery, Generation, Outputs, Write, Written,
};
use rdkafka::types::RDKafkaRespErr as Code;

pub use self::config::OutputConfig;
use self::forbidden::{FORBIDDEN, ForbiddenTopics};
use self::send::{BatchEnds, Sent, is_consequence, send};
use crate::certificates::Certificates;
use crate::commit::{REQUEST_BYTES, commit_error, stored_size};
use crate::connector::Connector;
use crate::ffi::error::{CodedError, unanswered};
use crate::ffi::{GroupMember, List, Producer, Role, c_string};

/// The longest that [`OutputProducer::prepare`] waits for one answer.
const PREPARE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a search for forbidden topics calls it for one topic.
const PROBE_TRIES: usize = 10;

/// While a write waits, this gets the client's last error. It returns whether to go on waiting.
type GoesOn<'a> = &'a mut dyn FnMut(Option<&Error>) -> bool;

/// Whether the member has given up or lost a partition of the transaction since that was planned.
type IsOutdated<'a> = &'a dyn Fn() -> bool;

/// The producer of a consumer's outputs. Its calls block.
pub struct OutputProducer {
    connector: Arc<Connector>,
    config: OutputConfig,
    client: Option<(Arc<Producer>, Certificates)>,
    is_ready: bool,
    batch_ends: BatchEnds,
    forbidden: ForbiddenTopics,
}

impl OutputProducer {
    /// It connects in [`prepare`](Self::prepare).
    pub fn new(connector: Arc<Connector>, config: OutputConfig) -> Self {
        let (batch_ends, forbidden) = Default::default();
        Self { connector, config, client: None, is_ready: false, batch_ends, forbidden }
    }

    /// Whether it has a client, and that has fenced the earlier ones with its transactional id.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Makes it ready, or returns within about a second. Call it while idle too.
    pub fn prepare(&mut self) -> Result<(), Error> {
        let producer = self.client()?;
        while producer.poll(Duration::ZERO).is_some() {}
        if !self.is_ready && self.config.transactional_id().is_some() {
            let initialised = init_transactions(&producer);
            let is_renewed = || self.client.as_ref().is_some_and(|it| it.1.are_renewed());
            if initialised.as_ref().is_err_and(|error| !error.is_retriable || is_renewed()) {
                self.drop_client();
            }
            initialised.map_err(|it| it.error.context("cannot start transactions"))?;
        }
        self.is_ready = true;
        Ok(())
    }

    /// Carries out a write. A transaction of a subscribed member needs its `generation`.
    pub fn write(
        &mut self,
        write: &Write,
        generation: Option<&Generation>,
        is_outdated: IsOutdated<'_>,
        goes_on: GoesOn<'_>,
    ) -> Written {
        let mut deliveries = Vec::new();
        let result =
            self.prepare().and_then(|()| self.client()).map_err(failed).and_then(|producer| {
                if self.config.transactional_id().is_some() {
                    let transaction = (write, generation, is_outdated);
                    return self.transact(&producer, transaction, &mut deliveries, goes_on);
                }
                let sent = send(&producer, &write.outputs, &mut self.batch_ends, goes_on);
                let result = self.judge(&sent);
                deliveries = sent.deliveries;
                result
            });
        if result.is_ok() {
            self.batch_ends.forget(&write.outputs);
        }
        Written { deliveries, result }
    }

    fn transact(
        &mut self,
        producer: &Arc<Producer>,
        (write, generation, is_outdated): (&Write, Option<&Generation>, IsOutdated<'_>),
        deliveries: &mut Vec<Delivery>,
        goes_on: GoesOn<'_>,
    ) -> Result<(), CommitError> {
        if let Some(sent) = self.forbidden.refuse(&write.outputs) {
            *deliveries = sent.deliveries;
            return Err(CommitError::OutputRefused);
        }
        producer.begin_transaction().map_err(|error| failed(self.give_up(error)))?;
        let mut sent = send(producer, &write.outputs, &mut self.batch_ends, goes_on);
        if sent.failure.as_ref().is_some_and(|it| is_consequence(it.code)) && !sent.has_refusals() {
            sent.failure = Some(transaction_error(producer));
            self.find_forbidden_topics(&write.outputs, generation.is_none(), &mut sent, goes_on);
        }
        let mut result = self.judge(&sent);
        *deliveries = sent.deliveries;
        result = result.and_then(|()| self.send_offsets(producer, write, generation));
        // Under `group.protocol=consumer`, a member can give up a partition and keep its epoch
        // (KAFKA-19974), so the broker may have accepted offsets of another member's partition. A
        // partition that is given up after this check is safe: its next owner waits for the offsets.
        if result.is_ok() && generation.is_some() && is_outdated() {
            let why = "a partition was given up during the transaction";
            result = Err(CommitError::Other(why.to_owned()));
        }
        if result.is_err() {
            self.abort(producer);
            return result;
        }
        producer.commit_transaction(self.config.transaction_timeout()).map_err(|error| {
            CommitError::InDoubt(format!(
                "a transaction's result is unknown: {}",
                self.give_up(error)
            ))
        })
    }

    /// The result of sending the outputs.
    fn judge(&mut self, sent: &Sent) -> Result<(), CommitError> {
        if let Some(bytes) = sent.oversize_batch {
            // The broker's error does not give the topic's limit, and librdkafka splits no batch.
            self.config.properties.set("batch.size", (bytes / 4).max(1));
        }
        match sent.failure.clone() {
            Some(error) if !is_consequence(error.code) || !sent.has_refusals() => {
                Err(failed(self.give_up(error)))
            }
            _ if sent.has_refusals() => Err(CommitError::OutputRefused),
            _ => Ok(()),
        }
    }

    /// When the coordinator refuses a topic, librdkafka fails all outputs alike
    /// (`rd_kafka_txn_handle_AddPartitionsToTxn` in rdkafka_txnmgr.c). So each topic is tried alone, in a
    /// transaction that is aborted.
    fn find_forbidden_topics(
        &mut self,
        outputs: &[Outputs],
        is_fixed: bool,
        sent: &mut Sent,
        goes_on: GoesOn<'_>,
    ) {
        if sent.failure.as_ref().is_none_or(|error| error.code != FORBIDDEN) {
            return;
        }
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for (index, outputs) in outputs.iter().enumerate() {
            outputs
                .records()
                .iter()
                .for_each(|it| topics.entry(&it.topic).or_default().push((index, it)));
        }
        // The broker refuses to abort a transaction to which nothing was added, and that error is fatal.
        // A new client ends it instead.
        self.drop_client();
        for (topic, of_topic) in topics {
            let ready =
                (0..PROBE_TRIES).find_map(|_| self.prepare().and_then(|()| self.client()).ok());
            let Some(producer) = ready.filter(|it| it.begin_transaction().is_ok()) else { break };
            send(&producer, &[vec![of_topic[0].1.clone()].into()], &mut self.batch_ends, goes_on);
            if transaction_error(&producer).code == FORBIDDEN {
                if is_fixed {
                    self.forbidden.add(topic);
                }
                of_topic
                    .into_iter()
                    .for_each(|(index, output)| sent.note(index, output, FORBIDDEN));
            }
            self.drop_client();
        }
        self.drop_client();
        if sent.has_refusals() {
            sent.failure = None;
        }
    }

    fn send_offsets(
        &mut self,
        producer: &Arc<Producer>,
        write: &Write,
        generation: Option<&Generation>,
    ) -> Result<(), CommitError> {
        let member_id = generation.map_or("", |it| &it.member_id);
        let member = GroupMember {
            group: self.config.group.clone(),
            generation: generation.map_or(-1, |it| it.number),
            member_id: c_string(member_id, "the member id").map_err(failed)?,
            instance_id: generation.and(self.config.instance_id.clone()),
        };
        let mut commits = write.commits.iter().peekable();
        while commits.peek().is_some() {
            let (mut list, mut bytes, mut longest) = (List::new(), 0, 0);
            while let Some((partition, commit)) = commits.next_if(|_| bytes < REQUEST_BYTES) {
                list.add(partition, commit.position, &commit.metadata);
                bytes += stored_size(member.group.count_bytes(), partition, commit.metadata.len());
                longest = longest.max(commit.metadata.len());
            }
            let sent =
                producer.send_offsets(list, member.clone(), self.config.transaction_timeout());
            sent.map_err(|error| match commit_error(error.code, longest) {
                // This is the usual answer during a rebalance.
                answer if error.code == Code::RD_KAFKA_RESP_ERR_ILLEGAL_GENERATION => answer,
                CommitError::Other(_) => failed(self.give_up(error)),
                answer => answer,
            })?;
        }
        Ok(())
    }

    /// Aborts the open transaction, unless the next client will.
    fn abort(&mut self, producer: &Producer) {
        if self.is_ready && producer.abort_transaction(self.config.transaction_timeout()).is_err() {
            self.drop_client();
        }
    }

    /// Drops the client because of an error, and returns that.
    fn give_up(&mut self, CodedError { code, mut error, .. }: CodedError) -> Error {
        self.drop_client();
        if code == Code::RD_KAFKA_RESP_ERR__FENCED {
            error.message += " (the transaction took longer than transaction.timeout.ms, or another \
                process has the same transactional.id)";
        }
        error
    }

    fn drop_client(&mut self) {
        (self.client, self.is_ready) = (None, false);
    }

    fn client(&mut self) -> Result<Arc<Producer>, Error> {
        let (producer, _) = match &mut self.client {
            Some(client) => client,
            none => {
                let certificates = Certificates::read(&self.config.properties, Role::Producer);
                none.insert((
                    self.connector.producer(&self.config.properties)?.into(),
                    certificates,
                ))
            }
        };
        Ok(producer.clone())
    }
}

fn init_transactions(producer: &Producer) -> Result<(), CodedError> {
    let error = |error, is_retriable| CodedError {
        code: Code::RD_KAFKA_RESP_ERR__FAIL,
        is_retriable,
        error,
    };
    let id = producer.cluster_id(PREPARE_TIMEOUT).ok_or_else(|| error(unanswered(), true))?;
    // `rd_kafka_mock_handle_TxnOffsetCommit` in rdkafka_mock_handlers.c does not store the offsets.
    if id.starts_with("mockCluster") {
        let why = "the embedded broker drops a transaction's offsets, so it cannot show exactly once; \
            use Apache Kafka, or Output::at_least_once";
        return Err(error(Error::new(Cause::Config, why), false));
    }
    producer.init_transactions(PREPARE_TIMEOUT).map_err(|mut it| {
        if it.code == Code::RD_KAFKA_RESP_ERR_COORDINATOR_NOT_AVAILABLE {
            it.error.message +=
                " (are there as many brokers as transaction.state.log.replication.factor?)";
        }
        it
    })
}

/// Why the open transaction has failed. librdkafka has no call for that, but gives it as the error of
/// any call that the state does not allow (`rd_kafka_txn_require_states0` in rdkafka_txnmgr.c).
fn transaction_error(producer: &Producer) -> CodedError {
    producer.begin_transaction().err().unwrap_or_else(|| Code::RD_KAFKA_RESP_ERR__STATE.into())
}

fn failed(error: Error) -> CommitError {
    CommitError::Other(error.message)
}
