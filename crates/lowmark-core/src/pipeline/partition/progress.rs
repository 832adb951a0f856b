//! What an ownership shows of itself.

use super::output_queue::OutputQueue;
use super::reading::ReadingState;
use super::rules::Rules;
use super::run_queue::RunQueue;
use super::stuck::{LongestAttempt, StuckRecords};
use crate::Position;

/// How far one ownership has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The lowest unfinished offset, or else the read position.
    pub watermark: Position,
    /// Where reading goes on.
    pub read: Position,
    /// The unfinished records in memory.
    pub buffered: usize,
    /// Those of them that are with a worker or on their way to the dead-letter topic.
    pub running: usize,
    /// Those of them that have failed.
    pub failing: usize,
    /// Whether reading waits for room.
    pub full: bool,
    /// Whether it waits for memory, and has no new record that could start.
    pub waits_for_room: bool,
    /// The parked lanes.
    pub parked_lanes: usize,
    /// About how many of their records are not in memory.
    pub parked_records: u64,
    /// Whether it last had more lanes to park than the limit allows.
    pub is_at_parking_limit: bool,
    /// The unfinished records that have run, and whose outputs are not written yet.
    pub queued: usize,
    /// Whether it starts no later records, because too many of those outputs cannot be written yet.
    pub waits_for_outputs: bool,
    /// The record that holds the watermark, if it is in memory.
    pub oldest: Option<Oldest>,
    /// The attempt that had been running for longest at the last sample.
    pub longest_attempt: Option<LongestAttempt>,
}

/// The record that holds a watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oldest {
    /// Its timestamp; negative if it has none.
    pub timestamp: i64,
    /// Its failed attempts.
    pub failures: u32,
}

impl Progress {
    /// As far as a partition's parts tell it.
    pub(super) fn of(
        queue: &RunQueue,
        rules: &Rules,
        reading: &ReadingState,
        outputs: &OutputQueue,
        stuck: &StuckRecords,
    ) -> Self {
        let window = &queue.window;
        let watermark = window.watermark();
        let oldest = window.oldest().filter(|&id| window.offset(id) == watermark);
        // A delayed backlog is expected to fill the memory.
        let is_delayed = oldest.is_some_and(|id| rules.delay_ends_at(queue, id).is_some());
        Self {
            watermark: window.position(watermark),
            read: window.position(window.read()),
            buffered: window.unfinished(),
            running: queue.running(),
            failing: queue.failing(),
            full: reading.is_full(),
            waits_for_room: reading.waits_for_memory() && !is_delayed,
            parked_lanes: window.parked.len(),
            parked_records: window
                .parked
                .entries()
                .map(|it| it.records)
                .fold(0, u64::saturating_add),
            is_at_parking_limit: reading.is_at_parking_limit(),
            queued: outputs.len(),
            waits_for_outputs: outputs.start_below().is_some(),
            longest_attempt: stuck.longest(),
            oldest: oldest.map(|id| Oldest {
                timestamp: window.record(id).timestamp,
                failures: window.cell(id).failures,
            }),
        }
    }
}
