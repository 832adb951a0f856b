//! What the driver does while the group client waits for its coordinator.

use std::time::{Duration, Instant};

use super::Driver;
use super::bypass::Bypass;
use crate::problems::Source;

/// How often a blocked commit is looked at. The client sends no event when its JoinGroup ends.
const BLOCKED_POLL: Duration = Duration::from_millis(50);
/// A wait shows in the status after this long. A new group's first rebalance takes 3 s by default.
const SHOWN_AFTER: Duration = Duration::from_secs(5);

impl Driver<'_> {
    /// Moves a commit that a rebalance blocks to the second connection, if the membership says so.
    /// Returns when to call again.
    pub(super) fn bypass_blocked_commit(&mut self) -> Option<Instant> {
        if self.bypass.is_some() && self.client.waiting_since().is_none() {
            self.bypass.take_if(|bypass| !bypass.is_committing());
        }
        let (join_sent, now) = (self.client.commit_blocked_since()?, Instant::now());
        let (client, is_sent) = (self.client.state(), self.client.is_commit_sent());
        let generation =
            self.membership.bypass_commit(&client, join_sent, is_sent, self.state(), now);
        let Some(generation) = generation.filter(|_| self.bypass().is_some()) else {
            return Some(now + BLOCKED_POLL);
        };
        let offsets = self.client.withdraw_commit();
        self.bypass()?.commit(generation, offsets);
        None
    }

    /// The second connection, which is started if need be.
    pub(super) fn bypass(&mut self) -> Option<&mut Bypass> {
        self.bypass = self.bypass.take().or_else(|| Bypass::start(self.setup));
        self.bypass.as_mut()
    }

    /// Makes a long wait for the coordinator a problem.
    pub(super) fn show_waits(&self) {
        let problems = &self.shared.problems;
        let is_long = |since: Option<Instant>| since.is_some_and(|at| at.elapsed() >= SHOWN_AFTER);
        if is_long(self.client.waiting_since()) {
            let text = "waiting for the group's rebalance: the broker waits for each member to take \
                        part, and for one that has crashed until its session.timeout.ms has passed";
            problems.set(Source::Coordinator, text.to_owned());
        } else if is_long(self.commit_sent) {
            let text = "waiting for the group's coordinator to answer a commit";
            problems.set(Source::Coordinator, text.to_owned());
        } else {
            problems.clear(Source::Coordinator);
        }
        // Without partitions, no later commit could succeed and clear it.
        if problems.has(Source::Commit) && self.member.assigned_names().is_empty() {
            problems.clear(Source::Commit);
        }
    }
}
