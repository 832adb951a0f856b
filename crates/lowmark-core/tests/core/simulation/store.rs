//! The model offset stores: a plain one, and one with leases and markers that follows the SQL
//! store's protocol. Calls fail, arrive late, and lose their answers.

use std::collections::BTreeMap;

use lowmark_core::{
    Commit, CommitError, Event, Lease, Marker, NO_EPOCH, Position, Query, Rewind, Settlement, Span,
    Started, StoreChange, StoreKind, Stored, StoredCommit, StoredProgress, TopicId, unaffected,
};

use super::driver::{Node, encode, number};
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
    markers: Vec<Span>,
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
            (Some(StoreChange::Seed(StoredProgress { position, topic_id, finished })), None) => {
                rows.insert(partition, Row { lease, position, topic_id, markers: finished });
            }
            (Some(StoreChange::Rewind(under, to)), Some(row)) if row.lease == under => {
                row.rewind(to);
            }
            _ => {}
        }
        let row = rows.get_mut(&partition)?;
        row.lease = lease;
        let progress = StoredProgress::new(row.position, row.topic_id, row.markers.clone());
        // An older epoch would show a truncation that is already handled, and repeat records.
        assert!(progress.position.epoch >= row.position.epoch, "the watermark's epoch falls");
        assert_ne!(progress.position.epoch, NO_EPOCH, "a truncation could go unnoticed");
        Some(Stored::Leased(lease, progress))
    }

    /// The row of a lease, unless the lease has ended.
    fn row(&mut self, lease: Lease) -> Option<&mut Row> {
        let Self::Leased(rows) = self else { return None };
        rows.get_mut(&(lease.id as usize)).filter(|row| row.lease == lease)
    }
}

impl Row {
    fn rewind(&mut self, Rewind { keep_below, to, topic_id }: Rewind) {
        self.topic_id = topic_id;
        if self.position.offset > keep_below {
            self.position = to;
        }
        self.markers.retain(|span| span.start < keep_below);
        self.markers.iter_mut().for_each(|span| span.end = span.end.min(keep_below));
    }

    fn save(&mut self, Commit { epoch, checkpoint, .. }: &Commit) {
        self.topic_id = checkpoint.topic_id.or(self.topic_id);
        if self.position.offset <= checkpoint.offset {
            self.position = Position { offset: checkpoint.offset, epoch: *epoch };
        }
        self.markers.retain(|span| span.end > checkpoint.offset);
    }
}

impl World {
    pub(super) fn has_leases(&self) -> bool {
        matches!(self.store, Some(Store::Leased(_)))
    }

    pub(super) fn save(&mut self, node: &mut Node, commits: Vec<Commit>, limit: usize) {
        node.saved = Vec::new();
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
                    leased.row(lease).into_iter().for_each(|row| row.save(commit));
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

    /// Runs the transaction of the records that succeeded. Returns whether it is known to have
    /// committed.
    pub(super) fn transact(
        &mut self,
        node: &mut Node,
        part: &[Started],
        settlements: &[Settlement],
    ) -> bool {
        let failed = |record: &Started| {
            let index = part.iter().position(|other| other.id == record.id).expect("it is there");
            !matches!(settlements[index], Settlement::Finished(_))
        };
        self.write_markers(node, &unaffected(self.limits.order, part, failed))
    }

    /// Writes the records' markers in one transaction, which fails if a lease has ended.
    pub(super) fn write_markers(&mut self, node: &mut Node, records: &[Started]) -> bool {
        let leased = records.iter().map(|record| Some((node.member.lease(record)?, record)));
        let Some(markers) = leased.collect::<Option<Vec<_>>>().map(Marker::covering) else {
            return false;
        };
        let (leases, is_in_doubt) = (Marker::leases(&markers), self.happens(25));
        let commits = self.check_leases(node, &leases) && (!is_in_doubt || self.random.bool());
        if commits {
            let store = self.store.as_mut().expect("it has leases");
            for Marker { lease, span } in markers {
                store.row(lease).expect("the lease holds").markers.push(span);
            }
            for record in records {
                self.oracle.apply(untag(record).1, &self.logs[number(record.attempt.partition())]);
            }
        }
        if is_in_doubt {
            node.member.reload(&leases, self.now);
        }
        commits && !is_in_doubt
    }

    /// Reloads the partitions whose leases have ended. Returns whether all of them hold.
    pub(super) fn check_leases(&mut self, node: &mut Node, leases: &[Lease]) -> bool {
        let Some(store) = &mut self.store else { return true };
        let ended = Vec::from_iter(leases.iter().copied().filter(|&it| store.row(it).is_none()));
        node.member.reload(&ended, self.now);
        ended.is_empty()
    }

    /// A process that has lost a partition without knowing it loads the partition.
    pub(super) fn end_lease(&mut self, partition: usize) {
        if let Some(Store::Leased(rows)) = &mut self.store {
            self.serial += 1;
            rows.entry(partition).and_modify(|row| row.lease.generation = self.serial as i64);
        }
    }
}
