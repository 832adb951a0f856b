//! Where each partition's batches go, and whether they can at present.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::TopicPartition;

use super::brokers::Brokers;
use super::clock::Clock;
use super::messages::{Channel, Command, Report, Request};
use super::topics::{Outage, Topics};
use crate::cluster::Cluster;
use crate::config::{Address, ProduceConfig};

/// An obstacle is shown as a problem for this long after a write has last met it. Outputs that wait
/// are tried more often than that.
const PROBLEM_LASTS: Duration = Duration::from_secs(2);

pub(super) struct Destinations {
    config: Arc<ProduceConfig>,
    cluster: Cluster,
    pub(super) topics: Topics,
    pub(super) brokers: Brokers,
    /// The brokers that a write has wanted a further connection to.
    wanted: BTreeSet<i32>,
    obstacle: Option<(Arc<str>, Instant)>,
    is_embedded: bool,
    random: fastrand::Rng,
}

impl Destinations {
    pub(super) fn new(config: Arc<ProduceConfig>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let cluster = Cluster::new(&config.client, &mut random);
        let (topics, brokers, wanted) = Default::default();
        Self {
            config,
            cluster,
            topics,
            brokers,
            wanted,
            obstacle: None,
            is_embedded: false,
            random,
        }
    }

    pub(super) fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.random
    }

    /// Whether the cluster is librdkafka's mock.
    pub(super) fn is_embedded(&self) -> bool {
        self.is_embedded
    }

    /// Why no broker gives metadata.
    pub(super) fn cluster_problem(&self) -> Option<&str> {
        self.cluster.problem()
    }

    /// Why some outputs wait.
    pub(super) fn problem(&self, now: Instant) -> Option<&str> {
        self.obstacle.as_ref().filter(|(_, at)| now < *at + PROBLEM_LASTS).map(|(why, _)| &**why)
    }

    pub(super) fn has_brokers(&self) -> bool {
        self.cluster.addresses().len() > 0
    }

    pub(super) fn any_broker(&mut self) -> Option<Address> {
        self.random.choice(self.cluster.addresses()).cloned()
    }

    pub(super) fn mark_stale(&mut self) {
        self.cluster.mark_stale();
    }

    /// A write waits for a new topic's metadata.
    pub(super) fn refresh_at_once(&mut self) {
        self.cluster.refresh_at_once();
    }

    /// A partition's leader, unless that is unknown or down. The metadata is then asked for again.
    pub(super) fn leader(&mut self, partition: &TopicPartition) -> Result<i32, String> {
        let leader = self.topics.get(partition.topic()).leader(partition.partition());
        let leader = leader.and_then(|broker| {
            match (self.cluster.address(broker), self.brokers.error(broker)) {
                (None, _) => Err("it has no leader".to_owned()),
                (Some(address), Some(why)) => {
                    self.wanted.insert(broker);
                    Err(format!("its leader at {address} cannot be reached: {why}"))
                }
                (Some(_), None) => Ok(broker),
            }
        });
        leader.inspect_err(|_| self.cluster.mark_stale())
    }

    /// Why a write must not try a partition.
    pub(super) fn obstacle(
        &mut self,
        partition: &TopicPartition,
        now: Instant,
    ) -> Option<Arc<str>> {
        let leader = match self.leader(partition) {
            Ok(leader) => leader,
            Err(why) => return Some(waits(partition, &why)),
        };
        let outage = self.topics.get(partition.topic()).outage(partition.partition())?;
        (now < outage.retry_at && outage.leader == Some(leader)).then(|| outage.why.clone())
    }

    /// Notes that outputs wait.
    pub(super) fn show(&mut self, why: &Arc<str>, now: Instant) {
        self.obstacle = Some((why.clone(), now));
    }

    /// Notes that a write has given a partition up, for `pause` at least. Returns the reason for its outputs.
    pub(super) fn give_up(
        &mut self,
        partition: &TopicPartition,
        why: &str,
        pause: Duration,
        now: Instant,
    ) -> Arc<str> {
        let (why, topic) = (waits(partition, why), self.topics.get_mut(partition.topic()));
        let tries = topic.outage(partition.partition()).map_or(1, |it| it.tries.saturating_add(1));
        let backoff = self.config.client.retry_backoff.delay(tries, self.random.f64());
        let (retry_at, leader) =
            (now + backoff.max(pause), topic.leader(partition.partition()).ok());
        topic.set_outage(
            partition.partition(),
            Outage { why: why.clone(), retry_at, leader, tries },
        );
        self.show(&why, now);
        why
    }

    /// An idle connection that may be used now. If there is none, a further one is opened.
    pub(super) fn take_connection(
        &mut self,
        broker: i32,
        clock: &mut Clock,
    ) -> Option<(Channel, Address)> {
        let address = self.cluster.address(broker)?;
        if !self.brokers.is_within_quota(broker, clock) {
            return None;
        }
        let channel = self.brokers.take_idle(broker);
        if channel.is_none() {
            self.wanted.insert(broker);
        }
        Some((channel?, address.clone()))
    }

    /// Asks for metadata and opens connections, as far as they are wanted.
    pub(super) fn plan(
        &mut self,
        needs_brokers: bool,
        clock: &mut Clock,
        commands: &mut VecDeque<Command>,
    ) {
        let client = &self.config.client;
        if (needs_brokers || !self.topics.is_empty())
            && let Some(at) = self.cluster.due_at(client, false, clock.now())
            && clock.has_reached(at)
        {
            let (address, request) =
                (self.cluster.ask(client, clock.now()), Request::Metadata(self.topics.ask()));
            commands.push_back(Command { channel: Channel::Metadata, address, request });
        }
        for broker in std::mem::take(&mut self.wanted) {
            if let Some(address) = self.cluster.address(broker).cloned()
                && let Some(channel) = self.brokers.connect(broker, &self.config, clock)
            {
                commands.push_back(Command { channel, address, request: Request::Connect });
            }
        }
    }

    pub(super) fn handle_metadata(&mut self, report: Report, now: Instant) {
        let client = &self.config.client;
        match report {
            Report::Metadata(reply) => {
                if self.cluster.answered(reply.error, reply.brokers, client, now) {
                    self.is_embedded = reply.cluster_id.starts_with("mockCluster");
                    self.topics.answered(reply.topics);
                    if self.topics.has_new() {
                        self.cluster.refresh_at_once();
                    }
                }
            }
            Report::Failed(failure) => self.cluster.failed(&failure.why, false, client, now),
            other => unreachable!("{other:?} answers no request for metadata"),
        }
    }

    /// Notes what a report says about its connection to a leader.
    pub(super) fn handle_leader(
        &mut self,
        broker: i32,
        number: usize,
        report: &Report,
        now: Instant,
    ) {
        match report {
            Report::Failed(failure) => {
                let jitter = self.random.f64();
                self.brokers.failed((broker, number), &failure.why, &self.config, now, jitter);
                self.cluster.mark_stale();
            }
            Report::Produced(reply) => self.brokers.answered(broker, number, reply.throttle, now),
            _ => self.brokers.answered(broker, number, Duration::ZERO, now),
        }
    }

    pub(super) fn verify(&self) {
        self.cluster.verify();
    }
}

fn waits(partition: &TopicPartition, why: &str) -> Arc<str> {
    format!("{partition} takes no records at present: {why}").into()
}
