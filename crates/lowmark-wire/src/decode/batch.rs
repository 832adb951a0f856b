//! Finds the record batches in fetched bytes. The layout is that of message format 2 (KIP-98). A
//! [message](super::message) of an older format starts in the same way, and stands for a batch.

use lowmark_core::{NO_EPOCH, Position};

use super::message::{self, Message};

/// A batch starts with its base offset and its length, which end here.
pub const LENGTH_END: usize = 12;
const HEADER_SIZE: usize = 61;
const MAGIC_AT: usize = 16;
/// The checksum covers the batch from here on.
const CHECKED_FROM: usize = 21;

/// The fields of a batch's header.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// Whether it is a message in format 0 or 1. Until that is opened, it seems to have one record.
    pub(super) is_message: bool,
    pub(super) base_offset: i64,
    pub(super) last_offset: i64,
    /// The bytes of the whole batch.
    pub(super) size: usize,
    pub(super) leader_epoch: i32,
    crc: u32,
    attributes: u16,
    base_timestamp: i64,
    max_timestamp: i64,
    pub(super) producer_id: i64,
    pub(super) records: u32,
}

fn field<const N: usize>(header: &[u8; HEADER_SIZE], at: usize) -> [u8; N] {
    std::array::from_fn(|index| header[at + index])
}

/// The size that the batch at the start of `bytes` declares, if its length is there.
fn declared_size(bytes: &[u8]) -> Option<i64> {
    let length = bytes.get(8..)?.first_chunk()?;
    Some(i64::from(i32::from_be_bytes(*length)) + LENGTH_END as i64)
}

impl Header {
    /// Reads the header at the start of `bytes`. Returns `None` if the batch is cut off.
    pub(super) fn parse(bytes: &[u8]) -> Result<Option<Self>, String> {
        let Some(size) = declared_size(bytes) else { return Ok(None) };
        match bytes.get(MAGIC_AT) {
            None => return Ok(None),
            Some(2) => {}
            Some(0 | 1) if size >= message::SMALLEST as i64 => {
                return bytes.get(..size as usize).map(Self::of_message).transpose();
            }
            Some(magic) => return Err(format!("it has magic {magic} and {size} bytes")),
        }
        if size < HEADER_SIZE as i64 {
            return Err(format!("its size of {size} bytes is less than a header"));
        }
        let Some(header) = bytes.first_chunk().filter(|_| bytes.len() as i64 >= size) else {
            return Ok(None);
        };
        let base_offset = i64::from_be_bytes(field(header, 0));
        let last_delta = i32::from_be_bytes(field(header, 23));
        let records = i32::from_be_bytes(field(header, 57));
        let last_offset = base_offset.saturating_add(last_delta.into());
        if base_offset < 0 || last_delta < 0 || last_offset == i64::MAX || records < 0 {
            return Err(format!(
                "it claims {records} records at offsets {base_offset} to {last_offset}"
            ));
        }
        Ok(Some(Self {
            is_message: false,
            base_offset,
            last_offset,
            size: size as usize,
            leader_epoch: i32::from_be_bytes(field(header, 12)),
            crc: u32::from_be_bytes(field(header, 17)),
            attributes: u16::from_be_bytes(field(header, 21)),
            base_timestamp: i64::from_be_bytes(field(header, 27)),
            max_timestamp: i64::from_be_bytes(field(header, 35)),
            producer_id: i64::from_be_bytes(field(header, 43)),
            records: records as u32,
        }))
    }

    fn of_message(mut bytes: &[u8]) -> Result<Self, String> {
        let size = bytes.len();
        let message = Message::take(&mut bytes).ok_or("it is a malformed message")?;
        if !(0..i64::MAX).contains(&message.offset) {
            return Err(format!("it claims the offset {}", message.offset));
        }
        Ok(Self {
            is_message: true,
            base_offset: message.offset,
            last_offset: message.offset,
            size,
            leader_epoch: NO_EPOCH,
            crc: message.crc,
            attributes: message.attributes.into(),
            base_timestamp: 0,
            max_timestamp: message.timestamp,
            producer_id: -1,
            records: 1,
        })
    }

