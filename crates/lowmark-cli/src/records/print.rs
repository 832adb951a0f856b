//! A record as text that is safe for a terminal, or as JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use lowmark_core::Attempt;
use serde_json::{Value, json};

use crate::text::{printable, timestamp};

/// How much of a value is printed, unless the user asks for more.
pub(crate) const VALUE_BYTES: usize = 16 << 10;
/// The same for a key, and for a header's name and value.
const FIELD_BYTES: usize = 512;
const MOST_HEADERS: usize = 100;

/// Several lines. A value of over `most_bytes` is cut.
pub(crate) fn describe(attempt: &Attempt, most_bytes: usize) -> String {
    let record = attempt.record();
    let mut lines = vec![
        format!("{} offset {}", attempt.partition(), record.offset),
        format!("time    {}", timestamp(record.timestamp)),
        format!("key     {}", field(record.key, FIELD_BYTES)),
    ];
    let header = |(name, value)| {
        format!("header  {}: {}", field(Some(name), FIELD_BYTES), field(value, 4 * FIELD_BYTES))
    };
    lines.extend(record.headers.take(MOST_HEADERS).map(header));
    let more = record.headers.skip(MOST_HEADERS).count();
    lines.extend((more > 0).then(|| format!("header  ({more} more)")));
    match record.payload.and_then(|value| indented_json(value, most_bytes)) {
        // The lines are indented, so that none can pass for a field of the record.
        Some(json) => {
            let margins = ["value"].into_iter().chain(std::iter::repeat(""));
            lines.extend(
                margins
                    .zip(json.lines())
                    .map(|(margin, line)| format!("{margin:8}{}", printable(line))),
            );
        }
        None => lines.push(format!("value   {}", field(record.payload, most_bytes))),
    }
    lines.join("\n") + "\n"
}

/// One line: text as it is, and other bytes as escapes.
pub(crate) fn field(bytes: Option<&[u8]>, most_bytes: usize) -> String {
    let Some(bytes) = bytes else { return "(null)".to_owned() };
    let (shown, kept) = match str::from_utf8(bytes) {
        Ok(text) => {
            let kept = text.floor_char_boundary(most_bytes);
            (printable(&text[..kept]), kept)
        }
        Err(_) => {
            let kept = bytes.len().min(most_bytes);
            (bytes[..kept].escape_ascii().to_string(), kept)
        }
    };
    if kept < bytes.len() { format!("{shown}… ({} bytes in all)", bytes.len()) } else { shown }
}

/// Only white space is changed, so the order of fields and the digits of numbers stay.
fn indented_json(value: &[u8], most_bytes: usize) -> Option<String> {
    let text = str::from_utf8(value).ok().filter(|text| text.len() <= most_bytes)?;
    // Parsing to a `Value` refuses the deep nesting whose indentation would be huge.
    serde_json::from_str::<Value>(text).ok()?;
    Some(jsonformat::format(text, jsonformat::Indentation::TwoSpace))
}

/// The whole record. Bytes are text, or `{"base64": …}` if they are not UTF-8.
pub(crate) fn to_json(attempt: &Attempt) -> Value {
    let bytes = |bytes: &[u8]| {
        str::from_utf8(bytes)
            .map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Value::from)
    };
    let record = attempt.record();
    let headers = record
        .headers
        .map(|(name, value)| json!({ "name": bytes(name), "value": value.map(bytes) }));
    json!({
        "topic": attempt.partition().topic(),
        "partition": attempt.partition().partition(),
        "offset": record.offset,
        "timestamp": (record.timestamp >= 0).then_some(record.timestamp),
        "key": record.key.map(bytes),
        "headers": Value::from_iter(headers),
        "value": record.payload.map(bytes),
    })
}
