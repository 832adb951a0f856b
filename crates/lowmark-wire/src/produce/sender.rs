//! Carries a write through its stages. One write is under way at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use lowmark_core::{Cause, ClientError, CommitError, Generation, Outputs, Write, Written};

use super::clock::Clock;
use super::coordinators::{Answer, Coordinators};
use super::deliveries::Deliveries;
use super::destinations::Destinations;
use super::errors::explain;
use super::identity::Identity;
use super::messages::{Channel, Command, CoordinatorKind, Granted, Report, Request};
use super::queue::Context;
use super::queues::Queues;
use super::route::{Routed, Router};
use super::transaction::{OffsetLimit, Offsets, Transaction};
use crate::config::ProduceConfig;

const CLOSED: &str = "the producer is closed";

/// A producer's decisions. Call [`plan`](Self::plan) after each other call, and at its
/// [`timeout`](Self::timeout). Then carry out all that [`poll`](Self::poll) returns.
pub struct Sender {
    config: Arc<ProduceConfig>,
    destinations: Destinations,
    coordinators: Coordinators,
    identity: Identity,
    offset_limit: OffsetLimit,
    stage: Stage,
    is_closed: bool,
    written_outputs: u64,
    commands: VecDeque<Command>,
    timeout: Option<Instant>,
}

enum Stage {
    Idle,
    /// It waits for metadata or an epoch.
    Preparing(Box<Prepared>),
    Sending(Box<Sending>),
    /// It waits for a new epoch, because only the transactional id keeps other processes from the partitions.
    /// One of those may have had the id meanwhile, and its commits are final only once it is fenced.
    Fencing(Written),
    Ended(Written),
}

struct Prepared {
    outputs: Arc<Vec<Outputs>>,
    offsets: Offsets,
    began: Instant,
    timestamp: i64,
    /// Whether its topics have been asked for.
    has_asked: bool,
}

struct Sending {
    queues: Queues,
    deliveries: Deliveries,
    transaction: Option<Transaction>,
}

impl Sender {
    /// `seed` makes its random choices.
    pub fn new(config: Arc<ProduceConfig>, seed: u64) -> Self {
        let group = config.transaction.as_ref().map_or("", |it| &it.group);
        Self {
            destinations: Destinations::new(config.clone(), seed),
            coordinators: Coordinators::default(),
            identity: Identity::default(),
            offset_limit: OffsetLimit::new(group),
            stage: Stage::Idle,
            is_closed: false,
            written_outputs: 0,
            commands: VecDeque::new(),
            timeout: None,
            config,
        }
    }

    /// `Ok` if it has fenced the earlier producers with its transactional id, or has none. Otherwise the
    /// reason why not, if one is known.
    pub fn readiness(&self) -> Result<(), Option<ClientError>> {
        match self.config.transaction {
            Some(_) if self.identity.producer().is_none() => {
                Err(self.error().map(|error| error.context("cannot start transactions")))
            }
            _ => Ok(()),
        }
    }

    /// How many outputs are acknowledged, and committed if they are in transactions.
    pub fn written_outputs(&self) -> u64 {
        self.written_outputs
    }

    /// Why some outputs wait.
    pub fn problem(&self, now: Instant) -> Option<&str> {
        self.destinations.problem(now)
    }

    /// What holds the present write up, if that is known.
    pub fn waits_for(&self, now: Instant) -> Option<String> {
        let error = self.coordinators.error().cloned().or_else(|| self.error());
        let throttling = self.destinations.brokers.throttling(now);
        let quota =
            throttling.map(|broker| format!("the user is over its quota on broker {broker}"));
        error.map(|it| it.message).or(quota)
    }

    /// Begins a write. A transaction of a subscribed member needs its `generation`. `timestamp` is for the
    /// outputs that have none.
    pub fn begin(
        &mut self,
        write: Write,
        generation: Option<Generation>,
        timestamp: i64,
        now: Instant,
    ) {
        assert!(matches!(self.stage, Stage::Idle), "one write is under way at a time");
        assert_eq!(write.commits.is_empty(), self.config.transaction.is_none());
        self.destinations.topics.forget_unused(now);
        self.stage = Stage::Preparing(Box::new(Prepared {
            outputs: Arc::new(write.outputs),
            offsets: Offsets { generation, commits: write.commits },
            began: now,
            timestamp,
            has_asked: false,
        }));
    }

    /// Makes the write end soon: no further batch is sent, and no request is repeated.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// The write's result, once it has one.
    pub fn take_written(&mut self) -> Option<Written> {
        match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Ended(written) => return Some(written),
            stage => self.stage = stage,
        }
        None
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// When to plan again, if no report comes first.
    pub fn timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// Takes what came of a command.
    pub fn handle(&mut self, channel: Channel, report: Report, now: Instant) {
        match channel {
            Channel::Metadata => self.destinations.handle_metadata(report, now),
            Channel::Coordinator(kind) => self.handle_coordinator(kind, report, now),
            Channel::Leader { broker, number } => {
                self.destinations.handle_leader(broker, number, &report, now);
                if let Stage::Sending(sending) = &mut self.stage {
                    let context = &mut Context {
                        config: &self.config,
                        destinations: &mut self.destinations,
                        identity: &mut self.identity,
                        deliveries: &mut sending.deliveries,
                        clock: &mut Clock::new(now),
                    };
                    sending.queues.handle(channel, &report, context);
                }
            }
        }
    }

