//! The record that a handler gets.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lowmark_core::{Attempt, NO_EPOCH, RawHeaders, RawRecord, SlabBuilder, Ticket, encode_header};

use crate::TopicPartition;
use crate::reused::Reused;

/// One attempt at one Kafka record.
///
/// A clone is cheap: it shares a block of up to 16 KiB with its neighbours. Keeping a record after
/// it has finished keeps that block too, outside the memory budget.
#[derive(Clone)]
pub struct Record(pub(crate) Reused);

/// One of a record's headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header<'a> {
    /// Its name, which a producer may have written in any encoding.
    pub name: &'a [u8],
    /// Its value, which may be null.
    pub value: Option<&'a [u8]>,
}

/// Where a dead letter's record is; see [`Record::origin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin<'a> {
    /// Its topic.
    pub topic: &'a str,
    /// Its partition's number.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
    /// Its timestamp.
    pub timestamp: Option<SystemTime>,
}

impl Record {
    /// Makes a record for a handler's unit test.
    ///
    /// ```
    /// let record = lowmark::Record::builder().key("customer-7").payload("{}").build();
    /// assert_eq!(record.key(), Some(&b"customer-7"[..]));
    /// assert_eq!(record.attempt(), 1);
    /// ```
    pub fn builder() -> RecordBuilder {
        RecordBuilder::default()
    }

    /// Its topic.
    #[inline]
    pub fn topic(&self) -> &str {
        self.0.partition().topic()
    }

    /// Its partition's number.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.0.partition().partition()
    }

    /// Its offset.
    #[inline]
    pub fn offset(&self) -> i64 {
        self.0.offset()
    }

    /// Its key, unless that is null.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.0.record().key
    }

    /// Its value, unless that is null, as in a tombstone.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.0.record().payload
    }

    /// Its timestamp, from the producer or the broker as the topic is configured.
    pub fn timestamp(&self) -> Option<SystemTime> {
        system_time(self.0.record().timestamp)
    }

    /// Its headers, in order. A name can repeat.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        self.0.record().headers.map(|(name, value)| Header { name, value })
    }

    /// The value of the last header with this name, unless there is none or it is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().filter(|header| header.name == name.as_bytes()).last()?.value
    }

    /// If it is a [dead letter](crate::DeadLetter), where it first came from, however often it has
    /// failed since. It reads the headers, which a replayed record has too, and so has an output to which
    /// a service has copied them.
    pub fn origin(&self) -> Option<Origin<'_>> {
        // Release 0.1.0 adds the headers again with each failure, so the first ones count.
        let first = |name: &str| {
            let is_named =
                |it: &Header<'_>| it.name.strip_prefix(b"lowmark.origin.") == Some(name.as_bytes());
            str::from_utf8(self.headers().find(is_named)?.value?).ok()
        };
        Some(Origin {
            topic: first("topic")?,
            partition: first("partition")?.parse().ok()?,
            offset: first("offset")?.parse().ok()?,
            timestamp: first("timestamp").and_then(|it| system_time(it.parse().ok()?)),
        })
    }

    /// This attempt's number, from 1. It starts again when the partition is assigned again.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.0.number()
    }

    /// Whether lowmark has given up on this attempt, because it timed out, its partition was
    /// taken away, or an operator resolved it. The handler's future is dropped then; work that it moved to another task or a
    /// blocking thread can check this on a clone, and stop.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// A record in a slab of its own.
    pub(crate) fn alone(partition: TopicPartition, raw: RawRecord<'_>, attempt: u32) -> Self {
        let mut slab = SlabBuilder::new(1, raw.size());
        slab.push(raw);
        Self::new(Attempt::new(slab.build(partition, NO_EPOCH), 0, attempt))
    }

    pub(crate) fn new(attempt: Attempt) -> Self {
        Self(Reused::new(attempt))
    }

    #[inline]
    pub(crate) fn of(started: &Ticket) -> Self {
        Self(Reused::clone_of(&started.attempt))
    }

    pub(crate) fn all(started: &[Ticket]) -> Vec<Self> {
        started.iter().map(Self::of).collect()
    }
}

pub(crate) fn system_time(timestamp: i64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(timestamp.try_into().ok()?))
}

/// It leaves out the key, the payload and the headers, which may be private.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("topic", &self.topic())
            .field("partition", &self.partition())
            .field("offset", &self.offset())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}

/// Makes a [`Record`]. It starts as the first attempt at offset 0 of `test[0]`, with nothing in it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RecordBuilder {
    topic: Option<String>,
    partition: i32,
    offset: i64,
    key: Option<Vec<u8>>,
    payload: Option<Vec<u8>>,
    headers: Vec<u8>,
    timestamp: Option<SystemTime>,
    attempt: Option<u32>,
    cancelled: bool,
}

impl RecordBuilder {
    /// Sets the topic.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Sets the partition.
    pub fn partition(self, partition: i32) -> Self {
        Self { partition, ..self }
    }

    /// Sets the offset.
    pub fn offset(self, offset: i64) -> Self {
        Self { offset, ..self }
    }

    /// Sets the key.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().into()), ..self }
    }

    /// Sets the payload.
    pub fn payload(self, payload: impl AsRef<[u8]>) -> Self {
        Self { payload: Some(payload.as_ref().into()), ..self }
    }

    /// Adds a header.
    pub fn header(mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        encode_header(&mut self.headers, name.as_ref(), Some(value.as_ref()));
        self
    }

    /// Sets the timestamp, to the millisecond.
    pub fn timestamp(self, timestamp: SystemTime) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Sets the attempt's number.
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// Sets what [`Record::is_cancelled`] says.
    pub fn cancelled(self, cancelled: bool) -> Self {
        Self { cancelled, ..self }
    }

    /// Makes the record.
    pub fn build(self) -> Record {
        let since_epoch = self.timestamp.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let raw = RawRecord {
            offset: self.offset,
            timestamp: since_epoch.and_then(|time| time.as_millis().try_into().ok()).unwrap_or(-1),
            key: self.key.as_deref(),
            payload: self.payload.as_deref(),
            headers: RawHeaders(&self.headers),
        };
        let partition =
            TopicPartition::new(self.topic.as_deref().unwrap_or("test"), self.partition);
        let record = Record::alone(partition, raw, self.attempt.unwrap_or(1));
        if self.cancelled {
            Attempt::clone(&record.0).cancel_clones();
        }
        record
    }
}
