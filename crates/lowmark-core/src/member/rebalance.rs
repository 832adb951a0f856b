//! Taking partitions and giving them up, one change at a time.
//!
//! An assignment goes: look up, `on_assign`, answer. A revoke goes: drain, abort, `on_revoke`,
//! commit, answer. A shutdown is a revoke of everything. Every stage has a deadline.
//!
//! A [restart](super::restarts) is two changes that the group does not hear of: abort and `on_revoke`,
//! and later `on_assign`.

use std::time::{Duration, Instant};

use super::{Action, Claim, CommitError, Fault, Hook, Member, Notice};
use crate::marks::{Mark, mark};
use crate::{Owner, TopicPartition};

/// How long an assignment waits for its lookup. A partition that is found later is fetched then.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long aborted handlers get to be dropped before they are reported as blocking.
const ABORT_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    Assign,
    Revoke,
    Close,
    BeginRestart,
    EndRestart,
}

impl Change {
    fn runs_on_assign(self) -> bool {
        matches!(self, Self::Assign | Self::EndRestart)
    }

    fn takes_away(self) -> bool {
        matches!(self, Self::Revoke | Self::Close)
    }
}

/// An assignment or a revoke that has not begun.
pub(super) struct QueuedChange {
    change: Change,
    partitions: Vec<TopicPartition>,
    lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits for the lookup with this serial, if anything had to be looked up.
    Locating(Option<u64>),
    Draining,
    Aborting,
    Hook(u64, Hook),
    Committing,
    Done,
}

pub(super) struct Rebalance {
    change: Change,
    /// Sorted.
    partitions: Vec<TopicPartition>,
    /// Those for which the hook has not run.
    before_hook: Vec<TopicPartition>,
    /// The last request for a commit that it waits for. A loop of requests must not hold it up.
    last_request: u64,
    pub(super) stage: Stage,
    pub(super) deadline: Instant,
}

impl Rebalance {
    pub(super) fn changes(&self, partition: &TopicPartition) -> bool {
        self.partitions.binary_search(partition).is_ok()
    }

    pub(super) fn takes_away(&self, partition: &TopicPartition) -> bool {
        self.change.takes_away() && self.changes(partition)
    }

    fn uncommitted(&self, error: CommitError) -> Action {
        match self.change {
            Change::Close => Action::Fail(Fault::Uncommitted(error)),
            _ => Action::Notify(Notice::Uncommitted(error)),
        }
    }
}

impl Member {
    pub(super) fn assigned(&mut self, partitions: Vec<TopicPartition>) {
        self.queued.push_back(QueuedChange { change: Change::Assign, partitions, lost: false });
    }

    pub(super) fn revoked(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        if lost {
            self.lose(&partitions);
        }
        self.owners(&partitions).into_iter().for_each(|owner| self.pipeline.drain(owner));
        self.queued.push_back(QueuedChange { change: Change::Revoke, partitions, lost });
    }

    /// The group has evicted this member, so a revoke that is under way becomes a loss. The other
    /// partitions stay until the client reports them as lost, because the client assigns them again
    /// only after that report.
    pub(super) fn evicted(&mut self) {
        if let Some(Rebalance { change: Change::Revoke, partitions, .. }) = &self.rebalance {
            self.lose(&partitions.clone());
        }
    }

    pub(super) fn shut_down(&mut self, drain_by: Instant) {
        let drain_by = self.drain_by.map_or(drain_by, |earlier| earlier.min(drain_by));
        self.drain_by = Some(drain_by);
        self.pipeline.close();
        match self.rebalance.take() {
            Some(Rebalance { change: Change::Assign, partitions, .. }) => {
                self.actions.push_back(Action::CancelHook);
                self.release(&partitions);
            }
            Some(Rebalance { change: Change::EndRestart, .. }) => {
                self.actions.push_back(Action::CancelHook);
            }
            Some(rebalance) => {
                let deadline = self.within_shutdown(rebalance.stage, rebalance.deadline);
                self.rebalance = Some(Rebalance { deadline, ..rebalance });
            }
            None => {}
        }
    }

