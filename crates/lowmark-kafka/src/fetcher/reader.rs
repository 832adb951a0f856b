//! Reads one partition's queue into slabs.

use std::collections::VecDeque;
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
    /// How many records to take from the queue ahead of their reading: about one slab. librdkafka
    /// fetches more for each one that is taken, so those must be few bytes.
    take_ahead: usize,
    /// The checks since the last read that gave a record or emptied the queue.
    checks_unread: u32,
    /// Once its fetch has stopped: the records that were queued, and what follows them.
    copied: Option<(VecDeque<Arc<Slab>>, Next)>,
    /// Whether it must not be read again, because that could skip records.
    is_halted: bool,
}

impl Reader {
    pub(super) fn new(partition: TopicPartition, queue: PartitionQueue) -> Self {
        let (headers, header_ends) = Default::default();
        Self {
            partition,
            queue,
            headers,
            header_ends,
            take_ahead: 1,
            checks_unread: 0,
            copied: None,
            is_halted: false,
        }
    }

    pub(super) fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// Whether librdkafka still fetches it.
    pub(super) fn is_assigned(&self) -> bool {
        self.copied.is_none()
    }

    pub(super) fn read(&mut self, room: Room) -> Read {
        let read = match &mut self.copied {
            _ if self.is_halted => return Read { slabs: Vec::new(), next: Next::Empty },
            Some((slabs, ending)) => read_copies(slabs, ending, room),
            None => self.read_queue(room),
        };
        if !read.slabs.is_empty() || read.next == Next::Empty {
            self.checks_unread = 0;
        }
        if matches!(read.next, Next::OutOfRange | Next::Unreadable(_)) {
            self.is_halted = true;
            self.queue.free_taken();
        }
        read
    }

    /// Whether records have waited in its queue since the check before this one.
    pub(super) fn stays_unread(&mut self) -> bool {
        let has_queued = self.queue.has_queued() || !self.queue.taken().is_empty();
        let waits = has_queued && self.is_assigned() && !self.is_halted;
        self.checks_unread = if waits { self.checks_unread + 1 } else { 0 };
        self.checks_unread >= 2
    }

    pub(super) fn take_queued(&mut self) {
        while !self.queue.take(MOST_RECORDS) {}
    }

    /// Copies the taken records of a partition that has been unassigned, each into a slab of its
    /// own, so that they fit any room. They end with [`Next::OutOfRange`], which has the position
    /// checked and the fetch started again.
    pub(super) fn copy_taken(&mut self) {
        tracing::debug!(target: "lowmark", partition = %self.partition, "stopping an unread fetch");
        let mut slabs = VecDeque::new();
        let ending = loop {
            let Some(first) = self.queue.taken().first() else { break Next::OutOfRange };
            let copied = match first.code() {
                Code::RD_KAFKA_RESP_ERR_NO_ERROR => {
                    self.slab(&mut Room { records: 1, bytes: 0, empty: true })
                }
                _ => Err(interpret(first)),
            };
            match copied {
                Ok(slab) => slabs.push_back(slab),
                Err(Next::End(_) | Next::Failed(_)) => self.queue.consume(1, |_| {}),
                Err(ending) => break ending,
            }
        };
        self.free_queued();
        self.copied = Some((slabs, ending));
    }

    /// Frees what an unassigned partition has in its queue.
    pub(super) fn free_queued(&mut self) {
        self.take_queued();
        self.queue.free_taken();
    }

    fn read_queue(&mut self, mut room: Room) -> Read {
        room.records = room.records.min(MOST_RECORDS);
        let mut slabs = Vec::new();
        let mut ran_empty = false;
        let next = loop {
            if room.records == 0 {
                break Next::More;
            }
            if !ran_empty && self.queue.taken().len() < self.take_ahead {
                ran_empty = self.queue.take(self.take_ahead - self.queue.taken().len());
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
        Read { slabs, next }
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
        self.take_ahead = (Slab::MAX_BYTES * count / bytes.max(1)).clamp(1, Slab::MAX_RECORDS);
        let mut slab = SlabBuilder::new(count, bytes);
        let (mut index, mut start) = (0, 0);
        self.queue.consume(count, |message| {
            let end = self.header_ends[index];
            slab.push(message.record(&self.headers[start..end]));
            (index, start) = (index + 1, end);
        });
        room.records -= count;
        room.bytes = room.bytes.saturating_sub(Slab::footprint(count, bytes));
        room.empty = false;
        Ok(slab.build(self.partition.clone(), epoch))
    }
}

fn read_copies(copies: &mut VecDeque<Arc<Slab>>, ending: &Next, mut room: Room) -> Read {
    let mut slabs = Vec::new();
    let next = loop {
        let Some(size) = copies.front().map(|slab| slab.size()) else { break ending.clone() };
        if slabs.len() == room.records.min(MOST_RECORDS) {
            break Next::More;
        }
        if size > room.bytes && !room.empty {
            break Next::NeedsRoom(size);
        }
        (room.bytes, room.empty) = (room.bytes.saturating_sub(size), false);
        slabs.extend(copies.pop_front());
    };
    Read { slabs, next }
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
