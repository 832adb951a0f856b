//! Reads one partition's fetched batches in order, and leaves out what is not for the consumer.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use lowmark_core::{Position, RawRecord, Room, Slab, TopicPartition};

use super::batch::{Header, Segment};
use super::codec::{Decoder, Opened};
use super::message::{Message, MessageSet};
use super::record::Record;
use super::slabs::SlabWriter;

/// An opened batch up to this size is read whole if there is memory for it, however many records it
/// has. It is still in the CPU cache then, and need not be kept.
const MOST_AT_ONCE: usize = 2 << 20;
const LEAST_ROOM_TO_OPEN: usize = 256 << 10;

/// Why a read ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has as many records as one read takes.
    Full,
    /// Every fetched batch has been read.
    Drained,
    /// The next record needs this many bytes of room.
    NeedsRoom(usize),
    /// The next batch opens to more than the read was allowed.
    NeedsOpening,
    /// The next batch or record is damaged. The reader never goes past it.
    Unreadable(String),
}

/// The batch being read.
#[derive(Debug)]
struct Batch {
    header: Header,
    /// Where its next record starts, in its records once they are opened.
    at: usize,
    records_left: u32,
    /// The lowest offset that its next record may have.
    least_offset: i64,
    /// In an old format, once the messages are counted: the offset that the first one has.
    first_message: Option<i64>,
}

impl Batch {
    /// Completes the header of a message in an old format. Returns its `first_message`.
    fn count_messages(&mut self, set: &[u8]) -> Result<i64, String> {
        if let Some(first) = self.first_message {
            return Ok(first);
        }
        let MessageSet { count, first, base_offset } =
            MessageSet::walk(set, self.header.last_offset)?;
        let mut header = self.header;
        (header.base_offset, header.records) = (base_offset, count);
        header.check_count()?;
        *self = Self { first_message: Some(first), ..Self::new(header) };
        Ok(first)
    }

    fn new(header: Header) -> Self {
        let (records_left, least_offset) = (header.records, header.base_offset);
        Self { header, at: 0, records_left, least_offset, first_message: None }
    }

    /// Gives `slabs` its next records from `position` on, and moves that past them. `take` takes one off
    /// the front of its bytes.
    #[inline(always)]
    fn read<'a>(
        &mut self,
        records: &'a [u8],
        take: impl Fn(&mut &'a [u8]) -> Option<Record<'a>>,
        position: &mut Position,
        slabs: &mut SlabWriter,
    ) -> Result<Option<Stop>, String> {
        let header = self.header;
        let takes_all = header.codec() != 0 && records.len() <= MOST_AT_ONCE;
        while self.records_left > 0 {
            if !takes_all && slabs.is_full() {
                return Ok(Some(Stop::Full));
            }
            let mut rest = &records[self.at..];
            let record = take(&mut rest).ok_or("a record is malformed or missing")?;
            // Kafka stores a plain batch without a look at its records' offsets
            // (`assignOffsetsNonCompressed` in LogValidator.java). With two records at one offset, a
            // commit could not lie between them. So each gets the nearest one that leaves the others theirs.
            let most = header.last_offset - i64::from(self.records_left - 1);
            let offset = header.base_offset.saturating_add(record.offset_delta);
            let offset = offset.max(self.least_offset).min(most);
            if offset >= position.offset {
                let record = RawRecord {
                    offset,
                    timestamp: header.timestamp(record.timestamp_delta),
                    key: record.key,
                    payload: record.value,
                    headers: record.headers,
                };
                if let Err(needed) = slabs.push(record, header.leader_epoch) {
                    return Ok(Some(Stop::NeedsRoom(needed)));
                }
                *position = Position { offset: offset + 1, epoch: header.leader_epoch };
            }
            self.at = records.len() - rest.len();
            self.records_left -= 1;
            self.least_offset = offset + 1;
        }
        if self.at != records.len() {
            return Err(format!("it has more bytes than its {} records", header.records));
        }
        Ok(None)
    }
}

/// One partition's fetched batches, and how far they have been read.
#[derive(Debug)]
pub struct Reader {
    partition: TopicPartition,
    segments: VecDeque<Segment>,
    /// Where the current or next batch starts in the first segment.
    at: usize,
    batch: Option<Batch>,
    opened: Option<Opened>,
    /// The producers whose transaction, at this point of the first segment, was aborted.
    aborted_producers: BTreeSet<i64>,
    position: Position,
    /// The position that the caller knows, from a record or from [`Self::take_gap`].
    reported: i64,
    /// The room that the next record was found to need.
    needed: usize,
    room_to_open: usize,
    /// The sums of the segments' sizes and of their memory.
    size: usize,
    memory: usize,
}

