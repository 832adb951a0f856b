//! The answers of the admin routes, as tables.

use std::time::Duration;

use serde_json::Value;

use crate::text::{UNKNOWN, printable, table, time};

/// A column's title, and the path of its field.
type Field = (&'static str, &'static str);

const STATUS: [Field; 9] = [
    ("TOPIC", "/topic"),
    ("PARTITION", "/partition"),
    ("WATERMARK", "/watermark"),
    ("COMMITTED", "/committed"),
    ("LAG", "/lag"),
    ("BUFFERED", "/buffered"),
    ("FAILING", "/failing"),
    ("PARKED LANES", "/parked_lanes"),
    ("PAUSED", "/paused"),
];

const STUCK: [Field; 9] = [
    ("TOPIC", "/topic"),
    ("PARTITION", "/partition"),
    ("OFFSET", "/offset"),
    ("KEY", "/key"),
    ("ATTEMPTS", "/attempts"),
    ("NEXT", "/next_attempt_seconds"),
    ("RUNNING", "/running_seconds"),
    ("BEHIND", "/behind"),
    ("ERROR", "/last_error"),
];

pub(super) fn status(status: &Value) -> String {
    let [state, busy, slots] =
        ["state", "busy_slots", "concurrency"].map(|name| cell(&status[name]));
    let problems = list(&status["problems"]).iter().map(|it| format!("problem: {}", cell(it)));
    let first = format!("{state}, {busy} of {slots} slots in use");
    let lines = [first].into_iter().chain(throttle(status)).chain(problems);
    String::from_iter(lines.map(|line| printable(&line) + "\n"))
        + &rows(&STATUS, list(&status["partitions"]))
}

fn throttle(status: &Value) -> Option<String> {
    let throttle = status.get("throttle").filter(|it| !it.is_null())?;
    let limit = match throttle["calls_per_second"].as_f64() {
        Some(rate) => {
            format!("at most {} slots and {rate:.0} calls a second", cell(&status["limit"]))
        }
        None => "only probes".to_owned(),
    };
    Some(format!("throttled for an {}: {limit}", cell(&throttle["reason"])))
}

pub(super) fn stuck(records: &[Value]) -> String {
    rows(&STUCK, records)
}

pub(super) fn positions(partitions: &[Value]) -> String {
    rows(&STUCK[..3], partitions)
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn rows(fields: &[Field], items: &[Value]) -> String {
    let show = |item: &Value, path: &str| match item.pointer(path).unwrap_or(&Value::Null) {
        value if path.ends_with("_seconds") => {
            time(value.as_f64().and_then(|it| Duration::try_from_secs_f64(it).ok()))
        }
        value if path == "/key" => cell(value).chars().take(60).collect(),
        value => cell(value),
    };
    let rows = items.iter().map(|item| fields.iter().map(|field| show(item, field.1)).collect());
    table(&Vec::from_iter(fields.iter().map(|field| (field.0, 0))), rows.collect(), "  ")
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => UNKNOWN.to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
