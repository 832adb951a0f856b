//! Compresses a batch's records.

use std::io::{self, Write};
use std::ops::RangeInclusive;

use lz4::liblz4::BlockChecksum;
use lz4::{BlockMode, BlockSize, ContentChecksum};
use zstd_safe::CCtx;

/// A compression codec, with its number in a batch's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are Kafka's names")]
pub enum Codec {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    /// The values of `compression.level`, if it has any.
    pub(crate) fn levels(self) -> Option<RangeInclusive<i32>> {
        match self {
            Self::None | Self::Snappy => None,
            Self::Gzip => Some(0..=9),
            Self::Lz4 => Some(0..=12),
            Self::Zstd => Some(1..=22),
        }
    }
}

/// The working memory for one batch at a time.
pub(super) struct Compressor {
    /// `None` for the codec's default.
    level: Option<i32>,
    zstd: Option<CCtx<'static>>,
}

impl Compressor {
    pub(super) fn new(level: Option<i32>) -> Self {
        Self { level, zstd: None }
    }

    /// Appends `input` to `output`, compressed.
    pub(super) fn compress(
        &mut self,
        codec: Codec,
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> io::Result<()> {
        match codec {
            Codec::None => output.write_all(input),
            Codec::Gzip => {
                let level = flate2::Compression::new(self.level.unwrap_or(6) as u32);
                let mut encoder = flate2::write::GzEncoder::new(output, level);
                encoder.write_all(input)?;
                encoder.try_finish()
            }
            // One raw block, as librdkafka writes. Java's client reads that beside its own framing.
            Codec::Snappy => append(output, snap::raw::max_compress_len(input.len()), |room| {
                Ok(snap::raw::Encoder::new().compress(input, room)?)
            }),
            // Kafka's reader takes only independent blocks (`Lz4BlockOutputStream.FLG`).
            Codec::Lz4 => {
                let mut encoder = lz4::EncoderBuilder::new()
                    .level(self.level.unwrap_or(0) as u32)
                    .block_size(BlockSize::Max64KB)
                    .block_mode(BlockMode::Independent)
                    .block_checksum(BlockChecksum::NoBlockChecksum)
                    .checksum(ContentChecksum::NoChecksum)
                    .build(output)?;
                encoder.write_all(input)?;
                encoder.finish().1
            }
            Codec::Zstd => append(output, zstd_safe::compress_bound(input.len()), |room| {
                let context = self.zstd.get_or_insert_with(CCtx::create);
                context
                    .compress(room, input, self.level.unwrap_or(zstd_safe::CLEVEL_DEFAULT))
                    .map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))
            }),
        }
    }
}

/// `fill` gets room for `most` bytes, and returns how many it has written.
fn append(
    output: &mut Vec<u8>,
    most: usize,
    fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> io::Result<()> {
    let start = output.len();
    output.resize(start + most, 0);
    let length = fill(&mut output[start..])?;
    output.truncate(start + length);
    Ok(())
}
