//! What the user asks of a running member: decisions about records, seeks, `caught_up` and the end of a
//! bounded run. Each request must get one answer, and that must be true.

use fastrand::Rng;
use lowmark_core::{
    Decision, End, EndOffsets, Event, GroupProgress, LogEnd, Outcome, Position, Query, Resolution,
    ResolveStep, SeekError, SeekTo, Settings, TopicPartition,
};

use super::driver::{Node, name, number};
use super::workers::untag;
use super::world::{Step, World, pick};

/// The kinds of request that a run has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requests {
    resolves: bool,
    seeks: bool,
    pub(super) ends: bool,
}

/// A request that has no answer yet.
#[derive(Debug)]
pub(super) enum Asked {
    /// With the record's tag, if it had been delivered.
    Resolve(Option<(usize, usize)>),
    /// A truncation before the answer ends the ownership that began at the target.
    Seek { partition: usize, is_truncated: bool },
    /// A seek that must be refused, and change nothing.
    SeekOutsideLog,
    /// With the number of records that had been written.
    CatchUp(usize),
}

impl Requests {
    pub(super) fn choose(random: &mut Rng) -> Self {
        Self { resolves: random.bool(), seeks: random.u8(..8) == 0, ends: random.u8(..8) == 0 }
    }
}

impl Asked {
    pub(super) fn note_truncation(&mut self, truncated: usize) {
        if let Self::Seek { partition, is_truncated } = self {
            *is_truncated |= *partition == truncated;
        }
    }
}

impl Node {
    pub(super) fn is_seeking(&self, sought: usize) -> bool {
        self.asked
            .values()
            .any(|it| matches!(it, Asked::Seek { partition, .. } if *partition == sought))
    }
}

impl World {
    pub(super) fn choose_settings(&mut self) -> Settings {
        let end = (self.requests.ends && self.happens(2)).then_some(End::AtStart);
        Settings { end, ..self.settings }
    }

    pub(super) fn ask(&mut self, node: &mut Node, partition: usize) {
        self.serial += 1;
        let request = self.serial;
        let (asked, event) = match self.random.u8(..12) {
            0 => (Asked::CatchUp(self.oracle.records()), Event::CatchUpRequested(request)),
            2 if self.requests.seeks && request.is_multiple_of(2) => {
                let sought = vec![(request, name(partition))];
                (Asked::SeekOutsideLog, Event::Seek(sought, SeekTo::Offset(i64::MAX)))
            }
            1 | 2 if self.requests.seeks => {
                let asked = Asked::Seek { partition, is_truncated: false };
                (asked, Event::Seek(vec![(request, name(partition))], SeekTo::Earliest))
            }
            4 if request.is_multiple_of(2) => {
                let mut waits = node.asked.extract_if(.., |_, it| matches!(it, Asked::CatchUp(_)));
                let Some((dropped, _)) = waits.next() else { return };
                drop(waits);
                return self.tell(node, Event::CatchUpDropped(dropped));
            }
            3 if self.requests.resolves => {
                node.readers.values().for_each(|it| self.oracle.end_backoffs(it.ownership));
                return node.member.pipeline().retry_now();
            }
            _ if self.requests.resolves => {
                let Some(reader) = node.readers.get(&partition) else { return };
                let skipped = pick(&mut self.random, [0, 0, 0, 1, 2, 5]);
                let tag = self.oracle.choose_to_resolve(reader.ownership, skipped);
                let offset = tag.map_or(-1, |tag| self.oracle.record(tag).offset);
                let decision =
                    pick(&mut self.random, [Decision::Retry, Decision::Skip, Decision::DeadLetter]);
                (Asked::Resolve(tag), Event::Resolve(request, name(partition), offset, decision))
            }
            _ => return,
        };
        node.asked.insert(request, asked);
        self.tell(node, event);
    }

