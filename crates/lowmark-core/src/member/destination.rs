//! Where a commit goes. It visits each destination in turn, and counts once all have taken it. With
//! exactly-once outputs it goes in their transaction instead.

use std::time::Instant;

use super::{Action, Commit, CommitError, Destination, Member};
use crate::Owner;

/// The one commit that has been sent and has no result yet.
pub(super) struct InFlight {
    pub(super) commits: Vec<(Owner, Commit)>,
    /// The user's requests that its result answers.
    pub(super) requests: Vec<u64>,
    /// Whether one of those is from a hook.
    pub(super) is_from_hook: bool,
    /// The destinations that it has not been sent to.
    remaining: &'static [Destination],
}

impl Member {
    pub(super) fn send_commit(
        &mut self,
        commits: Vec<(Owner, Commit)>,
        requests: Vec<u64>,
        is_from_hook: bool,
    ) {
        let remaining: &[_] = match self.store {
            // The write that has its outputs carries it too.
            _ if self.is_transactional() => {
                self.in_flight = Some(InFlight { commits, requests, is_from_hook, remaining: &[] });
                return;
            }
            // The store comes first, so that the group's offsets are never ahead of the store's.
            Some(_) => &[Destination::Store, Destination::Group],
            None => &[Destination::Group],
        };
        self.send_to_next(InFlight { commits, requests, is_from_hook, remaining });
    }

    /// Takes one destination's result, and sends the commit on or ends it.
    pub(super) fn destination_answered(&mut self, result: Result<(), CommitError>, now: Instant) {
        let Some(mut commit) = self.in_flight.take() else { return };
        if result.is_err() || commit.remaining.is_empty() {
            return self.commit_ended(commit, result, now);
        }
        commit.commits.retain(|(owner, commit)| self.assigned.holds(&commit.partition, *owner));
        if commit.commits.is_empty() {
            return self.commit_ended(commit, Err(CommitError::lost()), now);
        }
        self.send_to_next(commit);
    }

    fn send_to_next(&mut self, commit: InFlight) {
        let (&to, remaining) = commit.remaining.split_first().expect("a destination is left");
        let commits = commit.commits.iter().map(|(_, commit)| commit.clone()).collect();
        self.actions.push_back(Action::Commit { to, commits, limit: self.commits.limit() });
        self.in_flight = Some(InFlight { remaining, ..commit });
    }
}
