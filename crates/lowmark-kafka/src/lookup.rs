//! Blocking questions to the cluster: topics, log bounds and the group's commits.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use lowmark_core::{
    Facts, LogBounds, NO_EPOCH, Position, Query, StoredCommit, Survey, TopicId, TopicPartition,
};
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};

use crate::divergence::find_cuts;
use crate::error::check;
use crate::ffi::{Client, Element, ErrorText, Event, List, Queue, array, codes, millis};
use crate::{Cause, Connector, Consumer, ConsumerConfig, Error};

/// How long one request may take.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

const EARLIEST: i64 = -2;
const LATEST: i64 = -1;

/// An answer for each partition that was asked about.
pub type Answers<T> = BTreeMap<TopicPartition, Result<T, Error>>;

struct Topic {
    id: Option<TopicId>,
    /// Whether each partition has a leader.
    partitions: BTreeMap<i32, bool>,
}

/// Asks through a consumer's connections, from any thread.
pub struct Lookup {
    client: Arc<Client>,
    connector: Arc<Connector>,
    probe: ConsumerConfig,
}

impl Lookup {
    /// Shares the connections of `consumer`, which was made from the other two arguments.
    pub fn new(consumer: &Consumer, connector: Arc<Connector>, config: &ConsumerConfig) -> Self {
        Self { client: consumer.client.clone(), connector, probe: config.for_probe() }
    }

    /// Checks that some broker answers, and returns the id of a broker that is up.
    pub fn ping(&self, timeout: Duration) -> Result<i32, Error> {
        let mut metadata = std::ptr::null();
        // SAFETY: the instance is live, and the answer is ours if the call succeeds.
        unsafe {
            let no_topic = std::ptr::null_mut();
            check(
                codes::rd_kafka_metadata(
                    self.client.ptr(),
                    0,
                    no_topic,
                    &mut metadata,
                    millis(timeout),
                )
                .known(),
            )?;
            let answer = &*metadata;
            let listed = array(answer.brokers, answer.broker_cnt as usize).unwrap_or_default();
            // A bootstrap connection has no id.
            let answering = listed.iter().find(|broker| broker.id == answer.orig_broker_id);
            let id = answering.or(fastrand::choice(listed)).map(|broker| broker.id);
            sys::rd_kafka_metadata_destroy(metadata);
            id.ok_or_else(unanswered)
        }
    }

    /// Checks that these partitions exist. Partition 0 stands for a whole topic.
    pub fn check_exist(&self, partitions: &[TopicPartition]) -> Result<(), Error> {
        let topics = self.describe(partitions)?;
        partitions.iter().try_for_each(|partition| find(&topics, partition).map(drop))
    }

    /// Each partition's bounds and topic id.
    pub fn survey(&self, partitions: &[TopicPartition]) -> Result<Answers<Survey>, Error> {
        let logs = self.logs(partitions)?.into_iter();
        Ok(logs.map(|(partition, log)| (partition, log.map(|(survey, _)| survey))).collect())
    }

    /// The facts that each query asks for.
    pub fn locate(&self, queries: &[Query]) -> Result<Answers<Facts>, Error> {
        // The commits come first, so that none can lie beyond an end that was read before it.
        let fresh = queries.iter().filter(|query| query.position.is_none());
        let mut commits = self.committed(fresh.map(|query| &query.partition))?;
        let mut logs =
            self.logs(&queries.iter().map(|q| q.partition.clone()).collect::<Vec<_>>())?;

        let mut answers = Answers::new();
        let (mut to_verify, mut by_time) = (Vec::new(), Vec::new());
        for query @ Query { partition, time, .. } in queries {
            let commit = commits.remove(partition).unwrap_or(Ok(None));
            let log = logs.remove(partition).unwrap_or_else(|| Err(unanswered()));
            let facts = commit.and_then(|commit| {
                let (survey, leader_epoch) = log?;
                match (query.known_position().or(commit.as_ref().map(|c| c.position)), time) {
                    // A log is cut only when its leader changes.
                    (Some(at), _) if at.epoch == NO_EPOCH || at.epoch == leader_epoch => {}
                    (Some(at), _) if at.offset <= survey.bounds.start => {}
                    (Some(at), _) => to_verify.push((partition, at)),
                    (None, Some(time)) => {
                        let ms = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
                        by_time.push((partition, Position::at(ms.try_into().unwrap_or(i64::MAX))));
                    }
                    (None, None) => {}
                }
                Ok(Facts { commit, survey, leader_epoch, diverged_at: None, at_time: None })
            });
            answers.insert(partition.clone(), facts);
        }

        let mut amend = |partition: &TopicPartition,
                         found: Result<i64, Error>,
                         set: fn(&mut Facts, i64)| {
            match (answers.get_mut(partition), found) {
                (Some(Ok(facts)), Ok(offset)) => set(facts, offset),
                (Some(answer), Err(error)) => *answer = Err(error),
                _ => {}
            }
        };
        for (partition, found) in self.list_offsets(by_time)? {
            let set = |facts: &mut Facts, offset| facts.at_time = (offset >= 0).then_some(offset);
            amend(&partition, found.map(|position| position.offset), set);
        }
        for (partition, found) in find_cuts(&self.connector, &self.probe, &to_verify)? {
            amend(partition, found, |facts, offset| facts.diverged_at = Some(offset));
        }
        Ok(answers)
    }

