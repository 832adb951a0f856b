//! Which topics a pattern reads.

use lowmark_testkit::{Input, Running, Scenario, on_kafka, until, until_eq};

use crate::helpers::*;

on_kafka!(under_the_cooperative_protocol, under_the_eager_protocol, under_the_consumer_protocol);

fn topics(member: &Running) -> Vec<String> {
    let read = member.control.status().partitions.into_iter().filter(|p| p.committed == Some(1));
    read.map(|status| status.partition.topic().rsplit("topic").next().unwrap().to_owned()).collect()
}

fn follow_the_matching_topics(s: &Scenario, (name, value): (&str, &str)) {
    let create = |end: &str| {
        let topic = format!("{}{end}", s.topic);
        s.create_topic(&topic, 1, &[]);
        s.admin.write(&topic, [Input::to(0)], &[], None).unwrap();
    };
    create("_d");
    let pattern = format!(r"{}_\d+|.*consumer_offsets", s.topic);
    let consumer = lowmark::Consumer::builder(&s.brokers, &s.group);
    let settings = |_| {
        let builder = consumer.set(name, value).set("topic.metadata.refresh.interval.ms", 200);
        // A classic member that only falls silent must not pass for one that has left.
        let builder = match name {
            "group.protocol" => builder,
            _ => builder.set("session.timeout.ms", 290_000),
        };
        builder.topic_pattern(pattern).commit_interval(ms(50))
    };
    let member = s.bare_member().with(settings).start(|consumer| consumer.run(succeed));
    until(|| member.control.status().is_ready());
    create("_1");
    until_eq(|| topics(&member), vec!["_1".to_owned()]);
    create("_22");
    until_eq(|| topics(&member), ["_1", "_22"].map(String::from).to_vec());
    s.admin.delete_topic(&format!("{}_1", s.topic)).unwrap();
    until_eq(|| member.control.status().partitions.len(), 1);
    until_eq(|| topics(&member), vec!["_22".to_owned()]);

    s.admin.delete_topic(&format!("{}_22", s.topic)).unwrap();
    s.until_members(&[]);
    let status = || member.control.status();
    until_eq(|| (status().partitions.len(), status().problems), (0, vec![]));
    assert!(status().is_ready());
    create("_3");
    until_eq(|| topics(&member), vec!["_3".to_owned()]);
    member.stop();
}

fn under_the_cooperative_protocol(s: &Scenario) {
    follow_the_matching_topics(s, ("partition.assignment.strategy", "cooperative-sticky"));
}

fn under_the_eager_protocol(s: &Scenario) {
    follow_the_matching_topics(s, ("partition.assignment.strategy", "range"));
}

fn under_the_consumer_protocol(s: &Scenario) {
    follow_the_matching_topics(s, ("group.protocol", "consumer"));
}
