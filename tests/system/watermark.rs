//! The watermark moves across finished records and gaps, and nothing else.

use lowmark::{Decision, Record};
use lowmark_testkit::{Gate, Input, Scenario, on_both, on_kafka, until, until_eq};

use rdkafka::consumer::Consumer;

use crate::helpers::*;

on_both!(follows_the_lowest_unfinished_record, stays_before_a_failure);
on_kafka!(passes_a_trailing_marker, passes_a_long_aborted_run, passes_what_compaction_removed);

fn follows_the_lowest_unfinished_record(s: &Scenario) {
    s.create(1);
    s.fill(0, 4);
    let gates: [Gate; 4] = Default::default();
    let inner = gates.clone();
    let member = s.member().run(async move |record: Record| {
        inner[record.offset() as usize].pass().await;
        Ok(())
    });
    for (release, watermark, finished) in
        [(0, 1, None), (1, 2, None), (3, 2, Some(3)), (2, 4, None)]
    {
        gates[release].open();
        s.until_checkpoint(0, watermark, finished);
    }
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 3]);
}

fn stays_before_a_failure(s: &Scenario) {
    s.create(1);
    s.fill(0, 3);
    let member = s.member();
    let recorder = member.recorder.clone();
    let skip_2 = move |record: &Record, _: &_, decision| {
        recorder.decided(record, if record.offset() == 2 { Decision::Skip } else { decision })
    };
    let member = member.with(|b| b.on_failure(skip_2)).run(stuck_on(|r| r.offset() > 0));
    s.until_checkpoint(0, 1, [2]);
    member.stop();

    let member = s.member().run(succeed);
    s.until_commit(0, 3);
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 1, 2]);
}

fn passes_a_trailing_marker(s: &Scenario) {
    s.create(1);
    s.write_to(&s.topic, vec![Input::to(0); 3], &[], Some(true));
    let (gate, handler) = holding(|record| record.offset() == 1);
    let member = s.member().run(handler);
    s.until_commit(0, 1);
    gate.open();
    s.until_commit(0, 4);
    until_eq(|| member.partition(0, |p| p.lag), Some(0));
    member.stop();
}

fn passes_a_long_aborted_run(s: &Scenario) {
    s.create(1);
    s.fill(0, 1);
    s.write_to(&s.topic, vec![Input::to(0); 1000], &[("compression.type", "gzip")], Some(false));
    until_eq(
        || s.admin.consumer("ends").unwrap().fetch_watermarks(&s.topic, 0, HOUR).ok(),
        Some((0, 1002)),
    );
    s.fill(0, 1);
    let member = s.member().run(succeed);
    s.until_commit(0, 1003);
    member.stop();
    assert_eq!(s.calls(0), [0, 1002]);
}

fn passes_what_compaction_removed(s: &Scenario) {
    let settings =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    s.create_topic(&s.topic, 1, &settings);
    s.write(keyed(["a", "b", "x", "c", "d", "y", "e", "f"]));
    let member = s.member().run(stuck_on(|r| [2, 5, 7].contains(&r.offset())));
    s.until_checkpoint(0, 2, [3, 4, 6]);
    member.stop();

    // 8 and 9 replace 2 and 5, once 10 has closed their segment.
    s.write(keyed(["x", "y"]));
    s.write(keyed(["z"]));
    until(|| s.admin.read(&s.topic, 0).unwrap().len() == 9);
    s.exempt(0, 2..3);
    s.exempt(0, 5..6);
    let member = s.member().run(succeed);
    s.until_commit(0, 11);
    member.stop();
    assert_eq!(s.calls(0), [0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10]);
}