    /// Each partition's survey and current leader epoch.
    fn logs(&self, partitions: &[TopicPartition]) -> Result<Answers<(Survey, i32)>, Error> {
        let topics = self.describe(partitions)?;
        let id = |partition: &TopicPartition| match find(&topics, partition)? {
            (id, true) => Ok(id),
            (_, false) => Err(Error::new(Cause::Transient, "the partition has no leader")),
        };
        // One partition without a leader would hold up the answer for all.
        let led = || partitions.iter().filter(|partition| id(partition).is_ok());
        let mut starts = self.list_offsets(led().map(|p| (p, Position::at(EARLIEST))).collect())?;
        let mut ends = self.list_offsets(led().map(|p| (p, Position::at(LATEST))).collect())?;
        let mut log = |partition: &TopicPartition| {
            let topic_id = id(partition)?;
            let start = starts.remove(partition).ok_or_else(unanswered)??;
            let end = ends.remove(partition).ok_or_else(unanswered)??;
            if start.offset < 0 || end.offset < start.offset {
                return Err(unanswered());
            }
            let bounds = LogBounds { start: start.offset, end: end.offset };
            Ok((Survey { bounds, topic_id }, end.epoch))
        };
        Ok(partitions.iter().map(|partition| (partition.clone(), log(partition))).collect())
    }

    fn committed<'a>(
        &self,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<Answers<Option<StoredCommit>>, Error> {
        let list = List::naming(partitions);
        if !list.elements().is_empty() {
            // SAFETY: the instance and the list are live, and nothing borrows the list's elements.
            check(unsafe {
                codes::rd_kafka_committed(self.client.ptr(), list.ptr(), millis(TIMEOUT)).known()
            })
            .map_err(|error| error.context("reading the group's commits"))?;
        }
        let commit = |element: &Element| {
            let (position, metadata) = (element.position(), element.metadata().to_vec());
            let commit = (position.offset >= 0).then_some(StoredCommit { position, metadata });
            (element.partition(), check(element.code()).map(|()| commit))
        };
        Ok(list.elements().iter().map(commit).collect())
    }

