//! One partition's unfinished records, and the watermark that follows from them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use ::slab::Slab as Arena;

use crate::lane::Lane;
use crate::{Attempt, Order, Position, RawRecord, Slab, Span};

/// Names an unfinished record within its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(u32);

impl Id {
    fn new(chunk: usize, index: u32) -> Self {
        let first = u32::try_from(chunk * Slab::MAX_RECORDS).expect("under 2^25 slabs are held");
        Self(first + index)
    }

    fn chunk(self) -> usize {
        self.0 as usize / Slab::MAX_RECORDS
    }

    fn index(self) -> usize {
        self.0 as usize % Slab::MAX_RECORDS
    }
}

/// Where an unfinished record is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// It waits for its lane, a slot or its back-off.
    #[default]
    Waiting,
    /// It is in the batch that is being gathered.
    Batched,
    /// It is with a worker.
    Running,
    /// It is on its way to the dead-letter topic.
    Held,
}

/// What the pipeline knows of an unfinished record.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cell {
    /// The next record of its lane.
    pub(super) next: Option<Id>,
    /// Whether an earlier record of its lane is unfinished.
    pub(super) follows: bool,
    pub(super) place: Place,
    pub(super) failures: u32,
}

/// A slab that has unfinished records. Bit `i` of a mask stands for record `i`.
struct Chunk {
    slab: Arc<Slab>,
    cells: Box<[Cell]>,
    unfinished: u128,
    fresh: u128,
}

/// The result of admitting a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admitted {
    /// Its records are registered, apart from repeats and those that a checkpoint had finished.
    Yes,
    /// Its records are registered, but its leader epoch disproved the restored checkpoint at this
    /// offset. The rest of that checkpoint is discarded.
    CheckpointDisproved(i64),
    /// It was refused: it has new records at offsets that were read before.
    Diverged,
}

/// The unfinished records and the read position. Memory follows the unfinished records, not the
/// distance between the watermark and the read position.
pub(super) struct Window {
    chunks: Arena<Chunk>,
    by_offset: BTreeMap<i64, usize>,
    /// The chunks with *fresh* records, which have not joined a lane yet, oldest first.
    fresh_chunks: VecDeque<usize>,
    fresh: usize,
    unfinished: usize,
    bytes: usize,
    read: i64,
    /// Where each leader epoch begins, from the one before the watermark on. Never empty.
    epochs: VecDeque<(i64, i32)>,
    /// What an earlier ownership finished, and this one has not read past.
    restored: VecDeque<Span>,
}

impl Window {
    pub(super) fn new(start: Position, restored: Vec<Span>) -> Self {
        Self {
            chunks: Arena::new(),
            by_offset: BTreeMap::new(),
            fresh_chunks: VecDeque::new(),
            fresh: 0,
            unfinished: 0,
            bytes: 0,
            read: start.offset,
            epochs: VecDeque::from([(i64::MIN, start.epoch)]),
            restored: restored.into(),
        }
    }

    pub(super) fn admit(&mut self, slab: Arc<Slab>) -> Admitted {
        let offsets = slab.offsets();
        let last_epoch = self.position(self.read).epoch;
        if offsets.start < self.read && slab.epoch() > last_epoch {
            return Admitted::Diverged;
        }
        if offsets.end <= self.read {
            return Admitted::Yes;
        }
        if slab.epoch() != last_epoch {
            let watermark = self.watermark();
            while self.epochs.get(1).is_some_and(|&(start, _)| start < watermark) {
                self.epochs.pop_front();
            }
            self.epochs.push_back((offsets.start.max(self.read), slab.epoch()));
        }

        let mut unfinished = u128::MAX >> (Slab::MAX_RECORDS - slab.len());
        let mut admitted = Admitted::Yes;
        if offsets.start < self.read || !self.restored.is_empty() {
            for index in 0..slab.len() {
                let offset = slab.offset(index);
                if offset < self.read {
                    unfinished &= !(1 << index);
                    continue;
                }
                self.advance(offset);
                match self.restored.front().filter(|span| span.start <= offset) {
                    Some(span) if span.epoch == slab.epoch() => unfinished &= !(1 << index),
                    Some(_) => {
                        self.restored.clear();
                        admitted = Admitted::CheckpointDisproved(offset);
                    }
                    None => {}
                }
            }
        }
        self.advance(offsets.end);

        if unfinished != 0 {
            let count = unfinished.count_ones() as usize;
            self.unfinished += count;
            self.fresh += count;
            self.bytes += slab.size();
            let cells = vec![Cell::default(); slab.len()].into();
            let chunk = self.chunks.insert(Chunk { slab, cells, unfinished, fresh: unfinished });
            self.by_offset.insert(offsets.end, chunk);
            self.fresh_chunks.push_back(chunk);
        }
        admitted
    }

    /// Moves the read position over offsets that hold no record to run.
    pub(super) fn advance(&mut self, to: i64) {
        self.read = self.read.max(to);
        while self.restored.front().is_some_and(|span| span.end <= self.read) {
            self.restored.pop_front();
        }
    }

