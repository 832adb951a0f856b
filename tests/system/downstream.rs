//! A downstream that is overloaded, down or hangs, and bad records that look like that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use lowmark::{Batching, Builder, Failure, Message, Outbox, Output, Record, ThrottleReason};
use lowmark_testkit::{
    Guarantee, Input, Running, Scenario, logged, noted, on_both, on_embedded, on_kafka, until,
    until_eq,
};
use tokio::sync::Semaphore;

use crate::helpers::*;

on_both!(an_outage_is_shown_and_gives_no_record_up);
on_kafka!(exactly_once_outputs_wait_an_outage_out);
on_embedded!(
    batches_wait_an_outage_out,
    without_the_throttle_every_failure_counts,
    an_overload_lowers_the_limit_and_gives_no_record_up,
    many_bad_records_reach_the_dead_letter_topic,
    a_run_of_bad_records_reaches_the_dead_letter_topic,
    bad_records_at_the_end_reach_the_dead_letter_topic,
    one_success_ends_what_was_taken_for_an_outage,
    a_shutdown_does_not_wait_for_an_outage,
    handlers_that_hang_are_named,
    a_topic_with_a_priority_gets_its_part_of_the_slots,
);

const RECORDS: i64 = 1000;

/// It is down until the test says otherwise.
#[derive(Clone, Default)]
struct Downstream {
    is_up: Arc<AtomicBool>,
    calls: Arc<AtomicUsize>,
}

impl Downstream {
    fn call(&self) -> Result<(), Failure> {
        self.calls.fetch_add(1, SeqCst);
        if self.is_up.load(SeqCst) { Ok(()) } else { Err("it is down".into()) }
    }

    /// Waits for the outage, and for as many probes as would use up a record's attempts.
    fn come_back_later(&self, s: &Scenario, member: &Running) {
        until(|| reason(member) == Some(ThrottleReason::Outage));
        let calls = self.calls.load(SeqCst);
        until(|| self.calls.load(SeqCst) >= calls + 8);
        self.is_up.store(true, SeqCst);
        s.until_commit(0, RECORDS);
    }
}

fn reason(member: &Running) -> Option<ThrottleReason> {
    member.control.status().throttle.map(|it| it.reason)
}

fn create(s: &Scenario, records: i64) {
    s.create(1);
    s.create_topic(&letters(s), 1, &[]);
    s.write(keyed(0..records));
}

fn letters(s: &Scenario) -> String {
    format!("{}.dead", s.topic)
}

fn lettered(s: &Scenario) -> Vec<i64> {
    let letters = s.admin.read(&letters(s), 0).unwrap();
    let key = |it| str::from_utf8(rdkafka::Message::key(it).unwrap()).unwrap().parse().unwrap();
    let mut keys = Vec::from_iter(letters.iter().map(key));
    keys.sort_unstable();
    keys
}

fn giving_up(s: &Scenario) -> impl FnOnce(Builder) -> Builder {
    |b| b.max_attempts(3).dead_letter(letters(s))
}

fn an_outage_is_shown_and_gives_no_record_up(s: &Scenario) {
    let (metric, downstream) = (scraper(s), Downstream::default());
    create(s, RECORDS);
    let inner = downstream.clone();
    let member = s.member().with(giving_up(s)).run(async move |_: Record| inner.call());
    until(|| member.has_problem("the downstream seems to be down"));
    assert_eq!((member.control.status().limit, member.control.status().concurrency), (0, 256));
    until_eq(
        || {
            [
                metric("throttled", "outage"),
                metric("throttled", "overload"),
                metric("slot_limit", ""),
            ]
        },
        [1.0, 0.0, 0.0].map(Some),
    );
    assert!(downstream.calls.load(SeqCst) < RECORDS as usize / 2);

    downstream.come_back_later(s, &member);
    until(|| !member.has_problem("seems to be down"));
    until_eq(
        || (reason(&member), metric("throttled", "outage"), metric("slot_limit", "")),
        (None, Some(0.0), Some(256.0)),
    );
    member.stop();
    assert_eq!(lettered(s), [0; 0]);
    let lines =
        [logged(&[&s.group, "seems to be down"]), noted(&[&s.group, "the outage has ended"])]
            .map(|it| it.len());
    assert_eq!(lines, [1, 1]);
}

fn batches_wait_an_outage_out(s: &Scenario) {
    let downstream = Downstream::default();
    create(s, RECORDS);
    let (inner, batching) = (downstream.clone(), Batching::new(100, ms(5)));
    let member = s.member().with(giving_up(s)).with(|b| b.backoff(ms(300), ms(300)));
    let member = member.run_batch(batching, async move |_: Vec<Record>| inner.call());
    downstream.come_back_later(s, &member);
    member.stop();
    assert_eq!(lettered(s), [0; 0]);
}

fn exactly_once_outputs_wait_an_outage_out(s: &Scenario) {
    let (downstream, out) = (Downstream::default(), format!("{}.out", s.topic));
    create(s, RECORDS);
    s.create_topic(&out, 1, &[]);
    let (inner, topic) = (downstream.clone(), out.clone());
    let handler = async move |record: Record, outbox: &mut Outbox| {
        outbox.send(Message::to(&topic).key(record.key()));
        inner.call()
    };
    [Guarantee::NoSkip, Guarantee::NoStall]
        .into_iter()
        .for_each(|it| s.disable_checker(it, "the outputs are counted instead"));
    let member = s
        .member()
        .with(giving_up(s))
        .start(|it| it.run_with_output(Output::exactly_once(), handler));
    downstream.come_back_later(s, &member);
    member.stop();
    until_eq(|| s.admin.read(&out, 0).unwrap().len(), RECORDS as usize);
    assert_eq!(lettered(s), [0; 0]);
}

