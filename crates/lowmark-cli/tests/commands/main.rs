//! `lowmark-lag`, and the commands for a cluster. The embedded broker has no group requests, so all
//! but the tests of bad input need Apache Kafka.

mod arguments;
mod dead_letters;
mod exporter;
mod helpers;
mod library;
mod logins;
mod outages;
mod parity;
mod release;
mod report;
mod resets;
mod runbook;
mod show;
mod skip;
