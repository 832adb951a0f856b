//! The records that a handler sends to Kafka, and the writes that carry them.

use std::sync::Arc;

use crate::{CommitError, StoredCommit, TopicPartition};

/// How outputs are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputMode {
    /// As soon as they are queued. A record is finished when its outputs are acknowledged.
    AtLeastOnce,
    /// In transactions that also commit their records.
    ExactlyOnce,
}

/// A record to write. It has no `Debug`, because its bytes may be private.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct OutputRecord {
    /// Its topic.
    pub topic: Box<str>,
    /// Its partition, unless the partitioner is to choose.
    pub partition: Option<i32>,
    /// Milliseconds since the Unix epoch, unless it is to get the time of its write.
    pub timestamp: Option<i64>,
    /// Its key.
    pub key: Option<Box<[u8]>>,
    /// Its value.
    pub payload: Option<Box<[u8]>>,
    /// Its headers, as [`encode_header`](crate::encode_header) writes them.
    pub headers: Vec<u8>,
}

impl OutputRecord {
    /// The allowance for this struct and its allocations.
    const OVERHEAD: usize = 160;

    /// The bytes of its key, payload and headers.
    pub fn size(&self) -> usize {
        let length = |field: &Option<Box<[u8]>>| field.as_deref().map_or(0, <[u8]>::len);
        length(&self.key) + length(&self.payload) + self.headers.len()
    }
}

/// One input record's outputs. Clones share them.
#[derive(Clone, Default)]
pub struct Outputs(Option<Arc<Vec<OutputRecord>>>);

impl Outputs {
    /// The outputs, in the order in which they were sent.
    pub fn records(&self) -> &[OutputRecord] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    /// What they count against the memory budget.
    pub(crate) fn footprint(&self) -> usize {
        self.records().iter().map(|it| OutputRecord::OVERHEAD + it.topic.len() + it.size()).sum()
    }
}

impl From<Vec<OutputRecord>> for Outputs {
    fn from(mut records: Vec<OutputRecord>) -> Self {
        records.shrink_to_fit();
        Self((!records.is_empty()).then(|| Arc::new(records)))
    }
}

impl std::fmt::Debug for Outputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} outputs", self.records().len())
    }
}

/// What to send to Kafka in one go. One write is in flight at a time.
#[derive(Debug)]
pub struct Write {
    /// The outputs of each of its records, to be sent in this order.
    pub outputs: Vec<Outputs>,
    /// For a transaction, the commits that claim those records and no others.
    pub commits: Vec<(TopicPartition, StoredCommit)>,
}

/// The result of a [`Write`].
#[derive(Debug)]
pub struct Written {
    /// What became of each record's outputs. It may be empty if none of them was sent.
    pub deliveries: Vec<Delivery>,
    /// Whether all were acknowledged, and the transaction, if it is one, is committed.
    pub result: Result<(), CommitError>,
}

/// What became of one record's outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The brokers have all of them.
    Acknowledged,
    /// One of them is not known to be written, and another try may succeed.
    Failed,
    /// One of them cannot be written, for this reason.
    Refused(Arc<str>),
}
