//! A failed record is finished only when the dead-letter topic has it.

use lowmark::{Consumer, DeadLetter, Failure, Record};
use lowmark_testkit::{Input, Scenario, logged, on_both, on_embedded, on_kafka, until, until_eq};
use rdkafka::Message;
use rdkafka::message::Headers;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Code};

use crate::helpers::*;
use crate::records::{ODD_HEADERS, write_odd_headers};

on_both!(a_letter_keeps_the_record_and_names_its_origin, a_poison_key_is_dead_lettered_in_order);
on_embedded!(
    a_topic_that_is_down_holds_the_lane,
    a_pattern_leaves_the_letters_out,
    a_refused_codec_is_left_out
);
on_kafka!(
    a_missing_topic_holds_the_lane,
    a_letter_that_is_too_large_is_kept,
    a_letter_that_fits_only_compressed_is_written,
    a_letter_without_a_key_for_a_compacted_topic_names_the_cure,
    a_letter_that_fails_again_keeps_its_first_origin,
    refused_letters_hold_up_no_other
);

fn letters(s: &Scenario) -> String {
    format!("{}.letters", s.topic)
}

fn a_letter_keeps_the_record_and_names_its_origin(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    write_odd_headers(s);
    let (originals, inner) = SharedList::new();
    let member = s.member().with(|b| b.max_attempts(2).dead_letter(letters(s)));
    let member = member.run(async move |record: Record| {
        inner.push(record);
        Err(format!("x{}", "é".repeat(1000)).into())
    });
    s.until_commit(0, 1);
    member.stop();

    let reader =
        Consumer::builder(&s.brokers, letters(s)).partitions(letters(s), [0]).build().unwrap();
    let (control, (seen, inner)) = (reader.control(), SharedList::new());
    let read = reader.run(async move |record: Record| {
        inner.push(record);
        control.shutdown();
        Ok(())
    });
    s.runtime().block_on(read).unwrap();
    let letter = seen.all().remove(0);
    assert_eq!((letter.key(), letter.payload()), (Some(&b"\xffkey"[..]), None));
    let written =
        originals.all()[0].timestamp().unwrap().duration_since(std::time::UNIX_EPOCH).unwrap();
    let added = [
        ("lowmark.origin.topic", s.topic.clone()),
        ("lowmark.origin.partition", "0".into()),
        ("lowmark.origin.offset", "0".into()),
        ("lowmark.origin.timestamp", written.as_millis().to_string()),
        ("lowmark.group", s.group.clone()),
        ("lowmark.attempts", "2".into()),
        ("lowmark.error", format!("x{}", "é".repeat(511))),
    ];
    let added = added.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
    let headers = Vec::from_iter(letter.headers().map(|header| (header.name, header.value)));
    assert_eq!(headers, Vec::from_iter(ODD_HEADERS.into_iter().chain(added)));
}

fn origins(s: &Scenario) -> Vec<i64> {
    let origin = |letter: rdkafka::message::OwnedMessage| {
        let header =
            letter.headers().unwrap().iter().find(|h| h.key == "lowmark.origin.offset").unwrap();
        str::from_utf8(header.value.unwrap()).unwrap().parse().unwrap()
    };
    s.admin.read(&letters(s), 0).unwrap().into_iter().map(origin).collect()
}

fn a_poison_key_is_dead_lettered_in_order(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    s.write(keyed((0..10_000).map(|offset| offset % 5)));
    let member =
        s.member().with(|b| b.max_attempts(3).backoff(ms(0), ms(0)).dead_letter(letters(s)));
    let member = member
        .run(async |r: Record| if r.key() == Some(b"0") { Err("poison".into()) } else { Ok(()) });
    s.until_commit(0, 10_000);
    member.stop();
    assert_eq!(s.calls(0).len(), 8_000 + 3 * 2_000);
    assert_eq!(origins(s), all((0..10_000).step_by(5)));
}

async fn reject_5(record: Record) -> Result<(), Failure> {
    if record.offset() == 5 { Err(Failure::permanent("bad")) } else { Ok(()) }
}

fn incompressible(bytes: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..bytes).map(|_| random.u8(..)).collect()
}

/// Offsets 5 and 6 share a key. Runs until 5 waits for its letter with this problem.
fn hold_5(s: &Scenario, letters: DeadLetter, problem: &str) -> lowmark_testkit::Running {
    s.create(1);
    s.write(
        keyed([0, 1, 2, 3, 4, 5, 5, 7]).map(|input| Input::payload(input, incompressible(5000))),
    );
    let member = s.member().timeouts(ms(200), ms(5000));
    let member = member.with(|b| b.concurrency(1).dead_letter(letters)).run(reject_5);
    until(|| {
        member.has_problem(problem)
            && member.has_problem("offset 5 waits for the dead-letter topic")
    });
    s.until_checkpoint(0, 5, [7]);
    assert_eq!(s.calls(0), [0, 1, 2, 3, 4, 5, 7]);
    member
}

