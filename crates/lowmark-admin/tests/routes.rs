//! The routes, over HTTP, on a consumer with a stuck record.

use std::time::Duration;

use lowmark::testing::Broker;
use lowmark::{Control, Failure, Message, Record};
use reqwest::Method;
use serde_json::{Value, json};

const TOKEN: &str = "s3cret";
const GUARDED: [&str; 6] = ["stuck", "resolve", "retry", "pause", "resume", "seek"];

struct Service {
    url: String,
    control: Control,
    broker: Broker,
}

impl Service {
    /// Offset 0 is stuck, and offset 1 waits behind it.
    async fn start(token: Option<&str>) -> Self {
        let broker = Broker::start().unwrap();
        broker.create_topic("t", 1).unwrap();
        broker.produce([&b"private\xff"[..]; 2].map(|key| Message::to("t").key(key))).unwrap();
        let consumer = broker.builder("g").partitions("t", [0]).build().unwrap();
        let control = consumer.control();
        tokio::spawn(consumer.run(async |record: Record| match record.offset() {
            0 => Err(Failure::retry_after("down", Duration::from_secs(3600))),
            _ => Ok(()),
        }));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = lowmark_admin::router(control.clone(), token.map(String::from));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let is_stuck = async {
            while control.stuck().first().is_none_or(|record| record.behind == 0) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), is_stuck).await.unwrap();
        Self { url, control, broker }
    }

    async fn call(&self, route: &str, authorization: Option<&str>, body: Value) -> (u16, Value) {
        let reads = ["stuck", "status", "live", "ready"].contains(&route);
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let mut request = client.request(
            if reads { Method::GET } else { Method::POST },
            format!("{}/{route}", self.url),
        );
        if let Some(authorization) = authorization {
            request = request.header("authorization", authorization);
        }
        let answer = if reads { request } else { request.json(&body) }.send().await.unwrap();
        (answer.status().as_u16(), answer.json().await.unwrap())
    }

    async fn ask(&self, route: &str, body: Value) -> (u16, Value) {
        self.call(route, Some(&format!("Bearer {TOKEN}")), body).await
    }

    /// Each guarded route answers with this code, though its body is right, and nothing changes.
    async fn assert_refused(&self, authorization: Option<&str>, code: u16) {
        for route in GUARDED {
            let body = match route {
                "resolve" => decide(0, "skip"),
                "seek" => json!({ "partitions": partitions(1), "to": "latest" }),
                _ => json!({}),
            };
            let (status, answer) = self.call(route, authorization, body).await;
            assert!(status == code && answer["error"].is_string(), "{route}: {status} {answer}");
        }
        let attempts = Vec::from_iter(self.control.stuck().iter().map(|record| record.attempts));
        assert_eq!((attempts, self.control.status().partitions[0].paused), (vec![1], false));
    }
}

fn decide(offset: i64, decision: &str) -> Value {
    json!({ "topic": "t", "partition": 0, "offset": offset, "decision": decision })
}

fn partitions(count: i32) -> Value {
    (0..count).map(|number| json!({ "topic": "t", "partition": number })).collect()
}

#[tokio::test]
async fn a_missing_or_wrong_token_is_refused() {
    let service = Service::start(Some(TOKEN)).await;
    service.assert_refused(None, 401).await;
    for wrong in
        ["", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Bearer S3CRET", "Basic s3cret", TOKEN]
    {
        service.assert_refused(Some(wrong), 401).await;
    }
}

#[tokio::test]
async fn without_a_token_those_routes_are_off() {
    for token in [None, Some(""), Some(" \n")] {
        let service = Service::start(token).await;
        for given in [None, Some("Bearer "), Some("Bearer s3cret")] {
            service.assert_refused(given, 403).await;
        }
    }
}

#[tokio::test]
async fn the_open_routes_show_no_key() {
    let service = Service::start(None).await;
    for route in ["live", "ready", "status"] {
        let (code, answer) = service.call(route, None, Value::Null).await;
        assert_eq!((code, &answer["state"]), (200, &json!("running")), "{route}");
        assert!(!answer.to_string().contains("private"), "{answer}");
    }
    service.control.shutdown();
    service.control.stopped().await;
    for route in ["live", "ready"] {
        assert_eq!(service.call(route, None, Value::Null).await.0, 503);
    }
}

#[tokio::test]
async fn bodies_and_lists_have_limits() {
    let service = Service::start(Some(TOKEN)).await;
    for route in ["resolve", "pause", "resume", "seek"] {
        assert_eq!(
            service.ask(route, json!({ "to": "x".repeat(256 << 10) })).await.0,
            413,
            "{route}"
        );
    }
    for (route, body, code, why) in [
        ("pause", json!({ "partitions": partitions(1001) }), 422, "1 to 1000"),
        ("resume", json!({ "partitions": [] }), 422, "1 to 1000"),
        ("seek", json!({ "partitions": partitions(1001), "to": "latest" }), 422, "1 to 1000"),
        ("seek", json!({ "partitions": partitions(1), "to": "soon" }), 422, "to: expected"),
        ("seek", json!({ "partitions": partitions(1), "to": "9" }), 409, "outside the log"),
        ("pause", json!({ "partitions": partitions(2) }), 409, "does not have"),
        ("pause", json!({ "partition": 0 }), 422, "unknown field"),
        ("resolve", decide(0, "drop"), 422, "expected skip"),
        ("resolve", decide(0, "dead-letter"), 422, "no dead-letter topic"),
    ] {
        let (status, answer) = service.ask(route, body).await;
        assert!(
            status == code && answer["error"].as_str().unwrap().contains(why),
            "{route}: {status} {answer}"
        );
    }
}

#[tokio::test]
async fn a_stuck_record_is_listed_and_resolved() {
    let service = Service::start(Some(&format!("{TOKEN}\r\n"))).await;
    let record = service.ask("stuck", Value::Null).await.1["records"][0].take();
    assert_eq!((&record["offset"], &record["last_error"]), (&json!(0), &json!("down")));
    assert_eq!(record["key"], json!({ "base64": "cHJpdmF0Zf8=" }));

    let (code, behind) = service.ask("resolve", decide(1, "skip")).await;
    assert_eq!((code, &behind["result"]), (409, &json!("not-reached")));
    assert_eq!(service.ask("resolve", decide(0, "skip")).await, (200, json!({ "result": "done" })));
    service.control.caught_up().await.unwrap();

    assert_eq!(service.ask("pause", json!({})).await.0, 200);
    let (_, moved) = service.ask("seek", json!({ "partitions": partitions(1), "to": "1" })).await;
    assert_eq!(moved["partitions"][0]["offset"], 1);
    assert_eq!(service.broker.committed("g", "t", 0).unwrap(), Some(1));
    assert_eq!(service.ask("resume", json!({ "partitions": partitions(1) })).await.0, 200);
    service.control.caught_up().await.unwrap();
    assert_eq!(service.broker.committed("g", "t", 0).unwrap(), Some(2));
}
