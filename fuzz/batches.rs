//! Any bytes as a partition's batches, and as a Fetch reply: no panic, bounded memory, and offsets
//! that rise.

#![no_main]

use libfuzzer_sys::fuzz_target;
use lowmark_core::{Position, Room, TopicPartition};
use lowmark_wire::decode::{AbortedTransaction, Decoder, Reader, Segment, Stop};

const LIMIT: usize = 1 << 20;
/// The C libraries of lz4 and zstd allocate by themselves, which libFuzzer's own limit covers.
const MOST_MEMORY: u64 = 8 << 20;

/// Random bytes seldom have the right length and magic, so the first batch can be given them.
fn frame(bytes: &[u8], codec: u8) -> Vec<u8> {
    let (count, records) = bytes.split_first().unwrap_or((&0, &[]));
    let mut batch = [&[0; 61], records].concat();
    batch[8..12].copy_from_slice(&(49 + records.len() as u32).to_be_bytes());
    (batch[16], batch[22], batch[26], batch[60]) = (2, codec, 255, *count);
    batch
}

fn read(batches: Vec<u8>, from: i64) {
    let aborted = vec![AbortedTransaction { first_offset: 1, producer_id: 0 }];
    let Some((segment, end)) = Segment::scan(batches, aborted, from).batches else { return };
    let mut reader = Reader::new(TopicPartition::new("t", 0), Position::at(from));
    reader.push(segment);
    // With the checksum on, hardly any input would reach the records.
    let (mut decoder, mut next) = (Decoder::new(false, LIMIT), from);
    loop {
        let room = Room { records: 100, bytes: 1 << 16, empty: true };
        let (slabs, stop) = reader.read(&mut decoder, room, usize::MAX);
        for offsets in slabs.iter().map(|slab| slab.offsets()) {
            assert!(next <= offsets.start && offsets.end <= end.offset);
            next = offsets.end;
        }
        match stop {
            Stop::Full | Stop::NeedsRoom(_) => assert!(!slabs.is_empty()),
            Stop::Drained => return assert_eq!(reader.position().offset, end.offset),
            Stop::Unreadable(_) => {
                let (slabs, again) = reader.read(&mut decoder, room, usize::MAX);
                return assert!(slabs.is_empty() && matches!(again, Stop::Unreadable(_)));
            }
            Stop::NeedsOpening => unreachable!("it may open any batch"),
        }
    }
}

fuzz_target!(|input: &[u8]| {
    let [mode, from, bytes @ ..] = input else { return };
    let used = allocation_counter::measure(|| match mode % 4 {
        0 => read(bytes.to_vec(), i64::from(*from)),
        1 | 2 => read(frame(bytes, mode >> 2), i64::from(*from)),
        _ => {
            let (version, names) = (12 + i16::from(from % 2), [(0, "t".to_owned())]);
            let names = names.into_iter().collect();
            drop(lowmark_wire::decode_fetch_reply(bytes, version, &names, true));
        }
    });
    assert!(used.bytes_max < MOST_MEMORY, "{used:?}");
});
