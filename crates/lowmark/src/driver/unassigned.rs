//! Describes the group on the lookup thread, to find partitions that no client knows to be its own.
//!
//! A static member of a classic group does so after each assignment. A member under
//! `group.protocol=consumer` does so after a heartbeat that got no answer.

use std::collections::BTreeSet;

use lowmark_core::TopicPartition;
use lowmark_kafka::LookupClient;
use lowmark_kafka::admin::GroupState;
use parking_lot::Mutex;

/// What to look for.
#[derive(Clone)]
pub(super) enum Search {
    /// The partitions without a member, of these topics and of those that the group reads.
    WithoutMember(BTreeSet<String>),
    /// The partitions that the broker lists for this member id.
    OfMember(String),
}

/// The result of a [`Search`].
pub(super) enum Found {
    WithoutMember {
        partitions: Vec<TopicPartition>,
        have_commits: bool,
    },
    OfMember {
        listed: BTreeSet<TopicPartition>,
        is_stable: bool,
    },
    /// The member is not in the group. Its client learns that from the next heartbeat.
    NotInGroup,
}

/// The state of the search, which the driver and the lookup thread share.
#[derive(Default)]
pub(super) struct UnassignedPartitions(Mutex<State>);

#[derive(Default)]
struct State {
    search: Option<Search>,
    /// It rises with each change of `search`, so that an older search's result is dropped.
    serial: u64,
    found: Option<Found>,
}

impl UnassignedPartitions {
    /// Forgets what was found. The search, if any, is repeated until the next call.
    pub(super) fn set_search(&self, search: Option<Search>) {
        let mut state = self.0.lock();
        *state = State { search, serial: state.serial + 1, found: None };
    }

    /// Searches once. It finds nothing if the group does not answer, or is classic and not stable.
    pub(super) fn search(&self, lookup: &LookupClient, group: &str) {
        let (search, serial) = {
            let state = self.0.lock();
            (state.search.clone(), state.serial)
        };
        let found = match search {
            None => return,
            Some(Search::WithoutMember(topics)) => {
                let found = lookup.partitions_without_member(group, &topics).ok().flatten();
                found.map(|(partitions, have_commits)| Found::WithoutMember {
                    partitions,
                    have_commits,
                })
            }
            Some(Search::OfMember(id)) => lookup.describe_group(group).ok().map(|group| {
                let is_stable = group.state == GroupState::Stable;
                match group.members.into_iter().find(|member| member.consumer_id == id) {
                    Some(it) => {
                        Found::OfMember { listed: it.partitions.into_iter().collect(), is_stable }
                    }
                    None => Found::NotInGroup,
                }
            }),
        };
        let mut state = self.0.lock();
        if state.serial == serial {
            state.found = found;
        }
    }

    pub(super) fn take_found(&self) -> Option<Found> {
        self.0.lock().found.take()
    }
}
