//! Moves the position of a partition that the member has.
//!
//! The partition drains and commits, as in a revoke. Its ownership then ends, so that no earlier result
//! counts, and a new one begins at the target. The seek is answered when the target is committed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::commit_state::CommitState;
use super::commits::Commits;
use super::committer::Committer;
use super::messages::{Action, SeekError, SeekTo};
use super::partitions::AssignedPartitions;
use super::queries::{KEEP_NOTHING, LookupResult, Query};
use super::rebalance::Rebalances;
use super::seek_checks::{Checked, SeekChecks};
use super::settings::Settings;
use crate::marks::{Mark, mark};
use crate::{Owner, Pipeline, StoreChange, TopicPartition};

/// How long the lookup and the commit of the new position may take.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Seeks {
    settings: Settings,
    checks: SeekChecks,
    begun: BTreeMap<TopicPartition, Seek>,
}

struct Seek {
    /// It is taken when the request is answered.
    request: Option<u64>,
    to: SeekTo,
    stage: Stage,
    deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Draining(Owner),
    /// What has finished is committed, in case the target is refused.
    Saving(Owner),
    Locating,
    /// A store with leases is being moved to this offset.
    Storing(i64),
    Committing(i64),
}

/// What the stages depend on.
pub(super) struct Facts<'a> {
    pub(super) assigned: &'a AssignedPartitions,
    pub(super) rebalances: &'a Rebalances,
    pub(super) commits: &'a Commits,
    pub(super) pipeline: &'a Pipeline,
}

impl Facts<'_> {
    /// Whether a partition is lost, or a revoke or a shutdown has begun to take it away.
    fn is_going(&self, name: &TopicPartition) -> bool {
        self.assigned.is_lost(name) || self.pipeline.is_closed() || self.rebalances.takes_away(name)
    }
}

/// What must happen before a seek can go on.
#[must_use]
pub(super) enum SeekStep {
    Act(Action),
    Drain(Owner),
    /// The partition may have waited for the seek's check before it is read.
    Fetch(TopicPartition),
    /// Commit the partition's progress. Unless it is drained, abort its records first.
    Save {
        partition: TopicPartition,
        is_drained: bool,
    },
    /// End the ownership, and look the target up. `is_lost` says whether some work is not committed.
    Move {
        partition: TopicPartition,
        is_lost: bool,
    },
}

/// What a seek makes of a lookup.
#[must_use]
pub(super) enum SeekStart {
    /// The partition starts from what is stored. If the seek has ended, this answers it.
    Stored(Option<Action>),
    At(i64),
    ChangeStore(StoreChange),
}

