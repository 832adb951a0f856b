//! The rows and columns that `lag` and `top` show.

use std::cmp::Reverse;

use lowmark_lag::{GroupLag, PartitionLag, Totals, Verdict};

use crate::text::{count, plain, rate, time};

pub(crate) fn worst_first(groups: &mut [GroupLag]) {
    groups.sort_by_cached_key(|group| Reverse((group.verdict().0, group.totals().lag)));
}

/// A group, or one of its topics or partitions.
pub(crate) struct LagRow<'a> {
    pub(crate) group: &'a GroupLag,
    topic: Option<&'a str>,
    pub(crate) partition: Option<&'a PartitionLag>,
    pub(crate) totals: Totals,
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
}

impl<'a> LagRow<'a> {
    pub(crate) fn group(group: &'a GroupLag) -> Self {
        let (verdict, reason) = group.verdict();
        Self { group, topic: None, partition: None, totals: group.totals(), verdict, reason }
    }

    /// A group that has no partitions still gets a row.
    pub(crate) fn topics(group: &'a GroupLag) -> Vec<Self> {
        let topics = group.partitions.chunk_by(|a, b| a.partition.topic() == b.partition.topic());
        let rows = topics.filter_map(|partitions| {
            let worst = partitions.iter().max_by_key(|p| (p.trend.verdict, p.offsets.lag()))?;
            let mut row = Self::partition(group, worst);
            if row.verdict != Verdict::Ok && partitions.len() > 1 {
                row.reason = format!("partition {}: {}", worst.partition.partition(), row.reason);
            }
            Some(Self { partition: None, totals: Totals::of(partitions), ..row })
        });
        rows.chain(group.partitions.is_empty().then(|| Self::group(group))).collect()
    }

    pub(crate) fn partitions(group: &'a GroupLag) -> Vec<Self> {
        let rows = group.partitions.iter().map(|partition| Self::partition(group, partition));
        rows.chain(group.partitions.is_empty().then(|| Self::group(group))).collect()
    }

    fn partition(group: &'a GroupLag, partition: &'a PartitionLag) -> Self {
        Self {
            group,
            topic: Some(partition.partition.topic()),
            partition: Some(partition),
            totals: Totals::of(std::slice::from_ref(partition)),
            verdict: partition.trend.verdict,
            reason: partition.trend.reason.clone(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LagColumn {
    Group,
    Topic,
    Partition,
    Start,
    Committed,
    Stable,
    End,
    Lag,
    Unfinished,
    HeldBy,
    TimeLag,
    Lead,
    Lost,
    Produced,
    Consumed,
    CatchUp,
    Loss,
    Member,
    Verdict,
    Reason,
}

impl LagColumn {
    pub(crate) const ALL: [Self; 20] = {
        use LagColumn::*;
        [
            Group, Topic, Partition, Start, Committed, Stable, End, Lag, Unfinished, HeldBy,
            TimeLag, Lead, Lost, Produced, Consumed, CatchUp, Loss, Member, Verdict, Reason,
        ]
    };

    /// Whether the column is shown even if no row has a value for it.
    pub(crate) fn is_essential(self) -> bool {
        matches!(self, Self::Lag | Self::TimeLag | Self::Lead)
    }

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Group => "GROUP",
            Self::Topic => "TOPIC",
            Self::Partition => "PART",
            Self::Start => "START",
            Self::Committed => "COMMITTED",
            Self::Stable => "STABLE",
            Self::End => "END",
            Self::Lag => "LAG",
            Self::Unfinished => "UNFINISHED",
            Self::HeldBy => "HELD-BY",
            Self::TimeLag => "TIME-LAG",
            Self::Lead => "LEAD",
            Self::Lost => "LOST",
            Self::Produced => "IN/S",
            Self::Consumed => "OUT/S",
            Self::CatchUp => "CATCH-UP",
            Self::Loss => "LOSS-IN",
            Self::Member => "MEMBER",
            Self::Verdict => "VERDICT",
            Self::Reason => "REASON",
        }
    }

    pub(crate) fn of(self, row: &LagRow<'_>) -> String {
        let LagRow { totals, partition, .. } = row;
        let offsets = partition.map(|partition| partition.offsets).unwrap_or_default();
        match self {
            Self::Group => row.group.name.clone(),
            Self::Topic => plain(row.topic),
            Self::Partition => plain(partition.map(|partition| partition.partition.partition())),
            Self::Start => plain(offsets.log_start),
            Self::Committed => plain(offsets.committed),
            Self::Stable => plain(offsets.stable.filter(|_| offsets.stable != offsets.log_end)),
            Self::End => plain(offsets.log_end),
            // `+?` marks a sum that leaves out partitions whose lag is not known.
            Self::Lag if totals.lag.is_some() && totals.unknown_partitions > 0 => {
                count(totals.lag) + "+?"
            }
            Self::Lag => count(totals.lag),
            Self::Unfinished => count(totals.unfinished),
            Self::HeldBy => plain(partition.and_then(PartitionLag::held_by)),
            Self::TimeLag => time(totals.time_lag),
            Self::Lead => count(totals.lead),
            Self::Lost => count(totals.lost.filter(|&lost| lost > 0)),
            Self::Produced => rate(totals.produce_rate),
            Self::Consumed => rate(totals.consume_rate),
            Self::CatchUp => time(totals.time_to_catch_up.filter(|time| !time.is_zero())),
            Self::Loss => time(totals.time_to_loss),
            Self::Member => plain(
                partition
                    .and_then(|p| p.member.as_ref())
                    .map(|m| format!("{}{}", m.client_id, m.host)),
            ),
            Self::Verdict => row.verdict.to_string(),
            Self::Reason => row.reason.clone(),
        }
    }
}
