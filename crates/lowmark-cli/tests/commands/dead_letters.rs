//! `lowmark dead-letters`.

use std::collections::BTreeSet;
use std::process::Stdio;

use lowmark::{End, Failure, Message as NewMessage, Outbox, Output, Record};
use lowmark_testkit::{
    Input, Request, Scenario, Step, Traffic, letter_topic, on_counted_kafka, on_kafka, until,
};
use rdkafka::Message;

use crate::helpers::*;

on_kafka!(
    letters_are_chosen_by_origin_error_and_time,
    letters_that_are_too_young_wait_for_a_later_replay,
    a_recreated_topic_is_replayed_from_its_start,
    an_output_with_a_replayed_records_headers_is_replayed_to_its_own_topic,
    a_letter_that_is_replayed_elsewhere_keeps_its_origin,
);
on_counted_kafka!(a_killed_replay_loses_nothing_and_does_not_loop);

/// Writes records whose values are their numbers, and dead-letters each.
fn fail_all(s: &Scenario, count: i32) {
    s.create(2);
    s.create_topic(&letter_topic(&s.topic), 2, &[]);
    let inputs = (0..count).map(|n| Input::to(n % 2).key(n % 500).payload(n.to_string()));
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    fail_again(s);
}

fn fail_again(s: &Scenario) {
    let member =
        s.member().with(|builder| builder.dead_letter(letter_topic(&s.topic)).until(End::AtStart));
    let refuse = async |record: Record| {
        Err(Failure::permanent(["bad price", "timed out"][record.partition() as usize]))
    };
    member.start(|consumer| consumer.run(refuse)).result().unwrap();
}

fn line(s: &Scenario, command: &str) -> String {
    format!("dead-letters {command} --topic {}", letter_topic(&s.topic))
}

fn letters_are_chosen_by_origin_error_and_time(s: &Scenario) {
    fail_all(s, 6);
    s.admin.write(&letter_topic(&s.topic), [Input::to(0).payload("no letter")], &[], None).unwrap();
    let run = |command: &str| lowmark(&s.brokers, &line(s, command)).expect(0, "").out;
    let count = |flags: &str| run(&format!("list --format json {flags}")).lines().count();
    let own = format!("--origin {}", s.topic);
    let filters =
        [&*own, "--origin other", "--error ^timed", "--since 1h", "--before 1h", "--limit 2"];
    assert_eq!(filters.map(count), [6, 0, 3, 7, 0, 2]);
    assert!(run("list").contains(&format!("{}[1] 2", s.topic)));

    assert!(run("replay").contains("Leave out 1 records"));
    assert!(run("replay --error timed --execute").ends_with("Replayed 3 letters.\n"));
    assert!(run("replay --error timed --execute").ends_with("Replayed 0 letters.\n"));
    assert_eq!([0, 1].map(|partition| s.admin.log_end(&s.topic, partition).unwrap()), [3, 6]);
}

fn replay(s: &Scenario, flags: &str) -> String {
    lowmark(&s.brokers, &line(s, format!("replay --execute {flags}").trim_end())).expect(0, "").out
}

fn letters_that_are_too_young_wait_for_a_later_replay(s: &Scenario) {
    fail_all(s, 6);
    assert!(
        replay(s, &format!("--progress-group {}.daily --before 1h", s.group))
            .ends_with("Replayed 0 letters.\n")
    );
    assert!(
        replay(s, &format!("--progress-group {}.daily --before 1ms", s.group))
            .ends_with("Replayed 6 letters.\n")
    );
}

fn a_recreated_topic_is_replayed_from_its_start(s: &Scenario) {
    fail_all(s, 6);
    assert!(replay(s, "").ends_with("Replayed 6 letters.\n"));
    let letters = letter_topic(&s.topic);
    s.admin.delete_topic(&letters).unwrap();
    until(|| s.admin.create_topic(&letters, 2, &[]).is_ok());
    fail_again(s);
    assert!(replay(s, "").ends_with("Replayed 6 letters.\n"));
}

/// A consumer of partition 0 of another topic than the scenario's, which runs up to the present end.
fn consumer_of(s: &Scenario, topic: &str) -> lowmark::Builder {
    let group = format!("{}.{}", s.group, s.next_member());
    lowmark::Consumer::builder(&s.brokers, group).partitions(topic, [0]).until(End::AtStart)
}

