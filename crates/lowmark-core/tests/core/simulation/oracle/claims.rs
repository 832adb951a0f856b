//! What a commit may claim, what it must claim, and that nothing is applied twice.

use lowmark_core::{StoredCommit, TopicId};

use super::Oracle;
use super::ownership::{Delivered, State};
use crate::simulation::broker::Log;

impl Oracle {
    /// A seek or an operator's reset lets each record that has been applied be applied once more.
    pub(crate) fn allow_repeats(&mut self, log: &Log) {
        let applied = log.records.iter().map(|it| it.id).filter(|id| self.applied.contains(id));
        self.repeatable.extend(applied);
    }

    /// A member sends a commit for the topic with this id.
    pub(crate) fn note_commit(&mut self, topic_id: Option<TopicId>, commit: &StoredCommit) {
        if let Some(TopicId(id)) = topic_id.filter(|_| commit.metadata.is_empty()) {
            self.blind_commits.insert((commit.position.offset, commit.position.epoch, id));
        }
    }

    /// Nothing tells a commit without a topic's id from one for the topic that has replaced that one. The
    /// records that it passes there are lost, as they are with any client.
    pub(crate) fn excuse_blind_commit(&mut self, log: &Log, commit: &StoredCommit) {
        if self.is_blind(log, commit) {
            for record in log.records.iter().filter(|it| it.offset < commit.position.offset) {
                self.finished[record.id] = true;
            }
        }
    }

    pub(super) fn is_blind(&self, log: &Log, commit: &StoredCommit) -> bool {
        let (offset, epoch) = (commit.position.offset, commit.position.epoch);
        let mut earlier =
            self.blind_commits.range((offset, epoch, 0)..(offset, epoch, log.topic_id.0));
        commit.metadata.is_empty() && earlier.next().is_some()
    }

    pub(crate) fn note_reset(&mut self, ownership: usize) {
        self.ownerships[ownership].is_reset = true;
    }

    pub(crate) fn note_loss_report(&mut self, ownership: usize) {
        self.ownerships[ownership].has_reported_loss = true;
    }

    /// A commit does not pass in silence a lane's last tombstone, which was read and then compacted away.
    pub(crate) fn check_tombstones(&self, ownership: usize, log: &Log, commit: &StoredCommit) {
        let ownership = &self.ownerships[ownership];
        for (index, this @ Delivered { record, .. }) in ownership.delivered.iter().enumerate() {
            let later = &ownership.delivered[index + 1..];
            let is_lost = (log.bounds.start..commit.position.offset).contains(&record.offset)
                && record.is_tombstone()
                && this.is_first_fetched
                && !self.finished[record.id]
                && this.may_be_gone(log)
                && !ownership.is_misled(record)
                && !later.iter().any(|it| ownership.is_one_lane(record, &it.record));
            assert!(
                !is_lost || ownership.has_reported_loss,
                "the loss of {record:?} is not reported"
            );
        }
    }

    /// No result from before a seek moves the new position.
    pub(crate) fn check_after_seek(&self, ownership: usize, log: &Log, commit: &StoredCommit) {
        let ownership = &self.ownerships[ownership];
        if !ownership.is_sought || self.is_blind(log, commit) {
            return;
        }
        for record in log.claimed_by(commit, self.keys) {
            assert!(ownership.has_run(record.id), "{record:?} is claimed after a seek");
        }
    }

    /// A transaction has committed a record's output, which must be its first, and in its lane's order.
    pub(crate) fn output_committed(&mut self, (number, id): (usize, usize), logs: &[Log]) {
        self.output_written((number, id));
        self.apply_once((number, id));
        let (ownership, this) = (&self.ownerships[number], self.record((number, id)));
        let Some(log) = logs.iter().find(|log| log.contains(&this)) else { return };
        for earlier in log.records.iter().take_while(|it| it.id != id) {
            let is_ahead = ownership.is_one_lane(earlier, &this) && !self.finished[earlier.id];
            assert!(
                !is_ahead || ownership.is_misled(earlier),
                "the output of {this:?} comes before that of {earlier:?}"
            );
        }
    }

    /// A transaction's commit claims the records whose outputs are committed, and no others.
    pub(crate) fn check_claims_exactly(&mut self, log: &Log, commit: &StoredCommit) {
        self.check_commit(log, commit);
        let claimed = log.claimed_by(commit, self.keys);
        for record in log.records.iter().filter(|it| self.applied.contains(&it.id)) {
            let is_claimed = claimed.iter().any(|it| it.id == record.id);
            assert!(
                is_claimed || self.repeatable.contains(&record.id),
                "the output of {record:?} is not claimed"
            );
        }
    }

    /// A store with leases has committed a record's transaction.
    pub(crate) fn apply(&mut self, tag: (usize, usize)) {
        self.apply_once(tag);
        for id in self.finish(tag) {
            self.applied.insert(id);
            if self.is_misled(tag.0, &self.record((tag.0, id))) {
                self.repeatable.insert(id);
            }
        }
    }

    /// What an ownership reads from a recreated topic before it notices is applied again afterwards.
    fn apply_once(&mut self, tag @ (number, id): (usize, usize)) {
        assert!(
            self.applied.insert(id) || self.repeatable.remove(&id),
            "record {id} is applied twice"
        );
        if self.ownerships[number].is_misled(&self.record(tag)) {
            self.repeatable.insert(id);
        }
    }

    pub(crate) fn check_commit(&mut self, log: &Log, commit: &StoredCommit) {
        self.excuse_blind_commit(log, commit);
        for record in log.claimed_by(commit, self.keys) {
            assert!(self.finished[record.id], "{:?} claims {record:?}", commit.position);
        }
    }

    /// After a clean revoke, the broker knows of all that finished.
    pub(crate) fn check_handed_over(&self, number: usize, log: &Log, known: Option<StoredCommit>) {
        let claimed = known.map_or_else(Vec::new, |commit| log.claimed_by(&commit, self.keys));
        let ownership = &self.ownerships[number];
        for Delivered { record, state, .. } in &ownership.delivered {
            let is_gone = !log.contains(record)
                || ownership.is_misled(record)
                // Its output must follow the refused one's, so it runs again even if that was written.
                || ownership.is_behind_refusal(record)
                || ownership.successor(record).is_some_and(|it| ownership.is_behind_refusal(it))
                // A rewrite ends the ownership at once, and it never hears of its last writes.
                || ownership.is_reset && self.has_outputs;
            // A transaction may have committed without its answer, and `check_claims_exactly` has seen it.
            let is_known = is_gone
                || self.applied.contains(&record.id)
                || claimed.iter().any(|claimed| claimed.id == record.id);
            assert!(*state != State::Finished || is_known, "{record:?} was not handed over");
        }
    }
}
