//! A partition's log, and what its leader knows of each producer.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError as Code;
use lowmark_wire::produce::ProducerId;

/// An output or a commit of offsets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    /// Its record, and its place among that one's outputs.
    pub(super) tag: (usize, usize),
    /// The number of the write that has sent it.
    pub(super) write: usize,
}

#[derive(Default)]
struct ProducerState {
    epoch: i16,
    /// The first sequence number and the length of its last five batches.
    batches: VecDeque<(i32, usize)>,
}

#[derive(Default)]
pub(super) struct Partition {
    /// What a `read_committed` reader gets.
    pub(super) committed: Vec<Entry>,
    /// The entries of the open transaction.
    pub(super) pending: Vec<Entry>,
    producers: BTreeMap<i64, ProducerState>,
}

impl Partition {
    /// Offsets have no sequence numbers.
    pub(super) fn append(
        &mut self,
        producer: ProducerId,
        sequence: Option<i32>,
        entries: Vec<Entry>,
        is_transactional: bool,
    ) -> Result<(), Code> {
        let is_known = self.producers.contains_key(&producer.id);
        let state = self.producers.entry(producer.id).or_default();
        if producer.epoch < state.epoch {
            return Err(Code::InvalidProducerEpoch);
        }
        if let Some(sequence) = sequence {
            let batch = (sequence, entries.len());
            if producer.epoch > state.epoch {
                state.batches.clear();
            } else if state.batches.contains(&batch) {
                return Ok(());
            }
            let expected = state.batches.back().map_or(0, |&(first, length)| first + length as i32);
            // A producer that the partition does not know may begin anywhere (KIP-360).
            if is_known && sequence != expected {
                return Err(Code::OutOfOrderSequenceNumber);
            }
            state.batches.push_back(batch);
            state.batches.drain(..state.batches.len().saturating_sub(5));
        }
        state.epoch = producer.epoch;
        if is_transactional { &mut self.pending } else { &mut self.committed }.extend(entries);
        Ok(())
    }

    pub(super) fn write_marker(&mut self, id: i64, epoch: i16, commits: bool) {
        let state = self.producers.entry(id).or_default();
        if epoch > state.epoch {
            *state = ProducerState { epoch, batches: VecDeque::new() };
        }
        let entries = std::mem::take(&mut self.pending);
        self.committed.extend(entries.into_iter().filter(|_| commits));
    }
}
