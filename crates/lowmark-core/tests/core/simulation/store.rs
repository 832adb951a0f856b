//! The model offset stores: a plain one, and one with leases and markers that follows the SQL
//! store's protocol. Calls fail, arrive late, and lose their answers.

use std::collections::BTreeMap;

use lowmark_core::{
    Checkpoint, Commit, CommitError, Event, Lease, Marker, NO_EPOCH, Position, Query, Rewind,
    SavedCheckpoint, Span, StoreChange, StoreKind, Stored, StoredCommit, StoredProgress, Ticket,
    TopicId,
};

use super::broker::{Log, Record};
use super::commits::encode;
use super::driver::{Node, number};
use super::keys::Keys;
use super::workers::untag;
use super::world::{Step, World};

pub(super) enum Store {
    Plain(BTreeMap<usize, StoredCommit>),
    Leased(BTreeMap<usize, Row>),
}

pub(super) struct Row {
    lease: Lease,
    position: Position,
    topic_id: Option<TopicId>,
    /// Each with its serial.
    markers: Vec<(Span, u64)>,
    saved: SavedCheckpoint,
}

impl Store {
    pub(super) fn new(kind: StoreKind) -> Self {
        match kind {
            StoreKind::Plain => Self::Plain(BTreeMap::new()),
            StoreKind::Leased => Self::Leased(BTreeMap::new()),
        }
    }

    pub(super) fn kind(&self) -> StoreKind {
        if matches!(self, Self::Plain(_)) { StoreKind::Plain } else { StoreKind::Leased }
    }

    /// Makes the query's change, gives the partition a new lease, and reads it.
    pub(super) fn load(&mut self, query: &Query, generation: i64) -> Option<Stored> {
        let partition = number(&query.partition);
        let rows = match self {
            Self::Plain(commits) => return commits.get(&partition).cloned().map(Stored::Commit),
            Self::Leased(rows) => rows,
        };
        let lease = Lease { generation, id: partition as i64 };
        match (query.store_change.clone(), rows.get_mut(&partition)) {
            (
                Some(StoreChange::Seed(StoredProgress { position, topic_id, finished, .. })),
                None,
            ) => {
                let markers = finished.into_iter().map(|span| (span, 0)).collect();
                let saved = SavedCheckpoint::default();
                rows.insert(partition, Row { lease, position, topic_id, markers, saved });
            }
            (Some(StoreChange::Adopt(..)), _) => unreachable!("no topic is a mirror"),
            (Some(StoreChange::Rewind(under, to)), Some(row)) if row.lease == under => {
                row.rewind(to);
            }
            _ => {}
        }
        let row = rows.get_mut(&partition)?;
        row.lease = lease;
        let mut progress = StoredProgress::new(row.position, row.topic_id, row.spans());
        progress.saved = row.saved.clone();
        // An older epoch would show a truncation that is already handled, and repeat records.
        assert!(progress.position.epoch >= row.position.epoch, "the watermark's epoch falls");
        assert_ne!(progress.position.epoch, NO_EPOCH, "a truncation could go unnoticed");
        Some(Stored::Leased(lease, progress))
    }

    /// What `lowmark store rewind` does for the watermark's offset.
    pub(super) fn rewind_to_watermark(&mut self, partition: usize) {
        if let Self::Leased(rows) = self
            && let Some(row) = rows.get_mut(&partition)
        {
            row.lease.generation = -1;
            row.rewind(Rewind {
                keep_below: row.position.offset,
                to: row.position,
                topic_id: row.topic_id,
            });
        }
    }

    /// The row of a lease, unless the lease has ended.
    fn row(&mut self, lease: Lease) -> Option<&mut Row> {
        let Self::Leased(rows) = self else { return None };
        rows.get_mut(&(lease.id as usize)).filter(|row| row.lease == lease)
    }
}

impl Row {
    fn spans(&self) -> Vec<Span> {
        self.markers.iter().map(|marker| marker.0).collect()
    }

    /// Whether a consumer that loads it would not run a record of this log.
    fn claims(&self, log: &Log, record: &Record, keys: Keys) -> bool {
        let is_claimed = match log.diverged_at(self.position) {
            Some(cut) => record.offset < cut,
            None => {
                record.offset < self.position.offset
                    || record.is_within(&self.spans())
                    || self.saved.checkpoint.as_ref().is_some_and(|it| record.is_in(it, keys))
            }
        };
        is_claimed && self.topic_id == Some(log.topic_id)
    }

    fn rewind(&mut self, Rewind { keep_below, to, topic_id }: Rewind) {
        self.topic_id = topic_id;
        if self.position.offset > keep_below {
            self.position = to;
        }
        self.markers.retain(|(span, _)| span.start < keep_below);
        self.markers.iter_mut().for_each(|(span, _)| span.end = span.end.min(keep_below));
        self.saved.checkpoint = self.saved.checkpoint.as_ref().map(|it| it.below(keep_below));
    }