    /// Takes the oldest fresh record.
    #[inline]
    pub(super) fn take_fresh(&mut self) -> Option<Id> {
        let key = *self.fresh_chunks.front()?;
        let chunk = &mut self.chunks[key];
        let index = chunk.fresh.trailing_zeros();
        chunk.fresh &= chunk.fresh - 1;
        if chunk.fresh == 0 {
            self.fresh_chunks.pop_front();
        }
        self.fresh -= 1;
        Some(Id::new(key, index))
    }

    #[inline]
    pub(super) fn finish(&mut self, id: Id) {
        let chunk = &mut self.chunks[id.chunk()];
        chunk.unfinished &= !(1 << id.index());
        chunk.cells[id.index()] = Cell::default();
        self.unfinished -= 1;
        if chunk.unfinished == 0 {
            let slab = self.chunks.remove(id.chunk()).slab;
            self.by_offset.remove(&slab.offsets().end);
            self.bytes -= slab.size();
        }
    }

    /// Tells every holder of an unfinished record that its work no longer counts.
    pub(super) fn cancel(&self) {
        self.chunks.iter().for_each(|(_, chunk)| chunk.slab.cancel());
    }

    pub(super) fn oldest(&self) -> Option<Id> {
        let (_, &key) = self.by_offset.first_key_value()?;
        Some(Id::new(key, self.chunks[key].unfinished.trailing_zeros()))
    }

    pub(super) fn watermark(&self) -> i64 {
        self.oldest().map_or(self.read, |id| self.offset(id))
    }

    pub(super) fn position(&self, offset: i64) -> Position {
        let run = self.epochs.iter().rfind(|&&(start, _)| start < offset);
        run.map_or(Position::at(offset), |&(_, epoch)| Position { offset, epoch })
    }

    /// The first `most` spans that are finished from the watermark on.
    pub(super) fn finished(&self, most: usize) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut from = self.watermark();
        for run in self.unfinished_runs().chain(std::iter::once(self.read..self.read)) {
            if spans.len() >= most {
                break;
            }
            for (index, &(start, epoch)) in self.epochs.iter().enumerate() {
                let end = self.epochs.get(index + 1).map_or(i64::MAX, |next| next.0);
                append(&mut spans, Span { start: start.max(from), end: end.min(run.start), epoch });
            }
            from = run.end;
        }
        for span in &self.restored {
            append(&mut spans, Span { start: span.start.max(self.read), ..*span });
        }
        spans.truncate(most);
        spans
    }

    fn unfinished_runs(&self) -> impl Iterator<Item = Range<i64>> {
        self.by_offset.values().flat_map(|&key| {
            let Chunk { slab, unfinished, .. } = &self.chunks[key];
            let mut rest = *unfinished;
            std::iter::from_fn(move || {
                let first = (rest != 0).then_some(rest.trailing_zeros())?;
                let end = first + (rest >> first).trailing_ones();
                rest &= u128::MAX.unbounded_shl(end);
                Some(slab.offset(first as usize)..slab.offset(end as usize - 1) + 1)
            })
        })
    }

    #[inline]
    pub(super) fn cell(&self, id: Id) -> &Cell {
        &self.chunks[id.chunk()].cells[id.index()]
    }

    #[inline]
    pub(super) fn cell_mut(&mut self, id: Id) -> &mut Cell {
        &mut self.chunks[id.chunk()].cells[id.index()]
    }

    #[inline]
    pub(super) fn offset(&self, id: Id) -> i64 {
        self.chunks[id.chunk()].slab.offset(id.index())
    }

    #[inline]
    pub(super) fn lane(&self, order: Order, id: Id) -> Option<Lane<'_>> {
        Lane::of(order, &self.chunks[id.chunk()].slab, id.index())
    }

    #[inline]
    pub(super) fn record(&self, id: Id) -> RawRecord<'_> {
        self.chunks[id.chunk()].slab.record(id.index())
    }

    #[inline]
    pub(super) fn attempt(&self, id: Id) -> Attempt {
        let chunk = &self.chunks[id.chunk()];
        let number = chunk.cells[id.index()].failures.saturating_add(1);
        Attempt::new(chunk.slab.clone(), id.index() as u8, number)
    }

    /// The same, in place of an earlier attempt.
    #[inline]
    pub(super) fn replace_attempt(&self, id: Id, attempt: &mut Attempt) {
        let chunk = &self.chunks[id.chunk()];
        let number = chunk.cells[id.index()].failures.saturating_add(1);
        attempt.replace(&chunk.slab, id.index() as u8, number);
    }

    pub(super) fn read(&self) -> i64 {
        self.read
    }

    #[inline]
    pub(super) fn fresh(&self) -> usize {
        self.fresh
    }

    pub(super) fn unfinished(&self) -> usize {
        self.unfinished
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

fn append(spans: &mut Vec<Span>, span: Span) {
    match spans.last_mut() {
        _ if span.start >= span.end => {}
        Some(last) if last.end == span.start && last.epoch == span.epoch => last.end = span.end,
        _ => spans.push(span),
    }
}
