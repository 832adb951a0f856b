//! The text in a commit's metadata that says which offsets beyond the watermark are finished.
//!
//! `docs/architecture.md` specifies the format.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bitstream_io::{BigEndian, BitRead, BitReader, BitWrite, BitWriter};

use crate::span::{Span, spans_below};
use crate::{Order, TopicId, TopicSet};

const FAMILY: &str = "lowmark";
/// Format 2 is format 1 with lane entries. Format 1 is written whenever there are none.
const PREFIXES: [&str; 2] = ["lowmark1:", "lowmark2:"];
const CHECKSUM_BYTES: usize = 4;

/// The orders by their code in the format, which runs from the loosest to the strictest.
const ORDERS: [Order; 3] = [Order::Unordered, Order::Key, Order::Partition];

/// Says that a lane is unfinished from an offset on, within the spans too. A lane finishes in order,
/// so this describes any number of its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneEntry {
    /// The [hash](crate::hash_key) of the lane's key.
    pub hash: u64,
    /// Its records from this offset on are unfinished.
    pub from: i64,
    /// About how many of those are within the spans.
    pub records: u64,
}

/// What a checkpoint says of its group. It is written last, and may be missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// Whether the group starts from an offset store, and not from its commits.
    pub has_store: bool,
    /// If the group began to read the topic at `Latest`, the number of partitions that it had then.
    /// Otherwise 0.
    pub first_partitions: i32,
    /// See [`LaneRules::name`](crate::LaneRules::name). It needs [`Order::Key`].
    pub lane_name: Option<u64>,
    /// Whether `lane_by` is known to have panicked for no record from the offset on.
    pub has_all_lanes: bool,
    /// Whether each lane entry that counts records is known to have one in the log. A count that comes
    /// from an earlier checkpoint may include records that compaction has replaced.
    pub has_sure_entries: bool,
    /// A hash of the cluster's id.
    pub cluster: Option<u32>,
    /// If the group starts at `Latest`, the topics that it had when it began its present subscription.
    pub first_topics: Option<TopicSet>,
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
    /// The exceptions to `finished`, by their first offsets. They need [`Order::Key`].
    pub lanes: Vec<LaneEntry>,
    /// What it says of its group.
    pub notes: Notes,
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
    #[error("it was made on another cluster")]
    OtherCluster,
    #[error("it was made under a looser order")]
    LooserOrder,
    #[error("it was made under another lane_by")]
    OtherLanes,
    #[error("it names stuck keys, which only key order can carry on")]
    NeedsKeyOrder,
    #[error("it reaches beyond the log's end")]
    BeyondEnd,
}

impl Checkpoint {
    /// No more spans than this fit in `limit` bytes: a span takes at least two bits.
    pub(crate) fn most_spans(limit: usize) -> usize {
        limit.saturating_mul(3)
    }

    /// Whether all of it can be encoded in `limit` bytes.
    pub(crate) fn fits(&self, limit: usize) -> bool {
        self.text_length() <= limit
    }

    /// The same, without any claim from offset `end` on.
    pub fn below(&self, end: i64) -> Self {
        let finished = spans_below(&self.finished, end);
        let claimed_end = finished.last().map_or(i64::MIN, |last| last.end);
        let lanes =
            Vec::from_iter(self.lanes.iter().filter(|lane| lane.from < claimed_end).copied());
        let has_sure_entries = self.notes.has_sure_entries && !lanes.is_empty();
        Self { finished, lanes, notes: Notes { has_sure_entries, ..self.notes }, ..*self }
    }

    /// The number of offsets from `from` on that it claims. With lane entries it is an estimate.
    pub fn finished_offsets(&self, from: i64) -> u64 {
        let spans = self.finished.iter().map(|it| (it.end - it.start.max(from).min(it.end)) as u64);
        let excepted = self.lanes.iter().map(|lane| lane.records).fold(0, u64::saturating_add);
        spans.sum::<u64>().saturating_sub(excepted)
    }

    /// Encodes the claims below the highest offset for which they fit in `limit` bytes.
    pub fn encode(&self, limit: usize) -> Encoded {
        if self.fits(limit) {
            return Encoded { text: self.text(), cut: false };
        }
        let span_ends = self.finished.iter().map(|span| span.end);
        let mut ends = Vec::from_iter(span_ends.chain(self.lanes.iter().map(|lane| lane.from)));
        ends.push(self.offset);
        ends.sort_unstable();
        let fitting = ends.partition_point(|&end| self.below(end).fits(limit));
        let mut kept = ends[..fitting].iter().rev().map(|&end| self.below(end));
        let text = kept.find(|kept| kept.fits(limit)).map(|kept| kept.text());
        Encoded { text: text.unwrap_or_default(), cut: !self.finished.is_empty() }
    }

