//! Reads one partition's queue into slabs.

use std::sync::Arc;

use lowmark_core::fetch::{Next, Read};
use lowmark_core::{Room, Slab, SlabBuilder, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::ffi::error::{describe, with_code};
use crate::ffi::{Message, PartitionQueue};

/// The most records of one read, so that a busy partition does not keep the others waiting.
const MOST_RECORDS: usize = 1024;

pub(super) struct Reader {
    partition: TopicPartition,
    queue: PartitionQueue,
    /// The headers of the slab being made, and where each record's headers end.
    headers: Vec<u8>,
    header_ends: Vec<usize>,
    last_offset: Option<i64>,
    is_halted: bool,
}

impl Reader {
    pub(super) fn new(partition: TopicPartition, queue: PartitionQueue) -> Self {
        let (headers, header_ends) = Default::default();
        Self { partition, queue, headers, header_ends, last_offset: None, is_halted: false }
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The offset of the last record that a read has given.
    pub(super) fn last_offset(&self) -> Option<i64> {
        self.last_offset
    }

    pub(super) fn has_queued(&self) -> bool {
        self.queue.has_queued()
    }

    /// Whether it must not be read again, because that could skip records.
    pub(super) fn is_halted(&self) -> bool {
        self.is_halted
    }

    pub(super) fn read(&mut self, mut room: Room) -> Read {
        room.records = room.records.min(MOST_RECORDS);
        let mut slabs = Vec::new();
        let mut ran_empty = false;
        let next = loop {
            if room.records == 0 {
                break Next::More;
            }
            if !ran_empty && self.queue.taken().len() < Slab::MAX_RECORDS {
                ran_empty = self.queue.take(Slab::MAX_RECORDS - self.queue.taken().len());
            }
            let Some(first) = self.queue.taken().first() else { break Next::Empty };
            if first.code() != Code::RD_KAFKA_RESP_ERR_NO_ERROR {
                let next = interpret(first);
                self.queue.consume(1, |_| {});
                break next;
            }
            match self.slab(&mut room) {
                Ok(slab) => slabs.push(slab),
                Err(next) => break next,
            }
        };
        if matches!(next, Next::OutOfRange | Next::Unreadable(_)) {
            self.halt();
        }
        Read { slabs, next }
    }

    /// Frees the queued records after a pause. The pause may only mark them as outdated, and
    /// librdkafka frees those when the queue is read (`rd_kafka_q_serve_rkmessages` in
    /// rdkafka_queue.c).
    pub(super) fn free_outdated(&mut self) {
        self.queue.take(Slab::MAX_RECORDS);
    }

    pub(super) fn halt(&mut self) {
        self.is_halted = true;
        self.queue.free_taken();
    }

    /// Frees what an unassigned partition had prefetched.
    pub(super) fn discard(mut self) {
        while !self.queue.take(MOST_RECORDS) {
            self.queue.free_taken();
        }
    }

    /// Copies as many of the taken records as make one slab. It measures first, so that the slab
    /// has no spare capacity to count against the budget.
    fn slab(&mut self, room: &mut Room) -> Result<Arc<Slab>, Next> {
        self.headers.clear();
        self.header_ends.clear();
        let epoch = self.queue.taken()[0].epoch();
        let (mut bytes, mut last_offset) = (0, i64::MIN);
        for message in self.queue.taken().iter().take(room.records) {
            if message.code() != Code::RD_KAFKA_RESP_ERR_NO_ERROR
                || message.offset() <= last_offset
                || message.epoch() != epoch
            {
                break;
            }
            let (count, headers_before) = (self.header_ends.len(), self.headers.len());
            if let Err(code) = message.copy_headers(&mut self.headers) {
                if count > 0 {
                    break;
                }
                let offset = message.offset();
                return Err(Next::Unreadable(format!(
                    "headers at offset {offset}: {}",
                    describe(code)
                )));
            }
            let grown = bytes + message.size() + self.headers.len() - headers_before;
            let needed = Slab::footprint(count + 1, grown);
            if count == 0 && needed > room.bytes && !room.empty {
                return Err(Next::NeedsRoom(needed));
            }
            if count > 0 && (needed > room.bytes || grown > Slab::MAX_BYTES) {
                break;
            }
            (bytes, last_offset) = (grown, message.offset());
            self.header_ends.push(self.headers.len());
        }

        let count = self.header_ends.len();
        let mut slab = SlabBuilder::new(count, bytes);
        let (mut index, mut start) = (0, 0);
        self.queue.consume(count, |message| {
            let end = self.header_ends[index];
            slab.push(message.record(&self.headers[start..end]));
            (index, start) = (index + 1, end);
        });
        self.last_offset = Some(last_offset);
        room.records -= count;
        room.bytes = room.bytes.saturating_sub(Slab::footprint(count, bytes));
        room.empty = false;
        Ok(slab.build(self.partition.clone(), epoch))
    }
}

/// What an error in a partition's queue means.
fn interpret(entry: &Message) -> Next {
    let failed = || Next::Failed(with_code(entry.code(), entry.error_text()));
    match entry.code() {
        // This event is in order with the records, which librdkafka's own position is not.
        Code::RD_KAFKA_RESP_ERR__PARTITION_EOF => Next::End(entry.offset()),
        Code::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET => Next::OutOfRange,
        Code::RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC
        | Code::RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
        | Code::RD_KAFKA_RESP_ERR__TRANSPORT
        | Code::RD_KAFKA_RESP_ERR__TIMED_OUT => failed(),
        // A broker's code means that it refused a fetch, which librdkafka repeats. Any other code
        // of librdkafka's own means that it could not decode some records, and has skipped them.
        code if code as i32 >= Code::RD_KAFKA_RESP_ERR_UNKNOWN as i32 => failed(),
        _ => Next::Unreadable(entry.error_text()),
    }
}
