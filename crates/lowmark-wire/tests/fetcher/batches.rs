//! Writes record batches, as a producer and a broker would.

use std::io::Write;

use lowmark_core::{Attempt, Slab};

pub(crate) const TRANSACTIONAL: u16 = 1 << 4;
pub(crate) const CONTROL: u16 = 1 << 5;
/// Those with `true` are snappy in Java's framing, and lz4 in linked blocks with checksums.
pub(crate) const CODECS: [(u16, bool); 7] =
    [(0, false), (1, false), (2, false), (3, false), (4, false), (2, true), (3, true)];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) offset: i64,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Batch {
    pub(crate) base: i64,
    pub(crate) last: i64,
    pub(crate) epoch: i32,
    pub(crate) codec: (u16, bool),
    pub(crate) flags: u16,
    pub(crate) producer: i64,
    pub(crate) records: Vec<Record>,
    /// The zeros after the records.
    pub(crate) padding: usize,
}

impl Batch {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut records = Vec::new();
        for record in &self.records {
            let mut body = vec![0];
            varint(&mut body, 0);
            varint(&mut body, record.offset - self.base);
            field(&mut body, record.key.as_deref());
            field(&mut body, record.value.as_deref());
            varint(&mut body, record.headers.len() as i64);
            for (name, value) in &record.headers {
                field(&mut body, Some(name));
                field(&mut body, value.as_deref());
            }
            field(&mut records, Some(&body));
        }
        let records = [compress(self.codec, records), vec![0; self.padding]].concat();
        let mut bytes = [
            &self.base.to_be_bytes()[..],
            &(49 + records.len() as i32).to_be_bytes(),
            &self.epoch.to_be_bytes(),
            &[2, 0, 0, 0, 0],
            &(self.codec.0 | self.flags).to_be_bytes(),
            &((self.last - self.base) as i32).to_be_bytes(),
            &[0; 16],
            &self.producer.to_be_bytes(),
            &[0; 6],
            &(self.records.len() as i32).to_be_bytes(),
            &records,
        ]
        .concat();
        let crc = crc_fast::crc32_iscsi(&bytes[21..]);
        bytes[17..21].copy_from_slice(&crc.to_be_bytes());
        bytes
    }
}

/// The records as messages in format 0 or 1. With a codec they are in one wrapper, whose timestamp
/// counts if `is_stamped`. A message's own timestamp is 1000 more than its offset.
pub(crate) fn messages(
    magic: u8,
    codec: (u16, bool),
    is_stamped: bool,
    records: &[Record],
) -> Vec<u8> {
    let message =
        |offset: i64, attributes: u8, time: i64, key: Option<&[u8]>, value: Option<&[u8]>| {
            let mut body = vec![magic, attributes];
            body.extend(time.to_be_bytes().iter().filter(|_| magic == 1));
            for field in [key, value] {
                body.extend(field.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
                body.extend(field.unwrap_or_default());
            }
            let (size, crc) = (4 + body.len() as u32, crc_fast::crc32_iso_hdlc(&body));
            [&offset.to_be_bytes()[..], &size.to_be_bytes(), &crc.to_be_bytes(), &body].concat()
        };
    // After compaction, the relative offsets need not start at 0.
    let base = if magic == 1 && codec.0 != 0 { records[0].offset - 3 } else { 0 };
    let plain = |it: &Record| {
        message(it.offset - base, 0, 1000 + it.offset, it.key.as_deref(), it.value.as_deref())
    };
    let set = Vec::from_iter(records.iter().flat_map(plain));
    if codec.0 == 0 {
        return set;
    }
    let mut value = compress(codec, set);
    if magic == 0 && codec == (3, false) {
        // The checksum of the frame's header is wrong in this format.
        value[6] ^= 0xff;
    }
    let attributes = codec.0 as u8 | u8::from(is_stamped) << 3;
    message(records[records.len() - 1].offset, attributes, 5, None, Some(&value))
}

/// The records of a slab.
pub(crate) fn records(slab: &std::sync::Arc<Slab>) -> Vec<Record> {
    let mut all: Vec<Record> = Vec::new();
    while all.last().is_none_or(|last| last.offset + 1 < slab.offsets().end) {
        let attempt = Attempt::new(slab.clone(), all.len() as u8, 1);
        let record = attempt.record();
        all.push(Record {
            offset: record.offset,
            key: record.key.map(Vec::from),
            value: record.payload.map(Vec::from),
            headers: record
                .headers
                .map(|(name, value)| (name.into(), value.map(Vec::from)))
                .collect(),
        });
    }
    all
}

fn compress(codec: (u16, bool), plain: Vec<u8>) -> Vec<u8> {
    let snappy = |block: &[u8]| snap::raw::Encoder::new().compress_vec(block).unwrap();
    match codec {
        (0, _) => plain,
        (1, _) => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&plain).unwrap();
            encoder.finish().unwrap()
        }
        (2, false) => snappy(&plain),
        (2, true) => {
            let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
            for block in plain.chunks(32 << 10).map(snappy) {
                framed.extend((block.len() as u32).to_be_bytes());
                framed.extend(block);
            }
            framed
        }
        (3, is_linked) => {
            let mut builder = lz4::EncoderBuilder::new();
            if !is_linked {
                builder.block_mode(lz4::BlockMode::Independent);
                builder.block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum);
                builder.checksum(lz4::ContentChecksum::NoChecksum);
            }
            let mut encoder = builder.build(Vec::new()).unwrap();
            encoder.write_all(&plain).unwrap();
            encoder.finish().0
        }
        _ => {
            let mut output = Vec::with_capacity(zstd_safe::compress_bound(plain.len()));
            zstd_safe::compress(&mut output, &plain, 1).unwrap();
            output
        }
    }
}

fn field(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

fn varint(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}
