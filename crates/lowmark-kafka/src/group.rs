//! The group client: subscription, rebalances and commits. It reports what librdkafka says and
//! carries out what it is told. The decisions are in `lowmark-core`, and a fetcher reads the
//! records.

use std::thread;

use lowmark_core::{ClientError as Error, ClientState, CommitError, Position, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::certificates::Certificates;
use crate::commit::CommitSender;
use crate::config::ConsumerConfig;
use crate::connector::Connector;
use crate::ffi::{Consumer, Element, Event, EventKind, List, Role};

/// What the group client reports.
#[derive(Debug)]
pub enum GroupEvent {
    /// Answer with [`GroupClient::assign`].
    Assigned(Vec<TopicPartition>),
    /// Answer with [`GroupClient::unassign`].
    Revoked(Vec<TopicPartition>),
    /// The result of [`GroupClient::commit`].
    Committed(Result<(), CommitError>),
    /// The client has a problem.
    Error(Error),
}

/// A member of a consumer group that fetches nothing. It unparks the thread that made it whenever
/// its queue stops being empty.
pub struct GroupClient {
    consumer: Consumer,
    is_subscribed: bool,
    commits: CommitSender,
    certificates: Certificates,
}

impl GroupClient {
    /// Starts connecting.
    pub fn new(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        let certificates = Certificates::read(&config.0, Role::Consumer);
        let commits = CommitSender::new(config.0.get("group.id").unwrap_or_default());
        let mut consumer = connector.consumer(&config.0)?;
        let thread = thread::current();
        consumer.on_readable(move || thread.unpark());
        Ok(Self { consumer, is_subscribed: false, commits, certificates })
    }

    /// Joins the group, or changes the topics that it reads.
    pub fn subscribe(&mut self, topics: &[String]) -> Result<(), Error> {
        let topics: Vec<_> = topics.iter().map(|topic| TopicPartition::new(topic, -1)).collect();
        self.is_subscribed = true;
        self.consumer.subscribe(&List::without_offsets(&topics))
    }

    /// Leaves the group and joins it again, which makes it rebalance. librdkafka sends no heartbeat
    /// until the revoke is answered.
    pub fn rejoin(&mut self, topics: &[String]) -> Result<(), Error> {
        self.consumer.unsubscribe()?;
        self.subscribe(topics)
    }

    /// What librdkafka believes about the membership now. This waits for its main thread, but for
    /// no broker.
    pub fn state(&self) -> ClientState {
        let (member_id, generation) = self.consumer.membership().unzip();
        ClientState {
            member_id: member_id.filter(|id| !id.is_empty()),
            generation,
            is_eager: self.is_eager(),
            assignment_lost: self.consumer.is_assignment_lost(),
        }
    }

    /// Whether the client has had a fatal error.
    pub fn is_dead(&self) -> bool {
        self.consumer.client().fatal_error().is_some()
    }

    /// Whether its certificate files have changed since it was made, so that a new client has others.
    pub fn has_old_certificates(&self) -> bool {
        self.certificates.are_renewed()
    }

    /// The next event, without waiting. Calling this keeps the membership alive.
    pub fn poll(&mut self) -> Option<GroupEvent> {
        std::iter::from_fn(|| self.consumer.poll()).find_map(|event| match event.kind() {
            EventKind::Commit => {
                self.commits.answered(&event, self.is_subscribed).map(GroupEvent::Committed)
            }
            _ => Self::translate(&event),
        })
    }

    /// Answers an assignment, or takes fixed partitions.
    pub fn assign(&mut self, partitions: &[TopicPartition]) -> Result<(), Error> {
        // librdkafka fetches whatever is assigned, and cannot pause a partition before that
        // (`rd_kafka_toppars_pause_resume` in rdkafka_partition.c skips an unknown one). A
        // partition that starts at its end has next to nothing to fetch until the pause takes
        // effect.
        let list = List::at_end(partitions);
        if self.is_eager() {
            self.consumer.assign(Some(&list))?;
        } else {
            self.consumer.incremental_assign(&list)?;
        }
        self.consumer.pause(list);
        Ok(())
    }

    /// Answers a revoke, or gives up fixed partitions.
    pub fn unassign(&mut self, partitions: &[TopicPartition]) -> Result<(), Error> {
        if self.is_eager() {
            self.consumer.assign(None)
        } else {
            self.consumer.incremental_unassign(&List::without_offsets(partitions))
        }
    }

    /// Sends a commit, even if the assignment is lost. Unless this fails, its result comes from
    /// [`poll`](Self::poll).
    pub fn commit<'a>(
        &mut self,
        commits: impl IntoIterator<Item = (&'a TopicPartition, Position, String)>,
    ) -> Result<(), CommitError> {
        self.commits.send(&self.consumer, commits)
    }

    /// Starts to leave the group. Go on polling, and answer each rebalance, until
    /// [`is_closed`](Self::is_closed). The thread may not be unparked when that becomes true.
    pub fn begin_close(&mut self) -> Result<(), Error> {
        self.consumer.begin_close()
    }

    /// Whether the client has left the group after [`begin_close`](Self::begin_close).
    pub fn is_closed(&self) -> bool {
        self.consumer.is_closed()
    }

    pub(crate) fn consumer(&self) -> &Consumer {
        &self.consumer
    }

    fn is_eager(&self) -> bool {
        self.is_subscribed && !self.consumer.is_cooperative()
    }

    fn translate(event: &Event<'_>) -> Option<GroupEvent> {
        let partitions = || event.partitions().iter().map(Element::partition).collect();
        match (event.kind(), event.code()) {
            (EventKind::Rebalance, Code::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS) => {
                Some(GroupEvent::Assigned(partitions()))
            }
            (EventKind::Rebalance, _) => Some(GroupEvent::Revoked(partitions())),
            // These come from a fetch that started before the pause in `assign`.
            (EventKind::Record, _)
            | (
                _,
                Code::RD_KAFKA_RESP_ERR__PARTITION_EOF | Code::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET,
            ) => None,
            _ => event.error_to_report().map(GroupEvent::Error),
        }
    }
}
