//! The group client: subscription, rebalances and commits. It reports what librdkafka says and
//! carries out what it is told. The decisions are in `lowmark-core`, and a fetcher reads the
//! records.

use std::thread;
use std::time::Instant;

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
    /// The broker has taken a commit after it was [withdrawn](GroupClient::withdraw_commit), perhaps
    /// over a newer one.
    WithdrawnCommitTaken,
    /// The client has a problem.
    Error(Error),
}

/// A member of a consumer group that fetches nothing. It unparks the thread that made it whenever
/// its queue stops being empty.
pub struct GroupClient {
    consumer: Consumer,
    is_subscribed: bool,
    commits: CommitSender,
    open_commit: Option<OpenCommit>,
    /// Whether librdkafka still has a commit that was withdrawn.
    has_withdrawn_commit: bool,
    certificates: Certificates,
}

/// The commit whose result has not been reported.
struct OpenCommit {
    offsets: Vec<(TopicPartition, Position, String)>,
    /// Whether it was kept from librdkafka, which cannot take a commit back.
    is_held: bool,
    /// When the JoinGroup that it is held for was sent.
    join_sent: Option<Instant>,
}

impl GroupClient {
    /// Starts connecting.
    pub fn new(connector: &Connector, config: &ConsumerConfig) -> Result<Self, Error> {
        let certificates = Certificates::read(&config.0, Role::Consumer);
        let commits = CommitSender::new(config.0.get("group.id").unwrap_or_default());
        let mut consumer = connector.consumer(&config.0)?;
        let thread = thread::current();
        consumer.on_readable(move || thread.unpark());
        Ok(Self {
            consumer,
            is_subscribed: false,
            commits,
            open_commit: None,
            has_withdrawn_commit: false,
            certificates,
        })
    }

    /// Joins the group, or changes the topics that it reads.
    pub fn subscribe(&mut self, topics: &[String]) -> Result<(), Error> {
        let topics: Vec<_> = topics.iter().map(|topic| TopicPartition::new(topic, -1)).collect();
        self.is_subscribed = true;
        self.consumer.subscribe(&List::without_offsets(&topics))
    }

    /// Leaves the group, after a revoke of all partitions.
    pub fn unsubscribe(&mut self) -> Result<(), Error> {
        self.consumer.unsubscribe()
    }

    /// Leaves the group and joins it again, which makes it rebalance. librdkafka sends no heartbeat
    /// until the revoke is answered.
    pub fn rejoin(&mut self, topics: &[String]) -> Result<(), Error> {
        self.unsubscribe()?;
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

    /// Since when it waits for the answer to a JoinGroup or a SyncGroup. The broker serves nothing
    /// else on that connection meanwhile.
    pub fn waiting_since(&self) -> Option<Instant> {
        let requests = self.consumer.client().group_requests();
        requests.join_sent.or(requests.sync_sent)
    }

    /// How many of its heartbeats under `group.protocol=consumer` have got no answer.
    pub fn unanswered_heartbeats(&self) -> u64 {
        self.consumer.client().group_requests().unanswered_heartbeats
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
        if self
            .open_commit
            .take_if(|it| it.is_void(&self.consumer, self.has_withdrawn_commit))
            .is_some()
        {
            let error = CommitError::Other("the group was rebalancing".to_owned());
            return Some(GroupEvent::Committed(Err(error)));
        }
        std::iter::from_fn(|| self.consumer.poll()).find_map(|event| {
            if event.kind() != EventKind::Commit {
                return Self::translate(&event);
            }
            let result = self.commits.answered(&event, self.is_subscribed)?;
            if std::mem::take(&mut self.has_withdrawn_commit) {
                let is_taken = matches!(result, Ok(()) | Err(CommitError::Refused(_)));
                return is_taken.then_some(GroupEvent::WithdrawnCommitTaken);
            }
            self.open_commit = None;
            Some(GroupEvent::Committed(result))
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
    ///
    /// While a JoinGroup has no answer, the commit is held. It fails when that answer comes, as it
    /// would at the broker, unless it has been [withdrawn](Self::withdraw_commit).
    pub fn commit<'a>(
        &mut self,
        commits: impl IntoIterator<Item = (&'a TopicPartition, Position, String)>,
    ) -> Result<(), CommitError> {
        let owned = |(partition, position, metadata)| (Clone::clone(partition), position, metadata);
        let offsets = Vec::from_iter(commits.into_iter().map(owned));
        let join_sent = self.consumer.client().group_requests().join_sent;
        let is_held = join_sent.is_some() || self.has_withdrawn_commit;
        if !is_held {
            self.commits.send(&self.consumer, &offsets)?;
        }
        self.open_commit = Some(OpenCommit { offsets, is_held, join_sent });
        Ok(())
    }

    /// If the commit is held for a JoinGroup, or was sent just after one: when that was sent.
    pub fn commit_blocked_since(&self) -> Option<Instant> {
        let (commit, requests) =
            (self.open_commit.as_ref()?, self.consumer.client().group_requests());
        match commit.is_held {
            true => commit.join_sent,
            false => requests.join_sent.filter(|_| requests.is_commit_behind_join),
        }
    }

    /// Whether librdkafka has been given the commit.
    pub fn is_commit_sent(&self) -> bool {
        self.open_commit.as_ref().is_some_and(|commit| !commit.is_held)
    }

    /// Returns the commit's offsets, for the caller to send in another way. No result comes for it.
    pub fn withdraw_commit(&mut self) -> Vec<(TopicPartition, Position, String)> {
        let Some(commit) = self.open_commit.take() else { return Vec::new() };
        self.has_withdrawn_commit |= !commit.is_held;
        commit.offsets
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

impl OpenCommit {
    /// Whether it is held for a request that has ended. It is not sent then, because the member may
    /// have lost its partitions in that rebalance.
    fn is_void(&self, consumer: &Consumer, has_withdrawn_commit: bool) -> bool {
        let join_sent = consumer.client().group_requests().join_sent;
        self.is_held
            && (join_sent != self.join_sent || join_sent.is_none() && !has_withdrawn_commit)
    }
}
