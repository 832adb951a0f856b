//! One partition's unfinished records, and the watermark that follows from them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use ::slab::Slab as Arena;
use foldhash::{HashMap, HashSet};

use super::chunk::{Cell, Chunk, bits};
use super::laneless::{LaneFault, Laneless};
use super::parked_lanes::{Missing, ParkedLanes};
use super::restored::{Known, Remaining, Restored};
use crate::lane::lane_of;
use crate::marks::{Mark, mark};
use crate::pipeline::ids::Id;
use crate::span::append_span;
use crate::{Attempt, Order, Position, RawRecord, Slab, Span};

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
    /// It was refused, because its records' lanes cannot be trusted.
    Untrusted(LaneFault),
}

/// The unfinished records and the read position. Memory follows the unfinished records, not the
/// distance between the watermark and the read position.
pub(super) struct Window {
    chunks: Arena<Chunk>,
    /// Each chunk's first offset. A chunk that was read again can lie within another.
    by_offset: BTreeSet<(i64, usize)>,
    /// The chunks with *fresh* records, which have not joined a lane yet, oldest first.
    fresh_chunks: VecDeque<usize>,
    fresh: usize,
    unfinished: usize,
    /// The records that were ever registered on their first read.
    admitted: u64,
    bytes: usize,
    read: i64,
    /// Where each leader epoch begins, from the one before the watermark on. Never empty.
    epochs: VecDeque<(i64, i32)>,
    pub(super) restored: Remaining,
    pub(super) parked: ParkedLanes,
    pub(super) laneless: Laneless,
}

