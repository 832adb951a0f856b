//! The rebalances that wait for an answer.
//!
//! librdkafka does not always wait for that answer. When a subscribed topic changes, it rejoins the
//! group with a rebalance unanswered (`rd_kafka_cgrp_metadata_update_check` in rdkafka_cgrp.c), and
//! the application sees only the next rebalance. By then other members may have the partitions of
//! the earlier one, so those partitions count as lost.

use std::collections::VecDeque;

use crate::TopicPartition;

/// How the client must be answered for one rebalance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// With an assignment.
    Assign,
    /// By giving up these partitions.
    Unassign(Vec<TopicPartition>),
    /// Not at all. The client would take the answer for that of a later rebalance.
    Skip,
}

struct Waiting {
    /// The partitions that the client has revoked, if any.
    revoked: Option<Vec<TopicPartition>>,
    needs_answer: bool,
}

/// It has one entry for each assignment or revoke that the member was given, oldest first.
#[derive(Default)]
pub(super) struct Unanswered {
    waiting: VecDeque<Waiting>,
    /// Under the eager protocol, the last assignment, until its revoke is answered.
    eager_assignment: Vec<TopicPartition>,
}

impl Unanswered {
    /// Adds an assignment, and returns the partitions that were lost before it.
    pub(super) fn assigned(
        &mut self,
        partitions: &[TopicPartition],
        is_eager: bool,
    ) -> Option<Vec<TopicPartition>> {
        let lost = if is_eager {
            // An eager answer replaces the whole assignment, so only the newest one is sent.
            self.waiting.iter_mut().for_each(|earlier| earlier.needs_answer = false);
            std::mem::replace(&mut self.eager_assignment, partitions.to_vec())
        } else {
            self.still_draining()
        };
        self.add(lost, None)
    }

    /// Adds a revoke, and returns the partitions that were lost before it.
    pub(super) fn revoked(&mut self, partitions: &[TopicPartition]) -> Option<Vec<TopicPartition>> {
        self.add(self.still_draining(), Some(partitions.to_vec()))
    }

    /// Adds a revoke that the client did not ask for. A later rebalance does not overtake it.
    pub(super) fn revoked_unasked(&mut self) {
        self.waiting.push_back(Waiting { revoked: None, needs_answer: false });
    }

    pub(super) fn answer(&mut self) -> Option<Answer> {
        let Waiting { revoked, needs_answer } = self.waiting.pop_front()?;
        if revoked.is_some() && self.waiting.is_empty() {
            self.eager_assignment.clear();
        }
        Some(match revoked {
            _ if !needs_answer => Answer::Skip,
            Some(partitions) => Answer::Unassign(partitions),
            None => Answer::Assign,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The partitions of the newest unanswered rebalance, if it is a revoke.
    fn still_draining(&self) -> Vec<TopicPartition> {
        self.waiting.back().and_then(|last| last.revoked.clone()).unwrap_or_default()
    }

    /// The member answers a loss as it does any revoke, so the loss gets an entry too.
    fn add(
        &mut self,
        lost: Vec<TopicPartition>,
        revoked: Option<Vec<TopicPartition>>,
    ) -> Option<Vec<TopicPartition>> {
        let lost = Some(lost).filter(|lost| !lost.is_empty());
        if lost.is_some() {
            self.waiting.push_back(Waiting { revoked: lost.clone(), needs_answer: false });
        }
        self.waiting.push_back(Waiting { revoked, needs_answer: true });
        lost
    }
}
