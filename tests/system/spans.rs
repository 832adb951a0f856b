//! The span of an attempt, and the client's log.

use std::cell::RefCell;

use lowmark::{Batching, Failure, Level, Message, Outbox, Output, Record};
use lowmark_testkit::{Input, Member, Running, Scenario, logged, on_embedded, output_topic, until};
use opentelemetry::trace::TracerProvider;
use rdkafka::Message as _;
use rdkafka::message::Headers;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::layer::SubscriberExt;

use crate::helpers::*;

on_embedded!(
    each_attempt_has_a_span,
    a_batch_has_one_span,
    a_span_below_the_subscribers_level_is_not_made,
    a_span_has_the_level_that_is_set,
    the_clients_log_goes_to_tracing,
    a_trace_goes_from_a_record_to_its_output
);

struct Lines(SharedList<String>);

impl std::io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.push(String::from_utf8(line.into()).unwrap());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn runtime_with(dispatch: tracing::Dispatch) -> tokio::runtime::Runtime {
    thread_local!(static GUARD: RefCell<Option<DefaultGuard>> = const { RefCell::new(None) });
    tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .on_thread_start(move || GUARD.set(Some(tracing::dispatcher::set_default(&dispatch))))
        .on_thread_stop(|| GUARD.set(None))
        .build()
        .unwrap()
}

/// Runs two records on a runtime with a subscriber of its own, and returns that one's lines.
fn trace(s: &Scenario, run: impl FnOnce(Member) -> Running) -> Vec<String> {
    let (lines, inner) = SharedList::new();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::CLOSE);
    let dispatch =
        tracing::Dispatch::new(subscriber.with_writer(move || Lines(inner.clone())).finish());
    let runtime = runtime_with(dispatch);
    s.create(1);
    s.write(keyed(["a", "a"]));
    let member = run(s.member().on(runtime.handle().clone()));
    s.until_commit(0, 2);
    member.stop();
    lines.all()
}

fn count(lines: &[String], parts: &[&str]) -> usize {
    lines.iter().filter(|line| parts.iter().all(|part| line.contains(part))).count()
}

fn each_attempt_has_a_span(s: &Scenario) {
    let lines = trace(s, |member| {
        member.run(async |record: Record| {
            tracing::info!("inside");
            if (record.offset(), record.attempt()) == (1, 1) { Err("once".into()) } else { Ok(()) }
        })
    });
    let common = [
        &format!("process{{otel.name=\"process {}\" otel.kind=\"consumer\"", s.topic),
        "messaging.system=\"kafka\" messaging.operation.name=\"process\" messaging.operation.type=\"process\"",
        &format!(
            "messaging.consumer.group.name=\"{}\" messaging.destination.name=\"{}\"",
            s.group, s.topic
        ),
        "messaging.destination.partition.id=\"0\"",
        "inside",
    ];
    assert_eq!(count(&lines, &common), 3, "{lines:#?}");
    let failed = ["messaging.kafka.offset=1 lowmark.attempt=1", "error.type=\"error\"", "close"];
    assert_eq!((count(&lines, &failed), count(&lines, &["otel.status_code=\"ERROR\""])), (1, 1));
    assert_eq!(count(&lines, &["messaging.kafka.offset=1 lowmark.attempt=2", "close"]), 1);
}

fn a_batch_has_one_span(s: &Scenario) {
    let lines = trace(s, |m| m.run_batch(Batching::new(2, HOUR), async |_: Vec<Record>| Ok(())));
    assert_eq!(
        count(&lines, &["messaging.batch.message_count=2", &s.topic, "close"]),
        1,
        "{lines:#?}"
    );
    assert_eq!(count(&lines, &["messaging.kafka.offset"]), 0);
}

async fn fail_once(record: Record) -> Result<(), Failure> {
    if (record.offset(), record.attempt()) == (1, 1) { Err("once".into()) } else { Ok(()) }
}

fn a_span_below_the_subscribers_level_is_not_made(s: &Scenario) {
    let lines = trace(s, |member| member.with(|b| b.span_level(Level::DEBUG)).run(fail_once));
    let failure = ["a record failed", &s.topic, "partition=0 offset=1"];
    assert_eq!((count(&lines, &["process{"]), count(&lines, &failure)), (0, 1), "{lines:#?}");
}

fn a_span_has_the_level_that_is_set(s: &Scenario) {
    let lines = trace(s, |member| member.with(|b| b.span_level(Level::WARN)).run(fail_once));
    assert_eq!(count(&lines, &["WARN process{", "close"]), 3, "{lines:#?}");
}

fn the_clients_log_goes_to_tracing(s: &Scenario) {
    s.create(1);
    // The client warns of a property that only a producer uses.
    let member = s.member().with(|b| b.set("batch.size", 1234)).run(succeed);
    until(|| !logged(&["WARN", "librdkafka", "batch.size is a producer property"]).is_empty());
    member.stop();
}

fn a_trace_goes_from_a_record_to_its_output(s: &Scenario) {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("test");
    let subscriber =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer));
    let runtime = runtime_with(tracing::Dispatch::new(subscriber));
    s.create(1);
    s.create_topic(&output_topic(&s.topic), 1, &[]);
    let traced = |parent: &str| Input {
        headers: vec![("traceparent".into(), Some(parent.into()))],
        ..Input::to(0).key("a")
    };
    s.admin.write(&s.topic, [traced(PARENT), traced("damaged")], &[], None).unwrap();
    let forward = async |record: Record, out: &mut Outbox| {
        out.send(Message::to(output_topic(record.topic())));
        Ok(())
    };
    let member = s.member().on(runtime.handle().clone());
    let member =
        member.start(|consumer| consumer.run_with_output(Output::at_least_once(), forward));
    s.until_commit(0, 2);
    member.stop();
    let outputs = s.admin.read(&output_topic(&s.topic), 0).unwrap();
    let parents = Vec::from_iter(outputs.iter().map(|output| {
        let header = output.headers().unwrap().iter().find(|it| it.key == "traceparent");
        str::from_utf8(header.unwrap().value.unwrap()).unwrap()
    }));
    // The first has the record's trace id, and the id of the `process` span.
    assert!(parents[0][..36] == PARENT[..36] && parents[0] != PARENT, "{parents:?}");
    assert!(parents[1].len() == PARENT.len() && parents[1][..36] != PARENT[..36], "{parents:?}");
}
