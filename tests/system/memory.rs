//! Back-pressure, and the bound on memory.

use lowmark_testkit::{Input, Scenario, on_both, on_embedded, on_kafka, until, until_eq};
use lowmark_tests::Workload;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::helpers::*;

on_both!(a_full_partition_holds_back_no_other, a_record_larger_than_the_budget_runs);
on_embedded!(a_fetch_error_behind_a_full_partition_is_not_lost);
on_kafka!(a_backlog_of_many_budgets_stays_out_of_resident_memory);

/// Each partition has 32 budgets' worth, which is twice what the whole process is allowed. The
/// consumer reads all of partition 1 while partition 0 is held, so it has had the time to read all
/// of partition 0 as well.
fn a_backlog_of_many_budgets_stays_out_of_resident_memory(s: &Scenario) {
    const RECORDS: i32 = 8192;
    s.create(2);
    s.write((0..2 * RECORDS).map(|n| Input::to(n % 2).key(n % 100).payload([7; 16 << 10])));
    let workload = Workload { memory_budget: 4 << 20, held_partitions: 1, ..Workload::default() };
    let mut worker = start_measured(s, workload);
    s.until_commit(1, RECORDS.into());
    worker.release();
    s.until_commit(0, RECORDS.into());
    worker.stop();
}

fn a_full_partition_holds_back_no_other(s: &Scenario) {
    // In key order its lane would be parked, and the partition would not stay full.
    s.set_order(lowmark::Order::Partition);
    s.create(2);
    s.write((0..6000).map(|n| Input::to(n % 2).key("one lane").payload([0; 1000])));
    let (gate, handler) = holding(|record| record.partition() == 0);
    let member = s.member().memory_budget(256 << 10, 0).run(handler);
    s.until_commit(1, 3000);
    // The decoded records have three quarters of the budget, and partition 1 keeps a sixteenth of
    // that. So 180 KiB are left, and a record counts as more than 1,120 bytes.
    until(|| member.partition(0, |p| Some(p.buffered)) > Some(150));
    assert!(member.partition(0, |p| Some(p.buffered)) <= Some((180 << 10) / 1120));

    // Its lag stays fresh, though nothing is fetched for it.
    s.fill(0, 5);
    until_eq(|| member.partition(0, |p| p.lag), Some(3005));
    gate.open();
    s.until_commit(0, 3005);
    member.stop();
}

fn a_record_larger_than_the_budget_runs(s: &Scenario) {
    s.create(1);
    s.write([10, 900_000, 10, 900_000].map(|size| Input::to(0).payload(vec![0; size])));
    let member = s.member().memory_budget(4096, 900_000).run(succeed);
    s.until_commit(0, 4);
    member.stop();
}

fn a_fetch_error_behind_a_full_partition_is_not_lost(s: &Scenario) {
    s.create(1);
    s.fill(0, 300);
    let (gate, handler) = holding(|_| true);
    let member = s.member().memory_budget(1, 1000).run(handler);
    until_eq(|| s.calls(0), [0]);
    let out_of_range = RDKafkaRespErr::RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE;
    s.embedded().fail_next(RDKafkaApiKey::Fetch, &[out_of_range]);
    // The lag is refreshed every 3 s.
    s.fill(0, 2);
    until_eq(|| member.partition(0, |p| p.lag), Some(302));
    gate.open();
    s.until_commit(0, 302);
    member.stop();
}
