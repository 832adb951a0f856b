//! The relay's options, and the consumer that they describe.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgGroup, Args};
use lowmark::{Builder, DeadLetter, End, Order, Output, Start};

use crate::options::{duration, log_in, period, property, whole_name_regex};

/// Send each record to an HTTP service, thousands at once and in key order.
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).multiple(true), after_help = "\
The service answers 2xx when a record is done; 400, 413, 415 or 422 if it never will be; and 429 or 503 with
Retry-After to be asked later. Anything else is retried. The admin routes take their token from
LOWMARK_ADMIN_TOKEN, or from --admin-token-file.

Examples:
  lowmark relay --bootstrap-server localhost:9092 --group billing --topic orders --url http://127.0.0.1:8080/orders
  lowmark relay --bootstrap-server localhost:9092 --group enricher --topic orders --url http://127.0.0.1:8080/enrich \\
      --output-topic orders.enriched --exactly-once --dead-letter orders.dead --listen 127.0.0.1:8081")]
pub(crate) struct RelayArgs {
    /// The cluster. Put commas between several brokers.
    #[arg(
        long,
        env = "LOWMARK_BOOTSTRAP_SERVER",
        required_unless_present = "command_config",
        value_name = "HOST:PORT",
        help_heading = "Connection"
    )]
    bootstrap_server: Option<String>,
    /// A client's properties file, with Java's names or librdkafka's, for the brokers and the login.
    #[arg(long, env = "LOWMARK_COMMAND_CONFIG", value_name = "FILE", help_heading = "Connection")]
    command_config: Option<PathBuf>,
    /// Set a client's property, over the file's. Repeat it, or give one on each line.
    #[arg(
        short = 'X',
        long,
        env = "LOWMARK_PROPERTY",
        hide_env_values = true,
        value_name = "NAME=VALUE",
        help_heading = "Connection"
    )]
    property: Vec<String>,

    /// The consumer group.
    #[arg(long, env = "LOWMARK_GROUP", help_heading = "What to read")]
    group: String,
    /// A topic. Repeat it, or put commas between several.
    #[arg(
        long,
        env = "LOWMARK_TOPIC",
        value_delimiter = ',',
        group = "source",
        help_heading = "What to read"
    )]
    topic: Vec<String>,
    /// Every topic whose whole name matches.
    #[arg(
        long,
        env = "LOWMARK_TOPIC_PATTERN",
        value_name = "REGEX",
        group = "source",
        help_heading = "What to read"
    )]
    topic_pattern: Option<String>,
    /// Where a partition without a commit starts: earliest (the default), latest, or a time.
    #[arg(long, env = "LOWMARK_START", help_heading = "What to read")]
    start: Option<Start>,
    /// Exit once the group has finished all before this end: at-start, or a time such as 2030-01-31T12:00:00Z.
    #[arg(long, env = "LOWMARK_UNTIL", value_name = "END", help_heading = "What to read")]
    until: Option<End>,

    /// Where each record is posted.
    #[arg(long, env = "LOWMARK_URL", hide_env_values = true, help_heading = "The service")]
    pub(super) url: String,
    /// A header for every request. Repeat it, or give one on each line. Keep a secret off the command line.
    #[arg(
        long,
        env = "LOWMARK_HEADER",
        hide_env_values = true,
        value_name = "NAME: VALUE",
        help_heading = "The service"
    )]
    pub(super) header: Vec<String>,
    /// A file with such a header on each line.
    #[arg(long, env = "LOWMARK_HEADER_FILE", value_name = "FILE", help_heading = "The service")]
    pub(super) header_file: Option<PathBuf>,
    /// How long a request and its whole answer may take.
    #[arg(long, env = "LOWMARK_REQUEST_TIMEOUT", value_name = "TIME", value_parser = period, default_value = "30s", help_heading = "The service")]
    pub(super) request_timeout: Duration,
    /// The largest body of an answer. A larger one is a permanent failure.
    #[arg(
        long,
        env = "LOWMARK_MAX_ANSWER_BYTES",
        value_name = "BYTES",
        default_value_t = 1_000_000,
        help_heading = "The service"
    )]
    pub(super) max_answer_bytes: usize,

    /// Which records run one after another: key (the default), partition or unordered.
    #[arg(long, env = "LOWMARK_ORDER", help_heading = "How records run")]
    order: Option<Order>,
    /// Order by the value of this record header, in place of the key.
    #[arg(
        long,
        env = "LOWMARK_ORDER_BY_HEADER",
        value_name = "NAME",
        conflicts_with = "order",
        help_heading = "How records run"
    )]
    order_by_header: Option<String>,
    /// The most requests at once. The default is 256. Fewer are sent while the service fails.
    #[arg(long, env = "LOWMARK_CONCURRENCY", value_name = "N", help_heading = "How records run")]
    concurrency: Option<usize>,
    /// With false, every slot stays in use while the service is overloaded or down, and every failure counts.
    #[arg(long, env = "LOWMARK_THROTTLE_ON_FAILURE", value_name = "BOOL", value_parser = BoolishValueParser::new(), help_heading = "How records run")]
    throttle_on_failure: Option<bool>,
    /// A topic's weight for the slots and the rate, which is 1 by default. Repeat it, or put commas between several.
    #[arg(
        long,
        env = "LOWMARK_PRIORITY",
        value_name = "TOPIC:WEIGHT",
        value_delimiter = ',',
        help_heading = "How records run"
    )]
    priority: Vec<String>,
    /// The most requests per second.
    #[arg(long, env = "LOWMARK_RATE_LIMIT", value_name = "N", help_heading = "How records run")]
    rate_limit: Option<u32>,
    /// The same for each key, or each value of --order-by-header, in each partition.
    #[arg(
        long,
        env = "LOWMARK_LANE_RATE_LIMIT",
        value_name = "N",
        help_heading = "How records run"
    )]
    lane_rate_limit: Option<u32>,
    /// The memory for records and outputs. The default is 256 MiB.
    #[arg(
        long,
        env = "LOWMARK_MEMORY_BUDGET",
        value_name = "BYTES",
        help_heading = "How records run"
    )]
    memory_budget: Option<usize>,
    /// How long running requests get to finish in a rebalance or a shutdown. The default is 10s.
    #[arg(long, env = "LOWMARK_DRAIN_TIMEOUT", value_name = "TIME", value_parser = duration, help_heading = "How records run")]
    drain_timeout: Option<Duration>,

    /// Give a record up after so many attempts, unless the service as a whole is at fault, overloaded or down.
    #[arg(
        long,
        env = "LOWMARK_MAX_ATTEMPTS",
        value_name = "N",
        help_heading = "Failures and outputs"
    )]
    max_attempts: Option<u32>,
    /// Write the records that fail permanently to this topic. Without it, such a record stops the relay.
    #[arg(
        long,
        env = "LOWMARK_DEAD_LETTER",
        value_name = "TOPIC",
        help_heading = "Failures and outputs"
    )]
    dead_letter: Option<String>,
    /// Write each answer's body, unless it is empty, to this topic under the record's key.
    #[arg(
        long,
        env = "LOWMARK_OUTPUT_TOPIC",
        value_name = "TOPIC",
        help_heading = "Failures and outputs"
    )]
    pub(super) output_topic: Option<String>,
    /// Write those bodies and the dead letters in transactions. The service can still be called twice.
    #[arg(long, env = "LOWMARK_EXACTLY_ONCE", value_parser = BoolishValueParser::new(), help_heading = "Failures and outputs")]
    pub(super) exactly_once: bool,
    /// Set a property of the producer that writes both, such as compression.type=none. Repeat it, or give one on each line.
    #[arg(
        long,
        env = "LOWMARK_PRODUCER_PROPERTY",
        hide_env_values = true,
        value_name = "NAME=VALUE",
        help_heading = "Failures and outputs"
    )]
    producer_property: Vec<String>,

    /// Serve /metrics, the probes and the admin routes here.
    #[arg(long, env = "LOWMARK_LISTEN", value_name = "ADDRESS:PORT", help_heading = "Operating")]
    pub(super) listen: Option<std::net::SocketAddr>,
    /// A file with the token of the admin routes.
    #[arg(long, env = "LOWMARK_ADMIN_TOKEN_FILE", value_name = "FILE", help_heading = "Operating")]
    pub(super) admin_token_file: Option<PathBuf>,
}

