//! Which groups there are, and their members.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lowmark_core::{Cause, ClientError as Error};

use super::client::Admin;
use super::coordinators::is_transient;
use crate::ffi::error::unanswered;
use crate::group_description::{Coordinator, Group, GroupState, Listing};

/// A coordinator that is new, loading or has just moved is asked again this often, until the
/// timeout.
const RETRY_AFTER: Duration = Duration::from_millis(250);

type Described = BTreeMap<String, Result<Group, Error>>;

impl Admin {
    /// The consumer groups by name, and the errors of the brokers that did not list theirs.
    pub fn list_groups(&self) -> Result<(Vec<Listing>, Vec<Error>), Error> {
        let (mut groups, errors) = self.client.list_groups()?;
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        groups.dedup_by(|a, b| a.name == b.name);
        Ok((groups, errors))
    }

    /// Describes each group. One that does not exist is [`Cause::Missing`]. librdkafka sends a
    /// request for each, all at once.
    pub fn groups(&self, names: &BTreeSet<String>) -> Result<Described, Error> {
        let give_up_at = Instant::now() + self.client.timeout();
        let mut all = self.describe(self.by_coordinator(names))?;
        let failed = |all: &Described, cause| {
            let has_failed = |(_, group): &(&String, &Result<Group, Error>)| {
                group.as_ref().is_err_and(|error| error.cause == cause)
            };
            Vec::from_iter(all.iter().filter(has_failed).map(|(name, _)| name.clone()))
        };
        let again = |names: Vec<String>| {
            self.describe([(None, names.iter().map(String::as_str).collect())])
        };
        while let waiting = failed(&all, Cause::Transient)
            && !waiting.is_empty()
            && Instant::now() < give_up_at
        {
            std::thread::sleep(RETRY_AFTER);
            all.extend(again(waiting)?);
        }
        // librdkafka asks for a KIP-848 group first, and then for a classic one
        // (`rd_kafka_admin_describe_consumer_group_do_fallback_to_classic` in rdkafka_admin.c). A
        // group that changes its protocol in between looks missing, so it is asked for once more.
        all.extend(again(failed(&all, Cause::Missing))?);
        Ok(all)
    }

    /// Describes a group, without a second try.
    pub fn group(&self, name: &str) -> Result<Group, Error> {
        self.describe([(None, vec![name])])?.remove(name).ok_or_else(unanswered)?
    }

    /// Describes the listed groups that have no members, without a request for each. Their assignor
    /// is left out, and their coordinator is only the likely one's id.
    pub fn empty_groups(&self, listed: &[Listing]) -> Described {
        let empty = listed.iter().filter(|group| group.state == GroupState::Empty);
        let empty = BTreeMap::from_iter(empty.map(|group| (group.name.as_str(), group)));
        let names = empty.keys().map(|&name| name.to_owned()).collect();
        let mut all = Described::new();
        for (id, names) in self.by_coordinator(&names) {
            all.extend(names.into_iter().map(|name| {
                let &Listing { state, protocol, is_standalone, .. } = empty[name];
                let coordinator = id.map(|id| Coordinator { id, ..Coordinator::default() });
                let (assignor, members) = Default::default();
                (
                    name.to_owned(),
                    Ok(Group { state, protocol, is_standalone, assignor, coordinator, members }),
                )
            }));
        }
        all
    }

    /// Asks each coordinator about its groups, and every broker about groups without a known one.
    fn describe<'a>(
        &self,
        by_coordinator: impl IntoIterator<Item = (Option<i32>, Vec<&'a str>)>,
    ) -> Result<Described, Error> {
        let (mut requests, mut pending) = (Vec::new(), BTreeSet::new());
        for (broker, names) in by_coordinator.into_iter().filter(|(_, names)| !names.is_empty()) {
            pending.extend(names.iter().copied());
            let brokers = broker.map_or_else(|| self.brokers(), |id| Ok(vec![id]))?;
            requests.extend(brokers.into_iter().map(|broker| (broker, names.clone())));
        }
        let (mut replies, mut described) =
            (self.client.describe_groups(&requests)?, Described::new());
        while !pending.is_empty()
            && let Some(reply) = replies.next()
        {
            for (name, answer) in reply? {
                // A transient error stands only until some broker gives a final answer.
                let was_pending = if is_transient(&answer) {
                    pending.contains(&*name)
                } else {
                    pending.remove(&*name)
                };
                if was_pending {
                    described.insert(name, answer);
                }
            }
        }
        Ok(described)
    }
}
