//! Scenarios through lowmark's public API. Each runs on the embedded broker, on Apache Kafka, or on
//! both, and then through the guarantee checkers.

mod batches;
mod brokers;
mod checkpoints;
mod commits;
mod control;
mod crash;
mod dead_letters;
mod downloads;
mod failing_keys;
mod failures;
mod fallback;
mod fetch_requests;
mod helpers;
mod interrupted_rebalances;
mod lanes;
mod memory;
mod metrics;
mod migration;
mod outages;
mod parity;
mod rebalances;
mod records;
mod release;
mod replicas;
mod resets;
mod resident_memory;
mod secure;
mod shutdown;
mod sources;
mod spans;
mod startup;
mod static_members;
mod stores;
mod watermark;
