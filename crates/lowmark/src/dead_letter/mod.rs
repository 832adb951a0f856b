//! The dead-letter topic: its settings, and the writer.

mod writer;

use lowmark_kafka::Properties;

pub(crate) use self::writer::DeadLetterWriter;

/// A dead-letter topic; see [`Builder::dead_letter`](crate::Builder::dead_letter).
///
/// A dead letter has the record's key, payload and headers, and then these headers as text:
/// `lowmark.origin.topic`, `lowmark.origin.partition`, `lowmark.origin.offset`,
/// `lowmark.origin.timestamp` (milliseconds), `lowmark.group`, `lowmark.attempts` and
/// `lowmark.error` (cut to 1,024 bytes). A record that has these headers already keeps its first
/// origin, and gets the other three anew. It is written with gzip and `acks=all`, again and again until it is
/// acknowledged. lowmark does not create the topic.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetter {
    pub(crate) topic: String,
    pub(crate) properties: Properties,
}

impl DeadLetter {
    /// A topic that is reached with the consumer's brokers and credentials.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), properties: Properties::default() }
    }

    /// Sets a librdkafka property of the producer, over what it takes from the consumer.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.properties.set(name, value);
        self
    }
}

impl From<&str> for DeadLetter {
    fn from(topic: &str) -> Self {
        Self::topic(topic)
    }
}

impl From<String> for DeadLetter {
    fn from(topic: String) -> Self {
        Self::topic(topic)
    }
}