impl Seeks {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { settings: *settings, checks: SeekChecks::default(), begun: BTreeMap::new() }
    }

    pub(super) fn checks(&self) -> &SeekChecks {
        &self.checks
    }

    pub(super) fn checks_mut(&mut self) -> &mut SeekChecks {
        &mut self.checks
    }

    /// The partitions whose seeks have begun.
    pub(super) fn partitions(&self) -> Vec<TopicPartition> {
        self.begun.keys().cloned().collect()
    }

    /// The target that a partition's next lookup must find.
    pub(super) fn target_to_find(&self, name: &TopicPartition) -> Option<SeekTo> {
        self.begun.get(name).filter(|seek| seek.stage == Stage::Locating).map(|seek| seek.to)
    }

    pub(super) fn timeout(&self) -> Option<Instant> {
        let unanswered = self.begun.values().filter(|seek| seek.request.is_some());
        unanswered.map(|seek| seek.deadline).chain(self.checks.timeout()).min()
    }

    /// Checks, begins or refuses the oldest seek that has not begun, unless that must wait.
    #[must_use]
    pub(super) fn begin_next(&mut self, facts: &Facts, now: Instant) -> Option<Vec<SeekStep>> {
        let (to, sought) = match self.checks.poll(now)? {
            Checked::Ask(action) => return Some(vec![SeekStep::Act(action)]),
            Checked::Done { to, sought } => (to, sought),
        };
        let mut steps = Vec::new();
        for part in sought {
            let owner = facts.assigned.owner(&part.partition);
            let owner = owner.filter(|_| !facts.is_going(&part.partition));
            match part.refusal.map_or(owner.ok_or(SeekError::NotOwned), Err) {
                Ok(owner) => {
                    steps.extend(
                        self.end(&part.partition, Err(SeekError::Replaced)).map(SeekStep::Act),
                    );
                    steps.push(SeekStep::Drain(owner));
                    let (stage, deadline) =
                        (Stage::Draining(owner), now + self.settings.drain_timeout);
                    let seek = Seek { request: Some(part.request), to, stage, deadline };
                    self.begun.insert(part.partition.clone(), seek);
                }
                Err(why) => steps.push(SeekStep::Act(Action::SeekEnded(part.request, Err(why)))),
            }
            steps.push(SeekStep::Fetch(part.partition));
        }
        Some(steps)
    }

    /// Takes a partition's seek to its next stage, unless that must wait.
    #[must_use]
    pub(super) fn advance(
        &mut self,
        name: &TopicPartition,
        facts: &Facts,
        now: Instant,
    ) -> Option<SeekStep> {
        let seek = self.begun.get_mut(name)?;
        let partition = &facts.assigned[name];
        let is_overdue = seek.deadline <= now;
        let is_drained =
            partition.progress(facts.pipeline).is_none_or(|it| it.running + it.queued == 0);
        let has_uncommitted =
            || facts.commits.has_uncommitted(name, facts.assigned, facts.pipeline);
        match seek.stage {
            Stage::Committing(offset)
                if partition.commits().is_some_and(CommitState::has_any_acknowledged) =>
            {
                self.end(name, Ok(offset)).map(SeekStep::Act)
            }
            // It is answered when the partition has gone.
            _ if facts.is_going(name) => {
                seek.deadline = seek.deadline.max(now + MOVE_TIMEOUT);
                None
            }
            Stage::Draining(owner)
                if partition.owner() != Some(owner) || is_drained || is_overdue =>
            {
                seek.stage = Stage::Saving(owner);
                seek.deadline = now + self.settings.close_timeout;
                Some(SeekStep::Save { partition: name.clone(), is_drained })
            }
            Stage::Saving(owner)
                if partition.owner() != Some(owner) || is_overdue || !has_uncommitted() =>
            {
                seek.stage = Stage::Locating;
                seek.deadline = now + MOVE_TIMEOUT;
                let is_lost = !is_drained || has_uncommitted();
                Some(SeekStep::Move { partition: name.clone(), is_lost })
            }
            _ => {
                let request = seek.request.take_if(|_| is_overdue)?;
                Some(SeekStep::Act(Action::SeekEnded(request, Err(SeekError::TimedOut))))
            }
        }
    }

    /// Where a seek makes an ownership begin.
    pub(super) fn located(
        &mut self,
        query: &Query,
        found: &LookupResult,
        committer: Committer,
    ) -> SeekStart {
        let name = &query.partition;
        // A store with leases must have the partition's row before it can be moved.
        let Some(seek) = self.begun.get_mut(name).filter(|_| !committer.needs_seed(query)) else {
            return SeekStart::Stored(None);
        };
        let (leased, log) = (query.leased(), found.log.bounds);
        // The store ignores a rewind whose lease has ended, and its watermark may be the target anyway.
        let is_rewound_to = |offset| {
            leased.is_some_and(|(_, it)| {
                it.position.offset == offset && it.restored().spans.is_empty()
            })
        };
        let target = match (seek.stage, found.start.filter(|_| query.is_seek)) {
            (Stage::Storing(offset), _) if is_rewound_to(offset) => {
                seek.stage = Stage::Committing(offset);
                return SeekStart::Stored(None);
            }
            // A store with leases has the new position already, whatever has caused this load.
            (Stage::Committing(offset), _) if leased.is_some() => {
                return SeekStart::Stored(self.end(name, Ok(offset)));
            }
            (Stage::Storing(_) | Stage::Committing(_), _) => Err(SeekError::Replaced),
            (Stage::Draining(_) | Stage::Saving(_), _) | (_, None) => {
                return SeekStart::Stored(None);
            }
            (Stage::Locating, Some(facts)) => match seek.to {
                SeekTo::Earliest => Ok(log.start),
                SeekTo::Offset(offset) => SeekError::outside(log, offset).map_or(Ok(offset), Err),
                // A record that was written since the log's end was read would look like a truncation.
                SeekTo::Latest | SeekTo::At(_) => {
                    Ok(facts.at_time.unwrap_or(facts.readable_end).clamp(log.start, log.end))
                }
            },
        };
        match (target, leased) {
            (Ok(offset), None) => {
                mark(Mark::Sought);
                seek.stage = Stage::Committing(offset);
                SeekStart::At(offset)
            }
            (Ok(offset), Some((lease, _))) => {
                seek.stage = Stage::Storing(offset);
                SeekStart::ChangeStore(StoreChange::Rewind(
                    lease,
                    found.rewind(offset, KEEP_NOTHING),
                ))
            }
            (Err(error), _) => SeekStart::Stored(self.end(name, Err(error))),
        }
    }

    /// Answers the seek of a partition that is about to go.
    #[must_use]
    pub(super) fn abandon(
        &mut self,
        name: &TopicPartition,
        assigned: &AssignedPartitions,
        committer: Committer,
    ) -> Option<Action> {
        let result = match self.begun.get(name)?.stage {
            Stage::Committing(offset) if committer.has_kept_start(&assigned[name]) => Ok(offset),
            Stage::Storing(_) | Stage::Committing(_) => Err(SeekError::TimedOut),
            Stage::Draining(_) | Stage::Saving(_) | Stage::Locating => Err(SeekError::NotOwned),
        };
        self.end(name, result)
    }

    fn end(&mut self, name: &TopicPartition, result: Result<i64, SeekError>) -> Option<Action> {
        Some(Action::SeekEnded(self.begun.remove(name)?.request?, result))
    }

    pub(super) fn verify(&self, assigned: &AssignedPartitions) {
        self.checks.verify();
        for (name, seek) in &self.begun {
            let partition = assigned.get(name).expect("a seek ends with its assignment");
            if let Stage::Storing(_) = seek.stage {
                assert!(partition.owner().is_none(), "{name} is owned before its store has moved");
            }
        }
    }
}
