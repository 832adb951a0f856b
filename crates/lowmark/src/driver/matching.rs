//! Keeps the list of the topics that the patterns match up to date.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lowmark_kafka::{Error as ClientError, LookupClient};
use parking_lot::Mutex;

use crate::patterns::TopicPatterns;

/// The state of the search, which the driver and the lookup thread share.
pub(super) struct MatchingTopics {
    patterns: TopicPatterns,
    period: Duration,
    search_at: Mutex<Instant>,
    found: Mutex<BTreeSet<String>>,
}

impl MatchingTopics {
    pub(super) fn new(patterns: TopicPatterns, period: Duration) -> Self {
        Self { patterns, period, search_at: Instant::now().into(), found: Mutex::default() }
    }

    /// When the next search is due, if there are patterns.
    pub(super) fn due_at(&self) -> Option<Instant> {
        (!self.patterns.is_empty()).then(|| *self.search_at.lock())
    }

    pub(super) fn search(&self, lookup: &LookupClient) -> Result<(), ClientError> {
        if !self.patterns.is_empty() {
            *self.search_at.lock() = Instant::now() + self.period;
            let topics = lookup.topic_names()?.into_iter();
            *self.found.lock() = topics.filter(|topic| self.patterns.matches(topic)).collect();
        }
        Ok(())
    }

    pub(super) fn found(&self) -> BTreeSet<String> {
        self.found.lock().clone()
    }
}
