//! A running group moves from another client to lowmark and back, as `docs/moving.md` describes.

use lowmark_testkit::{Scenario, on_kafka, until};
use rdkafka::Message;
use rdkafka::consumer::{CommitMode, Consumer};

use crate::helpers::*;

on_kafka!(a_plain_consumer_and_lowmark_share_a_group, an_assignor_that_nobody_has_is_refused);

fn a_plain_consumer_and_lowmark_share_a_group(s: &Scenario) {
    s.create(2);
    (0..2).for_each(|partition| s.seed_commit(partition, 0, ""));
    let plain = s.admin.consumer(&s.group).unwrap();
    plain.subscribe(&[&s.topic]).unwrap();
    let poll = || plain.poll(ms(10)).and_then(Result::ok).map(|r| (r.partition(), r.offset()));
    let read = |count| {
        let mut read = Vec::new();
        until(|| {
            read.extend(poll());
            read.len() == count
        });
        read.iter().for_each(|&(partition, offset)| s.exempt(partition, offset..offset + 1));
        plain.commit_consumer_state(CommitMode::Sync).unwrap();
        read.sort();
        read
    };
    (0..2).for_each(|partition| s.fill(partition, 3));
    read(6);

    let member = s.member().with(|b| b.set("partition.assignment.strategy", "range")).run(succeed);
    until(|| poll().is_none() && member.partitions().len() == 1);
    let ours = member.partitions()[0];
    (0..2).for_each(|partition| s.fill(partition, 1));
    assert_eq!(read(1), [(1 - ours, 3)]);
    s.until_commit(ours, 4);
    member.stop();
    s.fill(ours, 1);
    assert_eq!((read(1), s.calls(ours)), (vec![(ours, 4)], vec![3]));
}

fn an_assignor_that_nobody_has_is_refused(s: &Scenario) {
    s.create(1);
    let plain = s.admin.consumer(&s.group).unwrap();
    plain.subscribe(&[&s.topic]).unwrap();
    until(|| plain.poll(ms(10)).is_some());
    let error = s.member().run(succeed).result().unwrap_err();
    assert!(error.to_string().contains("partition.assignment.strategy"), "{error}");
}
