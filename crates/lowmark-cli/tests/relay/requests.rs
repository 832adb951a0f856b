//! What the service gets.

use std::time::Duration;

use axum::http::StatusCode;
use lowmark_testkit::{Input, Scenario, on_both, on_embedded};

use crate::helpers::*;

on_both!(a_record_becomes_one_post);
on_embedded!(
    any_bytes_stay_data,
    fixed_headers_are_sent_and_never_logged,
    a_header_can_give_the_order,
);

fn with_headers(input: Input, headers: &[(&str, &[u8])]) -> Input {
    Input {
        headers: headers.iter().map(|&(name, value)| (name.into(), Some(value.into()))).collect(),
        ..input
    }
}

fn lines(request: &Request) -> Vec<String> {
    let own = request.headers.iter().filter(|it| !["host", "accept"].contains(&it.0.as_str()));
    let mut lines =
        Vec::from_iter(own.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())));
    lines.sort();
    lines
}

fn a_record_becomes_one_post(s: &Scenario) {
    let headers: [(&str, &[u8]); 5] = [
        ("Tenant", b"a"),
        ("Tenant", b"b"),
        ("ce_id", b"7"),
        ("content-type", b"text/plain; v=1"),
        ("traceparent", b"00-1"),
    ];
    let full = with_headers(Input::to(0).key("é 1").payload([0, 0xff]), &headers);
    let at = |input| Input { timestamp: Some(4_000_000_000), ..input };
    write(s, [full, Input { payload: None, ..Input::to(0) }].map(at));
    let service = Service::start(async |_| ());
    relay_all(s, &format!("{}/orders?v=1", service.url), "--order partition");

    let (requests, topic) = (service.requests(), &s.topic);
    let expect = |offset: i64, more: &[&str]| {
        let common = format!(
            "idempotency-key: {topic}:0:{offset}|kafka-attempt: 1|kafka-offset: {offset}|kafka-partition: 0|\
             kafka-timestamp: 4000000000|kafka-topic: {topic}"
        );
        let mut all = Vec::from_iter(common.split('|').chain(more.iter().copied()));
        all.sort();
        assert_eq!(lines(&requests[offset as usize]), all);
    };
    expect(
        0,
        &[
            "ce-id: 7",
            "content-length: 2",
            "content-type: text/plain; v=1",
            "kafka-header-tenant: a",
            "kafka-header-tenant: b",
            "kafka-key: %C3%A9%201",
            "traceparent: 00-1",
        ],
    );
    expect(1, &["content-length: 0", "kafka-tombstone: true"]);
    assert_eq!(
        (requests.len(), &*requests[0].body, requests[0].uri.to_string()),
        (2, &[0, 0xff][..], "/orders?v=1".into())
    );
    assert_eq!(s.committed(0), Some(2));
}

fn any_bytes_stay_data(s: &Scenario) {
    let (line_break, every_byte) = ("x\r\nx-admin: 1\r\n\r\n/../", Vec::from_iter(0..=255));
    let names =
        [line_break, "authorization", "host", "content-length", "kafka-offset", "ce_\n", ""];
    let odd = with_headers(
        Input { key: Some(every_byte.clone()), ..Input::to(0) },
        &names.map(|it| (it, line_break.as_bytes())),
    );
    write(
        s,
        [
            odd,
            with_headers(Input::to(0).payload("type"), &[("content-type", line_break.as_bytes())]),
            with_headers(Input::to(0).payload("many"), &[("a", &b""[..]); 81]),
            Input::to(0).key("%k".repeat(10_000)).payload("long"),
        ],
    );
    let service = Service::start(async |_| ());
    let log = relay_all(s, &service.url, &format!("--dead-letter {}.dead", s.topic));

    let [request] = &service.requests()[..] else { panic!("{:?}", service.requests()) };
    let key = percent_encoding::percent_decode(request.headers["kafka-key"].as_bytes());
    assert_eq!((Vec::from_iter(key), request.offset(), request.uri.path()), (every_byte, 0, "/"));
    let is_expected = |line: &String| {
        ["kafka-", "ce-%0a:", "idempotency-key", "content-length: 5"]
            .iter()
            .any(|it| line.starts_with(it))
    };
    assert!(
        lines(request).iter().all(is_expected)
            && service.url.ends_with(request.headers["host"].to_str().unwrap()),
        "{request:?}"
    );
    assert_eq!(values(s, "dead"), ["long", "many", "type"]);
    for cause in ["content-type has a control character", "81 headers", "40000 bytes"] {
        assert!(log.contains(cause), "{log}");
    }
}

fn fixed_headers_are_sent_and_never_logged(s: &Scenario) {
    write(s, [with_headers(Input::to(0), &[("content-type", b"text/plain")])]);
    let service = Service::start(async |request| match request.number("kafka-attempt") {
        1 => (StatusCode::UNAUTHORIZED, "hunter2 is wrong"),
        _ => (StatusCode::OK, ""),
    });
    let file = s.ledger.path().with_file_name("headers.txt");
    let start = |text: &str| {
        std::fs::write(&file, text).unwrap();
        let mut command = relay(s, &format!("{}/?key=hunter2", service.url), "--until at-start");
        command
            .env("LOWMARK_HEADER_FILE", &file)
            .env("LOWMARK_HEADER", "X-Key: hunter2")
            .env("RUST_LOG", "trace");
        Process::start(s, &mut command)
    };
    let refused = start("A: b\nBearer hunter2\n").ends_with(1);
    let log =
        start("\u{feff}Authorization: Bearer hunter2\r\n\r\n# a note\r\nContent-Type: a/b \r\n")
            .ends_with(0);
    assert!(
        refused.contains("line 2: expected")
            && log.contains("401")
            && !(refused + &log).contains("hunter2"),
        "{log}"
    );
    let sent = ["authorization", "x-key", "content-type"]
        .map(|name| service.requests()[1].headers[name].clone());
    assert_eq!(sent, ["Bearer hunter2", "hunter2", "a/b"]);
}

fn a_header_can_give_the_order(s: &Scenario) {
    write(s, (0..60).map(|n| with_headers(Input::to(0).key(n), &[("tenant", &[b'a' + n % 2])])));
    let service = Service::start(async |request| {
        tokio::time::sleep(Duration::from_millis(request.offset() as u64 % 3)).await;
        if (request.offset(), request.number("kafka-attempt")) == (4, 1) {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::OK
        }
    });
    relay_all(s, &service.url, "--order-by-header tenant --lane-rate-limit 500 --rate-limit 1000");
    for tenant in [0, 1] {
        let offsets = Vec::from_iter(
            service.requests().iter().map(Request::offset).filter(|it| it % 2 == tenant),
        );
        assert!(offsets.is_sorted() && offsets.len() as i64 == 31 - tenant, "{offsets:?}");
    }
}
