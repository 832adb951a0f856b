//! One consumer's partitions: which are owned, where each starts, and what is committed.

mod catch_up;
mod claim;
mod commits;
mod controls;
mod destination;
mod end;
mod goals;
mod locate;
mod messages;
mod missing;
mod outputs;
mod rebalance;
mod records;
mod restarts;
mod seek;
mod seek_checks;
mod settings;
mod start;
mod store;
mod stored;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use self::claim::Claim;
use self::commits::Commits;
pub use self::controls::{Assignment, PartitionView, State, Usage};
pub use self::destination::Destination;
use self::destination::InFlight;
use self::goals::Goals;
pub use self::goals::{EndOffsets, GroupProgress, LogEnd};
pub use self::messages::{
    Action, Commit, CommitError, Compaction, Event, Fault, Hook, LogState, LookupResult, Notice,
    Query, Refusal, Reset,
};
use self::outputs::Writes;
use self::rebalance::{QueuedChange, Rebalance};
use self::restarts::Restarts;
use self::seek::{Seek, Seeks};
pub use self::seek::{SeekError, SeekTo};
use self::seek_checks::SeekChecks;
pub use self::settings::{End, OutOfRange, Settings, Start};
pub use self::start::{StartFacts, TopicSet, first_new_partition};
use crate::{Limits, Owner, Pipeline, Progress, StoreKind, TopicId, TopicPartition};

/// One member of a group. Give it every [`Event`], call [`tick`](Self::tick) at its
/// [`timeout`](Self::timeout) and after [`take_wakeup`](Self::take_wakeup) says so, and carry out
/// what [`poll`](Self::poll) returns.
pub struct Member {
    /// The records of the owned partitions.
    pipeline: Pipeline,
    settings: Settings,
    store: Option<StoreKind>,
    /// The ids of the topics whose offsets are valid in the topics that it reads.
    mirrored: Vec<TopicId>,
    claims: BTreeMap<TopicPartition, Claim>,
    rebalance: Option<Rebalance>,
    /// The assignments and revokes that wait for the present one to end.
    queued: VecDeque<QueuedChange>,
    restarts: Restarts,
    commits: Commits,
    in_flight: Option<InFlight>,
    /// Present if the handler has outputs.
    writes: Option<Writes>,
    goals: Goals,
    seek_checks: SeekChecks,
    seeks: Seeks,
    /// When the partitions that want a lookup are next looked up.
    locate_at: Option<Instant>,
    /// The last number given to a lookup or to a run of a hook.
    serial: u64,
    joined: bool,
    /// Set in a shutdown: when its drain ends.
    drain_by: Option<Instant>,
    closed: bool,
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
            claims: BTreeMap::new(),
            rebalance: None,
            queued: VecDeque::new(),
            restarts: Restarts::default(),
            commits: Commits::new(settings.checkpoint_limit),
            in_flight: None,
            writes: None,
            goals: Goals::new(settings.end),
            seek_checks: SeekChecks::default(),
            seeks: Seeks::new(),
            locate_at: None,
            serial: 0,
            joined: false,
            drain_by: None,
            closed: false,
            actions: VecDeque::new(),
        }
    }

    /// Trusts what was stored for the topics with these ids, in the topics that now have their names.
    pub fn adopt_mirrors(&mut self, first_ids: Vec<TopicId>) {
        self.mirrored = first_ids;
    }

    /// Takes in an event.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if self.closed {
            return;
        }
        self.pipeline.note_time(now);
        match event {
            // An assignment that is under way marks the member as joined when it ends.
            Event::Joined => self.joined |= self.rebalance.is_none(),
            Event::Assigned(partitions) => self.assigned(partitions),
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
                let owner = self.claims.get(&partition).and_then(Claim::owner);
                self.pipeline.resolve(owner, offset, decision, request);
            }
            Event::Seek(sought, to) => self.seek_checks.add(sought, to, now),
            Event::BoundsFound(serial, logs) => self.seek_checks.found(serial, logs, now),
            Event::EndsFound(found) => self.ends_found(found, now),
            Event::GroupDescribed(progress) => self.group_described(progress, now),
            Event::Shutdown => self.shut_down(now + self.settings.drain_timeout),
            Event::Abandon => {
                self.abort(&self.assignment());
                self.shut_down(now);
            }
        }
        self.tick(now);
    }

    /// Does what is due.
    pub fn tick(&mut self, now: Instant) {
        self.pipeline.handle_timeout(now);
        self.check_goals(now);
        self.advance_rebalance(now);
        if self.closed {
            return;
        }
        self.advance_seeks(now);
        // A seek may have begun a restart.
        self.advance_rebalance(now);
        if self.closed {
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
        let steps = self.pipeline.resolve_steps.drain(..).filter(|_| !self.closed);
        self.actions.extend(steps.map(Action::Resolve));
        self.actions.pop_front()
    }

    /// When [`tick`](Self::tick) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        let rebalance = self.rebalance.as_ref().map(|rebalance| rebalance.deadline);
        let commit = self.commits.timeout().filter(|_| self.in_flight.is_none());
        let write = self.writes.as_ref().and_then(Writes::timeout);
        [self.pipeline.timeout(), rebalance, self.locate_at, commit, write, self.goals.check_at]
            .into_iter()
            .flatten()
            .chain(self.seeks.values().filter_map(Seek::timeout))
            .chain(self.seek_checks.timeout())
            .min()
    }

    /// Whether this ownership of a partition goes on, and is not lost.
    fn holds(&self, partition: &TopicPartition, owner: Owner) -> bool {
        self.claims.get(partition).is_some_and(|it| it.owner() == Some(owner) && !it.is_lost())
    }

    fn progress(&self, claim: &Claim) -> Option<Progress> {
        self.pipeline.progress(claim.owner()?)
    }

    /// Stops both fetches of these ownerships.
    fn stop_fetching(&mut self, owners: Vec<Owner>) {
        let catch_ups =
            Vec::from_iter(owners.iter().filter_map(|&it| self.pipeline.catch_up_of(it)));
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
        self.shut_down(now + self.settings.drain_timeout);
    }
}
