//! Writes a program's records, and says which part of the log its members read.

use std::time::{SystemTime, UNIX_EPOCH};

use lowmark::{Builder, End, Start};
use lowmark_testkit::{Input, Producer, Scenario, until_eq};

use super::features::Feature::*;
use super::features::Program;
use super::handler::{PARTITIONS, RECORDS, Workload};
use crate::helpers::{HOUR, succeed};

/// Returns the producer of a transaction that is still open, if the program has one.
pub(super) fn write(s: &Scenario, program: Program, workload: &Workload) -> Option<Producer> {
    if program.has(NewTopic) {
        begin_group_on_another_topic(s, program);
    }
    s.create_topic(
        &s.topic,
        PARTITIONS,
        &[("message.timestamp.after.max.ms", &i64::MAX.to_string())],
    );
    let mut inputs = Vec::from_iter(workload.inputs());
    if program.has(UntilTime) {
        let far_ahead = (SystemTime::now() + HOUR * 2000).duration_since(UNIX_EPOCH).unwrap();
        inputs[10].timestamp = Some(far_ahead.as_millis() as i64);
    }
    let open = program.has(UntilTransactionEnds).then(|| {
        let producer = s.admin.producer(&s.topic, &[("transactional.id", &s.topic)]).unwrap();
        producer.begin_transaction().unwrap();
        let first: Input = inputs.remove((PARTITIONS - 1) as usize * RECORDS as usize);
        producer.write(&s.topic, [first]).unwrap();
        producer
    });
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    open
}

fn begin_group_on_another_topic(s: &Scenario, program: Program) {
    let old = format!("{}-old", s.topic);
    s.create_topic(&old, 1, &[]);
    let member = s.bare_member().with(|builder| subscribe(s, program, builder)).run(succeed);
    until_eq(|| s.admin.committed(&s.group, &old, 1).ok(), Some(vec![Some(0)]));
    member.stop();
}

pub(super) fn subscribe(s: &Scenario, program: Program, builder: Builder) -> Builder {
    let builder = s.classic(builder);
    if program.has(NewTopic) {
        return builder.topic_pattern(format!("{}(-old)?", s.topic)).start(Start::Latest);
    }
    match builder.topic(&s.topic) {
        builder if program.has(UntilTime) => builder.until(End::At(SystemTime::now())),
        builder if program.is_bounded() => builder.until(End::AtStart),
        builder => builder,
    }
}
