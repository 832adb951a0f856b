//! A dead letter's headers, and the choice of letters by them.

use clap::Args;
use lowmark_core::{Attempt, OutputRecord, TopicPartition, encode_header};
use regex::Regex;

use crate::options::point_in_time;

/// The headers about the last failure. A replayed record keeps only those about its origin.
const FAILURE_HEADERS: [&[u8]; 3] = [b"lowmark.group", b"lowmark.attempts", b"lowmark.error"];
/// It names the topic of a replay that does not go to the origin. A record that fails there keeps its
/// origin, and a copy of it in any other topic does not.
const REPLAYED_TO: &[u8] = b"lowmark.replayed.to";
/// No topic has a longer name.
const LONGEST_TOPIC: usize = 249;

pub(super) struct Letter(pub(super) Attempt);

impl Letter {
    /// The partition and the offset at which it first failed.
    pub(super) fn origin(&self) -> Option<(TopicPartition, i64)> {
        let first = |name| self.values(name).next();
        let topic = first("lowmark.origin.topic").filter(|it| it.len() <= LONGEST_TOPIC)?;
        let partition =
            TopicPartition::new(topic, first("lowmark.origin.partition")?.parse().ok()?);
        Some((partition, first("lowmark.origin.offset")?.parse().ok()?))
    }

    pub(super) fn last(&self, name: &'static str) -> Option<&str> {
        self.values(name).last()
    }

    /// The record to write to its origin's partition, or else to the topic `to`.
    pub(super) fn to_replay(&self, to: Option<&str>) -> Option<OutputRecord> {
        let (topic, partition) = match to {
            Some(topic) => (topic.into(), None),
            None => self.origin().map(|(it, _)| (it.topic().into(), Some(it.partition())))?,
        };
        let (record, mut headers) = (self.0.record(), Vec::new());
        for (name, value) in record.headers {
            if !FAILURE_HEADERS.contains(&name) && name != REPLAYED_TO {
                encode_header(&mut headers, name, value);
            }
        }
        if let Some(to) = to.filter(|_| self.origin().is_some()) {
            encode_header(&mut headers, REPLAYED_TO, Some(to.as_bytes()));
        }
        let (key, payload) = (record.key.map(Box::from), record.payload.map(Box::from));
        Some(OutputRecord { topic, partition, timestamp: None, key, payload, headers })
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let named = self.0.record().headers.filter(move |it| it.0 == name.as_bytes());
        named.filter_map(|(_, value)| str::from_utf8(value?).ok())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Which letters")]
pub(super) struct Filter {
    /// Only those that came from this topic.
    #[arg(long, value_name = "TOPIC")]
    origin: Option<String>,
    /// Only those whose error contains a match.
    #[arg(long, value_name = "REGEX")]
    error: Option<Regex>,
    /// Only those written from this time on, such as 2030-01-31T12:00:00Z, or 2h for two hours ago.
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<(String, i64)>,
    /// Only those written before this time.
    #[arg(long, value_name = "TIME", value_parser = time)]
    before: Option<(String, i64)>,
}

fn time(text: &str) -> anyhow::Result<(String, i64)> {
    Ok((text.to_owned(), point_in_time(text)?))
}

fn is_relative(time: &str) -> bool {
    time.trim().parse::<jiff::Timestamp>().is_err()
}

impl Filter {
    /// Counts times such as `2h` from `began` in place of now.
    pub(super) fn count_from(&mut self, began: i64) {
        let shift = jiff::Timestamp::now().as_millisecond() - began;
        for (text, millis) in [&mut self.since, &mut self.before].into_iter().flatten() {
            *millis -= if is_relative(text) { shift } else { 0 };
        }
    }

    /// The time of a `--before` such as `2h`. A later run will take letters that are too young for this one.
    pub(super) fn moving_end(&self) -> Option<i64> {
        self.before.as_ref().filter(|it| is_relative(&it.0)).map(|it| it.1)
    }

    pub(super) fn matches(&self, letter: &Letter) -> bool {
        let written = letter.0.record().timestamp;
        self.origin
            .as_ref()
            .is_none_or(|topic| letter.origin().is_some_and(|it| it.0.topic() == topic))
            && self
                .error
                .as_ref()
                .is_none_or(|it| it.is_match(letter.last("lowmark.error").unwrap_or_default()))
            && self.since.as_ref().is_none_or(|since| since.1 <= written)
            && self.before.as_ref().is_none_or(|before| written < before.1)
    }

    /// The options as they were typed.
    pub(super) fn words(&self) -> [Option<&str>; 4] {
        let [since, before] =
            [&self.since, &self.before].map(|time| time.as_ref().map(|it| it.0.as_str()));
        [self.origin.as_deref(), self.error.as_ref().map(Regex::as_str), since, before]
    }
}
