//! One partition's records that have run, and whose outputs are not written yet.
//!
//! Such a record is unfinished, but it has left its lane, so the lane's next record can start. Its
//! outputs are written before that record's, because a write never takes a record without the earlier
//! ones of its lane.

use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::chunk::Place;
use super::rules::Rules;
use super::run_queue::RunQueue;
use crate::marks::{Mark, mark, mark_if};
use crate::pipeline::ids::Id;
use crate::pipeline::ticket::{Outcome, Settlement, Ticket};
use crate::{Delivery, Outputs};

/// The allowance for a record's place in the queue and in a write.
const ENTRY_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No write has had its outputs.
    New,
    /// A write has had them, and has not refused them.
    Tried,
    /// They were refused, or their partition is down. It waits for the failure policy, or for its back-off.
    Refused,
    /// They were refused, and are to be tried again.
    Retrying,
    /// It no longer counts, and is about to be removed or replaced.
    Released,
}

struct Entry {
    offset: i64,
    id: Id,
    lane: Option<u64>,
    outcome: Outcome,
    outputs: Outputs,
    bytes: usize,
    state: State,
    /// Whether it counts in `blocked`.
    blocks_lane: bool,
    is_in_block: bool,
}

impl Entry {
    /// Outputs that outlast a write would keep a whole block in memory, and only their own bytes are counted.
    fn leave_block(&mut self) {
        if std::mem::take(&mut self.is_in_block) {
            self.outputs.leave_block();
        }
    }
}

#[derive(Default)]
pub(super) struct OutputQueue {
    /// The first `sorted` are by offset, which within a lane is the order in which they ran. Workers only
    /// append, and a write sorts the rest in.
    entries: Vec<Entry>,
    sorted: usize,
    /// For each lane that waits for refused outputs, the number of their records. The next record of
    /// such a lane stays in it, so that no further one starts.
    blocked: HashMap<u64, usize>,
    bytes: usize,
    /// What the last write had to leave out.
    held_back: HeldBack,
    /// While too many outputs are held back, only records below this offset start.
    start_below: Option<i64>,
}

/// Queued records that no write can take until another record finishes, or a back-off ends.
#[derive(Clone, Copy, Debug, Default)]
struct HeldBack {
    bytes: usize,
    /// The first of them.
    from: Option<i64>,
}

/// What queued outputs count against the memory budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::pipeline) struct OutputBytes {
    /// Those that a write can take.
    pub(in crate::pipeline) writable: usize,
    pub(in crate::pipeline) held_back: usize,
}

/// The records that a write can take from one partition.
#[derive(Default)]
pub(crate) struct Selection {
    /// Their offsets, rising.
    records: Vec<(i64, Id)>,
    /// The offset from which the checkpoint has no room.
    cut_at: Option<i64>,
    /// Whether it is of tried records only. The others may fit, wherever this one is cut.
    only_tried: bool,
    /// Whether records were left for the next write.
    pub(crate) has_more: bool,
}

/// A record whose outputs were refused. It waits until it is settled again.
pub struct RefusedRecord {
    /// The record.
    pub record: Ticket,
    /// How it was to finish. The output of a dead-lettered record is its dead letter.
    pub outcome: Outcome,
    /// The reason.
    pub why: Arc<str>,
}

impl std::fmt::Debug for RefusedRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let attempt = &self.record.attempt;
        write!(f, "{} offset {}: {}", attempt.partition(), attempt.offset(), self.why)
    }
}

impl Selection {
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Id> {
        self.records.iter().map(|&(_, id)| id)
    }

    /// Leaves out the records from `offset` on.
    pub(crate) fn cut(&mut self, offset: i64) {
        let kept = self.records.partition_point(|&(at, _)| at < offset);
        if kept < self.records.len() {
            self.records.truncate(kept);
            mark_if(self.only_tried && kept == 0 && self.has_more, Mark::RetriedWriteCutToNothing);
            self.cut_at = Some(offset);
            self.has_more &= self.only_tried;
        }
    }
}

/// Finds the refused records and those behind them, when it is shown the entries in their order.
#[derive(Default)]
struct Refusals(HashSet<u64>);

impl Refusals {
    fn hold_back(&mut self, entry: &Entry) -> bool {
        let is_behind = entry.lane.is_some_and(|lane| self.0.contains(&lane));
        if matches!(entry.state, State::Refused | State::Retrying) {
            self.0.extend(entry.lane);
        }
        is_behind || entry.state == State::Refused
    }
}

impl OutputQueue {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn bytes(&self) -> OutputBytes {
        OutputBytes { writable: self.bytes - self.held_back.bytes, held_back: self.held_back.bytes }
    }

    pub(super) fn holds_back(&self) -> bool {
        self.held_back.from.is_some()
    }

    #[inline]
    pub(super) fn start_below(&self) -> Option<i64> {
        self.start_below
    }

    /// Says whether only the records before the held-back ones may start.
    pub(super) fn limit_starts(&mut self, queue: &mut RunQueue, is_limited: bool) {
        self.start_below = self.held_back.from.filter(|_| is_limited);
        // Records that were read again can be ready ahead of earlier ones that have joined no lane.
        if self.start_below.is_some() {
            mark(Mark::HeldOutputs);
            queue.join_fresh();
        }
    }

