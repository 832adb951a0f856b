//! The records that a handler sends to Kafka, and the writes that carry them.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::{CommitError, RawHeaders, StoredCommit, TopicPartition, varint};

const LARGEST_SCRATCH: usize = 256 << 10;
const BLOCK: usize = 32 << 10;
/// Larger outputs would leave too much of a block unused.
const LARGEST_IN_BLOCK: usize = BLOCK / 16;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static REST_OF_BLOCK: RefCell<BytesMut> = RefCell::default();
}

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
    /// The bytes of its key, payload and headers.
    pub fn size(&self) -> usize {
        let length = |field: &Option<Box<[u8]>>| field.as_deref().map_or(0, <[u8]>::len);
        length(&self.key) + length(&self.payload) + self.headers.len()
    }
}

/// One input record's outputs. Clones share the bytes.
///
/// The worker that has run the handler encodes them, while they are in its core's cache. Each is its topic, its
/// partition, its timestamp and its [body](EncodedOutput::body).
#[derive(Clone, Default)]
pub struct Outputs(Option<Bytes>);

/// One of some [`Outputs`].
#[derive(Clone, Copy)]
pub struct EncodedOutput<'a> {
    /// Its topic.
    pub topic: &'a [u8],
    /// Its partition, unless the partitioner is to choose.
    pub partition: Option<i32>,
    /// Milliseconds since the Unix epoch, unless it is to get the time of its write.
    pub timestamp: Option<i64>,
    /// Its key, value and headers, as a record batch has them.
    pub body: &'a [u8],
    /// Where the body begins in [`Outputs::bytes`].
    pub start: usize,
}

impl<'a> EncodedOutput<'a> {
    /// Its key.
    #[inline]
    pub fn key(&self) -> Option<&'a [u8]> {
        varint::take_field(&mut { self.body }).flatten()
    }
}

impl Outputs {
    /// The allowance for the allocation.
    const OVERHEAD: usize = 32;
    /// Stands for no partition and no timestamp, as in Kafka's clients.
    const NONE: i64 = -1;

    /// Encodes them. If they are small, they go behind the thread's last ones, in a block that lasts as long as
    /// any of its outputs. An allocation for each record would be freed by another thread, which is slow.
    pub fn new(records: &[OutputRecord]) -> Self {
        if records.is_empty() {
            return Self(None);
        }
        SCRATCH.with_borrow_mut(|bytes| {
            bytes.clear();
            records.iter().for_each(|record| Self::put(bytes, record));
            let outputs = Self(Some(keep(bytes)));
            if bytes.capacity() > LARGEST_SCRATCH {
                *bytes = Vec::new();
            }
            outputs
        })
    }

    /// Moves them out of their block, because they may last much longer than its others.
    pub(crate) fn leave_block(&mut self) {
        if let Some(bytes) = self.0.as_mut().filter(|it| it.len() <= LARGEST_IN_BLOCK) {
            *bytes = Bytes::copy_from_slice(bytes);
        }
    }

    fn put(out: &mut Vec<u8>, record: &OutputRecord) {
        let (key, payload) = (record.key.as_deref(), record.payload.as_deref());
        let count = RawHeaders(&record.headers).count() as i64;
        let length = varint::field_size(key)
            + varint::field_size(payload)
            + varint::size(count)
            + record.headers.len();
        varint::put_field(out, Some(record.topic.as_bytes()));
        varint::put(out, record.partition.map_or(Self::NONE, i64::from));
        varint::put(out, record.timestamp.unwrap_or(Self::NONE));
        varint::put(out, length as i64);
        varint::put_field(out, key);
        varint::put_field(out, payload);
        varint::put(out, count);
        out.extend_from_slice(&record.headers);
    }

    /// All of them, encoded.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    /// The outputs, in the order in which they were sent.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = EncodedOutput<'_>> {
        let (length, mut rest) = (self.bytes().len(), self.bytes());
        std::iter::from_fn(move || {
            let topic = varint::take_field(&mut rest)??;
            let mut number = || varint::take(&mut rest).filter(|&number| number != Self::NONE);
            let (partition, timestamp) = (number().map(|it| it as i32), number());
            let body = varint::take_field(&mut rest)??;
            Some(EncodedOutput {
                topic,
                partition,
                timestamp,
                body,
                start: length - rest.len() - body.len(),
            })
        })
    }

    /// What they count against the memory budget.
    pub(crate) fn footprint(&self) -> usize {
        self.0.as_ref().map_or(0, |bytes| Self::OVERHEAD + bytes.len())
    }
}

fn keep(bytes: &[u8]) -> Bytes {
    if bytes.len() > LARGEST_IN_BLOCK {
        return Bytes::copy_from_slice(bytes);
    }
    REST_OF_BLOCK.with_borrow_mut(|rest| {
        if rest.capacity() < bytes.len() {
            *rest = BytesMut::with_capacity(BLOCK);
        }
        rest.extend_from_slice(bytes);
        rest.split().freeze()
    })
}

/// It has an allocation of its own.
impl From<OutputRecord> for Outputs {
    fn from(record: OutputRecord) -> Self {
        let mut outputs = Self::new(&[record]);
        outputs.leave_block();
        outputs
    }
}

impl std::fmt::Debug for Outputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} outputs", self.iter().count())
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
    /// One of them is for a partition that takes no records at present, for this reason.
    Waiting(Arc<str>),
    /// One of them can never be written, for this reason.
    Refused(Arc<str>),
}
