//! Consumer groups, as brokers list and describe them.

use std::collections::BTreeSet;
use std::fmt;

use lowmark_core::{ClientError as Error, TopicPartition};

use crate::LookupClient;

/// What a group is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GroupState {
    /// Its coordinator did not say.
    #[default]
    Unknown,
    /// A classic group waits for its members to join.
    PreparingRebalance,
    /// A classic group waits for its leader's assignment.
    CompletingRebalance,
    /// A `group.protocol=consumer` group moves partitions. It stands for Kafka's `Assigning` too.
    Reconciling,
    /// Its members have their partitions.
    Stable,
    /// It has no members.
    Empty,
    /// It is being deleted.
    Dead,
}

/// Kafka's name for it.
impl fmt::Display for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A group's `group.protocol`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// The members agree on an assignment.
    Classic,
    /// The broker assigns.
    Consumer,
    /// The group could not be looked up.
    #[default]
    Unknown,
}

/// A group, as a list has it.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Listing {
    pub name: String,
    pub state: GroupState,
    pub protocol: Protocol,
    pub is_standalone: bool,
}

/// The broker that coordinates a group.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Coordinator {
    pub id: i32,
    pub host: String,
    pub port: u16,
}

/// A group, as its coordinator describes it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Group {
    pub state: GroupState,
    pub protocol: Protocol,
    /// Whether it has only ever had commits, from consumers that assign their own partitions.
    pub is_standalone: bool,
    pub assignor: String,
    pub coordinator: Option<Coordinator>,
    pub members: Vec<GroupMember>,
}

/// A member of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// The id that the broker gave it.
    pub consumer_id: String,
    /// Its `group.instance.id`, if it is static.
    pub instance_id: Option<String>,
    /// Its `client.id`.
    pub client_id: String,
    /// Its address, as the broker shows it.
    pub host: String,
    /// What it is assigned.
    pub partitions: Vec<TopicPartition>,
}

impl LookupClient {
    /// The partitions without a member, among those of `topics` and of the topics that the group reads,
    /// and whether all of them have commits. It is `None` while the group rebalances.
    pub fn partitions_without_member(
        &self,
        group: &str,
        topics: &BTreeSet<String>,
    ) -> Result<Option<(Vec<TopicPartition>, bool)>, Error> {
        let group = self.admin.group(group)?;
        if group.state != GroupState::Stable {
            return Ok(None);
        }
        let assigned =
            BTreeSet::from_iter(group.members.iter().flat_map(|member| &member.partitions));
        let read = assigned.iter().map(|partition| partition.topic());
        let names = BTreeSet::from_iter(read.chain(topics.iter().map(String::as_str)));
        let topics = self.admin.topics(names.iter().copied())?;
        let all = names.iter().filter_map(|name| topics.partitions(name).ok()).flatten();
        let unassigned = Vec::from_iter(all.filter(|partition| !assigned.contains(partition)));
        let commits = self.admin.own_commits(unassigned.iter())?;
        let have_commits = !commits.values().any(|commit| matches!(commit, Ok(None)));
        Ok(Some((unassigned, have_commits)))
    }

    /// Describes a group.
    pub fn describe_group(&self, group: &str) -> Result<Group, Error> {
        self.admin.group(group)
    }
}
