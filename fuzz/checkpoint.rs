//! Anyone who may commit for a group can write its metadata, so the decoder must bear any bytes.

#![no_main]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lowmark_core::Checkpoint;

/// A span is 24 bytes from at least two bits, in a vector that may have just doubled.
const BYTES_PER_INPUT_BYTE: u64 = 220;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A fuzzer would not guess the checksum, so each input is also tried with that of each format.
    let checksum = crc32fast::hash(bytes);
    let [one, two] = [(1, checksum), (2, !checksum)].map(|(format, checksum)| {
        let body = [bytes, &checksum.to_be_bytes()].concat();
        format!("lowmark{format}:{}", URL_SAFE_NO_PAD.encode(body))
    });
    for metadata in [bytes, one.as_bytes(), two.as_bytes()] {
        let mut decoded = None;
        let used = allocation_counter::measure(|| decoded = Checkpoint::decode(metadata).ok());
        assert!(used.bytes_max <= BYTES_PER_INPUT_BYTE * metadata.len() as u64);
        if let Some(checkpoint) = decoded {
            assert!(checkpoint.finished.iter().all(|span| span.start < span.end));
            assert!(checkpoint.finished_offsets(0) <= i64::MAX as u64);
            // A cut never drops an entry that a kept span needs.
            if let Ok(cut) = Checkpoint::decode(checkpoint.encode(bytes.len()).text.as_bytes()) {
                let end = cut.finished.last().map_or(cut.offset, |last| last.end);
                let mut needed = checkpoint.lanes.iter().filter(|lane| lane.from < end);
                assert!(needed.all(|lane| cut.lanes.contains(lane)));
            }
            let text = checkpoint.encode(usize::MAX).text;
            assert_eq!(Checkpoint::decode(text.as_bytes()), Ok(checkpoint));
        }
    }
});