fn a_topic_that_is_down_holds_the_lane(s: &Scenario) {
    let other = lowmark_kafka::EmbeddedBroker::start().unwrap();
    other.create_topic("letters", 1).unwrap();
    other.set_up(false).unwrap();
    let letters = DeadLetter::topic("letters").set("bootstrap.servers", other.address());
    let member = hold_5(s, letters.set("message.timeout.ms", 500), &other.address());
    other.set_up(true).unwrap();
    s.until_commit(0, 8);
    until_eq(|| member.control.status().problems, [""; 0]);
    member.stop();
}

fn a_missing_topic_holds_the_lane(s: &Scenario) {
    let member = hold_5(s, letters(s).into(), "the topic does not exist");
    s.create_topic(&letters(s), 1, &[]);
    s.until_commit(0, 8);
    member.stop();
    assert_eq!(origins(s), [5]);
}

fn a_letter_that_is_too_large_is_kept(s: &Scenario) {
    s.disable_checker(
        lowmark_testkit::Guarantee::NoStall,
        "6 waits for a letter that is never written",
    );
    s.create_topic(&letters(s), 1, &[("max.message.bytes", "1000")]);
    hold_5(s, letters(s).into(), "too many; raise that topic's max.message.bytes").stop();
    assert_eq!((s.committed(0), origins(s)), (Some(5), vec![]));
}

fn refused_letters_hold_up_no_other(s: &Scenario) {
    s.create_topic(&letters(s), 1, &[("max.message.bytes", "1000")]);
    s.create(2);
    s.write(vec![Input::to(0).payload(incompressible(1000)); 1000]);
    let member = s.member().timeouts(ms(200), ms(5000)).with(|b| b.dead_letter(letters(s)));
    let member = member.run(async |_: Record| Err(Failure::permanent("bad")));
    until_eq(|| member.partition(0, |p| Some(p.failing)), Some(1000));
    s.fill(1, 1);
    s.until_commit(1, 1);
    member.stop();
    assert_eq!((s.committed(0), origins(s)), (Some(0), vec![0]));
}

fn a_pattern_leaves_the_letters_out(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    s.fill(0, 1);
    let pattern = format!("{}.*", s.topic);
    let member =
        s.bare_member().with(|b| s.classic(b).topic_pattern(pattern).dead_letter(letters(s)));
    let member = member.run(give_up);
    s.until_commit(0, 1);
    assert_eq!((member.control.status().partitions.len(), origins(s)), (1, vec![0]));
    member.stop();
}

async fn give_up(_: Record) -> Result<(), Failure> {
    Err(Failure::permanent("bad"))
}

fn a_letter_that_fits_only_compressed_is_written(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    let json = String::from_iter((0..150_000).map(|n| format!("{{\"item\":{n:10}}},")));
    let properties = [("compression.type", "gzip"), ("message.max.bytes", "10000000")];
    s.write_to(&s.topic, [Input::to(0).payload(json)], &properties, None);
    let member = s.member().with(|b| b.dead_letter(letters(s))).run(give_up);
    s.until_commit(0, 1);
    member.stop();
    assert_eq!(origins(s), [0]);
}

/// The lower tiers of Event Hubs refuse gzip with this error.
fn a_refused_codec_is_left_out(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    s.write([Input::to(0).payload([0; 1000])]);
    let error = Code::RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT;
    s.embedded().fail_next(RDKafkaApiKey::Produce, &[error]);
    let member = s.member().with(|b| b.dead_letter(letters(s))).run(give_up);
    s.until_commit(0, 1);
    member.stop();
    assert_eq!(origins(s), [0]);
    assert_eq!(logged(&[&s.topic, "refuses Gzip, so its records are not compressed"]).len(), 1);
}

fn a_letter_without_a_key_for_a_compacted_topic_names_the_cure(s: &Scenario) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[("cleanup.policy", "compact")]);
    s.fill(0, 1);
    let member = s.member().timeouts(ms(200), ms(5000)).with(|b| b.dead_letter(letters(s)));
    let member = member.run(give_up);
    until(|| member.has_problem("a compacted topic needs a key"));
    member.stop();
}

fn a_letter_that_fails_again_keeps_its_first_origin(s: &Scenario) {
    let topics = [s.topic.clone(), letters(s), format!("{}.again", s.topic)];
    topics.iter().for_each(|topic| s.create_topic(topic, 1, &[]));
    let headers = vec![("trace".to_owned(), Some(b"1".to_vec()))];
    s.admin.write(&s.topic, [Input { headers, ..Input::to(0) }], &[], None).unwrap();
    for (attempts, [from, to]) in (1..).zip(topics.array_windows()) {
        let member = s.bare_member().with(|b| b.partitions(from, [0]).dead_letter(&**to));
        let member = member.with(|b| b.max_attempts(attempts));
        let member = member.start(|it| it.run(async |_: Record| Err(Failure::from("bad"))));
        until_eq(|| member.partition(0, |p| p.committed), Some(1));
        member.stop();
    }
    let letter = s.admin.read(&topics[2], 0).unwrap().remove(0);
    let headers = rdkafka::Message::headers(&letter).unwrap();
    let headers =
        Vec::from_iter(rdkafka::message::Headers::iter(headers).map(|it| (it.key, it.value)));
    assert_eq!(headers.len(), 8, "{headers:?}");
    assert!(headers.contains(&("lowmark.origin.topic", Some(s.topic.as_bytes()))));
    assert!(headers.contains(&("lowmark.attempts", Some(b"2"))));
}