impl Reader {
    /// A reader that delivers the records from `position` on.
    pub fn new(partition: TopicPartition, position: Position) -> Self {
        Self {
            partition,
            segments: VecDeque::new(),
            at: 0,
            batch: None,
            opened: None,
            aborted_producers: BTreeSet::new(),
            position,
            reported: position.offset,
            needed: 0,
            room_to_open: 0,
            size: 0,
            memory: 0,
        }
    }

    /// Adds a segment that was fetched from the end of the last one.
    pub fn push(&mut self, segment: Segment) {
        self.size += segment.size();
        self.memory += segment.memory();
        self.segments.push_back(segment);
    }

    /// Takes as many records as fit in `room`. It opens no batch to more than `most_opened` bytes.
    pub fn read(
        &mut self,
        decoder: &mut Decoder,
        room: Room,
        most_opened: usize,
    ) -> (Vec<Arc<Slab>>, Stop) {
        if self.needed > room.bytes && !room.empty {
            return (Vec::new(), Stop::NeedsRoom(self.needed));
        }
        let mut slabs = SlabWriter::new(self.partition.clone(), room);
        let stop = loop {
            match self.step(decoder, &mut slabs, most_opened) {
                Ok(None) => {}
                Ok(Some(stop)) => break stop,
                Err(why) => {
                    break Stop::Unreadable(format!(
                        "the batch at {}: {why}",
                        self.batch_offsets()
                    ));
                }
            }
        };
        self.needed = if let Stop::NeedsRoom(needed) = stop { needed } else { 0 };
        self.opened.iter_mut().for_each(Opened::shrink);
        (slabs.finish(), stop)
    }

    /// The position, if it has moved past offsets without records since the last record or call.
    pub fn take_gap(&mut self) -> Option<i64> {
        let reported = std::mem::replace(&mut self.reported, self.position.offset);
        (reported < self.position.offset).then_some(self.position.offset)
    }

    /// The partition that it reads.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// Where the next record is to come from.
    pub fn position(&self) -> Position {
        self.position
    }

    /// The memory that the segments hold.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// The memory that the opened batch holds.
    pub fn opened_memory(&self) -> usize {
        self.opened.as_ref().map_or(0, Opened::memory)
    }

    /// The memory that should do to open its next batch. It is 0 until it meets a compressed one.
    pub fn room_to_open(&self) -> usize {
        self.room_to_open
    }

    /// About how many of the fetched bytes are still to be read.
    pub fn unread(&self) -> usize {
        let read_of_batch =
            self.batch.as_ref().map_or(0, |Batch { header, records_left, .. }| {
                header.size as u64 * u64::from(header.records - records_left)
                    / u64::from(header.records)
            });
        self.size - self.at - read_of_batch as usize
    }

    /// Frees the opened batch. The next read opens it again.
    pub fn close_batch(&mut self) {
        self.opened = None;
    }

    /// Moves its batches to another reader, and stays at its position.
    pub fn take(&mut self) -> Self {
        let Self { position, reported, needed, room_to_open, .. } = *self;
        let empty = Self::new(self.partition.clone(), position);
        std::mem::replace(self, Self { reported, needed, room_to_open, ..empty })
    }

    /// Goes on from where a [taken](Self::take) reader has got to, and then with the segments that
    /// were pushed since.
    pub fn take_back(&mut self, taken: Self) {
        let later = std::mem::replace(self, taken).segments;
        later.into_iter().for_each(|segment| self.push(segment));
    }

    /// The offsets that are left of the current or next batch, for a message.
    fn batch_offsets(&self) -> String {
        let (first, bytes) =
            (self.position.offset, self.segments.front().map(|it| &it.bytes[self.at..]));
        match bytes.and_then(|bytes| Header::parse(bytes).ok().flatten()) {
            Some(header) if header.last_offset > first => {
                format!("offsets {first} to {}", header.last_offset)
            }
            _ => format!("offset {first}"),
        }
    }

