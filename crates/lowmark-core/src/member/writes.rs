//! Which outputs go in which write, and what its result leads to.
//!
//! At least once, a write begins whenever outputs wait, and commits follow by themselves. Exactly once,
//! each commit is a transaction, and takes the outputs of the records that it claims.

use std::time::{Duration, Instant};

use super::assigned::AssignedPartition;
use super::commit_schedule::RETRY;
use super::messages::{Action, CommitError};
use super::partitions::AssignedPartitions;
use crate::marks::{Mark, mark_if};
use crate::pipeline::Selection;
use crate::{
    Delivery, OutputMode, Owner, Pipeline, RefusedRecord, StoredCommit, TopicPartition, Write,
    Written,
};

/// The size of the first write. It grows while writes are quick.
const FIRST_BYTES: usize = 1 << 20;
/// After a write that took longer, the next is smaller, so that none comes near its timeout.
const SLOW_WRITE: Duration = Duration::from_secs(2);
/// Outputs whose partition is down are tried again after at most this long, all in one write.
const OUTAGE_RETRY: Duration = Duration::from_millis(500);

pub(super) struct Writes {
    mode: OutputMode,
    /// Writes without a transaction begin at least this far apart, unless one leaves outputs behind.
    linger: Duration,
    in_flight: Option<InFlight>,
    /// The size of the next write.
    bytes: usize,
    most_bytes: usize,
    /// The writes that have failed in a row.
    failures: u32,
    /// Set after a refusal. The next write then has only the other records of that write, so that
    /// new refusals cannot keep them waiting.
    only_tried: bool,
    /// When the next write without a transaction may begin.
    retry_at: Option<Instant>,
    outage_retry_at: Option<Instant>,
}

struct InFlight {
    records: Vec<SentRecord>,
    bytes: usize,
    sent_at: Instant,
    has_more: bool,
}

struct SentRecord {
    owner: Owner,
    offset: i64,
}

/// What the result of a write leads to.
#[derive(Default)]
#[must_use]
pub(super) struct WriteEnded {
    /// The records to settle as failed.
    pub(super) refused: Vec<RefusedRecord>,
    /// The result of the commit that the write has carried, if it was a transaction.
    pub(super) committed: Option<Result<(), CommitError>>,
}

impl Writes {
    pub(super) fn new(mode: OutputMode, linger: Duration, most_bytes: usize) -> Self {
        Self {
            mode,
            linger,
            in_flight: None,
            bytes: FIRST_BYTES.min(most_bytes),
            most_bytes,
            failures: 0,
            only_tried: false,
            retry_at: None,
            outage_retry_at: None,
        }
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.retry_at
    }

    /// An ownership's records for the next write. At the user's request, that may have any size.
    pub(super) fn select(
        &self,
        owner: Owner,
        is_requested: bool,
        pipeline: &Pipeline,
    ) -> Selection {
        let bytes = if is_requested && !self.only_tried { usize::MAX } else { self.bytes };
        pipeline.outputs().select(owner, bytes, self.only_tried)
    }

    /// Begins a write without a transaction, if one is due.
    #[must_use]
    pub(super) fn plan(
        &mut self,
        assigned: &AssignedPartitions,
        pipeline: &Pipeline,
        now: Instant,
    ) -> Option<Action> {
        self.retry_at.take_if(|at| *at <= now);
        let owners = assigned.values().filter_map(AssignedPartition::kept_owner);
        let must_wait = self.in_flight.is_some() || self.retry_at.is_some();
        if self.mode == OutputMode::ExactlyOnce
            || must_wait
            || !pipeline.outputs().is_write_due(owners.clone())
        {
            return None;
        }
        let select = |owner| (owner, self.select(owner, false, pipeline));
        let write =
            self.send(&Vec::from_iter(owners.clone().map(select)), Vec::new(), pipeline, now);
        // Outputs that came after the selection wake nobody, if they are fewer than those held back.
        if write.is_none() && pipeline.outputs().is_write_due(owners) {
            pipeline.request_wakeup();
        }
        write
    }

