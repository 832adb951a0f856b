//! The producer's decisions, without a broker.

mod batches;
mod replies;
mod simulation;
