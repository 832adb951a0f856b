//! Tests of the core through its interface, in one binary so that they link once.

mod batches;
mod checkpoint;
mod commits;
mod decisions;
mod dispatch;
mod helpers;
mod intake;
mod membership;
mod outputs;
mod parking;
mod positions;
mod priorities;
mod rebalances;
mod records;
mod retries;
mod simulation;
mod stores;
mod throttle;
mod watermark;
mod workers;
