//! What has become of each record of a write.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use lowmark_core::{CommitError, Delivery};

use super::messages::Item;

/// Why an output can never be written.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    OverOwnLimit { bytes: usize },
    TooLarge { bytes: usize },
    Invalid(Code),
    TopicName,
    Partition(i32),
}

/// A record counts as acknowledged until something else is noted, and then keeps the worst.
pub(super) struct Deliveries {
    records: Vec<Delivery>,
    /// Whether a record is refused or waits.
    has_culprit: bool,
}

impl Deliveries {
    pub(super) fn new(records: usize) -> Self {
        Self { records: vec![Delivery::Acknowledged; records], has_culprit: false }
    }

    pub(super) fn refuse(&mut self, record: u32, topic: &str, refusal: Refusal) {
        let why = match refusal {
            Refusal::OverOwnLimit { bytes } => {
                format!("its {bytes} bytes are too many; see the producer's message.max.bytes")
            }
            Refusal::TooLarge { bytes } => {
                format!("its {bytes} bytes are too many; raise that topic's max.message.bytes")
            }
            Refusal::Invalid(Code::InvalidTimestamp) => {
                "its timestamp is outside the topic's limits".to_owned()
            }
            Refusal::Invalid(_) => "the broker finds it invalid: a compacted topic needs a key \
                (see its cleanup.policy), and a topic can limit timestamps"
                .to_owned(),
            Refusal::TopicName => "that is not the name of a topic that takes records".to_owned(),
            Refusal::Partition(number) => format!("no topic has a partition {number}"),
        };
        let topic = &topic[..topic.floor_char_boundary(300)];
        let why = format!("an output for the topic {topic:?} is refused: {why}");
        self.has_culprit = true;
        let delivery = &mut self.records[record as usize];
        if !matches!(delivery, Delivery::Refused(_)) {
            *delivery = Delivery::Refused(why.into());
        }
    }

    pub(super) fn wait(&mut self, record: u32, why: &Arc<str>) {
        self.has_culprit = true;
        let delivery = &mut self.records[record as usize];
        if matches!(delivery, Delivery::Acknowledged | Delivery::Failed) {
            *delivery = Delivery::Waiting(why.clone());
        }
    }

    pub(super) fn fail(&mut self, items: impl IntoIterator<Item = Item>) {
        items.into_iter().for_each(|item| fail(&mut self.records[item.record as usize]));
    }

    pub(super) fn fail_all(&mut self) {
        self.records.iter_mut().for_each(fail);
    }

    pub(super) fn result(&self) -> Result<(), CommitError> {
        if self.has_culprit { Err(CommitError::OutputRefused) } else { Ok(()) }
    }

    pub(super) fn into_records(self) -> Vec<Delivery> {
        self.records
    }
}

fn fail(delivery: &mut Delivery) {
    if *delivery == Delivery::Acknowledged {
        *delivery = Delivery::Failed;
    }
}
