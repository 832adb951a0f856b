//! The batch that is being filled. Its records hold their lanes, but no slot.

use std::num::NonZeroU16;
use std::time::Instant;

use crate::pipeline::ids::Owner;
use crate::pipeline::limits::BatchLimits;
use crate::pipeline::partition::Partition;
use crate::pipeline::ticket::{AttemptKind, Ticket};

/// First attempts and retries go in separate batches, so that a failing batch spoils no new records.
#[derive(Default)]
pub(super) struct OpenBatch {
    tickets: Vec<Ticket>,
    kind: AttemptKind,
    /// The least limit of its records whose batches were halved.
    limit: Option<NonZeroU16>,
    bytes: usize,
    deadline: Option<Instant>,
    is_due: bool,
}

impl OpenBatch {
    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(super) fn len(&self) -> usize {
        self.tickets.len()
    }

    /// The kind of its attempts, unless it is empty.
    pub(super) fn kind(&self) -> Option<AttemptKind> {
        (!self.tickets.is_empty()).then_some(self.kind)
    }

    /// Whether it has a record of a batch that was halved. Those must not wait for the linger.
    pub(super) fn is_half(&self) -> bool {
        self.limit.is_some()
    }

    /// How many more records it takes.
    pub(super) fn space(&self, limits: &BatchLimits) -> usize {
        let most = self.limit.map_or(limits.records, |limit| usize::from(limit.get()));
        most.saturating_sub(self.tickets.len())
    }

    /// Ends the linger.
    pub(super) fn flush(&mut self) {
        self.is_due = !self.tickets.is_empty();
        self.deadline = None;
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.flush();
        }
    }

    /// Adds up to `most` of a partition's records. Returns whether it can take more.
    pub(super) fn fill(
        &mut self,
        partition: &mut Partition,
        kind: AttemptKind,
        most: usize,
        limits: &BatchLimits,
        now: Instant,
    ) -> bool {
        let (was_empty, mut records) = (self.tickets.is_empty(), self.tickets.len());
        self.kind = kind;
        let fits = |size: usize, own_limit: Option<NonZeroU16>| {
            let limit = self.limit.into_iter().chain(own_limit).min();
            let fits = (records == 0 || self.bytes + size <= limits.bytes)
                && limit.is_none_or(|limit| records < usize::from(limit.get()));
            if fits {
                self.limit = limit;
                self.bytes += size;
                records += 1;
            }
            fits
        };
        let all_fit = partition.fill_batch(kind, most, now, &mut self.tickets, fits);
        if was_empty && !self.tickets.is_empty() {
            self.deadline = Some(now + limits.linger);
        }
        let has_space = all_fit && self.space(limits) > 0;
        if !has_space || self.bytes >= limits.bytes {
            self.flush();
        }
        has_space
    }

    pub(super) fn take(&mut self) -> (AttemptKind, Vec<Ticket>) {
        let Self { kind, tickets, .. } = std::mem::take(self);
        (kind, tickets)
    }

    /// Gives a partition its records back.
    pub(super) fn remove(&mut self, owner: Owner, partition: &mut Partition) {
        for ticket in self.tickets.extract_if(.., |ticket| ticket.owner() == owner) {
            self.bytes -= ticket.attempt.record().size();
            partition.leave_batch(ticket);
        }
        if self.tickets.is_empty() {
            *self = Self::default();
        }
    }

    pub(super) fn verify(&self) {
        assert_eq!(self.bytes, self.tickets.iter().map(|it| it.attempt.record().size()).sum());
        assert_eq!(!self.tickets.is_empty(), self.is_due || self.deadline.is_some());
    }
}
