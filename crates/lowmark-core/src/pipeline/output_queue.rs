//! One partition's records that have run, and whose outputs are not written yet.
//!
//! Such a record is unfinished, but it has left its lane, so the lane's next record can start. Its
//! outputs are written before that record's, because a write never takes a record without the earlier
//! ones of its lane.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::chunk::{Id, Place};
use super::partition::{Partition, RunState};
use super::{Outcome, Settlement};
use crate::marks::{Mark, mark, mark_if};
use crate::{Delivery, Outputs, RefusedRecord};

/// The allowance for a record's place in the queue and in a write.
const ENTRY_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No write has had its outputs.
    New,
    /// A write has had them, and has not refused them.
    Tried,
    /// They were refused. It waits for the failure policy, or for its back-off.
    Refused,
    /// They were refused, and are to be tried again.
    Retrying,
}

struct Entry {
    id: Id,
    lane: Option<u64>,
    outcome: Outcome,
    outputs: Outputs,
    bytes: usize,
    state: State,
    /// Whether it counts in `blocked`.
    blocks_lane: bool,
}

#[derive(Default)]
pub(super) struct OutputQueue {
    /// Whether every record finishes through this queue.
    pub(super) is_used: bool,
    /// By offset, which within a lane is the order in which they ran.
    entries: BTreeMap<i64, Entry>,
    /// For each lane that waits for refused outputs, the number of their records. The next record of
    /// such a lane stays in it, so that no further one starts.
    blocked: HashMap<u64, usize>,
    pub(super) bytes: usize,
    /// What the last plan had to leave out.
    pub(super) held_back: HeldBack,
    /// While too many outputs are held back, only records below this offset start.
    pub(super) start_below: Option<i64>,
}

/// Queued records that no write can take until another record finishes, or a back-off ends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HeldBack {
    pub(super) bytes: usize,
    /// The first of them.
    pub(super) from: Option<i64>,
}

impl HeldBack {
    fn add(&mut self, offset: i64, bytes: usize) {
        self.bytes += bytes;
        self.from = Some(self.from.map_or(offset, |from| from.min(offset)));
    }
}

/// The records that a write can take from one partition.
#[derive(Default)]
pub(crate) struct Selection {
    /// Their offsets, rising.
    pub(super) records: Vec<(i64, Id)>,
    /// The records that are, or follow, a refused one.
    behind_refusals: Vec<(i64, usize)>,
    /// The offset from which the checkpoint has no room.
    cut_at: Option<i64>,
    /// Whether it is of tried records only. The others may fit, wherever this one is cut.
    only_tried: bool,
    /// Whether records were left for the next write.
    pub(crate) has_more: bool,
}

impl Selection {
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Leaves out the records from `offset` on.
    pub(crate) fn cut(&mut self, offset: i64) {
        let kept = self.records.partition_point(|&(at, _)| at < offset);
        if kept < self.records.len() {
            self.records.truncate(kept);
            mark_if(self.only_tried && kept == 0 && self.has_more, Mark::RetriedWriteCutToNothing);
            (self.cut_at, self.has_more) = (Some(offset), self.has_more && self.only_tried);
        }
    }
}

impl OutputQueue {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The first records that can be written, until they have `most_bytes`. With `only_tried` those
    /// are records that a write has had without refusing them.
    pub(super) fn select(&self, most_bytes: usize, only_tried: bool) -> Selection {
        let (mut selection, mut bytes) = (Selection { only_tried, ..Selection::default() }, 0);
        let (mut refused_lanes, mut skipped_lanes) = (HashSet::default(), HashSet::default());
        for (&offset, entry) in &self.entries {
            let is_in = |lanes: &HashSet<u64>| entry.lane.is_some_and(|it| lanes.contains(&it));
            if entry.state == State::Refused || is_in(&refused_lanes) {
                selection.behind_refusals.push((offset, entry.bytes));
            } else if bytes >= most_bytes
                || only_tried && entry.state != State::Tried
                || is_in(&skipped_lanes)
            {
                selection.has_more = true;
                skipped_lanes.extend(entry.lane.filter(|_| bytes < most_bytes));
            } else {
                selection.records.push((offset, entry.id));
                bytes += entry.bytes;
            }
            if matches!(entry.state, State::Refused | State::Retrying) {
                refused_lanes.extend(entry.lane);
            }
        }
        selection
    }

    /// Notes what a selection holds back, and gives each of its records' offset, outputs and bytes.
    pub(super) fn take(&mut self, selection: &Selection, mut add: impl FnMut(i64, Outputs, usize)) {
        let (cut_at, mut held_back) = (selection.cut_at.unwrap_or(i64::MAX), HeldBack::default());
        let cut = self.entries.range(cut_at..).map(|(&offset, entry)| (offset, entry.bytes));
        let refused = selection.behind_refusals.iter().copied().filter(|it| it.0 < cut_at);
        refused.chain(cut).for_each(|(offset, bytes)| held_back.add(offset, bytes));
        self.held_back = held_back;

        let mut wanted = selection.records.iter().peekable();
        for (&offset, entry) in &mut self.entries {
            if wanted.next_if(|wanted| wanted.0 == offset).is_some() {
                entry.state = if entry.state == State::New { State::Tried } else { entry.state };
                add(offset, entry.outputs.clone(), entry.bytes);
            } else if wanted.peek().is_none() {
                break;
            }
        }
    }

