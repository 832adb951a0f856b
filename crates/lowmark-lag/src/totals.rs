//! Sums and extremes over partitions.

use std::ops::Add;
use std::time::Duration;

use crate::partition_lag::PartitionLag;

/// The figures of a topic or a group. Each is taken over the partitions for which it is known, and
/// is `None` if that is none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// The number of partitions.
    pub partitions: usize,
    /// Those whose lag is not known, and so is not in the sum.
    pub unknown_partitions: usize,
    /// The sum of the lags.
    pub lag: Option<u64>,
    /// The part of it that no open transaction holds back.
    pub readable: Option<u64>,
    /// For a lowmark group: the part of it that is not finished.
    pub unfinished: Option<u64>,
    /// The sum of the offsets that retention has deleted beyond the commits.
    pub lost: Option<u64>,
    /// The least lead of a partition that has something to read, or else of any.
    pub lead: Option<u64>,
    /// The longest time lag; `None` also if that is zero and another is not known.
    pub time_lag: Option<Duration>,
    /// The sum of the offsets consumed per second.
    pub consume_rate: Option<f64>,
    /// The sum of the offsets written per second.
    pub produce_rate: Option<f64>,
    /// The longest time to catch up; `None` if a partition with lag has none.
    pub time_to_catch_up: Option<Duration>,
    /// The shortest time to loss.
    pub time_to_loss: Option<Duration>,
}

impl Totals {
    /// The totals of any partitions.
    pub fn of(partitions: &[PartitionLag]) -> Self {
        fn sum<T: Add<Output = T>>(values: impl Iterator<Item = Option<T>>) -> Option<T> {
            values.flatten().reduce(T::add)
        }
        let offsets = || partitions.iter().map(|partition| partition.offsets);
        let trends = || partitions.iter().map(|partition| &partition.trend);
        let known = || partitions.iter().filter(|partition| partition.offsets.lag().is_some());
        let behind = offsets().filter(|offsets| offsets.lag() > Some(0));
        let catch_ups: Option<Vec<_>> = known().map(|p| p.trend.time_to_catch_up).collect();
        // A partition whose time lag is not known yet may be far behind. So if the others are all
        // zero, the total is unknown and not zero.
        let time_lag = trends().filter_map(|trend| trend.time_lag).max();
        let is_timed = known().all(|partition| partition.trend.time_lag.is_some());
        let is_lowmark = partitions.iter().any(|partition| partition.unfinished.is_some());
        Self {
            partitions: partitions.len(),
            unknown_partitions: partitions.len() - known().count(),
            lag: sum(offsets().map(|offsets| offsets.lag())),
            readable: sum(offsets().map(|offsets| offsets.readable())),
            unfinished: sum(known().map(|p| p.unfinished.or(p.offsets.lag())))
                .filter(|_| is_lowmark),
            lost: sum(offsets().map(|offsets| offsets.lost())),
            lead: behind
                .filter_map(|o| o.lead())
                .min()
                .or(offsets().filter_map(|o| o.lead()).min()),
            time_lag: time_lag.filter(|longest| is_timed || !longest.is_zero()),
            consume_rate: sum(trends().map(|trend| trend.consume_rate)),
            produce_rate: sum(trends().map(|trend| trend.produce_rate)),
            time_to_catch_up: catch_ups.and_then(|all| all.into_iter().max()),
            time_to_loss: trends().filter_map(|trend| trend.time_to_loss).min(),
        }
    }
}