    /// Enters a batch, or reads records of the current one.
    fn step(
        &mut self,
        decoder: &mut Decoder,
        slabs: &mut SlabWriter,
        most_opened: usize,
    ) -> Result<Option<Stop>, String> {
        let Some(segment) = self.segments.front() else { return Ok(Some(Stop::Drained)) };
        if slabs.is_full() {
            return Ok(Some(Stop::Full));
        }
        let Some(batch) = &mut self.batch else { return self.enter_batch(decoder).map(|()| None) };
        let header = batch.header;
        let stored = header.stored(&segment.bytes[self.at..]);
        let records: &[u8] = match &mut self.opened {
            _ if header.codec() == 0 => stored,
            Some(opened) => opened.records(),
            None => {
                let Some(opened) = decoder.open(header.codec(), stored, most_opened)? else {
                    let larger = most_opened.saturating_mul(4).max(LEAST_ROOM_TO_OPEN);
                    self.room_to_open = self.room_to_open.max(larger);
                    return Ok(Some(Stop::NeedsOpening));
                };
                // It falls slowly, because small and large batches often alternate.
                let lowered = self.room_to_open - self.room_to_open / 16;
                self.room_to_open =
                    lowered.max(opened.records().len() / 4 * 5).max(LEAST_ROOM_TO_OPEN);
                self.opened.insert(opened).records()
            }
        };

        let before = self.position;
        let result = if header.is_message {
            let first = batch.count_messages(records)?;
            let take = |bytes: &mut _| Some(Message::take(bytes)?.record(first));
            batch.read(records, take, &mut self.position, slabs)
        } else {
            batch.read(records, Record::take, &mut self.position, slabs)
        };
        if self.position != before {
            self.reported = self.position.offset;
        }
        if result != Ok(None) {
            return result;
        }
        if let Some(opened) = self.opened.take() {
            decoder.recycle(opened);
        }
        self.leave_batch(&header, decoder);
        Ok(None)
    }

    /// Checks the next batch, and either makes it the current one or steps over it.
    fn enter_batch(&mut self, decoder: &mut Decoder) -> Result<(), String> {
        let segment = &mut self.segments[0];
        let bytes = &segment.bytes[self.at..];
        let header = Header::parse(bytes).ok().flatten().expect("the scan took only whole batches");
        if decoder.checks_crcs() {
            header.check_crc(bytes)?;
        }
        let stored = header.stored(bytes);

        // An aborted transaction runs from its first offset to its producer's abort marker.
        while let Some(begun) = segment.aborted.pop_if(|t| t.first_offset <= header.last_offset) {
            self.aborted_producers.insert(begun.producer_id);
        }
        let is_aborted =
            header.is_transactional() && self.aborted_producers.contains(&header.producer_id);
        if is_aborted && header.is_control() && is_abort_marker(&header, stored, decoder)? {
            self.aborted_producers.remove(&header.producer_id);
        }

        // Compaction leaves empty batches, to keep a producer's last sequence number.
        if header.records == 0 && header.codec() == 0 && !stored.is_empty() {
            return Err("it has bytes but no records".into());
        }
        let is_delivered = header.last_offset < self.position.offset;
        if is_aborted || is_delivered || header.is_control() || header.records == 0 {
            self.leave_batch(&header, decoder);
        } else {
            header.check_count()?;
            self.batch = Some(Batch::new(header));
        }
        Ok(())
    }

    fn leave_batch(&mut self, header: &Header, decoder: &Decoder) {
        // Compaction keeps a batch's last offset, even when it removes that record.
        if header.last_offset >= self.position.offset {
            self.position = Position { offset: header.last_offset + 1, epoch: header.leader_epoch };
        }
        (self.batch, self.opened) = (None, None);
        self.at += header.size;
        if let Some(segment) = self.segments.pop_front_if(|segment| segment.size() == self.at) {
            self.size -= segment.size();
            self.memory -= segment.memory();
            decoder.recycle_segment(segment.bytes);
            self.at = 0;
            self.aborted_producers.clear();
            if self.segments.is_empty() {
                self.segments.shrink_to(4);
            }
        }
    }
}

/// A control record's key is a version and a type, of two bytes each. Type 0 is an abort.
fn is_abort_marker(header: &Header, stored: &[u8], decoder: &mut Decoder) -> Result<bool, String> {
    if header.records == 0 {
        return Ok(false);
    }
    let opened = match header.codec() {
        0 => None,
        codec => decoder.open(codec, stored, usize::MAX)?,
    };
    match Record::take(&mut opened.as_ref().map_or(stored, Opened::records))
        .and_then(|record| record.key)
    {
        Some([_, _, high, low, ..]) => Ok([*high, *low] == [0, 0]),
        _ => Err("its control record is malformed".into()),
    }
}
