//! Batches of every codec: whole, damaged and too large.

use lowmark_core::{Attempt, Position, Room, TopicPartition};
use lowmark_wire::decode::{Decoder, Reader, Segment, Stop};

use crate::batches::{Batch, CODECS, Record, messages, records};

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
) -> (Vec<Record>, Stop, Option<String>) {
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
fn zeros_after_a_gzip_stream_are_left_alone() {
    for padding in [1, 3, 4, 500] {
        let batch = Batch { padding, ..batch(0, 400, CODECS[1]) };
        assert_eq!(read(batch.encode(), 0, 1 << 20, ROOM), (batch.records, Stop::Drained, None));
    }
}

#[test]
fn records_whose_offsets_do_not_rise_each_get_one_of_their_own() {
    let one = Room { records: 1, bytes: 0, empty: true };
    for offsets in [[10, 10, 10, 10], [10, 11, 11, 13], [13, 12, 11, 10], [10, 99, 5, 13]] {
        let record =
            |n: usize| Record { offset: offsets[n], key: Some(vec![n as u8]), ..Record::default() };
        let batch =
            Batch { base: 10, last: 13, records: (0..4).map(record).collect(), ..Batch::default() };
        for (from, room) in [(0, ROOM), (10, one), (12, ROOM)] {
            let numbered =
                (10..).zip(batch.records.clone()).map(|(offset, it)| Record { offset, ..it });
            let expected = Vec::from_iter(numbered.filter(|record| record.offset >= from));
            assert_eq!(read(batch.encode(), from, 1 << 20, room), (expected, Stop::Drained, None));
        }
    }
}

#[test]
fn a_batch_with_more_records_than_offsets_is_not_read() {
    let batch = Batch { last: 1, records: vec![Record::default(); 3], ..Batch::default() };
    let (found, stop, _) = read(batch.encode(), 0, 1 << 20, ROOM);
    assert!(found.is_empty() && matches!(stop, Stop::Unreadable(_)), "{found:?}, {stop:?}");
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

/// The old formats have no headers.
fn old_records(base: i64, count: i64) -> Vec<Record> {
    let records = batch(base, count, CODECS[0]).records.into_iter();
    records.map(|record| Record { headers: Vec::new(), ..record }).collect()
}

#[test]
fn a_log_of_all_three_formats_gives_its_records_from_any_offset_in_any_room() {
    let small = Room { records: 7, bytes: 2000, empty: true };
    for codec in CODECS.into_iter().filter(|codec| codec.0 != 4) {
        let (oldest, old, new) = (old_records(0, 50), old_records(100, 50), batch(200, 5, codec));
        let bytes =
            [messages(0, codec, false, &oldest), messages(1, codec, false, &old), new.encode()];
        let all = [oldest, old, new.records].concat();
        for (from, room) in [(0, ROOM), (0, small), (51, small), (98, ROOM), (151, small)] {
            let expected = Vec::from_iter(all.iter().filter(|it| it.offset >= from).cloned());
            let found = read(bytes.concat(), from, 1 << 20, room);
            assert_eq!(found, (expected, Stop::Drained, None), "{codec:?} from {from}");
        }
    }
}

#[test]
fn a_message_has_no_timestamp_or_its_own_or_its_wrappers() {
    for (magic, is_stamped, expected) in
        [(0, false, [-1; 2]), (1, false, [1010, 1012]), (1, true, [5; 2])]
    {
        let bytes = messages(magic, CODECS[1], is_stamped, &old_records(10, 2));
        let mut reader = Reader::new(TopicPartition::new("t", 0), Position::at(0));
        reader.push(Segment::scan(bytes, Vec::new(), 0).batches.unwrap().0);
        let (slabs, _) = reader.read(&mut Decoder::new(true, 1 << 20), ROOM, usize::MAX);
        assert_eq!(
            Vec::from_iter(Attempt::all(&slabs[0]).map(|it| it.record().timestamp)),
            expected
        );
    }
}

/// The checksum leaves out the offset and the length, which are the first 12 bytes.
#[test]
fn a_message_that_is_cut_off_waits_and_a_damaged_one_ends_the_reading() {
    for (magic, codec) in [(0, CODECS[0]), (0, CODECS[3]), (1, CODECS[0]), (1, CODECS[1])] {
        let sets = [old_records(10, 3), old_records(20, 1), old_records(30, 3)];
        let [before, middle, after] = sets.each_ref().map(|set| messages(magic, codec, false, set));
        for at in 0..middle.len() {
            let cut_off = read([&before, &middle[..at]].concat(), 0, 1 << 20, ROOM);
            assert_eq!(cut_off, (sets[0].clone(), Stop::Drained, None), "{codec:?} at {at}");
        }
        for at in 12..middle.len() {
            let mut damaged = middle.clone();
            damaged[at] ^= 0x55;
            let (found, stop, defect) =
                read([&before[..], &damaged, &after].concat(), 0, 1 << 20, ROOM);
            assert_eq!(found, sets[0], "{codec:?} at {at}");
            assert!(matches!(stop, Stop::Unreadable(_)) || defect.is_some(), "{codec:?} at {at}");
        }
    }
}
