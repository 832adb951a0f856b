//! The fetcher without a real broker. The system tests compare it with other clients on Kafka.

mod batches;
mod decoder;
mod properties;
mod replies;
mod requests;
mod simulation;
