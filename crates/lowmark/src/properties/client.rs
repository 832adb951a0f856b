//! The properties of an ordinary client.

use std::time::SystemTime;

use lowmark_core::parse_choice;
use lowmark_kafka::Properties;
use lowmark_kafka::java::{JAVA_LOGIN_PROPERTIES, JavaSettings, translate_sasl, translate_tls};

use super::own::{millis, switch};
use crate::{Builder, Start};

/// Other names for librdkafka's properties, most of them Java's.
const ALIASES: [(&str, &str); 5] = [
    ("metadata.broker.list", "bootstrap.servers"),
    ("auto.commit.enable", "enable.auto.commit"),
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
];

/// librdkafka's error for these does not list the values.
const CHOICES: [(&str, &str); 4] = [
    ("security.protocol", "plaintext, ssl, sasl_plaintext or sasl_ssl"),
    ("isolation.level", "read_committed or read_uncommitted"),
    ("group.protocol", "classic or consumer"),
    ("ssl.endpoint.identification.algorithm", "https or none"),
];

/// Translates what Java's client spreads over several properties.
pub(super) fn translate(all: &mut JavaSettings) -> Result<(), String> {
    if let Some(brokers) = all.remove(ALIASES[0].0) {
        all.entry(ALIASES[0].1.to_owned()).or_insert(brokers);
    }
    // Without these it is librdkafka's login, which calls on the builder may complete.
    if JAVA_LOGIN_PROPERTIES.iter().any(|it| all.contains_key(*it)) {
        translate_sasl(all)?;
    }
    translate_tls(all)
}

/// Whether [`apply`] knows a property of this name.
pub(super) fn is_known(name: &str) -> bool {
    Properties::is_known(usual_name(name))
}

fn usual_name(name: &str) -> &str {
    ALIASES.iter().find(|alias| alias.0 == name).map_or(name, |alias| alias.1)
}

/// The error says what was expected.
pub(super) fn apply(builder: Builder, name: &str, value: &str) -> Result<Builder, String> {
    let name = usual_name(name);
    let value = match (name, value) {
        ("auto.offset.reset", _) => return Ok(builder.start(start(value)?)),
        ("auto.commit.interval.ms", _) => return Ok(builder.commit_interval(millis(value, 1)?)),
        // Either way lowmark commits what has finished, which is what both values are set for.
        ("enable.auto.commit", _) => return switch(value).map(|_| builder),
        ("partition.assignment.strategy", _) => assignors(value)?,
        // Both mean the system's default.
        ("socket.receive.buffer.bytes" | "socket.send.buffer.bytes", "-1") => "0".to_owned(),
        _ => value.to_owned(),
    };
    if name.starts_with("config.providers") {
        return Err("it is not supported; expected the values themselves".to_owned());
    }
    if !Properties::is_known(name) {
        return Err("neither librdkafka nor Java's consumer has this property; expected one of theirs, or one of lowmark's own".to_owned());
    }
    let Err(error) = Properties::check(name, &value) else { return Ok(builder.set(name, value)) };
    let choices = CHOICES
        .iter()
        .find(|it| it.0 == name)
        .filter(|_| error.message.starts_with("Invalid value"));
    Err(match choices {
        Some((_, choices)) => format!("expected {choices}"),
        None if error.message.starts_with("Invalid value for") => {
            "expected a whole number".to_owned()
        }
        None if error.message.starts_with("Invalid value") => {
            "expected one of the values in librdkafka's CONFIGURATION.md".to_owned()
        }
        None => error.message.replace(&format!("\"{value}\""), "that is given").trim().to_owned(),
    })
}

fn start(value: &str) -> Result<Start, String> {
    let ago = value.strip_prefix("by_duration:").and_then(|it| it.parse::<jiff::Span>().ok());
    let ago = ago.and_then(|it| {
        it.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    });
    if let Some(time) = ago.and_then(|ago| SystemTime::now().checked_sub(ago)) {
        return Ok(Start::At(time));
    }
    let (earliest, latest) = (Start::Earliest, Start::Latest);
    let choices = [
        ("earliest", earliest),
        ("smallest", earliest),
        ("beginning", earliest),
        ("latest", latest),
        ("largest", latest),
        ("end", latest),
    ];
    parse_choice(value, &choices).map_err(|_| {
        "expected earliest, latest or by_duration:PT1H; to stop when a position leaves the log, set lowmark.out.of.range to stop".to_owned()
    })
}

/// librdkafka cannot offer an eager and a cooperative assignor at once, as Java's default does. Java's
/// client is eager then, so the eager ones are kept.
fn assignors(value: &str) -> Result<String, String> {
    const COOPERATIVE: &str = "cooperative-sticky";
    let name = |it: &str| match it.trim().trim_start_matches("org.apache.kafka.clients.consumer.") {
        "range" | "RangeAssignor" => Ok("range"),
        "roundrobin" | "RoundRobinAssignor" => Ok("roundrobin"),
        COOPERATIVE | "CooperativeStickyAssignor" => Ok(COOPERATIVE),
        _ => {
            Err("expected range, roundrobin or cooperative-sticky, or Java's class for one of them"
                .to_owned())
        }
    };
    let mut names: Vec<_> = value.split(',').map(name).collect::<Result<_, _>>()?;
    names.retain(|name| *name != COOPERATIVE);
    Ok(if names.is_empty() { COOPERATIVE.to_owned() } else { names.join(",") })
}
