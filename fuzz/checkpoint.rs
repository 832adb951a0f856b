//! Anyone who may commit for a group can write its metadata, so the decoder must bear any bytes.

#![no_main]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lowmark_core::Checkpoint;

/// A span is 24 bytes from at least two bits, in a vector that may have just doubled.
const BYTES_PER_INPUT_BYTE: u64 = 220;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A fuzzer would not guess the checksum, so each input is also tried with the right one.
    let body = [bytes, &crc32fast::hash(bytes).to_be_bytes()].concat();
    let sealed = format!("lowmark1:{}", URL_SAFE_NO_PAD.encode(body));
    for metadata in [bytes, sealed.as_bytes()] {
        let mut decoded = None;
        let used = allocation_counter::measure(|| decoded = Checkpoint::decode(metadata).ok());
        assert!(used.bytes_max <= BYTES_PER_INPUT_BYTE * metadata.len() as u64);
        if let Some(checkpoint) = decoded {
            assert!(checkpoint.finished.iter().all(|span| span.start < span.end));
            let text = checkpoint.encode(usize::MAX).text;
            assert_eq!(Checkpoint::decode(text.as_bytes()), Ok(checkpoint));
        }
    }
});