    /// Lets an assignment continue after its lookup, or makes it wait for a follow-up lookup.
    pub(super) fn lookup_done(&mut self, serial: u64, follow_up: Option<u64>, now: Instant) {
        let stage = Stage::Locating(Some(serial));
        if let Some(rebalance) = self.rebalance.as_mut().filter(|r| r.stage == stage) {
            match follow_up {
                Some(_) => rebalance.stage = Stage::Locating(follow_up),
                None => rebalance.deadline = now,
            }
        }
    }

    pub(super) fn hook_done(&mut self, serial: u64, ok: bool, now: Instant) {
        if let Some(Rebalance { stage: Stage::Hook(current, hook), .. }) = self.rebalance
            && current == serial
        {
            self.leave_hook(hook, (!ok).then_some(Fault::HookFailed(hook)), now);
        }
    }

    pub(super) fn advance_rebalance(&mut self, now: Instant) {
        while !self.closed && (self.rebalance.is_some() || self.begin_rebalance(now)) {
            let Some(rebalance) = &self.rebalance else { continue };
            let overdue = rebalance.deadline <= now;
            match rebalance.stage {
                Stage::Locating(_) if overdue => self.run_hook(now),
                Stage::Draining | Stage::Aborting if self.running() == 0 => self.run_hook(now),
                Stage::Draining if overdue => {
                    let partitions = rebalance.partitions.clone();
                    self.notify(Notice::DrainTimedOut(self.running()));
                    self.abort(&partitions);
                    self.enter(Stage::Aborting, now + ABORT_GRACE);
                }
                Stage::Aborting if overdue => {
                    mark(Mark::HandlerBlocks);
                    self.notify(Notice::Blocked(self.running()));
                    self.run_hook(now);
                }
                Stage::Hook(_, hook) if overdue => {
                    self.actions.push_back(Action::CancelHook);
                    self.leave_hook(hook, Some(Fault::HookTimedOut(hook)), now);
                }
                Stage::Committing
                    if self.is_committed(&rebalance.partitions, rebalance.last_request) =>
                {
                    self.enter(Stage::Done, now);
                }
                Stage::Committing if overdue => {
                    self.actions.push_back(rebalance.uncommitted(self.commits.last_error()));
                    self.enter(Stage::Done, now);
                }
                Stage::Done => {
                    self.end_rebalance();
                    self.retry_unsent(now);
                }
                _ => return,
            }
        }
    }

    pub(super) fn abort(&mut self, partitions: &[TopicPartition]) {
        self.owners(partitions).into_iter().for_each(|owner| self.pipeline.abort(owner));
        self.actions.push_back(Action::Interrupt);
    }

    /// Begins the next change, and returns whether there was one.
    fn begin_rebalance(&mut self, now: Instant) -> bool {
        // Closing the client answers the changes that a shutdown leaves in the queue.
        let next = match self.drain_by {
            Some(_) => Some(QueuedChange {
                change: Change::Close,
                partitions: self.assignment(),
                lost: false,
            }),
            None => self.queued.pop_front().or_else(|| self.next_restart()),
        };
        let Some(QueuedChange { change, mut partitions, .. }) = next else { return false };
        partitions.sort();
        let (stage, deadline) = if change == Change::Assign {
            self.release(&partitions);
            for partition in &partitions {
                self.claims.insert(partition.clone(), Claim::new());
            }
            // A loss that was reported while this assignment waited found no claims to end.
            for partition in self.queued.iter().filter(|it| it.lost).flat_map(|it| &it.partitions) {
                self.claims.entry(partition.clone()).and_modify(Claim::lose);
            }
            let serial = if partitions.is_empty() { None } else { self.locate() };
            (Stage::Locating(serial), if serial.is_some() { now + LOOKUP_TIMEOUT } else { now })
        } else if change == Change::BeginRestart {
            (Stage::Aborting, now + ABORT_GRACE)
        } else if change == Change::EndRestart {
            (Stage::Locating(None), now)
        } else {
            // A shutdown has drained everything already, except for the short batch that goes out.
            if change == Change::Revoke {
                self.owners(&partitions).into_iter().for_each(|owner| self.pipeline.drain(owner));
            }
            let is_lost = |partition| self.claims.get(partition).is_none_or(Claim::is_lost);
            if self.any_lost(&partitions) && partitions.iter().all(is_lost) {
                (Stage::Aborting, now + ABORT_GRACE)
            } else {
                (Stage::Draining, now + self.settings.drain_timeout)
            }
        };
        let deadline = self.within_shutdown(stage, deadline);
        self.rebalance = Some(Rebalance {
            change,
            before_hook: partitions.clone(),
            partitions,
            last_request: 0,
            stage,
            deadline,
        });
        true
    }