    /// Finds the offsets for timestamps, [`EARLIEST`] or [`LATEST`].
    fn list_offsets(
        &self,
        wanted: Vec<(&TopicPartition, Position)>,
    ) -> Result<Answers<Position>, Error> {
        if wanted.is_empty() {
            return Ok(Answers::new());
        }
        let (list, queue) = (List::of(wanted), Queue::new(&self.client));
        let event = self.request(Operation::RD_KAFKA_ADMIN_OP_LISTOFFSETS, &queue, |options| {
            // SAFETY: all four are live, and the call copies the list and the options.
            unsafe {
                sys::rd_kafka_ListOffsets(self.client.ptr(), list.ptr(), options, queue.ptr())
            }
        })?;
        let mut count = 0;
        // SAFETY: the event is this request's result, and owns all that is borrowed here.
        // `Element` is transparent.
        unsafe {
            let result = sys::rd_kafka_event_ListOffsets_result(event.ptr());
            let infos = sys::rd_kafka_ListOffsets_result_infos(result, &mut count);
            let answers = array(infos, count).unwrap_or_default().iter().map(|&info| {
                let element =
                    &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info).cast::<Element>();
                (element.partition(), check(element.code()).map(|()| element.position()))
            });
            Ok(answers.collect())
        }
    }

    fn describe(&self, partitions: &[TopicPartition]) -> Result<Topics, Error> {
        let names: BTreeSet<_> = partitions.iter().map(TopicPartition::topic).collect();
        if names.is_empty() {
            return Ok(Topics::new());
        }
        let names: Vec<_> = names
            .into_iter()
            .map(|name| CString::new(name).expect("topic names are checked"))
            .collect();
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // The client would ask the controller, which may be down, and which a mock cluster lacks.
        let broker = self.ping(TIMEOUT)?;
        let (queue, mut error) = (Queue::new(&self.client), ErrorText::new());
        let event =
            self.request(Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, &queue, |options| {
                // SAFETY: the options are live, and take any id that is not negative. The names
                // outlive the collection, which the call copies.
                unsafe {
                    let error = error.as_mut_ptr();
                    sys::rd_kafka_AdminOptions_set_broker(
                        options,
                        broker,
                        error,
                        ErrorText::LENGTH,
                    );
                    let topics = sys::rd_kafka_TopicCollection_of_topic_names(
                        pointers.as_mut_ptr(),
                        pointers.len(),
                    );
                    sys::rd_kafka_DescribeTopics(self.client.ptr(), topics, options, queue.ptr());
                    sys::rd_kafka_TopicCollection_destroy(topics);
                }
            })?;
        let mut count = 0;
        // SAFETY: the event is this request's result, and owns the descriptions.
        unsafe {
            let result = sys::rd_kafka_event_DescribeTopics_result(event.ptr());
            let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            Ok(array(topics, count).unwrap_or_default().iter().map(|&t| read_topic(t)).collect())
        }
    }

    /// Sends an admin request through `send`, and waits for its result on `queue`.
    fn request<'q>(
        &self,
        operation: Operation,
        queue: &'q Queue,
        send: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t),
    ) -> Result<Event<'q>, Error> {
        let mut error = ErrorText::new();
        // SAFETY: the options are ours and live until after the request has copied them. Setting
        // the timeout fails only for a value out of range, which this is not.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(self.client.ptr(), operation);
            let (timeout, error) = (millis(TIMEOUT), error.as_mut_ptr());
            sys::rd_kafka_AdminOptions_set_request_timeout(
                options,
                timeout,
                error,
                ErrorText::LENGTH,
            );
            send(options);
            sys::rd_kafka_AdminOptions_destroy(options);
        }
        let event = queue.poll(TIMEOUT * 2).ok_or_else(unanswered)?;
        event.check().map(|()| event)
    }
}

type Topics = BTreeMap<String, Result<Topic, Error>>;

/// # Safety
///
/// `topic` is a live description.
unsafe fn read_topic(
    topic: *const sys::rd_kafka_TopicDescription_t,
) -> (String, Result<Topic, Error>) {
    // SAFETY: the description owns its name, error, id and partitions.
    unsafe {
        let name = crate::ffi::text(sys::rd_kafka_TopicDescription_name(topic));
        // A null error has the code of no error.
        let found =
            check(codes::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)).known());
        let topic = found.map(|()| {
            let uuid = sys::rd_kafka_TopicDescription_topic_id(topic);
            let high = u128::from(sys::rd_kafka_Uuid_most_significant_bits(uuid) as u64);
            let id =
                high << 64 | u128::from(sys::rd_kafka_Uuid_least_significant_bits(uuid) as u64);
            let mut count = 0;
            let partitions = sys::rd_kafka_TopicDescription_partitions(topic, &mut count);
            let partitions = array(partitions, count).unwrap_or_default().iter().map(|&info| {
                let leader = sys::rd_kafka_TopicPartitionInfo_leader(info);
                let led = !leader.is_null() && sys::rd_kafka_Node_id(leader) >= 0;
                (sys::rd_kafka_TopicPartitionInfo_partition(info), led)
            });
            // Brokers before Kafka 2.8 give zero.
            Topic { id: (id != 0).then_some(TopicId(id)), partitions: partitions.collect() }
        });
        (name, topic)
    }
}

/// A partition's topic id, and whether it has a leader.
fn find(topics: &Topics, partition: &TopicPartition) -> Result<(Option<TopicId>, bool), Error> {
    let name = partition.topic();
    let topic =
        topics.get(name).ok_or_else(unanswered)?.as_ref().map_err(|error| match error.cause {
            Cause::Missing => Error::new(Cause::Missing, format!("topic {name:?} does not exist")),
            _ => error.clone().context(format!("topic {name:?}")),
        })?;
    let led = topic.partitions.get(&partition.partition()).ok_or_else(|| {
        let (number, count) = (partition.partition(), topic.partitions.len());
        Error::new(
            Cause::Missing,
            format!("topic {name:?} has no partition {number}: it has {count}"),
        )
    })?;
    Ok((topic.id, *led))
}

pub(crate) fn unanswered() -> Error {
    Error::new(Cause::Transient, "the broker did not answer")
}