    /// Whether a record's outputs were refused, and are not being tried again.
    pub(super) fn is_refused(&self, offset: i64) -> bool {
        self.entries.get(&offset).is_some_and(|entry| entry.state == State::Refused)
    }

    pub(super) fn end_backoff(&mut self, offset: i64) {
        mark(Mark::RefusedOutputRetried);
        self.entry(offset).state = State::Retrying;
        self.forget_held_back();
    }

    /// Counts all records as ready to write, until the next plan has looked at them.
    fn forget_held_back(&mut self) {
        (self.held_back, self.start_below) = (HeldBack::default(), None);
    }

    fn entry(&mut self, offset: i64) -> &mut Entry {
        self.entries.get_mut(&offset).expect("the record is queued")
    }
}

impl Partition {
    /// Takes a record from its worker, with the outputs that will finish it.
    pub(super) fn queue_outputs(&mut self, id: Id, outcome: Outcome, outputs: &Outputs) {
        let lane = self.window.lane(self.lanes.order, id);
        if lane.is_some_and(|lane| self.outputs.blocked.contains_key(&lane)) {
            mark(Mark::BehindRefusedOutput);
            self.recall(id);
        } else {
            self.vacate(id);
            self.leave_lane(id);
        }
        self.insert_entry(id, outcome, outputs);
    }

    /// Takes in the results of a write, by rising offset. Returns the records that were refused.
    pub(super) fn outputs_written<'a>(
        &mut self,
        deliveries: impl Iterator<Item = (i64, &'a Delivery)>,
    ) -> Vec<RefusedRecord> {
        let (mut refused, mut failed_lanes) = (Vec::new(), HashSet::default());
        for (offset, delivery) in deliveries {
            let entry = self.outputs.entry(offset);
            let (id, lane, outcome) = (entry.id, entry.lane, entry.outcome);
            match delivery {
                // A lane finishes in order, so its later outputs are written again after a failure.
                Delivery::Acknowledged if lane.is_none_or(|it| !failed_lanes.contains(&it)) => {
                    self.remove_entry(offset);
                    self.remove(id, outcome);
                    continue;
                }
                Delivery::Refused(why) => {
                    entry.state = State::Refused;
                    self.window.cell_mut(id).place = Place::Refused;
                    refused.push(RefusedRecord {
                        record: self.started(id),
                        outcome,
                        why: why.clone(),
                    });
                }
                _ => {}
            }
            failed_lanes.extend(lane);
        }
        refused
    }

    /// Settles a record whose outputs were refused. Later records of its lane may have run already,
    /// so a retry writes the same outputs again, and does not call the handler.
    pub(super) fn settle_refused(&mut self, id: Id, how: Settlement, outputs: &Outputs) -> bool {
        let offset = self.window.offset(id);
        match how {
            _ if self.state == RunState::Aborted => return false,
            Settlement::Finished(outcome) => {
                self.remove_entry(offset);
                self.insert_entry(id, outcome, outputs);
                self.outputs.forget_held_back();
                return true;
            }
            Settlement::Retry(at) | Settlement::Defer(at) => {
                self.window.cell_mut(id).place = Place::Queued;
                self.retries.push(Reverse((at, id)));
                self.counters.retries += 1;
            }
            // Its dead letter was cancelled.
            Settlement::PutBack => {
                self.window.cell_mut(id).place = Place::Queued;
                if !self.is_resolving(offset) {
                    self.outputs.end_backoff(offset);
                }
                return true;
            }
            Settlement::Hold | Settlement::Stop => {}
            Settlement::RetryBatch(_) | Settlement::Halve(_) => unreachable!("it is settled alone"),
        }
        self.count_failure(id);
        let entry = self.outputs.entry(offset);
        if !std::mem::replace(&mut entry.blocks_lane, true)
            && let Some(lane) = entry.lane
        {
            *self.outputs.blocked.entry(lane).or_default() += 1;
        }
        true
    }

    fn insert_entry(&mut self, id: Id, outcome: Outcome, outputs: &Outputs) {
        self.window.cell_mut(id).place = Place::Queued;
        // The record counts too, so that records with small outputs cannot fill the memory pool.
        let bytes = ENTRY_BYTES + outputs.footprint().max(self.window.footprint(id));
        let (lane, outputs) = (self.window.lane(self.lanes.order, id), outputs.clone());
        let entry =
            Entry { id, lane, outcome, outputs, bytes, state: State::New, blocks_lane: false };
        self.outputs.entries.insert(self.window.offset(id), entry);
        self.outputs.bytes += bytes;
    }

    fn remove_entry(&mut self, offset: i64) {
        let entry = self.outputs.entries.remove(&offset).expect("the record is queued");
        self.outputs.bytes -= entry.bytes;
        if matches!(entry.state, State::Refused | State::Retrying) {
            self.outputs.forget_held_back();
        }
        let Some(lane) = entry.lane.filter(|_| entry.blocks_lane) else { return };
        let blockers = self.outputs.blocked.get_mut(&lane).expect("the lane is blocked");
        *blockers -= 1;
        if *blockers == 0 {
            self.outputs.blocked.remove(&lane);
            let head = self.lanes.get(lane).map(|lane| lane.head);
            if let Some(head) = head.filter(|&id| self.window.cell(id).place == Place::Queued) {
                self.leave_lane(head);
            }
        }
    }
}
