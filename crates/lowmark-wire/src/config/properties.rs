//! Sorts librdkafka's properties by what they mean for this fetcher.

use std::collections::BTreeMap;
use std::time::Duration;

/// A property that cannot be honoured.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{property} {reason}")]
pub struct PropertyError {
    /// The property's name.
    pub property: String,
    /// Why, as the rest of a sentence. It never quotes the value.
    pub reason: &'static str,
}

impl PropertyError {
    pub(crate) fn new(property: &str, reason: &'static str) -> Self {
        Self { property: property.into(), reason }
    }
}

/// A property that was set, and has no effect on fetching.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnusedProperty {
    /// The property's name.
    pub property: String,
    /// Why, as the rest of a sentence.
    pub reason: &'static str,
}

/// Other names for a property, and the name used here.
const ALIASES: &[(&str, &str)] = &[
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("sasl.oauthbearer.client.credentials.client.id", "sasl.oauthbearer.client.id"),
    ("sasl.oauthbearer.client.credentials.client.secret", "sasl.oauthbearer.client.secret"),
];

// In these lists, a name that ends in a dot stands for every name that starts with it.

/// They are refused, whatever their value.
const REFUSED: &[(&str, &str)] = &[
    ("ssl.engine.", "needs an OpenSSL engine, which lowmark does not load; use `ssl.providers`"),
    #[cfg(windows)]
    ("ssl.ca.certificate.stores", "names stores that lowmark does not read; use `ssl.ca.location`"),
    ("plugin.library.paths", "loads interceptors, which would see no record; wrap the handler"),
    ("test.mock.", "starts a cluster that only librdkafka knows of; use `lowmark::testing`"),
];

/// They have nothing to do with fetching. librdkafka honours them, or warns that they are for
/// producers or deprecated.
const NOT_FOR_FETCHING: &[&str] = &[
    "acks",
    "allow.auto.create.topics",
    "auto.commit.",
    "auto.offset.reset",
    "batch.",
    "bootstrap.servers",
    "builtin.features",
    "compression.",
    "consume.callback.max.messages",
    "coordinator.query.interval.ms",
    "delivery.",
    "enable.auto.",
    "enable.gapless.guarantee",
    "enable.idempotence",
    "enable.partition.eof",
    "enable.random.seed",
    "enable_sasl_queue",
    "enabled_events",
    "fetch.queue.backoff.ms",
    "group.",
    "heartbeat.interval.ms",
    "https.",
    "internal.termination.signal",
    "linger.ms",
    "log.",
    "log_level",
    "max.poll.",
    "message.send.max.retries",
    "message.timeout.ms",
    "metadata.broker.list",
    "metadata.request.timeout.ms",
    "offset.store.",
    "partition.assignment.strategy",
    "partitioner",
    "produce.offset.report",
    "queue.buffering.",
    "queued.",
    "queuing.strategy",
    "reconnect.backoff.jitter.ms",
    "request.required.acks",
    "request.timeout.ms",
    "retries",
    "sasl.kerberos.",
    "sasl.oauthbearer.",
    "session.timeout.ms",
    "share.",
    "socket.blocking.max.ms",
    // librdkafka loads them for the whole process (`rd_kafka_ssl_ctx_load_providers` in
    // rdkafka_ssl.c), and both clients use one OpenSSL.
    "ssl.providers",
    "sticky.partitioning.linger.ms",
    "topic.blacklist",
    "topic.metadata.refresh.fast.cnt",
    "transaction.timeout.ms",
    "transactional.id",
];

const UNKNOWN_VALUE: &str = "has a value that lowmark does not know";

/// The properties that have not been taken yet. Whatever is left at the end must be accounted for.
pub(crate) struct Properties<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Properties<'a> {
    pub(crate) fn new(properties: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(properties.into_iter().map(|(name, value)| (Self::usual_name(name), value)).collect())
    }

    pub(crate) fn usual_name(name: &str) -> &str {
        ALIASES.iter().find(|alias| alias.0 == name).map_or(name, |alias| alias.1)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// librdkafka drops the white space at the start of a text (`rd_kafka_anyconf_set_prop` in
    /// rdkafka_conf.c).
    pub(crate) fn text(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|text| text.trim_ascii_start().into())
    }

    pub(crate) fn exact_text(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(String::from)
    }

    pub(crate) fn number(&mut self, name: &str, default: i32) -> Result<i32, PropertyError> {
        let Some(text) = self.0.remove(name).map(str::trim) else { return Ok(default) };
        // librdkafka reads numbers as C does, and both clients must take the same one.
        let number = match text.strip_prefix('0').filter(|digits| !digits.is_empty()) {
            Some(digits) => match digits.strip_prefix(['x', 'X']) {
                Some(digits) => i32::from_str_radix(digits, 16).ok(),
                None => i32::from_str_radix(digits, 8).ok(),
            },
            None => text.parse().ok(),
        };
        number.ok_or_else(|| PropertyError::new(name, UNKNOWN_VALUE))
    }

    pub(crate) fn size(&mut self, name: &str, default: i32) -> Result<usize, PropertyError> {
        self.number(name, default)?.try_into().map_err(|_| PropertyError::new(name, UNKNOWN_VALUE))
    }

    pub(crate) fn millis(&mut self, name: &str, default: i32) -> Result<Duration, PropertyError> {
        Ok(Duration::from_millis(self.size(name, default)? as u64))
    }

    pub(crate) fn flag(&mut self, name: &str, default: bool) -> Result<bool, PropertyError> {
        let spellings = [
            ("true", true),
            ("t", true),
            ("1", true),
            ("false", false),
            ("f", false),
            ("0", false),
        ];
        self.choice(name, default, &spellings)
    }

    pub(crate) fn choice<T: Copy>(
        &mut self,
        name: &str,
        default: T,
        choices: &[(&str, T)],
    ) -> Result<T, PropertyError> {
        let Some(text) = self.0.remove(name) else { return Ok(default) };
        let choice = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text.trim()));
        choice.map(|choice| choice.1).ok_or_else(|| PropertyError::new(name, UNKNOWN_VALUE))
    }

    /// The names of those that were not taken.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied()
    }

    /// Accounts for every property that was not taken.
    pub(crate) fn finish(self) -> Result<Vec<UnusedProperty>, PropertyError> {
        let mut unused = Vec::new();
        for name in self.0.into_keys() {
            // librdkafka takes a topic's property with and without this prefix.
            let bare = name.strip_prefix("topic.").unwrap_or(name);
            let matches = |listed: &&str| {
                let is_prefix = listed.ends_with('.');
                [name, bare].iter().any(|n| n == listed || is_prefix && n.starts_with(listed))
            };
            if let Some((_, reason)) = REFUSED.iter().find(|(listed, _)| matches(listed)) {
                return Err(PropertyError::new(name, reason));
            }
            if !NOT_FOR_FETCHING.iter().any(matches) {
                let reason = "applies to membership, commits and lookups, but not to fetching";
                unused.push(UnusedProperty { property: name.into(), reason });
            }
        }
        Ok(unused)
    }
}