    /// The records of the batch at the start of `bytes`, as they are stored.
    pub(super) fn stored<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let mut whole = &bytes[..self.size];
        match (self.is_message, self.codec()) {
            (false, _) => &whole[HEADER_SIZE..],
            (true, 0) => whole,
            (true, _) => Message::take(&mut whole).and_then(|it| it.value).unwrap_or_default(),
        }
    }

    /// Checks that each record can have an offset of its own.
    pub(super) fn check_count(&self) -> Result<(), String> {
        let Self { base_offset, last_offset, records, .. } = *self;
        if base_offset < 0 || last_offset - base_offset < i64::from(records) - 1 {
            return Err(format!(
                "it has {records} records at offsets {base_offset} to {last_offset}"
            ));
        }
        Ok(())
    }

    /// Checks the checksum of the batch at the start of `bytes`.
    pub(super) fn check_crc(&self, bytes: &[u8]) -> Result<(), String> {
        let found = match self.is_message {
            true => crc_fast::crc32_iso_hdlc(&bytes[MAGIC_AT..self.size]),
            false => crc_fast::crc32_iscsi(&bytes[CHECKED_FROM..self.size]),
        };
        match found {
            crc if crc == self.crc => Ok(()),
            crc => Err(format!("it fails its CRC check: {crc:#010x} is not {:#010x}", self.crc)),
        }
    }

    /// The number of the compression codec, which is 0 for none.
    pub(super) fn codec(&self) -> u16 {
        self.attributes & 0b111
    }

    pub(super) fn is_transactional(&self) -> bool {
        self.attributes & 1 << 4 != 0
    }

    pub(super) fn is_control(&self) -> bool {
        self.attributes & 1 << 5 != 0
    }

    /// A record's timestamp. Under log-append time the broker stamps only the header (KIP-32).
    #[inline]
    pub(super) fn timestamp(&self, delta: i64) -> i64 {
        let is_log_append_time = self.attributes & 1 << 3 != 0;
        if is_log_append_time {
            self.max_timestamp
        } else {
            self.base_timestamp.wrapping_add(delta)
        }
    }
}

/// A transaction that a reply lists as aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AbortedTransaction {
    /// The offset of its first record.
    pub first_offset: i64,
    /// Its producer.
    pub producer_id: i64,
}

/// Whole batches of one partition, from one reply.
#[derive(Debug)]
pub struct Segment {
    pub(super) bytes: Vec<u8>,
    /// The aborted transactions that the reader has not reached, with the next one last.
    pub(super) aborted: Vec<AbortedTransaction>,
}

/// What the headers in a partition's part of a reply say.
#[derive(Debug, Default)]
pub struct Scan {
    /// The whole batches and the position after them, if any has an offset that was asked for.
    pub batches: Option<(Segment, Position)>,
    /// The size of the largest whole batch.
    pub largest: usize,
    /// The size of the batch that was cut off at the end, if its length was there.
    pub cut_off: Option<usize>,
    /// What is wrong with the bytes after the whole batches.
    pub defect: Option<String>,
}

impl Segment {
    /// Walks the batch headers in what was fetched from the offset `from`.
    ///
    /// It checks no checksum. A damaged header may misdirect the next request, but the
    /// [`Reader`](super::Reader) never passes it.
    pub fn scan(mut bytes: Vec<u8>, mut aborted: Vec<AbortedTransaction>, from: i64) -> Scan {
        let mut scan = Scan::default();
        let (mut whole, mut end) = (0, None::<Position>);
        scan.defect = loop {
            match Header::parse(&bytes[whole..]) {
                Ok(Some(header)) if end.is_some_and(|end| header.base_offset < end.offset) => {
                    break Some(format!("it goes back to offset {}", header.base_offset));
                }
                Ok(Some(header)) => {
                    whole += header.size;
                    scan.largest = scan.largest.max(header.size);
                    end = Some(Position {
                        offset: header.last_offset + 1,
                        epoch: header.leader_epoch,
                    });
                }
                Ok(None) => {
                    let size = declared_size(&bytes[whole..]);
                    scan.cut_off = size.and_then(|size| size.try_into().ok());
                    break None;
                }
                Err(defect) => break Some(defect),
            }
        };
        if let Some(end) = end.filter(|end| end.offset > from) {
            bytes.truncate(whole);
            aborted.sort_unstable_by(|a, b| b.cmp(a));
            scan.batches = Some((Self { bytes, aborted }, end));
        }
        scan
    }

    /// The bytes of its batches.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The memory that it holds, with an allowance for its place in a queue.
    pub fn memory(&self) -> usize {
        let aborted = self.aborted.capacity() * size_of::<AbortedTransaction>();
        2 * size_of::<Self>() + self.bytes.capacity() + aborted
    }
}
