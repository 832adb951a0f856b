//! What finished behind a stuck record does not run again, and no other metadata skips a record.

use lowmark::{Order, Record};
use lowmark_testkit::{
    Broker, Guarantee, Kafka, KafkaOptions, Scenario, logged, on_both, on_embedded, until, until_eq,
};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::helpers::*;

on_both!(
    a_restart_does_not_repeat_finished_records,
    is_carried_until_it_is_read_past,
    unusable_metadata_is_ignored,
    one_that_does_not_fit_is_cut,
);
on_embedded!(a_commit_refused_for_its_size_is_retried_before_the_caller_hears);

fn a_restart_does_not_repeat_finished_records(s: &Scenario) {
    s.create(1);
    s.fill(0, 2000);
    let member = s.member().run(stuck_on(|r| r.offset() % 700 == 5));
    s.until_checkpoint(0, 5, (5..2000).filter(|offset| offset % 700 != 5));
    member.stop();

    let member = s.member().run(succeed);
    s.until_checkpoint(0, 2000, []);
    member.stop();
    assert_eq!(s.calls(0).len(), 2003);
}

fn is_carried_until_it_is_read_past(s: &Scenario) {
    s.create(1);
    s.fill(0, 250);
    s.exempt(0, 150..201);
    s.seed_commit(0, 100, &checkpoint(100, Order::Key, &[(150, 200)]));
    // This budget holds one record, so nothing after 101 is read.
    let member = s.member().memory_budget(1, 1000).run(stuck_on(|r| r.offset() == 101));
    s.until_checkpoint(0, 101, 150..=200);
    until_eq(|| s.calls(0), [100, 101]);
    member.stop();

    let member = s.member().run(succeed);
    s.until_commit(0, 250);
    member.stop();
    assert_eq!(s.calls(0), all([100, 101].into_iter().chain(101..150).chain(201..250)));
}

fn unusable_metadata_is_ignored(s: &Scenario) {
    s.disable_checker(Guarantee::NoSkip, "the test's own commits claim what has not run");
    s.disable_checker(
        Guarantee::NoNeedlessReplay,
        "the records that those commits claim have to run",
    );
    let good = checkpoint(5, Order::Key, &[(6, 8)]);
    let cases = [
        ("hello".to_owned(), "lowmark did not write it"),
        (good[..good.len() - 2].to_owned(), "it is damaged"),
        (good.replace("lowmark1:", "lowmark3:"), "version is unknown"),
        (checkpoint(4, Order::Key, &[(6, 8)]), "another offset"),
        (checkpoint(5, Order::Unordered, &[(6, 8)]), "looser order"),
        (checkpoint(5, Order::Key, &[(6, 2_000_000)]), "beyond the log's end"),
    ];
    s.create(cases.len() as i32);
    for (partition, (metadata, _)) in (0..).zip(&cases) {
        s.fill(partition, 10);
        s.seed_commit(partition, 5, metadata);
    }
    let member = s.member().run(succeed);
    for (partition, (_, reason)) in (0..).zip(&cases) {
        s.until_commit(partition, 10);
        assert_eq!(s.calls(partition), all(5..10), "{reason}");
        assert_eq!(logged(&[&format!("{}[{partition}]", s.topic), reason]).len(), 1, "{reason}");
    }
    member.stop();
}

fn fails(record: &Record) -> bool {
    record.offset() == 0 || fastrand::Rng::with_seed(record.offset() as u64).bool()
}

fn one_that_does_not_fit_is_cut(s: &Scenario) {
    let metric = scraper(s);
    s.create(1);
    s.fill(0, 100_000);
    let member = s.member().memory_budget(32 << 20, 0).with(|b| b.commit_interval(ms(500)));
    let member = member.run(stuck_on(fails));
    let failing =
        (0..100_000).filter(|&offset| fails(&Record::builder().offset(offset).build())).count();
    until_eq(|| member.partition(0, |p| Some((p.buffered, p.failing))), Some((failing, failing)));
    let committed = futures::executor::block_on(member.control.commit()).unwrap();
    assert_eq!(Vec::from_iter(committed.offsets.into_values()), [0]);
    until(|| metric("cut_checkpoints_total", "") > Some(0.0));
    let cut = member.partition(0, |p| Some(p.cut_records as usize)).unwrap();
    assert!((20_000..=100_000 - failing).contains(&cut), "{cut}");
    until_eq(|| metric("partition_cut_records", ""), Some(cut as f64));
    assert!(!logged(&[&s.group, "is cut to fit its limit", "finished records again"]).is_empty());
    member.stop();
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real`"]
fn one_is_cut_to_a_brokers_small_limit() {
    let properties = "offset.metadata.max.bytes=64".to_owned();
    let kafka = Kafka::start(KafkaOptions { properties, ..Default::default() }).unwrap();
    Scenario::run(Broker::Kafka(kafka.address()), one_that_does_not_fit_is_cut);
}

fn a_commit_refused_for_its_size_is_retried_before_the_caller_hears(s: &Scenario) {
    s.create(1);
    s.fill(0, 10);
    let member = s.member().with(|b| b.manual_commits()).run(succeed);
    until_eq(|| member.partition(0, |p| p.watermark), Some(10));
    let too_large = RDKafkaRespErr::RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE;
    s.embedded().fail_next(RDKafkaApiKey::OffsetCommit, &[too_large]);
    futures::executor::block_on(member.control.commit()).unwrap();
    assert_eq!(s.committed(0), Some(10));
    member.stop();
}
