//! What a dead letter holds.

use lowmark_core::{Attempt, OutputRecord, encode_header};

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
    let own = added.each_ref().map(|(name, _)| name.as_bytes());
    let (mut headers, mut added) = (Vec::new(), added.map(Some));
    for (name, value) in record.headers {
        let is_origin =
            |(new, _): &mut (&str, _)| new.as_bytes() == name && new.contains(".origin.");
        if !own.contains(&name) || added.iter_mut().any(|new| new.take_if(is_origin).is_some()) {
            encode_header(&mut headers, name, value);
        }
    }
    for (name, value) in added.into_iter().flatten() {
        encode_header(&mut headers, name.as_bytes(), Some(value.as_bytes()));
    }
    let (key, payload) = (record.key.map(Box::from), record.payload.map(Box::from));
    OutputRecord { topic: topic.into(), key, payload, headers, ..OutputRecord::default() }
}
