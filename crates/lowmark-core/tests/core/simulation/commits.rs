//! The model of a driver's commits, and the checks of what they hand over.

use lowmark_core::{Commit, CommitError, Order, Position, StoredCommit};

use super::driver::{Node, number};
use super::group::CommitRequest;
use super::world::{Step, World};

impl World {
    pub(super) fn check_handed_over(&mut self, node: &mut Node, partitions: &[usize]) {
        let is_whole = self.settings.checkpoint_limit.min(self.metadata_limit) == 4096;
        node.leaving.retain(|partition| !partitions.contains(partition));
        node.lost.retain(|partition| !partitions.contains(partition));
        // The next ownership starts from its lookup, and another member may have committed by then.
        node.in_flight.iter_mut().for_each(|sent| sent.retain(|it| !partitions.contains(&it.0)));
        for partition in partitions {
            let known = node.known.remove(partition);
            let Some(reader) = node.readers.remove(partition) else { continue };
            assert!(reader.is_stopped, "a partition is fetched after its revoke");
            // A store with leases has each record's marker, whatever was committed.
            // Only key order has lane entries, so another cannot pass on those that it restored.
            let is_whole = is_whole && (!self.changes_order || node.member.order() == Order::Key);
            let may_repeat_work = node.may_repeat_work || reader.may_repeat_work;
            if is_whole && !may_repeat_work && !node.client.is_evicted && !self.has_leases() {
                self.oracle.check_handed_over(reader.ownership, &self.logs[*partition], known);
            }
        }
    }

    pub(super) fn commit(&mut self, node: &mut Node, commits: &[Commit], limit: usize) {
        let is_saved = self.store.is_none() || commits.iter().all(|it| node.saved.contains(it));
        assert!(is_saved, "Kafka gets a commit that the store does not have");
        commits
            .iter()
            .for_each(|it| self.oracle.note_commit(it.checkpoint.topic_id, &encode(it, limit)));
        let commits =
            Vec::from_iter(commits.iter().map(|it| (number(&it.partition), encode(it, limit))));
        for (partition, commit) in &commits {
            let log = &self.logs[*partition];
            self.oracle.check_commit(log, commit);
            if let Some(reader) = node.readers.get(partition).filter(|it| !it.is_stopped) {
                self.oracle.check_after_seek(reader.ownership, log, commit);
                // A bounded run is also given records past its end, which it never takes.
                if !node.is_bounded {
                    self.oracle.check_tombstones(reader.ownership, log, commit);
                }
            }
            assert!(!node.lost.contains(partition), "a commit after a loss");
            let has_ended = self.store.is_some() && node.ended_since_save.contains(partition);
            assert!(!has_ended, "a commit goes on to Kafka after its ownership");
        }
        let client = &node.client;
        if !node.membership.begin_commit(&client.state) {
            assert!(
                client.is_evicted || client.is_rejoining || client.has_outlived_session,
                "a member's commit is held back"
            );
            return;
        }
        assert!(!client.state.assignment_lost, "a commit after the client knows of a loss");
        let owns_all = commits.iter().all(|(partition, _)| client.owns.contains(partition));
        assert!(owns_all, "a commit for another member's partition");
        node.in_flight = Some(commits.clone());
        // A commit that fails may be lost, or be stored before or after its failure is known.
        let (fails, generation) = (self.happens(5), client.state.generation.unwrap_or(-1));
        let (node, client) = (node.number, client.number);
        if fails {
            let (wait, result) = (self.delay(), Err(CommitError::Other("timed out".into())));
            self.after(wait, Step::CommitResult { node, client, result });
        }
        if !fails || self.random.bool() {
            let request = CommitRequest { node, client, generation, commits, answers: !fails };
            let wait = self.delay();
            self.after(wait, Step::Commit(request));
        }
    }

    pub(super) fn commit_result(
        &mut self,
        node: &mut Node,
        client: u64,
        result: Result<(), CommitError>,
    ) {
        if node.client.number == client && !node.client.is_dead {
            node.membership.committed(result);
            self.drive(node);
        }
    }
}

pub(super) fn encode(Commit { epoch, checkpoint, .. }: &Commit, limit: usize) -> StoredCommit {
    let position = Position { offset: checkpoint.offset, epoch: *epoch };
    StoredCommit { position, metadata: checkpoint.encode(limit).text.into() }
}