    /// Ends an ownership whose partition stays assigned. The hooks run unless none of its records has.
    pub(super) fn restart(&mut self, partition: &TopicPartition, owner: Owner, is_lost: bool) {
        self.stop_fetching(vec![owner]);
        self.pipeline.abort(owner);
        self.actions.push_back(Action::Interrupt);
        let aborted = self.pipeline.progress(owner).filter(|it| it.running > 0).map(|_| owner);
        if self.pipeline.has_started(owner) {
            self.restarts.begin(partition.clone(), aborted, is_lost);
            self.pipeline.request_wakeup();
        }
        if aborted.is_none() {
            self.pipeline.release(owner);
        }
    }

    /// A lost partition gets its `on_revoke` with the loss.
    fn next_restart(&self) -> Option<QueuedChange> {
        let is_kept = |partition: &&TopicPartition| !self.claims[*partition].is_lost();
        let is_located = |partition: &&TopicPartition| self.claims[*partition].owner().is_some();
        let ended = Vec::from_iter(self.restarts.before_revoke().filter(is_kept).cloned());
        let (change, partitions) = if ended.is_empty() {
            let located = self.restarts.before_assign().filter(is_kept).filter(is_located);
            (Change::EndRestart, located.cloned().collect())
        } else {
            (Change::BeginRestart, ended)
        };
        (!partitions.is_empty()).then_some(QueuedChange { change, partitions, lost: false })
    }

    fn run_hook(&mut self, now: Instant) {
        self.run_hook_until(now + self.settings.hook_timeout, now);
    }

    /// If only some partitions are lost, `on_revoke` runs twice: for those, and then for the others.
    fn run_hook_until(&mut self, deadline: Instant, now: Instant) {
        let Some(Rebalance { change, before_hook, .. }) = &mut self.rebalance else { return };
        let (change, restarts) = (*change, &mut self.restarts);
        let has_claims = before_hook.iter().any(|partition| self.claims.contains_key(partition));
        before_hook.retain(|partition| {
            self.claims.contains_key(partition)
                && (change.runs_on_assign() || !restarts.is_revoked(partition))
        });
        let is_lost = |partition: &TopicPartition| {
            !change.runs_on_assign()
                && (self.claims[partition].is_lost() || restarts.is_lost(partition))
        };
        let lost = before_hook.iter().any(is_lost);
        let partitions = Vec::from_iter(before_hook.extract_if(.., |it| is_lost(it) == lost));
        if partitions.is_empty() && has_claims && change.takes_away() {
            return self.begin_last_commit(now);
        } else if partitions.is_empty() {
            return self.enter(Stage::Done, now);
        }
        let hook = if change.runs_on_assign() { Hook::Assign } else { Hook::Revoke { lost } };
        for partition in partitions.iter().filter(|_| hook != Hook::Assign) {
            restarts.revoke(partition).into_iter().for_each(|owner| self.pipeline.release(owner));
        }
        let serial = self.next_serial();
        self.actions.push_back(Action::RunHook { serial, hook, partitions });
        self.enter(Stage::Hook(serial, hook), deadline);
    }

    fn leave_hook(&mut self, hook: Hook, fault: Option<Fault>, now: Instant) {
        let Some(rebalance) = &self.rebalance else { return };
        let (deadline, has_more) = (rebalance.deadline, !rebalance.before_hook.is_empty());
        if hook == Hook::Assign || fault.is_some() {
            self.enter(Stage::Done, now);
        } else if has_more {
            self.run_hook_until(deadline, now);
        } else if rebalance.change.takes_away() {
            self.begin_last_commit(now);
        } else {
            self.enter(Stage::Done, now);
        }
        if let Some(fault) = fault {
            self.fail(fault, now);
        }
    }

    fn begin_last_commit(&mut self, now: Instant) {
        if let Some(rebalance) = &mut self.rebalance {
            rebalance.last_request = self.commits.last_request;
        }
        self.enter(Stage::Committing, now + self.settings.close_timeout);
    }