/// The wait before a retry. Its cap is short, so that all records run again soon after an outage.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));

impl RelayArgs {
    pub(super) fn builder(&self) -> Result<Builder> {
        if let Some(output) = self.output_topic.as_ref() {
            ensure!(
                !self.reads(output),
                "the topic {output:?} is also a source, so the relay would read its own outputs"
            );
        }
        let properties = Vec::from_iter(lines(&self.property).map(str::to_owned));
        let login =
            log_in(self.bootstrap_server.as_deref(), self.command_config.as_deref(), &properties)?;
        let [first, cap] = [BACKOFF.0, BACKOFF.1].map(|it| it.as_millis().to_string());
        let defaults = [("lowmark.backoff.ms", &*first), ("lowmark.backoff.max.ms", &*cap)];
        let names = [("bootstrap.servers", login.brokers()), ("group.id", &*self.group)];
        let priorities = self.priority.join(",");
        let priorities = (!priorities.is_empty()).then_some(("lowmark.priority", &*priorities));
        let mut builder = Builder::from_properties(
            defaults.into_iter().chain(login.properties()).chain(names).chain(priorities),
        )?;
        builder = self.topic.iter().fold(builder, |builder, topic| builder.topic(topic.trim()));
        builder = self.topic_pattern.iter().fold(builder, Builder::topic_pattern);
        builder = self.start.into_iter().fold(builder, Builder::start);
        builder = self.until.into_iter().fold(builder, Builder::until);
        builder = self.order.into_iter().fold(builder, Builder::order);
        builder = self.concurrency.into_iter().fold(builder, Builder::concurrency);
        builder = self.throttle_on_failure.into_iter().fold(builder, Builder::throttle_on_failure);
        builder = self.rate_limit.into_iter().fold(builder, Builder::rate_limit);
        builder = self.lane_rate_limit.into_iter().fold(builder, Builder::lane_rate_limit);
        builder = self.memory_budget.into_iter().fold(builder, Builder::memory_budget);
        builder = self.drain_timeout.into_iter().fold(builder, Builder::drain_timeout);
        builder = self.max_attempts.into_iter().fold(builder, Builder::max_attempts);
        builder = self.letters()?.into_iter().fold(builder, Builder::dead_letter);
        if let Some(name) = self.order_by_header.clone() {
            builder = builder.lane_by(format!("header {name}"), move |record| {
                record.header(&name).map(<[u8]>::to_vec)
            });
        }
        Ok(builder)
    }

