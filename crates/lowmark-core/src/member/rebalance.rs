//! The stages of taking partitions and giving them up, one change at a time.
//!
//! An assignment goes: look up, `on_assign`, answer. A revoke goes: drain, abort, `on_revoke`,
//! commit, answer. A shutdown is a revoke of everything. Every stage has a deadline.
//!
//! A [restart](super::restarts) is two changes that the group does not hear of: abort and `on_revoke`,
//! and later `on_assign`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::messages::{Action, CommitError, Fault, Hook, Notice};
use super::partitions::AssignedPartitions;
use super::restarts::Restarts;
use super::settings::Settings;
use crate::marks::{Mark, mark};
use crate::{Pipeline, TopicPartition};

/// How long an assignment waits for its lookup. A partition that is found later is fetched then.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long aborted handlers get to be dropped before they are reported as blocking.
const ABORT_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Rebalances {
    settings: Settings,
    current: Option<Rebalance>,
    /// The assignments and revokes that wait for the current change to end.
    queued: VecDeque<QueuedChange>,
    /// The serial of the last run of a hook.
    last_hook: u64,
    has_joined: bool,
    /// Set in a shutdown: when its drain ends.
    drain_by: Option<Instant>,
    is_closed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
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

struct QueuedChange {
    change: Change,
    partitions: Vec<TopicPartition>,
    lost: bool,
}

struct Rebalance {
    change: Change,
    /// Sorted.
    partitions: Vec<TopicPartition>,
    /// Those for which the hook has not run.
    before_hook: Vec<TopicPartition>,
    stage: Stage,
    deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It waits for the lookup with this serial.
    Locating(u64),
    Draining,
    Aborting,
    /// It waits for nothing.
    BeforeHook,
    Hook(u64, Hook),
    /// It waits for no later request for a commit, so that a loop of requests cannot hold it up.
    Committing {
        last_request: u64,
    },
    Done,
}

/// The commit that a revoke or a shutdown waits for.
pub(super) struct LastCommit<'a> {
    pub(super) partitions: &'a [TopicPartition],
    /// The last of the user's requests that it must answer.
    pub(super) last_request: u64,
}

/// What the stages depend on.
pub(super) struct Facts<'a> {
    pub(super) assigned: &'a AssignedPartitions,
    pub(super) restarts: &'a Restarts,
    pub(super) pipeline: &'a Pipeline,
    /// The user's last request for a commit.
    pub(super) last_request: u64,
    /// Whether the [`LastCommit`] is acknowledged.
    pub(super) is_committed: bool,
}

/// What must happen before a change can go on.
#[must_use]
pub(super) enum RebalanceStep {
    /// Nothing: it has only entered another stage.
    Continue,
    /// Add the partitions, and look them up. `lost` were reported as lost while the assignment waited.
    Add {
        partitions: Vec<TopicPartition>,
        lost: Vec<TopicPartition>,
    },
    Drain(Vec<TopicPartition>),
    /// So many records are still running at the drain's deadline.
    Abort {
        partitions: Vec<TopicPartition>,
        running: usize,
    },
    /// So many aborted records are still running.
    ReportBlocked(usize),
    RunHook {
        serial: u64,
        hook: Hook,
        partitions: Vec<TopicPartition>,
    },
    HookFailed(Hook),
    HookTimedOut(Hook),
    LastCommitTimedOut,
    /// A shutdown has ended a change that runs `on_assign`. The partitions that it has added go.
    Cancel {
        added: Vec<TopicPartition>,
    },
    End {
        change: Change,
        partitions: Vec<TopicPartition>,
    },
}

