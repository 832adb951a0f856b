//! Names for the parts of a Kafka log.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

/// The leader epoch of a record or commit that has none.
pub const NO_EPOCH: i32 = -1;

/// Longer waits are cut to this, so that adding one to an instant cannot overflow.
pub const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// One partition of one topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    topic: Arc<str>,
    partition: i32,
}

impl TopicPartition {
    /// Names a partition.
    pub fn new(topic: impl AsRef<str>, partition: i32) -> Self {
        Self { topic: topic.as_ref().into(), partition }
    }

    /// Another partition of the same topic. It shares the name's memory.
    pub fn sibling(&self, partition: i32) -> Self {
        Self { topic: self.topic.clone(), partition }
    }

    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The partition's number, from 0.
    pub fn partition(&self) -> i32 {
        self.partition
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.topic.escape_debug(), self.partition)
    }
}

/// A topic's id (KIP-516), which tells it from an earlier topic of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicId(pub u128);

/// Kafka's tools show an id as 22 characters of URL-safe base64.
impl FromStr for TopicId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(|bytes| Self(u128::from_be_bytes(bytes))).ok_or("a topic's id has 22 characters")
    }
}

/// A place between two records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The next offset to read.
    pub offset: i64,
    /// The leader epoch of the record before it, or of a leader whose log had that record.
    pub epoch: i32,
}

impl Position {
    /// A position whose preceding record is unknown.
    pub fn at(offset: i64) -> Self {
        Self { offset, epoch: NO_EPOCH }
    }
}

/// The offsets that a partition holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogBounds {
    /// The oldest offset.
    pub start: i64,
    /// One past the newest replicated offset.
    pub end: i64,
}
