//! One consumer's partitions: which are owned, where each starts, and what is committed.
//!
//! Each feature is a part with private fields. A part is given what it needs to read, and returns what
//! must happen next. [`Member`] only connects the parts: here, in [`owning`] and in [`reading`].

mod assigned;
mod commit_schedule;
mod commit_state;
mod commits;
mod committer;
mod end;
mod goals;
mod locate;
mod lookups;
mod messages;
mod owning;
mod partitions;
mod queries;
mod reading;
mod rebalance;
mod restarts;
mod seek_checks;
mod seeks;
mod settings;
mod start;
mod status;
mod stored;
mod writes;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::commits::Commits;
use self::committer::Committer;
use self::end::RunEnd;
use self::goals::{GoalStep, Goals};
use self::lookups::Lookups;
pub use self::messages::{
    Action, Commit, CommitError, Destination, Event, Fault, Hook, Notice, Refusal, SeekError,
    SeekTo,
};
use self::partitions::AssignedPartitions;
pub use self::queries::{
    Compaction, EndOffsets, GroupProgress, LogEnd, LogState, LookupResult, Query, Reset,
};
use self::rebalance::Rebalances;
use self::restarts::Restarts;
use self::seeks::Seeks;
pub use self::settings::{End, OutOfRange, Settings, Start};
pub use self::start::{StartFacts, TopicSet, first_new_partition};
pub use self::status::{Assignment, PartitionView, State};
use self::stored::Restorer;
use self::writes::Writes;
use crate::{Limits, Order, OutputMode, Pipeline, StoreKind, TopicId, TopicPartition, Written};

/// One member of a group. Give it every [`Event`], call [`tick`](Self::tick) at its
/// [`timeout`](Self::timeout) and when its pipeline [wakes the driver](crate::Executor), and carry out
/// what [`poll`](Self::poll) returns.
pub struct Member {
    /// The records of the owned partitions.
    pipeline: Pipeline,
    settings: Settings,
    assigned: AssignedPartitions,
    rebalances: Rebalances,
    restarts: Restarts,
    lookups: Lookups,
    restorer: Restorer,
    commits: Commits,
    /// Present if the handler has outputs.
    writes: Option<Writes>,
    goals: Goals,
    end: RunEnd,
    seeks: Seeks,
    actions: VecDeque<Action>,
}

impl Member {
    /// A member with no partitions.
    pub fn new(settings: Settings, limits: Limits) -> Self {
        Self {
            pipeline: Pipeline::new(limits),
            settings,
            assigned: AssignedPartitions::default(),
            rebalances: Rebalances::new(&settings),
            restarts: Restarts::default(),
            lookups: Lookups::new(&settings),
            restorer: Restorer::new(&limits),
            commits: Commits::new(&settings),
            writes: None,
            goals: Goals::new(settings.end.is_some()),
            end: RunEnd::new(settings.end),
            seeks: Seeks::new(&settings),
            actions: VecDeque::new(),
        }
    }

    /// Trusts what was stored for the topics with these ids, in the topics that now have their names.
    pub fn adopt_mirrors(&mut self, first_ids: Vec<TopicId>) {
        self.restorer.adopt_mirrors(first_ids);
    }

    /// Loads partitions from a store, and saves commits there before they go to Kafka.
    pub fn use_store(&mut self, kind: StoreKind) {
        self.commits.set_committer(Committer::with_store(kind));
    }

    /// Makes every record finish through its outputs, and sets the commit interval. Call it before
    /// any event.
    pub fn use_outputs(
        &mut self,
        mode: OutputMode,
        commit_interval: Option<Duration>,
        linger: Duration,
    ) {
        self.commits.schedule_mut().set_interval(commit_interval);
        self.commits.set_committer(self.commits.committer().with_outputs(mode));
        let most_bytes = self.pipeline.outputs().enable(mode == OutputMode::AtLeastOnce);
        self.writes = Some(Writes::new(mode, linger, most_bytes));
    }

