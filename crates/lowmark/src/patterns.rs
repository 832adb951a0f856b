//! Which topics a `topic_pattern` matches.
//!
//! lowmark matches the names itself, and subscribes to the result. The client would use libc's
//! syntax under the classic protocol and RE2's under the other, and could leave no topic out.

use std::collections::BTreeSet;

use regex::Regex;

use crate::{Error, ErrorKind};

/// `INTERNAL_TOPICS` in Kafka's Topic.java.
const INTERNAL: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

#[derive(Clone, Debug, Default)]
pub(crate) struct TopicPatterns {
    wanted: Vec<Regex>,
    excluded: Vec<Regex>,
    dead_letters: Option<String>,
}

impl TopicPatterns {
    /// `blacklist` is the value of librdkafka's `topic.blacklist`.
    pub(crate) fn new(
        patterns: &BTreeSet<String>,
        blacklist: Option<&str>,
        dead_letters: Option<&str>,
    ) -> Result<Self, Error> {
        let whole = |pattern: &String| {
            // An unbalanced pattern could pass once it is in parentheses.
            let alone = compile("topic_pattern", pattern)?;
            compile("topic_pattern", &format!("^(?:{alone})$"))
        };
        let excluded =
            blacklist.filter(|_| !patterns.is_empty()).into_iter().flat_map(|it| it.split(','));
        let excluded = excluded.map(str::trim).filter(|pattern| !pattern.is_empty());
        Ok(Self {
            wanted: patterns.iter().map(whole).collect::<Result<_, _>>()?,
            excluded: excluded
                .map(|it| compile("topic.blacklist", it))
                .collect::<Result<_, _>>()?,
            dead_letters: dead_letters.map(str::to_owned),
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    pub(crate) fn matches(&self, topic: &str) -> bool {
        let any = |patterns: &[Regex]| patterns.iter().any(|pattern| pattern.is_match(topic));
        let is_left_out = INTERNAL.contains(&topic) || self.dead_letters.as_deref() == Some(topic);
        any(&self.wanted) && !any(&self.excluded) && !is_left_out
    }
}

fn compile(setting: &str, pattern: &str) -> Result<Regex, Error> {
    Regex::new(pattern).map_err(|why| {
        Error::new(ErrorKind::Config, format!("{setting} {pattern:?} is not valid: {why}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(pattern: &str) -> Result<TopicPatterns, Error> {
        TopicPatterns::new(&[pattern.to_owned()].into(), Some("^x_9, secret"), Some("x_0"))
    }

    fn matching(pattern: &str) -> String {
        let topics = "x_0 x_1 x_22 x_9 x_d x.y secrets my_offsets __consumer_offsets".split(' ');
        let patterns = patterns(pattern).unwrap();
        Vec::from_iter(topics.filter(|topic| patterns.matches(topic))).join(" ")
    }

    #[test]
    fn the_syntax_is_the_regex_crates() {
        for pattern in [r"x_\d+", "x_[[:digit:]]+", "^x_1$|x_22", r"(?i)X_\d{1,2}"] {
            assert_eq!(matching(pattern), "x_1 x_22", "{pattern}");
        }
        assert_eq!([r"x\.y", r"x[\.]y", "x"].map(matching), ["x.y", "x.y", ""]);
    }

    #[test]
    fn internal_blacklisted_and_dead_letter_topics_are_left_out() {
        assert_eq!(matching(".*"), "x_1 x_22 x_d x.y my_offsets");
    }

    #[test]
    fn a_bad_pattern_is_refused_with_the_reason() {
        for pattern in ["x(", "a)|(b", "[a", "x{,2}", r"\Qx.y\E"] {
            let error = patterns(pattern).unwrap_err().to_string();
            assert!(error.contains(&format!("{pattern:?} is not valid: ")), "{error}");
        }
    }
}