    /// Sends the selected records' outputs and the commits, unless there are neither.
    #[must_use]
    pub(super) fn send(
        &mut self,
        selections: &[(Owner, Selection)],
        commits: Vec<(TopicPartition, StoredCommit)>,
        pipeline: &Pipeline,
        now: Instant,
    ) -> Option<Action> {
        let has_more = selections.iter().any(|(_, selection)| selection.has_more);
        let mut write = InFlight { records: Vec::new(), bytes: 0, sent_at: now, has_more };
        let mut outputs = Vec::new();
        for (owner, selection) in selections {
            let add = |offset, taken, bytes| {
                write.records.push(SentRecord { owner: *owner, offset });
                write.bytes += bytes;
                outputs.push(taken);
            };
            pipeline.change(*owner, |partition| partition.take_outputs(selection, add));
        }
        let is_sent = !outputs.is_empty() || !commits.is_empty();
        pipeline.outputs().write_planned(is_sent);
        self.only_tried = false;
        is_sent.then(|| {
            self.in_flight = Some(write);
            Action::Write(Write { outputs, commits })
        })
    }

    pub(super) fn written(
        &mut self,
        written: Written,
        pipeline: &Pipeline,
        now: Instant,
    ) -> WriteEnded {
        let Written { deliveries, result } = written;
        let Some(write) = self.in_flight.take() else { return WriteEnded::default() };
        let is_transaction = self.mode == OutputMode::ExactlyOnce;
        self.only_tried = result == Err(CommitError::OutputRefused);
        // A partition that is down says nothing about the size.
        if !self.only_tried || !deliveries.iter().any(|it| matches!(it, Delivery::Waiting(_))) {
            self.resize(&write, &result, now);
        }
        self.retry_at = match result {
            _ if is_transaction || self.only_tried => None,
            Err(_) => Some(now + RETRY.delay(self.failures, 0.0)),
            Ok(()) => Some(write.sent_at + self.linger).filter(|&at| at > now && !write.has_more),
        };
        self.outage_retry_at.take_if(|at| *at <= now);
        let outage_retry_at = *self.outage_retry_at.get_or_insert(now + OUTAGE_RETRY);
        pipeline.outputs().write_ended();

        let is_aborted = is_transaction && result.is_err();
        let mut deliveries = deliveries.iter().map(|delivery| match delivery {
            Delivery::Acknowledged if is_aborted => &Delivery::Failed,
            other => other,
        });
        let mut refused = Vec::new();
        for run in write.records.chunk_by(|a, b| a.owner == b.owner) {
            let own = Vec::from_iter(run.iter().map(|it| it.offset).zip(deliveries.by_ref()));
            let written = pipeline
                .change(run[0].owner, |it| it.outputs_written(own.into_iter(), outage_retry_at));
            refused.extend(written.into_iter().flatten());
        }
        WriteEnded { refused, committed: is_transaction.then_some(result) }
    }

    fn resize(&mut self, write: &InFlight, result: &Result<(), CommitError>, now: Instant) {
        // A checkpoint that is too long shrinks when more of its gaps close, so the write must grow.
        let may_grow = matches!(result, Ok(()) | Err(CommitError::TooLarge(_)));
        mark_if(may_grow && result.is_err(), Mark::TransactionTooLarge);
        self.failures = if may_grow { 0 } else { self.failures.saturating_add(1) };
        // A smaller write also has fewer records that can be refused.
        if self.failures > 1 || now >= write.sent_at + SLOW_WRITE {
            if !write.records.is_empty() {
                self.bytes = (write.bytes / 2).max(1);
            }
        } else if may_grow && now < write.sent_at + SLOW_WRITE / 4 {
            self.bytes = self.bytes.max(write.bytes.saturating_mul(4)).min(self.most_bytes);
        }
    }

    pub(super) fn verify(&self) {
        assert!(self.bytes > 0, "no write could take a record");
        let is_transaction = self.mode == OutputMode::ExactlyOnce;
        assert!(!is_transaction || self.retry_at.is_none(), "commits time the retry");
        let is_waiting = self.retry_at.is_some() || self.only_tried;
        assert!(!is_waiting || self.in_flight.is_none(), "a write has overtaken a retry");
    }
}
