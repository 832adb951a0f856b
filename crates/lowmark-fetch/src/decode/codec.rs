//! Opens compressed batches, up to a limit on their size.

use std::io::Read;

use flate2::bufread::MultiGzDecoder;
use zstd_safe::DCtx;

/// The start of the framing that Java's snappy library (xerial) writes. Two versions follow it.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_SIZE: usize = 16;
const LARGEST_SPARE: usize = 512 << 10;

/// The settings and working memory for one read at a time.
pub struct Decoder {
    pub(super) check_crcs: bool,
    /// The most bytes that a batch may open to.
    pub(super) limit: usize,
    /// The headers of the record being copied.
    pub(super) headers: Vec<u8>,
    zstd: Option<DCtx<'static>>,
    /// The buffer of a batch that has been read. Its bytes need not be zeroed again.
    spare: Vec<u8>,
    /// The last batch's opened size over its compressed size, which predicts the next one's.
    ratio: f64,
}

enum Error {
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
        Self { check_crcs, limit, headers: Vec::new(), zstd: None, spare: Vec::new(), ratio: 4.0 }
    }

    pub(super) fn recycle(&mut self, opened: Option<Vec<u8>>) {
        self.spare = opened.filter(|it| it.capacity() <= LARGEST_SPARE).unwrap_or_default();
    }

    /// A buffer with one byte more than expected, so that a read can find the end.
    fn buffer(&mut self, expected: usize) -> Vec<u8> {
        let (mut buffer, expected) = (std::mem::take(&mut self.spare), expected.min(LARGEST_SPARE));
        buffer.reserve_exact((expected + 1).saturating_sub(buffer.len()));
        buffer.resize(expected + 1, 0);
        buffer
    }

    /// Decompresses a batch's records. Returns `None` if they take more than `most` bytes.
    pub(super) fn open(
        &mut self,
        codec: u16,
        input: &[u8],
        most: usize,
    ) -> Result<Option<Vec<u8>>, String> {
        let limit = most.min(self.limit);
        let expected = ((input.len() as f64 * self.ratio * 1.125) as usize + 64).min(limit);
        let (name, opened) = match codec {
            1 => ("gzip", drain(MultiGzDecoder::new(input), self.buffer(expected), limit)),
            2 => ("snappy", snappy(input, limit)),
            3 => ("lz4", lz4(input, self.buffer(expected), limit)),
            4 => ("zstd", self.zstd(input, expected, limit)),
            _ => return Err(format!("it has the unknown compression codec {codec}")),
        };
        let mut opened = match opened {
            Ok(opened) => opened,
            Err(Error::Invalid(why)) => return Err(format!("its {name} data is invalid: {why}")),
            Err(Error::TooLarge) if limit < self.limit => return Ok(None),
            Err(Error::TooLarge) => {
                return Err(format!(
                    "its {name} data opens to more than the limit of {limit} bytes; \
                     raise receive.message.max.bytes"
                ));
            }
        };
        self.ratio = (opened.len() as f64 / input.len().max(1) as f64).min(64.0);
        if opened.capacity() - opened.len() > opened.len() / 2 || opened.capacity() > most {
            opened.shrink_to_fit();
        }
        Ok(Some(opened))
    }

    /// Decompresses in one call, and starts again if the output does not fit. Streaming would
    /// copy every byte through a window whose size the input chooses.
    fn zstd(&mut self, input: &[u8], expected: usize, limit: usize) -> Result<Vec<u8>, Error> {
        let mut capacity = match zstd_safe::get_frame_content_size(input) {
            Ok(Some(size)) if size > limit as u64 => return Err(Error::TooLarge),
            Ok(Some(size)) => size as usize,
            Ok(None) | Err(_) => expected,
        };
        let context = self.zstd.get_or_insert_with(DCtx::create);
        loop {
            let mut output = Vec::with_capacity(capacity);
            match context.decompress(&mut output, input).map_err(zstd_safe::get_error_name) {
                Ok(_) => return Ok(output),
                // Without its experimental API, zstd tells errors apart only by name.
                Err("Destination buffer is too small") if capacity < limit => {
                    capacity = capacity.saturating_mul(4).max(4096).min(limit);
                }
                Err("Destination buffer is too small") => return Err(Error::TooLarge),
                Err(why) => return Err(Error::Invalid(why.into())),
            }
        }
    }
}

fn lz4(input: &[u8], buffer: Vec<u8>, limit: usize) -> Result<Vec<u8>, Error> {
    let mut decoder = lz4::Decoder::new(input)?;
    let output = drain(&mut decoder, buffer, limit)?;
    decoder.finish().1.map_err(|_| Error::Invalid("the frame is cut off".into()))?;
    Ok(output)
}

/// Reads to the end. Unlike `read_to_end` it allocates no more than `limit`, and it gives the codec
/// the whole buffer, which saves a copy.
fn drain(mut source: impl Read, mut output: Vec<u8>, limit: usize) -> Result<Vec<u8>, Error> {
    let mut filled = 0;
    loop {
        match source.read(&mut output[filled..])? {
            0 => break,
            length => filled += length,
        }
        if filled > limit {
            return Err(Error::TooLarge);
        }
        if filled == output.len() {
            // Only a step at a time is zeroed, so that the rest does not become resident.
            let step = (filled / 2).clamp(4096, 1 << 20).min(limit + 1 - filled);
            if output.capacity() < filled + step {
                output.reserve_exact((filled / 2).max(step).min(limit + 1 - filled));
            }
            output.resize(filled + step, 0);
        }
    }
    output.truncate(filled);
    Ok(output)
}

/// librdkafka writes one raw block, and Java's client writes framed blocks.
fn snappy(input: &[u8], limit: usize) -> Result<Vec<u8>, Error> {
    let mut size = 0_usize;
    for_each_snappy_block(input, |block| {
        size = size.saturating_add(snap::raw::decompress_len(block)?);
        if size > limit { Err(Error::TooLarge) } else { Ok(()) }
    })?;
    let (mut output, mut filled) = (vec![0; size], 0);
    for_each_snappy_block(input, |block| {
        filled += snap::raw::Decoder::new().decompress(block, &mut output[filled..])?;
        Ok(())
    })?;
    Ok(output)
}

fn for_each_snappy_block(
    mut input: &[u8],
    mut visit: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    if !input.starts_with(XERIAL_MAGIC) {
        return visit(input);
    }
    while !input.is_empty() {
        // The header comes again where two streams were joined.
        if input.starts_with(XERIAL_MAGIC) {
            input.read_exact(&mut [0; XERIAL_HEADER_SIZE])?;
            continue;
        }
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let block = input.split_off(..u32::from_be_bytes(length) as usize);
        visit(block.ok_or_else(|| Error::Invalid("a block is cut off".into()))?)?;
    }
    Ok(())
}