impl Rebalances {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            settings: *settings,
            current: None,
            queued: VecDeque::new(),
            last_hook: 0,
            has_joined: false,
            drain_by: None,
            is_closed: false,
        }
    }

    pub(super) fn has_joined(&self) -> bool {
        self.has_joined
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.current.is_some()
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        self.drain_by.is_some()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// When a shutdown must have ended.
    pub(super) fn close_by(&self) -> Option<Instant> {
        Some(self.drain_by? + self.settings.close_timeout)
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        Some(self.current.as_ref()?.deadline)
    }

    fn changing(&self, partition: &TopicPartition) -> Option<&Rebalance> {
        self.current.as_ref().filter(|it| it.partitions.binary_search(partition).is_ok())
    }

    pub(super) fn changes(&self, partition: &TopicPartition) -> bool {
        self.changing(partition).is_some()
    }

    pub(super) fn takes_away(&self, partition: &TopicPartition) -> bool {
        self.changing(partition).is_some_and(|it| it.change.takes_away())
    }

    pub(super) fn is_in_hook(&self, partition: &TopicPartition) -> bool {
        self.changing(partition).is_some_and(|it| matches!(it.stage, Stage::Hook(..)))
    }

    /// Whether `on_revoke` has been told that a commit of this partition follows.
    pub(super) fn has_promised_commit(&self, partition: &TopicPartition) -> bool {
        self.changing(partition).filter(|it| it.change.takes_away()).is_some_and(|it| {
            matches!(
                it.stage,
                Stage::Hook(_, Hook::Revoke { lost: false }) | Stage::Committing { .. }
            )
        })
    }

    pub(super) fn last_commit(&self) -> Option<LastCommit<'_>> {
        let Rebalance { partitions, stage, .. } = self.current.as_ref()?;
        let Stage::Committing { last_request } = *stage else { return None };
        Some(LastCommit { partitions, last_request })
    }

    /// The partitions of a revoke that is under way.
    pub(super) fn revoking(&self) -> Option<Vec<TopicPartition>> {
        let revoke = self.current.as_ref().filter(|it| it.change == Change::Revoke)?;
        Some(revoke.partitions.clone())
    }

    /// Tells the user that the current change goes without its last commit.
    pub(super) fn uncommitted(&self, error: CommitError) -> Action {
        match self.current.as_ref().map(|it| it.change) {
            Some(Change::Close) => Action::Fail(Fault::Uncommitted(error)),
            _ => Action::Notify(Notice::Uncommitted(error)),
        }
    }

    /// An assignment that is under way marks the member as joined when it ends.
    pub(super) fn joined(&mut self) {
        self.has_joined |= self.current.is_none();
    }

    pub(super) fn queue_assignment(&mut self, partitions: Vec<TopicPartition>) {
        self.queued.push_back(QueuedChange { change: Change::Assign, partitions, lost: false });
    }

    pub(super) fn queue_revoke(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        self.queued.push_back(QueuedChange { change: Change::Revoke, partitions, lost });
    }

    pub(super) fn shut_down(&mut self, drain_by: Instant) -> RebalanceStep {
        self.drain_by = Some(self.drain_by.map_or(drain_by, |earlier| earlier.min(drain_by)));
        if let Some(cancelled) = self.current.take_if(|it| it.change.runs_on_assign()) {
            let is_new = cancelled.change == Change::Assign;
            let added = if is_new { cancelled.partitions } else { Vec::new() };
            return RebalanceStep::Cancel { added };
        }
        match self.current {
            Some(Rebalance { stage, deadline, .. }) => self.go_on(stage, deadline),
            None => RebalanceStep::Continue,
        }
    }

    /// Makes the assignment that has just begun wait for the lookup of its partitions.
    pub(super) fn await_lookup(&mut self, serial: u64, now: Instant) {
        self.enter(Stage::Locating(serial), now + LOOKUP_TIMEOUT);
    }

    /// Lets an assignment continue after its lookup, or makes it wait for a follow-up lookup.
    pub(super) fn lookup_done(&mut self, serial: u64, follow_up: Option<u64>) {
        if let Some(current) =
            self.current.as_mut().filter(|it| it.stage == Stage::Locating(serial))
        {
            current.stage = follow_up.map_or(Stage::BeforeHook, Stage::Locating);
        }
    }

    pub(super) fn hook_done(
        &mut self,
        serial: u64,
        ok: bool,
        facts: &Facts,
        now: Instant,
    ) -> RebalanceStep {
        let Some(current) = &self.current else { return RebalanceStep::Continue };
        let hook = match current.stage {
            Stage::Hook(running, hook) if running == serial => hook,
            _ => return RebalanceStep::Continue,
        };
        if !ok {
            self.enter(Stage::Done, now);
            RebalanceStep::HookFailed(hook)
        } else if !current.before_hook.is_empty() {
            self.run_hook(current.deadline, facts, now)
        } else if current.change.takes_away() {
            self.begin_last_commit(facts, now)
        } else {
            self.go_on(Stage::Done, now)
        }
    }

    /// Enters the next stage or begins the next change, unless that must wait.
    #[must_use]
    pub(super) fn advance(&mut self, facts: &Facts, now: Instant) -> Option<RebalanceStep> {
        let Some(current) = &self.current else { return self.begin(facts, now) };
        let is_overdue = current.deadline <= now;
        let running = match current.stage {
            Stage::Draining | Stage::Aborting => current.running(facts),
            _ => 0,
        };
        Some(match current.stage {
            Stage::Locating(_) if is_overdue => self.go_on(Stage::BeforeHook, now),
            // `on_revoke` must be told of that loss.
            Stage::Draining if !is_overdue && current.awaits_reload(facts) => return None,
            Stage::Draining | Stage::Aborting if running == 0 => self.go_on(Stage::BeforeHook, now),
            Stage::Draining if is_overdue => {
                let partitions = current.partitions.clone();
                self.enter(Stage::Aborting, now + ABORT_GRACE);
                RebalanceStep::Abort { partitions, running }
            }
            Stage::Aborting if is_overdue => {
                mark(Mark::HandlerBlocks);
                self.enter(Stage::BeforeHook, now);
                RebalanceStep::ReportBlocked(running)
            }
            Stage::BeforeHook => self.run_hook(now + self.settings.hook_timeout, facts, now),
            Stage::Hook(_, hook) if is_overdue => {
                self.enter(Stage::Done, now);
                RebalanceStep::HookTimedOut(hook)
            }
            Stage::Committing { .. } if facts.is_committed => self.go_on(Stage::Done, now),
            Stage::Committing { .. } if is_overdue => {
                self.enter(Stage::Done, now);
                RebalanceStep::LastCommitTimedOut
            }
            Stage::Done => {
                let Rebalance { change, partitions, .. } = self.current.take()?;
                self.has_joined |= change == Change::Assign;
                self.is_closed = change == Change::Close;
                RebalanceStep::End { change, partitions }
            }
            _ => return None,
        })
    }

    fn begin(&mut self, facts: &Facts, now: Instant) -> Option<RebalanceStep> {
        let (change, mut partitions) = if self.is_closed {
            return None;
        } else if self.is_shutting_down() {
            // Closing the client answers the changes that a shutdown leaves in the queue.
            (Change::Close, facts.assigned.keys().cloned().collect())
        } else if let Some(queued) = self.queued.pop_front() {
            (queued.change, queued.partitions)
        } else {
            next_restart(facts)?
        };
        partitions.sort();
        let is_all_lost = partitions.iter().any(|it| facts.assigned.is_lost(it))
            && !partitions.iter().any(|it| facts.assigned.is_kept(it));
        let (stage, wait) = match change {
            Change::Assign | Change::EndRestart => (Stage::BeforeHook, Duration::ZERO),
            Change::Revoke | Change::Close if !is_all_lost => {
                (Stage::Draining, self.settings.drain_timeout)
            }
            Change::Revoke | Change::Close | Change::BeginRestart => (Stage::Aborting, ABORT_GRACE),
        };
        self.current = Some(Rebalance {
            change,
            partitions: partitions.clone(),
            before_hook: partitions.clone(),
            stage,
            deadline: self.within_shutdown(stage, now + wait),
        });
        Some(match change {
            Change::Assign => {
                let losses = self.queued.iter().filter(|queued| queued.lost);
                let lost = losses.flat_map(|loss| loss.partitions.clone()).collect();
                RebalanceStep::Add { partitions, lost }
            }
            Change::Revoke => RebalanceStep::Drain(partitions),
            // A shutdown has drained everything already, except for the short batch that goes out.
            Change::Close | Change::BeginRestart | Change::EndRestart => RebalanceStep::Continue,
        })
    }

    /// If only some partitions are lost, `on_revoke` runs twice: for those, and then for the others.
    fn run_hook(&mut self, deadline: Instant, facts: &Facts, now: Instant) -> RebalanceStep {
        let Rebalance { change, before_hook, .. } = self.current.as_mut().expect("it is under way");
        let Facts { assigned, restarts, .. } = facts;
        let is_assign = change.runs_on_assign();
        let has_any = before_hook.iter().any(|it| assigned.contains_key(it));
        before_hook
            .retain(|it| assigned.contains_key(it) && (is_assign || !restarts.is_revoked(it)));
        let is_lost =
            |it: &TopicPartition| !is_assign && (assigned.is_lost(it) || restarts.is_lost(it));
        let lost = before_hook.iter().any(is_lost);
        let partitions = Vec::from_iter(before_hook.extract_if(.., |it| is_lost(it) == lost));
        if partitions.is_empty() && has_any && change.takes_away() {
            return self.begin_last_commit(facts, now);
        } else if partitions.is_empty() {
            return self.go_on(Stage::Done, now);
        }
        let hook = if is_assign { Hook::Assign } else { Hook::Revoke { lost } };
        self.last_hook += 1;
        self.enter(Stage::Hook(self.last_hook, hook), deadline);
        RebalanceStep::RunHook { serial: self.last_hook, hook, partitions }
    }

    fn begin_last_commit(&mut self, facts: &Facts, now: Instant) -> RebalanceStep {
        self.go_on(
            Stage::Committing { last_request: facts.last_request },
            now + self.settings.close_timeout,
        )
    }

    /// Enters a stage for which nothing must happen first.
    fn go_on(&mut self, stage: Stage, deadline: Instant) -> RebalanceStep {
        self.enter(stage, deadline);
        RebalanceStep::Continue
    }

    fn enter(&mut self, stage: Stage, deadline: Instant) {
        let deadline = self.within_shutdown(stage, deadline);
        let current = self.current.as_mut().expect("a change is under way");
        current.stage = stage;
        current.deadline = deadline;
    }

    /// In a shutdown, limits a stage's deadline to its share of the close timeout, so that a slow
    /// stage leaves time for the later ones.
    fn within_shutdown(&self, stage: Stage, deadline: Instant) -> Instant {
        let Some(drain_by) = self.drain_by else { return deadline };
        let tenths = match stage {
            Stage::Locating(_) | Stage::Draining | Stage::BeforeHook => 0,
            Stage::Aborting => 1,
            Stage::Hook(..) => 5,
            Stage::Committing { .. } | Stage::Done => 9,
        };
        deadline.min(drain_by + self.settings.close_timeout / 10 * tenths)
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions) {
        if self.is_closed {
            assert!(self.current.is_none() && assigned.is_empty(), "it has closed");
        }
        let Some(current) = &self.current else { return };
        let Rebalance { change, stage, deadline, .. } = *current;
        assert!(current.partitions.is_sorted());
        assert!(current.before_hook.iter().all(|partition| self.changes(partition)));
        assert_eq!(deadline, self.within_shutdown(stage, deadline), "it outlasts the shutdown");
        assert!(!change.runs_on_assign() || !self.is_shutting_down(), "on_assign in a shutdown");
        let is_possible = match stage {
            Stage::Locating(_) => change == Change::Assign,
            Stage::Draining | Stage::Committing { .. } => change.takes_away(),
            Stage::Aborting => !change.runs_on_assign(),
            Stage::Hook(_, hook) => (hook == Hook::Assign) == change.runs_on_assign(),
            Stage::BeforeHook | Stage::Done => true,
        };
        assert!(is_possible, "{change:?} has no stage {stage:?}");
        if change.runs_on_assign() {
            let is_read = current.partitions.iter().any(|it| assigned[it].is_fetching());
            assert!(!is_read, "a partition is read before its on_assign has ended");
        }
    }
}

