//! Marks on the core's rare branches. A test asserts that it has reached the branch that it is about,
//! and the simulation reports the branches that no schedule has reached.
//!
//! Without debug assertions, a mark compiles to nothing.

use std::cell::Cell;

macro_rules! marks {
    ($($(#[doc = $doc:literal])+ $name:ident,)+) => {
        /// A rare branch.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Mark {
            $($(#[doc = $doc])+ $name,)+
        }

        impl Mark {
            /// Every mark.
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

marks! {
    /// A record runs again, because an earlier one of its lane has failed in its batch.
    BehindFailedRecord,
    /// A batch is halved, because `on_failure` would give one of its records up.
    HalvedForOnFailure,
    /// The rest of a batch runs again in a new transaction.
    RunAgainAfterRollback,
    /// A handler's failure does not count, because its lease is not confirmed.
    FailureWithoutLease,
    /// A record finishes with those that it has superseded.
    Superseded,
    /// Superseded records finish ahead of their successor, because their memory is full.
    SupersededAhead,
    /// A record does not supersede the one before it, whose key only has the same hash.
    OtherKeyInLane,
    /// A quick worker ends, because there are too many.
    SpareQuickWorker,
    /// Reading has waited for the queues behind busy lanes, and they have shrunk.
    QueuesMoved,
    /// They have not, and reading goes on without them.
    QueuesExempted,
    /// A failure uses up no attempt, because the downstream is in trouble.
    FailureExcused,
    /// Calls have failed in a row, and only probes are sent.
    Doubt,
    /// A probe succeeds after an outage.
    OutageEnded,
    /// The probes end, because no record is left.
    NothingLeftToProbe,
    /// Only the probes from far ahead succeed.
    RunOfBadRecords,
    /// The records that fail in a row are the last of their logs, and are taken for bad.
    LastRecordsAreBad,
    /// The throttle lowers the limit.
    LimitLowered,
    /// It undoes that, because the retries fail while other calls succeed.
    FailuresOfBadRecords,
    /// It undoes that, because as many calls fail at half of the load.
    FailuresAtAnyLoad,
    /// The limit has grown to the user's.
    LimitLifted,
    /// The limit has long held no record back.
    IdleLimitLifted,
    /// A second fetch brings records of a parked lane.
    SecondFetch,
    /// A second fetch finds another leader's record than the first.
    SecondFetchDiverged,
    /// Reading has passed unfinished records of a lane without finding them.
    RecordsMissing,
    /// Those are reported as lost.
    TombstoneRemoved,
    /// The member stops, because it cannot trust `lane_by`.
    LanesDistrusted,
    /// A batch cannot be decoded.
    Unreadable,
    /// A snapshot has lane entries.
    LaneEntries,
    /// A snapshot takes the place of a store's markers.
    ReplacesMarkers,
    /// Reading skips a restored span.
    SkippedSpan,
    /// A record's leader epoch disproves a restored checkpoint.
    CheckpointDisproved,
    /// A checkpoint reaches beyond a truncated log, and counts as far as the log goes.
    CheckpointCutToLog,
    /// A truncation or recreation ends an ownership, and the next begins from memory.
    RewrittenUnderOwner,
    /// A partition is loaded from a store again.
    Reloaded,
    /// Both hooks have run for a partition that stays assigned.
    Restarted,
    /// An aborted handler does not end in time.
    HandlerBlocks,
    /// An operator's decision takes a record.
    Resolved,
    /// An ownership begins at a seek's target.
    Sought,
    /// A seek is refused before it begins.
    SeekRefused,
    /// `caught_up` is answered.
    CaughtUp,
    /// A bounded run ends.
    EndReached,
    /// A truncation or recreation lowers the end that a member waits for.
    EndLowered,
    /// A partition starts only the records before its held-back outputs.
    HeldOutputs,
    /// A record has run, and stays in its lane behind a refused output.
    BehindRefusedOutput,
    /// An output waits for its partition.
    OutputWaits,
    /// A refused output is to be written again.
    RefusedOutputRetried,
    /// Only partitions that a write cannot take have enough outputs for one.
    OutputsOfOtherPartitions,
    /// The write after a refusal has no room in the checkpoint, and has left an earlier record out.
    RetriedWriteCutToNothing,
    /// A transaction's checkpoint takes only some of the new claims.
    CheckpointGrowsInPart,
    /// The broker refuses a transaction's checkpoint for its size.
    TransactionTooLarge,
    /// A transaction's result is unknown.
    TransactionInDoubt,
}

thread_local! {
    /// A bit for each mark.
    static REACHED: Cell<u128> = const { Cell::new(0) };
}

#[inline]
pub(crate) fn mark(mark: Mark) {
    if cfg!(debug_assertions) {
        REACHED.set(REACHED.get() | 1 << mark as u32);
    }
}

#[inline]
pub(crate) fn mark_if(is_reached: bool, reached: Mark) {
    if is_reached {
        mark(reached);
    }
}

/// The marks that this thread has reached since the last call.
pub fn take() -> Vec<Mark> {
    let reached = REACHED.take();
    Mark::ALL.iter().copied().filter(|&mark| reached & 1 << mark as u32 != 0).collect()
}