    /// Takes in an event.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if self.rebalances.is_closed() {
            return;
        }
        self.pipeline.note_time(now);
        match event {
            Event::ClusterAnswered => self.goals.ask_again_now(),
            Event::Joined => self.rebalances.joined(),
            Event::Assigned(partitions) => self.rebalances.queue_assignment(partitions),
            Event::Revoked { partitions, lost } => self.revoked(partitions, lost),
            Event::Located(answers) => self.located(answers, now),
            Event::LogsDescribed(logs) => self.logs_described(logs, now),
            Event::HookDone { serial, ok } => self.hook_done(serial, ok, now),
            Event::CommitRequested(request) => self.commits.schedule_mut().request(request, false),
            Event::HookRequestedCommit(request) => {
                self.commits.schedule_mut().request(request, true)
            }
            Event::Committed(result) => self.committed(result, now),
            Event::Written(written) => self.written(written, now),
            Event::CatchUpRequested(request) => self.goals.request_catch_up(request),
            Event::CatchUpDropped(request) => self.goals.forget_catch_up(request),
            Event::Resolve(request, partition, offset, decision) => {
                let owner = self.assigned.owner(&partition);
                self.pipeline.resolve(owner, offset, decision, request);
            }
            Event::Seek(sought, to) => self.seeks.checks_mut().add(sought, to, now),
            Event::BoundsFound(serial, logs) => self.seeks.checks_mut().found(serial, logs, now),
            Event::EndsFound(found) => self.ends_found(found, now),
            Event::GroupDescribed(all) => {
                let committed_below = |found: &_| self.restorer.committed_below(found);
                self.actions.extend(self.goals.group_described(all, committed_below, now));
            }
            Event::Reload(leases) => self.reload(&leases, now),
            Event::Shutdown => self.shut_down(self.settings.drain_timeout, now),
            Event::Abandon => {
                self.abort(&self.assigned_names());
                self.shut_down(Duration::ZERO, now);
            }
        }
        self.tick(now);
    }

    /// Does what is due.
    pub fn tick(&mut self, now: Instant) {
        self.pipeline.handle_timeout(now);
        self.check_goals(now);
        self.advance_rebalance(now);
        if self.rebalances.is_closed() {
            return;
        }
        self.advance_seeks(now);
        // A seek may have begun a restart.
        self.advance_rebalance(now);
        if self.rebalances.is_closed() {
            return;
        }
        for owner in self.pipeline.intake().take_plans_due() {
            self.plan_second_fetch(owner);
        }
        if self.lookups.timeout().is_some_and(|at| at <= now) {
            self.locate();
        }
        if let Some(writes) = &mut self.writes {
            self.actions.extend(writes.plan(&self.assigned, &self.pipeline, now));
        }
        self.plan_commit(now);
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        let steps =
            self.pipeline.take_resolve_steps().into_iter().filter(|_| !self.rebalances.is_closed());
        self.actions.extend(steps.map(Action::Resolve));
        self.actions.pop_front()
    }

    /// When [`tick`](Self::tick) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        let timeouts = [
            self.pipeline.timeout(),
            self.rebalances.timeout(),
            self.lookups.timeout(),
            self.commits.timeout(),
            self.writes.as_ref().and_then(Writes::timeout),
            self.goals.timeout(),
            self.seeks.timeout(),
        ];
        timeouts.into_iter().flatten().min()
    }

    /// Panics if an invariant does not hold. The simulation calls it after every step.
    pub fn verify(&self) {
        let Self { assigned, rebalances, commits, seeks, end, pipeline, .. } = self;
        assigned.iter().for_each(|(name, partition)| partition.verify(name, pipeline));
        rebalances.verify(assigned);
        self.restarts.verify(assigned);
        self.lookups
            .verify(assigned, &lookups::Facts { rebalances, commits, seeks, end, pipeline });
        commits.verify(assigned);
        self.writes.iter().for_each(Writes::verify);
        self.goals.verify();
        end.verify(assigned);
        seeks.verify(assigned);
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push_back(Action::Notify(notice));
    }

    fn fail(&mut self, fault: Fault, now: Instant) {
        self.actions.push_back(Action::Fail(fault));
        self.shut_down(self.settings.drain_timeout, now);
    }
}

