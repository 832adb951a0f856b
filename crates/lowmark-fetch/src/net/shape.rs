//! Checks the lengths in a reply before it is decoded.
//!
//! kafka-protocol 0.18 allocates for the length that an array claims before it reads any element
//! (`Array::decode` and `CompactArray::decode` in its protocol/types.rs). So one damaged byte could
//! make the process abort. This walks the reply, and accepts it only if every element is there.

/// The most structures and tagged fields in a reply. Each takes many times its size once decoded.
const MOST_ELEMENTS: usize = 250_000;

/// The layout of a field, as far as its length depends on it.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Fixed(usize),
    /// A string with a length of two bytes.
    String,
    /// An array with a length of four bytes.
    Array(&'static [Field]),
    /// A string or bytes, in a flexible version (KIP-482).
    CompactBytes,
    CompactInt32s,
    CompactArray(&'static [Field]),
    /// Tagged fields, with the layouts of those that kafka-protocol knows, by tag.
    Tags(&'static [&'static [Field]]),
}

use Field::*;

const TAGS: Field = Tags(&[]);

pub(super) const API_VERSIONS: &[Field] = &[Fixed(2), Array(&[Fixed(6)])];
pub(super) const SASL_HANDSHAKE: &[Field] = &[Fixed(2), Array(&[String])];
/// A reply without an array needs no check.
pub(super) const NO_ARRAY: &[Field] = &[];
pub(super) const SASL_AUTHENTICATE: &[Field] = NO_ARRAY;
pub(super) const OFFSET_COMMIT: &[Field] = &[Fixed(4), Array(&[String, Array(&[Fixed(6)])])];

const FETCH_PARTITIONS: Field = CompactArray(&[
    Fixed(30),
    CompactArray(&[Fixed(16), TAGS]),
    Fixed(4),
    CompactBytes,
    Tags(&[&[Fixed(12), TAGS], &[Fixed(8), TAGS], &[Fixed(12), TAGS]]),
]);

/// Flexible replies start with the tagged fields of their header.
pub(super) fn fetch(version: i16) -> &'static [Field] {
    match version {
        12 => &[TAGS, Fixed(10), CompactArray(&[CompactBytes, FETCH_PARTITIONS, TAGS]), TAGS],
        _ => &[TAGS, Fixed(10), CompactArray(&[Fixed(16), FETCH_PARTITIONS, TAGS]), TAGS],
    }
}

const BROKERS: Field = CompactArray(&[Fixed(4), CompactBytes, Fixed(4), CompactBytes, TAGS]);
const PARTITIONS: Field =
    CompactArray(&[Fixed(14), CompactInt32s, CompactInt32s, CompactInt32s, TAGS]);
const TOPICS: Field = CompactArray(&[Fixed(2), CompactBytes, Fixed(1), PARTITIONS, Fixed(4), TAGS]);
const TOPICS_WITH_IDS: Field =
    CompactArray(&[Fixed(2), CompactBytes, Fixed(17), PARTITIONS, Fixed(4), TAGS]);

pub(super) fn metadata(version: i16) -> &'static [Field] {
    match version {
        9 => &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS, Fixed(4), TAGS],
        10 => &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, Fixed(4), TAGS],
        11 | 12 => &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, TAGS],
        _ => &[TAGS, Fixed(4), BROKERS, CompactBytes, Fixed(4), TOPICS_WITH_IDS, Fixed(2), TAGS],
    }
}

/// Whether a reply, after its correlation id, starts with these fields.
pub(super) fn is_whole(bytes: &[u8], fields: &[Field]) -> bool {
    Walk { bytes, elements_left: MOST_ELEMENTS }.fields(fields).is_some()
}

struct Walk<'a> {
    bytes: &'a [u8],
    elements_left: usize,
}

impl Walk<'_> {
    fn fields(&mut self, fields: &[Field]) -> Option<()> {
        fields.iter().try_for_each(|&field| self.field(field))
    }

    fn field(&mut self, field: Field) -> Option<()> {
        match field {
            Fixed(size) => self.skip(size),
            String => {
                let size = i16::from_be_bytes(self.take()?);
                self.skip(size.max(0) as usize)
            }
            Array(element) => {
                let count = i32::from_be_bytes(self.take()?);
                self.elements(count.max(0) as usize, |walk| walk.fields(element))
            }
            CompactBytes => self.compact_length().and_then(|size| self.skip(size)),
            CompactInt32s => self.compact_length().and_then(|n| self.skip(n.checked_mul(4)?)),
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
                        None => walk.skip(size),
                    }
                })
            }
        }
    }

    fn elements(&mut self, count: usize, element: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.elements_left = self.elements_left.checked_sub(count)?;
        (0..count).try_for_each(|_| element(self))
    }

    /// The length plus one is stored, and 0 stands for null.
    fn compact_length(&mut self) -> Option<usize> {
        Some(self.varint()?.saturating_sub(1))
    }

    fn varint(&mut self) -> Option<usize> {
        let mut value = 0_u64;
        for shift in (0..35).step_by(7) {
            let [byte] = self.take()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).ok().map(|value| value as usize);
            }
        }
        None
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes.split_off(..N)?.try_into().ok()
    }

    fn skip(&mut self, size: usize) -> Option<()> {
        self.bytes.split_off(..size).map(drop)
    }
}
