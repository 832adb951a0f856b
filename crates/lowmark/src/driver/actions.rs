//! Carries out what the member decides.

use std::time::Instant;

use lowmark_core::{
    Action, Commit, CommitError, Event, Fault, Fetch, Hook, Notice, Position, Reset,
};

use super::Driver;
use crate::metrics::Count;
use crate::problems::{Source, printable};
use crate::shared::Note;
use crate::{Assigned, Committed, Control, Error, ErrorKind, Revoked, TopicPartition};

impl Driver<'_> {
    pub(super) fn act(&mut self, action: Action) {
        let changed = match action {
            Action::Assign(fetches) => self.consumer.assign(&fetches),
            Action::Unassign(partitions) => self.consumer.unassign(&partitions),
            Action::Refetch(fetches) => self.refetch(fetches),
            Action::Locate(queries) => return self.locate(queries),
            Action::RunHook { serial, hook, partitions } => {
                return self.run_hook(serial, hook, partitions);
            }
            Action::CancelHook => {
                return self.hook.take().into_iter().for_each(|hook| hook.abort());
            }
            Action::Interrupt => return self.shared.interrupt(),
            Action::Save { commits, limit } => return self.save(commits, limit),
            Action::Commit { commits, limit } => return self.commit(&commits, limit),
            Action::Report { requests, offsets, result } => {
                return self.report(&requests, offsets, result);
            }
            Action::Notify(notice) => return self.notify(notice),
            Action::Fail(fault) => {
                return self.shared.fail(explain(fault, self.cost_of_lost_commit()));
            }
            Action::Close(deadline) => return self.close_by = Some(deadline),
        };
        // A dead client refuses everything, and says why through its queue.
        if let Some(error) = changed.err().filter(|_| !self.consumer.is_dead()) {
            let message = format!("the client refuses a change of partitions: {error}");
            self.shared.fail(Error::new(ErrorKind::Client, message));
        }
    }

    /// The client would take a refetch for the answer to a rebalance, so this looks for one first.
    fn refetch(&mut self, fetches: Vec<Fetch>) -> Result<(), lowmark_kafka::Error> {
        self.listen();
        if !self.consumer.is_rebalancing() {
            return self.consumer.refetch(fetches);
        }
        let moved = fetches.into_iter().filter(|fetch| fetch.moved).map(|fetch| fetch.partition);
        self.events.push(Event::RefetchDeferred(moved.collect()));
        Ok(())
    }

    fn run_hook(&mut self, serial: u64, hook: Hook, partitions: Vec<TopicPartition>) {
        let control = Control(self.shared.clone());
        let run = match hook {
            Hook::Assign => {
                self.plan.on_assign.as_ref().map(|call| call(Assigned { partitions, control }))
            }
            Hook::Revoke { lost } => {
                self.plan.on_revoke.as_ref().map(|call| call(Revoked { partitions, lost, control }))
            }
        };
        let Some(run) = run else { return self.events.push(Event::HookDone { serial, ok: true }) };
        let mut answer = self.reply(Event::HookDone { serial, ok: false });
        let task = self.plan.runtime.spawn(async move {
            match run.await {
                Ok(()) => answer.event = Some(Event::HookDone { serial, ok: true }),
                Err(failure) => {
                    let message =
                        format!("{} failed: {}", name(hook), printable(&failure.to_string()));
                    answer.shared.fail(Error::about(
                        ErrorKind::Hook,
                        None,
                        None,
                        Some(failure),
                        message,
                    ));
                }
            }
            drop(answer);
        });
        self.hook = Some(task.abort_handle());
    }

    fn commit(&mut self, commits: &[Commit], limit: usize) {
        let meters = &self.shared.meters;
        let encoded = commits.iter().map(|Commit { partition, epoch, checkpoint, .. }| {
            let encoded = checkpoint.encode(limit);
            meters.count(Count::CutCheckpoints, encoded.cut.into());
            (partition, Position { offset: checkpoint.offset, epoch: *epoch }, encoded.text)
        });
        match self.consumer.commit(encoded) {
            Ok(()) => self.commit_sent = Some(Instant::now()),
            Err(error) => self.events.push(Event::Committed(Err(error))),
        }
    }

    fn report(
        &self,
        requests: &[u64],
        offsets: Vec<(TopicPartition, i64)>,
        result: Result<(), CommitError>,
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
            Ok(Committed { offsets }) => {
                tracing::debug!(target: "lowmark", group = shared.group, "committed {offsets:?}");
                shared.problems.clear(Source::Commit);
            }
            Err(error) => shared.problems.set(Source::Commit, error.to_string()),
        }
        let waiting: Vec<_> = shared.with(|core| {
            if acknowledged {
                core.last_commit = Some(Instant::now());
                core.last_contact = core.last_commit;
            }
            requests.iter().filter_map(|request| core.requests.remove(request)).collect()
        });
        shared.note(Note::Commit(result.clone()));
        for answer in waiting {
            // The caller may have chosen not to wait.
            let _ = answer.send(result.clone());
        }
    }

    fn cost_of_lost_commit(&self) -> &'static str {
        match &self.plan.keeper {
            Some(keeper) if keeper.has_leases() => "lag tools see old offsets",
            Some(_) => "some records may run again",
            None => "some records will run again",
        }
    }

    fn notify(&self, notice: Notice) {
        let text = match notice {
            Notice::Reset(partition, reset) => {
                self.shared.meters.count(Count::Resets, 1);
                if let Reset::Expired { from, to } = reset {
                    self.shared.meters.count(Count::LostRecords, to.abs_diff(from));
                }
                format!("{partition}: {reset}")
            }
            Notice::CheckpointIgnored(partition, why) => {
                format!("{partition}: the commit's metadata is ignored, because {why}")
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
                self.shared.note(Note::Commit(Err(Error::new(ErrorKind::Commit, &text))));
                text
            }
        };
        tracing::warn!(target: "lowmark", group = self.shared.group, "{text}");
    }
}

fn name(hook: Hook) -> &'static str {
    if hook == Hook::Assign { "on_assign" } else { "on_revoke" }
}

fn explain(fault: Fault, cost_of_lost_commit: &str) -> Error {
    match fault {
        Fault::OutOfRange(partition, reset) => {
            let message = format!("{partition}: {reset}");
            Error::about(ErrorKind::OutOfRange, Some(partition), None, None, message)
        }
        Fault::HookFailed(hook) => {
            Error::new(ErrorKind::Hook, format!("{} did not complete", name(hook)))
        }
        Fault::HookTimedOut(hook) => {
            Error::new(ErrorKind::Hook, format!("{} missed its deadline", name(hook)))
        }
        Fault::Uncommitted(error) => Error::new(
            ErrorKind::Commit,
            format!("the last commit failed, so {cost_of_lost_commit}: {error}"),
        ),
    }
}
