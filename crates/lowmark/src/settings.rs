//! A consumer's settings, their defaults, and the one place where they are checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use lowmark_core::{
    Backoff, LONGEST_WAIT, LaneRules, Limits, ParkingLimits, Policy, ReadAheadLimits,
    ThrottleLimits, TopicId,
};
use lowmark_kafka::{ConsumerConfig, Properties};
use lowmark_wire::{ProduceConfig, Purpose};

use crate::fetcher::FetcherSetup;
use crate::hooks::Callback;
use crate::lanes::LaneBy;
use crate::patterns::TopicPatterns;
use crate::properties::warn_if_unused_in_set;
use crate::store::backend::Store;
use crate::worker::SpanLevels;
use crate::{
    Assigned, Committed, DeadLetter, Decision, Error, ErrorKind, Failure, OAuthToken, Order,
    OutOfRange, Record, Revoked, Start, TopicPartition,
};

pub(crate) type OnCommit = Box<dyn FnMut(Result<Committed, Error>) + Send>;
pub(crate) type OnFailure = Box<dyn Fn(&Record, &Failure, Decision) -> Decision + Send + Sync>;

/// The time that a rebalance needs besides its three deadlines.
const REBALANCE_SLACK: Duration = Duration::from_secs(1);
/// A hook or a store that reads from Kafka may have to wait for a dead owner's transaction. The broker
/// aborts that after the outputs' `transaction.timeout.ms` of 20 s, and up to 10 s more.
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// A short `max.poll.interval.ms` cuts that default down to no less than this.
const SHORTEST_HOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest string in Kafka's protocol.
const LONGEST_STRING: usize = i16::MAX as usize;

/// What to read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
    pub(crate) topics: BTreeSet<String>,
    pub(crate) patterns: BTreeSet<String>,
    pub(crate) fixed: Vec<TopicPartition>,
}

#[derive(Default)]
pub(crate) struct Callbacks {
    pub(crate) on_assign: Option<Callback<Assigned>>,
    pub(crate) on_revoke: Option<Callback<Revoked>>,
    pub(crate) on_commit: Option<OnCommit>,
    pub(crate) on_failure: Option<OnFailure>,
    pub(crate) lane_by: Option<LaneBy>,
    pub(crate) oauth_token: Option<Callback<(), OAuthToken>>,
    pub(crate) offset_store: Option<Arc<dyn Store>>,
    pub(crate) shutdown_on: Vec<BoxFuture<'static, ()>>,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) brokers: String,
    pub(crate) group: String,
    pub(crate) properties: Properties,
    pub(crate) sources: Sources,
    /// The ids that were given to `mirror_of`.
    pub(crate) mirrored: Vec<String>,
    pub(crate) limits: Limits,
    pub(crate) priorities: BTreeMap<String, u32>,
    pub(crate) member: lowmark_core::Settings,
    /// Whether the user has set it.
    pub(crate) has_commit_interval: bool,
    /// The same.
    pub(crate) has_hook_timeout: bool,
    pub(crate) policy: Policy,
    pub(crate) dead_letter: Option<DeadLetter>,
    pub(crate) handler_timeout: Option<Duration>,
    pub(crate) span_levels: SpanLevels,
    pub(crate) startup_timeout: Duration,
}

/// The clients' checked properties, and the settings that had to be parsed.
pub(crate) struct Clients {
    pub(crate) consumer: ConsumerConfig,
    pub(crate) fetcher: FetcherSetup,
    pub(crate) dead_letter: Option<(String, ProduceConfig)>,
    pub(crate) output: Option<ProduceConfig>,
    pub(crate) patterns: TopicPatterns,
    pub(crate) mirrored: Vec<TopicId>,
}

