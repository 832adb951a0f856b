//! Reads message formats 0 and 1, which Kafka wrote before 0.11.
//!
//! They have no batches. A compressed message is a *wrapper*: its value is a set of plain messages, and
//! its offset is that of the last one. A plain message is read as a set of one.

use lowmark_core::RawHeaders;

use super::record::Record;

/// The bytes of a message in format 0 without key and value.
pub(super) const SMALLEST: usize = 26;

pub(super) struct Message<'a> {
    pub(super) offset: i64,
    pub(super) crc: u32,
    magic: u8,
    /// The codec and the kind of timestamp, at the same bits as in a batch.
    pub(super) attributes: u8,
    /// Format 0 has none, and gives -1.
    pub(super) timestamp: i64,
    key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
}

impl<'a> Message<'a> {
    /// Takes a message off the front of `bytes`. Returns `None` if it is malformed.
    pub(super) fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let offset = i64::from_be_bytes(take_array(bytes)?);
        let mut body = take_field(bytes)??;
        let crc = u32::from_be_bytes(take_array(&mut body)?);
        let [magic, attributes] = take_array(&mut body)?;
        let (attributes, timestamp) = match magic {
            0 => (attributes & 0b111, -1),
            1 => (attributes & 0b1111, i64::from_be_bytes(take_array(&mut body)?)),
            _ => return None,
        };
        let (key, value) = (take_field(&mut body)?, take_field(&mut body)?);
        body.is_empty().then_some(Self { offset, crc, magic, attributes, timestamp, key, value })
    }

    /// As a record of a batch whose base timestamp is 0. `first` is the offset that the first message
    /// of its set has.
    pub(super) fn record(self, first: i64) -> Record<'a> {
        Record {
            timestamp_delta: self.timestamp,
            offset_delta: self.offset.saturating_sub(first),
            key: self.key,
            value: self.value,
            headers: RawHeaders(&[]),
        }
    }
}

/// What a walk through a set of messages finds.
pub(super) struct MessageSet {
    pub(super) count: u32,
    /// The offset that its first message has, and the offset in the log that this stands for.
    pub(super) first: i64,
    pub(super) base_offset: i64,
}

impl MessageSet {
    /// `last_offset` is the wrapper's. In format 0 the inner offsets are those of the log. In format 1
    /// they are relative, so that a broker need not compress the set again (KIP-31).
    pub(super) fn walk(mut bytes: &[u8], last_offset: i64) -> Result<Self, String> {
        let mut take = || match Message::take(&mut bytes) {
            Some(message) if message.attributes & 0b111 == 0 => Ok((message, bytes.is_empty())),
            Some(_) => Err("it has a compressed message within another"),
            None => Err("a message is malformed or missing"),
        };
        let (Message { offset: first, magic, .. }, mut is_last) = take()?;
        let (mut count, mut last) = (1, first);
        while !is_last {
            (Message { offset: last, .. }, is_last) = take()?;
            count += 1;
        }
        let base_offset =
            if magic == 0 { first } else { last_offset.saturating_sub(last.saturating_sub(first)) };
        Ok(Self { count, first, base_offset })
    }
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Bytes after their length, which is -1 for null.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match i32::from_be_bytes(take_array(bytes)?) {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
