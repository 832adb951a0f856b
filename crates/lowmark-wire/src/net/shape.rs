//! Reads a reply from its socket, and checks its lengths before it is decoded.
//!
//! kafka-protocol 0.18 allocates for the length that an array claims before it reads any element
//! (`Array::decode` and `CompactArray::decode` in its protocol/types.rs). So one damaged byte could
//! make the process abort. This walks the reply, and accepts it only if every element is there.
//!
//! The walk reads each partition's records into an allocation of their own. In one buffer, a few
//! records would keep the whole reply in memory, or all would have to be copied out.

use std::io::{BufReader, Read};

use kafka_protocol::messages::ApiKey;

use super::error::Error;

/// The most structures and tagged fields in a reply. Each takes many times its size once decoded.
const MOST_ELEMENTS: usize = 250_000;

/// The layout of a field, as far as its length depends on it.
#[derive(Clone, Copy)]
enum Field {
    Fixed(usize),
    /// A string with a length of two bytes.
    String,
    /// An array with a length of four bytes.
    Array(&'static [Field]),
    /// The same, of numbers.
    Int32s,
    /// Record batches with a length of four bytes.
    Records,
    /// A string or bytes, in a flexible version (KIP-482).
    CompactBytes,
    /// The same, for record batches.
    CompactRecords,
    CompactInt32s,
    CompactArray(&'static [Field]),
    /// Tagged fields, with the layouts of those that kafka-protocol knows, by tag.
    Tags(&'static [&'static [Field]]),
}

use Field::*;

const TAGS: Field = Tags(&[]);

const FETCH_PARTITIONS: Field = CompactArray(&[
    Fixed(30),
    CompactArray(&[Fixed(16), TAGS]),
    Fixed(4),
    CompactRecords,
    Tags(&[&[Fixed(12), TAGS], &[Fixed(8), TAGS], &[Fixed(12), TAGS]]),
]);

const BROKERS: Field = CompactArray(&[Fixed(4), CompactBytes, Fixed(4), CompactBytes, TAGS]);
const PARTITIONS: Field =
    CompactArray(&[Fixed(14), CompactInt32s, CompactInt32s, CompactInt32s, TAGS]);
const TOPICS: Field = CompactArray(&[Fixed(2), CompactBytes, Fixed(1), PARTITIONS, Fixed(4), TAGS]);
const TOPICS_WITH_IDS: Field =
    CompactArray(&[Fixed(2), CompactBytes, Fixed(17), PARTITIONS, Fixed(4), TAGS]);

const PRODUCED_PARTITIONS: Field = CompactArray(&[
    Fixed(30),
    CompactArray(&[Fixed(4), CompactBytes, TAGS]),
    CompactBytes,
    Tags(&[&[Fixed(8), TAGS]]),
]);

const FEATURE_LIST: &[Field] = &[CompactArray(&[CompactBytes, Fixed(4), TAGS])];
/// The header of an ApiVersions reply never has tagged fields.
const FEATURES: &[Field] = &[
    Fixed(2),
    CompactArray(&[Fixed(6), TAGS]),
    Fixed(4),
    Tags(&[FEATURE_LIST, &[Fixed(8)], FEATURE_LIST, &[Fixed(1)]]),
];

// Before the flexible versions. A name has the first version with its layout.
const ABORTED: Field = Array(&[Fixed(16)]);
const FETCH_TOPICS_4: Field = Array(&[String, Array(&[Fixed(22), ABORTED, Records])]);
const FETCH_TOPICS_5: Field = Array(&[String, Array(&[Fixed(30), ABORTED, Records])]);
const FETCH_TOPICS_11: Field = Array(&[String, Array(&[Fixed(30), ABORTED, Fixed(4), Records])]);
const BROKERS_1: Field = Array(&[Fixed(4), String, Fixed(4), String]);
const PARTITIONS_0: Field = Array(&[Fixed(10), Int32s, Int32s]);
const PARTITIONS_5: Field = Array(&[Fixed(10), Int32s, Int32s, Int32s]);
const PARTITIONS_7: Field = Array(&[Fixed(14), Int32s, Int32s, Int32s]);
const TOPICS_1: Field = Array(&[Fixed(2), String, Fixed(1), PARTITIONS_0]);
const TOPICS_5: Field = Array(&[Fixed(2), String, Fixed(1), PARTITIONS_5]);
const TOPICS_7: Field = Array(&[Fixed(2), String, Fixed(1), PARTITIONS_7]);
const TOPICS_8: Field = Array(&[Fixed(2), String, Fixed(1), PARTITIONS_7, Fixed(4)]);

/// The first fields of a reply, after its correlation id. Flexible replies start with the tagged
/// fields of their header.
fn layout(api: ApiKey, version: i16) -> &'static [Field] {
    use ApiKey::*;
    match (api, version) {
        (ApiVersions, 3..) => FEATURES,
        (Produce, ..=4) => &[Array(&[String, Array(&[Fixed(22)])])],
        (Produce, 5..=7) => &[Array(&[String, Array(&[Fixed(30)])])],
        (Produce, 8) => {
            &[Array(&[String, Array(&[Fixed(30), Array(&[Fixed(4), String]), String])])]
        }
        (Produce, _) => &[
            TAGS,
            CompactArray(&[CompactBytes, PRODUCED_PARTITIONS, TAGS]),
            Fixed(4),
            Tags(&[&[BROKERS]]),
        ],
        (TxnOffsetCommit, _) => &[
            TAGS,
            Fixed(4),
            CompactArray(&[CompactBytes, CompactArray(&[Fixed(6), TAGS]), TAGS]),
            TAGS,
        ],
        (InitProducerId, 2..) | (EndTxn, 5..) => &[TAGS, Fixed(16), TAGS],
        (InitProducerId | AddOffsetsToTxn | EndTxn, _) => &[],
        (ApiVersions, _) => &[Fixed(2), Array(&[Fixed(6)])],
        (SaslHandshake, _) => &[Fixed(2), Array(&[String])],
        (OffsetCommit | AddPartitionsToTxn, _) => &[Fixed(4), Array(&[String, Array(&[Fixed(6)])])],
        (OffsetForLeaderEpoch, _) => &[Fixed(4), Array(&[String, Array(&[Fixed(18)])])],
        (Fetch, 4) => &[Fixed(4), FETCH_TOPICS_4],
        (Fetch, 5 | 6) => &[Fixed(4), FETCH_TOPICS_5],
        (Fetch, 7..=10) => &[Fixed(10), FETCH_TOPICS_5],
        (Fetch, 11) => &[Fixed(10), FETCH_TOPICS_11],
        (Fetch, 12) => {
            &[TAGS, Fixed(10), CompactArray(&[CompactBytes, FETCH_PARTITIONS, TAGS]), TAGS]
        }
        (Fetch, _) => &[TAGS, Fixed(10), CompactArray(&[Fixed(16), FETCH_PARTITIONS, TAGS]), TAGS],
        (Metadata, 4) => &[Fixed(4), BROKERS_1, String, Fixed(4), TOPICS_1],
        (Metadata, 5 | 6) => &[Fixed(4), BROKERS_1, String, Fixed(4), TOPICS_5],
        (Metadata, 7) => &[Fixed(4), BROKERS_1, String, Fixed(4), TOPICS_7],
        (Metadata, 8) => &[Fixed(4), BROKERS_1, String, Fixed(4), TOPICS_8],
        (Metadata, 9) => &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS, Fixed(4), TAGS],
        (Metadata, 10) => {
            &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, Fixed(4), TAGS]
        }
        (Metadata, 11 | 12) => {
            &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, TAGS]
        }
        (Metadata, _) => {
            &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, Fixed(2), TAGS]
        }
        // A reply without an array needs no check.
        (SaslAuthenticate | FindCoordinator | LeaveGroup, _) => &[],
        _ => unreachable!("{api:?} is never sent"),
    }
}

