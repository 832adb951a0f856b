//! Blocking requests for what a consumer must know: topics, log bounds and the group's commits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use lowmark_core::fetch::FirstOffsets;
use lowmark_core::{
    Checkpoint, ClientError as Error, LogBounds, LogState, LookupResult, NO_EPOCH, Position, Query,
    StartFacts, TopicPartition, first_new_partition, hash_key,
};
use parking_lot::Mutex;

use crate::admin::{Admin, Answers, Point};
use crate::compaction::CompactionLookup;
use crate::config::ConsumerConfig;
use crate::ffi::error::unanswered;
use crate::group::GroupClient;
use crate::subscription::{SubscribedTopics, Subscription};

/// How long one request may take.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The most time that a search for truncations is given. Other lookups wait for it.
const LONGEST_SEARCH: Duration = Duration::from_secs(40);

/// The questions about a log that only its records can answer. Its calls block.
pub trait LogSearch: Send + Sync {
    /// For each position, the first offset to read from it on, which is lower if the log was truncated.
    fn find_truncations(
        &self,
        positions: &[(&TopicPartition, Position)],
        timeout: Duration,
    ) -> FirstOffsets;

    /// For each range, the offset after its last record from before a time in milliseconds, or else
    /// the range's start.
    fn find_ends_before(
        &self,
        ranges: &[(&TopicPartition, Range<i64>)],
        time: i64,
    ) -> Result<Vec<i64>, Error>;
}

/// Asks through a group client's connections, from any thread.
pub struct LookupClient {
    pub(crate) admin: Admin,
    pub(crate) search: Box<dyn LogSearch>,
    /// How long the last search for truncations took.
    last_search: Mutex<Duration>,
    compaction: Mutex<CompactionLookup>,
    pub(crate) reads_committed: bool,
    is_subscribed: bool,
}

impl LookupClient {
    /// Shares the connections of `group`, which was made from `config`.
    /// `is_subscribed` is false for fixed partitions.
    pub fn new(
        group: &GroupClient,
        config: &ConsumerConfig,
        search: Box<dyn LogSearch>,
        is_subscribed: bool,
    ) -> Self {
        Self {
            admin: Admin::sharing(group.consumer(), TIMEOUT),
            search,
            last_search: Mutex::default(),
            compaction: Mutex::default(),
            reads_committed: config.reads_committed(),
            is_subscribed,
        }
    }

    /// Checks that some broker answers.
    pub fn ping(&self, timeout: Duration) -> Result<(), Error> {
        self.admin.client.metadata(false, timeout).map(drop)
    }

    /// The name of every topic that the user may see.
    pub fn topic_names(&self) -> Result<Vec<String>, Error> {
        self.admin.topic_names()
    }

    /// Checks that these partitions exist. Partition 0 stands for a whole topic.
    pub fn check_exist(&self, partitions: &[TopicPartition]) -> Result<(), Error> {
        let topics = self.admin.topics(partitions.iter().map(TopicPartition::topic))?;
        partitions.iter().try_for_each(|partition| topics.find(partition).map(drop))
    }

    /// Each partition's bounds and topic id, and for those with parked lanes the compaction.
    pub fn describe_logs(
        &self,
        partitions: &[TopicPartition],
        parked: &[TopicPartition],
    ) -> Result<Answers<LogState>, Error> {
        let mut logs = self.logs(partitions)?;
        self.compaction.lock().fill_in(&self.admin, &Vec::from_iter(parked), &mut logs);
        let logs = logs.into_iter();
        Ok(logs.map(|(partition, log)| (partition, log.map(|(state, _)| state))).collect())
    }

    /// Answers each query. A consumer that starts at `Latest` gives its subscription.
    pub fn locate(
        &self,
        queries: &[Query],
        subscription: Option<&Subscription>,
    ) -> Result<Answers<LookupResult>, Error> {
        // A commit that was read after the log's end could lie beyond it, so the commits come
        // first.
        let starting = queries.iter().filter(|query| query.position.is_none());
        let mut commits = self.admin.own_commits(starting.map(|query| &query.partition))?;
        let mut logs =
            self.logs(&queries.iter().map(|q| q.partition.clone()).collect::<Vec<_>>())?;

        let has_stuck_lanes = |partition| {
            let commit = commits.get(partition).and_then(|it| it.as_ref().ok()?.as_ref());
            commit.is_some_and(|it| {
                Checkpoint::decode(&it.metadata).is_ok_and(|it| !it.lanes.is_empty())
            })
        };
        let may_park =
            queries.iter().filter(|it| it.position.is_some() || has_stuck_lanes(&it.partition));
        let may_park = Vec::from_iter(may_park.map(|query| &query.partition));
        self.compaction.lock().fill_in(&self.admin, &may_park, &mut logs);
        // Only a partition that starts needs the subscription's topics.
        let subscription = subscription.filter(|_| queries.iter().any(|it| it.position.is_none()));
        let subscribed =
            subscription.map(|it| SubscribedTopics::find(&self.admin, it)).transpose()?;
        let topics = subscribed.as_ref().map(|it| it.set);
        let cluster = self.admin.client.cluster_id().map(|id| hash_key(id.as_bytes()) as u32);

        let mut answers = Answers::new();
        let (mut to_verify, mut to_start) = (Vec::new(), Vec::new());
        for query @ Query { partition, needs_start, .. } in queries {
            let commit = commits.remove(partition).unwrap_or(Ok(None));
            let log = logs.remove(partition).unwrap_or_else(|| Err(unanswered()));
            let result = commit.and_then(|commit| {
                let (log, leader_epoch) = log?;
                match (query.known_position().or(commit.as_ref().map(|c| c.position)), needs_start)
                {
                    (_, _) if query.is_seek && query.position.is_none() => to_start.push(query),
                    // A log is truncated only when its leader changes.
                    (Some(at), _) if at.epoch == NO_EPOCH || at.epoch == leader_epoch => {}
                    (Some(at), _) if at.offset <= log.bounds.start => {}
                    (Some(at), _) => to_verify.push((partition, at)),
                    (None, true) => to_start.push(query),
                    (None, false) => {}
                }
                Ok(LookupResult {
                    commit,
                    log,
                    leader_epoch,
                    diverged_at: None,
                    start: None,
                    cluster,
                    topics,
                })
            });
            answers.insert(partition.clone(), result);
        }

        for (partition, facts) in self.start_facts(&to_start, subscribed.as_ref())? {
            fill_in(&mut answers, &partition, facts, |result, facts| result.start = Some(facts));
        }
        for (partition, found) in self.find_truncations(&to_verify) {
            fill_in(&mut answers, &partition, found, |result, at| result.diverged_at = Some(at));
        }
        Ok(answers)
    }

