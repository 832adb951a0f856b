//! Commits that the broker refuses for one topic, or for their size.

use lowmark::{ErrorKind, TopicPartition};
use lowmark_core::Position;
use lowmark_kafka::{Connector, ConsumerConfig, GroupClient, GroupEvent, Properties};
use lowmark_testkit::{Broker, Input, Kafka, Running, Scenario, on_kafka, until, until_eq};

use crate::helpers::*;

on_kafka!(a_deleted_topic_fails_no_commit, a_commit_that_is_larger_than_a_batch_is_split);

/// Reads the scenario's topic and another, whose one record is finished and not committed.
fn read_two_topics(s: &Scenario, other: &str) -> Running {
    s.create(1);
    s.admin.create_topic(other, 1, &[]).unwrap();
    s.write_to(other, [Input::to(0)], &[], None);
    s.fill(0, 3);
    let member = s.bare_member().timeouts(ms(1000), ms(1000));
    let both = |b: lowmark::Builder| b.partitions(&s.topic, [0]).partitions(other, [0]);
    let member = member.with(|b| both(b).manual_commits()).run(succeed);
    let watermarks = || member.control.status().partitions.into_iter().map(|p| p.watermark);
    until_eq(|| watermarks().sum::<Option<i64>>(), Some(4));
    member
}

fn a_deleted_topic_fails_no_commit(s: &Scenario) {
    let (metric, other) = (scraper(s), format!("{}.deleted", s.topic));
    let member = read_two_topics(s, &other);
    s.admin.delete_topic(&other).unwrap();
    until(|| !s.admin.topics().unwrap().contains(&other));
    let committed = futures::executor::block_on(member.control.commit()).unwrap();
    assert_eq!(committed.offsets, [(TopicPartition::new(&s.topic, 0), 3)].into());
    member.stop();
    assert_eq!((s.committed(0), metric("commit_failures_total", "")), (Some(3), Some(0.0)));
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn a_forbidden_topic_is_named_and_the_other_is_committed() {
    let kafka = Kafka::with_acls().unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), |s| {
        let member = read_two_topics(s, "forbidden");
        kafka.deny("forbidden", "Read").unwrap();
        let error = futures::executor::block_on(member.control.commit()).unwrap_err();
        assert!(error.to_string().contains("topic \"forbidden\": "), "{error}");
        assert_eq!(member.partition(0, |p| p.committed), None);
        let committed = member.control.status().partitions[1].committed;
        assert_eq!((s.committed(0), committed), (Some(3), Some(3)));
        let error = member.shut_down().unwrap_err();
        assert!(error.kind() == ErrorKind::Commit && error.to_string().contains("forbidden"));
    });
}

fn a_commit_that_is_larger_than_a_batch_is_split(s: &Scenario) {
    s.create(300);
    let config = ConsumerConfig::new(&s.brokers, &s.group, &Properties::default());
    let mut client = GroupClient::new(&Connector::default(), &config.unwrap()).unwrap();
    let partitions = Vec::from_iter((0..300).map(|number| TopicPartition::new(&s.topic, number)));
    until(|| {
        client.commit(partitions.iter().map(|it| (it, Position::at(0), "x".repeat(4096)))).unwrap();
        let mut result = None;
        until(|| {
            result = client.poll();
            matches!(result, Some(GroupEvent::Committed(_)))
        });
        // A new cluster may have no coordinator yet.
        matches!(result, Some(GroupEvent::Committed(Ok(()))))
    });
    assert_eq!(s.admin.committed(&s.group, &s.topic, 300).unwrap(), [Some(0); 300]);
}
