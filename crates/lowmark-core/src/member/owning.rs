//! Connects the parts that add partitions, take them away, and end their ownerships.

use std::time::{Duration, Instant};

use super::committer::FirstCommit;
use super::rebalance::{self, Change, RebalanceStep, Rebalances};
use super::seeks::{self, SeekStep, Seeks};
use super::{Action, CommitError, Fault, Hook, Member, Notice};
use crate::marks::{Mark, mark};
use crate::{Lease, Owner, StoreChange, TopicPartition};

/// # Rebalances
impl Member {
    pub(super) fn revoked(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        if lost {
            self.lose(&partitions);
        }
        self.drain(&partitions);
        self.rebalances.queue_revoke(partitions, lost);
    }

    /// The group has evicted this member, so a revoke that is under way becomes a loss. The other
    /// partitions stay until the client reports them as lost, because the client assigns them again
    /// only after that report.
    pub(super) fn evicted(&mut self) {
        if let Some(partitions) = self.rebalances.revoking() {
            self.lose(&partitions);
        }
    }

    pub(super) fn shut_down(&mut self, drain_timeout: Duration, now: Instant) {
        self.pipeline.close();
        let step = self.rebalances.shut_down(now + drain_timeout);
        self.follow_rebalance(step, now);
    }

    pub(super) fn hook_done(&mut self, serial: u64, ok: bool, now: Instant) {
        let step = self.with_rebalance_facts(|it, facts| it.hook_done(serial, ok, facts, now));
        self.follow_rebalance(step, now);
    }

    pub(super) fn advance_rebalance(&mut self, now: Instant) {
        while let Some(step) = self.with_rebalance_facts(|it, facts| it.advance(facts, now)) {
            self.follow_rebalance(step, now);
        }
    }

    fn with_rebalance_facts<T>(
        &mut self,
        call: impl FnOnce(&mut Rebalances, &rebalance::Facts) -> T,
    ) -> T {
        let last_commit = self.rebalances.last_commit();
        let facts = rebalance::Facts {
            assigned: &self.assigned,
            restarts: &self.restarts,
            pipeline: &self.pipeline,
            last_request: self.commits.schedule().last_request(),
            is_committed: last_commit
                .is_some_and(|it| self.commits.has_ended(&it, &self.assigned, &self.pipeline)),
        };
        call(&mut self.rebalances, &facts)
    }

    fn follow_rebalance(&mut self, step: RebalanceStep, now: Instant) {
        match step {
            RebalanceStep::Continue => {}
            RebalanceStep::Add { partitions, lost } => {
                self.release(&partitions);
                partitions.iter().for_each(|partition| self.assigned.add(partition.clone()));
                self.assigned.lose(&lost);
                if !partitions.is_empty()
                    && let Some(serial) = self.locate()
                {
                    self.rebalances.await_lookup(serial, now);
                }
            }
            RebalanceStep::Drain(partitions) => self.drain(&partitions),
            RebalanceStep::Abort { partitions, running } => {
                self.notify(Notice::DrainTimedOut(running));
                self.abort(&partitions);
            }
            RebalanceStep::ReportBlocked(running) => self.notify(Notice::Blocked(running)),
            RebalanceStep::RunHook { serial, hook, partitions } => {
                if hook != Hook::Assign {
                    let aborted = partitions.iter().filter_map(|it| self.restarts.revoke(it));
                    aborted.for_each(|owner| self.pipeline.release(owner));
                }
                self.actions.push_back(Action::RunHook { serial, hook, partitions });
            }
            RebalanceStep::HookFailed(hook) => self.fail(Fault::HookFailed(hook), now),
            RebalanceStep::HookTimedOut(hook) => {
                self.actions.push_back(Action::CancelHook);
                self.fail(Fault::HookTimedOut(hook), now);
            }
            RebalanceStep::LastCommitTimedOut => {
                self.actions.push_back(self.rebalances.uncommitted(self.commits.last_error()));
            }
            RebalanceStep::Cancel { added } => {
                self.actions.push_back(Action::CancelHook);
                self.release(&added);
            }
            RebalanceStep::End { change, partitions } => {
                self.end_rebalance(change, partitions);
                self.commits.retry_unsent(&self.assigned, now);
            }
        }
    }

    fn end_rebalance(&mut self, change: Change, partitions: Vec<TopicPartition>) {
        match change {
            Change::Assign => {
                self.actions.push_back(Action::Assign(partitions.clone()));
                self.start_fetching(&partitions);
            }
            Change::Revoke => {
                self.release(&partitions);
                self.actions.push_back(Action::Unassign(partitions));
            }
            Change::Close => {
                self.release(&partitions);
                self.actions.extend(self.rebalances.close_by().map(Action::Close));
            }
            Change::BeginRestart => {}
            Change::EndRestart => {
                mark(Mark::Restarted);
                self.end_restarts(&partitions);
                self.start_fetching(&partitions);
            }
        }
    }

    fn drain(&mut self, partitions: &[TopicPartition]) {
        self.assigned.owners(partitions).for_each(|owner| self.pipeline.drain(owner));
    }

    pub(super) fn abort(&mut self, partitions: &[TopicPartition]) {
        self.assigned.owners(partitions).for_each(|owner| self.pipeline.abort(owner));
        self.actions.push_back(Action::Interrupt);
    }