    fn save(&mut self, Commit { epoch, checkpoint, serial, covered, .. }: &Commit) {
        self.topic_id = checkpoint.topic_id.or(self.topic_id);
        if self.position.offset <= checkpoint.offset {
            self.position = Position { offset: checkpoint.offset, epoch: *epoch };
        }
        self.markers.retain(|(span, _)| span.end > checkpoint.offset);
        if checkpoint.lanes.is_empty() {
            self.saved.checkpoint.take_if(|saved| {
                saved.finished.last().is_none_or(|last| last.end <= self.position.offset)
            });
            for merged in checkpoint.finished.iter().filter(|span| span.end - span.start >= 4) {
                self.markers.retain(|(span, _)| span.start < merged.start || merged.end < span.end);
                self.markers.push((*merged, *serial));
            }
            return;
        }
        if self.saved.serial <= *serial {
            let text = checkpoint.encode(usize::MAX).text;
            let checkpoint =
                Some(Checkpoint::decode(text.as_bytes()).expect("it was just encoded"));
            self.saved = SavedCheckpoint { serial: *serial, checkpoint };
        }
        let is_covered =
            |span: &Span| covered.iter().any(|it| it.start <= span.start && span.end <= it.end);
        self.markers.retain(|(span, since)| since >= serial || !is_covered(span));
    }
}

impl World {
    pub(super) fn has_leases(&self) -> bool {
        matches!(self.store, Some(Store::Leased(..)))
    }

    pub(super) fn save(&mut self, node: &mut Node, commits: Vec<Commit>, limit: usize) {
        node.saved = Vec::new();
        commits
            .iter()
            .for_each(|it| self.oracle.note_commit(it.checkpoint.topic_id, &encode(it, limit)));
        // A save that fails may be lost, or arrive before or after its failure is known.
        let fails = self.happens(6);
        if fails {
            let (wait, error) = (self.delay(), CommitError::Other("timed out".into()));
            self.after(wait, Step::Tell(node.number, Event::Committed(Err(error))));
        }
        if !fails || self.random.bool() {
            let wait = self.delay();
            self.after(wait, Step::Save { node: node.number, commits, limit, answers: !fails });
        }
    }

    pub(super) fn store_saves(&mut self, node: usize, all: &[Commit], limit: usize, answers: bool) {
        for commit in all {
            let partition = number(&commit.partition);
            self.oracle.check_commit(&self.logs[partition], &encode(commit, limit));
            match self.store.as_mut().expect("only a node with a store saves") {
                Store::Plain(commits) => _ = commits.insert(partition, encode(commit, limit)),
                leased => {
                    let lease = commit.lease.expect("every ownership has a lease");
                    let Some(row) = leased.row(lease) else { continue };
                    let (log, keys) = (&self.logs[partition], self.keys);
                    let claimed =
                        Vec::from_iter(log.records.iter().filter(|it| row.claims(log, it, keys)));
                    row.save(commit);
                    for record in &log.records {
                        let is_claimed = row.claims(log, record, keys);
                        assert!(
                            !is_claimed || self.oracle.is_finished(record.id),
                            "{record:?} is claimed"
                        );
                        let was_claimed = claimed.iter().any(|it| it.id == record.id);
                        assert!(is_claimed || !was_claimed, "a save forgets {record:?}");
                    }
                }
            }
        }
        if answers {
            self.visit(node, |world, node| {
                node.saved = all.to_vec();
                world.check_leases(node, &Vec::from_iter(all.iter().filter_map(|c| c.lease)));
                let wait = world.delay();
                world.after(wait, Step::Tell(node.number, Event::Committed(Ok(()))));
            });
        }
    }

    /// Whether the store confirms, after a rollback, that the records' leases hold.
    pub(super) fn confirm_leases(&mut self, node: &mut Node, records: &[Ticket]) -> bool {
        let Some(markers) = node.member.pipeline().slots().markers(records) else { return false };
        let leases = Marker::leases(&Marker::merge(markers));
        !self.happens(25) && self.check_leases(node, &leases)
    }

    /// Writes the records' markers in one transaction, which fails if a lease has ended.
    pub(super) fn write_markers(&mut self, node: &mut Node, records: &[Ticket]) -> bool {
        let Some(markers) = node.member.pipeline().slots().markers(records) else { return false };
        let markers = Marker::merge(markers);
        let (leases, is_in_doubt) = (Marker::leases(&markers), self.happens(25));
        let commits = self.check_leases(node, &leases) && (!is_in_doubt || self.random.bool());
        if commits {
            let store = self.store.as_mut().expect("it has leases");
            for Marker { lease, span, serial } in markers {
                store.row(lease).expect("the lease holds").markers.push((span, serial));
            }
            for record in records {
                self.oracle.apply(untag(record));
            }
        }
        if is_in_doubt {
            self.reload(node, leases);
        }
        commits && !is_in_doubt
    }

    /// Reloads the partitions whose leases have ended. Returns whether all of them hold.
    pub(super) fn check_leases(&mut self, node: &mut Node, leases: &[Lease]) -> bool {
        let Some(store) = &mut self.store else { return true };
        let ended = Vec::from_iter(leases.iter().copied().filter(|&it| store.row(it).is_none()));
        let all_hold = ended.is_empty();
        if !all_hold {
            self.reload(node, ended);
        }
        all_hold
    }

    fn reload(&mut self, node: &mut Node, leases: Vec<Lease>) {
        node.member.pipeline().abort_leases(&leases);
        self.tell(node, Event::Reload(leases));
    }

    /// A process that has lost a partition without knowing it loads the partition.
    pub(super) fn end_lease(&mut self, partition: usize) {
        if let Some(Store::Leased(rows)) = &mut self.store {
            self.serial += 1;
            rows.entry(partition).and_modify(|row| row.lease.generation = self.serial as i64);
        }
    }
}
