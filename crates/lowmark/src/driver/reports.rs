//! Turns the member's commit results, notices and faults into logs, metrics and errors.

use std::time::Instant;

use lowmark_core::{
    Attempt, CommitError, Decision, Fault, Hook, LaneFault, Notice, Reset, Unusable,
};

use super::DriverSetup;
use crate::metrics::Count;
use crate::problems::Source;
use crate::shared::{Notification, Shared};
use crate::{Committed, Error, ErrorKind, TopicPartition};

pub(super) struct Reporter<'a> {
    shared: &'a Shared,
    setup: &'a DriverSetup,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(shared: &'a Shared, setup: &'a DriverSetup) -> Self {
        Self { shared, setup }
    }

    pub(super) fn fail(&self, fault: Fault) {
        self.shared.fail(explain(fault, self.cost_of_lost_commit()));
    }

    pub(super) fn report(
        &self,
        requests: &[u64],
        offsets: Vec<(TopicPartition, i64)>,
        result: Result<(), CommitError>,
        is_partial: bool,
    ) {
        let shared = self.shared;
        let result = match result {
            Ok(()) => Ok(Committed { offsets: offsets.into_iter().collect() }),
            Err(error) => Err(Error::new(ErrorKind::Commit, format!("a commit failed: {error}"))),
        };
        let acknowledged = result.as_ref().is_ok_and(|commit| !commit.offsets.is_empty());
        shared.meters.count(Count::Commits, acknowledged.into());
        shared.meters.count(Count::CommitFailures, result.is_err().into());
        match &result {
            Ok(_) if is_partial => {}
            Ok(_) => shared.problems.clear(Source::Commit),
            Err(error) => shared.problems.set(Source::Commit, error.to_string()),
        }
        if acknowledged {
            let mut figures = shared.figures.lock();
            figures.last_commit = Some(Instant::now());
            figures.last_contact = figures.last_commit;
        }
        shared.notify(Notification::Commit(result.clone()));
        requests.iter().for_each(|&request| shared.commits.answer(request, &result));
    }

    pub(super) fn report_resolved(&self, record: &Attempt, decision: Decision) {
        self.shared.meters.count(Count::Resolved, 1);
        tracing::warn!(
            target: "lowmark",
            group = self.shared.group,
            topic = record.partition().topic(),
            partition = record.partition().partition(),
            offset = record.offset(),
            "at an operator's request, a record {}",
            if decision == Decision::Skip { "is skipped" } else { "goes to the dead-letter topic" },
        );
    }

    pub(super) fn show_open_transaction(&self, open: Option<(TopicPartition, i64)>) {
        match open {
            None => self.shared.problems.clear(Source::Goal),
            Some((partition, offset)) => self.shared.problems.set(
                Source::Goal,
                format!(
                    "the end of {partition} lies behind an open transaction at offset {offset}: waiting \
                     until its producer ends it, or the broker aborts it"
                ),
            ),
        }
    }

    fn cost_of_lost_commit(&self) -> &'static str {
        match &self.setup.store {
            Some(store) if store.has_leases() => "lag tools see old offsets",
            Some(_) => "some records may run again",
            None => "some records will run again",
        }
    }

    /// The end of a warning about records that run again.
    fn output_repeat(&self, runs_again: bool) -> &'static str {
        if runs_again && self.setup.outputs.is_some() {
            "; outputs may be written a second time"
        } else {
            ""
        }
    }

    pub(super) fn notify(&self, notice: Notice) {
        let text = match notice {
            Notice::Reset(partition, reset) => {
                self.shared.meters.count(Count::Resets, 1);
                let lost = match reset {
                    Reset::Expired { from, to } => to.abs_diff(from),
                    Reset::Compacted { records, .. } => records,
                    Reset::Truncated { .. } | Reset::Recreated { .. } => 0,
                };
                self.shared.meters.count(Count::LostRecords, lost);
                format!("{partition}: {reset}{}", self.output_repeat(lost == 0))
            }
            Notice::CheckpointIgnored(partition, why) => {
                let repeat = self.output_repeat(why != Unusable::Foreign);
                format!("{partition}: the commit's metadata is ignored, because {why}{repeat}")
            }
            Notice::CheckpointDisproved(partition) => {
                let repeat = self.output_repeat(true);
                format!("{partition} was cut under its checkpoint, whose rest is ignored{repeat}")
            }
            Notice::Reloading(partition) => format!(
                "{partition} is loaded from the store again, after a rewind, a claim by another \
                 consumer, or a transaction whose result is unknown"
            ),
            Notice::DrainTimedOut(records) => {
                format!(
                    "{records} records did not finish within the drain timeout, and are aborted"
                )
            }
            Notice::Blocked(records) => format!(
                "{records} aborted records are still running: a handler blocks its thread, and may \
                 overlap with the partition's next owner"
            ),
            Notice::Uncommitted(error) => {
                let text = format!(
                    "revoked partitions go without their last commit, so {}: {error}",
                    self.cost_of_lost_commit()
                );
                self.shared.meters.count(Count::CommitFailures, 1);
                self.shared.notify(Notification::Commit(Err(Error::new(ErrorKind::Commit, &text))));
                text
            }
        };
        tracing::warn!(target: "lowmark", group = self.shared.group, "{text}");
    }
}

