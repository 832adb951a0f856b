//! The model of the producer, the output topic and the transaction coordinator.
//!
//! As in Kafka, the group checks a transaction's generation when it gets the offsets, and a lookup of
//! those partitions then fails until the transaction has ended.

use lowmark_core::{
    Class, CommitError, Decided, Decision, Delivery, Ended, Event, Outcome, OutputMode,
    OutputRecord, Outputs, RefusedRecord, Settlement, Slot, StoredCommit, Ticket, Trouble, Verdict,
    Write, Written,
};

use super::driver::{Node, number};
use super::handler::Failure;
use super::workers::{tag, untag, untag_bytes};
use super::world::{Step, World};

/// A write on its way.
pub(super) struct Writing {
    node: usize,
    client: u64,
    generation: i32,
    /// Each record's tag.
    records: Vec<(usize, usize)>,
    commits: Vec<(usize, StoredCommit)>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Produce,
    SendOffsets,
    End,
}

/// Every record has one output, which names it.
pub(super) fn outputs_of(started: &Ticket) -> Outputs {
    let (ownership, id) = untag(started);
    let key = Some(tag(ownership, id).into());
    OutputRecord { key, ..OutputRecord::default() }.into()
}

impl World {
    pub(super) fn is_exactly_once(&self) -> bool {
        self.output == Some(OutputMode::ExactlyOnce)
    }

    pub(super) fn write(&mut self, node: &mut Node, Write { outputs, commits }: Write) {
        assert!(!std::mem::replace(&mut node.is_writing, true), "two writes in flight");
        assert_eq!(commits.is_empty(), !self.is_exactly_once());
        let tag_of =
            |it: &Outputs| untag_bytes(it.iter().find_map(|it| it.key()).expect("it has one"));
        let commits = Vec::from_iter(commits.into_iter().map(|(name, it)| (number(&name), it)));
        node.transaction.clone_from(&commits);
        for (partition, commit) in &commits {
            // A member that is draining ignores the answer to a lookup.
            let reader = node.readers.get(partition).filter(|it| !it.is_stopped);
            let read = reader.map(|it| self.oracle.topic_id(it.ownership));
            self.oracle
                .note_commit(read.or(node.looked_up.get(partition).map(|it| it.topic_id)), commit);
        }
        let generation = node.membership.generation(&node.client.state, self.now);
        let writing = Writing {
            node: node.number,
            client: node.client.number,
            generation: generation.as_ref().map_or(-1, |it| it.number),
            records: outputs.iter().map(tag_of).collect(),
            commits,
            stage: Stage::Produce,
        };
        if self.is_exactly_once() && (generation.is_none() || node.member.is_transaction_outdated())
        {
            return self.answer_write(
                &writing,
                Vec::new(),
                Err(CommitError::Other("not a member".into())),
            );
        }
        self.go_on_writing(writing, Stage::Produce);
    }

    pub(super) fn continue_write(&mut self, writing: Writing) {
        match writing.stage {
            Stage::Produce => self.produce(writing),
            Stage::SendOffsets => self.send_offsets(writing),
            Stage::End => self.end_transaction(&writing),
        }
    }

    /// The failure policy decides about records whose outputs were refused.
    pub(super) fn settle_refused(&mut self, node: &mut Node, refused: Vec<RefusedRecord>) {
        for RefusedRecord { record, .. } in refused {
            self.oracle.note_refusal(untag(&record));
            let wait = self.delay();
            self.after(wait, Step::DecideRefused { node: node.number, record });
        }
    }

    pub(super) fn decide_refused(&mut self, node: &mut Node, mut record: Ticket) {
        let failure = Failure { class: Class::Permanent, culprit: untag(&record).1 };
        let job = std::slice::from_mut(&mut record);
        let Decided::Each(verdicts) = self.decide(
            (node.member.order(), Trouble::None),
            &mut Slot::default(),
            job,
            &Ended::Failed(failure),
        ) else {
            panic!("a record that fails alone gets no verdict");
        };
        let Verdict { settlement, blame } = verdicts[0];
        self.print(format_args!(
            "node {}: refused {:?} {settlement:?}",
            node.number,
            untag(&record)
        ));
        let mut settled =
            node.member.pipeline().slots().settle_all(vec![record], &[settlement], &[]);
        match blame.filter(|_| settled.counted[0]) {
            Some((_, Decision::Stop)) => self.tell(node, Event::Shutdown),
            Some((_, Decision::Skip | Decision::DeadLetter)) => {
                let (wait, record) = (self.delay(), settled.held.remove(0));
                self.after(wait, Step::GiveUpRefused { node: node.number, record });
            }
            _ => {}
        }
    }