impl Rebalance {
    /// The running records of its partitions.
    fn running(&self, facts: &Facts) -> usize {
        let owner = |it| facts.restarts.aborted(it).or_else(|| facts.assigned.owner(it));
        let progress = self.partitions.iter().filter_map(|it| facts.pipeline.progress(owner(it)?));
        progress.map(|progress| progress.running).sum()
    }

    /// Whether a worker has aborted an ownership, and its [`Event::Reload`](super::Event) is on the way.
    fn awaits_reload(&self, facts: &Facts) -> bool {
        let mut owners =
            self.partitions.iter().filter_map(|it| facts.assigned.get(it)?.kept_owner());
        owners.any(|owner| facts.pipeline.read(owner, |it| it.is_aborted()) == Some(true))
    }
}

/// A lost partition gets its `on_revoke` with the loss.
fn next_restart(facts: &Facts) -> Option<(Change, Vec<TopicPartition>)> {
    let is_kept = |partition: &&TopicPartition| facts.assigned.is_kept(partition);
    let ended = Vec::from_iter(facts.restarts.before_revoke().filter(is_kept).cloned());
    if !ended.is_empty() {
        return Some((Change::BeginRestart, ended));
    }
    let kept = facts.restarts.before_assign().filter(is_kept);
    let located = Vec::from_iter(kept.filter(|it| facts.assigned.owner(it).is_some()).cloned());
    (!located.is_empty()).then_some((Change::EndRestart, located))
}