pub(super) fn hook_name(hook: Hook) -> &'static str {
    if hook == Hook::Assign { "on_assign" } else { "on_revoke" }
}

fn explain(fault: Fault, cost_of_lost_commit: &str) -> Error {
    match fault {
        Fault::OutOfRange(partition, reset) => {
            let message = format!("{partition}: {reset}");
            Error::about(ErrorKind::OutOfRange, Some(partition), None, None, message)
        }
        Fault::MirrorBehind(partition, end, needed) => {
            let message = format!(
                "the mirror {partition} ends at offset {end}, and the group has come as far as {needed}"
            );
            Error::about(ErrorKind::OutOfRange, Some(partition), None, None, message)
        }
        Fault::CheckpointNeeded(partition, why) => {
            let message = format!(
                "{partition}: the commit's checkpoint cannot be used, because {why}, and outputs would be \
                 written twice without it. Run the release, the order and the lane_by that wrote it until the lag is 0. \
                 To accept the repeat, reset the group's offsets to their present values"
            );
            Error::about(ErrorKind::Output, Some(partition), None, None, message)
        }
        Fault::StoredUnderOtherLanes(partition) => {
            let message = format!(
                "{partition}: the store describes stuck lanes of another lane_by, so records would be applied \
                 twice. Run with that one until the lag is 0"
            );
            Error::about(ErrorKind::Store, Some(partition), None, None, message)
        }
        Fault::Lanes(partition, why) => {
            let (offset, what) = match why {
                LaneFault::KeepsPanicking(records, offset) => (
                    offset,
                    format!("has panicked for {records} records in a row, up to offset {offset}"),
                ),
                LaneFault::PanickedLater(offset) => (
                    offset,
                    format!(
                        "has panicked for offset {offset}, which had a lane when it was first read"
                    ),
                ),
                LaneFault::Changed(records, offset) => (
                    offset,
                    format!(
                        "did not give {records} parked records their lane when they were read again, so they \
                         have not run. They are at offset {offset} or later. (If the topic is \
                         compacted, let the consumer describe its configs.)"
                    ),
                ),
            };
            let message = format!("{partition}: lane_by {what}");
            Error::about(ErrorKind::Handler, Some(partition), Some(offset), None, message)
        }
        Fault::Unreadable(partition, why) => {
            let message =
                format!("{partition} has records before the end that cannot be read: {why}");
            Error::about(ErrorKind::Unreadable, Some(partition), None, None, message)
        }
        Fault::HookFailed(hook) => {
            Error::new(ErrorKind::Hook, format!("{} did not complete", hook_name(hook)))
        }
        Fault::HookTimedOut(hook) => {
            Error::new(ErrorKind::Hook, format!("{} missed its deadline", hook_name(hook)))
        }
        Fault::Uncommitted(error) => Error::new(
            ErrorKind::Commit,
            format!("the last commit failed, so {cost_of_lost_commit}: {error}"),
        ),
    }
}