    /// Reads a commit's metadata.
    pub fn decode(metadata: &[u8]) -> Result<Self, Unusable> {
        let (text, has_lanes) = match PREFIXES.map(|it| metadata.strip_prefix(it.as_bytes())) {
            [Some(text), _] => (text, false),
            [_, Some(text)] => (text, true),
            _ => {
                let version = metadata.strip_prefix(FAMILY.as_bytes()).and_then(<[u8]>::first);
                let is_lowmarks = version.is_some_and(u8::is_ascii_digit);
                return Err(if is_lowmarks { Unusable::UnknownVersion } else { Unusable::Foreign });
            }
        };
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| Unusable::Damaged)?;
        bytes
            .split_last_chunk::<CHECKSUM_BYTES>()
            .filter(|(body, stored)| checksum(body, has_lanes) == **stored)
            .and_then(|(body, _)| Self::read(&mut BitReader::endian(body, BigEndian), has_lanes))
            .ok_or(Unusable::Damaged)
    }

    /// Checks that the finished spans may be trusted by a consumer that runs under `order` and with
    /// these lanes, for a commit at `offset`, on a log that ends at `log_end`.
    pub fn check(
        &self,
        offset: i64,
        order: Order,
        lane_name: Option<u64>,
        log_end: i64,
    ) -> Result<(), Unusable> {
        match self.finished.last() {
            _ if self.offset != offset => Err(Unusable::OtherOffset),
            Some(_) if code(self.order) < code(order) => Err(Unusable::LooserOrder),
            // What has finished in partition order is in order for any lanes.
            Some(_) if self.notes.lane_name != lane_name && self.order != Order::Partition => {
                Err(Unusable::OtherLanes)
            }
            Some(last) if last.end > log_end => Err(Unusable::BeyondEnd),
            _ => Ok(()),
        }
    }

    /// The numbers that stand for the offset, the spans and the lane entries. Each is at least 1.
    fn numbers(&self) -> Vec<u64> {
        let mut numbers = vec![self.offset as u64 + 1];
        let mut previous_end = self.offset;
        for group in self.finished.chunk_by(|a, b| a.epoch == b.epoch) {
            numbers.extend([group.len() as u64 + 1, (i64::from(group[0].epoch) + 2) as u64]);
            for span in group {
                numbers.push((span.start - previous_end) as u64 + 1);
                numbers.push((span.end - span.start) as u64);
                previous_end = span.end;
            }
        }
        numbers.push(1);
        if !self.lanes.is_empty() {
            numbers.push(self.lanes.len() as u64);
            let mut previous = self.offset;
            for lane in &self.lanes {
                let records = lane.records.min(i64::MAX as u64);
                numbers.extend([(lane.from - previous) as u64 + 1, records + 1]);
                previous = lane.from;
            }
        }
        numbers
    }

    /// The numbers that stand for the notes. There are none if those say nothing.
    fn note_numbers(&self) -> Vec<u64> {
        let Notes {
            has_store,
            first_partitions,
            lane_name,
            has_all_lanes,
            has_sure_entries,
            cluster,
            first_topics,
        } = self.notes;
        let flags = u64::from(has_store)
            | u64::from(lane_name.is_some()) << 1
            | u64::from(has_all_lanes) << 2
            | u64::from(cluster.is_some()) << 3
            | u64::from(first_topics.is_some()) << 4
            | u64::from(has_sure_entries) << 5;
        let numbers = [flags + 1, first_partitions as u64 + 1];
        if self.notes == Notes::default() { Vec::new() } else { numbers.into() }
    }

    fn prefix(&self) -> &'static str {
        PREFIXES[usize::from(!self.lanes.is_empty())]
    }

    fn text(&self) -> String {
        let mut bytes = self.write().expect("writing to memory cannot fail");
        bytes.extend(checksum(&bytes, !self.lanes.is_empty()));
        format!("{}{}", self.prefix(), URL_SAFE_NO_PAD.encode(bytes))
    }

    fn text_length(&self) -> usize {
        let Notes { lane_name, cluster, first_topics, .. } = self.notes;
        let notes = lane_name.map_or(0, |_| 64)
            + cluster.map_or(0, |_| 32)
            + first_topics.map_or(0, |_| 64);
        let fixed = 3 + self.topic_id.map_or(0, |_| 128) + 64 * self.lanes.len() + notes;
        let numbers: usize = [self.numbers(), self.note_numbers()]
            .iter()
            .flatten()
            .map(|n| 2 * n.ilog2() as usize + 1)
            .sum();
        self.prefix().len() + (((fixed + numbers).div_ceil(8) + CHECKSUM_BYTES) * 4).div_ceil(3)
    }

    fn write(&self) -> io::Result<Vec<u8>> {
        let mut bits = BitWriter::endian(Vec::new(), BigEndian);
        bits.write::<2, u8>(code(self.order))?;
        bits.write_bit(self.topic_id.is_some())?;
        if let Some(TopicId(id)) = self.topic_id {
            bits.write::<128, u128>(id)?;
        }
        write_numbers(&mut bits, self.numbers())?;
        for lane in &self.lanes {
            bits.write::<64, u64>(lane.hash)?;
        }
        write_numbers(&mut bits, self.note_numbers())?;
        if let Some(name) = self.notes.lane_name {
            bits.write::<64, u64>(name)?;
        }
        if let Some(cluster) = self.notes.cluster {
            bits.write::<32, u32>(cluster)?;
        }
        if let Some(TopicSet { subscription, topics }) = self.notes.first_topics {
            bits.write::<32, u32>(subscription)?;
            bits.write::<32, u32>(topics)?;
        }
        bits.byte_align()?;
        Ok(bits.into_writer())
    }

    fn read(bits: &mut impl BitRead, has_lanes: bool) -> Option<Self> {
        let order = *ORDERS.get(usize::from(bits.read::<2, u8>().ok()?))?;
        let has_id = bits.read_bit().ok()?;
        let topic_id = if has_id { Some(TopicId(bits.read::<128, u128>().ok()?)) } else { None };
        let mut less_one = || read_less_one(bits);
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
        let (mut lanes, mut from) = (Vec::new(), offset);
        if has_lanes {
            for _ in 0..=less_one()? {
                from = from.checked_add(less_one()?)?;
                lanes.push(LaneEntry { hash: 0, from, records: less_one()? as u64 });
            }
        }
        for lane in &mut lanes {
            lane.hash = bits.read::<64, u64>().ok()?;
        }
        // Without notes, only the zeros of the padding are left, which are no number.
        let flags = read_less_one(bits).unwrap_or(0);
        let notes = Notes {
            has_store: flags & 1 != 0,
            first_partitions: read_less_one(bits).and_then(|n| n.try_into().ok()).unwrap_or(0),
            lane_name: if flags & 2 != 0 { Some(bits.read::<64, u64>().ok()?) } else { None },
            has_all_lanes: flags & 4 != 0,
            has_sure_entries: flags & 32 != 0,
            cluster: if flags & 8 != 0 { Some(bits.read::<32, u32>().ok()?) } else { None },
            first_topics: if flags & 16 != 0 {
                let subscription = bits.read::<32, u32>().ok()?;
                Some(TopicSet { subscription, topics: bits.read::<32, u32>().ok()? })
            } else {
                None
            },
        };
        // Under `lane_by`, release 0.2.0 stored key order as unordered.
        let order = if notes.lane_name.is_some() { Order::Key } else { order };
        let checkpoint = Self { offset, order, topic_id, finished, lanes, notes };
        (!has_lanes || order == Order::Key).then_some(checkpoint)
    }
}

/// Elias gamma: a zero for each binary digit after the first, then the digits.
fn write_numbers(bits: &mut impl BitWrite, numbers: Vec<u64>) -> io::Result<()> {
    numbers.into_iter().try_for_each(|number| {
        bits.pad(number.ilog2())?;
        bits.write_var(number.ilog2() + 1, number)
    })
}

fn read_less_one(bits: &mut impl BitRead) -> Option<i64> {
    let digits = bits.read_unary::<1>().ok().filter(|&digits| digits < 64)?;
    let rest = if digits == 0 { 0 } else { bits.read_var::<u64>(digits).ok()? };
    i64::try_from((1 << digits | rest) - 1).ok()
}

/// Format 2 inverts the checksum. Under a wrong prefix, its spans would otherwise pass for format 1,
/// without their exceptions.
fn checksum(body: &[u8], has_lanes: bool) -> [u8; CHECKSUM_BYTES] {
    let checksum = crc32fast::hash(body);
    if has_lanes { !checksum } else { checksum }.to_be_bytes()
}

fn code(order: Order) -> u8 {
    ORDERS.iter().position(|&known| known == order).expect("every order has a code") as u8
}
