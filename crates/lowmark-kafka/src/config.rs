//! The client's properties: lowmark's defaults, the user's, and those that lowmark must control.

use std::fmt;
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};

use crate::ffi::{Client, Role};

/// librdkafka properties, in the order they were set. `Debug` leaves the values out.
#[derive(Clone, Default)]
pub struct Properties(Vec<(String, String)>);

impl Properties {
    /// Sets a property, replacing an earlier value.
    pub fn set(&mut self, name: impl Into<String>, value: impl ToString) -> &mut Self {
        let name = name.into();
        self.remove(&name);
        self.0.push((name, value.to_string()));
        self
    }

    /// A property's value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// Whether a property has to do with reaching a cluster and logging in.
    pub fn is_for_connecting(name: &str) -> bool {
        CONNECTION_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether librdkafka has a property of this name.
    pub fn is_known(name: &str) -> bool {
        Client::has_property(name)
    }

    /// Checks one property by itself.
    pub fn check(name: &str, value: &str) -> Result<(), Error> {
        Client::check_property(name, value)
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| known != name);
    }

    pub(crate) fn has_consumer_protocol(&self) -> bool {
        self.get("group.protocol").is_some_and(|name| name.eq_ignore_ascii_case("consumer"))
    }

    /// The names and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn extend<'a>(&mut self, properties: impl IntoIterator<Item = (&'a str, &'a str)>) {
        for (name, value) in properties {
            self.set(name, value);
        }
    }

    /// Sets the properties that lowmark controls. The user may repeat a value, but not change it.
    pub(crate) fn pin(&mut self, pinned: &[Pinned]) -> Result<(), Error> {
        for (name, value) in self.iter() {
            // librdkafka takes a topic's property with and without this prefix.
            let bare = name.strip_prefix("topic.").unwrap_or(name);
            let differs = |pin: &&Pinned| {
                pin.names.contains(&bare)
                    && !pin.values.iter().any(|v| v.eq_ignore_ascii_case(value))
            };
            if let Some(pin) = pinned.iter().find(differs) {
                return Err(Error::new(
                    Cause::Config,
                    format!("{name}={value} is refused: {}", pin.reason),
                ));
            }
        }
        self.extend(pinned.iter().filter_map(|pin| Some((pin.names[0], *pin.values.first()?))));
        Ok(())
    }

    /// Only librdkafka can find unknown names, bad values, conflicts and unreadable certificates,
    /// so this makes an instance that knows no broker.
    pub(crate) fn validate(&self, role: Role) -> Result<(), Error> {
        let mut offline = self.clone();
        offline.0.retain(|(name, _)| !BROKER_LISTS.contains(&name.as_str()));
        Client::new(role, offline.set("log_level", 0).iter()).map(drop)
    }
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

pub(crate) struct Pinned {
    /// The name and its aliases.
    pub(crate) names: &'static [&'static str],
    /// The value and its other spellings; none if the user may not set it at all.
    pub(crate) values: &'static [&'static str],
    pub(crate) reason: &'static str,
}

pub(crate) const BROKER_LISTS: &[&str] = &["bootstrap.servers", "metadata.broker.list"];

const CONSUMER_PINS: &[Pinned] = &[
    Pinned {
        names: &["enable.auto.commit", "auto.commit.enable"],
        values: &["false", "f", "0"],
        reason: "the client would commit records that have not finished; use `commit_interval`",
    },
    Pinned {
        names: &["auto.offset.reset"],
        values: &["error"],
        reason: "the client would skip records without a word; use `start` and `out_of_range`",
    },
    Pinned { names: &["group.id"], values: &[], reason: "give the group to `Consumer::builder`" },
    Pinned { names: BROKER_LISTS, values: &[], reason: "give the brokers to `Consumer::builder`" },
];

/// What another client needs in order to reach the same cluster as the same user.
const CONNECTION_PREFIXES: &[&str] = &[
    "api.version.",
    "bootstrap.",
    "broker.",
    "client.",
    "connections.",
    "debug",
    "enable.sasl.",
    "enable.ssl.",
    "https.",
    "log_level",
    "reconnect.",
    "sasl.",
    "security.",
    "socket.",
    "ssl.",
];

/// The checked properties of a consumer.
#[derive(Clone, Debug)]
pub struct ConsumerConfig(pub(crate) Properties);

impl ConsumerConfig {
    /// Adds lowmark's settings to the user's, and checks them all. It uses no network.
    pub fn new(brokers: &str, group: &str, user: &Properties) -> Result<Self, Error> {
        let mut all = Properties::default();
        all.set("client.id", "lowmark")
            // New partitions and matching topics are found this soon.
            .set("topic.metadata.refresh.interval.ms", 30_000);
        if !user.has_consumer_protocol() {
            all.set("partition.assignment.strategy", "cooperative-sticky");
        }
        all.extend(user.iter());
        all.pin(CONSUMER_PINS)?;
        all.set("group.id", group).set("bootstrap.servers", brokers);
        all.validate(Role::Consumer)?;
        Ok(Self(all))
    }

    /// The time within which the broker wants a rebalance answered.
    pub fn max_poll_interval(&self) -> Duration {
        let set = self.0.get("max.poll.interval.ms").and_then(|ms| ms.trim().parse().ok());
        Duration::from_millis(set.unwrap_or(300_000))
    }

    /// Whether a consumer sees only committed transactions.
    pub fn reads_committed(&self) -> bool {
        self.0.get("isolation.level").is_none_or(|it| !it.eq_ignore_ascii_case("read_uncommitted"))
    }

    /// How often new topics are looked for, unless that is turned off.
    pub fn metadata_refresh_interval(&self) -> Option<Duration> {
        let millis = self.0.get("topic.metadata.refresh.interval.ms")?.trim().parse().ok();
        millis.filter(|&millis| millis > 0).map(Duration::from_millis)
    }

    /// Whether the group speaks `group.protocol=consumer` (KIP-848).
    pub fn has_consumer_protocol(&self) -> bool {
        self.0.has_consumer_protocol()
    }

    /// Whether this is a static member under the classic protocol.
    pub fn is_classic_and_static(&self) -> bool {
        self.0.get("group.instance.id").is_some() && !self.0.has_consumer_protocol()
    }

    /// The brokers, as they were given.
    pub fn brokers(&self) -> &str {
        self.0.get("bootstrap.servers").expect("`new` sets it")
    }

    /// The user's properties, with lowmark's.
    pub fn properties(&self) -> &Properties {
        &self.0
    }

    /// What a producer starts from: the same brokers and credentials.
    pub fn connecting(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter(|(name, _)| Properties::is_for_connecting(name))
    }
}