    /// Its dead letter takes the place of its outputs, unless an operator has decided otherwise.
    pub(super) fn give_up_refused(&mut self, node: &mut Node, mut record: Ticket) {
        record.outputs = outputs_of(&record);
        let is_cancelled = record.attempt.is_cancelled() && self.random.bool();
        let settlement = if is_cancelled {
            Settlement::PutBack
        } else {
            Settlement::Finished(Outcome::DeadLettered)
        };
        node.member.pipeline().slots().settle(record, settlement);
    }

    fn produce(&mut self, writing: Writing) {
        let odds = if self.random.u8(..4) == 0 { 8 } else { 300 };
        let delivery = |_| match self.happens(odds) {
            true if self.random.bool() => Delivery::Failed,
            true if self.random.bool() => Delivery::Waiting("no leader".into()),
            true => Delivery::Refused("too large".into()),
            false => Delivery::Acknowledged,
        };
        let deliveries = Vec::from_iter((0..writing.records.len()).map(delivery));
        let result = match deliveries
            .iter()
            .filter(|it| **it != Delivery::Acknowledged)
            .max_by_key(|it| **it != Delivery::Failed)
        {
            None => Ok(()),
            Some(Delivery::Failed) => Err(CommitError::Other("timed out".into())),
            Some(_) => Err(CommitError::OutputRefused),
        };
        for (&tag, delivery) in writing.records.iter().zip(&deliveries) {
            if matches!(delivery, Delivery::Waiting(_)) {
                self.oracle.note_refusal(tag);
            }
        }
        if !self.is_exactly_once() {
            let results = writing.records.iter().zip(&deliveries);
            let written = results.filter(|(_, it)| **it == Delivery::Acknowledged);
            written.for_each(|(&tag, _)| self.oracle.output_written(tag));
        } else if result.is_ok() {
            return self.go_on_writing(writing, Stage::SendOffsets);
        }
        self.answer_write(&writing, deliveries, result);
    }

    /// In this model each revoke raises the generation. Where Kafka does not raise it, the writer makes up
    /// for that, and aborts a transaction that is outdated once its offsets are sent.
    fn send_offsets(&mut self, writing: Writing) {
        let longest = writing.commits.iter().map(|(_, it)| it.metadata.len()).max().unwrap_or(0);
        let sender = (writing.node, writing.client, writing.generation);
        match self
            .check_sender(sender, longest)
            .unwrap_or(Err(CommitError::Other("not a member".into())))
        {
            Ok(()) => {
                writing.commits.iter().for_each(|(log, _)| self.logs[*log].open_transactions += 1);
                self.go_on_writing(writing, Stage::End);
            }
            Err(error) => self.answer_write(&writing, Vec::new(), Err(error)),
        }
    }

    /// The sender may be dead or out of the group by now, and its answer may be lost.
    fn end_transaction(&mut self, writing: &Writing) {
        let is_in_doubt = self.nodes[writing.node].is_none() || self.happens(12);
        writing.commits.iter().for_each(|(log, _)| self.logs[*log].open_transactions -= 1);
        if !is_in_doubt || self.random.bool() {
            for &tag in &writing.records {
                self.oracle.output_committed(tag, &self.logs);
            }
            for (partition, commit) in &writing.commits {
                self.oracle.check_claims_exactly(&self.logs[*partition], commit);
                self.logs[*partition].commit = Some(commit.clone());
            }
        }
        let result =
            if is_in_doubt { Err(CommitError::InDoubt("no answer".into())) } else { Ok(()) };
        self.answer_write(writing, vec![Delivery::Acknowledged; writing.records.len()], result);
    }

    fn go_on_writing(&mut self, writing: Writing, stage: Stage) {
        let wait = self.delay();
        self.after(wait, Step::Write(Writing { stage, ..writing }));
    }

    fn answer_write(
        &mut self,
        writing: &Writing,
        deliveries: Vec<Delivery>,
        result: Result<(), CommitError>,
    ) {
        let wait = self.delay();
        self.after(wait, Step::Tell(writing.node, Event::Written(Written { deliveries, result })));
    }
}
