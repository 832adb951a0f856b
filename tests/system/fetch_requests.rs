//! How often the consumer asks for records, and what it does while the broker has none to give.

use std::time::{Duration, Instant};

use lowmark_testkit::{
    Fetch, Input, JavaClient, Running, Scenario, Traffic, logged, on_counted_kafka, until, until_eq,
};

use crate::helpers::*;

on_counted_kafka!(
    an_idle_consumer_sends_one_small_fetch_for_each_wait,
    large_batches_come_in_a_handful_of_fetches,
    a_long_fetch_wait_holds_up_no_lookup,
    an_open_transaction_is_waited_for,
    a_quota_is_named_as_the_problem,
    the_least_size_of_a_fetch_holds_after_a_backlog,
    a_consumer_that_stops_closes_its_fetch_session,
);

/// The broker can name a new partition in its metadata before it serves it.
fn unexpected(mut problems: Vec<String>) -> Vec<String> {
    problems.retain(|problem| !problem.contains("[1]: Broker: Not leader for partition"));
    problems
}

/// Waits for a condition, during which the member must report no problem.
#[track_caller]
fn until_without_problems(member: &Running, mut condition: impl FnMut() -> bool) {
    until(|| {
        assert_eq!(unexpected(member.control.status().problems), [""; 0]);
        condition()
    });
}

/// Waits for the next fetches and their replies.
fn next_fetches(traffic: &Traffic, count: usize) -> Vec<Fetch> {
    let start = traffic.fetches().len();
    let next = || Vec::from_iter(traffic.fetches().into_iter().skip(start).take(count));
    until_eq(|| next().iter().filter(|fetch| fetch.reply_bytes.is_some()).count(), count);
    next()
}

fn size(fetch: &Fetch) -> usize {
    fetch.request_bytes + fetch.reply_bytes.unwrap_or(0)
}

fn an_idle_consumer_sends_one_small_fetch_for_each_wait(s: &Scenario, traffic: &Traffic) {
    const WAIT: Duration = ms(500);
    // The scenario does not watch this topic, whose commits would be much work to poll.
    s.admin.create_topic(&s.topic, 1000, &[]).unwrap();
    let largest_idle_fetch = |partitions: i32| {
        let member = s.bare_member().with(|b| {
            b.partitions(&s.topic, 0..partitions).set("topic.metadata.refresh.interval.ms", 30_000)
        });
        let member = member.run(succeed);
        until_eq(|| member.partitions().len(), partitions as usize);
        // The first fetches tell the broker of the partitions, and find that they have no records.
        // A partition that is found during a long poll is polled by itself until the next one.
        let is_idle = |fetch: &Fetch| size(fetch) < 1000 && fetch.max_wait == WAIT;
        until(|| next_fetches(traffic, 3).iter().all(is_idle));
        let fetches = next_fetches(traffic, 7);
        member.stop();
        let (time, largest) = (fetches[6].sent - fetches[0].sent, fetches.iter().map(size).max());
        println!("{partitions} partitions: 6 fetches in {time:?}, of at most {largest:?} bytes");
        assert!(fetches.iter().all(|fetch| fetch.max_wait == WAIT), "{fetches:#?}");
        assert!(time >= 5 * WAIT, "{fetches:#?}");
        largest
    };
    assert_eq!(largest_idle_fetch(1), largest_idle_fetch(1000));
    s.admin.delete_topic(&s.topic).unwrap();
}

fn large_batches_come_in_a_handful_of_fetches(s: &Scenario, traffic: &Traffic) {
    s.create(16);
    let inputs = backlog(0..16, 6, |input, _| input.payload(vec![7; 300_000]));
    s.write_to(&s.topic, inputs, &[("batch.num.messages", "1")], None);
    let member = s.member().run(succeed);
    (0..16).for_each(|partition| s.until_commit(partition, 6));
    member.stop();
    // Fetches without records follow for as long as the commit takes.
    let fetches = traffic.fetches();
    let needed = fetches.iter().rposition(|fetch| fetch.reply_bytes > Some(300_000)).unwrap() + 1;
    println!("{needed} fetches, {} bytes", traffic.fetched_bytes());
    assert!(needed <= 10, "{fetches:#?}");
    assert!(traffic.fetched_bytes() <= 96 * 300_000 * 3 / 2);
}

