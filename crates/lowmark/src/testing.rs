//! A broker for a service's integration tests. It runs in the test's process, on a loopback port.
//!
//! ```
//! use lowmark::testing::Broker;
//! use lowmark::{Message, Outbox, Output, Record};
//!
//! # #[tokio::main] async fn main() -> Result<(), lowmark::Error> {
//! let broker = Broker::start()?;
//! broker.create_topic("words", 3)?;
//! broker.create_topic("loud", 1)?;
//! broker.produce([Message::to("words").payload("hey")])?;
//!
//! let consumer = broker.builder("shouter").topic("words").build()?;
//! let control = consumer.control();
//! let shout = async |record: Record, out: &mut Outbox| {
//!     out.send(Message::to("loud").payload(record.payload().map(<[u8]>::to_ascii_uppercase)));
//!     Ok(())
//! };
//! tokio::spawn(consumer.run_with_output(Output::at_least_once(), shout));
//!
//! control.caught_up().await?;
//! assert_eq!(broker.read("loud")?[0].payload(), Some(&b"HEY"[..]));
//! # Ok(())
//! # }
//! ```
//!
//! It is librdkafka's mock cluster, and not Kafka. It keeps 5 MiB of each partition, finds no offset by
//! time, and has no transactions, so [`Output::exactly_once`](crate::Output::exactly_once) is refused.
//! A rebalance of a running group takes a few seconds.

use std::fmt;
use std::time::Duration;

use lowmark_kafka::admin::{Admin, Point};
use lowmark_kafka::{Cause, EmbeddedBroker, Properties};
use lowmark_wire::{FetchConfig, LogReader, ProduceConfig, Producer, Purpose, TokenHandle};
use parking_lot::Mutex;

use crate::settings::{check_topic, require};
use crate::{Builder, Consumer, Error, Message, Record, TopicPartition};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a write waits for its topic, which may have been created since the producer last asked.
const PATIENCE: Duration = Duration::from_secs(2);
/// The broker lets the whole wait pass before an empty reply, and makes each rebalance last a session.
const SHORT_TIMERS: [(&str, &str); 3] =
    [("fetch.wait.max.ms", "20"), ("session.timeout.ms", "3000"), ("heartbeat.interval.ms", "200")];

/// One broker, which ends when it is dropped. Its methods block for a moment, and need no runtime. An
/// error names what was refused, such as a topic that does not exist.
pub struct Broker {
    producer: Mutex<Producer>,
    admin: Admin,
    broker: EmbeddedBroker,
}

impl Broker {
    /// Starts one without topics.
    pub fn start() -> Result<Self, Error> {
        let start = || {
            let (broker, properties) = (EmbeddedBroker::start()?, Properties::default());
            let admin = Admin::new(&broker.address(), &properties, TIMEOUT)?;
            let address = broker.address();
            let config =
                ProduceConfig::new(Purpose::Replay, [("bootstrap.servers", &*address)], []);
            let config = config.expect("the address is valid");
            let producer = Mutex::new(Producer::new(config, TokenHandle::default()));
            Ok(Self { producer, admin, broker })
        };
        start().map_err(Error::client)
    }

    /// Its `host:port`.
    pub fn address(&self) -> String {
        self.broker.address()
    }

    /// [`Consumer::builder`] for this broker, with short timers.
    pub fn builder(&self, group: impl Into<String>) -> Builder {
        let builder = Consumer::builder(self.address(), group);
        SHORT_TIMERS.into_iter().fold(builder, |builder, (name, value)| builder.set(name, value))
    }

    /// Creates a topic.
    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<(), Error> {
        check_topic(name)?;
        require(partitions > 0, "a topic needs at least 1 partition")?;
        self.broker
            .create_topic(name, partitions)
            .map_err(|it| Error::client(it.context(format!("topic {name:?}"))))
    }

    /// Writes messages in order, and waits until the broker has them.
    pub fn produce(&self, messages: impl IntoIterator<Item = Message>) -> Result<(), Error> {
        let records = Vec::from_iter(messages.into_iter().map(|Message(record)| record.into()));
        let written = self.producer.lock().write_all(&records, PATIENCE);
        written.map_err(|why| Error::client(lowmark_kafka::Error::new(Cause::Refused, &*why)))
    }

    /// All of a topic's records, by partition and offset.
    pub fn read(&self, topic: &str) -> Result<Vec<Record>, Error> {
        let config = FetchConfig::new(&self.address(), [SHORT_TIMERS[0]], 0)
            .expect("the address and the property are valid");
        let read = || {
            let partitions = self.admin.topics([topic])?.partitions(topic)?;
            let find = |point| self.admin.offsets(partitions.iter().map(|it| (it, point)), false);
            let (mut reader, mut records) =
                (LogReader::new(&config, TokenHandle::default()), Vec::new());
            for ((partition, start), end) in
                find(Point::Start)?.into_iter().zip(find(Point::End)?.into_values())
            {
                for attempt in reader.seek(partition, start?.position.offset..end?.position.offset)
                {
                    records.push(Record::new(attempt?));
                }
            }
            Ok(records)
        };
        read().map_err(Error::client)
    }

    /// A group's committed offset in a partition, which is the next one to read.
    pub fn committed(
        &self,
        group: &str,
        topic: &str,
        partition: i32,
    ) -> Result<Option<i64>, Error> {
        let partition = TopicPartition::new(topic, partition);
        // The broker lists no group's commits, so they are asked for as the group's own client would.
        let admin =
            Admin::new(&self.address(), Properties::default().set("group.id", group), TIMEOUT);
        let commits = admin.and_then(|admin| admin.own_commits([&partition].into_iter()));
        let commit = commits
            .and_then(|mut all| all.remove(&partition).transpose())
            .map_err(Error::client)?;
        Ok(commit.flatten().map(|commit| commit.position.offset))
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Broker").field(&self.address()).finish()
    }
}