    fn start_facts(
        &self,
        queries: &[&Query],
        subscribed: Option<&SubscribedTopics<'_>>,
    ) -> Result<Answers<StartFacts>, Error> {
        let names = BTreeSet::from_iter(queries.iter().map(|query| query.partition.topic()));
        let (described, mut topics) = (self.admin.topics(names.iter().copied())?, BTreeMap::new());
        for name in names {
            let partitions = described.partitions(name)?;
            // Other processes may read the other fixed partitions, and start them at any time.
            let commits =
                self.admin.own_commits(partitions.iter().filter(|_| self.is_subscribed))?;
            let commits: Vec<_> = commits.into_values().collect::<Result<_, _>>()?;
            topics.insert(
                name,
                (partitions.len() as i32, first_new_partition(commits.iter().flatten())),
            );
        }
        let uncommitted = topics.iter().filter(|(_, (_, first_new))| first_new.is_none());
        let uncommitted = Vec::from_iter(uncommitted.map(|(&name, _)| name));
        let new_topics =
            subscribed.map(|it| it.new_topics(&self.admin, &uncommitted)).transpose()?;
        // A record that is written during the search by time must not lie before the end.
        let (now, ends) = (SystemTime::now(), queries.iter().map(|it| (&it.partition, Point::End)));
        let mut ends = self.admin.offsets(ends, self.reads_committed)?;
        let by_time = queries.iter().filter_map(|it| Some((&it.partition, Point::at(it.time?))));
        let mut at_times = self.admin.offsets(by_time, false)?;
        let mut facts = |Query { partition, time, .. }: &Query| {
            let readable_end = ends.remove(partition).ok_or_else(unanswered)??.position.offset;
            let at_time =
                time.map(|_| at_times.remove(partition).ok_or_else(unanswered)?).transpose()?;
            let at_time = at_time.map(|found| found.position.offset).filter(|&offset| offset >= 0);
            let (is_early, (partitions, first_new)) =
                (*time > Some(now), topics[partition.topic()]);
            let is_new_topic = new_topics.iter().flatten().any(|&name| name == partition.topic());
            let facts =
                StartFacts { readable_end, at_time, is_early, partitions, first_new, is_new_topic };
            (readable_end >= 0).then_some(facts).ok_or_else(unanswered)
        };
        Ok(queries.iter().map(|query| (query.partition.clone(), facts(query))).collect())
    }

    /// Each partition's bounds, topic id and current leader epoch.
    fn logs(&self, partitions: &[TopicPartition]) -> Result<Answers<(LogState, i32)>, Error> {
        let topics = self.admin.topics(partitions.iter().map(TopicPartition::topic))?;
        let with_leader =
            || partitions.iter().filter(|partition| topics.require_leader(partition).is_ok());
        let mut starts = self.admin.offsets(with_leader().map(|p| (p, Point::Start)), false)?;
        let mut ends = self.admin.offsets(with_leader().map(|p| (p, Point::End)), false)?;
        let mut log = |partition: &TopicPartition| {
            let topic_id = topics.require_leader(partition)?;
            let start = starts.remove(partition).ok_or_else(unanswered)??.position;
            let end = ends.remove(partition).ok_or_else(unanswered)??.position;
            if start.offset < 0 || end.offset < start.offset {
                return Err(unanswered());
            }
            let bounds = LogBounds { start: start.offset, end: end.offset };
            Ok((LogState { bounds, topic_id, compaction: None }, end.epoch))
        };
        Ok(partitions.iter().map(|partition| (partition.clone(), log(partition))).collect())
    }

    /// A search connects and logs in anew, so on a slow network or machine a fixed time limit would
    /// end every attempt. It therefore gets twice the time that the last one took.
    pub(crate) fn find_truncations(
        &self,
        positions: &[(&TopicPartition, Position)],
    ) -> FirstOffsets {
        if positions.is_empty() {
            return Vec::new();
        }
        let timeout = (2 * *self.last_search.lock()).clamp(TIMEOUT, LONGEST_SEARCH);
        let began = Instant::now();
        let found = self.search.find_truncations(positions, timeout);
        *self.last_search.lock() = began.elapsed();
        found
    }
}

/// Adds to a partition's answer, or makes it an error.
fn fill_in<T>(
    answers: &mut Answers<LookupResult>,
    partition: &TopicPartition,
    found: Result<T, Error>,
    set: fn(&mut LookupResult, T),
) {
    match (answers.get_mut(partition), found) {
        (Some(Ok(result)), Ok(value)) => set(result, value),
        (Some(answer), Err(error)) => *answer = Err(error),
        _ => {}
    }
}
