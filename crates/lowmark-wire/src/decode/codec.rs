//! Opens compressed batches, up to a limit on their size.
//!
//! Each codec writes straight into one buffer, and starts again if that is too small. Streaming
//! would copy every byte through a window, and need new buffers for each batch.

use std::io::Read;
use std::sync::Arc;

use flate2::{Decompress, FlushDecompress, Status};
use zstd_safe::DCtx;

use super::spares::SpareBuffers;

/// The start of the framing that Java's snappy library (xerial) writes. Two versions follow it.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_SIZE: usize = 16;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";
const LARGEST_SPARE: usize = 512 << 10;

/// A batch's records, decompressed.
#[derive(Debug)]
pub(super) struct Opened {
    buffer: Vec<u8>,
    length: usize,
}

impl Opened {
    pub(super) fn records(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    pub(super) fn memory(&self) -> usize {
        self.buffer.capacity()
    }

    pub(super) fn shrink(&mut self) {
        self.buffer.truncate(self.length);
        self.buffer.shrink_to_fit();
    }
}

/// The settings and working memory for one read at a time.
pub struct Decoder {
    check_crcs: bool,
    /// The most bytes that a batch may open to.
    limit: usize,
    zstd: Option<DCtx<'static>>,
    /// The buffer of a batch that has been read. Its bytes need not be zeroed again.
    spare: Vec<u8>,
    /// The last batch's opened size over its compressed size, which predicts the next one's.
    ratio: f64,
    /// Where the buffers of segments go once they are read.
    segments: Option<Arc<SpareBuffers>>,
}

enum Error {
    /// The output does not fit.
    TooLarge,
    Invalid(String),
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Decoder {
    /// A decoder that refuses a batch that opens to more than `limit` bytes.
    pub fn new(check_crcs: bool, limit: usize) -> Self {
        Self { check_crcs, limit, zstd: None, spare: Vec::new(), ratio: 4.0, segments: None }
    }

    /// Makes it give the buffers of segments back.
    pub fn recycling(self, segments: Arc<SpareBuffers>) -> Self {
        Self { segments: Some(segments), ..self }
    }

    pub(super) fn recycle_segment(&self, bytes: Vec<u8>) {
        if let Some(spares) = &self.segments {
            spares.give_back(bytes);
        }
    }

    pub(super) fn checks_crcs(&self) -> bool {
        self.check_crcs
    }

    pub(super) fn recycle(&mut self, opened: Opened) {
        if opened.memory() <= LARGEST_SPARE {
            self.spare = opened.buffer;
        }
    }

    /// Decompresses a batch's records. Returns `None` if they take more than `most` bytes.
    pub(super) fn open(
        &mut self,
        codec: u16,
        input: &[u8],
        most: usize,
    ) -> Result<Option<Opened>, String> {
        let (name, declared) = match codec {
            1 => ("gzip", input.last_chunk().map(|size| u32::from_le_bytes(*size) as usize)),
            2 => ("snappy", snappy_size(input).ok()),
            3 => ("lz4", None),
            4 => ("zstd", zstd_size(input)),
            _ => return Err(format!("it has the unknown compression codec {codec}")),
        };
        let limit = most.min(self.limit);
        let predicted = ((input.len() as f64 * self.ratio * 1.25) as usize).clamp(64, 4 << 20);
        let mut size = declared.unwrap_or(predicted).max(self.spare.len()).min(limit);
        loop {
            let mut buffer = std::mem::take(&mut self.spare);
            if buffer.len() < size {
                drop(buffer);
                // The pages of a large buffer become resident only when they are written.
                buffer = vec![0; size];
            }
            let output = &mut buffer[..size];
            let result = match codec {
                1 => gzip(input, output),
                2 => snappy(input, output),
                3 => lz4(input, output),
                _ => zstd(self.zstd.get_or_insert_with(DCtx::create), input, output),
            };
            match result {
                Ok(length) => {
                    self.ratio = (length as f64 / input.len().max(1) as f64).min(64.0);
                    return Ok(Some(Opened { buffer, length }));
                }
                Err(Error::Invalid(why)) => {
                    return Err(format!("its {name} data is invalid: {why}"));
                }
                Err(Error::TooLarge) if size < limit => {
                    size = size.saturating_mul(4).max(4096).min(limit);
                }
                Err(Error::TooLarge) if limit < self.limit => return Ok(None),
                Err(Error::TooLarge) => {
                    return Err(format!(
                        "its {name} data opens to more than the limit of {limit} bytes; \
                         raise receive.message.max.bytes"
                    ));
                }
            }
        }
    }
}

fn cut_off() -> Error {
    Error::Invalid("it is cut off".into())
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Error> {
    input.split_off(..length).ok_or_else(cut_off)
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Error> {
    Ok(take(input, N)?.try_into()?)
}

/// A stream may have several members, one after the other. Other bytes may follow the last: Java's
/// `GZIPInputStream` stops at them, so a broker stores such a batch.
fn gzip(mut input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    let mut filled = 0;
    loop {
        let mut member = Decompress::new_gzip(15);
        let status = member.decompress(input, &mut output[filled..], FlushDecompress::Finish)?;
        input = &input[member.total_in() as usize..];
        filled += member.total_out() as usize;
        match status {
            Status::StreamEnd if !input.starts_with(GZIP_MAGIC) => return Ok(filled),
            Status::StreamEnd => {}
            _ if filled == output.len() => return Err(Error::TooLarge),
            _ => return Err(cut_off()),
        }
    }
}

fn zstd_size(input: &[u8]) -> Option<usize> {
    zstd_safe::get_frame_content_size(input).ok()??.try_into().ok()
}

fn zstd(context: &mut DCtx<'_>, input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    context.decompress(output, input).map_err(|code| match zstd_safe::get_error_name(code) {
        // Without its experimental API, zstd tells errors apart only by name.
        "Destination buffer is too small" => Error::TooLarge,
        why => Error::Invalid(why.into()),
    })
}

/// Java's client and librdkafka write frames of independent blocks, without checksums. The `lz4`
/// crate's reader allocates 160 KiB or more for each frame, so it gets only the other kinds.
///
/// In message format 0 the checksum of the frame's header is wrong (KIP-57). A broker writes every such
/// frame itself, and it is of the first kind, whose checksum is not looked at.
fn lz4(input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    const INDEPENDENT_BLOCKS: u8 = 0x60;
    const IS_STORED: u32 = 1 << 31;
    let Some(&[INDEPENDENT_BLOCKS, descriptor, _checksum, ref blocks @ ..]) =
        input.strip_prefix(LZ4_MAGIC)
    else {
        return any_lz4(input, output);
    };
    let largest_block = 256 << (2 * (descriptor >> 4 & 7));
    let (mut blocks, mut filled) = (blocks, 0);
    loop {
        let header = u32::from_le_bytes(take_array(&mut blocks)?);
        if header == 0 {
            return Ok(filled);
        }
        let block = take(&mut blocks, (header & !IS_STORED) as usize)?;
        let free = &mut output[filled..];
        if header & IS_STORED != 0 {
            free.get_mut(..block.len()).ok_or(Error::TooLarge)?.copy_from_slice(block);
            filled += block.len();
            continue;
        }
        let most = free.len().min(largest_block);
        filled += match lz4::block::decompress_to_buffer(block, Some(most as i32), free) {
            Ok(length) => length,
            // liblz4 has one error for damage and for a lack of room.
            Err(_) if most < largest_block => return Err(Error::TooLarge),
            Err(error) => return Err(error.into()),
        };
    }
}

fn any_lz4(input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    let (mut decoder, mut filled) = (lz4::Decoder::new(input)?, 0);
    while let length @ 1.. = decoder.read(&mut output[filled..])? {
        filled += length;
    }
    if decoder.read(&mut [0])? > 0 {
        return Err(Error::TooLarge);
    }
    decoder.finish().1.map(|()| filled).map_err(|_| cut_off())
}

fn snappy_size(input: &[u8]) -> Result<usize, Error> {
    sum_snappy_blocks(input, |block, _| Ok(snap::raw::decompress_len(block)?))
}

fn snappy(input: &[u8], output: &mut [u8]) -> Result<usize, Error> {
    sum_snappy_blocks(input, |block, filled| {
        match snap::raw::Decoder::new().decompress(block, &mut output[filled..]) {
            Err(snap::Error::BufferTooSmall { .. }) => Err(Error::TooLarge),
            result => Ok(result?),
        }
    })
}

/// librdkafka writes one raw block, and Java's client writes framed blocks. `size_of` gets each block
/// and the sum so far.
fn sum_snappy_blocks(
    mut input: &[u8],
    mut size_of: impl FnMut(&[u8], usize) -> Result<usize, Error>,
) -> Result<usize, Error> {
    if !input.starts_with(XERIAL_MAGIC) {
        return size_of(input, 0);
    }
    let mut sum = 0_usize;
    while !input.is_empty() {
        // The header comes again where two streams were joined.
        if input.starts_with(XERIAL_MAGIC) {
            take(&mut input, XERIAL_HEADER_SIZE)?;
            continue;
        }
        let length = u32::from_be_bytes(take_array(&mut input)?);
        sum = sum.saturating_add(size_of(take(&mut input, length as usize)?, sum)?);
    }
    Ok(sum)
}