    pub(super) fn output(&self) -> Result<Output> {
        let output =
            if self.exactly_once { Output::exactly_once() } else { Output::at_least_once() };
        Ok(self
            .producer_properties()?
            .into_iter()
            .fold(output, |it, (name, value)| it.set(name, value)))
    }

    fn letters(&self) -> Result<Option<DeadLetter>> {
        let mut properties = self.producer_properties()?;
        ensure!(
            properties.is_empty() || self.dead_letter.is_some() || self.output_topic.is_some(),
            "--producer-property has no effect without --output-topic or --dead-letter"
        );
        // The letters then go through the output's producer.
        if self.exactly_once {
            properties.clear();
        }
        let with_properties = |topic| {
            properties
                .iter()
                .fold(DeadLetter::topic(topic), |it, (name, value)| it.set(name, value))
        };
        Ok(self.dead_letter.as_ref().map(with_properties))
    }

    fn producer_properties(&self) -> Result<Vec<(String, String)>> {
        lines(&self.producer_property).map(property).collect()
    }

    /// The builder reports a pattern that is not valid.
    fn reads(&self, topic: &str) -> bool {
        let pattern = self.topic_pattern.as_deref().and_then(|it| whole_name_regex(it).ok());
        self.topic.iter().any(|it| it.trim() == topic)
            || pattern.is_some_and(|it| it.is_match(topic))
    }
}

/// A variable can hold several values of a flag only as lines.
fn lines(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().flat_map(|it| it.lines()).filter(|line| !line.trim().is_empty())
}
