//! The text in a commit's metadata that says which offsets beyond the watermark are finished.
//!
//! `docs/architecture.md` specifies the format.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bitstream_io::{BigEndian, BitRead, BitReader, BitWrite, BitWriter};

use crate::{Order, TopicId};

const FAMILY: &str = "lowmark";
const PREFIX: &str = "lowmark1:";
const CHECKSUM_BYTES: usize = 4;

/// The orders by their code in the format, which runs from the loosest to the strictest.
const ORDERS: [Order; 3] = [Order::Unordered, Order::Key, Order::Partition];

/// Finished offsets `start..end`, whose records have one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first offset.
    pub start: i64,
    /// One past the last.
    pub end: i64,
    /// The records' leader epoch.
    pub epoch: i32,
}

/// A partition's progress at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    /// The watermark, which is the offset to commit.
    pub offset: i64,
    /// The order under which the records ran.
    pub order: Order,
    /// The topic's id, where the broker gives one.
    pub topic_id: Option<TopicId>,
    /// What is finished from `offset` on: rising, not empty and not overlapping.
    pub finished: Vec<Span>,
}

/// A checkpoint as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// Printable ASCII. Empty if not even the header fits.
    pub text: String,
    /// Whether finished offsets were left out.
    pub cut: bool,
}

/// Why a commit's metadata is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Unusable {
    #[error("lowmark did not write it")]
    Foreign,
    #[error("its format version is unknown to this release")]
    UnknownVersion,
    #[error("it is damaged")]
    Damaged,
    #[error("it was made for another offset")]
    OtherOffset,
    #[error("it was made under a looser order")]
    LooserOrder,
    #[error("it reaches beyond the log's end")]
    BeyondEnd,
}

impl Checkpoint {
    /// No more spans than this fit in `limit` bytes: a span takes at least two bits.
    pub(crate) fn most_spans(limit: usize) -> usize {
        limit.saturating_mul(3)
    }

    /// Encodes the longest prefix of the finished spans that fits in `limit` bytes.
    pub fn encode(&self, limit: usize) -> Encoded {
        let all = self.finished.len();
        let fits = |spans: usize| self.text_length(spans) <= limit;
        if !fits(0) {
            return Encoded { text: String::new(), cut: all > 0 };
        }
        let (mut kept, mut too_many) = (if fits(all) { all } else { 0 }, all);
        while kept + 1 < too_many {
            let middle = kept.midpoint(too_many);
            *(if fits(middle) { &mut kept } else { &mut too_many }) = middle;
        }
        let mut bytes = self.write(kept).expect("writing to memory cannot fail");
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        Encoded { text: format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes)), cut: kept < all }
    }

    /// Reads a commit's metadata.
    pub fn decode(metadata: &[u8]) -> Result<Self, Unusable> {
        let Some(text) = metadata.strip_prefix(PREFIX.as_bytes()) else {
            let version = metadata.strip_prefix(FAMILY.as_bytes()).and_then(<[u8]>::first);
            let is_lowmarks = version.is_some_and(u8::is_ascii_digit);
            return Err(if is_lowmarks { Unusable::UnknownVersion } else { Unusable::Foreign });
        };
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| Unusable::Damaged)?;
        bytes
            .split_last_chunk::<CHECKSUM_BYTES>()
            .filter(|(body, checksum)| crc32fast::hash(body).to_be_bytes() == **checksum)
            .and_then(|(body, _)| Self::read(&mut BitReader::endian(body, BigEndian)))
            .ok_or(Unusable::Damaged)
    }

    /// Checks that the finished spans may be trusted by a consumer that runs under `order`, for a
    /// commit at `offset`, on a log that ends at `log_end`.
    pub fn check(&self, offset: i64, order: Order, log_end: i64) -> Result<(), Unusable> {
        match self.finished.last() {
            _ if self.offset != offset => Err(Unusable::OtherOffset),
            Some(_) if code(self.order) < code(order) => Err(Unusable::LooserOrder),
            Some(last) if last.end > log_end => Err(Unusable::BeyondEnd),
            _ => Ok(()),
        }
    }

    /// The numbers that stand for the offset and the first `spans` spans. Each is at least 1.
    fn numbers(&self, spans: usize) -> Vec<u64> {
        let mut numbers = vec![self.offset as u64 + 1];
        let mut previous_end = self.offset;
        for group in self.finished[..spans].chunk_by(|a, b| a.epoch == b.epoch) {
            numbers.extend([group.len() as u64 + 1, (i64::from(group[0].epoch) + 2) as u64]);
            for span in group {
                numbers.push((span.start - previous_end) as u64 + 1);
                numbers.push((span.end - span.start) as u64);
                previous_end = span.end;
            }
        }
        numbers.push(1);
        numbers
    }

    fn text_length(&self, spans: usize) -> usize {
        let header = 3 + self.topic_id.map_or(0, |_| 128);
        let numbers: usize = self.numbers(spans).iter().map(|n| 2 * n.ilog2() as usize + 1).sum();
        PREFIX.len() + (((header + numbers).div_ceil(8) + CHECKSUM_BYTES) * 4).div_ceil(3)
    }

    fn write(&self, spans: usize) -> io::Result<Vec<u8>> {
        let mut bits = BitWriter::endian(Vec::new(), BigEndian);
        bits.write::<2, u8>(code(self.order))?;
        bits.write_bit(self.topic_id.is_some())?;
        if let Some(TopicId(id)) = self.topic_id {
            bits.write::<128, u128>(id)?;
        }
        for number in self.numbers(spans) {
            // Elias gamma: a zero for each binary digit after the first, then the digits.
            bits.pad(number.ilog2())?;
            bits.write_var(number.ilog2() + 1, number)?;
        }
        bits.byte_align()?;
        Ok(bits.into_writer())
    }

    fn read(bits: &mut impl BitRead) -> Option<Self> {
        let order = *ORDERS.get(usize::from(bits.read::<2, u8>().ok()?))?;
        let has_id = bits.read_bit().ok()?;
        let topic_id = if has_id { Some(TopicId(bits.read::<128, u128>().ok()?)) } else { None };
        let mut less_one = || {
            let digits = bits.read_unary::<1>().ok().filter(|&digits| digits < 64)?;
            let rest = if digits == 0 { 0 } else { bits.read_var::<u64>(digits).ok()? };
            i64::try_from((1 << digits | rest) - 1).ok()
        };
        let offset = less_one()?;
        // Nothing is reserved from a count, so memory follows the input's length.
        let mut finished = Vec::new();
        let mut end = offset;
        while let count @ 1.. = less_one()? {
            let epoch = i32::try_from(less_one()? - 1).ok()?;
            for _ in 0..count {
                let start = end.checked_add(less_one()?)?;
                end = start.checked_add(less_one()?)?.checked_add(1)?;
                finished.push(Span { start, end, epoch });
            }
        }
        Some(Self { offset, order, topic_id, finished })
    }
}

fn code(order: Order) -> u8 {
    ORDERS.iter().position(|&known| known == order).expect("every order has a code") as u8
}