    /// Decides what to send. `is_outdated` says whether the member has given up or lost a partition of the
    /// transaction since that was planned.
    pub fn plan(&mut self, now: Instant, is_outdated: &dyn Fn() -> bool) {
        let clock = &mut Clock::new(now);
        let mut stage = std::mem::replace(&mut self.stage, Stage::Idle);
        if let Stage::Preparing(prepared) = stage {
            stage = self.prepare(prepared, clock);
        }
        if let Stage::Sending(sending) = stage {
            stage = self.send(sending, is_outdated, clock);
        }
        self.stage = match stage {
            Stage::Fencing(written) if self.is_closed || !self.lacks_epoch() => {
                Stage::Ended(written)
            }
            stage => stage,
        };
        let is_preparing = matches!(self.stage, Stage::Preparing(_));
        if matches!(self.stage, Stage::Idle) {
            self.destinations.topics.forget_unused(now);
        }
        let wants_epoch = self.lacks_epoch() && (is_preparing || self.config.transaction.is_some());
        if wants_epoch && self.embedded_error().is_none() {
            let (kind, with) =
                (CoordinatorKind::Transaction, (&*self.config, &mut self.destinations));
            self.commands.extend(self.coordinators.send(
                kind,
                || Request::InitProducerId,
                with,
                clock,
            ));
        }
        let needs_brokers = wants_epoch || matches!(self.stage, Stage::Sending(_));
        self.destinations.plan(needs_brokers, clock, &mut self.commands);
        self.timeout = clock.next();
    }

    /// Checks its invariants.
    pub fn verify(&self) {
        self.destinations.verify();
        match &self.stage {
            Stage::Sending(sending) => {
                assert!(!self.lacks_epoch(), "it writes without an epoch");
                sending.queues.verify(&self.destinations);
                sending.transaction.iter().for_each(Transaction::verify);
            }
            _ => {
                assert_eq!(self.destinations.brokers.busy(), 0, "a batch outlives its write");
                assert!(!self.coordinators.is_asking() || self.lacks_epoch());
            }
        }
    }

    fn lacks_epoch(&self) -> bool {
        self.config.is_idempotent && self.identity.producer().is_none()
    }

    /// Why it has no metadata or no epoch.
    fn error(&self) -> Option<ClientError> {
        let cluster =
            self.destinations.cluster_problem().map(|why| ClientError::new(Cause::Transient, why));
        let coordinator = self.coordinators.error().filter(|_| self.lacks_epoch());
        self.embedded_error().or(cluster).or(coordinator.cloned())
    }

    /// `rd_kafka_mock_handle_TxnOffsetCommit` in librdkafka's rdkafka_mock_handlers.c does not store the offsets.
    fn embedded_error(&self) -> Option<ClientError> {
        let why = "the embedded broker drops a transaction's offsets, so it cannot show exactly once; \
            use Apache Kafka, or Output::at_least_once";
        (self.config.transaction.is_some() && self.destinations.is_embedded())
            .then(|| ClientError::new(Cause::Config, why))
    }

    fn prepare(&mut self, mut prepared: Box<Prepared>, clock: &mut Clock) -> Stage {
        let mut deliveries = Deliveries::new(prepared.outputs.len());
        let waits =
            prepared.has_asked && (self.destinations.topics.has_new() || self.lacks_epoch());
        let routed = if waits { None } else { self.route(&prepared, &mut deliveries, clock) };
        if !std::mem::replace(&mut prepared.has_asked, true) && routed.is_none() {
            self.destinations.refresh_at_once();
        }
        let error = match (routed, deliveries.result()) {
            (Some(routed), Ok(())) if !self.lacks_epoch() => {
                return self.start_sending(*prepared, routed, deliveries, clock.now());
            }
            // Nothing is sent, or a lane's later outputs would pass one that waits.
            (Some(_), Err(error)) => match self.destinations.cluster_problem() {
                None => {
                    deliveries.fail_all();
                    let deliveries = deliveries.into_records();
                    return Stage::Ended(Written { deliveries, result: Err(error) });
                }
                Some(why) => why.to_owned(),
            },
            _ if self.is_closed => CLOSED.to_owned(),
            _ => {
                let (why, timeout) = match self.error() {
                    Some(error) => (error.message, self.config.delivery_timeout),
                    None => (
                        "the brokers did not answer in time".to_owned(),
                        self.config.request_timeout,
                    ),
                };
                if !clock.has_reached(prepared.began + timeout) {
                    return Stage::Preparing(prepared);
                }
                why
            }
        };
        Stage::Ended(Written { deliveries: Vec::new(), result: Err(CommitError::Other(error)) })
    }

