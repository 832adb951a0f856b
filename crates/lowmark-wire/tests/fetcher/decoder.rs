//! Batches of every codec: whole, damaged and too large.

use lowmark_core::{Position, Room, TopicPartition};
use lowmark_wire::decode::{Decoder, Defect, Reader, Segment, Stop};

use crate::batches::{Batch, CODECS, Record, records};

const ROOM: Room = Room { records: usize::MAX, bytes: usize::MAX, empty: true };

/// Records at the even offsets from `base` on, as compaction leaves them.
fn batch(base: i64, count: i64, codec: (u16, bool)) -> Batch {
    let record = |n: i64| Record {
        offset: base + 2 * n,
        key: [None, Some(vec![]), Some(vec![n as u8; 9])][n as usize % 3].clone(),
        value: (n % 4 != 1).then(|| vec![n as u8; n as usize * 7 % 300]),
        headers: vec![(b"same".into(), (n % 2 == 0).then(|| vec![0xff])); n as usize % 3],
    };
    let records = (0..count).map(record).collect();
    Batch { base, last: base + 2 * count - 1, codec, records, ..Batch::default() }
}

/// The records from an offset on, and what ends them.
fn read(
    bytes: Vec<u8>,
    from: i64,
    limit: usize,
    room: Room,
) -> (Vec<Record>, Stop, Option<Defect>) {
    let scan = Segment::scan(bytes, Vec::new(), from);
    let mut reader = Reader::new(TopicPartition::new("t", 0), Position::at(from));
    scan.batches.into_iter().for_each(|(segment, _)| reader.push(segment));
    let (mut decoder, mut all) = (Decoder::new(true, limit), Vec::new());
    loop {
        let (slabs, stop) = reader.read(&mut decoder, room, usize::MAX);
        all.extend(slabs.iter().flat_map(records));
        match stop {
            Stop::Full | Stop::NeedsRoom(_) => reader.close_batch(),
            stop => return (all, stop, scan.defect),
        }
    }
}

#[test]
fn every_codec_gives_the_same_records_from_any_offset_in_any_room() {
    let small = Room { records: 50, bytes: 9000, empty: true };
    for codec in CODECS {
        let batches = [batch(0, 400, codec), batch(1000, 3, codec)];
        let bytes = batches.iter().flat_map(Batch::encode).collect::<Vec<_>>();
        for (from, room) in [(0, ROOM), (0, small), (401, small), (799, ROOM), (1004, ROOM)] {
            let all = batches.iter().flat_map(|batch| batch.records.clone());
            let expected = Vec::from_iter(all.filter(|record| record.offset >= from));
            let found = read(bytes.clone(), from, 1 << 20, room);
            assert_eq!(found, (expected, Stop::Drained, None), "{codec:?} from {from}");
        }
    }
}

/// The first record does not compress, and the second does far better than the decoder expects.
#[test]
fn a_batch_of_many_blocks_is_read_if_it_just_fits_the_limit() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise = Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(150_000));
    let record = |offset, value| Record { offset, value: Some(value), ..Record::default() };
    let records = vec![record(0, noise), record(1, vec![0; 2_000_000])];
    let plain = Batch { last: 1, records, ..Batch::default() };
    let size = plain.encode().len() - 61;
    for &codec in &CODECS[1..] {
        let bytes = Batch { codec, ..plain.clone() }.encode();
        assert!(read(bytes.clone(), 0, size, ROOM).0 == plain.records, "{codec:?}");
        assert!(matches!(read(bytes, 0, size - 1, ROOM).1, Stop::Unreadable(_)), "{codec:?}");
    }
}

#[test]
fn a_batch_that_is_cut_off_is_left_for_the_next_fetch() {
    let (first, second) = (batch(0, 3, CODECS[0]), batch(6, 3, CODECS[0]).encode());
    for length in 0..second.len() {
        let bytes = [&first.encode()[..], &second[..length]].concat();
        let scan = Segment::scan(bytes, Vec::new(), 0);
        assert_eq!((scan.batches.unwrap().1.offset, scan.defect), (6, None));
        assert_eq!(scan.cut_off, (length >= 12).then_some(second.len()));
    }
}

/// The checksum leaves out the first 21 bytes: the base offset, the length, the epoch and itself.
#[test]
fn no_record_follows_a_damaged_batch() {
    for codec in CODECS {
        let batches = [0, 10, 20].map(|base| batch(base, 5, codec));
        let [before, middle, after] = batches.each_ref().map(Batch::encode);
        for at in 16..middle.len() {
            let mut damaged = middle.clone();
            damaged[at] ^= 0x55;
            let (found, stop, defect) =
                read([&before[..], &damaged, &after].concat(), 0, 1 << 20, ROOM);
            assert_eq!(found, batches[0].records, "{codec:?} at {at}");
            assert!(matches!(stop, Stop::Unreadable(_)) || defect.is_some(), "{codec:?} at {at}");
        }
    }
}

#[test]
fn a_batch_that_opens_past_the_limit_is_refused_within_that_limit() {
    const LIMIT: usize = 1 << 20;
    for codec in &CODECS[1..] {
        let record = Record { value: Some(vec![0; 12 << 20]), ..Record::default() };
        let bytes = Batch { codec: *codec, records: vec![record], ..Batch::default() }.encode();
        let used = allocation_counter::measure(|| {
            let (found, stop, _) = read(bytes, 0, LIMIT, ROOM);
            let names_limit =
                |why: &str| why.contains("1048576 bytes; raise receive.message.max.bytes");
            assert!(found.is_empty() && matches!(&stop, Stop::Unreadable(why) if names_limit(why)));
        });
        assert!(used.bytes_max < 2 * LIMIT as u64, "{codec:?}: {used:?}");
    }
}

#[test]
fn an_old_message_format_is_told_from_damage() {
    let mut message = vec![0; 40];
    (message[11], message[16]) = (28, 1);
    assert_eq!(Segment::scan(message, Vec::new(), 0).defect, Some(Defect::OldFormat(1)));
}