/// A reply whose lengths add up.
#[derive(Default)]
pub(super) struct Frame {
    /// Its header and fields, with null in the place of all records.
    pub(super) fields: Vec<u8>,
    /// Each partition's records, in order.
    pub(super) records: Vec<Vec<u8>>,
}

/// Gives an empty buffer for so many bytes of records.
pub(super) type Allocate<'a> = &'a dyn Fn(usize) -> Vec<u8>;

/// Reads a reply of `size` bytes.
pub(super) fn read(
    source: impl Read,
    size: usize,
    api: ApiKey,
    version: i16,
    allocate: Allocate<'_>,
) -> Result<Frame, Error> {
    let source = BufReader::new(source.take(size as u64));
    let mut walk = Walk {
        source,
        allocate,
        bytes_left: size,
        elements_left: MOST_ELEMENTS,
        frame: Frame::default(),
    };
    walk.field(Fixed(4))?;
    walk.fields(layout(api, version))?;
    walk.keep(walk.bytes_left)?;
    Ok(walk.frame)
}

fn damaged() -> Error {
    Error::failed("the reply is damaged: its lengths do not add up")
}

struct Walk<'a, R> {
    source: R,
    allocate: Allocate<'a>,
    bytes_left: usize,
    elements_left: usize,
    frame: Frame,
}

