//! What a partition tells the scheduler. The two have their own locks, so the scheduler knows a
//! partition only by its last report.

use std::time::Instant;

use super::output_queue::OutputBytes;
use super::resolve::ResolveStep;
use crate::pipeline::ids::Owner;

/// A partition's state, and what has happened since its last report.
#[must_use = "give it to the scheduler, or a record may never start"]
pub(in crate::pipeline) struct Report {
    pub(in crate::pipeline) owner: Owner,
    pub(in crate::pipeline) summary: Summary,
    /// Reading has waited for the read-ahead to shrink, and it has.
    pub(in crate::pipeline) has_room: bool,
    /// A record has come back, and a revoke has none left to wait for.
    pub(in crate::pipeline) is_drained: bool,
    pub(in crate::pipeline) steps: Vec<ResolveStep>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::pipeline) struct Summary {
    /// Rises with each report. Two threads' reports can reach the scheduler in either order.
    pub(in crate::pipeline) serial: u64,
    /// For each kind of attempt, whether a record may be ready. It is never wrongly `false`.
    pub(in crate::pipeline) has_work: [bool; 2],
    pub(in crate::pipeline) may_start: bool,
    pub(in crate::pipeline) running: usize,
    pub(in crate::pipeline) succeeded: u64,
    /// What it counts against the memory budget, without its outputs.
    pub(in crate::pipeline) bytes: usize,
    pub(in crate::pipeline) has_records: bool,
    pub(in crate::pipeline) outputs: OutputBytes,
    /// Whether it starts only the records before its held-back outputs.
    pub(in crate::pipeline) is_limited: bool,
    pub(in crate::pipeline) timeout: Option<Instant>,
    /// Whether its second fetch must be planned again.
    pub(in crate::pipeline) needs_plan: bool,
}
