//! One consumer's partitions: which are owned, where each starts, and what is committed.

mod assigned;
mod catch_up;
mod commits;
mod controls;
mod destination;
mod end;
mod goals;
mod locate;
mod messages;
mod missing;
mod outputs;
mod owning;
mod partitions;
mod queries;
mod rebalance;
mod records;
mod restarts;
mod seek;
mod seek_checks;
mod settings;
mod start;
mod store;
mod stored;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::assigned::AssignedPartition;
use self::commits::Commits;
pub use self::controls::{Assignment, PartitionView, State};
use self::destination::InFlight;
use self::end::RunEnd;
use self::goals::{GoalStep, Goals};
pub use self::messages::{
    Action, Commit, CommitError, Destination, Event, Fault, Hook, Notice, Refusal, SeekError,
    SeekTo,
};
use self::outputs::Writes;
use self::partitions::AssignedPartitions;
pub use self::queries::{
    Compaction, EndOffsets, GroupProgress, LogEnd, LogState, LookupResult, Query, Reset,
};
use self::rebalance::Rebalances;
use self::restarts::Restarts;
use self::seek::{Seek, Seeks};
use self::seek_checks::SeekChecks;
pub use self::settings::{End, OutOfRange, Settings, Start};
pub use self::start::{StartFacts, TopicSet, first_new_partition};
use crate::{Limits, Owner, Pipeline, Progress, StoreKind, TopicId, TopicPartition};

/// One member of a group. Give it every [`Event`], call [`tick`](Self::tick) at its
/// [`timeout`](Self::timeout) and when its pipeline [wakes the driver](crate::Executor), and carry out
/// what [`poll`](Self::poll) returns.
pub struct Member {
    /// The records of the owned partitions.
    pipeline: Pipeline,
    settings: Settings,
    store: Option<StoreKind>,
    /// The ids of the topics whose offsets are valid in the topics that it reads.
    mirrored: Vec<TopicId>,
    assigned: AssignedPartitions,
    rebalances: Rebalances,
    restarts: Restarts,
    commits: Commits,
    in_flight: Option<InFlight>,
    /// Present if the handler has outputs.
    writes: Option<Writes>,
    goals: Goals,
    end: RunEnd,
    seek_checks: SeekChecks,
    seeks: Seeks,
    /// When the partitions that want a lookup are next looked up.
    locate_at: Option<Instant>,
    /// The last number given to a lookup.
    serial: u64,
    actions: VecDeque<Action>,
}

impl Member {
    /// A member with no partitions.
    pub fn new(settings: Settings, limits: Limits) -> Self {
        Self {
            pipeline: Pipeline::new(limits),
            settings,
            store: None,
            mirrored: Vec::new(),
            assigned: AssignedPartitions::default(),
            rebalances: Rebalances::new(&settings),
            restarts: Restarts::default(),
            commits: Commits::new(settings.checkpoint_limit),
            in_flight: None,
            writes: None,
            goals: Goals::new(settings.end.is_some()),
            end: RunEnd::new(settings.end),
            seek_checks: SeekChecks::default(),
            seeks: Seeks::new(),
            locate_at: None,
            serial: 0,
            actions: VecDeque::new(),
        }
    }

    /// Trusts what was stored for the topics with these ids, in the topics that now have their names.
    pub fn adopt_mirrors(&mut self, first_ids: Vec<TopicId>) {
        self.mirrored = first_ids;
    }

    /// Takes in an event.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if self.rebalances.is_closed() {
            return;
        }
        self.pipeline.note_time(now);
        match event {
            Event::Joined => self.rebalances.joined(),
            Event::Assigned(partitions) => self.rebalances.queue_assignment(partitions),
            Event::Revoked { partitions, lost } => self.revoked(partitions, lost),
            Event::Located(answers) => self.located(answers, now),
            Event::LogsDescribed(logs) => self.logs_described(logs, now),
            Event::HookDone { serial, ok } => self.hook_done(serial, ok, now),
            Event::CommitRequested(request) => self.commits.request(request, false),
            Event::HookRequestedCommit(request) => self.commits.request(request, true),
            Event::Committed(result) => self.destination_answered(result, now),
            Event::Written(written) => self.written(written, now),
            Event::CatchUpRequested(request) => self.goals.request_catch_up(request),
            Event::CatchUpDropped(request) => self.goals.forget_catch_up(request),
            Event::Resolve(request, partition, offset, decision) => {
                let owner = self.assigned.owner(&partition);
                self.pipeline.resolve(owner, offset, decision, request);
            }
            Event::Seek(sought, to) => self.seek_checks.add(sought, to, now),
            Event::BoundsFound(serial, logs) => self.seek_checks.found(serial, logs, now),
            Event::EndsFound(found) => self.ends_found(found, now),
            Event::GroupDescribed(progress) => self.group_described(progress, now),
            Event::Reload(leases) => self.reload(&leases, now),
            Event::Shutdown => self.shut_down(self.settings.drain_timeout, now),
            Event::Abandon => {
                self.abort(&self.assignment());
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
        self.plan_catch_ups();
        if self.locate_at.is_some_and(|at| at <= now) {
            self.locate();
        }
        self.plan_write(now);
        if self.in_flight.is_none() {
            self.plan_commit(now);
        }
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
        let commit = self.commits.timeout().filter(|_| self.in_flight.is_none());
        let write = self.writes.as_ref().and_then(Writes::timeout);
        [
            self.pipeline.timeout(),
            self.rebalances.timeout(),
            self.locate_at,
            commit,
            write,
            self.goals.timeout(),
        ]
        .into_iter()
        .flatten()
        .chain(self.seeks.values().filter_map(Seek::timeout))
        .chain(self.seek_checks.timeout())
        .min()
    }

    /// Panics if an invariant does not hold. The simulation calls it after every step.
    pub fn verify(&self) {
        self.rebalances.verify(&self.assigned);
        self.restarts.verify(&self.assigned);
        self.goals.verify();
        self.end.verify(&self.assigned);
    }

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
                GoalStep::Commit => self.commits.end_interval(),
                GoalStep::ShutDown => self.shut_down(self.settings.drain_timeout, now),
                GoalStep::Fail(fault) => self.fail(fault, now),
            }
        }
    }

    fn ends_found(&mut self, found: Option<EndOffsets>, now: Instant) {
        if let Some(stops) = self.goals.ends_found(found, now) {
            self.end.set_stops(stops);
            self.locate_by(now);
        }
    }

    fn group_described(&mut self, all: Vec<(TopicPartition, GroupProgress)>, now: Instant) {
        let mut goals = std::mem::take(&mut self.goals);
        let action = goals.group_described(all, |found| self.committed_below(found), now);
        self.goals = goals;
        self.actions.extend(action);
    }

    fn progress(&self, assigned: &AssignedPartition) -> Option<Progress> {
        self.pipeline.progress(assigned.owner()?)
    }

    /// Stops both fetches of these ownerships.
    fn stop_fetching(&mut self, owners: Vec<Owner>) {
        let catch_ups =
            Vec::from_iter(owners.iter().filter_map(|&it| {
                self.pipeline.read(it, |it| it.reading().second_fetch()).flatten()
            }));
        if !owners.is_empty() {
            self.actions.push_back(Action::StopFetching([owners, catch_ups].concat()));
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push_back(Action::Notify(notice));
    }

    fn fail(&mut self, fault: Fault, now: Instant) {
        self.actions.push_back(Action::Fail(fault));
        self.shut_down(self.settings.drain_timeout, now);
    }
}