impl Window {
    pub(super) fn new(start: Position, restored: Restored) -> Self {
        let laneless = Laneless::new(&restored);
        let restored = Remaining::new(restored, start.offset);
        Self {
            chunks: Arena::new(),
            by_offset: BTreeSet::new(),
            fresh_chunks: VecDeque::new(),
            fresh: 0,
            unfinished: 0,
            admitted: 0,
            bytes: 0,
            read: start.offset,
            epochs: VecDeque::from([(i64::MIN, start.epoch)]),
            restored,
            parked: ParkedLanes::default(),
            laneless,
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
        let was_parked = |offset| self.restored.may_except(offset, slab.epoch());
        if let Err(fault) = self.laneless.first_read(&slab, self.read, was_parked) {
            return Admitted::Untrusted(fault);
        }
        if slab.epoch() != last_epoch {
            let watermark = self.watermark();
            while self.epochs.get(1).is_some_and(|&(start, _)| start < watermark) {
                self.epochs.pop_front();
            }
            self.epochs.push_back((offsets.start.max(self.read), slab.epoch()));
        }

        let takes_all =
            offsets.start >= self.read && self.restored.is_used_up() && self.parked.is_empty();
        let (unfinished, admitted) = match takes_all {
            true => (u128::MAX >> (Slab::MAX_RECORDS - slab.len()), Admitted::Yes),
            false => self.choose(&slab),
        };
        self.advance(offsets.end);
        if unfinished != 0 {
            self.fresh += unfinished.count_ones() as usize;
            self.admitted += u64::from(unfinished.count_ones());
            let key = self.insert(Chunk::new(slab, unfinished, unfinished));
            self.fresh_chunks.push_back(key);
        }
        admitted
    }

    /// The records to keep: those that are new, are not finished, and are not of a parked lane.
    fn choose(&mut self, slab: &Slab) -> (u128, Admitted) {
        let (mut chosen, mut admitted, read) = (0, Admitted::Yes, self.read);
        for index in (0..slab.len()).filter(|&index| slab.offset(index) >= read) {
            let (offset, hash) = (slab.offset(index), slab.lane_hash(index));
            let known = match self.restored.is_used_up() {
                true => Known::Nothing,
                false => {
                    self.advance(offset);
                    self.restored.pass(offset, slab.epoch(), hash)
                }
            };
            if known == Known::Disproved {
                admitted = Admitted::CheckpointDisproved(offset);
            }
            if known == Known::Finished {
                continue;
            }
            let is_counted = known == Known::Excepted(false);
            let is_parked = |hash| self.parked.take_in(hash, || slab.record(index), is_counted);
            if !hash.is_some_and(is_parked) {
                chosen |= 1 << index;
            }
        }
        (chosen, admitted)
    }

    /// Registers a chunk's unfinished records, and returns its key.
    pub(super) fn insert(&mut self, chunk: Chunk) -> usize {
        self.unfinished += chunk.unfinished.count_ones() as usize;
        self.bytes += chunk.slab.size();
        self.by_offset.insert((chunk.slab.offset(0), self.chunks.vacant_key()));
        self.chunks.insert(chunk)
    }

    /// Moves the read position over offsets that hold no record to run.
    #[inline]
    pub(super) fn advance(&mut self, to: i64) {
        self.read = self.read.max(to);
        self.restored.advance(self.read);
    }

    /// The end of the long restored span that the read position is in, if reading can skip to there.
    pub(super) fn long_span_end(&self, log_end: i64, least: i64) -> Option<i64> {
        let (read, span) = (self.position(self.read), self.restored.spans().next()?);
        // The record before the read position has confirmed the span's epoch.
        let is_inside = span.start < read.offset && span.epoch == read.epoch;
        (is_inside && span.end - read.offset >= least && span.end <= log_end).then_some(span.end)
    }

    /// Moves the read position to the end of a restored span, and parks the lanes that are unfinished in it.
    pub(super) fn skip_to(&mut self, end: i64) {
        mark(Mark::SkippedSpan);
        self.restored.skip(self.read, end).for_each(|entry| self.parked.add_unread(entry));
        self.laneless.skip_to(end);
        self.advance(end);
    }

    /// Retention has deleted the log before `start`, and with it the parked records there.
    pub(super) fn expire(&mut self, start: i64) {
        self.advance(start);
        self.restored.expire(start);
        self.parked.expire(start, self.read);
    }

    /// What reading has passed without finding it. A parked lane with such records holds the watermark.
    pub(super) fn missing(&self) -> Vec<Missing> {
        let mut missing = Vec::from_iter(self.parked.missing(self.read));
        let entry = |(_, from)| Missing { from, is_whole_entry: true, ..Missing::default() };
        missing.extend(self.entries_not_found().map(entry));
        missing.sort_by_key(|it| (it.from, it.records, it.tombstones));
        missing
    }

    /// Goes on without the [`missing`](Self::missing) records.
    pub(super) fn give_up_missing(&mut self) {
        self.parked.give_up_missing(self.read);
        for (hash, _) in Vec::from_iter(self.entries_not_found()) {
            self.restored.stop_looking_for(hash);
        }
    }

    /// The restored entries of which neither fetch has found a record, as hashes and first offsets.
    fn entries_not_found(&self) -> impl Iterator<Item = (u64, i64)> {
        self.restored.not_found(self.read).filter(|&(hash, _)| !self.parked.contains(hash))
    }

    /// Takes the oldest fresh record, with its lane.
    #[inline(always)]
    pub(super) fn take_fresh(&mut self, order: Order) -> Option<(Id, Option<u64>)> {
        let key = *self.fresh_chunks.front()?;
        let chunk = &mut self.chunks[key];
        let bit = chunk.fresh.trailing_zeros();
        if bit == 0 {
            chunk.slab.prefetch_entries();
        }
        let lane = lane_of(order, &chunk.slab, chunk.index(bit));
        chunk.fresh &= chunk.fresh - 1;
        if chunk.fresh == 0 {
            self.fresh_chunks.pop_front();
        }
        self.fresh -= 1;
        Some((Id::new(key, bit), lane))
    }

    /// The offset of the oldest fresh record.
    pub(super) fn first_fresh(&self) -> Option<i64> {
        let chunk = &self.chunks[*self.fresh_chunks.front()?];
        Some(chunk.offset(chunk.fresh.trailing_zeros()))
    }

    /// Makes the watermark and the spans count these records as finished, or ends that.
    pub(super) fn toggle_claimed(&mut self, records: impl Iterator<Item = Id>) {
        records.for_each(|id| self.chunks[id.chunk()].claimed ^= 1 << id.bit());
    }

    /// Drops a record from memory. Its parked lane now stands for it.
    pub(super) fn park(&mut self, hash: u64, id: Id) {
        let chunk = &self.chunks[id.chunk()];
        self.parked.add(hash, &chunk.slab.record(chunk.index(id.bit())));
        self.remove(Order::Unordered, id);
    }

    /// Forgets a record, and returns its cell and its lane.
    #[inline(always)]
    pub(super) fn remove(&mut self, order: Order, id: Id) -> (Cell, Option<u64>) {
        let chunk = &mut self.chunks[id.chunk()];
        let index = chunk.index(id.bit());
        let lane = lane_of(order, &chunk.slab, index);
        let cell = std::mem::replace(chunk.cell_mut(index), Cell::NEW);
        self.unfinished -= 1;
        chunk.unfinished &= !(1 << id.bit());
        if chunk.unfinished == 0 {
            self.remove_chunk(id.chunk());
        }
        (cell, lane)
    }

    #[inline(never)]
    fn remove_chunk(&mut self, key: usize) {
        let slab = self.chunks.remove(key).slab;
        self.by_offset.remove(&(slab.offset(0), key));
        self.bytes -= slab.size();
    }

    /// Compacts sparse slabs, until it has freed `enough` bytes. Returns the bytes freed.
    pub(super) fn compact(&mut self, enough: usize) -> usize {
        let before = self.bytes;
        for (key, chunk) in self.chunks.iter_mut().filter(|(_, it)| it.is_worth_compacting()) {
            self.by_offset.remove(&(chunk.slab.offset(0), key));
            self.bytes -= chunk.slab.size();
            chunk.compact();
            self.by_offset.insert((chunk.slab.offset(0), key));
            self.bytes += chunk.slab.size();
            if before - self.bytes >= enough {
                break;
            }
        }
        before - self.bytes
    }

    /// Tells every holder of an unfinished record that its work no longer counts.
    pub(super) fn cancel(&self) {
        self.chunks.iter().for_each(|(_, chunk)| chunk.slab.cancel());
    }

    /// The oldest unfinished record in memory.
    pub(super) fn oldest(&self) -> Option<Id> {
        let mut oldest: Option<(i64, Id)> = None;
        for &(start, key) in &self.by_offset {
            if oldest.is_some_and(|(offset, _)| offset < start) {
                break;
            }
            let first = bits(self.chunks[key].unclaimed()).next().map(|bit| Id::new(key, bit));
            oldest = oldest.into_iter().chain(first.map(|id| (self.offset(id), id))).min();
        }
        oldest.map(|(_, id)| id)
    }

    /// The unfinished records in memory, by their slabs' first offsets.
    pub(super) fn records(&self) -> impl Iterator<Item = Id> {
        let ids = |&(_, key): &(i64, usize)| {
            bits(self.chunks[key].unfinished).map(move |bit| Id::new(key, bit))
        };
        self.by_offset.iter().flat_map(ids)
    }

    /// The unfinished record in memory that has this offset.
    pub(super) fn find_offset(&self, offset: i64) -> Option<Id> {
        let around = self
            .by_offset
            .range(..=(offset, usize::MAX))
            .rev()
            .map(|&(_, key)| (key, &self.chunks[key]));
        around.filter(|(_, chunk)| offset < chunk.slab.offsets().end).find_map(|(key, chunk)| {
            bits(chunk.unfinished)
                .find(|&bit| chunk.offset(bit) == offset)
                .map(|bit| Id::new(key, bit))
        })
    }

    /// The offsets of the unfinished records in memory, in the slabs that overlap these.
    pub(super) fn offsets_around(&self, offsets: Range<i64>) -> HashSet<i64> {
        let before_end =
            self.by_offset.range(..(offsets.end, 0)).map(|&(_, key)| &self.chunks[key]);
        let around = before_end.filter(|chunk| offsets.start < chunk.slab.offsets().end);
        around.flat_map(|chunk| bits(chunk.unfinished).map(|bit| chunk.offset(bit))).collect()
    }

    pub(super) fn watermark(&self) -> i64 {
        let in_memory = self.oldest().map(|id| self.offset(id));
        let parked = self.parked.entries().map(|lane| lane.from);
        in_memory.into_iter().chain(parked).fold(self.read, i64::min)
    }

    pub(super) fn position(&self, offset: i64) -> Position {
        let run = self.epochs.iter().rfind(|&&(start, _)| start < offset);
        run.map_or(Position::at(offset), |&(_, epoch)| Position { offset, epoch })
    }

    /// The first `most` spans from the watermark on that hold no record in memory, except those in
    /// `excepted`, which has a mask for each chunk. The spans do hold the parked records.
    pub(super) fn spans(&self, most: usize, excepted: &HashMap<usize, u128>) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut from = self.watermark();
        for run in self.runs(excepted).chain(std::iter::once(self.read..self.read)) {
            if spans.len() >= most {
                break;
            }
            for (index, &(start, epoch)) in self.epochs.iter().enumerate() {
                let end = self.epochs.get(index + 1).map_or(i64::MAX, |&(next, _)| next);
                append_span(
                    &mut spans,
                    Span { start: start.max(from), end: end.min(run.start), epoch },
                );
            }
            from = from.max(run.end);
        }
        for span in self.restored.spans().take(most) {
            append_span(&mut spans, Span { start: span.start.max(self.read), ..span });
        }
        spans.truncate(most);
        spans
    }

