//! Compaction, parked lanes, and the fetch that reads them again.

use std::ops::Range;
use std::sync::Arc;

use lowmark_core::*;

use crate::helpers::*;

const BUDGET: usize = 200_000;
const END: i64 = 1_000_000;

/// A member with one partition, and a log in which `key` gives each offset's key.
struct Reading {
    test: TestMember,
    key: fn(i64) -> String,
    main: (Owner, i64),
    second_fetch: Option<(Owner, i64)>,
    /// The offsets at which second fetches have started.
    starts: Vec<i64>,
    last_commit: Option<Commit>,
    notices: Vec<Notice>,
    epoch: i32,
}

fn log_end(end: i64) -> LogState {
    LogState { bounds: LogBounds { start: 0, end }, topic_id: Some(TopicId(1)), compaction: None }
}

impl Reading {
    fn new(key: fn(i64) -> String) -> Self {
        Self::with(key, ParkingLimits::DEFAULT, "")
    }

    fn with(key: fn(i64) -> String, parking: ParkingLimits, metadata: &str) -> Self {
        let limits = Limits { memory_budget: BUDGET, concurrency: 10_000, parking, ..LIMITS };
        let mut test = TestMember::with_limits(SETTINGS, limits);
        test.assign(0, LookupResult { log: log_end(END), ..found(Some((0, metadata))) });
        let main = (test.fetches[0].owner, 0);
        let (second_fetch, starts, last_commit, notices, epoch) = Default::default();
        Self { test, key, main, second_fetch, starts, last_commit, notices, epoch }
    }

    fn slab(&self, offsets: Range<i64>) -> Arc<Slab> {
        let mut slab = SlabBuilder::new(0, 0);
        for offset in offsets {
            let key = (self.key)(offset);
            slab.push(RawRecord { offset, key: Some(key.as_bytes()), ..RawRecord::default() });
        }
        slab.build(name(0), self.epoch)
    }

    /// Reads one slab from a fetch, if it has room, and returns its new position.
    fn read(&mut self, (fetch, from): (Owner, i64), end: i64) -> i64 {
        let room = self.test.member.room(fetch, self.test.now).filter(|_| from < end);
        let Some(room) = room else { return from };
        let slab = self.slab(from..end.min(from + 100));
        let (next, read) = match slab.size() <= room.bytes {
            true => (slab.offsets().end, Read { slabs: vec![slab], next: Next::More }),
            false => (from, Read { slabs: Vec::new(), next: Next::NeedsRoom(slab.size()) }),
        };
        self.test.member.admit(fetch, read, self.test.now);
        next
    }

    fn act(&mut self) {
        self.test.pipeline.intake().take_resumable();
        while let Some(action) = self.test.member.poll() {
            let event = match action {
                Action::Fetch(fetches) => {
                    let fetch = (fetches[0].owner, fetches[0].from.offset);
                    match fetch.0.is_second_fetch() {
                        true => {
                            self.second_fetch = Some(fetch).inspect(|it| self.starts.push(it.1))
                        }
                        false => self.main = fetch,
                    }
                    continue;
                }
                Action::StopFetching(owners) => {
                    self.second_fetch.take_if(|(fetch, _)| owners.contains(fetch));
                    continue;
                }
                Action::Commit { mut commits, .. } => {
                    self.last_commit = commits.pop();
                    Event::Committed(Ok(()))
                }
                Action::Locate(mut queries) => {
                    let found = LookupResult { log: log_end(END), ..found(None) };
                    Event::Located(vec![(queries.remove(0), Some(found))])
                }
                Action::RunHook { serial, .. } => Event::HookDone { serial, ok: true },
                Action::Notify(notice) => {
                    self.notices.push(notice);
                    continue;
                }
                _ => continue,
            };
            self.test.member.handle(event, self.test.now);
        }
    }

