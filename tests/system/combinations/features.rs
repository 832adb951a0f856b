//! What a program can use, and a draw of programs in which every two features meet.

use std::collections::BTreeSet;

use self::Feature::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Feature {
    /// The handler's work is a line in the test's memory.
    NoOutputs,
    AtLeastOnce,
    ExactlyOnce,
    Sqlite,
    Postgres,

    GroupCommits,
    OffsetStore,

    OneByOne,
    /// A record at fault fails its whole batch.
    WholeBatches,
    /// The handler returns `FailedRecords`.
    NamedRecords,

    KeyOrder,
    PartitionOrder,
    Unordered,
    LaneBy,

    EveryRecord,
    LatestOnly,

    FullSpeed,
    Delay,
    RateLimit,
    LaneRateLimit,

    Throttle,
    FixedLimit,

    EqualTopics,
    Priority,

    /// The defaults: an operator skips what is retried for ever, and deploys a fix after a stop.
    NoPolicy,
    SkipFailed,
    DeadLetters,
    OnFailure,

    DefaultBudget,
    /// It is a fraction of a stuck lane's records.
    SmallBudget,

    Fails,
    FailsForGood,
    Panics,
    Hangs,
    Defers,
    /// The handler succeeds with an output that is too large.
    IsRefused,

    Endless,
    UntilStart,
    /// The same, and a partition begins with a transaction that is still open.
    UntilTransactionEnds,
    /// `End::At`, and an early record has a timestamp far ahead.
    UntilTime,
    /// `Start::Latest` with a pattern, and the topic is created while the group is stopped.
    NewTopic,

    Undisturbed,
    Restart,
    /// The `run` future is dropped, and another member starts.
    Abandon,
    SecondMember,
    /// Every call fails until the member reports that.
    Outage,
}

/// A program has one feature of each row.
const CHOICES: [&[Feature]; 13] = [
    &[NoOutputs, AtLeastOnce, ExactlyOnce, Sqlite, Postgres],
    &[GroupCommits, OffsetStore],
    &[OneByOne, WholeBatches, NamedRecords],
    &[KeyOrder, PartitionOrder, Unordered, LaneBy],
    &[EveryRecord, LatestOnly],
    &[FullSpeed, Delay, RateLimit, LaneRateLimit],
    &[Throttle, FixedLimit],
    &[EqualTopics, Priority],
    &[NoPolicy, SkipFailed, DeadLetters, OnFailure],
    &[DefaultBudget, SmallBudget],
    &[Fails, FailsForGood, Panics, Hangs, Defers, IsRefused],
    &[Endless, UntilStart, UntilTransactionEnds, UntilTime, NewTopic],
    &[Undisturbed, Restart, Abandon, SecondMember, Outage],
];

/// The pairs that lowmark refuses, or that mean nothing.
const IMPOSSIBLE: [[Feature; 2]; 11] = [
    [ExactlyOnce, OffsetStore],
    [Sqlite, OffsetStore],
    [Postgres, OffsetStore],
    [ExactlyOnce, LatestOnly],
    [Unordered, LatestOnly],
    [Unordered, LaneRateLimit],
    [NoOutputs, IsRefused],
    [Sqlite, IsRefused],
    [Postgres, IsRefused],
    [FixedLimit, Outage],
    // Two lanes show no outage.
    [PartitionOrder, Outage],
];

#[derive(Clone, Copy, Debug)]
pub(super) struct Program {
    features: [Feature; CHOICES.len()],
    /// It chooses the keys, and the records that fail.
    pub(super) seed: u64,
}

impl Program {
    pub(super) fn features(&self) -> impl Iterator<Item = Feature> {
        self.features.into_iter()
    }

    pub(super) fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub(super) fn has_outputs(&self) -> bool {
        self.has(AtLeastOnce) || self.has(ExactlyOnce)
    }

    pub(super) fn is_bounded(&self) -> bool {
        !self.has(Endless) && !self.has(NewTopic)
    }

    pub(super) fn is_exactly_once(&self) -> bool {
        self.has(ExactlyOnce) || self.has(Sqlite) || self.has(Postgres)
    }

    fn pairs(&self) -> impl Iterator<Item = [Feature; 2]> {
        pairs(self.features.each_ref().map(std::slice::from_ref))
    }
}

fn pairs(rows: [&[Feature]; CHOICES.len()]) -> impl Iterator<Item = [Feature; 2]> {
    (0..rows.len()).flat_map(move |row| {
        let later = rows.into_iter().skip(row + 1).flatten();
        later.flat_map(move |&second| rows[row].iter().map(move |&first| [first, second]))
    })
}

/// Draws programs until every possible pair of features is in one. None has a feature of `without`.
pub(super) fn draw(seed: u64, without: &[Feature]) -> Vec<Program> {
    let is_possible = |pair: &[Feature; 2]| {
        !IMPOSSIBLE.contains(pair) && !pair.iter().any(|feature| without.contains(feature))
    };
    let mut random = fastrand::Rng::with_seed(seed);
    let mut missing = BTreeSet::from_iter(pairs(CHOICES).filter(is_possible));
    let mut programs = Vec::new();
    while let Some(&pair) = missing.first() {
        let candidates = std::iter::repeat_with(|| Program {
            features: CHOICES.map(|row| {
                let wanted = pair.into_iter().find(|feature| row.contains(feature));
                wanted.unwrap_or_else(|| row[random.usize(..row.len())])
            }),
            seed: random.u64(..),
        });
        let candidates =
            candidates.take(1000).filter(|it| it.pairs().all(|it| is_possible(&it))).take(50);
        let best = candidates.max_by_key(|it| it.pairs().filter(|it| missing.contains(it)).count());
        let best = best.unwrap_or_else(|| panic!("no program can have {pair:?}"));
        best.pairs().for_each(|pair| _ = missing.remove(&pair));
        programs.push(best);
    }
    programs
}
