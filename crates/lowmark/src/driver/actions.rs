//! Carries out what the member decides.

use std::collections::BTreeMap;
use std::time::Instant;

use lowmark_core::{
    Action, Commit, CommitError, Destination, Event, Hook, Position, ResolveStep, Write, Written,
};

use super::Driver;
use super::lookups::Question;
use super::reports::hook_name;
use crate::hooks::IN_HOOK;
use crate::problems::printable;
use crate::shared::Notification;
use crate::{Assigned, Control, Error, ErrorKind, Revoked, TopicPartition};

impl Driver<'_> {
    pub(super) fn act(&mut self, action: Action) {
        let changed = match action {
            Action::Assign(partitions) if self.takes_answer() => self.client.assign(&partitions),
            Action::Unassign(partitions) if self.takes_answer() => {
                self.client.unassign(&partitions)
            }
            Action::Assign(_) | Action::Unassign(_) => Ok(()),
            Action::Fetch(fetches) => return self.reading.fetcher().start(fetches),
            Action::StopFetching(owners) => return self.reading.fetcher().stop(&owners),
            Action::Locate(queries) => return self.locate(queries),
            Action::RunHook { serial, hook, partitions } => {
                return self.run_hook(serial, hook, partitions);
            }
            Action::CancelHook => {
                return self.hook.take().into_iter().for_each(|hook| hook.abort());
            }
            Action::Interrupt => return self.shared.interrupt(),
            Action::Commit { to, commits, limit } => match to {
                Destination::Group => return self.commit(&commits, limit),
                Destination::Store => return self.save(commits, limit),
            },
            Action::Write(write) => return self.write(write),
            Action::SettleRefused(refused) => {
                // It calls `on_failure`, which is user code.
                let settler = self.setup.settler.clone();
                let settle =
                    async move { refused.into_iter().for_each(|it| settler.settle_refused(it)) };
                return drop(self.setup.runtime.spawn(settle));
            }
            Action::Report { requests, offsets, result, is_partial } => {
                return self.reporter.report(&requests, offsets, result, is_partial);
            }
            // The lookup thread of a new client takes no question until the cluster has answered.
            Action::FindEnds(_) if self.start_by.is_some() => {
                return self.events.push(Event::EndsFound(None));
            }
            Action::DescribeGroup(_) if self.start_by.is_some() => {
                return self.events.push(Event::GroupDescribed(Vec::new()));
            }
            Action::FindBounds(serial, _) if self.start_by.is_some() => {
                return self.events.push(Event::BoundsFound(serial, BTreeMap::new()));
            }
            Action::FindBounds(serial, partitions) => {
                return self.lookups.ask(Question::Bounds(serial, partitions));
            }
            Action::ShowOpenTransaction(open) => return self.reporter.show_open_transaction(open),
            Action::FindEnds(time) => {
                return self.lookups.ask(Question::Ends(self.setup.settings.sources.clone(), time));
            }
            Action::DescribeGroup(partitions) => {
                return self.lookups.ask(Question::Progress(partitions));
            }
            Action::CaughtUp(request) => return self.shared.catch_ups.answer(request, ()),
            Action::SeekEnded(request, result) => return self.shared.seeks.answer(request, result),
            Action::Resolve(ResolveStep::Interrupt) => return self.shared.interrupt(),
            Action::Resolve(ResolveStep::GiveUp(record, decision, last_error)) => {
                self.reporter.report_resolved(&record.attempt, decision);
                return self.setup.settler.resolve(record, decision, last_error.as_deref());
            }
            Action::Resolve(ResolveStep::Supersede(record)) => {
                return self.setup.settler.supersede(record);
            }
            Action::Resolve(ResolveStep::Answer(request, resolution)) => {
                return self.shared.resolutions.answer(request, resolution);
            }
            Action::EndReached => {
                tracing::info!(target: "lowmark", group = self.shared.group, "the run has reached its end");
                self.shared.figures.lock().has_reached_end = true;
                return self.shared.notify(Notification::Stopping);
            }
            Action::Notify(notice) => return self.reporter.notify(notice),
            Action::Fail(fault) => return self.reporter.fail(fault),
            Action::Close(deadline) => return self.close_by = Some(deadline),
        };
        // A dead client refuses every call, and reports the cause as an event.
        if let Some(error) = changed.err().filter(|_| !self.client.is_dead()) {
            let message = format!("the client refuses a change of partitions: {error}");
            self.shared.fail(Error::new(ErrorKind::Client, message));
        }
    }

    fn run_hook(&mut self, serial: u64, hook: Hook, partitions: Vec<TopicPartition>) {
        let control = Control(self.shared.clone());
        let run = match hook {
            Hook::Assign => {
                self.setup.on_assign.as_ref().map(|call| call(Assigned { partitions, control }))
            }
            Hook::Revoke { lost } => self
                .setup
                .on_revoke
                .as_ref()
                .map(|call| call(Revoked { partitions, lost, control })),
        };
        let Some(run) = run else { return self.events.push(Event::HookDone { serial, ok: true }) };
        let mut answer = self.reply(Event::HookDone { serial, ok: false });
        let task = self.setup.runtime.spawn(async move {
            match IN_HOOK.scope((), run).await {
                Ok(()) => answer.event = Some(Event::HookDone { serial, ok: true }),
                Err(failure) => {
                    let message =
                        format!("{} failed: {}", hook_name(hook), printable(&failure.to_string()));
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

    fn write(&mut self, write: Write) {
        let writer = self.setup.outputs.as_ref().expect("only a member with outputs writes");
        if write.commits.is_empty() || !self.setup.settings.sources.fixed.is_empty() {
            return writer.write(write, None);
        }
        let is_current = !self.member.is_transaction_outdated();
        match self
            .membership
            .generation(&self.client.state(), Instant::now())
            .filter(|_| is_current)
        {
            Some(generation) => writer.write(write, Some(generation)),
            None => {
                let result = Err(CommitError::Other("the member is joining the group".to_owned()));
                self.events.push(Event::Written(Written { deliveries: Vec::new(), result }));
            }
        }
    }

    fn commit(&mut self, commits: &[Commit], limit: usize) {
        if !self.membership.begin_commit(&self.client.state()) {
            return;
        }
        let encoded = Vec::from_iter(commits.iter().map(|commit| commit.checkpoint.encode(limit)));
        let cut = Vec::from_iter(encoded.iter().map(|it| it.cut.then_some(it.text.as_str())));
        self.stalls.report_cuts(self.shared, self.member, commits, &cut);
        let offsets = commits.iter().zip(encoded).map(|(commit, encoded)| {
            let position = Position { offset: commit.checkpoint.offset, epoch: commit.epoch };
            (&commit.partition, position, encoded.text)
        });
        match self.client.commit(offsets) {
            Ok(()) => self.commit_sent = Some(Instant::now()),
            Err(error) => self.membership.committed(Err(error)),
        }
    }
}
