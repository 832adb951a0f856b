//! `lowmark dead-letters`.

use std::collections::BTreeSet;
use std::process::Stdio;

use lowmark::{End, Failure, Record};
use lowmark_testkit::{Input, Scenario, letter_topic, on_kafka, until};
use rdkafka::Message;

use crate::helpers::*;

on_kafka!(
    letters_are_chosen_by_origin_error_and_time,
    a_killed_replay_loses_nothing_and_does_not_loop,
    letters_that_are_too_young_wait_for_a_later_replay,
    a_recreated_topic_is_replayed_from_its_start,
);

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

fn a_killed_replay_loses_nothing_and_does_not_loop(s: &Scenario) {
    const COUNT: i32 = 20_000;
    fail_all(s, COUNT);
    let replay = line(s, "replay --execute");
    let total = || [0, 1].iter().map(|&it| s.admin.log_end(&s.topic, it).unwrap()).sum::<i64>();
    let watcher = s.admin.consumer("watcher").unwrap();
    let mut killed = command(&s.brokers, &replay).stdout(Stdio::null()).spawn().unwrap();
    until(|| {
        let ends = rdkafka::consumer::Consumer::fetch_watermarks(
            &watcher,
            &s.topic,
            0,
            std::time::Duration::from_secs(9),
        );
        ends.unwrap().1 > i64::from(COUNT / 2)
    });
    killed.kill().and_then(|()| killed.wait()).unwrap();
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
