//! Records in slabs, the failure policy, and names.

use lowmark_core::*;

use crate::helpers::*;

#[test]
fn a_record_comes_out_as_it_went_in() {
    let given: [(&[u8], Option<&[u8]>); 3] = [(b"a", None), (b"", Some(b"")), (b"a", Some(b"xy"))];
    let mut headers = Vec::new();
    given.iter().for_each(|&(name, value)| encode_header(&mut headers, name, value));
    let fields: [Option<&[u8]>; 3] = [None, Some(b""), Some(b"key")];
    let mut slab = SlabBuilder::new(0, 0);
    for (offset, (key, payload)) in (5..).zip(fields.into_iter().zip(fields.into_iter().rev())) {
        slab.push(RawRecord { offset, timestamp: 9, key, payload, headers: RawHeaders(&headers) });
    }
    let slab = slab.build(name(4), 0);
    for index in 0..3 {
        let attempt = Attempt::new(slab.clone(), index as u8, 7);
        let record = attempt.record();
        assert_eq!((attempt.partition(), attempt.number()), (&name(4), 7));
        assert_eq!((record.offset, record.timestamp), (5 + index as i64, 9));
        assert_eq!((record.key, record.payload), (fields[index], fields[2 - index]));
        assert_eq!(Vec::from_iter(record.headers), given);
        assert_eq!(record.size(), headers.len() + [3, 0, 3][index]);
    }
}

#[test]
fn the_footprint_is_the_documented_one() {
    assert_eq!((Slab::footprint(3, 50), Slab::MAX_BYTES), (320 + 3 * 112 + 50, 16_384));
}

#[test]
fn a_cancellation_reaches_the_clones_of_one_attempt() {
    let slab = slab(0, 0, None, 0..2);
    let mut first = Attempt::new(slab.clone(), 0, 1);
    let (clone, neighbour) = (first.clone(), Attempt::new(slab.clone(), 1, 1));
    first.cancel_clones();
    let attempts = [&first, &clone, &neighbour, &Attempt::new(slab, 0, 2)];
    assert_eq!(attempts.map(Attempt::is_cancelled), [false, true, false, false]);
    assert!(!clone.is_aborted());
}

#[test]
fn names_and_resets_read_well() {
    let partition = TopicPartition::new("a\nb", 3);
    assert_eq!((partition.topic(), partition.partition()), ("a\nb", 3));
    assert_eq!(partition.to_string(), r"a\nb[3]");
    let expired = Reset::Expired { from: 3, to: 10 }.to_string();
    assert_eq!(expired, "offsets 3 to 9 were deleted before they were read");
}
