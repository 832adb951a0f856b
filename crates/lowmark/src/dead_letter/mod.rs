//! The dead-letter topic: its settings, and the writer.

mod letter;
mod thread;
mod writer;

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowmark_core::{Attempt, Backoff, Outcome, Settlement, Ticket};
use lowmark_kafka::Properties;

pub(crate) use self::writer::DeadLetterWriter;
use crate::Failure;
use crate::metrics::Count;
use crate::problems::Source;
use crate::shared::Shared;

/// The wait before a letter is written again.
const RETRY: Backoff = Backoff { first: Duration::from_millis(100), cap: Duration::from_secs(5) };

/// How letters reach their topic.
pub(crate) enum DeadLetters {
    /// Through a producer of their own.
    Written(Arc<DeadLetterWriter>),
    /// As their records' outputs, for this topic.
    InTransaction(String),
}

impl DeadLetters {
    /// Takes a record that was settled with [`Settlement::Hold`].
    pub(crate) fn send(&self, shared: &Shared, mut record: Ticket, failure: &Failure) {
        match self {
            Self::Written(writer) => writer.send(record, failure),
            Self::InTransaction(topic) => {
                let error = failure.short_text();
                record.outputs =
                    letter::letter(topic, &shared.group, &record.attempt, &error).into();
                shared.slots.settle(record, Settlement::Finished(Outcome::DeadLettered));
            }
        }
    }

    /// Takes a record whose letter a transaction could not write, and tries that again later.
    pub(crate) fn retry(&self, shared: &Shared, record: Ticket, why: &str) {
        if let Self::InTransaction(topic) = self {
            report_refusal(shared, topic, &record.attempt, why);
            let at = Instant::now() + RETRY.delay(record.attempt.number(), fastrand::f64());
            shared.slots.settle(record, Settlement::Retry(at));
        }
    }
}

fn report_refusal(shared: &Shared, topic: &str, attempt: &Attempt, why: impl Display) {
    let (from, offset) = (attempt.partition(), attempt.offset());
    let problem =
        format!("{from} offset {offset} waits for the dead-letter topic {topic:?}: {why}");
    shared.problems.set(Source::DeadLetter, problem);
    shared.meters.count(Count::DeadLetterFailures, 1);
}

/// A dead-letter topic; see [`Builder::dead_letter`](crate::Builder::dead_letter).
///
/// A dead letter has the record's key, payload and headers, and then these headers as text:
/// `lowmark.origin.topic`, `lowmark.origin.partition`, `lowmark.origin.offset`,
/// `lowmark.origin.timestamp` (milliseconds), `lowmark.group`, `lowmark.attempts` and
/// `lowmark.error` (cut to 1,024 bytes). A letter or a replayed record that fails again keeps its
/// first origin, and gets the other three anew. An output to which a service has copied a replayed
/// record's headers gets its own origin. A letter is written with gzip and `acks=all`, again and again until it is
/// acknowledged. lowmark does not create the topic. With
/// [`Output::exactly_once`](crate::Output::exactly_once), it is written in that output's transactions.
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

    /// Sets a property of the producer, by librdkafka's name, over what it takes from the consumer. One that
    /// would have no effect is refused.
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
