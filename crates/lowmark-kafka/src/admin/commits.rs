//! Any group's commits.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use lowmark_core::{ClientError as Error, Position, StoredCommit, TopicPartition};

use super::client::{Admin, Answers};
use super::coordinators::coordinator_reply;
use crate::ffi::error::check;
use crate::ffi::{Element, List};

type Commits = BTreeMap<TopicPartition, StoredCommit>;

impl Admin {
    /// The commits of each group, given with its coordinator if that is known.
    pub fn commits(&self, groups: &[(&str, Option<i32>)]) -> Vec<Result<Commits, Error>> {
        let brokers = LazyCell::new(|| self.brokers());
        // librdkafka takes one group in a request (`rd_kafka_ListConsumerGroupOffsets` in
        // rdkafka_admin.c), so all requests are sent before the first answer is read.
        let sent = Vec::from_iter(groups.iter().map(|&(group, coordinator)| {
            let brokers = coordinator.map_or_else(|| brokers.clone(), |id| Ok(vec![id]))?;
            self.client.list_commits(&brokers, group)
        }));
        sent.into_iter().map(|replies| coordinator_reply(replies?)).collect()
    }

    /// The commits of the group in the client's `group.id`.
    pub fn own_commits<'a>(
        &self,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<Answers<Option<StoredCommit>>, Error> {
        let mut list = List::without_offsets(partitions);
        if !list.elements().is_empty() {
            self.client
                .fill_committed(&mut list)
                .map_err(|error| error.context("reading the group's commits"))?;
        }
        let commit = |e: &Element| (e.partition(), check(e.code()).map(|()| e.commit()));
        Ok(list.elements().iter().map(commit).collect())
    }

    /// Sets the commits of a group. The broker refuses this if the group has members.
    pub fn set_commits(
        &self,
        group: &str,
        offsets: &BTreeMap<TopicPartition, i64>,
    ) -> Result<(), Error> {
        let list =
            List::of(offsets.iter().map(|(partition, &offset)| (partition, Position::at(offset))));
        coordinator_reply(self.client.alter_commits(&self.brokers()?, group, &list)?)
    }

    /// The same, with leader epochs and metadata.
    pub fn set_whole_commits(&self, group: &str, commits: &Commits) -> Result<(), Error> {
        let mut list = List::new();
        commits.iter().for_each(|(partition, it)| list.add(partition, it.position, &it.metadata));
        coordinator_reply(self.client.alter_commits(&self.brokers()?, group, &list)?)
    }
}
