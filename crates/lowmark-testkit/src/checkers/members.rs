//! What befell each member, as far as it excuses a replay. Times are places in the history.

use std::collections::HashMap;

use crate::Entry;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Assigned,
    Committed,
    /// It lost partitions, a commit failed, or the process was killed.
    Mishap,
}

pub(super) struct Members(HashMap<u32, Vec<(usize, Turn)>>);

impl Members {
    pub(super) fn new(history: &[Entry]) -> Self {
        let mut members: HashMap<_, Vec<_>> = HashMap::new();
        for (time, entry) in history.iter().enumerate() {
            let (member, turn) = match *entry {
                Entry::Assigned { member, .. } => (member, Turn::Assigned),
                Entry::CommitAcknowledged { member } => (member, Turn::Committed),
                Entry::Revoked { member, lost: true, .. }
                | Entry::CommitFailed { member }
                | Entry::Killed { member } => (member, Turn::Mishap),
                _ => continue,
            };
            members.entry(member).or_default().push((time, turn));
        }
        Self(members)
    }

    /// Whether the commit that follows a revoke went through: no mishap came before the member's
    /// next assignment.
    pub(super) fn committed_after(&self, member: u32, revoke: usize) -> bool {
        self.comes_first(Turn::Assigned, member, revoke)
    }

    /// Whether the member was still in its group when an assignment showed. A freeze or a slow
    /// lookup can outlast its session, and it then starts from a commit that others have passed.
    pub(super) fn was_member_at(&self, member: u32, assignment: usize) -> bool {
        self.comes_first(Turn::Committed, member, assignment)
    }

    /// Whether no mishap lies between a time and the member's next such turn.
    fn comes_first(&self, wanted: Turn, member: u32, after: usize) -> bool {
        let turns = self.0.get(&member).map_or(&[][..], Vec::as_slice);
        let mut later = turns[turns.partition_point(|&(time, _)| time <= after)..].iter();
        later.find(|turn| [wanted, Turn::Mishap].contains(&turn.1)).is_none_or(|t| t.1 == wanted)
    }
}