    /// The runs of unfinished records of all chunks, by their first offsets.
    fn runs(&self, excepted: &HashMap<usize, u128>) -> impl Iterator<Item = Range<i64>> {
        let mut chunks = self.by_offset.iter().peekable();
        let mut runs: BinaryHeap<Reverse<(i64, i64)>> = BinaryHeap::new();
        std::iter::from_fn(move || {
            while let Some((_, key)) = chunks
                .next_if(|(start, _)| runs.peek().is_none_or(|Reverse((first, _))| start < first))
            {
                let chunk = &self.chunks[*key];
                let mask = chunk.unclaimed() & !excepted.get(key).unwrap_or(&0);
                runs.extend(chunk.runs(mask).map(|run| Reverse((run.start, run.end))));
            }
            runs.pop().map(|Reverse((start, end))| start..end)
        })
    }

    /// A record's chunk, and its index there.
    #[inline]
    fn find(&self, id: Id) -> (&Chunk, usize) {
        let chunk = &self.chunks[id.chunk()];
        (chunk, chunk.index(id.bit()))
    }

    #[inline]
    pub(super) fn cell(&self, id: Id) -> &Cell {
        let (chunk, index) = self.find(id);
        chunk.cell(index)
    }

    #[inline]
    pub(super) fn cell_mut(&mut self, id: Id) -> &mut Cell {
        let chunk = &mut self.chunks[id.chunk()];
        chunk.cell_mut(chunk.index(id.bit()))
    }