impl Settings {
    pub(crate) fn new(brokers: String, group: String) -> Self {
        Self {
            brokers,
            group,
            properties: Properties::default(),
            sources: Sources::default(),
            mirrored: Vec::new(),
            limits: Limits {
                order: Order::Key,
                concurrency: 256,
                memory_budget: 256 << 20,
                rate: None,
                read_ahead: ReadAheadLimits::DEFAULT,
                parking: ParkingLimits::DEFAULT,
                quick_workers: Limits::QUICK_WORKERS,
                throttle: Some(ThrottleLimits::DEFAULT),
                lanes: LaneRules::NONE,
            },
            priorities: BTreeMap::new(),
            member: lowmark_core::Settings {
                start: Start::Earliest,
                end: None,
                built_at: SystemTime::now(),
                out_of_range: OutOfRange::Continue,
                commit_interval: Some(Duration::from_secs(1)),
                checkpoint_limit: 4096,
                drain_timeout: Duration::from_secs(10),
                hook_timeout: HOOK_TIMEOUT,
                close_timeout: Duration::from_secs(5),
            },
            has_commit_interval: false,
            has_hook_timeout: false,
            policy: Policy {
                backoff: Backoff {
                    first: Duration::from_millis(100),
                    cap: Duration::from_secs(30),
                },
                max_attempts: None,
                give_up: Decision::Stop,
            },
            dead_letter: None,
            handler_timeout: None,
            span_levels: SpanLevels::DEFAULT,
            startup_timeout: Duration::from_secs(30),
        }
    }

    pub(crate) fn check(&mut self, callbacks: &Callbacks) -> Result<Clients, Error> {
        let (limits, member, policy) = (self.limits, self.member, self.policy);
        require(
            self.brokers.split(',').any(|b| !b.trim().is_empty()),
            "the list of brokers is empty",
        )?;
        require(!self.group.trim().is_empty(), "the group's name is empty")?;
        require(self.group.len() <= LONGEST_STRING, "the group's name is over 32,767 bytes")?;
        self.sources.check()?;
        require(limits.concurrency > 0, "concurrency must be at least 1")?;
        require(limits.memory_budget > 0, "memory_budget must be at least 1 byte")?;
        require(limits.rate != Some(0), "rate_limit must be at least 1; use `Control::pause`")?;
        self.check_lanes()?;
        self.check_priorities()?;
        require(policy.max_attempts != Some(0), "max_attempts must be at least 1")?;
        require(policy.backoff.first <= policy.backoff.cap, "the first back-off is above its cap")?;
        require(
            member.checkpoint_limit <= LONGEST_STRING,
            "checkpoint_limit is over 32,767 bytes",
        )?;
        for (name, duration) in [
            ("commit_interval", member.commit_interval),
            ("close_timeout", Some(member.close_timeout)),
            ("hook_timeout", Some(member.hook_timeout)),
            ("handler_timeout", self.handler_timeout),
            ("startup_timeout", Some(self.startup_timeout)),
        ] {
            require(duration != Some(Duration::ZERO), format!("{name} must be above zero"))?;
        }

        let consumer = ConsumerConfig::new(&self.brokers, &self.group, &self.properties)
            .map_err(Error::client)?;
        let has_hook = callbacks.on_assign.is_some() || callbacks.on_revoke.is_some();
        let mut needed = member.drain_timeout + member.close_timeout + REBALANCE_SLACK;
        if has_hook {
            if !self.has_hook_timeout {
                let left = consumer.max_poll_interval().saturating_sub(needed);
                self.member.hook_timeout = left.clamp(SHORTEST_HOOK_TIMEOUT, HOOK_TIMEOUT);
            }
            needed += self.member.hook_timeout;
        }
        require(
            !self.sources.fixed.is_empty() || needed <= consumer.max_poll_interval(),
            format!(
                "a rebalance can take {needed:?} (drain_timeout, hook_timeout if there is a hook, \
                 close_timeout and a second), which does not fit in max.poll.interval.ms ({:?})",
                consumer.max_poll_interval()
            ),
        )?;
        let tokens = crate::oauth::choose_tokens(self, callbacks.oauth_token.is_some())?;
        let dead_letter = self.dead_letter.as_ref().map(|to| self.check_dead_letter(to, &consumer));
        let dead_letter = dead_letter.transpose()?;
        let (blacklist, dead_letters) =
            (self.properties.get("topic.blacklist"), self.local_dead_letter_topic());
        let patterns = TopicPatterns::new(&self.sources.patterns, blacklist, dead_letters)?;
        let parse = |id: &String| {
            id.parse()
                .map_err(|why| Error::new(ErrorKind::Config, format!("mirror_of({id:?}): {why}")))
        };
        let mirrored = self.mirrored.iter().map(parse).collect::<Result<_, _>>()?;
        self.properties.iter().for_each(|(name, _)| warn_if_unused_in_set(name));
        let names = (&*self.brokers, &*self.group);
        let fetcher = FetcherSetup::new(names, &self.properties, limits.memory_budget, tokens)?;
        Ok(Clients { consumer, fetcher, dead_letter, output: None, patterns, mirrored })
    }

