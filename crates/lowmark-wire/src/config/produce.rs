//! A producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowmark_login::unused_token_properties;

use super::ClientConfig;
use super::properties::{Properties, PropertyError};
use crate::produce::{Codec, Partitioner};

/// Other names for a property, librdkafka's and Java's, and the name used here.
const ALIASES: &[(&str, &str)] = &[
    ("metadata.broker.list", "bootstrap.servers"),
    ("request.required.acks", "acks"),
    ("compression.codec", "compression.type"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("message.timeout.ms", "delivery.timeout.ms"),
    ("message.send.max.retries", "retries"),
    ("max.request.size", "message.max.bytes"),
    ("max.in.flight", "max.in.flight.requests.per.connection"),
    ("metadata.max.age.ms", "topic.metadata.refresh.interval.ms"),
];

/// Why a usual property has no effect. A name stands for every name that starts with it.
const NO_EFFECT: &[(&str, &str)] = &[
    ("queue.buffering.max.", "is refused: the memory budget limits what is queued"),
    ("buffer.memory", "is refused: the memory budget limits what is queued"),
    ("linger.ms", "is refused: the builder's `commit_interval` times the transactions"),
    ("transactional.id", "is refused: only `Output::exactly_once` uses transactions"),
    ("transaction.timeout.ms", "is refused: only `Output::exactly_once` uses transactions"),
    ("socket.timeout.ms", "is refused: request.timeout.ms limits a producer's requests"),
];

/// What a producer is for. That gives its defaults, and what may not be changed.
#[derive(Clone, Debug)]
pub enum Purpose {
    /// Outputs, at least once.
    Outputs,
    /// Outputs, exactly once.
    Transactions(TransactionConfig),
    /// Dead letters.
    DeadLetters,
    /// Dead letters that are sent back.
    Replay,
}

/// Whose offsets the transactions commit, and under which id.
#[derive(Clone, Debug)]
pub struct TransactionConfig {
    /// The transactional id, unless a property replaces it.
    pub id: String,
    /// The transactions' timeout, unless a property replaces it.
    pub timeout: Duration,
    /// The consumer's group.
    pub group: String,
    /// Its `group.instance.id`.
    pub instance_id: Option<String>,
    /// Whether nothing but the transactional id keeps other processes from its partitions.
    pub has_fixed_partitions: bool,
}

/// The settings of a [`Producer`](crate::Producer). `Debug` shows no secret.
#[derive(Clone)]
pub struct ProduceConfig {
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) transaction: Option<TransactionConfig>,
    pub(crate) is_idempotent: bool,
    /// Whether a write sends a partition nothing behind an output that it refuses.
    pub(crate) stops_at_refusal: bool,
    pub(crate) creates_topics: bool,
    pub(crate) partitioner: Partitioner,
    pub(crate) codec: Codec,
    pub(crate) level: Option<i32>,
    /// These sizes are before compression.
    pub(crate) largest_record: usize,
    pub(crate) batch_bytes: usize,
    pub(crate) batch_records: usize,
    pub(crate) request_bytes: usize,
    /// How many bytes of outputs without a key go to one partition, before another is chosen.
    pub(crate) sticky_bytes: usize,
    /// The most connections to one leader.
    pub(crate) connections: usize,
    pub(crate) request_timeout: Duration,
    /// How long a partition may fail within a write, and how often, before its outputs are left to a later one.
    pub(crate) delivery_timeout: Duration,
    pub(crate) retries: u32,
    linger: Duration,
}

impl ProduceConfig {
    /// Reads the properties with which the consumer connects, and on top of them the producer's `own`.
    ///
    /// # Errors
    ///
    /// Names one of its own properties that would have no effect, or break a guarantee.
    pub fn new<'a>(
        purpose: Purpose,
        connecting: impl IntoIterator<Item = (&'a str, &'a str)>,
        own: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, PropertyError> {
        let own = Vec::from_iter(own.into_iter().map(|(name, value)| (usual_name(name), value)));
        let is_own = |name: &str| own.iter().any(|&(known, _)| known == name);
        let refuse = |name, reason| Err(PropertyError::new(name, reason));
        // A key moves when its topic grows, so new partitions are looked for often.
        let defaults = [("topic.metadata.refresh.interval.ms", "3000")];
        let all = Vec::from_iter(defaults.into_iter().chain(connecting).chain(own.iter().copied()));
        let unused_by_tokens = unused_token_properties(all.iter().copied())
            .map_err(|error| PropertyError::new(error.property, error.reason))?;
        let mut set = Properties::new(all);
        let brokers = set.text("bootstrap.servers").unwrap_or_default();
        let client = ClientConfig::take(&brokers, &mut set, 100_000_000)?;
        let config = Self::take(purpose, client, &mut set)?;
        if config.transaction.is_some() && is_own("bootstrap.servers") {
            let reason = "is refused: a transaction commits the group's offsets, so it must be on the consumer's cluster";
            return refuse("bootstrap.servers", reason);
        }
        let mut own_names = own.iter().map(|&(name, _)| name);
        if let Some(name) =
            own_names.find(|it| unused_by_tokens.contains(it) || config.client.login_ignores(it))
        {
            return refuse(
                name,
                "is refused: security.protocol and sasl.mechanism make no use of it",
            );
        }
        let unused = set.names().chain(["socket.timeout.ms"]).find(|name| is_own(name));
        let Some(name) = unused else { return Ok(config) };
        let known = NO_EFFECT.iter().find(|(start, _)| name.starts_with(start));
        refuse(
            name,
            known.map_or("is refused: it has no effect on lowmark's producer", |&(_, why)| why),
        )
    }

