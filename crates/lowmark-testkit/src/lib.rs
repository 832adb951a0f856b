//! Starts brokers and databases, runs scenarios on them, and checks lowmark's guarantees.
//!
//! A scenario is a function of a [`Scenario`]. [`on_both!`] makes a test of it for the embedded
//! broker and one for Apache Kafka. Every handler call, rebalance and commit goes into a
//! [`Ledger`], which the [checkers](check) read when the scenario ends.

mod accounts;
mod admin;
mod checkers;
mod cluster;
mod counted;
mod daemon;
mod database;
mod database_proxy;
mod gate;
mod hold;
mod java;
mod kafka;
mod kdc;
mod kfake;
mod ledger;
mod link;
mod logs;
mod member;
mod memory;
mod observer;
mod old_kafka;
mod outputs;
mod producer;
mod prometheus;
mod recorder;
mod scenario;
mod secure;
mod segments;
mod series;
mod traffic;
mod wait;

pub use accounts::{AccountsDb, Sql, apply_record, block_on, key_number};
pub use admin::{Admin, Input};
pub use checkers::{Guarantee, Violation, check};
pub use cluster::{Cluster, Security};
pub use counted::CountedKafka;
pub use daemon::free_port;
pub use database::{DatabaseServer, Engine};
pub use database_proxy::{DatabaseProxy, Delivery};
pub use gate::Gate;
pub use hold::{Hold, Request, Step};
pub use java::{JavaClient, message_line, record_line};
pub use kafka::{Kafka, KafkaOptions, shared_brokers, tool, tool_command};
pub use kdc::Kdc;
pub use kfake::Kfake;
pub use ledger::{Entry, Ledger, Log, Resource};
pub use link::{Link, LinkState};
pub use logs::{logged, noted};
pub use member::{Member, Running};
pub use memory::{PeakResidentMemory, allowed_resident_bytes};
pub use old_kafka::OldKafka;
pub use outputs::{
    OUTPUT_PARTITIONS, OutputAudit, OutputFaults, letter_topic, output_topic, send_outputs,
};
pub use producer::Producer;
pub use prometheus::{Prometheus, http_get};
pub use recorder::{Recorded, Recorder, TICK};
pub use scenario::{Broker, Scenario};
pub use secure::{SecureKafka, certificate};
pub use segments::{StoredBatch, stored_batches};
pub use series::{describe_series, missing_lines};
pub use traffic::{Fetch, Traffic};
pub use wait::{until, until_eq};

/// Makes a test on the embedded broker of each named scenario.
#[macro_export]
macro_rules! on_embedded {
    ($($name:ident),* $(,)?) => { $(mod $name { $crate::scenario_test!(embedded, $name); })* };
}

/// Makes a test on Apache Kafka of each named scenario.
#[macro_export]
macro_rules! on_kafka {
    ($($name:ident),* $(,)?) => { $(mod $name { $crate::scenario_test!(kafka, $name); })* };
}

/// Makes a test on each broker of each named scenario.
#[macro_export]
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        $(mod $name {
            $crate::scenario_test!(embedded, $name);
            $crate::scenario_test!(kafka, $name);
        })*
    };
}

/// Makes a test of each named scenario on the shared [`CountedKafka`].
#[macro_export]
macro_rules! on_counted_kafka {
    ($($name:ident),* $(,)?) => {
        $(mod $name {
            #[test]
            #[ignore = "needs Apache Kafka: run `just test-real`"]
            fn kafka() {
                $crate::CountedKafka::shared().run(super::$name);
            }
        })*
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! scenario_test {
    (embedded, $name:ident) => {
        #[test]
        fn embedded() {
            $crate::Scenario::run($crate::Broker::embedded(), super::$name);
        }
    };
    (kafka, $name:ident) => {
        #[test]
        #[ignore = "needs Apache Kafka: run `just test-real`"]
        fn kafka() {
            $crate::Scenario::run($crate::Broker::shared_kafka(), super::$name);
        }
    };
}