    /// The first records that can be written, until they have `most_bytes`. With `only_tried` those
    /// are records that a write has had without refusing them.
    pub(super) fn select(&mut self, most_bytes: usize, only_tried: bool) -> Selection {
        self.sort();
        let mut selection = Selection { only_tried, ..Selection::default() };
        let (mut refusals, mut skipped_lanes) = (Refusals::default(), HashSet::default());
        let mut bytes = 0;
        for entry in self.entries.iter().filter(|it| !refusals.hold_back(it)) {
            if bytes >= most_bytes {
                selection.has_more = true;
                break;
            }
            if only_tried && entry.state != State::Tried
                || entry.lane.is_some_and(|lane| skipped_lanes.contains(&lane))
            {
                selection.has_more = true;
                skipped_lanes.extend(entry.lane);
            } else {
                selection.records.push((entry.offset, entry.id));
                bytes += entry.bytes;
            }
        }
        selection
    }

    /// Notes what a selection holds back, and gives each of its records' offset, outputs and bytes.
    /// Workers may have added entries since it was made, or settled refused ones.
    pub(super) fn take(&mut self, selection: &Selection, mut add: impl FnMut(i64, Outputs, usize)) {
        let mut wanted = selection.records.iter().peekable();
        let mut refusals = Refusals::default();
        self.held_back = HeldBack::default();
        self.sort();
        for entry in &mut self.entries {
            let (offset, is_refused) = (entry.offset, refusals.hold_back(entry));
            if wanted.next_if(|&&(wanted, _)| wanted == offset).is_some() {
                entry.state = if entry.state == State::New { State::Tried } else { entry.state };
                add(offset, entry.outputs.clone(), entry.bytes);
            } else if is_refused || selection.cut_at.is_some_and(|cut| cut <= offset) {
                entry.leave_block();
                self.held_back.bytes += entry.bytes;
                self.held_back.from.get_or_insert(offset);
            }
        }
    }

    /// Whether a record's outputs were refused, and are not being tried again.
    pub(super) fn is_refused(&self, offset: i64) -> bool {
        self.find(offset).is_some_and(|index| self.entries[index].state == State::Refused)
    }

    /// Lets a write take a refused record's outputs again.
    pub(super) fn end_backoff(&mut self, offset: i64) {
        mark(Mark::RefusedOutputRetried);
        self.entry(offset).state = State::Retrying;
        self.forget_held_back();
    }

    /// Takes a record from its worker, with the outputs that will finish it.
    pub(super) fn push(&mut self, queue: &mut RunQueue, ticket: &Ticket, outcome: Outcome) {
        if queue.lane(ticket.id).is_some_and(|lane| self.blocked.contains_key(&lane)) {
            mark(Mark::BehindRefusedOutput);
            queue.recall(ticket.id);
        } else {
            queue.vacate(ticket.id);
            queue.leave_lane(ticket.id);
        }
        let entry = self.admit(queue, ticket, outcome);
        self.entries.push(entry);
    }

    /// Takes in the results of a write, by rising offset. Returns the records that were refused. Those whose
    /// partition is down are tried again at `retry_at`.
    pub(super) fn written<'a>(
        &mut self,
        queue: &mut RunQueue,
        rules: &mut Rules,
        deliveries: impl Iterator<Item = (i64, &'a Delivery)>,
        retry_at: Instant,
    ) -> Vec<RefusedRecord> {
        let (mut refused, mut failed_lanes) = (Vec::new(), HashSet::default());
        let mut waiting_lanes = HashSet::default();
        let mut index = 0;
        for (offset, delivery) in deliveries {
            index += self.entries[index..]
                .iter()
                .position(|it| it.offset == offset)
                .expect("it is queued");
            let entry = &mut self.entries[index];
            let (id, lane, outcome) = (entry.id, entry.lane, entry.outcome);
            match delivery {
                // A lane finishes in order, so its later outputs are written again after a failure.
                Delivery::Acknowledged if lane.is_none_or(|it| !failed_lanes.contains(&it)) => {
                    self.release(queue, index);
                    rules.finish_superseded(queue, id);
                    queue.remove(id, outcome);
                    continue;
                }
                // Only a lane's first such record needs a timer. The others go in the write after its own.
                Delivery::Waiting(_) if lane.is_some_and(|it| !waiting_lanes.insert(it)) => {}
                Delivery::Waiting(_) if outcome != Outcome::DeadLettered => {
                    mark(Mark::OutputWaits);
                    entry.state = State::Refused;
                    queue.set_timer(id, retry_at);
                    self.block_lane(offset);
                }
                // A dead letter is tried again whatever has stopped it, and that is reported.
                Delivery::Refused(why) | Delivery::Waiting(why) => {
                    entry.state = State::Refused;
                    queue.window.cell_mut(id).place = Place::Refused;
                    let record = queue.ticket(id);
                    refused.push(RefusedRecord { record, outcome, why: why.clone() });
                }
                _ => {}
            }
            self.entries[index].leave_block();
            failed_lanes.extend(lane);
        }
        let before = self.entries.len();
        self.entries.retain(|entry| entry.state != State::Released);
        self.sorted -= before - self.entries.len();
        if self.entries.capacity() > 4 * self.entries.len() {
            self.entries.shrink_to(2 * self.entries.len());
        }
        refused
    }

