//! Encodes a record batch, in message format 2 (KIP-98).
//!
//! `kafka-protocol` has an encoder, but that needs an allocation for each record and loses repeated header names.

use std::io;

use bytes::BufMut;
use lowmark_core::{NO_EPOCH, Outputs, varint};

use super::codec::{Codec, Compressor};
use super::messages::{Batch, Item, ProducerId};

const HEADER_SIZE: usize = 61;
/// The batch's length counts from here.
const LENGTH_END: usize = 12;
/// The checksum ends here, and covers the rest of the batch.
const CHECKED_FROM: usize = 21;
const IS_TRANSACTIONAL: u16 = 1 << 4;
const LZ4_BLOCK: usize = 64 << 10;

/// The settings and working memory for one batch at a time.
pub(crate) struct BatchEncoder {
    is_transactional: bool,
    compressor: Compressor,
}

impl BatchEncoder {
    pub(crate) fn new(is_transactional: bool, level: Option<i32>) -> Self {
        Self { is_transactional, compressor: Compressor::new(level) }
    }

    pub(crate) fn encode(
        &mut self,
        batch: &Batch,
        outputs: &[Outputs],
        producer: Option<ProducerId>,
    ) -> io::Result<Vec<u8>> {
        let (mut codec, mut bytes) = (Codec::None, encode_records(&batch.items, outputs));
        let records = &bytes[HEADER_SIZE..];
        if batch.codec != Codec::None && !self.is_hopeless(batch, records)? {
            let mut compressed = Vec::with_capacity(bytes.len());
            compressed.resize(HEADER_SIZE, 0);
            self.compressor.compress(batch.codec, records, &mut compressed)?;
            // What does not shrink is sent as it is, which spares the broker and the readers the codec.
            if compressed.len() < bytes.len() {
                (codec, bytes) = (batch.codec, compressed);
            }
        }
        let attributes = codec as u16 | if self.is_transactional { IS_TRANSACTIONAL } else { 0 };
        put_header(&mut bytes, batch, attributes, producer)?;
        Ok(bytes)
    }

    /// Whether lz4 would save under a tenth, as of encrypted values or images. It compresses each block by itself,
    /// so a sample of that size tells. A record that is alone may fit its topic only by what is saved.
    fn is_hopeless(&mut self, batch: &Batch, records: &[u8]) -> io::Result<bool> {
        if batch.codec != Codec::Lz4 || batch.items.len() == 1 || records.len() < 4 * LZ4_BLOCK {
            return Ok(false);
        }
        let quarters = records.chunks_exact(records.len() / 4);
        let sample = Vec::from_iter(quarters.map(|it| &it[..LZ4_BLOCK / 4])).concat();
        let mut compressed = Vec::with_capacity(LZ4_BLOCK);
        self.compressor.compress(Codec::Lz4, &sample, &mut compressed)?;
        Ok(compressed.len() > LZ4_BLOCK / 10 * 9)
    }
}

/// The records, behind room for the header.
fn encode_records(items: &[Item], outputs: &[Outputs]) -> Vec<u8> {
    let size: usize = items.iter().map(|item| item.batch_bytes()).sum();
    let mut records = Vec::with_capacity(HEADER_SIZE + size);
    records.resize(HEADER_SIZE, 0);
    let out = &mut records;
    let base_timestamp = items[0].timestamp;
    for (item, offset_delta) in items.iter().zip(0..) {
        let (body, time_delta) = (item.body(outputs), item.timestamp.wrapping_sub(base_timestamp));
        let length = 1 + varint::size(time_delta) + varint::size(offset_delta) + body.len();
        varint::put(out, length as i64);
        // A record has no attributes.
        out.push(0);
        varint::put(out, time_delta);
        varint::put(out, offset_delta);
        out.extend_from_slice(body);
    }
    records
}

/// Fills in the start of `bytes`, which has the records behind it.
fn put_header(
    bytes: &mut [u8],
    batch: &Batch,
    attributes: u16,
    producer: Option<ProducerId>,
) -> io::Result<()> {
    let length = i32::try_from(bytes.len() - LENGTH_END).map_err(io::Error::other)?;
    let (count, base_timestamp) = (batch.items.len() as i32, batch.items[0].timestamp);
    let mut header = &mut bytes[..HEADER_SIZE];
    // The broker sets the base offset and the leader epoch.
    header.put_i64(0);
    header.put_i32(length);
    header.put_i32(NO_EPOCH);
    // The format, and room for the checksum.
    header.put_u8(2);
    header.put_u32(0);
    header.put_u16(attributes);
    header.put_i32(count - 1);
    header.put_i64(base_timestamp);
    header.put_i64(batch.items.iter().fold(base_timestamp, |most, it| most.max(it.timestamp)));
    header.put_i64(producer.map_or(-1, |it| it.id));
    header.put_i16(producer.map_or(-1, |it| it.epoch));
    header.put_i32(producer.map_or(-1, |_| batch.sequence));
    header.put_i32(count);
    let crc = crc_fast::crc32_iscsi(&bytes[CHECKED_FROM..]);
    bytes[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
    Ok(())
}