/// # Goals
impl Member {
    fn check_goals(&mut self, now: Instant) {
        let facts = goals::Facts {
            assigned: &self.assigned,
            pipeline: &self.pipeline,
            end: &self.end,
            is_running: self.state() == State::Running,
            is_shutting_down: self.rebalances.is_shutting_down(),
        };
        for step in self.goals.check(facts, now) {
            match step {
                GoalStep::Act(action) => self.actions.push_back(action),
                GoalStep::CheckPosition(name) => self.check_position_at(&name, now),
                GoalStep::Commit => self.commits.schedule_mut().cut_interval_short(),
                GoalStep::ShutDown => self.shut_down(self.settings.drain_timeout, now),
                GoalStep::Fail(fault) => self.fail(fault, now),
            }
        }
    }

    fn ends_found(&mut self, found: Option<EndOffsets>, now: Instant) {
        if let Some(stops) = self.goals.ends_found(found, now) {
            self.end.set_stops(stops);
            self.lookups.ask_by(now);
        }
    }
}

/// # Commits and writes
impl Member {
    /// Whether a request still waits for a commit to be sent. A later request can then share it.
    pub fn is_request_waiting(&self, request: u64) -> bool {
        self.commits.schedule().waiting().last() == Some(&request)
    }

    /// Repeats each partition's last commit at once, because an older one may have replaced it.
    pub fn repeat_commits(&mut self, now: Instant) {
        self.commits.repeat(&mut self.assigned, now);
    }

    /// Whether an ownership in the last transaction has ended since that was planned. The transaction
    /// must then neither begin nor commit, because the group may accept the client's generation.
    pub fn is_transaction_outdated(&self) -> bool {
        self.commits.is_outdated(&self.assigned)
    }

    fn plan_commit(&mut self, now: Instant) {
        let writes = self.writes.as_mut();
        let planned =
            self.commits.plan(&self.assigned, &self.rebalances, writes, &self.pipeline, now);
        self.actions.extend(planned.actions);
        if planned.has_more {
            self.pipeline.request_wakeup();
        }
    }

    fn committed(&mut self, result: Result<(), CommitError>, now: Instant) {
        let answered = self.commits.answered(result, &mut self.assigned, now);
        if answered.is_evicted {
            self.evicted();
        }
        self.actions.extend(answered.actions);
    }

    fn written(&mut self, written: Written, now: Instant) {
        let Some(writes) = &mut self.writes else { return };
        let ended = writes.written(written, &self.pipeline, now);
        if !ended.refused.is_empty() {
            self.actions.push_back(Action::SettleRefused(ended.refused));
        }
        let Some(result) = ended.committed else { return };
        self.committed(result.clone(), now);
        if let Err(why @ CommitError::InDoubt(_)) = result {
            self.reload_all(why, now);
        } else if self.assigned.values().any(|it| it.wants_lookup() && it.owner().is_none()) {
            // Their lookups have waited for the transaction.
            self.lookups.ask_by(now);
        }
    }
}

/// # Status
impl Member {
    /// The records of its partitions. The workers and the user's controls call this, and not the member.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Notes how many finished offsets a partition's checkpoint had no room for.
    pub fn set_cut_offsets(&mut self, partition: &TopicPartition, offsets: u64) {
        if let Some(assigned) = self.assigned.get_mut(partition) {
            assigned.note_cut_offsets(offsets);
        }
    }

    /// What the member is doing. Only its driver knows when it has stopped.
    pub fn state(&self) -> State {
        if self.pipeline.is_closed() {
            State::Stopping
        } else if !self.rebalances.has_joined() {
            State::Starting
        } else if self.rebalances.is_under_way() {
            State::Rebalancing
        } else {
            State::Running
        }
    }

    /// Whether no assignment, revoke or shutdown is under way.
    pub fn is_settled(&self) -> bool {
        !self.rebalances.is_under_way() && !self.pipeline.is_closed()
    }

    /// What a lane is.
    pub fn order(&self) -> Order {
        self.pipeline.limits().order
    }

    /// The assigned partitions.
    pub fn assigned_names(&self) -> Vec<TopicPartition> {
        self.assigned.keys().cloned().collect()
    }

    /// The assigned partitions, for the status and the metrics.
    pub fn assignment(&self) -> Assignment {
        let has_commit_timer = self.commits.schedule().has_interval();
        Assignment::new(&self.assigned, self.pipeline.clone(), self.state(), has_commit_timer)
    }
}