fn without_the_throttle_every_failure_counts(s: &Scenario) {
    create(s, RECORDS);
    let member = s.member().with(giving_up(s)).with(|b| b.throttle_on_failure(false));
    let member = member.run(async |_: Record| Err("it is down".into()));
    s.until_commit(0, RECORDS);
    assert_eq!((reason(&member), member.control.status().limit), (None, 256));
    member.stop();
    assert_eq!((lettered(s), s.calls(0).len()), (all(0..RECORDS), 3 * RECORDS as usize));
}

fn an_overload_lowers_the_limit_and_gives_no_record_up(s: &Scenario) {
    let (metric, workers) = (scraper(s), Arc::new(Semaphore::new(20)));
    create(s, 3000);
    let member =
        s.member().with(giving_up(s)).with(|b| b.concurrency(200)).run(async move |_: Record| {
            let _worker = workers.try_acquire()?;
            tokio::time::sleep(ms(30)).await;
            Ok(())
        });
    until(|| {
        metric("throttled", "overload") == Some(1.0) && metric("call_rate_limit", "") > Some(0.0)
    });
    until(|| (1..=30).contains(&member.control.status().limit));
    s.until_commit(0, 3000);
    member.stop();
    assert_eq!(lettered(s), [0; 0]);
    assert!(s.calls(0).len() < 4500, "{} calls", s.calls(0).len());
}

fn failing_for(is_bad: fn(i64) -> bool) -> impl lowmark::Handler {
    async move |record: Record| {
        tokio::time::sleep(ms(2)).await;
        if is_bad(record.offset()) { Err("it is bad".into()) } else { Ok(()) }
    }
}

fn check_bad_records(s: &Scenario, is_bad: fn(i64) -> bool) {
    create(s, 2000);
    let member = s.member().with(giving_up(s)).run(failing_for(is_bad));
    s.until_commit(0, 2000);
    member.stop();
    assert_eq!(lettered(s), all((0..2000).filter(|&it| is_bad(it))));
}

fn many_bad_records_reach_the_dead_letter_topic(s: &Scenario) {
    check_bad_records(s, |offset| offset % 3 == 1);
}

fn a_run_of_bad_records_reaches_the_dead_letter_topic(s: &Scenario) {
    check_bad_records(s, |offset| (300..1500).contains(&offset));
}

fn bad_records_at_the_end_reach_the_dead_letter_topic(s: &Scenario) {
    check_bad_records(s, |offset| offset >= 1800);
}

fn one_success_ends_what_was_taken_for_an_outage(s: &Scenario) {
    create(s, 500);
    let member = s.member().with(giving_up(s)).run(failing_for(|offset| offset < 500));
    until(|| reason(&member) == Some(ThrottleReason::Outage));
    assert_eq!(lettered(s), [0; 0]);
    s.write(keyed(["good"]));
    s.until_commit(0, 501);
    member.stop();
    assert_eq!(lettered(s), all(0..500));
}

fn a_shutdown_does_not_wait_for_an_outage(s: &Scenario) {
    s.disable_checker(Guarantee::NoStall, "the consumer ends in the outage");
    create(s, RECORDS);
    let member = s
        .member()
        .run_batch(Batching::new(10, ms(5)), async |_: Vec<Record>| Err("it is down".into()));
    until(|| reason(&member) == Some(ThrottleReason::Outage));
    member.stop();
    assert_eq!(s.committed(0).unwrap_or(0), 0);
}

fn handlers_that_hang_are_named(s: &Scenario) {
    let metric = scraper(s);
    create(s, 300);
    let (gate, handler) = holding(|record| record.offset() >= 7);
    let member = s.member().run(handler);
    let named = format!("{}[0] offset 7 has been running for", s.topic);
    until(|| member.has_problem(&named) && member.has_problem("every slot is taken"));
    assert_eq!(member.partition(0, |it| Some(it.longest_attempt?.offset)), Some(7));
    until(|| metric("partition_longest_attempt_seconds", "") >= Some(10.0));
    assert_eq!(metric("partition_longest_attempt_offset", ""), Some(7.0));
    gate.open();
    until(|| !member.has_problem("seems to hang"));
    s.until_commit(0, 300);
    member.stop();
    assert_eq!(logged(&[&s.group, &named]).len(), 1);
}

fn a_topic_with_a_priority_gets_its_part_of_the_slots(s: &Scenario) {
    let (urgent, (topics, noted)) = (format!("{}.urgent", s.topic), SharedList::new());
    s.create(8);
    s.create_topic(&urgent, 1, &[]);
    s.write(backlog(0..8, 50, |input, _| input));
    s.admin.write(&urgent, vec![Input::to(0); 400], &[], None).unwrap();
    s.disable_checker(Guarantee::NoStall, "the records run until the consumer stops");
    let member = s
        .member()
        .timeouts(ms(0), ms(5000))
        .paused()
        .with(|b| b.topic(&urgent).priority(&urgent, 9).concurrency(100));
    let member = member.start(|consumer| {
        consumer.run(async move |record: Record| {
            noted.push(record.topic().to_owned());
            std::future::pending().await
        })
    });
    until_eq(
        || member.control.status().partitions.iter().filter(|it| it.buffered >= 50).count(),
        9,
    );
    until(|| member.control.status().partitions.iter().any(|it| it.buffered >= 100));
    member.control.resume();
    until_eq(|| topics.all().len(), 100);
    member.stop();
    assert_eq!(topics.all().iter().filter(|it| **it == urgent).count(), 90);
}