    fn take(
        purpose: Purpose,
        client: ClientConfig,
        set: &mut Properties<'_>,
    ) -> Result<Self, PropertyError> {
        let is_for_letters = matches!(purpose, Purpose::DeadLetters | Purpose::Replay);
        // A letter may be written twice anyway, and before Kafka 2.8 idempotence needs a further ACL.
        let may_repeat = matches!(purpose, Purpose::DeadLetters);
        let stops_at_refusal = matches!(purpose, Purpose::Replay);
        let transaction = match purpose {
            Purpose::Transactions(given) => Some(TransactionConfig {
                timeout: Duration::from_millis(positive(
                    set,
                    "transaction.timeout.ms",
                    given.timeout.as_millis() as i32,
                )? as u64),
                id: set.text("transactional.id").unwrap_or(given.id),
                ..given
            }),
            _ => None,
        };
        if set
            .text("acks")
            .is_some_and(|acks| !["all", "-1"].contains(&&*acks.trim().to_lowercase()))
        {
            let reason = "must be `all`: a record that not every in-sync replica has can be lost";
            return Err(PropertyError::new("acks", reason));
        }
        let is_idempotent = set.flag("enable.idempotence", !may_repeat)?;
        if !is_idempotent && !may_repeat {
            let reason = "must be `true`: a retry could change the order of a lane's outputs";
            return Err(PropertyError::new("enable.idempotence", reason));
        }
        // A letter may have fitted its own topic only because it was compressed, and gzip compresses best
        // of what every broker knows.
        let (codec, level) =
            take_codec(set, if is_for_letters { Codec::Gzip } else { Codec::Lz4 })?;
        // The second is just under the broker's default `socket.request.max.bytes`. It answers a larger request
        // only by closing the connection.
        let largest_record = positive(
            set,
            "message.max.bytes",
            if is_for_letters { 1_000_000_000 } else { 100_000_000 },
        )?;
        let batch_bytes = positive(set, "batch.size", 1_000_000)?.min(largest_record);
        let longest = transaction.as_ref().map_or(lowmark_core::LONGEST_WAIT, |it| it.timeout);
        // A commit that has got no answer is then repeated before its transaction times out.
        let default_timeout =
            transaction.as_ref().map_or(30_000, |it| (it.timeout.as_millis() as i32 / 2).max(1));
        let request_timeout = positive(set, "request.timeout.ms", default_timeout)?;
        // librdkafka takes 0 for no limit.
        let delivery_timeout =
            Some(set.millis("delivery.timeout.ms", 2000)?).filter(|it| !it.is_zero());
        Ok(Self {
            client: client.into(),
            is_idempotent,
            stops_at_refusal,
            creates_topics: set.flag("allow.auto.create.topics", false)?,
            partitioner: set.choice(
                "partitioner",
                Partitioner::Murmur2Random,
                &Partitioner::NAMES,
            )?,
            codec,
            level,
            largest_record,
            batch_bytes,
            batch_records: positive(set, "batch.num.messages", 10_000)?,
            // Event Hubs takes a little more than this.
            request_bytes: batch_bytes.max(1_000_000).min(largest_record),
            sticky_bytes: batch_bytes.min(64 << 10),
            connections: positive(set, "max.in.flight.requests.per.connection", 2)?.min(16),
            request_timeout: Duration::from_millis(request_timeout as u64).min(longest),
            delivery_timeout: delivery_timeout.map_or(longest, |it| it.min(longest)),
            retries: set.size("retries", i32::MAX)? as u32,
            linger: match transaction {
                Some(_) => Duration::ZERO,
                None => set.millis("linger.ms", if is_for_letters { 0 } else { 3 })?,
            },
            transaction,
        })
    }

    /// The transactional id, if it uses transactions.
    pub fn transactional_id(&self) -> Option<&str> {
        self.transaction.as_ref().map(|it| &*it.id)
    }

    /// How long records may wait for others to be written with.
    pub fn linger(&self) -> Duration {
        self.linger
    }
}

impl fmt::Debug for ProduceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProduceConfig")
            .field("bootstrap", &self.client.bootstrap)
            .field("transaction", &self.transaction)
            .finish_non_exhaustive()
    }
}

fn usual_name(name: &str) -> &str {
    // librdkafka takes a topic's property with and without this prefix.
    let bare =
        name.strip_prefix("topic.").filter(|it| !it.starts_with("metadata.")).unwrap_or(name);
    ALIASES
        .iter()
        .find(|(alias, _)| *alias == bare)
        .map_or(Properties::usual_name(bare), |(_, usual)| usual)
}

fn positive(set: &mut Properties<'_>, name: &str, default: i32) -> Result<usize, PropertyError> {
    Some(set.size(name, default)?)
        .filter(|&size| size > 0)
        .ok_or_else(|| PropertyError::new(name, "must be at least 1"))
}

fn take_codec(
    set: &mut Properties<'_>,
    default: Codec,
) -> Result<(Codec, Option<i32>), PropertyError> {
    let names = [
        ("none", Codec::None),
        ("gzip", Codec::Gzip),
        ("snappy", Codec::Snappy),
        ("lz4", Codec::Lz4),
        ("zstd", Codec::Zstd),
    ];
    let codec = set.choice("compression.type", default, &names)?;
    let level = Some(set.number("compression.level", -1)?).filter(|&level| level != -1);
    if level.is_some_and(|level| codec.levels().is_none_or(|levels| !levels.contains(&level))) {
        let reason = "is not a level of the codec: gzip has 0 to 9, lz4 0 to 12, and zstd 1 to 22";
        return Err(PropertyError::new("compression.level", reason));
    }
    Ok((codec, level))
}
