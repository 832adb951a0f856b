//! Which partitions are read, and from where.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::Start;
use lowmark_testkit::{Guarantee, Input, Scenario, on_both, on_kafka, until, until_eq};

use crate::helpers::*;

on_both!(
    several_topics,
    a_pattern_finds_new_topics,
    fixed_partitions,
    latest_starts_at_the_end_and_stays_there
);
on_kafka!(a_new_partition_is_read_whole_even_from_latest, a_start_time_finds_its_offset);

fn total_committed(member: &lowmark_testkit::Running) -> i64 {
    member.control.status().partitions.iter().filter_map(|partition| partition.committed).sum()
}

fn create_with_three(s: &Scenario, topic: &str) {
    s.create_topic(topic, 1, &[]);
    s.write_to(topic, vec![Input::to(0).key("same"); 3], &[], None);
}

fn several_topics(s: &Scenario) {
    let other = format!("{}.other", s.topic);
    [&s.topic, &other].into_iter().for_each(|topic| create_with_three(s, topic));
    let member = s.member().with(|b| b.topic(&other).topic(&other)).run(succeed);
    until_eq(|| total_committed(&member), 6);
    member.stop();
}

fn a_pattern_finds_new_topics(s: &Scenario) {
    s.create_topic(&format!("{}-1-not", s.topic), 1, &[]);
    create_with_three(s, &format!("{}-1", s.topic));
    let member = s.bare_member().with(|b| s.classic(b).topic_pattern(format!("{}-[0-9]", s.topic)));
    let member = member.run(succeed);
    until_eq(|| total_committed(&member), 3);
    create_with_three(s, &format!("{}-2", s.topic));
    until_eq(|| total_committed(&member), 6);
    assert_eq!(member.partitions(), [0, 0]);
    member.stop();
}

fn fixed_partitions(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "partition 1 is nobody's");
    s.create(3);
    (0..3).for_each(|partition| s.fill(partition, 4));
    let member = s.bare_member().with(|b| b.partitions(&s.topic, [2, 0, 2])).run(succeed);
    [0, 2].into_iter().for_each(|partition| s.until_commit(partition, 4));
    member.stop();
    assert_eq!((s.committed(1), s.calls(1)), (None, vec![]));
}

fn latest_starts_at_the_end_and_stays_there(s: &Scenario) {
    s.create(1);
    s.fill(0, 5);
    s.exempt(0, 0..5);
    let member = || {
        s.bare_member()
            .with(|b| b.partitions(&s.topic, [0]).start(Start::Latest).commit_interval(HOUR))
    };
    let first = member().run(succeed);
    s.until_commit(0, 5);
    first.stop();

    s.fill(0, 2);
    let second = member().run(succeed);
    until_eq(|| s.calls(0), [5, 6]);
    second.stop();
}

fn a_new_partition_is_read_whole_even_from_latest(s: &Scenario) {
    s.create(1);
    let member =
        s.member().with(|b| b.start(Start::Latest).set("topic.metadata.refresh.interval.ms", 5000));
    let member = member.run(succeed);
    until(|| member.control.status().is_ready());
    s.grow(2);
    s.fill(1, 3);
    s.until_commit(1, 3);
    member.stop();
    assert_eq!(s.calls(1), [0, 1, 2]);
}

fn a_start_time_finds_its_offset(s: &Scenario) {
    s.create(2);
    let now = SystemTime::now();
    let aged = |partition, hours: u32| {
        let time = (now - hours * HOUR).duration_since(UNIX_EPOCH).unwrap();
        Input { timestamp: Some(time.as_millis() as i64), ..Input::to(partition) }
    };
    s.write([aged(0, 5), aged(0, 4), aged(0, 2), aged(0, 1), aged(1, 5)]);
    s.exempt(0, 0..2);
    s.exempt(1, 0..1);
    let member = s.member().with(|b| b.start(Start::At(now - 3 * HOUR))).run(succeed);
    s.until_commit(0, 4);
    s.until_commit(1, 1);
    member.stop();
    assert_eq!((s.calls(0), s.calls(1)), (vec![2, 3], vec![]));
}
