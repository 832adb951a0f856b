//! Which outputs go in which write, and what its result leads to.
//!
//! At least once, a write begins whenever outputs wait, and commits follow by themselves. Exactly once,
//! each commit is a transaction, and takes the outputs of the records that it claims.

use std::time::{Duration, Instant};

use super::commits::RETRY;
use super::{Action, AssignedPartition, Commit, CommitError, Member};
use crate::marks::{Mark, mark, mark_if};
use crate::pipeline::Selection;
use crate::{Delivery, OutputMode, Owner, Position, StoredCommit, TopicPartition, Write, Written};

/// The size of the first write. It grows while writes are quick.
const FIRST_BYTES: usize = 1 << 20;
/// After a write that took longer, the next is smaller, so that none comes near its timeout.
const SLOW_WRITE: Duration = Duration::from_secs(2);

pub(super) struct Writes {
    mode: OutputMode,
    in_flight: Option<WriteInFlight>,
    /// The size of the next write, and the most that this may become.
    bytes: usize,
    most_bytes: usize,
    /// The writes that have failed in a row.
    failures: u32,
    /// Set after a refusal. The next write then has only the other records of that write, so that
    /// new refusals cannot keep them waiting.
    only_tried: bool,
    /// When a write without a transaction may follow a failed one.
    retry_at: Option<Instant>,
}

struct WriteInFlight {
    records: Vec<(Owner, i64)>,
    bytes: usize,
    sent_at: Instant,
}

impl Writes {
    pub(super) fn timeout(&self) -> Option<Instant> {
        self.retry_at
    }

    fn note_result(&mut self, write: &WriteInFlight, may_grow: bool, now: Instant) {
        self.failures = if may_grow { 0 } else { self.failures.saturating_add(1) };
        // A smaller write also has fewer records that can be refused.
        if self.failures > 1 || now >= write.sent_at + SLOW_WRITE {
            self.bytes =
                if write.records.is_empty() { self.bytes } else { (write.bytes / 2).max(1) };
        } else if may_grow && now < write.sent_at + SLOW_WRITE / 4 {
            self.bytes = self.bytes.max(write.bytes.saturating_mul(4)).min(self.most_bytes);
        }
    }
}

impl Member {
    /// Makes every record finish through its outputs, and sets the commit interval. Call it before
    /// any event.
    pub fn use_outputs(&mut self, mode: OutputMode, commit_interval: Option<Duration>) {
        self.settings.commit_interval = commit_interval;
        let most_bytes = self.pipeline.outputs().enable(mode == OutputMode::AtLeastOnce);
        let (in_flight, failures, only_tried, retry_at) = Default::default();
        let bytes = FIRST_BYTES.min(most_bytes);
        self.writes =
            Some(Writes { mode, in_flight, bytes, most_bytes, failures, only_tried, retry_at });
    }

    /// Whether an ownership in the last transaction has ended since that was planned. The transaction
    /// must then neither begin nor commit, because the group may accept the client's generation.
    pub fn is_transaction_outdated(&self) -> bool {
        let mut commits = self.in_flight.iter().flat_map(|commit| &commit.commits);
        commits.any(|(owner, commit)| !self.assigned.holds(&commit.partition, *owner))
    }

    pub(super) fn is_transactional(&self) -> bool {
        self.writes.as_ref().is_some_and(|writes| writes.mode == OutputMode::ExactlyOnce)
    }

    /// Whether a transaction that may still be committed has this partition.
    pub(super) fn is_in_transaction(&self, partition: &TopicPartition) -> bool {
        let commits = self.in_flight.as_ref().filter(|_| self.is_transactional());
        commits.is_some_and(|it| {
            it.commits.binary_search_by_key(&partition, |it| &it.1.partition).is_ok()
        })
    }

    /// Whether the last write had a refused output, and the next has its other records.
    pub(super) fn is_retrying_write(&self) -> bool {
        self.writes.as_ref().is_some_and(|writes| writes.only_tried)
    }

    /// An ownership's records for the next write, or with `all` for a write of any size.
    pub(super) fn select(&self, owner: Owner, all: bool) -> Selection {
        self.writes.as_ref().map_or_else(Selection::default, |writes| {
            let bytes = if all { usize::MAX } else { writes.bytes };
            self.pipeline.outputs().select(owner, bytes, writes.only_tried && !all)
        })
    }

    /// Whether the partitions that a transaction may take have enough outputs to begin one.
    pub(super) fn is_transaction_due(&self) -> bool {
        let open = self
            .assigned
            .iter()
            .filter(|(name, it)| !it.is_lost() && !self.rebalances.is_in_hook(name));
        self.pipeline.outputs().is_write_due(open.filter_map(|(_, assigned)| assigned.owner()))
    }

