//! Any bytes as a partition's batches or messages: no panic, bounded memory, and offsets that rise.

#![no_main]

use libfuzzer_sys::fuzz_target;
use lowmark_core::{Attempt, Position, Room, TopicPartition};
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

/// The same for a message in format 0 or 1, whose value is the bytes.
fn wrap(value: &[u8], magic: u8, attributes: u8) -> Vec<u8> {
    let timestamp = &[0; 8][..8 * usize::from(magic)];
    let length = (value.len() as u32).to_be_bytes();
    let body = [&[0, 0, 0, 0, magic, attributes], timestamp, &[0xff; 4], &length, value].concat();
    [&300_i64.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), &body].concat()
}

/// Random bytes seldom decompress to messages, so they can be put in a stored block of lz4.
fn lz4(plain: &[u8]) -> Vec<u8> {
    let length = (plain.len() as u32 | 1 << 31).to_le_bytes();
    [b"\x04\x22\x4d\x18\x60\x40\x00", &length[..], plain, &[0; 4]].concat()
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
        for offset in slabs.iter().flat_map(Attempt::all).map(|record| record.offset()) {
            assert!((next..end.offset).contains(&offset));
            next = offset + 1;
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
        1 => read(frame(bytes, mode >> 2), i64::from(*from)),
        2 => read(wrap(bytes, mode >> 7, mode >> 2), i64::from(*from)),
        _ => read(wrap(&lz4(bytes), mode >> 7, mode >> 2 & 8 | 3), i64::from(*from)),
    });
    assert!(used.bytes_max < MOST_MEMORY, "{used:?}");
});
