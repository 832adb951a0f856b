//! Blocking questions to the cluster: topics, log bounds and the group's commits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use lowmark_core::{
    ClientError as Error, Facts, LogBounds, NO_EPOCH, Query, StoredCommit, Survey, TopicPartition,
};

use crate::admin::{Admin, Answers, GroupState, Point};
use crate::config::ConsumerConfig;
use crate::connector::Connector;
use crate::divergence::find_truncations;
use crate::ffi::error::{check, unanswered};
use crate::ffi::{Element, List, codes, millis};
use crate::group::GroupClient;

/// How long one request may take.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Asks through a group client's connections, from any thread.
pub struct LookupClient {
    admin: Admin,
    connector: Arc<Connector>,
    probe: ConsumerConfig,
}

impl LookupClient {
    /// Shares the connections of `group`, which was made from the other two arguments.
    pub fn new(group: &GroupClient, connector: Arc<Connector>, config: &ConsumerConfig) -> Self {
        Self {
            admin: Admin::sharing(group.client().clone(), TIMEOUT),
            connector,
            probe: config.for_probe(),
        }
    }

    /// Checks that some broker answers.
    pub fn ping(&self, timeout: Duration) -> Result<(), Error> {
        self.admin.metadata(false, timeout).map(drop)
    }

    /// Checks that these partitions exist. Partition 0 stands for a whole topic.
    pub fn check_exist(&self, partitions: &[TopicPartition]) -> Result<(), Error> {
        let topics = self.admin.topics(partitions.iter().map(TopicPartition::topic))?;
        partitions.iter().try_for_each(|partition| topics.find(partition).map(drop))
    }

    /// Each partition's bounds and topic id.
    pub fn survey(&self, partitions: &[TopicPartition]) -> Result<Answers<Survey>, Error> {
        let logs = self.logs(partitions)?.into_iter();
        Ok(logs.map(|(partition, log)| (partition, log.map(|(survey, _)| survey))).collect())
    }

    /// The partitions, of these topics and of those that the group reads, which have neither a member
    /// nor a commit; `None` while it rebalances. One with a commit may be on its way to a member:
    /// a cooperative group is stable while the old owner drains.
    pub fn unassigned_partitions(
        &self,
        group: &str,
        topics: &BTreeSet<String>,
    ) -> Result<Option<Vec<TopicPartition>>, Error> {
        let group = self.admin.group(group)?;
        if group.state != GroupState::Stable {
            return Ok(None);
        }
        let held = BTreeSet::from_iter(group.members.iter().flat_map(|member| &member.partitions));
        let read = held.iter().map(|partition| partition.topic());
        let names = BTreeSet::from_iter(read.chain(topics.iter().map(String::as_str)));
        let topics = self.admin.topics(names.iter().copied())?;
        let all = names.iter().filter_map(|name| topics.partitions(name).ok()).flatten();
        let free = Vec::from_iter(all.filter(|partition| !held.contains(partition)));
        let commits = self.committed(free.iter())?.into_iter();
        let untouched = commits.filter(|(_, commit)| matches!(commit, Ok(None)));
        Ok(Some(untouched.map(|(partition, _)| partition).collect()))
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
                        by_time.push((partition, Point::Time(ms.try_into().unwrap_or(i64::MAX))));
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
        for (partition, found) in self.admin.offsets(by_time, false)? {
            let set = |facts: &mut Facts, offset| facts.at_time = (offset >= 0).then_some(offset);
            amend(&partition, found.map(|found| found.position.offset), set);
        }
        for (partition, found) in
            find_truncations(&self.connector, &self.probe, &to_verify, TIMEOUT)?
        {
            amend(partition, found, |facts, offset| facts.diverged_at = Some(offset));
        }
        Ok(answers)
    }

    /// Each partition's survey and current leader epoch.
    fn logs(&self, partitions: &[TopicPartition]) -> Result<Answers<(Survey, i32)>, Error> {
        let topics = self.admin.topics(partitions.iter().map(TopicPartition::topic))?;
        let led = || partitions.iter().filter(|partition| topics.led(partition).is_ok());
        let mut starts = self.admin.offsets(led().map(|p| (p, Point::Start)), false)?;
        let mut ends = self.admin.offsets(led().map(|p| (p, Point::End)), false)?;
        let mut log = |partition: &TopicPartition| {
            let topic_id = topics.led(partition)?;
            let start = starts.remove(partition).ok_or_else(unanswered)??.position;
            let end = ends.remove(partition).ok_or_else(unanswered)??.position;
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
        let list = List::without_offsets(partitions);
        if !list.elements().is_empty() {
            // SAFETY: the instance and the list are live, and nothing borrows the list's elements.
            check(unsafe {
                codes::rd_kafka_committed(self.admin.client.ptr(), list.ptr(), millis(TIMEOUT))
                    .known()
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
}
