//! What each answer leads to.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures::StreamExt;
use lowmark_testkit::{Input, Scenario, on_embedded, on_kafka, until, until_eq};
use rdkafka::Message;

use crate::helpers::*;

on_embedded!(
    each_status_has_its_result,
    a_permanent_failure_stops_a_relay_without_dead_letters,
    retry_after_defers_and_counts_no_attempt,
    an_answer_that_is_too_large_or_never_ends_is_a_failure,
    a_few_records_that_always_fail_are_not_an_outage,
    a_service_that_hangs_uses_up_few_attempts,
    a_tenth_of_the_records_are_given_up,
    a_record_that_closes_the_connection_is_given_up,
    many_dead_tenants_are_not_an_outage,
    retry_after_for_many_lanes_slows_all_down,
    bodies_become_outputs,
    the_producer_takes_properties,
);
on_kafka!(bodies_become_outputs_in_transactions, an_output_topic_that_is_unknown_is_waited_for);

fn texts<const N: usize>(values: [&str; N]) -> [Input; N] {
    values.map(|value| Input::to(0).payload(value))
}

/// The first two attempts get the status that the record names.
fn answering_by_value() -> Service {
    Service::start(async |request| {
        let status = if request.number("kafka-attempt") > 2 { b"200" } else { &*request.body };
        (StatusCode::from_bytes(status).unwrap(), [("location", "/elsewhere")])
    })
}

fn each_status_has_its_result(s: &Scenario) {
    write(
        s,
        texts(["200", "204", "400", "413", "415", "422", "500", "307", "401", "404", "429", "503"]),
    );
    let service = answering_by_value();
    relay_all(s, &service.url, &format!("--dead-letter {}.dead --max-attempts 2", s.topic));
    let requests = service.requests();
    let attempts = (0..12).map(|offset| requests.iter().filter(|it| it.offset() == offset).count());
    // Only a failure that may be the record's own uses its attempts up.
    assert_eq!(Vec::from_iter(attempts), [1, 1, 1, 1, 1, 1, 2, 3, 3, 3, 3, 3]);
    assert_eq!(values(s, "dead"), ["400", "413", "415", "422", "500"]);
    assert!(requests.iter().all(|it| it.uri == "/"), "a redirect was followed");
}

fn a_permanent_failure_stops_a_relay_without_dead_letters(s: &Scenario) {
    write(s, texts(["200", "422", "200"]));
    let service = answering_by_value();
    let log = Process::start(s, &mut relay(s, &service.url, "--order partition")).ends_with(1);
    assert!(log.contains("offset 1 failed on attempt 1: the service answered 422"), "{log}");
    assert_eq!(s.committed(0), Some(1));
}

fn retry_after_defers_and_counts_no_attempt(s: &Scenario) {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    write(s, texts(["later", "much later"]));
    let service = Service::start(async |request| {
        let call = if request.offset() == 0 { CALLS.fetch_add(1, Ordering::Relaxed) } else { 9 };
        match call {
            0 => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "0")]),
            1 => (
                StatusCode::SERVICE_UNAVAILABLE,
                [("retry-after", "Thu, 01 Jan 1970 00:00:00 GMT")],
            ),
            2 => (StatusCode::OK, [("retry-after", "3600")]),
            _ => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3600")]),
        }
    });
    let relay = Process::start(s, &mut relay(s, &service.url, "--max-attempts 1"));
    s.until_commit(0, 1);
    until(|| service.requests().len() >= 4);
    let attempts = Vec::from_iter(service.requests().iter().map(|it| it.number("kafka-attempt")));
    assert!(attempts == [1; 4] && !relay.log().contains("failed"), "{attempts:?} {}", relay.log());
}

fn an_answer_that_is_too_large_or_never_ends_is_a_failure(s: &Scenario) {
    write(s, texts(["large", "endless", "silent", "fine"]));
    let service = Service::start(async |request| match &*request.body {
        b"large" => vec![0; 1001].into_response(),
        b"endless" => {
            let first = futures::stream::iter([Ok::<_, Infallible>("x")]);
            Body::from_stream(first.chain(futures::stream::pending())).into_response()
        }
        b"silent" if request.number("kafka-attempt") == 1 => std::future::pending().await,
        _ => vec![0; 1000].into_response(),
    });
    let flags = format!(
        "--dead-letter {}.dead --max-answer-bytes 1000 --request-timeout 2s --max-attempts 2",
        s.topic
    );
    let log = relay_all(s, &service.url, &flags);
    assert_eq!(values(s, "dead"), ["endless", "large"]);
    assert!(log.contains("over 1000 bytes") && log.contains("did not answer within 2s"), "{log}");
}

fn a_few_records_that_always_fail_are_not_an_outage(s: &Scenario) {
    write(s, texts(["500"; 20]));
    let service = answering_by_value();
    relay_all(s, &service.url, &format!("--dead-letter {}.dead --max-attempts 2", s.topic));
    assert_eq!(values(s, "dead").len(), 20);
}

fn a_service_that_hangs_uses_up_few_attempts(s: &Scenario) {
    write(s, texts(["good"; 100]));
    let service = Service::start(async |request| {
        if request.number("kafka-attempt") == 1 {
            std::future::pending().await
        }
    });
    let flags = format!("--dead-letter {}.dead --max-attempts 1 --request-timeout 2s", s.topic);
    relay_all(s, &service.url, &flags);
    assert!((31..100).contains(&values(s, "dead").len()), "{}", values(s, "dead").len());
}

