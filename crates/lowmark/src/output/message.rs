//! What a handler sends.

use std::collections::HashMap;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use lowmark_core::{Attempt, OutputRecord, Outputs, RawHeaders, RawRecord, encode_header};
use tracing::Span;

use crate::{Record, TopicPartition};

/// A record to write; see [`Outbox::send`].
///
/// ```
/// let message = lowmark::Message::to("enriched").key("customer-7").payload(vec![1, 2]).header("v", "1");
/// ```
///
/// A key, a value or a header's value is anything with `AsRef<[u8]>`, or an `Option` of that. `None`
/// is null, so a copy keeps a null key or a tombstone:
///
/// ```
/// # let record = lowmark::Record::builder().build();
/// let copy = lowmark::Message::to("copy").key(record.key()).payload(record.payload());
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use = "a message does nothing until it is sent"]
pub struct Message(pub(crate) OutputRecord);

/// Bytes, or an `Option` of them.
///
/// One implementation could not cover both, because the standard library may give `Option` an `AsRef`.
/// The parameter keeps the two apart, and the compiler infers it.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither bytes nor an `Option` of bytes")]
pub trait NullableBytes<const IS_OPTION: bool> {
    fn bytes(&self) -> Option<&[u8]>;
}

impl<T: AsRef<[u8]>> NullableBytes<false> for T {
    fn bytes(&self) -> Option<&[u8]> {
        Some(self.as_ref())
    }
}

impl<T: AsRef<[u8]>> NullableBytes<true> for Option<T> {
    fn bytes(&self) -> Option<&[u8]> {
        self.as_ref().map(T::as_ref)
    }
}

impl Message {
    /// A message for this topic, with neither a key nor a value.
    pub fn to(topic: impl AsRef<str>) -> Self {
        Self(OutputRecord { topic: topic.as_ref().into(), ..OutputRecord::default() })
    }

    /// Sets the key, which also chooses the partition. `None` is no key, and an empty one is a key.
    pub fn key<const IS_OPTION: bool>(self, key: impl NullableBytes<IS_OPTION>) -> Self {
        Self(OutputRecord { key: key.bytes().map(Box::from), ..self.0 })
    }

    /// Sets the value. A message without one, or with `None`, is a tombstone.
    pub fn payload<const IS_OPTION: bool>(self, payload: impl NullableBytes<IS_OPTION>) -> Self {
        Self(OutputRecord { payload: payload.bytes().map(Box::from), ..self.0 })
    }

    /// Adds a header. A name can repeat, and a value can be `None`.
    pub fn header<const IS_OPTION: bool>(
        mut self,
        name: impl AsRef<[u8]>,
        value: impl NullableBytes<IS_OPTION>,
    ) -> Self {
        encode_header(&mut self.0.headers, name.as_ref(), value.bytes());
        self
    }

    /// Sets the partition, in place of the partitioner's choice. As in librdkafka, -1 sets none.
    pub fn partition(self, partition: i32) -> Self {
        Self(OutputRecord { partition: Some(partition), ..self.0 })
    }

    /// Sets the timestamp, to the millisecond, in place of the time of the write. A time before 1970
    /// becomes its first millisecond.
    pub fn timestamp(self, timestamp: SystemTime) -> Self {
        let millis = timestamp.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self(OutputRecord { timestamp: Some(millis.try_into().unwrap_or(i64::MAX)), ..self.0 })
    }
}

/// It leaves out the key, the payload and the headers, which may be private.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("topic", &self.0.topic).finish_non_exhaustive()
    }
}

/// One record's outputs. They are written only if the handler returns `Ok`.
///
/// A unit test can make one, and read it:
///
/// ```
/// use lowmark::{Failure, Message, Outbox, Record};
///
/// async fn shout(record: Record, out: &mut Outbox) -> Result<(), Failure> {
///     out.send(Message::to("loud").payload(record.payload().map(<[u8]>::to_ascii_uppercase)));
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() {
/// let mut out = Outbox::new();
/// shout(Record::builder().payload("hey").build(), &mut out).await.unwrap();
/// assert_eq!(out.sent()[0].payload(), Some(&b"HEY"[..]));
/// # }
/// ```
#[derive(Default)]
pub struct Outbox(Vec<OutputRecord>);

impl Outbox {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message. Those for one partition are written in this order.
    pub fn send(&mut self, message: Message) {
        // Most records have one output, and a `Vec` would begin with room for four.
        self.0.reserve_exact(usize::from(self.0.is_empty()));
        self.0.push(message.0);
    }

    /// The messages so far, as a consumer would get them. It is for unit tests: the offsets count from
    /// 0, and the partition is -1 unless the message has one.
    pub fn sent(&self) -> Vec<Record> {
        let record = |(output, offset): (&OutputRecord, i64)| {
            let raw = RawRecord {
                offset,
                timestamp: output.timestamp.unwrap_or(-1),
                key: output.key.as_deref(),
                payload: output.payload.as_deref(),
                headers: RawHeaders(&output.headers),
            };
            Record::alone(
                TopicPartition::new(&*output.topic, output.partition.unwrap_or(-1)),
                raw,
                1,
            )
        };
        self.0.iter().zip(0..).map(record).collect()
    }

    /// The outputs of an attempt that ran in this span.
    #[cfg_attr(not(feature = "opentelemetry"), expect(unused_mut, unused_variables))]
    pub(super) fn into_outputs(mut self, span: &Span, attempt: &Attempt) -> Outputs {
        #[cfg(feature = "opentelemetry")]
        crate::trace_context::carry_on(span, attempt, &mut self.0);
        Outputs::new(&self.0)
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("messages", &self.0.len()).finish()
    }
}

/// An [`Outbox`] for each record of a batch.
///
/// Each output belongs to one record, because the records of a batch can fail, and be committed, one
/// by one.
#[derive(Debug, Default)]
pub struct BatchOutbox(pub(super) HashMap<(TopicPartition, i64), Outbox>);

impl BatchOutbox {
    /// An empty one, for a unit test.
    pub fn new() -> Self {
        Self::default()
    }

    /// The outbox of a record. An output for a record that is not in the batch stops the consumer.
    pub fn of(&mut self, record: &Record) -> &mut Outbox {
        self.0.entry((record.0.partition().clone(), record.offset())).or_default()
    }
}
