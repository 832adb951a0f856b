//! lowmark's settings that a case can turn on. Each limit is one that holds no record back.

use std::time::Duration;

use lowmark::{Builder, End, MemoryStore, Order};
use serde::{Deserialize, Serialize};

/// One start in a nanosecond, which neither a consumer nor a lane reaches.
const UNREACHED_RATE: u32 = 1_000_000_000;
/// Every record is older than this by the time that a consumer has joined its group.
const PAST_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    ManySlots,
    HandlerTimeout,
    RateLimit,
    LaneRateLimit,
    Delay,
    LaneBy,
    PartitionOrder,
    Unordered,
    LatestOnly,
    Until,
    OffsetStore,
}

impl Rule {
    /// The rules of `await`, which can all be on at once.
    pub(crate) const COMBINABLE: [Self; 6] = [
        Self::ManySlots,
        Self::HandlerTimeout,
        Self::RateLimit,
        Self::LaneRateLimit,
        Self::Delay,
        Self::LaneBy,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ManySlots => "10,000 slots",
            Self::HandlerTimeout => "handler_timeout",
            Self::RateLimit => "rate_limit",
            Self::LaneRateLimit => "lane_rate_limit",
            Self::Delay => "delay",
            Self::LaneBy => "lane_by",
            Self::PartitionOrder => "Order::Partition",
            Self::Unordered => "Order::Unordered",
            Self::LatestOnly => "latest_only",
            Self::Until => "until",
            Self::OffsetStore => "offset_store",
        }
    }

    pub(crate) fn apply(self, builder: Builder) -> Builder {
        match self {
            Self::ManySlots => builder.concurrency(10_000),
            Self::HandlerTimeout => builder.handler_timeout(Duration::from_secs(30)),
            Self::RateLimit => builder.rate_limit(UNREACHED_RATE),
            Self::LaneRateLimit => builder.lane_rate_limit(UNREACHED_RATE),
            Self::Delay => builder.delay(PAST_DELAY),
            // The lanes are those of key order. The function copies its result, as the manual's does.
            Self::LaneBy => builder.lane_by("key", |record| record.key().map(<[u8]>::to_vec)),
            Self::PartitionOrder => builder.order(Order::Partition),
            Self::Unordered => builder.order(Order::Unordered),
            Self::LatestOnly => builder.latest_only(),
            Self::Until => builder.until(End::AtStart),
            Self::OffsetStore => builder.offset_store(MemoryStore::new()),
        }
    }
}
