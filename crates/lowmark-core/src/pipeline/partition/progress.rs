//! What an ownership shows of itself.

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
}

/// The record that holds a watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oldest {
    /// Its timestamp; negative if it has none.
    pub timestamp: i64,
    /// Its failed attempts.
    pub failures: u32,
}