    /// A record, and those after it in its lane.
    pub(super) fn lane_from(&self, id: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(id), |&id| self.cell(id).next)
    }

    #[inline]
    pub(super) fn offset(&self, id: Id) -> i64 {
        self.chunks[id.chunk()].offset(id.bit())
    }

    /// Whether two records of a lane have the same key, or `lane_by` the same result, and not only its hash.
    pub(super) fn have_one_key(&self, a: Id, b: Id) -> bool {
        let [(a, a_index), (b, b_index)] = [a, b].map(|id| self.find(id));
        a.slab.has_key_of(a_index, &b.slab, b_index)
    }

    /// A record's offset and leader epoch.
    pub(super) fn span(&self, id: Id) -> Span {
        let start = self.offset(id);
        Span { start, end: start + 1, epoch: self.chunks[id.chunk()].slab.epoch() }
    }

    #[inline]
    pub(super) fn lane(&self, order: Order, id: Id) -> Option<u64> {
        let (chunk, index) = self.find(id);
        lane_of(order, &chunk.slab, index)
    }

    #[inline]
    pub(super) fn record(&self, id: Id) -> RawRecord<'_> {
        let (chunk, index) = self.find(id);
        chunk.slab.record(index)
    }

    /// What a record counts against the budget, without its share of the slab.
    #[inline]
    pub(super) fn footprint(&self, id: Id) -> usize {
        Slab::RECORD_OVERHEAD + self.size(id)
    }

    /// See [`RawRecord::size`].
    #[inline]
    pub(super) fn size(&self, id: Id) -> usize {
        let (chunk, index) = self.find(id);
        chunk.slab.record_size(index)
    }

    /// A record's cell, its slab and its index there.
    #[inline]
    pub(super) fn parts(&self, id: Id) -> (&Cell, &Arc<Slab>, u8) {
        let (chunk, index) = self.find(id);
        (chunk.cell(index), &chunk.slab, index as u8)
    }

    #[inline]
    pub(super) fn attempt(&self, id: Id) -> Attempt {
        let (cell, slab, index) = self.parts(id);
        Attempt::new(slab.clone(), index, cell.next_number())
    }

    pub(super) fn read(&self) -> i64 {
        self.read
    }

    #[inline]
    pub(super) fn fresh(&self) -> usize {
        self.fresh
    }

    /// The unfinished records in memory.
    pub(super) fn unfinished(&self) -> usize {
        self.unfinished
    }

    pub(super) fn admitted(&self) -> u64 {
        self.admitted
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn verify(&self) {
        let chunks = || self.chunks.iter().map(|(_, chunk)| chunk);
        assert_eq!(self.unfinished, self.records().count());
        let offsets = self.offsets_around(i64::MIN..i64::MAX);
        assert_eq!(self.unfinished, offsets.len(), "two records have one offset");
        assert_eq!(self.fresh, chunks().map(|it| it.fresh.count_ones() as usize).sum());
        assert_eq!(self.bytes, chunks().map(|it| it.slab.size()).sum());
        assert!(chunks().all(|it| it.fresh & !it.unfinished == 0 && it.claimed == 0));
        assert!(self.records().all(|id| self.offset(id) < self.read));
        self.parked.verify(self.read);
    }
}
