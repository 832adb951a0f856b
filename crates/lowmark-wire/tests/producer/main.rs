//! The producer's decisions, without a broker.

mod simulation;
