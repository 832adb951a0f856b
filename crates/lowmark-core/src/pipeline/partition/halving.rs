//! Which batches are halved, though their records are retried, and what their records remember of that.

use std::num::NonZeroU16;

use super::rules::Rules;
use super::run_queue::RunQueue;
use crate::pipeline::ticket::Ticket;

/// A batch that fails as a whole is halved from this failure on.
const HALVE_AFTER_FAILURES: u32 = 3;

/// A partition as the settling of a failed batch sees it. `successes` is the scheduler's count.
pub(in crate::pipeline) struct Halving<'a> {
    pub(super) queue: &'a mut RunQueue,
    pub(super) rules: &'a Rules,
}

impl Halving<'_> {
    /// Whether a batch seems to fail for one of these records: it has failed several times, and something
    /// else has succeeded since the last time. There may be nothing else to run, so the batch with the oldest
    /// record needs no such success. In an outage that adds a few batches for each partition, and not one
    /// for each record.
    pub(in crate::pipeline) fn keeps_failing(self, tickets: &[Ticket], successes: u8) -> bool {
        let (window, oldest) = (&self.queue.window, self.queue.window.oldest());
        tickets.iter().any(|&Ticket { id, .. }| {
            let first = self.rules.superseded_by(id).first().unwrap_or(&id);
            window.cell(id).failures >= HALVE_AFTER_FAILURES - 1
                && (window.cell(id).successes_seen != successes || oldest == Some(*first))
        })
    }

    /// Notes that these records' batch has failed. With a `limit`, their later batches are smaller.
    pub(in crate::pipeline) fn note_failure(
        self,
        tickets: &[Ticket],
        limit: Option<NonZeroU16>,
        successes: u8,
    ) {
        for ticket in tickets {
            let cell = self.queue.window.cell_mut(ticket.id);
            cell.batch_limit = limit.or(cell.batch_limit);
            cell.successes_seen = successes;
        }
    }
}