    fn end_rebalance(&mut self) {
        let Some(Rebalance { change, partitions, .. }) = self.rebalance.take() else { return };
        if change == Change::Assign {
            self.joined = true;
            self.actions.push_back(Action::Assign(partitions.clone()));
            return self.start_fetching(&partitions);
        }
        if change == Change::EndRestart {
            mark(Mark::Restarted);
            partitions.iter().for_each(|partition| self.end_restart(partition));
            return self.start_fetching(&partitions);
        }
        if change == Change::BeginRestart {
            return;
        }
        self.release(&partitions);
        self.closed = change == Change::Close;
        self.actions.push_back(match self.drain_by.filter(|_| self.closed) {
            Some(drain_by) => Action::Close(drain_by + self.settings.close_timeout),
            None => Action::Unassign(partitions),
        });
    }

    fn enter(&mut self, stage: Stage, deadline: Instant) {
        let deadline = self.within_shutdown(stage, deadline);
        if let Some(rebalance) = &mut self.rebalance {
            (rebalance.stage, rebalance.deadline) = (stage, deadline);
        }
    }

    /// In a shutdown, limits a stage's deadline to its share of the close timeout, so that a slow
    /// stage leaves time for the later ones.
    fn within_shutdown(&self, stage: Stage, deadline: Instant) -> Instant {
        let Some(drain_by) = self.drain_by else { return deadline };
        let tenths = match stage {
            Stage::Locating(_) | Stage::Draining => 0,
            Stage::Aborting => 1,
            Stage::Hook(..) => 5,
            Stage::Committing | Stage::Done => 9,
        };
        deadline.min(drain_by + self.settings.close_timeout / 10 * tenths)
    }

    fn lose(&mut self, partitions: &[TopicPartition]) {
        self.abort(partitions);
        self.report_uncommitted(partitions, CommitError::lost());
        for partition in partitions {
            self.claims.entry(partition.clone()).and_modify(Claim::lose);
        }
    }

    /// These ownerships end at once. If `on_revoke` was told that a commit follows, the user must
    /// hear that none does.
    pub(super) fn report_uncommitted(&mut self, partitions: &[TopicPartition], why: CommitError) {
        if let Some(rebalance) = self.rebalance.as_ref().filter(|it| it.change.takes_away())
            && let Stage::Hook(_, Hook::Revoke { lost: false }) | Stage::Committing =
                rebalance.stage
            && partitions.iter().any(|p| rebalance.changes(p) && self.has_uncommitted(p))
        {
            self.actions.push_back(rebalance.uncommitted(why));
        }
    }

    /// Whether a revoke or a shutdown has begun to take a partition away.
    pub(super) fn is_leaving(&self, partition: &TopicPartition) -> bool {
        self.pipeline.is_closed()
            || self.rebalance.as_ref().is_some_and(|it| it.takes_away(partition))
    }

    fn release(&mut self, partitions: &[TopicPartition]) {
        partitions.iter().for_each(|partition| self.abandon_seek(partition));
        partitions.iter().for_each(|partition| self.end_restart(partition));
        let owners =
            Vec::from_iter(partitions.iter().filter_map(|p| self.claims.remove(p)?.owner()));
        self.stop_fetching(owners.clone());
        owners.into_iter().for_each(|owner| self.pipeline.release(owner));
    }

    fn end_restart(&mut self, partition: &TopicPartition) {
        self.restarts.end(partition).into_iter().for_each(|owner| self.pipeline.release(owner));
    }

    fn any_lost(&self, partitions: &[TopicPartition]) -> bool {
        partitions.iter().any(|p| self.claims.get(p).is_some_and(Claim::is_lost))
    }

    fn owners(&self, partitions: &[TopicPartition]) -> Vec<Owner> {
        partitions.iter().filter_map(|p| self.claims.get(p)?.owner()).collect()
    }

    /// The running records of the partitions that are changing.
    fn running(&self) -> usize {
        let partitions = self.rebalance.iter().flat_map(|rebalance| &rebalance.partitions);
        let owner = |it| self.restarts.aborted(it).or_else(|| self.claims.get(it)?.owner());
        partitions.filter_map(|it| self.pipeline.progress(owner(it)?)).map(|it| it.running).sum()
    }
}
