//! Which of a subscription's topics are newer than the group.

use std::collections::BTreeSet;

use lowmark_core::{Cause, ClientError as Error, TopicPartition, TopicSet, hash_key};

use crate::admin::Admin;

/// What a consumer subscribes to.
pub struct Subscription {
    /// The topics that it names.
    pub named: BTreeSet<String>,
    /// Its patterns.
    pub patterns: BTreeSet<String>,
    /// The topics that those match.
    pub matched: BTreeSet<String>,
}

/// A subscription's topics at one moment.
pub(crate) struct SubscribedTopics<'a> {
    subscription: &'a Subscription,
    pub(crate) set: TopicSet,
    partitions: Vec<TopicPartition>,
}

impl<'a> SubscribedTopics<'a> {
    pub(crate) fn find(admin: &Admin, subscription: &'a Subscription) -> Result<Self, Error> {
        let Subscription { named, patterns, matched } = subscription;
        let names = named | matched;
        let topics = admin.topics(names.iter().map(String::as_str))?;
        let (mut partitions, mut ids) = (Vec::new(), Vec::new());
        for name in &names {
            match topics.partitions(name) {
                Err(error) if matches!(error.cause, Cause::Missing | Cause::Refused) => continue,
                found => partitions.extend(found?),
            }
            ids.push(format!("{name} {:x}", topics.id(name).map_or(0, |id| id.0)));
        }
        let wanted =
            named.iter().map(String::as_str).chain([""]).chain(patterns.iter().map(String::as_str));
        let set = TopicSet {
            subscription: hash(wanted),
            topics: hash(ids.iter().map(String::as_str)).max(1),
        };
        Ok(Self { subscription, set, partitions })
    }

    /// Those of these topics, which have no commit, that are newer than the group.
    pub(crate) fn new_topics<'t>(
        &self,
        admin: &Admin,
        topics: &[&'t str],
    ) -> Result<Vec<&'t str>, Error> {
        let commits = admin.own_commits(self.partitions.iter().filter(|_| !topics.is_empty()))?;
        let commits: Vec<_> = commits.into_values().collect::<Result<_, _>>()?;
        let [matched_is_new, named_is_new] = [false, true]
            .map(|is_named| self.set.has_new_topic(is_named, commits.iter().flatten()));
        let is_new = |topic: &&str| {
            if self.subscription.named.contains(*topic) { named_is_new } else { matched_is_new }
        };
        Ok(topics.iter().copied().filter(is_new).collect())
    }
}

/// Checkpoints store it, so it never changes. No name or pattern has a NUL.
fn hash<'a>(texts: impl Iterator<Item = &'a str>) -> u32 {
    hash_key(Vec::from_iter(texts).join("\0").as_bytes()) as u32
}
