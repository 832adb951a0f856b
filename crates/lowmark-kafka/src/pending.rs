//! The rebalances that wait for an answer.
//!
//! The client does not always wait. When a subscribed topic changes, it rejoins the group with a
//! rebalance unanswered, and reports nothing of that but the next rebalance. By then others may
//! have the partitions, and the broker would take this member's commits for them.

use std::collections::VecDeque;

use lowmark_core::TopicPartition;

use crate::GroupEvent;

pub(crate) struct Question {
    /// The partitions of a revoke, or nothing for an assignment.
    pub(crate) revoked: Option<Vec<TopicPartition>>,
    /// Whether the client would take its answer for that of a later rebalance, and needs none.
    pub(crate) moot: bool,
}

#[derive(Default)]
pub(crate) struct Pending {
    questions: VecDeque<Question>,
    /// Under the eager protocol, the last assignment, until its revoke is answered.
    whole: Vec<TopicPartition>,
    events: VecDeque<GroupEvent>,
}

impl Pending {
    pub(crate) fn assigned(&mut self, partitions: Vec<TopicPartition>, eager: bool) {
        if eager {
            self.questions.iter_mut().for_each(|question| question.moot = true);
            let earlier = std::mem::replace(&mut self.whole, partitions.clone());
            self.lose(earlier);
        } else {
            self.lose_revoked();
        }
        self.questions.push_back(Question { revoked: None, moot: false });
        self.events.push_back(GroupEvent::Assigned(partitions));
    }

    pub(crate) fn revoked(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        self.lose_revoked();
        self.questions.push_back(Question { revoked: Some(partitions.clone()), moot: false });
        self.events.push_back(GroupEvent::Revoked { partitions, lost });
    }

    pub(crate) fn next_event(&mut self) -> Option<GroupEvent> {
        self.events.pop_front()
    }

    /// Takes the oldest question, which the caller is about to answer.
    pub(crate) fn answer(&mut self) -> Option<Question> {
        let question = self.questions.pop_front()?;
        if question.revoked.is_some() && self.questions.is_empty() {
            self.whole.clear();
        }
        Some(question)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.questions.is_empty()
    }

    /// If the rebalance before a new one is a revoke that still drains, it has come too late.
    fn lose_revoked(&mut self) {
        let revoked = self.questions.back().and_then(|question| question.revoked.clone());
        self.lose(revoked.unwrap_or_default());
    }

    fn lose(&mut self, partitions: Vec<TopicPartition>) {
        if !partitions.is_empty() {
            self.questions.push_back(Question { revoked: Some(partitions.clone()), moot: true });
            self.events.push_back(GroupEvent::Revoked { partitions, lost: true });
        }
    }
}