    pub(super) fn resolve(&mut self, node: &mut Node, step: ResolveStep) {
        match step {
            ResolveStep::Interrupt => self.interrupt(node),
            ResolveStep::GiveUp(record, ..) => {
                let (tag, log) = (untag(&record), &self.logs[number(record.attempt.partition())]);
                if self.oracle.give_up(tag, log) {
                    return self.finish_later(node, record, Outcome::DeadLettered);
                }
                let wait = self.delay();
                self.after(wait, Step::GiveUpRefused { node: node.number, record });
            }
            ResolveStep::Supersede(record) => {
                self.oracle
                    .supersede(untag(&record), &self.logs[number(record.attempt.partition())]);
                self.finish_later(node, record, Outcome::Superseded);
            }
            ResolveStep::Answer(request, resolution) => {
                let Some(Asked::Resolve(tag)) = node.asked.remove(&request) else {
                    panic!("request {request} is answered twice");
                };
                if let Some((_, id)) = tag.filter(|_| resolution == Resolution::AlreadyFinished) {
                    assert!(
                        self.is_finished_or_gone(id) || self.has_replaced_a_read_record(node, id),
                        "record {id} is said to be finished"
                    );
                }
            }
        }
    }

    pub(super) fn seek_ended(&mut self, node: &mut Node, request: u64, to: Result<i64, SeekError>) {
        let (partition, is_truncated) = match node.asked.remove(&request) {
            Some(Asked::Seek { partition, is_truncated }) => (partition, is_truncated),
            Some(Asked::SeekOutsideLog) => return assert!(to.is_err(), "a seek leaves the log"),
            _ => panic!("request {request} is answered twice"),
        };
        if let Some(reader) =
            node.readers.get(&partition).filter(|it| !it.is_stopped && to.is_ok() && !is_truncated)
        {
            self.oracle.note_seek(reader.ownership);
        }
    }

    pub(super) fn find_ends(&mut self, node: &mut Node) {
        let logs = || self.logs.iter().enumerate().map(|(at, log)| (name(at), log));
        let goals = logs()
            .map(|(it, log)| (it, LogEnd { position: log.end(), topic_id: Some(log.topic_id) }));
        let stops = logs().map(|(partition, log)| (partition, log.bounds.end));
        let found = EndOffsets { goals: goals.collect(), stops: stops.collect() };
        let found = Some(found).filter(|_| !self.happens(10));
        if let Some(found) = found.as_ref().filter(|_| node.is_bounded) {
            node.end.get_or_insert_with(|| (self.oracle.records(), found.clone()));
        }
        self.answer_lookup(node, Event::EndsFound(found));
    }

    pub(super) fn describe_group(
        &mut self,
        node: &mut Node,
        partitions: Vec<(TopicPartition, Option<Position>)>,
    ) {
        let describe = |(partition, end): (TopicPartition, Option<Position>)| {
            let log = &self.logs[number(&partition)];
            log.commit.iter().for_each(|commit| self.oracle.excuse_blind_commit(log, commit));
            let found = log.locate(&Query::of_commit(partition.clone())).into();
            let (end_diverged_at, readable_end) =
                (end.and_then(|end| log.diverged_at(end)), log.bounds.end);
            (partition, GroupProgress::Found { found, end_diverged_at, readable_end })
        };
        let event = Event::GroupDescribed(partitions.into_iter().map(describe).collect());
        self.answer_lookup(node, event);
    }

    pub(super) fn caught_up(&mut self, node: &mut Node, request: u64) {
        let Some(Asked::CatchUp(records)) = node.asked.remove(&request) else {
            panic!("request {request} is answered twice");
        };
        self.check_finished(records);
    }

    /// All of the first so many records have finished.
    pub(super) fn check_finished(&self, records: usize) {
        let unfinished = (0..records).find(|&id| !self.is_finished_or_gone(id));
        assert_eq!(unfinished, None, "the end is said to be reached too soon");
    }

    /// An answer about an offset is about the record that the node has read there, until it notices a rewrite.
    fn has_replaced_a_read_record(&self, node: &Node, id: usize) -> bool {
        node.readers.iter().any(|(&partition, reader)| {
            let record = self.logs[partition].records.iter().find(|record| record.id == id);
            record.is_some_and(|record| self.oracle.is_misled(reader.ownership, record))
        })
    }

    fn is_finished_or_gone(&self, id: usize) -> bool {
        self.oracle.is_finished(id)
            || self.logs.iter().all(|log| log.records.iter().all(|record| record.id != id))
    }
}