    /// Runs for some virtual seconds on a log that ends at `end`. The records that `fails` chooses
    /// fail. Returns the offsets that finished, in that order.
    fn run(&mut self, end: i64, fails: impl Fn(&[u8], i64) -> bool) -> Vec<i64> {
        let (mut finished, mut idle_steps) = (Vec::new(), 0);
        while idle_steps < 150 {
            let before = (finished.len(), self.main, self.second_fetch);
            if let Some(fetch) = self.second_fetch {
                self.second_fetch = Some((fetch.0, self.read(fetch, end)));
            }
            self.main.1 = self.read(self.main, end);
            assert!(self.test.pipeline.usage().memory <= BUDGET);
            while let Some(started) = self.test.pipeline.start() {
                let RawRecord { key, offset, .. } = started.attempt.record();
                let has_failed = fails(key.unwrap(), offset);
                finished.extend((!has_failed).then_some(offset));
                let retry = Settlement::Retry(self.test.now + ms(100));
                started.end(if has_failed { retry } else { DONE });
            }
            self.test.now += ms(10);
            self.test.member.tick(self.test.now);
            self.act();
            let is_idle = before == (finished.len(), self.main, self.second_fetch);
            idle_steps = if is_idle { idle_steps + 1 } else { 0 };
        }
        finished
    }

    fn progress(&self) -> Progress {
        self.test.member.assignment().views()[0].progress.unwrap()
    }

    fn checkpoint(&self) -> &Checkpoint {
        &self.last_commit.as_ref().unwrap().checkpoint
    }
}

fn every_third_is_dead(offset: i64) -> String {
    if offset % 3 == 0 { "dead".to_owned() } else { offset.to_string() }
}

fn is_dead(key: &[u8], _: i64) -> bool {
    key.starts_with(b"dead")
}

fn never(_: &[u8], _: i64) -> bool {
    false
}

fn thirds(offsets: Range<i64>) -> Vec<i64> {
    offsets.filter(|offset| offset % 3 == 0).collect()
}

#[test]
fn sparse_slabs_are_compacted_before_a_lane_is_parked() {
    let mut reading =
        Reading::new(|n| if n % 100 == 0 { "dead".to_owned() } else { n.to_string() });
    assert_eq!(reading.run(20_000, is_dead).len(), 19_800);
    let Progress { buffered, parked_lanes, .. } = reading.progress();
    assert_eq!((buffered, parked_lanes), (200, 0));
    assert_eq!(reading.run(20_000, never), Vec::from_iter((0..20_000).step_by(100)));
    assert_eq!((reading.starts.len(), reading.test.pipeline.usage().memory), (0, 0));
}

#[test]
fn a_dead_lane_keeps_its_first_record_and_is_read_again_in_one_pass() {
    let mut reading = Reading::new(every_third_is_dead);
    assert_eq!(reading.run(30_000, is_dead).len(), 20_000);
    let Progress { buffered, parked_lanes, parked_records, watermark, .. } = reading.progress();
    assert_eq!((buffered, parked_lanes, parked_records, watermark.offset), (1, 1, 9999, 0));
    let entry = LaneEntry { hash: hash_key(b"dead"), from: 3, records: 9999 };
    let checkpoint = reading.checkpoint();
    assert_eq!((&checkpoint.finished, &checkpoint.lanes), (&vec![span(1, 30_000)], &vec![entry]));
    assert_eq!(reading.last_commit.as_ref().unwrap().finished_offsets, 20_000);
    assert_eq!((reading.starts.len(), reading.test.pipeline.counters().parked > 1000), (0, true));

    assert_eq!(reading.run(30_000, never), thirds(0..30_000));
    assert_eq!((&reading.starts, reading.second_fetch), (&vec![3], None));
    assert_eq!((reading.checkpoint().offset, reading.progress().parked_lanes), (30_000, 0));
}

#[test]
fn a_lane_that_fails_again_takes_no_more_than_its_part() {
    let mut reading = Reading::new(every_third_is_dead);
    reading.run(30_000, is_dead);
    assert_eq!(reading.run(30_000, |_, offset| offset == 9000), thirds(0..9000));
    assert!(reading.test.pipeline.usage().memory < BUDGET / 2);
    assert_eq!(reading.checkpoint().finished_offsets(0), 14_000);
    assert_eq!(reading.run(30_000, never), thirds(9000..30_000));
    assert_eq!(reading.starts, [3]);
}

#[test]
fn a_lane_that_recovers_later_joins_the_one_ahead() {
    let mut reading =
        Reading::new(|n| if n % 3 == 0 { format!("dead-{}", n % 2) } else { n.to_string() });
    reading.run(60_000, is_dead);
    reading.run(60_000, |key, offset| key == b"dead-1" || offset >= 30_000);
    assert_eq!(reading.run(60_000, never).len(), 15_000);
    // The first lane's refill may come before the second lane's pass, which then serves both.
    assert!(reading.starts.len() <= 3 && reading.starts.last() == Some(&9), "{:?}", reading.starts);
}