    fn check_priorities(&self) -> Result<(), Error> {
        for (topic, &weight) in &self.priorities {
            check_topic(topic)?;
            require(weight > 0, format!("the priority of {topic:?} must be at least 1"))?;
            let is_named = self.sources.named().iter().any(|it| it.topic() == topic);
            require(
                is_named || !self.sources.patterns.is_empty(),
                format!("{topic:?} has a priority, but is not among the topics to read"),
            )?;
        }
        Ok(())
    }

    fn check_lanes(&self) -> Result<(), Error> {
        let Limits { order, lanes, .. } = self.limits;
        require(lanes.rate != Some(0), "lane_rate_limit must be at least 1")?;
        require(
            lanes.name.is_none() || order == Order::Key,
            format!("lane_by gives the lanes, so the order cannot be {order:?}"),
        )?;
        require(
            order != Order::Unordered || lanes.rate.is_none() && !lanes.latest_only,
            "lane_rate_limit and latest_only need lanes, and under Order::Unordered no two records share one",
        )
    }

    /// The dead-letter topic, unless it is on another cluster.
    fn local_dead_letter_topic(&self) -> Option<&str> {
        let is_local = |to: &&DeadLetter| to.properties.get("bootstrap.servers").is_none();
        self.dead_letter.as_ref().filter(is_local).map(|to| to.topic.as_str())
    }

    fn check_dead_letter(
        &self,
        DeadLetter { topic, properties }: &DeadLetter,
        consumer: &ConsumerConfig,
    ) -> Result<(String, ProduceConfig), Error> {
        check_topic(topic)?;
        require(
            self.sources
                .named()
                .iter()
                .all(|it| Some(it.topic()) != self.local_dead_letter_topic()),
            format!(
                "the dead-letter topic {topic:?} is also consumed, so its records would circle"
            ),
        )?;
        let config =
            ProduceConfig::new(Purpose::DeadLetters, consumer.connecting(), properties.iter())
                .map_err(|error| Error::new(ErrorKind::Config, format!("dead letters: {error}")))?;
        Ok((topic.clone(), config))
    }
}

impl Sources {
    /// The partitions that must exist. Partition 0 stands for a whole topic.
    pub(crate) fn named(&self) -> Vec<TopicPartition> {
        let topics = self.topics.iter().map(|topic| TopicPartition::new(topic, 0));
        topics.chain(self.fixed.iter().cloned()).collect()
    }

    fn check(&self) -> Result<(), Error> {
        let subscribes = !self.topics.is_empty() || !self.patterns.is_empty();
        require(
            subscribes || !self.fixed.is_empty(),
            "there is nothing to read: give a topic, a topic_pattern or partitions",
        )?;
        require(
            !subscribes || self.fixed.is_empty(),
            "fixed partitions cannot be combined with a topic or a topic_pattern",
        )?;
        for partition in self.named() {
            check_topic(partition.topic())?;
            require(partition.partition() >= 0, format!("{partition} has a negative number"))?;
        }
        let usable = |pattern: &String| !pattern.is_empty() && !pattern.contains('\0');
        require(self.patterns.iter().all(usable), "a topic_pattern is empty or contains a NUL")
    }
}

pub(crate) fn check_topic(name: &str) -> Result<(), Error> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    require(
        (1..=249).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != "..",
        format!(
            "{:?} is not a topic name: Kafka allows up to 249 of a-z, A-Z, 0-9, '.', '_' and '-'",
            &name[..name.floor_char_boundary(300)]
        ),
    )
}

pub(crate) fn require(holds: bool, otherwise: impl ToString) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Config, otherwise)) }
}

/// Keeps sums of waits, and instants that they are added to, from overflowing.
pub(crate) fn bounded(wait: Duration) -> Duration {
    wait.min(LONGEST_WAIT)
}