    /// Begins a write without a transaction, if one is due.
    pub(super) fn plan_write(&mut self, now: Instant) {
        let Some(writes) = self.writes.as_mut().filter(|it| it.mode == OutputMode::AtLeastOnce)
        else {
            return;
        };
        writes.retry_at.take_if(|at| *at <= now);
        let owners =
            self.assigned.values().filter(|it| !it.is_lost()).filter_map(AssignedPartition::owner);
        let may_write = writes.in_flight.is_none() && writes.retry_at.is_none();
        if may_write && self.pipeline.outputs().is_write_due(owners.clone()) {
            let selections = Vec::from_iter(owners.map(|it| (it, self.select(it, false))));
            self.send_write(&selections, &[], now);
        }
    }

    /// Sends the selected records' outputs and the commits, unless there are neither. Returns whether
    /// records were left for another write.
    pub(super) fn send_write(
        &mut self,
        selections: &[(Owner, Selection)],
        commits: &[(Owner, Commit)],
        now: Instant,
    ) -> bool {
        let mut write = WriteInFlight { records: Vec::new(), bytes: 0, sent_at: now };
        let mut outputs = Vec::new();
        for (owner, selection) in selections {
            let add = |offset, taken, bytes| {
                write.records.push((*owner, offset));
                write.bytes += bytes;
                outputs.push(taken);
            };
            self.pipeline.change(*owner, |partition| partition.take_outputs(selection, add));
        }
        let is_sent = !outputs.is_empty() || !commits.is_empty();
        self.pipeline.outputs().write_planned(is_sent);
        let writes = self.writes.as_mut().expect("outputs are used");
        writes.only_tried = false;
        if is_sent {
            writes.in_flight = Some(write);
            let limit = self.commits.limit();
            let commits = commits.iter().map(|(_, commit)| encode_whole(commit, limit)).collect();
            self.actions.push_back(Action::Write(Write { outputs, commits }));
        }
        selections.iter().any(|(_, selection)| selection.has_more)
    }

    pub(super) fn written(&mut self, Written { deliveries, result }: Written, now: Instant) {
        let is_transaction = self.is_transactional();
        let Some(writes) = &mut self.writes else { return };
        let Some(write) = writes.in_flight.take() else { return };
        // A checkpoint that is too long shrinks when more of its gaps close, so the write must grow.
        let may_grow = matches!(result, Ok(()) | Err(CommitError::TooLarge(_)));
        mark_if(may_grow && result.is_err(), Mark::TransactionTooLarge);
        writes.note_result(&write, may_grow, now);
        if is_transaction {
            writes.only_tried = result == Err(CommitError::OutputRefused);
        } else if result.as_ref().is_err_and(|error| *error != CommitError::OutputRefused) {
            writes.retry_at = Some(now + RETRY.delay(writes.failures, 0.0));
        }
        self.pipeline.outputs().write_ended();

        let is_void =
            |delivery| is_transaction && result.is_err() && delivery == &Delivery::Acknowledged;
        let mut deliveries =
            deliveries.iter().map(|it| if is_void(it) { &Delivery::Failed } else { it });
        let mut refused = Vec::new();
        for run in write.records.chunk_by(|a, b| a.0 == b.0) {
            let own = Vec::from_iter(run.iter().map(|it| it.1).zip(deliveries.by_ref()));
            let written = self.pipeline.change(run[0].0, |it| it.outputs_written(own.into_iter()));
            refused.extend(written.into_iter().flatten());
        }
        self.actions.extend((!refused.is_empty()).then_some(Action::SettleRefused(refused)));
        if is_transaction {
            self.transaction_ended(result, now);
        }
    }

    fn transaction_ended(&mut self, result: Result<(), CommitError>, now: Instant) {
        let doubt = result.clone().err().filter(|error| matches!(error, CommitError::InDoubt(_)));
        self.destination_answered(result, now);
        if let Some(error) = doubt {
            self.reload_all(error, now);
        } else if self.assigned.values().any(AssignedPartition::wants_lookup) {
            self.locate_by(now);
        }
    }

    /// Ends every ownership, because only the group's commits can tell which records are finished.
    fn reload_all(&mut self, why: CommitError, now: Instant) {
        mark(Mark::TransactionInDoubt);
        let partitions = self.assignment();
        self.report_uncommitted(&partitions, why);
        partitions.iter().for_each(|partition| self.end_for_reload(partition, None));
        self.locate_by(now);
    }
}

/// A transaction's checkpoint is never cut. Only one that claims nothing is left out if it is too long.
fn encode_whole(commit: &Commit, limit: usize) -> (TopicPartition, StoredCommit) {
    let Commit { partition, epoch, checkpoint, .. } = commit;
    let limit = if checkpoint.finished.is_empty() { limit } else { usize::MAX };
    let position = Position { offset: checkpoint.offset, epoch: *epoch };
    (partition.clone(), StoredCommit { position, metadata: checkpoint.encode(limit).text.into() })
}
