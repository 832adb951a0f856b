//! `lowmark-lag`, and the commands on top of it. The embedded broker has no group requests, so all
//! but the tests of bad input need Apache Kafka.

mod arguments;
mod exporter;
mod helpers;
mod library;
mod logins;
mod outages;
mod parity;
mod release;
mod report;
mod resets;
