//! A parked lane is read again, and the second read differs from the first.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowmark::{Failure, OutOfRange, Record, State};
use lowmark_testkit::{
    Gate, Input, Member, Running, Scenario, logged, on_embedded, on_kafka, until, until_eq,
};

use crate::helpers::*;

on_embedded!(
    a_panic_on_the_second_read_stops_the_consumer,
    another_lane_on_the_second_read_stops_the_consumer,
    a_panic_after_a_restart_stops_the_consumer,
    a_record_that_always_panics_stops_no_second_read,
);
on_kafka!(
    a_tombstone_that_compaction_removes_is_reported,
    a_tombstone_that_is_removed_after_a_restart_is_reported,
    a_tombstone_that_is_removed_during_a_restart_is_reported
);

const BUDGET: usize = 256 << 10;
const RECORDS: i64 = 20_000;
/// It has a key of its own.
const OTHER: i64 = 10_000;

type Lane = fn(&Record) -> Option<Vec<u8>>;

fn by_key(record: &Record) -> Option<Vec<u8>> {
    record.key().map(Vec::from)
}

/// One key, which fails until it is mended.
#[derive(Clone, Default)]
struct StuckKey {
    mended: Gate,
    succeeded: Arc<AtomicUsize>,
}

impl StuckKey {
    fn write(s: &Scenario) -> Self {
        s.create(1);
        let keys = (0..RECORDS).map(|n| if n == OTHER { "other" } else { "stuck" });
        s.admin.write(&s.topic, keyed(keys), &[], None).unwrap();
        Self::default()
    }

    fn run(&self, member: Member) -> Running {
        let this = self.clone();
        let handler = async move |record: Record| {
            if record.key() == Some(b"stuck") && !this.mended.is_open() {
                return Err(Failure::from("down"));
            }
            this.succeeded
                .fetch_add(usize::from(record.key() == Some(b"stuck")), Ordering::Relaxed);
            Ok(())
        };
        member.memory_budget(BUDGET, 0).start(|consumer| consumer.run(handler))
    }

    /// Runs with one function for the lanes until the key is mended, and then with another.
    fn run_with_lanes(&self, s: &Scenario, before: Lane, after: Lane) -> Running {
        let mended = self.mended.clone();
        let lane =
            move |record: &Record| if mended.is_open() { after(record) } else { before(record) };
        self.run(s.member().with(|builder| builder.lane_by("key", lane).skip_failed()))
    }

    fn succeeded(&self) -> i64 {
        self.succeeded.load(Ordering::Relaxed) as i64
    }

    /// The consumer stops, and a sound one then runs every record that has not run.
    fn expect_stop_without_loss(&self, s: &Scenario, member: Running) {
        until(|| has_stopped(&member) || s.committed(0) == Some(RECORDS));
        assert!(s.committed(0) <= Some(self.succeeded()), "{:?} is committed", s.committed(0));
        let error = member.result().unwrap_err();
        assert!(error.to_string().contains("lane_by"), "{error}");
        let sound = self.run_with_lanes(s, by_key, by_key);
        s.until_commit(0, RECORDS);
        sound.stop();
        assert_eq!(self.succeeded(), RECORDS - 1);
    }
}

fn has_stopped(member: &Running) -> bool {
    member.control.status().state == State::Stopped
}

fn until_parked(member: &Running, records: i64) {
    let unfinished =
        || member.partition(0, |it| Some(it.buffered as i64 + it.parked_records as i64));
    until_eq(unfinished, Some(records));
}

fn stop_at_the_second_read(s: &Scenario, after: Lane) {
    let key = StuckKey::write(s);
    let member = key.run_with_lanes(s, by_key, after);
    until_parked(&member, RECORDS - 1);
    key.mended.open();
    key.expect_stop_without_loss(s, member);
}

fn a_panic_on_the_second_read_stops_the_consumer(s: &Scenario) {
    stop_at_the_second_read(s, |_| panic!("the table of tenants is gone"));
}

