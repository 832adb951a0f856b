//! The headers of a request. Whatever bytes a record has, they stay within one header's name or value.

use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use lowmark::{Failure, Header, Record};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use crate::options::read_text;

/// Python's server takes 100 headers in all.
const MOST_HEADERS: usize = 80;
const MOST_BYTES: usize = 32 << 10;

/// CloudEvents' HTTP binding encodes the same bytes.
const VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The headers for every request, from options and from a file. No error repeats a line.
pub(super) fn fixed(options: &[String], file: Option<&Path>) -> Result<HeaderMap> {
    let file = file.map(|path| anyhow::Ok((format!("{path:?}"), read_text(path)?))).transpose()?;
    let mut headers = HeaderMap::new();
    for (source, text) in file.into_iter().chain([("--header".to_owned(), options.join("\n"))]) {
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let parse = |(name, value): (&str, &str)| {
                HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok())
            };
            let header = line.split_once(':').and_then(parse);
            let (name, mut value) =
                header.context(format!("{source}, line {number}: expected `Name: value`"))?;
            ensure!(
                !["content-length", "transfer-encoding"].contains(&name.as_str()),
                "{source}, line {number}: the relay sets {name} itself"
            );
            value.set_sensitive(true);
            headers.append(name, value);
        }
    }
    Ok(headers)
}

/// A record's headers, and then the fixed ones, which replace any of the same name.
pub(super) fn of(record: &Record, fixed: &HeaderMap) -> Result<HeaderMap, Failure> {
    let size = |bytes: Option<&[u8]>, set| {
        percent_encode(bytes.unwrap_or_default(), set).map(str::len).sum::<usize>()
    };
    let (count, bytes) =
        record.headers().fold((0, size(record.key(), VALUE)), |(count, bytes), it| {
            (count + 1, bytes + size(Some(it.name), NAME) + size(it.value, VALUE))
        });
    if count > MOST_HEADERS {
        return Err(refuse(format!("it has {count} headers, and the limit is {MOST_HEADERS}")));
    }
    if bytes > MOST_BYTES {
        return Err(refuse(format!(
            "its key and headers have {bytes} bytes when encoded, and the limit is {MOST_BYTES}"
        )));
    }
    let mut headers = HeaderMap::with_capacity(8 + count + fixed.len());
    let mut set =
        |name, value: HeaderValue| _ = headers.insert(HeaderName::from_static(name), value);
    let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
    set("kafka-topic", encode(topic.as_bytes()));
    set("kafka-partition", partition.into());
    set("kafka-offset", offset.into());
    set("kafka-attempt", record.attempt().into());
    set("idempotency-key", encode(format!("{topic}:{partition}:{offset}").as_bytes()));
    if let Some(time) = record.timestamp().and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
        set("kafka-timestamp", (time.as_millis() as u64).into());
    }
    if let Some(key) = record.key() {
        set("kafka-key", encode(key));
    }
    if record.payload().is_none() {
        set("kafka-tombstone", HeaderValue::from_static("true"));
    }
    for header in record.headers() {
        add(&mut headers, header)?;
    }
    headers.extend(fixed.clone());
    Ok(headers)
}

fn add(headers: &mut HeaderMap, Header { name, value, .. }: Header<'_>) -> Result<(), Failure> {
    let value = value.unwrap_or_default();
    if let Some(name) = ["traceparent", "content-type"]
        .into_iter()
        .find(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    {
        let value = HeaderValue::from_bytes(value)
            .map_err(|_| refuse(format!("its header {name} has a control character")))?;
        headers.insert(name, value);
        return Ok(());
    }
    let (prefix, name) =
        name.strip_prefix(b"ce_").map_or(("kafka-header-", name), |attribute| ("ce-", attribute));
    let name = HeaderName::try_from(format!("{prefix}{}", percent_encode(name, NAME)));
    headers
        .append(name.map_err(|_| refuse("a header's name is too long".to_owned()))?, encode(value));
    Ok(())
}

fn encode(bytes: &[u8]) -> HeaderValue {
    percent_encode(bytes, VALUE).to_string().try_into().expect("it is printable ASCII")
}

fn refuse(why: String) -> Failure {
    Failure::permanent(format!("the record cannot be made into a request: {why}"))
}
