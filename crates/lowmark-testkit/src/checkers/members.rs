//! What befell each member, as far as it excuses a replay. Times are places in the history.

use std::collections::HashMap;

use crate::Entry;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Assigned,
    Frozen,
    /// A commit failed, or the process was killed.
    Mishap,
}

pub(super) struct Members(HashMap<u32, Vec<(usize, Turn)>>);

impl Members {
    pub(super) fn new(history: &[Entry]) -> Self {
        let mut members: HashMap<_, Vec<_>> = HashMap::new();
        for (time, entry) in history.iter().enumerate() {
            let (member, turn) = match *entry {
                Entry::Assigned { member, .. } => (member, Turn::Assigned),
                Entry::Frozen { member } => (member, Turn::Frozen),
                Entry::CommitFailed { member } | Entry::Killed { member } => (member, Turn::Mishap),
                _ => continue,
            };
            members.entry(member).or_default().push((time, turn));
        }
        Self(members)
    }

    /// Whether the commit that follows a revoke went through: no mishap came before the member's
    /// next assignment.
    pub(super) fn committed_after(&self, member: u32, revoke: usize) -> bool {
        let next = self.turns(member).find(|&(time, turn)| time > revoke && turn != Turn::Frozen);
        next.is_none_or(|(_, turn)| turn == Turn::Assigned)
    }

    /// When the member read the commits for an assignment. If it was frozen on the way, that may
    /// be long before the assignment shows.
    pub(super) fn looked_up_by(&self, member: u32, assignment: usize) -> usize {
        let earlier = self.turns(member).rev().filter(|&(time, _)| time < assignment);
        // The partitions of one assignment are next to each other in the history.
        let is_other = |&((time, turn), back): &((usize, Turn), usize)| {
            turn == Turn::Frozen || turn == Turn::Assigned && time + back != assignment
        };
        match earlier.zip(1..).find(is_other) {
            Some(((time, Turn::Frozen), _)) => time,
            _ => assignment,
        }
    }

    fn turns(&self, member: u32) -> impl DoubleEndedIterator<Item = (usize, Turn)> {
        self.0.get(&member).into_iter().flatten().copied()
    }
}