impl<R: Read> Walk<'_, R> {
    fn fields(&mut self, fields: &[Field]) -> Result<(), Error> {
        fields.iter().try_for_each(|&field| self.field(field))
    }

    fn field(&mut self, field: Field) -> Result<(), Error> {
        match field {
            Fixed(size) => self.keep(size),
            String => {
                let size = i16::from_be_bytes(self.take()?);
                self.keep(size.max(0) as usize)
            }
            Array(element) => {
                let count = self.length()?;
                self.elements(count, |walk| walk.fields(element))
            }
            Int32s => self.length().and_then(|count| self.keep(count.saturating_mul(4))),
            Records => self.records(Self::length, &(-1_i32).to_be_bytes()),
            CompactBytes => self.compact_length().and_then(|size| self.keep(size)),
            CompactRecords => self.records(Self::compact_length, &[0]),
            CompactInt32s => self.compact_length().and_then(|n| self.keep(n.saturating_mul(4))),
            CompactArray(element) => {
                let count = self.compact_length()?;
                self.elements(count, |walk| walk.fields(element))
            }
            Tags(known) => {
                let count = self.varint()?;
                self.elements(count, |walk| {
                    let (tag, size) = (walk.varint()?, walk.varint()?);
                    match known.get(tag) {
                        Some(fields) => walk.fields(fields),
                        None => walk.keep(size),
                    }
                })
            }
        }
    }

    fn elements(
        &mut self,
        count: usize,
        element: impl Fn(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.elements_left = self.elements_left.checked_sub(count).ok_or_else(damaged)?;
        (0..count).try_for_each(|_| element(self))
    }

    fn records(
        &mut self,
        length: fn(&mut Self) -> Result<usize, Error>,
        null: &[u8],
    ) -> Result<(), Error> {
        let length_at = self.frame.fields.len();
        let size = length(self)?;
        self.frame.fields.truncate(length_at);
        self.frame.fields.extend_from_slice(null);
        self.bytes_left = self.bytes_left.checked_sub(size).ok_or_else(damaged)?;
        // Unlike `read_exact`, this needs no zeroed buffer.
        let mut records = (self.allocate)(size);
        if self.source.by_ref().take(size as u64).read_to_end(&mut records)? < size {
            return Err(Error::failed("the broker closed the connection within a reply"));
        }
        self.frame.records.push(records);
        Ok(())
    }

    /// -1 stands for null.
    fn length(&mut self) -> Result<usize, Error> {
        Ok(i32::from_be_bytes(self.take()?).max(0) as usize)
    }

    /// The length plus one is stored, and 0 stands for null.
    fn compact_length(&mut self) -> Result<usize, Error> {
        Ok(self.varint()?.saturating_sub(1))
    }

    fn varint(&mut self) -> Result<usize, Error> {
        let mut value = 0_u64;
        for shift in (0..35).step_by(7) {
            let [byte] = self.take()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map(|value| value as usize).map_err(|_| damaged());
            }
        }
        Err(damaged())
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.keep(N)?;
        Ok(*self.frame.fields.last_chunk().expect("they were just read"))
    }

    fn keep(&mut self, size: usize) -> Result<(), Error> {
        self.bytes_left = self.bytes_left.checked_sub(size).ok_or_else(damaged)?;
        let start = self.frame.fields.len();
        self.frame.fields.resize(start + size, 0);
        Ok(self.source.read_exact(&mut self.frame.fields[start..])?)
    }
}