/// Partition 0 has no backlog, so it is in a long poll when the other one catches up.
fn the_least_size_of_a_fetch_holds_after_a_backlog(s: &Scenario, traffic: &Traffic) {
    const WAIT: Duration = ms(3000);
    s.create(2);
    let inputs = backlog(1..2, 20, |input, _| input.payload(vec![7; 100_000]));
    s.write_to(&s.topic, inputs, &[("batch.num.messages", "1")], None);
    let member = s.member().with(|b| {
        let b = b.set("max.partition.fetch.bytes", 500_000);
        b.set("fetch.min.bytes", 400_000).set("fetch.wait.max.ms", WAIT.as_millis())
    });
    let member = member.run(succeed);
    s.until_commit(1, 20);
    let (before, began) = (traffic.fetches().len(), Instant::now());
    (0..5).for_each(|_| (0..2).for_each(|partition| s.fill(partition, 1)));
    s.until_commit(0, 5);
    s.until_commit(1, 25);
    let fetches = traffic.fetches().len() - before;
    let most = 2 + began.elapsed().div_duration_f64(WAIT) as usize;
    assert!(fetches <= most, "{fetches} fetches, where {most} would do");
    member.stop();
}

fn a_consumer_that_stops_closes_its_fetch_session(s: &Scenario, traffic: &Traffic) {
    s.create(1);
    let member = s.member().run(succeed);
    let last_session = || traffic.fetches().last().and_then(|fetch| fetch.session);
    until(|| last_session().is_some_and(|(_, epoch)| epoch > 0));
    let (id, _) = last_session().unwrap();
    member.stop();
    let is_close = |fetch: &Fetch| fetch.session == Some((id, -1)) && fetch.reply_bytes.is_some();
    until(|| traffic.fetches().iter().any(is_close));
}

fn a_long_fetch_wait_holds_up_no_lookup(s: &Scenario, traffic: &Traffic) {
    const WAIT: Duration = ms(10_000);
    s.create(1);
    let member = s.member().with(|b| b.set("fetch.wait.max.ms", WAIT.as_millis())).run(succeed);
    let is_waiting = |fetch: &Fetch| {
        fetch.max_wait == WAIT && fetch.reply_bytes.is_none() && fetch.sent.elapsed() > WAIT / 10
    };
    let mut waiting = None;
    until(|| {
        waiting = traffic.fetches().iter().position(is_waiting);
        waiting.is_some()
    });
    // The new partition's start is looked up while that fetch waits.
    s.grow(2);
    s.fill(1, 3);
    until_without_problems(&member, || s.committed(1) == Some(3));
    until_without_problems(&member, || !is_waiting(&traffic.fetches()[waiting.unwrap()]));
    s.fill(0, 3);
    until_without_problems(&member, || s.committed(0) == Some(3));
    member.stop();
    assert_eq!(unexpected(logged(&[&s.group])), [""; 0]);
}

/// A fetcher that starts the partition again names it in a request, which is then larger.
fn an_open_transaction_is_waited_for(s: &Scenario, traffic: &Traffic) {
    let fetches = hold_a_transaction_open(s, traffic);
    let shape = |fetch: &Fetch| (fetch.connection, fetch.request_bytes, fetch.max_wait);
    assert!(fetches.iter().all(|fetch| shape(fetch) == shape(&fetches[0])), "{fetches:#?}");
}

/// Returns the fetches that were made while the consumer waited for the transaction's end.
fn hold_a_transaction_open(s: &Scenario, traffic: &Traffic) -> Vec<Fetch> {
    const OPEN_FOR: Duration = ms(10_000);
    s.create(1);
    s.fill(0, 2);
    let producer = s.admin.producer(&s.topic, &[("transactional.id", &s.topic)]).unwrap();
    producer.begin_transaction().unwrap();
    producer.write(&s.topic, vec![Input::to(0); 3]).unwrap();
    let member = s.member().run(succeed);
    s.until_commit(0, 2);
    next_fetches(traffic, 2);

    let (start, before) = (Instant::now(), traffic.fetches().len());
    until_without_problems(&member, || start.elapsed() > OPEN_FOR);
    let fetches = traffic.fetches().split_off(before);
    assert!(!fetches.is_empty());
    assert_eq!((s.calls(0), s.committed(0)), (all(0..2), Some(2)));

    producer.end_transaction(true).unwrap();
    s.until_commit(0, 6);
    member.stop();
    assert_eq!(s.expect_log_contents(0), 5);
    assert_eq!(s.calls(0), all(0..5));
    assert_eq!([logged(&[&s.group]), logged(&[&s.topic])].concat(), [""; 0]);
    fetches
}

fn a_quota_is_named_as_the_problem(s: &Scenario, _: &Traffic) {
    let mut java = JavaClient::start(&s.brokers).unwrap();
    java.set_fetch_quota(&s.group, Some(100_000)).unwrap();
    s.create(1);
    let inputs = backlog(0..1, 500, |input, _| input.payload([7; 10_000]));
    s.write_to(&s.topic, inputs, &[("batch.size", "65536")], None);
    let member = s.member().run(succeed);
    let is_throttled = || {
        let problems = member.control.status().problems;
        assert!(problems.iter().all(|problem| problem.contains("throttles")), "{problems:?}");
        !problems.is_empty()
    };
    until(is_throttled);
    java.set_fetch_quota(&s.group, None).unwrap();
    until(|| !is_throttled() && s.committed(0) == Some(500));
    member.stop();
}
