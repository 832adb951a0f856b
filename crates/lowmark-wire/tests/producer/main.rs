//! The producer's decisions, without a broker.

mod batches;
mod outages;
mod replies;
mod script;
mod simulation;
