//! The checkpoint codec.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lowmark_core::{Checkpoint, LaneEntry, Order, Span, TopicId, Unusable};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::helpers::*;

fn checkpoints() -> impl Strategy<Value = Checkpoint> {
    let number = || prop_oneof![4 => 0..3i64, 2 => 0..1000i64, 1 => 0..1i64 << 50];
    let epoch = prop_oneof![6 => Just(3), 1 => Just(-1), 1 => Just(i32::MAX)];
    let order = prop::sample::select(&[Order::Key, Order::Partition, Order::Unordered][..]);
    (number(), order, any::<Option<u128>>(), vec((number(), number(), epoch), 0..40)).prop_map(
        |(offset, order, id, steps)| {
            let mut end = offset;
            let finished = steps.into_iter().map(|(gap, length, epoch)| {
                let start = end + gap;
                end = start + length + 1;
                Span { start, end, epoch }
            });
            let (finished, lanes) = (finished.collect(), Vec::new());
            Checkpoint {
                offset,
                order,
                topic_id: id.map(TopicId),
                finished,
                lanes,
                notes: Default::default(),
            }
        },
    )
}

fn with_lanes() -> impl Strategy<Value = Checkpoint> {
    let lanes = vec((any::<u64>(), 0.0..1.0, 0..1u64 << 40), 1..12);
    (checkpoints(), lanes).prop_map(|(checkpoint, lanes)| {
        let (start, last) = (checkpoint.offset, checkpoint.finished.last());
        let length = last.map_or(0, |last| last.end - start) as f64;
        let entry =
            |(hash, at, records)| LaneEntry { hash, from: start + (at * length) as i64, records };
        let mut lanes = Vec::from_iter(lanes.into_iter().map(entry));
        lanes.sort_by_key(|lane| lane.from);
        Checkpoint { order: Order::Key, lanes, ..checkpoint }.below(i64::MAX)
    })
}

fn in_both_formats() -> impl Strategy<Value = Checkpoint> {
    prop_oneof![checkpoints(), with_lanes()]
}

fn sealed(format: u8, body: &[u8]) -> String {
    let checksum = crc32fast::hash(body) ^ if format == 2 { u32::MAX } else { 0 };
    let bytes = [body, &checksum.to_be_bytes()].concat();
    format!("lowmark{format}:{}", URL_SAFE_NO_PAD.encode(bytes))
}

fn example() -> Checkpoint {
    let finished = vec![span(101, 103), span(110, 111), Span { start: 111, end: 150, epoch: 4 }];
    let topic_id = Some(TopicId(u128::MAX / 3));
    Checkpoint {
        offset: 100,
        order: Order::Key,
        topic_id,
        finished,
        lanes: Vec::new(),
        notes: Default::default(),
    }
}

