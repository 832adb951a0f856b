//! What each route does.

use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use lowmark::{Control, Resolution, Status, StuckRecord, TopicPartition};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::refusal::Refusal;

const MOST_PARTITIONS: usize = 1000;
const MOST_KEY_BYTES: usize = 1024;
/// How long a decision is waited for. A dead letter can wait for its topic for ever.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);

type Body<T> = Result<Json<T>, JsonRejection>;
type Answer = Result<Json<Value>, Refusal>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Partition {
    topic: String,
    partition: i32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Resolve {
    topic: String,
    partition: i32,
    offset: i64,
    decision: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pause {
    partitions: Option<Vec<Partition>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Seek {
    partitions: Vec<Partition>,
    to: String,
}

pub(crate) async fn live(control: State<Control>) -> (StatusCode, Json<Value>) {
    probe(&control, |status| status.state != lowmark::State::Stopped)
}

pub(crate) async fn ready(control: State<Control>) -> (StatusCode, Json<Value>) {
    probe(&control, Status::is_ready)
}

fn probe(control: &Control, passes: fn(&Status) -> bool) -> (StatusCode, Json<Value>) {
    let mut status = control.status();
    let code = if passes(&status) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    status.partitions.clear();
    let status = json!(status);
    (code, Json(json!({ "state": status["state"], "problems": status["problems"] })))
}

pub(crate) async fn status(control: State<Control>) -> Json<Status> {
    Json(control.status())
}

pub(crate) async fn stuck(control: State<Control>) -> Json<Value> {
    let seconds = |time: Option<Duration>| time.map(|time| time.as_millis() as f64 / 1000.0);
    let describe = |record: StuckRecord| {
        json!({
            "topic": record.partition.topic(),
            "partition": record.partition.partition(),
            "offset": record.offset,
            "key": record.key.as_deref().map(key),
            "timestamp": record.timestamp.and_then(|it| Some(it.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64)),
            "attempts": record.attempts,
            "last_error": record.last_error,
            "next_attempt_seconds": seconds(record.next_attempt),
            "running_seconds": seconds(record.running_for),
            "behind": record.behind,
        })
    };
    Json(json!({ "records": Value::from_iter(control.stuck().into_iter().map(describe)) }))
}

/// Its first bytes as text, or as `{"base64": …}` if it is not UTF-8.
fn key(key: &[u8]) -> Value {
    match str::from_utf8(key) {
        Ok(text) => text[..text.floor_char_boundary(MOST_KEY_BYTES)].into(),
        Err(_) => {
            json!({ "base64": BASE64_STANDARD.encode(&key[..key.len().min(MOST_KEY_BYTES)]) })
        }
    }
}

pub(crate) async fn resolve(
    control: State<Control>,
    body: Body<Resolve>,
) -> Result<(StatusCode, Json<Value>), Refusal> {
    let Json(Resolve { topic, partition, offset, decision }) = body?;
    let decision = decision
        .parse()
        .map_err(|_| Refusal::invalid("decision", "expected skip, dead-letter or retry"))?;
    let resolving = control.resolve(TopicPartition::new(topic, partition), offset, decision);
    let resolution = tokio::time::timeout(RESOLVE_TIMEOUT, resolving).await.map_err(|_| {
        let why = "the record has not finished yet, and the decision stays in force; the status says what it waits for";
        Refusal::new(StatusCode::GATEWAY_TIMEOUT, why)
    })??;
    let (result, why) = match resolution {
        Resolution::Done => return Ok((StatusCode::OK, Json(json!({ "result": "done" })))),
        Resolution::AlreadyFinished => {
            ("already-finished", "the record has finished meanwhile, or does not exist")
        }
        Resolution::NotOwned => {
            ("not-owned", "this member does not have the partition; ask the one that has it")
        }
        Resolution::NotReached => {
            ("not-reached", "the record has not been read, or waits behind another of its lane")
        }
        _ => ("not-in-memory", "the record has finished, or waits behind another of its lane"),
    };
    Ok((StatusCode::CONFLICT, Json(json!({ "result": result, "error": why }))))
}

pub(crate) async fn retry(control: State<Control>) -> Json<Value> {
    control.retry_now();
    Json(json!({}))
}

pub(crate) async fn pause(control: State<Control>, body: Body<Pause>) -> Answer {
    match body?.0.partitions {
        None => control.pause(),
        Some(list) => {
            // The consumer remembers each pause, so the list must not be able to grow without end.
            let (wanted, assigned) = (partitions(list)?, control.status().partitions);
            if let Some(other) =
                wanted.iter().find(|it| assigned.iter().all(|own| own.partition != **it))
            {
                return Err(Refusal::new(
                    StatusCode::CONFLICT,
                    format!("this member does not have {other}"),
                ));
            }
            control.pause_partitions(wanted);
        }
    }
    Ok(Json(json!({})))
}

pub(crate) async fn resume(control: State<Control>, body: Body<Pause>) -> Answer {
    match body?.0.partitions {
        None => control.resume(),
        Some(list) => control.resume_partitions(partitions(list)?),
    }
    Ok(Json(json!({})))
}

pub(crate) async fn seek(control: State<Control>, body: Body<Seek>) -> Answer {
    let Json(Seek { partitions: list, to }) = body?;
    let moved = control
        .seek(partitions(list)?, to.parse().map_err(|why| Refusal::invalid("to", why))?)
        .await?;
    let describe = |(it, offset): (TopicPartition, i64)| json!({ "topic": it.topic(), "partition": it.partition(), "offset": offset });
    Ok(Json(json!({ "partitions": Value::from_iter(moved.offsets.into_iter().map(describe)) })))
}

fn partitions(list: Vec<Partition>) -> Result<Vec<TopicPartition>, Refusal> {
    if !(1..=MOST_PARTITIONS).contains(&list.len()) {
        return Err(Refusal::invalid(
            "partitions",
            format!("expected 1 to {MOST_PARTITIONS} of them"),
        ));
    }
    Ok(list.into_iter().map(|it| TopicPartition::new(it.topic, it.partition)).collect())
}