fn another_lane_on_the_second_read_stops_the_consumer(s: &Scenario) {
    stop_at_the_second_read(s, |_| None);
}

fn a_panic_after_a_restart_stops_the_consumer(s: &Scenario) {
    let key = StuckKey::write(s);
    let first = key.run_with_lanes(s, by_key, by_key);
    until_parked(&first, RECORDS - 1);
    first.stop();
    key.mended.open();
    let once: Lane =
        |record| if record.offset() == 50 { panic!("no tenant") } else { by_key(record) };
    let second = key.run_with_lanes(s, by_key, once);
    key.expect_stop_without_loss(s, second);
}

fn a_record_that_always_panics_stops_no_second_read(s: &Scenario) {
    let key = StuckKey::write(s);
    let lane: Lane =
        |record| if record.offset() == OTHER { panic!("no tenant") } else { by_key(record) };
    let first = key.run_with_lanes(s, lane, lane);
    until_parked(&first, RECORDS - 1);
    first.stop();
    let second = key.run_with_lanes(s, lane, lane);
    key.mended.open();
    s.until_commit(0, RECORDS);
    second.stop();
    assert_eq!(key.succeeded(), RECORDS - 1);
}

/// Parks a key whose last record is a tombstone. Nothing is compacted yet.
fn park_a_tombstone(s: &Scenario) -> (StuckKey, Running) {
    let compacted = [
        ("cleanup.policy", "compact"),
        ("delete.retention.ms", "100"),
        ("min.cleanable.dirty.ratio", "0"),
        ("segment.ms", "8000"),
    ];
    s.create_topic(&s.topic, 1, &compacted);
    let tombstone = Input { payload: None, ..Input::to(0).key("stuck") };
    let inputs = keyed(["first"]).chain(keyed(["stuck"; 5000])).chain([tombstone]);
    let inputs = inputs.chain(keyed(["other"; 3000]));
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    let key = StuckKey::default();
    let member = key.run(s.member());
    until_parked(&member, 5001);
    (key, member)
}

/// Only a write closes a segment, and the cleaner leaves the open one alone.
fn until_compacted(s: &Scenario) {
    until(|| {
        s.admin.write(&s.topic, keyed(["other"]), &[], None).unwrap();
        let records = s.admin.read(&s.topic, 0).unwrap();
        records.iter().all(|record| rdkafka::Message::key(record) != Some(b"stuck"))
    });
}

fn a_tombstone_that_compaction_removes_is_reported(s: &Scenario) {
    let scrape = scraper(s);
    let (key, member) = park_a_tombstone(s);
    // The log still starts at 0, but a tombstone behind the watermark is old enough to be removed.
    until_eq(|| member.partition(0, |it| it.watermark.zip(it.lead)), Some((1, 0)));
    until_compacted(s);
    key.mended.open();
    s.until_commit(0, s.admin.log_end(&s.topic, 0).unwrap());
    assert_eq!(logged(&[&s.group, "compaction", "tombstone"]).len(), 1);
    until_eq(|| scrape("lost_records_total", ""), Some(1.0));
    member.stop();
}

fn a_tombstone_that_is_removed_during_a_restart_is_reported(s: &Scenario) {
    let (key, first) = park_a_tombstone(s);
    first.stop();
    until_compacted(s);
    let second = key.run(s.member().with(|builder| builder.out_of_range(OutOfRange::Stop)));
    assert!(second.result().unwrap_err().to_string().contains("tombstone"));
}

/// If the second member skipped to where the first had read, it would never see the tombstone.
fn a_tombstone_that_is_removed_after_a_restart_is_reported(s: &Scenario) {
    let (key, first) = park_a_tombstone(s);
    first.stop();
    let second = key.run(s.member());
    until(|| second.partition(0, |it| Some(it.parked_lanes)) == Some(1));
    until_parked(&second, 5001);
    until_compacted(s);
    key.mended.open();
    s.until_commit(0, s.admin.log_end(&s.topic, 0).unwrap());
    until_eq(|| logged(&[&s.group, "compaction", "tombstone"]).len(), 1);
    second.stop();
}
