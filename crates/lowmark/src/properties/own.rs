//! lowmark's own settings as properties.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use lowmark_core::{ParseSettingError, parse_choice};

use super::Spelling;
use crate::{Builder, Level};

/// Changes a builder, or says what was expected.
type Setter = fn(Builder, &str) -> Result<Builder, String>;

/// Each name follows `lowmark.`.
const SETTINGS: [(&str, Setter); 29] = [
    ("topics", |b, v| Ok(list(v).fold(b, Builder::topic))),
    ("topic.pattern", |b, v| Ok(b.topic_pattern(v))),
    ("start", |b, v| Ok(b.start(choice(v)?))),
    ("until", |b, v| Ok(b.until(choice(v)?))),
    ("out.of.range", |b, v| Ok(b.out_of_range(choice(v)?))),
    ("mirror.of", |b, v| Ok(list(v).fold(b, Builder::mirror_of))),
    ("order", |b, v| Ok(b.order(choice(v)?))),
    ("concurrency", |b, v| Ok(b.concurrency(number(v, 1)?))),
    ("throttle.on.failure", |b, v| Ok(b.throttle_on_failure(switch(v)?))),
    ("priority", |b, v| list(v).try_fold(b, priority)),
    ("rate.limit", |b, v| Ok(b.rate_limit(number(v, 1)?))),
    ("lane.rate.limit", |b, v| Ok(b.lane_rate_limit(number(v, 1)?))),
    ("latest.only", |b, v| Ok(if switch(v)? { b.latest_only() } else { b })),
    ("delay.ms", |b, v| Ok(b.delay(millis(v, 0)?))),
    ("memory.budget.bytes", |b, v| Ok(b.memory_budget(number(v, 1)?))),
    ("span.level", |b, v| Ok(b.span_level(level(v)?))),
    ("backoff.ms", |b, v| {
        let (first, cap) = (millis(v, 0)?, b.settings.policy.backoff.cap);
        Ok(b.backoff(first, cap))
    }),
    ("backoff.max.ms", |b, v| {
        let (first, cap) = (b.settings.policy.backoff.first, millis(v, 0)?);
        Ok(b.backoff(first, cap))
    }),
    ("max.attempts", |b, v| Ok(b.max_attempts(number(v, 1)?))),
    ("handler.timeout.ms", |b, v| Ok(b.handler_timeout(millis(v, 1)?))),
    ("dead.letter", |b, v| Ok(b.dead_letter(v))),
    ("skip.failed", |b, v| match switch(v)? {
        true if b.settings.dead_letter.is_some() => {
            Err("expected false beside a dead-letter topic".to_owned())
        }
        true => Ok(b.skip_failed()),
        false => Ok(b),
    }),
    ("commit.interval.ms", |b, v| Ok(b.commit_interval(millis(v, 1)?))),
    ("manual.commits", |b, v| Ok(if switch(v)? { b.manual_commits() } else { b })),
    ("checkpoint.limit.bytes", |b, v| Ok(b.checkpoint_limit(number(v, 0)?))),
    ("startup.timeout.ms", |b, v| Ok(b.startup_timeout(millis(v, 1)?))),
    ("drain.timeout.ms", |b, v| Ok(b.drain_timeout(millis(v, 0)?))),
    ("hook.timeout.ms", |b, v| Ok(b.hook_timeout(millis(v, 1)?))),
    ("close.timeout.ms", |b, v| Ok(b.close_timeout(millis(v, 1)?))),
];

pub(super) fn apply(
    builder: Builder,
    name: &str,
    value: &str,
    spell: Spelling<'_>,
) -> Result<Builder, String> {
    let Some((_, set)) = SETTINGS.iter().find(|it| name.strip_prefix("lowmark.") == Some(it.0))
    else {
        let names = SETTINGS.map(|it| spell(&format!("lowmark.{}", it.0)));
        return Err(format!("lowmark has no such setting; expected one of {}", names.join(", ")));
    };
    set(builder, value)
}

fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|it| !it.is_empty())
}

fn choice<T: FromStr<Err = ParseSettingError>>(value: &str) -> Result<T, String> {
    value.parse().map_err(|why: ParseSettingError| why.to_string())
}

fn priority(builder: Builder, entry: &str) -> Result<Builder, String> {
    let (topic, weight) =
        entry.split_once([':', '=']).ok_or("expected TOPIC:WEIGHT, with commas between several")?;
    Ok(builder.priority(topic.trim(), number(weight.trim(), 1)?))
}

fn level(value: &str) -> Result<Level, String> {
    value.parse().map_err(|_| "expected error, warn, info, debug or trace".to_owned())
}

fn number<T: FromStr + PartialOrd + Display>(value: &str, least: T) -> Result<T, String> {
    value
        .parse()
        .ok()
        .filter(|it| *it >= least)
        .ok_or_else(|| format!("expected a whole number from {least} on"))
}

pub(super) fn millis(value: &str, least: u64) -> Result<Duration, String> {
    number(value, least).map(Duration::from_millis).map_err(|why| format!("{why}, in milliseconds"))
}

pub(super) fn switch(value: &str) -> Result<bool, String> {
    parse_choice(value, &[("true", true), ("false", false)]).map_err(|why| why.to_string())
}