fn example_with_lanes() -> Checkpoint {
    let lane = |key, from, records| LaneEntry { hash: lowmark_core::hash_key(key), from, records };
    Checkpoint { lanes: vec![lane(b"a", 102, 9), lane(b"", 120, 0)], ..example() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_round_trips_as_printable_text(checkpoint in in_both_formats()) {
        let encoded = checkpoint.encode(4096);
        prop_assert!(!encoded.cut && encoded.text.bytes().all(|byte| byte.is_ascii_graphic()));
        prop_assert_eq!(Checkpoint::decode(encoded.text.as_bytes()), Ok(checkpoint));
    }

    #[test]
    fn a_cut_keeps_the_longest_prefix_that_fits(whole in checkpoints(), limit in 0..200usize) {
        let prefix = |n: usize| Checkpoint { finished: whole.finished[..n].into(), ..whole.clone() };
        let texts = (0..=whole.finished.len()).map(|n| prefix(n).encode(usize::MAX).text);
        let fitting: Vec<_> = texts.take_while(|text| text.len() <= limit).collect();
        let encoded = whole.encode(limit);
        prop_assert_eq!(encoded.cut, fitting.len().max(1) <= whole.finished.len());
        prop_assert_eq!(encoded.text, fitting.last().cloned().unwrap_or_default());
    }

    #[test]
    fn a_cut_keeps_the_entry_of_each_lane_in_what_it_claims(whole in with_lanes(), limit in 0..400usize) {
        let encoded = whole.encode(limit);
        prop_assert!(encoded.text.len() <= limit);
        if let Ok(kept) = Checkpoint::decode(encoded.text.as_bytes()) {
            let end = kept.finished.last().map_or(kept.offset, |last| last.end);
            let needed = Vec::from_iter(whole.lanes.iter().copied().filter(|lane| lane.from < end));
            prop_assert_eq!(encoded.cut, kept != whole);
            prop_assert_eq!(encoded.text.starts_with("lowmark1:"), needed.is_empty());
            prop_assert_eq!((kept.lanes, kept.finished), (needed, whole.below(end).finished));
        }
    }

    #[test]
    fn damage_is_noticed(checkpoint in in_both_formats(), at: prop::sample::Index, byte: u8) {
        let mut text = checkpoint.encode(4096).text.into_bytes();
        let at = at.index(text.len());
        prop_assert!(Checkpoint::decode(&text[..at]).is_err());
        let changed = std::mem::replace(&mut text[at], byte) != byte;
        prop_assert_eq!(Checkpoint::decode(&text).is_err(), changed);
    }

    /// A span is 24 bytes from at least two bits, in a vector that may have just doubled.
    #[test]
    fn a_sealed_lie_neither_panics_nor_takes_memory(
        body in vec(prop_oneof![Just(0), Just(255), any::<u8>()], 0..200),
        format in 1..=2u8,
    ) {
        let text = sealed(format, &body);
        let used = allocation_counter::measure(|| drop(Checkpoint::decode(text.as_bytes())));
        prop_assert!(used.bytes_max as usize <= 220 * text.len());
    }
}

/// What is stored must open in every later release.
#[test]
fn format_1_stays_as_it_is() {
    let text = include_str!("fixtures/checkpoint-1.txt").trim_end();
    assert_eq!(example().encode(4096).text, text);
    assert_eq!(Checkpoint::decode(text.as_bytes()), Ok(example()));
}

#[test]
fn format_2_stays_as_it_is() {
    let text = include_str!("fixtures/checkpoint-2.txt").trim_end();
    assert_eq!(example_with_lanes().encode(4096).text, text);
    assert_eq!(Checkpoint::decode(text.as_bytes()), Ok(example_with_lanes()));
}

#[test]
fn the_notes_and_the_hashes_stay_as_they_are() {
    let text = include_str!("fixtures/checkpoint-2-with-notes-in-key-order.txt").trim_end();
    let says_unordered = include_str!("fixtures/checkpoint-2-with-notes.txt").trim_end();
    let lane_name = Some(lowmark_core::hash_key(b"tenant"));
    let checkpoint = Checkpoint {
        offset: 0,
        order: Order::Key,
        topic_id: None,
        finished: vec![Span { start: 1, end: 8, epoch: 0 }],
        lanes: vec![LaneEntry { hash: lowmark_core::hash_key(b"1"), from: 0, records: 2 }],
        notes: lowmark_core::Notes {
            has_store: true,
            first_partitions: 12,
            lane_name,
            ..Default::default()
        },
    };
    assert_eq!(checkpoint.encode(4096).text, text);
    assert_eq!(Checkpoint::decode(text.as_bytes()).as_ref(), Ok(&checkpoint));
    assert_eq!(Checkpoint::decode(says_unordered.as_bytes()), Ok(checkpoint));
}

/// A reader that knows no notes stops before them, so they only follow what it reads.
#[test]
fn notes_come_after_all_else() {
    let notes = lowmark_core::Notes { has_store: true, first_partitions: 12, ..Default::default() };
    for plain in [example(), example_with_lanes()] {
        let noted = Checkpoint { notes, ..plain.clone() };
        let [without, with] = [&plain, &noted].map(|checkpoint| checkpoint.encode(4096).text);
        assert!(with.len() > without.len() && with.starts_with(&without[..without.len() - 8]));
        assert_eq!(Checkpoint::decode(with.as_bytes()), Ok(noted));
    }
}

#[test]
fn each_note_comes_back_alone_and_with_the_others() {
    let topics = lowmark_core::TopicSet { subscription: u32::MAX, topics: 5 };
    for (plain, bits) in
        [example(), example_with_lanes()].iter().flat_map(|it| (0..64).map(move |bits| (it, bits)))
    {
        let has = |bit: u8| bits & 1 << bit != 0;
        let notes = lowmark_core::Notes {
            has_store: has(0),
            lane_name: has(1).then_some(7),
            has_all_lanes: has(2),
            cluster: has(3).then_some(0),
            first_topics: has(4).then_some(topics),
            has_sure_entries: has(5),
            first_partitions: 0,
        };
        let noted = Checkpoint { notes, ..plain.clone() };
        let text = noted.encode(4096).text;
        assert!(!noted.encode(text.len()).cut && noted.encode(text.len() - 1).cut);
        assert_eq!(Checkpoint::decode(text.as_bytes()), Ok(noted));
    }
}

/// Read as format 1, its spans would claim the records of its lanes.
#[test]
fn format_2_cannot_pass_for_format_1() {
    let text = example_with_lanes().encode(4096).text.replace("lowmark2:", "lowmark1:");
    assert_eq!(Checkpoint::decode(text.as_bytes()), Err(Unusable::Damaged));
}

#[test]
fn lane_entries_are_read_only_under_key_order() {
    let text = Checkpoint { order: Order::Partition, ..example_with_lanes() }.encode(4096).text;
    assert_eq!(Checkpoint::decode(text.as_bytes()), Err(Unusable::Damaged));
}

#[test]
fn what_is_not_ours_is_told_apart() {
    let why = |metadata: &[u8]| Checkpoint::decode(metadata).unwrap_err();
    for foreign in [&b"hello"[..], b"", b"lowmark", b"lowmarks", b"\xff\xfe"] {
        assert_eq!(why(foreign), Unusable::Foreign);
    }
    assert_eq!(why(b"lowmark3:AAAA"), Unusable::UnknownVersion);
    // An order without a name, a number of 64 digits, and a count of 2^32 spans with none there.
    let long = [&[0; 8][..], &[0x1f], &[0xff; 9]].concat();
    for body in [&[0xdf][..], &long, &[0x10, 0, 0, 0, 0x08, 0, 0, 0, 0x0c]] {
        assert_eq!(why(sealed(1, body).as_bytes()), Unusable::Damaged);
    }
}

#[test]
fn it_is_trusted_only_where_it_was_made() {
    assert_eq!(example().check(100, Order::Key, None, 150), Ok(()));
    assert_eq!(example().check(100, Order::Unordered, None, 151), Ok(()));
    assert_eq!(example().check(99, Order::Key, None, 150), Err(Unusable::OtherOffset));
    assert_eq!(example().check(100, Order::Partition, None, 150), Err(Unusable::LooserOrder));
    assert_eq!(example().check(100, Order::Key, None, 149), Err(Unusable::BeyondEnd));
    let plain = Checkpoint { finished: Vec::new(), ..example() };
    assert_eq!(plain.check(100, Order::Partition, None, 100), Ok(()));
}

#[test]
fn one_without_spans_is_never_cut() {
    assert!(!Checkpoint { finished: Vec::new(), ..example() }.encode(0).cut);
}

fn named(checkpoint: Checkpoint) -> Checkpoint {
    Checkpoint {
        notes: lowmark_core::Notes { lane_name: Some(7), ..checkpoint.notes },
        ..checkpoint
    }
}

#[test]
fn spans_are_trusted_only_under_the_same_lanes() {
    for checkpoint in [named(example()), named(example_with_lanes())] {
        assert_eq!(
            Checkpoint::decode(checkpoint.encode(4096).text.as_bytes()).as_ref(),
            Ok(&checkpoint)
        );
        let check = |name| checkpoint.check(checkpoint.offset, Order::Key, name, i64::MAX);
        let other = Err(Unusable::OtherLanes);
        assert_eq!([Some(7), Some(8), None].map(check), [Ok(()), other, other]);
    }
    assert_eq!(example().check(100, Order::Key, Some(7), 150), Err(Unusable::OtherLanes));
    let in_sequence = Checkpoint { order: Order::Partition, ..example() };
    assert_eq!(in_sequence.check(100, Order::Key, Some(7), 150), Ok(()));
}

#[test]
fn the_default_limit_holds_200_stuck_keys() {
    let (offset, records) = (1_000_000_000, 100_000);
    let lane = |n: i64| LaneEntry { hash: n as u64, from: offset + 100 * n, records };
    let (finished, lanes) =
        (vec![span(offset + 1, offset + 100_000_000)], (0..200).map(lane).collect());
    assert!(!Checkpoint { offset, finished, lanes, ..example() }.encode(4096).cut);
}