fn by_value() -> Service {
    Service::start(async |request| StatusCode::from_bytes(&request.body).unwrap())
}

fn a_tenth_of_the_records_are_given_up(s: &Scenario) {
    write(
        s,
        (0..2000).map(|n| Input::to(0).key(n).payload(if n % 10 == 9 { "500" } else { "200" })),
    );
    relay_all(s, &by_value().url, &format!("--dead-letter {}.dead --max-attempts 3", s.topic));
    assert_eq!(values(s, "dead"), ["500"; 200]);
}

fn a_record_that_closes_the_connection_is_given_up(s: &Scenario) {
    write(s, (0..100).map(|n| Input::to(0).payload(if n == 50 { "close" } else { "fine" })));
    let service = Service::start(async |request| {
        if request.body == "close" {
            std::panic::resume_unwind(Box::new("the server's task ends"));
        }
    });
    let log =
        relay_all(s, &service.url, &format!("--dead-letter {}.dead --max-attempts 3", s.topic));
    assert_eq!(values(s, "dead"), ["close"]);
    assert!(log.contains("no answer from the service"), "{log}");
}

/// In the end only their records are left, and those fail for longer than an outage takes to show.
fn many_dead_tenants_are_not_an_outage(s: &Scenario) {
    write(
        s,
        (0..3000)
            .map(|n| Input::to(0).key(n % 150).payload(if n % 3 == 0 { "500" } else { "200" })),
    );
    let service = by_value();
    let relay = Process::start(s, &mut relay(s, &service.url, ""));
    let count =
        |counts: fn(&Request) -> bool| service.requests().iter().filter(|it| counts(it)).count();
    until_eq(|| count(|it| it.body == "200"), 2000);
    until(|| count(|it| it.number("kafka-attempt") == 7) == 50);
    assert!(!relay.log().contains("seems to be down"), "{}", relay.log());
}

/// The service takes 100 requests in each second.
fn retry_after_for_many_lanes_slows_all_down(s: &Scenario) {
    write(s, (0..1900).map(|n| Input::to(0).key(n)));
    let (began, taken) = (Instant::now(), Arc::new(Mutex::new((0, 0))));
    let service = Service::start(move |_| {
        let (second, count) = &mut *taken.lock().unwrap();
        let now = began.elapsed().as_secs();
        *count = if std::mem::replace(second, now) == now { *count + 1 } else { 1 };
        let status = if *count <= 100 { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS };
        std::future::ready((status, [("retry-after", "1")]))
    });
    relay_all(s, &service.url, "--max-attempts 1");
    assert!(service.requests().len() < 2 * 1900, "{} requests", service.requests().len());
}

fn echo(s: &Scenario, flags: &str) {
    write(
        s,
        [
            Input::to(0).key("a").payload("one"),
            Input::to(0).key("a").payload(""),
            Input::to(0).payload("two"),
        ],
    );
    let service = Service::start(async |request| request.body);
    relay_all(
        s,
        &service.url,
        &format!("--order partition --output-topic {}.out {flags}", s.topic),
    );
    until_eq(|| values(s, "out"), ["one", "two"]);
    let outputs = s.admin.read(&format!("{}.out", s.topic), 0).unwrap();
    assert_eq!([outputs[0].key(), outputs[1].key()], [Some(&b"a"[..]), None]);
}

fn bodies_become_outputs(s: &Scenario) {
    echo(s, "");
}

fn the_producer_takes_properties(s: &Scenario) {
    write(s, texts(["longer than the limit"]));
    let service = Service::start(async |request| request.body);
    let flags = format!("--output-topic {}.out --producer-property message.max.bytes=10", s.topic);
    let log = Process::start(s, &mut relay(s, &service.url, &flags)).ends_with(1);
    assert!(log.contains("see the producer's message.max.bytes"), "{log}");
    let flags = format!("--dead-letter {}.dead --producer-property debug=all", s.topic);
    let log = Process::start(s, &mut relay(s, &service.url, &flags)).ends_with(1);
    assert!(log.contains("dead letters: debug is refused"), "{log}");
}

fn bodies_become_outputs_in_transactions(s: &Scenario) {
    echo(s, "--exactly-once");
    until(|| s.admin.log_end(&format!("{}.out", s.topic), 0).unwrap() > 2);
}

/// The topic is missing from the metadata. A broker that has just started can also leave out a topic that exists.
fn an_output_topic_that_is_unknown_is_waited_for(s: &Scenario) {
    write(s, texts(["one", "two"]));
    let service = Service::start(async |request| request.body);
    let flags = format!("--output-topic {0}.late --dead-letter {0}.dead", s.topic);
    let relay = Process::start(s, relay(s, &service.url, &flags).env("LOWMARK_UNTIL", "at-start"));
    until(|| relay.log().contains("the topic does not exist"));
    s.create_topic(&format!("{}.late", s.topic), 1, &[]);
    relay.ends_with(0);
    assert_eq!(values(s, "late"), ["one", "two"]);
    assert_eq!(values(s, "dead"), [""; 0]);
}