    fn lose(&mut self, partitions: &[TopicPartition]) {
        self.abort(partitions);
        self.report_uncommitted(partitions, CommitError::lost());
        self.assigned.lose(partitions);
    }

    /// These ownerships end at once. If `on_revoke` was told that a commit follows, the user must
    /// hear that none does.
    fn report_uncommitted(&mut self, partitions: &[TopicPartition], why: CommitError) {
        let mut promised = partitions.iter().filter(|it| self.rebalances.has_promised_commit(it));
        if promised.any(|partition| {
            self.commits.has_uncommitted(partition, &self.assigned, &self.pipeline)
        }) {
            self.actions.push_back(self.rebalances.uncommitted(why));
        }
    }

    fn release(&mut self, partitions: &[TopicPartition]) {
        for name in partitions {
            self.actions.extend(self.seeks.abandon(name, &self.assigned, self.commits.committer()));
        }
        self.end_restarts(partitions);
        let owners = Vec::from_iter(partitions.iter().filter_map(|it| self.assigned.remove(it)));
        self.stop_fetching(&owners);
        owners.into_iter().for_each(|owner| self.pipeline.release(owner));
    }
}

/// # Restarts
impl Member {
    /// Ends the ownerships with these leases at once, and loads their partitions again.
    pub(super) fn reload(&mut self, leases: &[Lease], now: Instant) {
        for name in self.assigned_names() {
            let partition = &mut self.assigned[&name];
            if partition.lease().is_some_and(|lease| leases.contains(&lease)) {
                mark(Mark::Reloaded);
                let delay = partition.count_reload(now);
                self.locate_anew(&name, None, now + delay);
                self.notify(Notice::Reloading(name));
                self.pipeline.request_wakeup();
            }
        }
    }

    /// Ends every ownership, because only the group's commits can tell which records are finished.
    pub(super) fn reload_all(&mut self, why: CommitError, now: Instant) {
        mark(Mark::TransactionInDoubt);
        let partitions = self.assigned_names();
        self.report_uncommitted(&partitions, why);
        partitions.iter().for_each(|name| self.locate_anew(name, None, now));
    }

    /// Ends a partition's ownership at once. A lookup then makes the store's change, if there is one, and
    /// finds the next start.
    pub(super) fn locate_anew(
        &mut self,
        name: &TopicPartition,
        change: Option<StoreChange>,
        at: Instant,
    ) {
        if let Some(owner) = self.assigned[name].end_ownership(change) {
            self.restart(name, owner, true);
        }
        self.lookups.ask_by(at);
    }

    /// Ends an ownership whose partition stays assigned. The hooks run unless none of its records has.
    /// `is_lost` says whether some of its work is not committed.
    pub(super) fn restart(&mut self, partition: &TopicPartition, owner: Owner, is_lost: bool) {
        self.stop_fetching(&[owner]);
        self.pipeline.abort(owner);
        self.actions.push_back(Action::Interrupt);
        let aborted = self.pipeline.progress(owner).filter(|it| it.running > 0).map(|_| owner);
        if self.pipeline.read(owner, |it| it.has_started()) == Some(true) {
            self.restarts.begin(partition.clone(), aborted, is_lost);
            self.pipeline.request_wakeup();
        }
        if aborted.is_none() {
            self.pipeline.release(owner);
        }
    }

    fn end_restarts(&mut self, partitions: &[TopicPartition]) {
        let aborted = partitions.iter().filter_map(|partition| self.restarts.end(partition));
        aborted.for_each(|owner| self.pipeline.release(owner));
    }
}

/// # Seeks
impl Member {
    pub(super) fn advance_seeks(&mut self, now: Instant) {
        while let Some(steps) = self.with_seek_facts(|seeks, facts| seeks.begin_next(facts, now)) {
            steps.into_iter().for_each(|step| self.follow_seek(step, now));
        }
        for name in self.seeks.partitions() {
            while let Some(step) = self.with_seek_facts(|it, facts| it.advance(&name, facts, now)) {
                self.follow_seek(step, now);
            }
        }
    }

    fn with_seek_facts<T>(&mut self, call: impl FnOnce(&mut Seeks, &seeks::Facts) -> T) -> T {
        let Self { seeks, assigned, rebalances, commits, pipeline, .. } = self;
        call(seeks, &seeks::Facts { assigned, rebalances, commits, pipeline })
    }

    fn follow_seek(&mut self, step: SeekStep, now: Instant) {
        match step {
            SeekStep::Act(action) => self.actions.push_back(action),
            SeekStep::Drain(owner) => self.pipeline.drain(owner),
            SeekStep::Fetch(partition) => self.start_fetching(&[partition]),
            SeekStep::Save { partition: name, is_drained } => {
                if !is_drained {
                    self.abort(std::slice::from_ref(&name));
                }
                let partition = &mut self.assigned[&name];
                self.commits.note_progress(&name, partition, FirstCommit::Now, &self.pipeline, now);
            }
            SeekStep::Move { partition, is_lost } => {
                let change = self.assigned[&partition].store_change().cloned();
                if let Some(owner) = self.assigned[&partition].end_ownership(change) {
                    self.restart(&partition, owner, is_lost);
                }
                self.lookups.ask_by(now);
            }
        }
    }
}
