//! Gathering records into batches, and bisecting a batch that fails.

use std::time::{Duration, Instant};

use super::window::Place;
use super::{Owner, Pipeline, Started, Ticket, Verdict};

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

/// The batch that is being gathered. Its records hold their lanes, but no slot.
#[derive(Default)]
pub(super) struct Gathering {
    tickets: Vec<Ticket>,
    bytes: usize,
    deadline: Option<Instant>,
    due: bool,
}

impl Gathering {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.due
    }

    pub(super) fn flush(&mut self) {
        self.due = !self.tickets.is_empty();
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
}

/// Records that share a slot. They run as one part, or as several after a bisection.
pub struct Batch {
    /// The part to run now is last. Each is sorted by partition and offset.
    parts: Vec<Vec<Started>>,
}

impl Batch {
    /// The records to run now; none when the batch is done.
    pub fn part(&mut self) -> &mut [Started] {
        self.parts.last_mut().map_or(&mut [], Vec::as_mut_slice)
    }

    /// Splits the current part in two, the older half first.
    pub fn bisect(&mut self) {
        if let Some(mut older) = self.parts.pop() {
            let newer = older.split_off(older.len() / 2);
            self.parts.extend([newer, older].into_iter().filter(|part| !part.is_empty()));
        }
    }
}

impl Pipeline {
    /// Gathers what is ready. If that makes a batch, takes a slot for it.
    pub fn start_batch(&mut self, limits: &BatchLimits, now: Instant) -> Option<Batch> {
        if self.busy_slots >= self.limits.concurrency {
            return None;
        }
        self.gather(limits, now);
        if !self.gathering.due {
            return None;
        }
        let mut part = Vec::with_capacity(self.gathering.tickets.len());
        for Ticket { owner, id } in std::mem::take(&mut self.gathering).tickets {
            let partition = &mut self.partitions[owner.index as usize];
            partition.window.cell_mut(id).place = Place::Running;
            part.push(partition.started(id));
        }
        part.sort_by_cached_key(|started| (started.ticket.owner, started.attempt.record().offset));
        self.busy_slots += 1;
        Some(Batch { parts: vec![part] })
    }

    /// Settles the current part, with one verdict for each record, and moves on to the next part.
    /// Returns for each verdict whether it counted.
    pub fn settle_part(&mut self, batch: &mut Batch, verdicts: &[Verdict]) -> Vec<bool> {
        let part = batch.parts.pop().unwrap_or_default();
        assert_eq!(part.len(), verdicts.len());
        let counted = part
            .iter()
            .zip(verdicts)
            .map(|(started, &verdict)| self.settle(started.ticket, verdict))
            .collect();
        // What was taken back must leave the later parts now, before another slot can start it.
        batch.parts.retain_mut(|part| {
            part.retain(|&Started { ticket, .. }| {
                self.get(ticket.owner)
                    .is_some_and(|p| p.window.cell(ticket.id).place == Place::Running)
            });
            !part.is_empty()
        });
        counted
    }

    fn gather(&mut self, limits: &BatchLimits, now: Instant) {
        let mut follower = None;
        while self.gathering.tickets.len() < limits.records && self.has_token() {
            let Some(ticket) = follower.or_else(|| self.take()) else { break };
            let partition = &mut self.partitions[ticket.owner.index as usize];
            let size = partition.window.record(ticket.id).size();
            if self.gathering.tickets.is_empty() {
                self.gathering.deadline = Some(now + limits.linger);
            } else if self.gathering.bytes + size > limits.bytes {
                partition.put_back(ticket.id);
                self.review(ticket.owner.index as usize);
                return self.gathering.flush();
            }
            follower = partition.window.cell(ticket.id).next.map(|id| Ticket { id, ..ticket });
            self.gathering.tickets.push(ticket);
            self.gathering.bytes += size;
            self.occupy(ticket, Place::Gathered);
        }
        if self.gathering.tickets.len() >= limits.records || self.gathering.bytes >= limits.bytes {
            self.gathering.flush();
        }
        self.gathering.handle_timeout(now);
        self.attention |= self.gathering.deadline == Some(now + limits.linger);
    }

    /// Takes an ownership's records out of the batch that is being gathered.
    pub(super) fn ungather(&mut self, owner: Owner) {
        let partition = &mut self.partitions[owner.index as usize];
        for Ticket { id, .. } in self.gathering.tickets.extract_if(.., |t| t.owner == owner) {
            self.gathering.bytes -= partition.window.record(id).size();
            partition.put_back(id);
        }
        if self.gathering.tickets.is_empty() {
            self.gathering = Gathering::default();
        }
    }
}
