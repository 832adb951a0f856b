//! Logs that are hard on the memory bound. Each is read by a worker process, which records its
//! resident memory for the `Bounded` checker.

use lowmark_testkit::{
    CountedKafka, Guarantee, Input, Scenario, Traffic, on_counted_kafka, stored_batches, until,
};
use lowmark_tests::Workload;

use crate::helpers::*;

on_counted_kafka!(
    large_values_that_compress_to_nothing,
    large_values_in_many_partitions,
    compressed_json_in_many_partitions,
    a_trickle_into_a_full_partition_pins_no_replies,
    a_small_batch_that_opens_to_60_mb_is_read,
    a_batch_that_opens_past_the_limit_names_the_setting,
);

const ZSTD: (&str, &str) = ("compression.type", "zstd");

/// The bytes of a partition on the broker, and its number of batches.
fn stored(s: &Scenario, partition: i32) -> (usize, usize) {
    let batches =
        stored_batches(&CountedKafka::shared().kafka.data(), &s.topic, partition).unwrap();
    (batches.iter().map(|batch| batch.bytes).sum(), batches.len())
}

/// The whole topic fits in one small reply, and opens to six times what the process is allowed.
fn large_values_that_compress_to_nothing(s: &Scenario, _: &Traffic) {
    s.disable_checker(Guarantee::NoStall, "it stops early");
    s.create(12);
    s.write_to(&s.topic, backlog(0..12, 40, |i, _| i.payload(vec![0; 900_000])), &[ZSTD], None);
    let workload = Workload { concurrency: 8, handler_time: ms(200), ..Workload::default() };
    let mut worker = start_measured(s, workload);
    until(|| s.total_committed(12) >= 120);
    worker.stop();
}

/// One record of each partition is more than the process is allowed, and there is a slot for each.
fn large_values_in_many_partitions(s: &Scenario, traffic: &Traffic) {
    const PARTITIONS: i32 = 128;
    s.create(PARTITIONS);
    s.write(backlog(0..PARTITIONS, 2, |input, _| input.payload(vec![7; 900_000])));
    let mut worker = start_measured(s, Workload { handler_time: ms(200), ..Workload::default() });
    (0..PARTITIONS).for_each(|partition| s.until_commit(partition, 2));
    worker.stop();
    let (fetched, written) = (traffic.fetched_bytes(), PARTITIONS as usize * 2 * 900_000);
    println!("{fetched} bytes fetched, of {written} written");
    assert!((written..written * 3 / 2).contains(&fetched), "{fetched}");
}

/// One batch of each partition, once opened, is four times the budget.
fn compressed_json_in_many_partitions(s: &Scenario, _: &Traffic) {
    const PARTITIONS: i32 = 64;
    s.disable_checker(Guarantee::NoStall, "it stops early");
    s.create(PARTITIONS);
    let items = r#"{"sku":"A-1001","name":"a thing","quantity":1,"price":"9.99"},"#.repeat(14);
    let order = |input: Input, n: i64| {
        let [id, customer, trace] = [(); 3].map(|()| fastrand::u128(..));
        let head =
            format!(r#""id":"{id:032x}","customer":"{customer:032x}","trace":"{trace:032x}""#);
        input.key(n % 100).payload(format!(r#"{{{head},"items":[{items}null]}}"#))
    };
    let properties = [ZSTD, ("linger.ms", "500")];
    s.write_to(&s.topic, backlog(0..PARTITIONS, 1900, order), &properties, None);
    let ratio = 1900 * order(Input::to(0), 0).payload.unwrap().len() / stored(s, 0).0;
    println!("compressed {ratio}:1");
    assert!(ratio >= 12, "{ratio}");

    let mut worker = start_measured(s, Workload { handler_time: ms(20), ..Workload::default() });
    until(|| s.total_committed(PARTITIONS) >= 30_000);
    worker.stop();
}

/// Each reply has one small record for the full partition, beside a megabyte for the others. If
/// that record kept its reply alive, the process would hold twice what it is allowed.
fn a_trickle_into_a_full_partition_pins_no_replies(s: &Scenario, traffic: &Traffic) {
    const ROUNDS: usize = 128;
    const VALUE: usize = 64_000;
    s.create(17);
    // These fill the partition, but they are so small on the wire that it can still be fetched.
    let filling = backlog(0..1, 80, |input, _| input.key("one lane").payload(vec![0; VALUE]));
    s.write_to(&s.topic, filling, &[ZSTD], None);
    let workload = Workload { memory_budget: 4 << 20, held_partitions: 1, ..Workload::default() };
    let mut worker = start_measured(s, workload);
    until(|| !s.calls(0).is_empty());
    s.write((0..ROUNDS).flat_map(|round| {
        until(|| traffic.fetched_bytes() >= round * 16 * VALUE);
        let busy = backlog(1..17, 1, |input, _| input.payload(vec![7; VALUE]));
        keyed(["one lane"]).chain(busy)
    }));
    (1..17).for_each(|partition| s.until_commit(partition, ROUNDS as i64));
    worker.release();
    s.until_commit(0, 80 + ROUNDS as i64);
    worker.stop();
}

/// Writes one zstd batch of records that each have 100,000 zeros.
fn write_one_batch(s: &Scenario, records: i64) {
    s.create(1);
    let (count, large) = (records.to_string(), "200000000");
    let properties = [
        ZSTD,
        ("batch.num.messages", &count),
        ("linger.ms", "60000"),
        ("batch.size", large),
        ("message.max.bytes", large),
    ];
    let inputs = backlog(0..1, records, |input, _| input.payload(vec![0; 100_000]));
    s.write_to(&s.topic, inputs, &properties, None);
    let (bytes, batches) = stored(s, 0);
    assert!(bytes < 100_000 && batches == 1, "{bytes} bytes in {batches} batches");
}

fn a_small_batch_that_opens_to_60_mb_is_read(s: &Scenario, _: &Traffic) {
    write_one_batch(s, 600);
    let mut worker =
        start_measured(s, Workload { largest_batch: 60_000_000, ..Workload::default() });
    s.until_commit(0, 600);
    worker.stop();
}

fn a_batch_that_opens_past_the_limit_names_the_setting(s: &Scenario, _: &Traffic) {
    const SETTING: &str = "receive.message.max.bytes";
    write_one_batch(s, 1100);
    let member = s.member().run(succeed);
    until(|| member.has_problem(SETTING));
    assert!(member.control.status().problems.concat().replace(',', "").contains("100000000"));
    member.stop();
    assert!(s.committed(0) < Some(1100));

    let member = s.member().with(|b| b.set(SETTING, 120_000_000)).run(succeed);
    s.until_commit(0, 1100);
    member.stop();
}
