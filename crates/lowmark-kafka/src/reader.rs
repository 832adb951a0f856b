//! Reads one partition's queue into slabs.

use std::sync::Arc;

use lowmark_core::{Room, Slab, SlabBuilder, TopicPartition};
use rdkafka::types::RDKafkaRespErr as Code;

use crate::Error;
use crate::error::describe;
use crate::ffi::{Message, Queue};

/// The most records of one read, so that a busy partition does not keep the others waiting.
const MOST_RECORDS: usize = 1024;

/// What a read found.
pub struct Read {
    /// Records, in the order they came. Offsets can repeat from one slab to the next.
    pub slabs: Vec<Arc<Slab>>,
    /// What comes after them.
    pub next: Next,
}

/// Why a read ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// There may be more.
    More,
    /// The queue is empty, and will say when it is not.
    Empty,
    /// The next record needs this much room.
    Room(usize),
    /// Every record before this offset has been delivered. There may be more.
    End(i64),
    /// A fetch failed, and the client tries again. There may be more.
    Trouble(Error),
    /// The position is not in the log. Nothing more comes.
    Displaced,
    /// Records could not be decoded. Nothing more comes, because the client would skip them.
    Unreadable(String),
}

pub(crate) struct Reader {
    pub(crate) partition: TopicPartition,
    /// Entries that were taken and not yet used. They are dropped before the queue.
    taken: Vec<Message>,
    /// The headers of the slab being made, and where each record's end.
    headers: Vec<u8>,
    header_ends: Vec<usize>,
    halted: bool,
    /// Whether it has given no record since [`is_neglected`](Self::is_neglected) was last called.
    idle: bool,
    /// Whether the client has been told not to fetch it.
    pub(crate) shelved: bool,
    queue: Queue,
}

impl Reader {
    pub(crate) fn new(partition: TopicPartition, queue: Queue) -> Self {
        let (taken, headers, header_ends) = Default::default();
        Self {
            partition,
            taken,
            headers,
            header_ends,
            halted: false,
            idle: false,
            shelved: false,
            queue,
        }
    }

    pub(crate) fn read(&mut self, mut room: Room) -> Read {
        room.records = room.records.min(MOST_RECORDS);
        let mut slabs = Vec::new();
        let mut exhausted = false;
        let next = loop {
            if room.records == 0 {
                break Next::More;
            }
            if !exhausted && !self.halted && self.taken.len() < Slab::MAX_RECORDS {
                let missing = Slab::MAX_RECORDS - self.taken.len();
                exhausted = Message::take(&self.queue, &mut self.taken, missing);
            }
            let step = match self.taken.first().map(Message::code) {
                None => Err(Next::Empty),
                Some(Code::RD_KAFKA_RESP_ERR_NO_ERROR) => self.slab(&mut room),
                Some(_) => Err(interpret(&self.taken.remove(0))),
            };
            match step {
                Ok(slab) => slabs.push(slab),
                Err(next) => break next,
            }
        };
        if matches!(next, Next::Displaced | Next::Unreadable(_)) {
            self.halt();
        }
        self.idle &= slabs.is_empty();
        Read { slabs, next }
    }

    /// Whether it has something queued, and has given no record since the last call.
    pub(crate) fn is_neglected(&mut self) -> bool {
        std::mem::replace(&mut self.idle, true) && !self.shelved && !self.queue.is_empty()
    }

    /// Follows a pause. That only marks the queued records as outdated, and taking frees them.
    pub(crate) fn shelve(&mut self) {
        self.shelved = true;
        Message::take(&self.queue, &mut self.taken, Slab::MAX_RECORDS);
    }

    /// Reads nothing more.
    pub(crate) fn halt(&mut self) {
        self.halted = true;
        self.taken.clear();
    }

    /// Frees what an unassigned partition had prefetched.
    pub(crate) fn discard(&mut self) {
        while !Message::take(&self.queue, &mut self.taken, MOST_RECORDS) {
            self.taken.clear();
        }
    }

    /// The offset of the next record, or of the log's end if that comes first.
    pub(crate) fn next_offset(&mut self) -> Option<i64> {
        while !Message::take(&self.queue, &mut self.taken, 1) {
            let entry = self.taken.remove(0);
            if let Code::RD_KAFKA_RESP_ERR_NO_ERROR | Code::RD_KAFKA_RESP_ERR__PARTITION_EOF =
                entry.code()
            {
                return Some(entry.offset());
            }
        }
        None
    }

    /// Copies as many of the taken records as make one slab. It measures first, so that the slab
    /// has no spare capacity to count against the budget.
    fn slab(&mut self, room: &mut Room) -> Result<Arc<Slab>, Next> {
        self.headers.clear();
        self.header_ends.clear();
        let epoch = self.taken[0].epoch();
        let (mut bytes, mut last_offset) = (0, i64::MIN);
        for message in self.taken.iter().take(room.records) {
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
                return Err(Next::Room(needed));
            }
            if count > 0 && (needed > room.bytes || grown > Slab::MAX_BYTES) {
                break;
            }
            (bytes, last_offset) = (grown, message.offset());
            self.header_ends.push(self.headers.len());
        }

        let count = self.header_ends.len();
        let mut slab = SlabBuilder::new(count, bytes);
        let mut start = 0;
        for (message, &end) in self.taken.drain(..count).zip(&self.header_ends) {
            slab.push(message.record(&self.headers[start..end]));
            start = end;
        }
        room.records -= count;
        room.bytes = room.bytes.saturating_sub(Slab::footprint(count, bytes));
        room.empty = false;
        Ok(slab.build(self.partition.clone(), epoch))
    }
}

/// What an error in a partition's queue means.
fn interpret(entry: &Message) -> Next {
    let trouble = || Next::Trouble(Error::with_code(entry.code(), entry.error_text()));
    match entry.code() {
        // Unlike the client's position, this is in order with the records.
        Code::RD_KAFKA_RESP_ERR__PARTITION_EOF => Next::End(entry.offset()),
        Code::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET => Next::Displaced,
        Code::RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC
        | Code::RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
        | Code::RD_KAFKA_RESP_ERR__TRANSPORT
        | Code::RD_KAFKA_RESP_ERR__TIMED_OUT => trouble(),
        // The broker's codes refuse a fetch. The client's other ones mean that it dropped data.
        code if code as i32 >= Code::RD_KAFKA_RESP_ERR_UNKNOWN as i32 => trouble(),
        _ => Next::Unreadable(entry.error_text()),
    }
}
