//! Membership of a group: which partitions are owned, from where, and what is committed.

mod commits;
mod locate;
mod messages;
mod rebalance;
mod settings;
mod store;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use self::commits::Commits;
use self::locate::Lookup;
pub use self::messages::{
    Action, Commit, CommitError, Event, Facts, Fault, Fetch, Hook, Notice, Query, Reset,
    StoredCommit, Survey,
};
use self::rebalance::{Change, Rebalance};
pub use self::settings::{OutOfRange, Settings, Start};
use crate::{
    Amendment, Lease, Limits, LogBounds, Owner, Pipeline, Progress, StoreKind, TopicId,
    TopicPartition,
};

/// What a consumer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has not had its first assignment.
    Starting,
    /// It runs its partitions' records, if it has any partitions.
    Running,
    /// It is taking or giving up partitions.
    Rebalancing,
    /// It is draining, committing and leaving.
    Stopping,
    /// It has ended.
    Stopped,
}

/// An assigned partition. Each reset of its position gives it a new ownership.
#[derive(Default)]
struct Claim {
    owner: Option<Owner>,
    lease: Option<Lease>,
    /// When its lease last ended, and how many have in a row.
    reloads: Option<(Instant, u32)>,
    lookup: Option<Lookup>,
    /// What the store is to change in the next lookup.
    amendment: Option<Amendment>,
    /// Whether the client has yet to learn the read position.
    moved: bool,
    /// Whether another member may have it already, so that no commit may be sent.
    lost: bool,
    /// The read position at which surveys have found it with room and records to read, and how
    /// many in a row.
    starved: Option<(i64, u32)>,
    topic_id: Option<TopicId>,
    bounds: Option<LogBounds>,
    committed: Option<i64>,
    /// What the broker is known to have of this ownership, and since when.
    acknowledged: Option<(Commit, Instant)>,
    /// What must reach the broker whatever the timer says: a commit that failed, or a chosen start.
    /// It is not a new snapshot, so that under manual commits nothing is committed unasked.
    owed: Option<Commit>,
}

/// An assigned partition, as status and metrics show it.
#[derive(Clone, Debug)]
pub struct PartitionView {
    /// The partition.
    pub partition: TopicPartition,
    /// Nothing until its position is known.
    pub progress: Option<Progress>,
    /// The group's commit.
    pub committed: Option<i64>,
    /// Log end − watermark.
    pub lag: Option<u64>,
    /// Watermark − log start.
    pub lead: Option<u64>,
    /// Whether the user paused it.
    pub paused: bool,
}

/// One member of a group. Give it every [`Event`], call [`tick`](Self::tick) at its
/// [`timeout`](Self::timeout) and when the pipeline asks for attention, and carry out what
/// [`poll`](Self::poll) returns.
pub struct Member {
    /// The records of the owned partitions.
    pub pipeline: Pipeline,
    settings: Settings,
    store: Option<StoreKind>,
    claims: BTreeMap<TopicPartition, Claim>,
    rebalance: Option<Rebalance>,
    /// The changes to come, and for a revoke whether it is a loss.
    queued: VecDeque<(Change, Vec<TopicPartition>, bool)>,
    commits: Commits,
    /// When the partitions that wait for a lookup are next asked for.
    locate_at: Option<Instant>,
    /// Whether some claim has moved.
    refetch: bool,
    serial: u64,
    joined: bool,
    /// When the shutdown's drain ends.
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
            claims: BTreeMap::new(),
            rebalance: None,
            queued: VecDeque::new(),
            commits: Commits::new(settings.checkpoint_limit),
            locate_at: None,
            refetch: false,
            serial: 0,
            joined: false,
            drain_by: None,
            closed: false,
            actions: VecDeque::new(),
        }
    }

    /// Takes in an event.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if self.closed {
            return;
        }
        match event {
            // An assignment that is under way marks the member as joined when it ends.
            Event::Joined => self.joined |= self.rebalance.is_none(),
            Event::Assigned(partitions) => {
                self.queued.push_back((Change::Assign, partitions, false))
            }
            Event::Revoked { partitions, lost } => self.revoked(partitions, lost),
            Event::Located(answers) => self.located(answers, now),
            Event::Surveyed(surveys) => self.surveyed(surveys, now),
            Event::Displaced(partition) => self.displaced(&partition, now),
            Event::RefetchDeferred(partitions) => self.refetch_later(partitions),
            Event::HookDone { serial, ok } => self.hook_done(serial, ok, now),
            Event::CommitRequested(request) => self.commits.request(request),
            Event::Saved(result) => self.saved(result, now),
            Event::Committed(result) => self.committed(result, now),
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
        self.advance_rebalance(now);
        if !self.closed {
            self.plan_lookups(now);
            self.plan_commit(now);
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`tick`](Self::tick) is next due.
    pub fn timeout(&self) -> Option<Instant> {
        let rebalance = self.rebalance.as_ref().map(|rebalance| rebalance.deadline);
        [self.pipeline.timeout(), rebalance, self.locate_at, self.commits.timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    /// What the member is doing. Only its driver knows when it has stopped.
    pub fn state(&self) -> State {
        if self.pipeline.is_closed() {
            State::Stopping
        } else if !self.joined {
            State::Starting
        } else if self.rebalance.is_some() {
            State::Rebalancing
        } else {
            State::Running
        }
    }

    /// Whether no assignment, revoke or shutdown is under way.
    pub fn is_settled(&self) -> bool {
        self.rebalance.is_none() && !self.pipeline.is_closed()
    }

    /// The assigned partitions.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.claims.keys().cloned().collect()
    }

    /// The state of each assigned partition.
    pub fn partitions(&self) -> Vec<PartitionView> {
        let view = |(partition, claim): (&TopicPartition, &Claim)| {
            let progress = self.progress(claim);
            let both = progress.zip(claim.bounds);
            PartitionView {
                partition: partition.clone(),
                progress,
                committed: claim.committed,
                // What was read since the last survey is in the log too.
                lag: both.map(|(p, log)| (log.end.max(p.read.offset) - p.watermark.offset) as u64),
                lead: both.map(|(p, log)| (p.watermark.offset - log.start).max(0) as u64),
                paused: self.pipeline.is_paused(partition),
            }
        };
        self.claims.iter().map(view).collect()
    }

    fn progress(&self, claim: &Claim) -> Option<Progress> {
        self.pipeline.progress(claim.owner?)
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
