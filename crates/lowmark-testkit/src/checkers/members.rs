//! Each member's assignments, commits and failures, which decide whether a replay is allowed.
//! A time is an index into the history.

use std::collections::HashMap;

use crate::Entry;

#[derive(Clone, Copy, PartialEq, Eq)]
enum MemberEvent {
    Assigned,
    Committed,
    /// It lost partitions, a commit failed, or the process was killed.
    Failed,
}

pub(super) struct Members(HashMap<u32, Vec<(usize, MemberEvent)>>);

impl Members {
    pub(super) fn new(history: &[Entry]) -> Self {
        let mut members: HashMap<_, Vec<_>> = HashMap::new();
        for (time, entry) in history.iter().enumerate() {
            let (member, event) = match *entry {
                Entry::Assigned { member, .. } => (member, MemberEvent::Assigned),
                Entry::CommitAcknowledged { member } => (member, MemberEvent::Committed),
                Entry::Revoked { member, lost: true, .. }
                | Entry::CommitFailed { member }
                | Entry::Killed { member } => (member, MemberEvent::Failed),
                _ => continue,
            };
            members.entry(member).or_default().push((time, event));
        }
        Self(members)
    }

    /// Whether the commit that follows a revoke went through: no failure came before the member's
    /// next assignment.
    pub(super) fn committed_after(&self, member: u32, revoke: usize) -> bool {
        self.comes_first(MemberEvent::Assigned, member, revoke)
    }

    /// Whether the member was still in its group when an assignment showed. A freeze or a slow offset
    /// lookup can outlast its session. The member then starts from a commit that others have passed.
    pub(super) fn was_member_at(&self, member: u32, assignment: usize) -> bool {
        self.comes_first(MemberEvent::Committed, member, assignment)
    }

    /// Whether the member has no failure between `after` and its next `wanted` event.
    fn comes_first(&self, wanted: MemberEvent, member: u32, after: usize) -> bool {
        let events = self.0.get(&member).map_or(&[][..], Vec::as_slice);
        let mut later = events[events.partition_point(|&(time, _)| time <= after)..].iter();
        later
            .find(|event| [wanted, MemberEvent::Failed].contains(&event.1))
            .is_none_or(|t| t.1 == wanted)
    }
}