    /// Settles a record whose outputs were refused. Later records of its lane may have run already,
    /// so a retry writes the same outputs again, and does not call the handler.
    pub(super) fn settle_refused(
        &mut self,
        queue: &mut RunQueue,
        ticket: &Ticket,
        how: Settlement,
    ) {
        let (id, offset) = (ticket.id, ticket.attempt.offset());
        match how {
            Settlement::Finished(outcome) => {
                let index = self.find(offset).expect("the record is queued");
                self.release(queue, index);
                self.entries[index] = self.admit(queue, ticket, outcome);
                return self.forget_held_back();
            }
            Settlement::Retry(at) | Settlement::Defer(at) => {
                queue.window.cell_mut(id).place = Place::Queued;
                queue.set_timer(id, at);
                queue.counters.retries += 1;
            }
            // Its dead letter was cancelled.
            Settlement::PutBack => return queue.window.cell_mut(id).place = Place::Queued,
            Settlement::Hold | Settlement::Stop => {}
            Settlement::Excused(_) | Settlement::RetryBatch(_) | Settlement::Halve(_) => {
                unreachable!("it is settled alone, and for a permanent failure")
            }
        }
        queue.count_failure(id);
        self.block_lane(offset);
    }

    fn block_lane(&mut self, offset: i64) {
        let entry = self.entry(offset);
        if !std::mem::replace(&mut entry.blocks_lane, true)
            && let Some(lane) = entry.lane
        {
            *self.blocked.entry(lane).or_default() += 1;
        }
    }

    /// Counts all records as ready to write, until the next write has looked at them.
    fn forget_held_back(&mut self) {
        self.held_back = HeldBack::default();
        self.start_below = None;
    }

    fn sort(&mut self) {
        if std::mem::replace(&mut self.sorted, self.entries.len()) < self.entries.len() {
            self.entries.sort_by_key(|entry| entry.offset);
        }
    }

    /// The index of a record, if a write has looked at it.
    fn find(&self, offset: i64) -> Option<usize> {
        self.entries[..self.sorted].binary_search_by_key(&offset, |entry| entry.offset).ok()
    }

    fn entry(&mut self, offset: i64) -> &mut Entry {
        let index = self.find(offset).expect("the record is queued");
        &mut self.entries[index]
    }

    /// Counts a record as queued, and returns its entry.
    fn admit(&mut self, queue: &mut RunQueue, ticket: &Ticket, outcome: Outcome) -> Entry {
        let (id, outputs) = (ticket.id, ticket.outputs.clone());
        queue.window.cell_mut(id).place = Place::Queued;
        // The record counts too, so that records with small outputs cannot fill the memory pool.
        let bytes = ENTRY_BYTES + outputs.footprint().max(queue.window.footprint(id));
        let (offset, lane) = (ticket.attempt.offset(), queue.lane(id));
        self.bytes += bytes;
        Entry {
            offset,
            id,
            lane,
            outcome,
            outputs,
            bytes,
            state: State::New,
            blocks_lane: false,
            is_in_block: true,
        }
    }

    /// Undoes [`admit`](Self::admit) and [`block_lane`](Self::block_lane).
    fn release(&mut self, queue: &mut RunQueue, index: usize) {
        let entry = &mut self.entries[index];
        let blocked = entry.lane.filter(|_| entry.blocks_lane);
        self.bytes -= entry.bytes;
        if matches!(
            std::mem::replace(&mut entry.state, State::Released),
            State::Refused | State::Retrying
        ) {
            self.forget_held_back();
        }
        let Some(lane) = blocked else { return };
        let blockers = self.blocked.get_mut(&lane).expect("the lane is blocked");
        *blockers -= 1;
        if *blockers == 0 {
            self.blocked.remove(&lane);
            let head = queue.lanes.get(lane).map(|lane| lane.head);
            if let Some(head) = head.filter(|&id| queue.place(id) == Place::Queued) {
                queue.leave_lane(head);
            }
        }
    }

    pub(super) fn verify(&self, queue: &RunQueue) {
        assert_eq!(self.bytes, self.entries.iter().map(|entry| entry.bytes).sum());
        assert!(self.entries[..self.sorted].is_sorted_by(|a, b| a.offset < b.offset));
        assert!(self.held_back.bytes <= self.bytes);
        let has_run = |&id: &Id| matches!(queue.place(id), Place::Queued | Place::Refused);
        assert_eq!(self.entries.len(), queue.window.records().filter(has_run).count());
        let blockers = self.entries.iter().filter(|it| it.blocks_lane && it.lane.is_some());
        assert_eq!(blockers.count(), self.blocked.values().sum());
    }
}