#[test]
fn past_the_limit_of_lanes_the_partition_waits() {
    let limits = ParkingLimits { lanes: 3, ..ParkingLimits::DEFAULT };
    let mut reading = Reading::with(|n| format!("dead-{}", n % 5), limits, "");
    reading.run(30_000, is_dead);
    let Progress { parked_lanes, waits_for_room, is_at_parking_limit, read, .. } =
        reading.progress();
    assert_eq!((parked_lanes, waits_for_room, is_at_parking_limit), (3, true, true));
    assert!(read.offset < 5000);
    assert_eq!(reading.run(30_000, never).len(), 30_000);
}

/// Parking would read the log twice, and start no record sooner.
#[test]
fn lanes_that_are_all_equally_slow_are_not_parked() {
    let mut reading = Reading::new(|n| (n % 20).to_string());
    let mut running = Vec::new();
    for _ in 0..300 {
        reading.main.1 = reading.read(reading.main, END);
        running.extend(std::iter::from_fn(|| reading.test.pipeline.start()));
        reading.test.now += ms(10);
        reading.test.member.tick(reading.test.now);
        reading.act();
    }
    let Progress { parked_lanes, waits_for_room, .. } = reading.progress();
    assert_eq!((running.len(), parked_lanes, waits_for_room), (20, 0, true));
}

#[test]
fn a_restart_skips_to_the_end_of_the_checkpoint_and_keeps_its_entries() {
    let mut first = Reading::new(every_third_is_dead);
    first.run(30_000, is_dead);
    let text = first.checkpoint().encode(4096).text;
    let mut second = Reading::with(every_third_is_dead, ParkingLimits::DEFAULT, &text);
    second.main.1 = second.read(second.main, END);
    second.test.member.tick(second.test.now);
    second.act();
    assert_eq!((second.main.1, second.progress().parked_lanes), (30_000, 1));

    assert_eq!(second.run(30_003, is_dead), [30_001, 30_002]);
    assert_eq!(second.checkpoint().finished_offsets(0), 20_002);
    assert_eq!(second.run(30_003, never), thirds(0..30_003));
}

#[test]
fn a_record_of_another_epoch_on_the_second_read_is_a_truncation() {
    let mut reading = Reading::new(every_third_is_dead);
    reading.run(30_000, is_dead);
    reading.epoch = 1;
    let finished = reading.run(30_000, never);
    let reset = Reset::Truncated { from: 30_000, to: 3 };
    assert_eq!(reading.notices, [Notice::Reset(name(0), reset)]);
    assert_eq!(finished.len(), 1 + 29_997);
}

/// As in a recreated topic, whose leader epochs begin anew, on a broker that fetches by name.
#[test]
fn a_record_in_memory_is_not_taken_again_under_a_parked_lanes_key() {
    let mut reading =
        Reading::new(|n| if n == 15_001 { "dead too".to_owned() } else { every_third_is_dead(n) });
    reading.run(30_000, is_dead);
    reading.key = |n| if n == 15_001 { "dead".to_owned() } else { every_third_is_dead(n) };
    assert_eq!(reading.run(30_000, |key, _| key == b"dead too"), thirds(0..30_000));
    assert_eq!(reading.run(30_000, never), [15_001]);
}

/// Neither fetch can notice this: the first may have no room, and the second waits at the log's end.
#[test]
fn a_log_that_ends_before_a_parked_lane_is_looked_up() {
    for (end, is_looked_up) in [(4, false), (3, true), (2, true)] {
        let mut reading = Reading::new(every_third_is_dead);
        reading.run(30_000, is_dead);
        let TestMember { member, now, .. } = &mut reading.test;
        member.handle(Event::LogsDescribed(vec![(name(0), log_end(end))]), *now);
        member.tick(*now + ms(1000));
        let mut actions = std::iter::from_fn(|| member.poll());
        assert_eq!(actions.any(|it| matches!(it, Action::Locate(_))), is_looked_up, "{end}");
    }
}

#[test]
fn the_hash_of_a_key_never_changes() {
    // The first is XXH3's published value for no bytes.
    assert_eq!([&b""[..], b"abc"].map(hash_key), [0x2d06_8005_38d3_94c2, 0x78af_5f94_892f_3950]);
}
