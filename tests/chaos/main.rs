//! Groups of worker processes on Apache Kafka, under a seeded schedule of faults.
//!
//! The seed fixes the schedule; how the processes interleave is up to the machine.
//! `LOWMARK_CHAOS_SEED` and `LOWMARK_CHAOS_SECONDS` choose the run.

mod brokers;
mod group;
mod kafka;
mod lag;
mod outputs;
mod plan;
mod producer;
mod round;
mod sql;