    fn route(
        &mut self,
        prepared: &Prepared,
        deliveries: &mut Deliveries,
        clock: &Clock,
    ) -> Option<Routed> {
        let (config, destinations) = (&*self.config, &mut self.destinations);
        Router { config, destinations, deliveries, now: clock.now(), timestamp: prepared.timestamp }
            .route(&prepared.outputs)
    }

    fn start_sending(
        &self,
        prepared: Prepared,
        routed: Routed,
        deliveries: Deliveries,
        now: Instant,
    ) -> Stage {
        let queues = Queues::new(prepared.outputs, routed, prepared.timestamp, &self.destinations);
        let transaction = self.config.transaction.as_ref().zip(self.identity.producer()).map(
            |(config, producer)| {
                Transaction::new(
                    producer,
                    queues.partitions(),
                    prepared.offsets,
                    config.timeout,
                    now,
                )
            },
        );
        Stage::Sending(Box::new(Sending { queues, deliveries, transaction }))
    }

    fn send(
        &mut self,
        mut sending: Box<Sending>,
        is_outdated: &dyn Fn() -> bool,
        clock: &mut Clock,
    ) -> Stage {
        let (Sending { queues, deliveries, transaction }, now) = (&mut *sending, clock.now());
        if self.is_closed {
            queues.stop(CLOSED);
            transaction.iter_mut().for_each(|it| it.hurry(now));
        }
        let (config, destinations) = (&*self.config, &mut self.destinations);
        if transaction.as_ref().is_none_or(Transaction::is_producing) {
            let context = &mut Context {
                config,
                destinations,
                identity: &mut self.identity,
                deliveries,
                clock,
            };
            let Some(produced) = queues.plan(context, &mut self.commands) else {
                return Stage::Sending(sending);
            };
            let result = produced
                .error
                .map_or_else(|| deliveries.result(), |why| Err(CommitError::Other(why)));
            let Some(transaction) = transaction else {
                self.written_outputs += queues.written() as u64;
                if produced.needs_new_id {
                    self.identity.set(None);
                } else if produced.is_in_doubt {
                    self.identity.raise_epoch();
                }
                return Stage::Ended(Written {
                    deliveries: sending.deliveries.into_records(),
                    result,
                });
            };
            transaction.produced(result, produced.is_in_doubt, now);
        }
        let transaction = transaction.as_mut().expect("any other write has ended with its outputs");
        transaction.decide(is_outdated, now);
        if let Some(kind) = transaction.coordinator() {
            let request = || transaction.request(&self.offset_limit);
            self.commands.extend(self.coordinators.send(
                kind,
                request,
                (config, destinations),
                clock,
            ));
            if !self.coordinators.is_asking() && !destinations.has_brokers() {
                transaction.note_no_broker(
                    destinations.cluster_problem().unwrap_or("no broker is known"),
                    clock,
                );
            }
        }
        let Some(ended) = transaction.ended().cloned() else { return Stage::Sending(sending) };
        // Two processes with one transactional id would otherwise fence each other before either commits.
        if let losses @ 1.. = self.identity.follow(ended.producer) {
            let wait = config.client.retry_backoff.delay(losses, destinations.random().f64());
            self.coordinators.wait_until(now + wait);
        }
        match ended.result {
            Ok(()) => self.written_outputs += queues.written() as u64,
            Err(_) => deliveries.fail_all(),
        }
        let (deliveries, result) = (sending.deliveries.into_records(), ended.result);
        if ended.producer.is_some()
            || !config.transaction.as_ref().is_some_and(|it| it.has_fixed_partitions)
        {
            return Stage::Ended(Written { deliveries, result });
        }
        let why = result
            .map_or_else(|error| error.to_string(), |()| "a commit had to be repeated".to_owned());
        Stage::Fencing(Written { deliveries, result: Err(CommitError::InDoubt(why)) })
    }

    fn handle_coordinator(&mut self, kind: CoordinatorKind, report: Report, now: Instant) {
        let with = (&*self.config, &mut self.destinations);
        let Some(answer) = self.coordinators.handle(kind, report, with, now) else { return };
        let Stage::Sending(sending) = &mut self.stage else {
            if let Answer::Granted(Granted::Producer(producer)) = answer {
                self.identity.set(Some(producer));
            }
            return;
        };
        if matches!(answer, Answer::Denied(_)) {
            self.coordinators.move_on();
        }
        let Sending { queues, deliveries, transaction } = &mut **sending;
        let transaction = transaction.as_mut().expect("only a transaction asks during a write");
        if let Some(denied) = transaction.answered(answer, &mut self.offset_limit, now) {
            self.destinations.mark_stale();
            let (config, destinations, clock) =
                (&*self.config, &mut self.destinations, &mut Clock::new(now));
            let context = &mut Context {
                config,
                destinations,
                identity: &mut self.identity,
                deliveries,
                clock,
            };
            queues.give_up(&denied.partitions, &explain(denied.error), context);
        }
    }
}
