//! A poll's metrics, kept compressed and shared by all scrapes. A scraper that stalls then holds a
//! small page, and not a large one.

use std::io::{self, Read, Write};

use axum::body::Body;
use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;
use flate2::write::{DeflateEncoder, GzEncoder};
use flate2::{Compression, Crc};

const CHUNK_BYTES: u64 = 64 << 10;

/// The start of a gzip stream (RFC 1952), which each scrape ends with a few lines of its own.
pub(super) struct CompressedPage {
    start: Bytes,
    crc: Crc,
}

impl CompressedPage {
    pub(super) fn new(text: &str) -> Self {
        let (mut encoder, mut crc) = (GzEncoder::new(Vec::new(), Compression::fast()), Crc::new());
        crc.update(text.as_bytes());
        // A flush ends the data at a byte's end, without ending the stream.
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.flush()).expect("it is in memory");
        Self { start: Bytes::copy_from_slice(encoder.get_ref()), crc }
    }

    /// The page and then `last_lines`, in gzip.
    pub(super) fn compressed(&self, last_lines: &str) -> Body {
        Body::from_stream(futures::stream::iter(self.parts(last_lines).map(io::Result::Ok)))
    }

    /// The same as text. It is decompressed as the scraper reads it.
    pub(super) fn plain(&self, last_lines: &str) -> Body {
        let [start, end] = self.parts(last_lines);
        let mut text = GzDecoder::new(Buf::chain(start, end).reader());
        let next_chunk = move || {
            let mut chunk = Vec::new();
            let read = text.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk);
            read.map(|bytes| (bytes > 0).then_some(chunk)).transpose()
        };
        Body::from_stream(futures::stream::iter(std::iter::from_fn(next_chunk)))
    }

    fn parts(&self, last_lines: &str) -> [Bytes; 2] {
        let (mut encoder, mut crc) =
            (DeflateEncoder::new(Vec::new(), Compression::fast()), Crc::new());
        crc.combine(&self.crc);
        crc.update(last_lines.as_bytes());
        let end = encoder.write_all(last_lines.as_bytes()).and_then(|()| encoder.finish());
        let mut end = end.expect("it is in memory");
        end.extend([crc.sum(), crc.amount()].map(u32::to_le_bytes).as_flattened());
        [self.start.clone(), end.into()]
    }
}

impl Default for CompressedPage {
    fn default() -> Self {
        Self::new("")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_forms_have_the_page_and_its_last_lines() {
        let long = String::from_iter((0..50_000).map(|n| format!("lag{{partition=\"{n}\"}} 1\n")));
        for text in ["", &long] {
            let (page, expected) = (CompressedPage::new(text), format!("{text}stale 0\n"));
            let read = async |body| axum::body::to_bytes(body, usize::MAX).await.unwrap();
            assert_eq!(read(page.plain("stale 0\n")).await, expected);
            let compressed = read(page.compressed("stale 0\n")).await;
            assert_eq!(io::read_to_string(GzDecoder::new(&compressed[..])).unwrap(), expected);
            assert!(compressed.len() < 50 + text.len() / 5);
        }
    }
}
