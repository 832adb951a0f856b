//! The settings of the pipeline.

use std::time::Duration;

use crate::{LaneRules, Order};

/// The settings of a [`Pipeline`](crate::Pipeline).
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What a lane is.
    pub order: Order,
    /// The number of slots at the start.
    pub concurrency: usize,
    /// The bytes of slabs that may be held.
    pub memory_budget: usize,
    /// The most attempts to start per second.
    pub rate: Option<u32>,
    /// How much is read before it is needed.
    pub read_ahead: ReadAheadLimits,
    /// The limits of parked lanes.
    pub parking: ParkingLimits,
    /// The optional rules of lanes.
    pub lanes: LaneRules,
    /// With so many quick workers for each thread none is added, and with twice as many one ends.
    pub quick_workers: usize,
    /// Present unless the user has turned the throttle off.
    pub throttle: Option<ThrottleLimits>,
}

impl Limits {
    /// The consumer's [`quick_workers`](Self::quick_workers). Only tests have another.
    pub const QUICK_WORKERS: usize = 64;
}

/// What the throttle takes for an outage.
#[derive(Clone, Copy, Debug)]
pub struct ThrottleLimits {
    /// Only probes are sent once the first attempts of so many lanes have failed in a row. As many failures
    /// in a round can lead to a first limit.
    pub streak: usize,
    /// After this long without a success, fewer lanes suffice. Probes that fail for as long make an outage.
    pub silence: Duration,
}

impl ThrottleLimits {
    /// The consumer's limits. Only tests have others.
    pub const DEFAULT: Self = Self { streak: 32, silence: Duration::from_secs(1) };
}

/// When a batch goes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    /// When it has this many records.
    pub records: usize,
    /// When another record would take it past this many bytes.
    pub bytes: usize,
    /// When its first record has waited this long.
    pub linger: Duration,
}

/// The size of the read-ahead.
#[derive(Clone, Copy, Debug)]
pub struct ReadAheadLimits {
    /// The busy partitions share so many bytes for each of the runtime's threads.
    pub bytes_per_thread: usize,
    /// The records of a paused partition, and the least of any other.
    pub least_records: usize,
}

impl ReadAheadLimits {
    /// The consumer's limits. Only tests have others.
    pub const DEFAULT: Self = Self { bytes_per_thread: 4 << 20, least_records: 256 };
}

/// The limits of parked lanes, and of their entries in a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct ParkingLimits {
    /// The most lanes that a partition parks.
    pub lanes: usize,
    /// A lane with so many records in memory gets an entry, in a checkpoint that needs entries.
    pub long_lane: usize,
    /// Reading skips to the end of a restored span that has so many offsets left.
    pub long_span: i64,
    /// A store with markers needs entries beyond so many spans.
    pub marker_spans: usize,
}

impl ParkingLimits {
    /// The consumer's limits. Only tests have others.
    pub const DEFAULT: Self =
        Self { lanes: 1024, long_lane: 6, long_span: 4096, marker_spans: 256 };
}
