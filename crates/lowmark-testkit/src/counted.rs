//! A broker whose traffic the tests count, and which they share.

use std::sync::LazyLock;

use crate::{Broker, Kafka, KafkaOptions, Link, Scenario, Traffic, free_port};

/// Apache Kafka, with a link in front of one of its listeners.
pub struct CountedKafka {
    /// The broker, whose own address bypasses the link.
    pub kafka: Kafka,
    /// The link.
    pub link: Link,
}

impl CountedKafka {
    /// The one that this process's tests share. It is started on first use, and ends with the
    /// process.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<CountedKafka> = LazyLock::new(CountedKafka::start);
        &SHARED
    }

    /// Starts one for a test that cuts or delays the link.
    pub fn start() -> Self {
        Self::start_with(KafkaOptions::default())
    }

    /// The same, with these options.
    pub fn start_with(options: KafkaOptions) -> Self {
        let (mut link, port) = (Link::new().unwrap(), free_port().unwrap());
        let proxied = vec![("LINK".to_owned(), "PLAINTEXT", port, link.add(port).unwrap())];
        let kafka = Kafka::start(KafkaOptions { proxied, ..options }).unwrap();
        Self { kafka, link }
    }

    /// Runs a scenario whose members connect through the link, and gives it their traffic.
    pub fn run(&self, scenario: impl FnOnce(&Scenario, &Traffic)) {
        Scenario::run(Broker::Kafka(self.kafka.address()), |s| scenario(s, &s.route(&self.link)));
    }
}
