//! Consumer groups, as brokers list and describe them.

use std::fmt;

use lowmark_core::TopicPartition;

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