/// Dead-letters a topic's records, and returns the plan for a replay of those letters.
fn fail_and_plan(s: &Scenario, topic: &str) -> String {
    let letters = letter_topic(topic);
    s.create_topic(&letters, 1, &[]);
    let consumer = consumer_of(s, topic).dead_letter(&*letters).build().unwrap();
    s.runtime().block_on(consumer.run(async |_: Record| Err(Failure::permanent("bad")))).unwrap();
    lowmark(&s.brokers, &format!("dead-letters replay --topic {letters}")).expect(0, "").out
}

/// Copies a topic's records, with their headers, to a new topic, and returns that one's name.
fn copy(s: &Scenario, topic: &str) -> String {
    let output = format!("{topic}.copy");
    s.create_topic(&output, 1, &[]);
    let to = output.clone();
    let copy = async move |record: Record, out: &mut Outbox| {
        let add = |message: NewMessage, it: lowmark::Header<'_>| message.header(it.name, it.value);
        out.send(record.headers().fold(NewMessage::to(&to), add));
        Ok(())
    };
    let consumer = consumer_of(s, topic).build().unwrap();
    s.runtime().block_on(consumer.run_with_output(Output::at_least_once(), copy)).unwrap();
    output
}

fn an_output_with_a_replayed_records_headers_is_replayed_to_its_own_topic(s: &Scenario) {
    fail_all(s, 2);
    replay(s, "");
    // The partition has the record that failed, and its replay.
    let output = copy(s, &s.topic);
    let plan = fail_and_plan(s, &output);
    assert!(plan.contains(&format!("2 to {output:?}")), "{plan}");

    // The replayed record itself still names the place where it first failed.
    fail_again(s);
    let list = lowmark(&s.brokers, &line(s, "list")).expect(0, "").out;
    assert_eq!(list.matches(&format!("{}[0] 0 ", s.topic)).count(), 2, "{list}");
}

fn a_letter_that_is_replayed_elsewhere_keeps_its_origin(s: &Scenario) {
    fail_all(s, 2);
    let elsewhere = format!("{}.retry", s.topic);
    s.create_topic(&elsewhere, 1, &[]);
    replay(s, &format!("--to {elsewhere}"));
    let output = copy(s, &elsewhere);
    for (topic, origin) in [(&elsewhere, &s.topic), (&output, &output)] {
        let plan = fail_and_plan(s, topic);
        assert!(plan.contains(&format!("2 to {origin:?}")), "{plan}");
    }
}

fn a_killed_replay_loses_nothing_and_does_not_loop(s: &Scenario, traffic: &Traffic) {
    const COUNT: i32 = 4000;
    fail_all(s, COUNT);
    let replay = line(s, "replay --execute");
    let total = || [0, 1].iter().map(|&it| s.admin.log_end(&s.topic, it).unwrap()).sum::<i64>();
    let watched = format!("{replay} -X client.id={}", s.group);
    let mut hold = traffic.hold(Step::After(Request::Produce));
    let mut killed = command(&s.member_brokers(), &watched).stdout(Stdio::null()).spawn().unwrap();
    // It gets one write further at a time, until it is past the letters that it may repeat.
    loop {
        until(|| hold.is_reached());
        if total() > i64::from(COUNT) + 1000 {
            break;
        }
        hold = traffic.hold(Step::After(Request::Produce));
    }
    killed.kill().and_then(|()| killed.wait()).unwrap();
    drop(hold);
    assert!(total() < i64::from(COUNT) * 2, "the kill came too late");

    // What was replayed so far fails again, and is behind the end of the replay.
    fail_again(s);
    lowmark(&s.brokers, &replay).expect(0, "");
    assert!(total() <= i64::from(COUNT) * 2 + 500, "{}", total());
    let (mut seen, mut last_of_key) = (BTreeSet::new(), [-1; 500]);
    for partition in 0..2 {
        for record in &s.admin.read(&s.topic, partition).unwrap()[COUNT as usize / 2..] {
            let number: i32 = str::from_utf8(record.payload().unwrap()).unwrap().parse().unwrap();
            if seen.insert(number) {
                let last = std::mem::replace(&mut last_of_key[number as usize % 500], number);
                assert!(last < number && number % 2 == partition, "{number} follows {last}");
            }
        }
    }
    assert_eq!(seen.len(), COUNT as usize);
}
