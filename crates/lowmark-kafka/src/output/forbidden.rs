//! Remembers the topics that the user may not write to, for a consumer with fixed partitions.
//!
//! The search for such topics replaces the client. With fixed partitions a new client means that they are
//! loaded again, which drops the refusals. The same outputs then come back, and are refused from here.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lowmark_core::Outputs;
use rdkafka::types::RDKafkaRespErr as Code;

use super::send::Sent;

pub(super) const FORBIDDEN: Code = Code::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
/// A topic is tried again this long after its first refusal from here, so that a new ACL takes effect.
const MEMORY: Duration = Duration::from_secs(5);

/// Each topic, with the time of its first refusal.
#[derive(Default)]
pub(super) struct ForbiddenTopics(HashMap<Box<str>, Option<Instant>>);

impl ForbiddenTopics {
    pub(super) fn add(&mut self, topic: &str) {
        self.0.insert(topic.into(), None);
    }

    /// The refusals, if any output is for such a topic.
    pub(super) fn refuse(&mut self, outputs: &[Outputs]) -> Option<Sent> {
        self.0.retain(|_, first| first.is_none_or(|first| first.elapsed() < MEMORY));
        if self.0.is_empty() {
            return None;
        }
        let mut sent = Sent::new(outputs.len());
        for (index, outputs) in outputs.iter().enumerate() {
            for output in outputs.records() {
                if let Some(first) = self.0.get_mut(&*output.topic) {
                    first.get_or_insert_with(Instant::now);
                    sent.note(index, output, FORBIDDEN);
                }
            }
        }
        sent.has_refusals().then_some(sent)
    }
}
