//! What a dead letter holds.

use lowmark_core::{Attempt, OutputRecord, encode_header};

/// `lowmark dead-letters replay --to` adds this header, with that topic's name.
const REPLAYED_TO: &str = "lowmark.replayed.to";

/// The record for `topic`, with the headers that say where it came from and why.
pub(super) fn letter(topic: &str, group: &str, attempt: &Attempt, error: &str) -> OutputRecord {
    let record = attempt.record();
    let added = [
        ("lowmark.origin.topic", attempt.partition().topic().to_owned()),
        ("lowmark.origin.partition", attempt.partition().partition().to_string()),
        ("lowmark.origin.offset", record.offset.to_string()),
        ("lowmark.origin.timestamp", record.timestamp.to_string()),
        ("lowmark.group", group.to_owned()),
        ("lowmark.attempts", attempt.number().to_string()),
        ("lowmark.error", error.to_owned()),
    ];
    // A letter that has failed before keeps its first origin, and loses its other old headers.
    let keeps_origin = has_own_origin(attempt);
    let own = added.each_ref().map(|(name, _)| name.as_bytes());
    let (mut headers, mut added) = (Vec::new(), added.map(Some));
    for (name, value) in record.headers {
        let is_origin = |(new, _): &mut (&str, _)| {
            keeps_origin && new.as_bytes() == name && new.contains(".origin.")
        };
        let is_lowmarks = own.contains(&name) || name == REPLAYED_TO.as_bytes();
        if !is_lowmarks || added.iter_mut().any(|new| new.take_if(is_origin).is_some()) {
            encode_header(&mut headers, name, value);
        }
    }
    for (name, value) in added.into_iter().flatten() {
        encode_header(&mut headers, name.as_bytes(), Some(value.as_bytes()));
    }
    let (key, payload) = (record.key.map(Box::from), record.payload.map(Box::from));
    OutputRecord { topic: topic.into(), key, payload, headers, ..OutputRecord::default() }
}

/// Whether a record's origin headers are about itself: it is a letter, or it is where a replay put it.
/// Any other record has them because a service has copied a replayed record's headers to its output.
fn has_own_origin(attempt: &Attempt) -> bool {
    let first = |name: &str| {
        attempt.record().headers.find(|it| it.0 == name.as_bytes()).and_then(|it| it.1)
    };
    let is = |name, value: &str| first(name) == Some(value.as_bytes());
    let (topic, partition) = (attempt.partition().topic(), attempt.partition().partition());
    first("lowmark.error").is_some()
        || is(REPLAYED_TO, topic)
        || is("lowmark.origin.topic", topic)
            && is("lowmark.origin.partition", &partition.to_string())
}
