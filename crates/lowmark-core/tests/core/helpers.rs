//! Small pipelines, and a member with a clock.

use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

pub(crate) use lowmark_core::fetch::{Fetch, Next, Read};
use lowmark_core::*;
use proptest::test_runner::{Config, RngSeed};

pub(crate) use crate::workers::*;

pub(crate) const DONE: Settlement = Settlement::Finished(Outcome::Succeeded);
pub(crate) const LIMITS: Limits = Limits {
    order: Order::Key,
    concurrency: 100,
    memory_budget: 1 << 30,
    rate: None,
    read_ahead: ReadAheadLimits::DEFAULT,
    parking: ParkingLimits::DEFAULT,
    quick_workers: Limits::QUICK_WORKERS,
    throttle: Some(ThrottleLimits::DEFAULT),
    lanes: LaneRules::NONE,
};
pub(crate) const SETTINGS: Settings = Settings {
    start: Start::Earliest,
    end: None,
    built_at: UNIX_EPOCH,
    out_of_range: OutOfRange::Continue,
    commit_interval: Some(ms(1000)),
    checkpoint_limit: 4096,
    drain_timeout: ms(10_000),
    hook_timeout: ms(7_000),
    close_timeout: ms(5_000),
};

pub(crate) const MANUAL: Settings = Settings { commit_interval: None, ..SETTINGS };

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub(crate) fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 128,
        ..Config::default()
    }
}

pub(crate) fn name(partition: i32) -> TopicPartition {
    TopicPartition::new("t", partition)
}

pub(crate) fn span(start: i64, end: i64) -> Span {
    Span { start, end, epoch: 0 }
}

/// Records with a payload of ten bytes, and a key if `key` is given.
pub(crate) fn slab(
    partition: i32,
    epoch: i32,
    key: Option<&str>,
    offsets: impl IntoIterator<Item = i64>,
) -> Arc<Slab> {
    let (mut slab, key) = (SlabBuilder::new(0, 0), key.map(str::as_bytes));
    for offset in offsets {
        let (payload, timestamp) = (Some(&[0; 10][..]), offset + 1000);
        slab.push(RawRecord { offset, timestamp, key, payload, ..RawRecord::default() });
    }
    slab.build(name(partition), epoch)
}

/// Owns a partition from 0, and admits `count` records to it.
pub(crate) fn fill(
    pipeline: &TestPipeline,
    partition: i32,
    key: Option<&str>,
    count: i64,
) -> Owner {
    let owner = pipeline.own(name(partition), Position::at(0), Vec::new());
    for first in (0..count).step_by(128) {
        pipeline.admit(owner, slab(partition, 0, key, first..count.min(first + 128)));
    }
    owner
}

pub(crate) fn offsets(started: &[Started]) -> Vec<i64> {
    started.iter().map(|started| started.attempt.record().offset).collect()
}

/// A log of 0 to 99 under its first leader, with this commit.
pub(crate) fn found(commit: Option<(i64, &str)>) -> LookupResult {
    let commit = commit.map(|(offset, metadata)| StoredCommit {
        position: Position { offset, epoch: 0 },
        metadata: metadata.into(),
    });
    let log = LogState {
        bounds: LogBounds { start: 0, end: 100 },
        topic_id: Some(TopicId(1)),
        compaction: None,
    };
    LookupResult {
        commit,
        log,
        leader_epoch: 0,
        diverged_at: None,
        start: None,
        cluster: None,
        topics: None,
    }
}

pub(crate) struct TestMember {
    pub(crate) member: Member,
    pub(crate) pipeline: TestPipeline,
    pub(crate) now: Instant,
    /// The last of each that the member has asked for.
    pub(crate) queries: Vec<Query>,
    pub(crate) fetches: Vec<Fetch>,
    pub(crate) hooked: Vec<TopicPartition>,
    pub(crate) commits: Vec<Commit>,
    hook: u64,
}

impl TestMember {
    pub(crate) fn new(settings: Settings) -> Self {
        Self::with_limits(settings, LIMITS)
    }

    pub(crate) fn with_limits(settings: Settings, limits: Limits) -> Self {
        let (member, now) = (Member::new(settings, limits), Instant::now());
        let pipeline = TestPipeline::around(member.pipeline().clone(), 1);
        pipeline.set_clock(now, UNIX_EPOCH);
        let (queries, fetches, hooked, commits) = Default::default();
        Self { member, pipeline, now, queries, fetches, hooked, commits, hook: 0 }
    }

    /// A member that has partition 0 with a commit at 0, and `count` records running there.
    pub(crate) fn running(settings: Settings, count: i64) -> (Self, Vec<Started>) {
        let mut test = Self::new(settings);
        test.assign(0, found(Some((0, ""))));
        let started = test.run(0..count);
        (test, started)
    }

    /// Assigns a partition, and returns what follows from the lookup and the hook.
    pub(crate) fn assign(&mut self, partition: i32, found: LookupResult) -> String {
        assert_eq!(self.tell(Event::Assigned(vec![name(partition)])), "locate");
        format!("{}; {}", self.find(Some(found)), self.end_hook(true))
    }

    pub(crate) fn revoke(&mut self, partition: i32, lost: bool) -> String {
        self.tell(Event::Revoked { partitions: vec![name(partition)], lost })
    }

    pub(crate) fn find(&mut self, found: Option<LookupResult>) -> String {
        let answers = self.queries.iter().map(|query| (query.clone(), found.clone())).collect();
        self.tell(Event::Located(answers))
    }

    pub(crate) fn end_hook(&mut self, ok: bool) -> String {
        self.tell(Event::HookDone { serial: self.hook, ok })
    }

    pub(crate) fn answer(&mut self, result: Result<(), CommitError>) -> String {
        self.tell(Event::Committed(result))
    }

    /// Admits records to the partition that was last assigned, and starts them.
    pub(crate) fn run(&mut self, offsets: std::ops::Range<i64>) -> Vec<Started> {
        let partition = self.fetches[0].partition.partition();
        let slabs = (!offsets.is_empty()).then(|| slab(partition, 0, None, offsets));
        self.read(Vec::from_iter(slabs), Next::More);
        self.pipeline.start_all()
    }

    /// Gives the member a read of the partition that was last fetched.
    pub(crate) fn read(&mut self, slabs: Vec<Arc<Slab>>, next: Next) {
        self.member.admit(self.fetches[0].owner, Read { slabs, next }, self.now);
    }

    pub(crate) fn finish(&mut self, started: &Started) -> String {
        started.end(DONE);
        self.member.tick(self.now);
        self.actions()
    }

    pub(crate) fn reload(&mut self, leases: [Lease; 1]) {
        self.pipeline.abort_leases(&leases);
        self.member.handle(Event::Reload(leases.into()), self.now);
    }

    /// Seeks in partition 0, whose log has the offset.
    pub(crate) fn seek(&mut self, request: u64, offset: i64) -> String {
        self.member.handle(Event::Seek(vec![(request, name(0))], SeekTo::Offset(offset)), self.now);
        let Some(Action::FindBounds(serial, _)) = self.member.poll() else { panic!("no lookup") };
        self.tell(Event::BoundsFound(
            serial,
            [(name(0), LogBounds { start: 0, end: offset })].into(),
        ))
    }

    pub(crate) fn tell(&mut self, event: Event) -> String {
        self.member.handle(event, self.now);
        self.actions()
    }

    /// Ticks at each timeout until something happens, and says after how many milliseconds.
    pub(crate) fn wait(&mut self) -> String {
        let began = self.now;
        for _ in 0..100 {
            let Some(at) = self.member.timeout() else { break };
            self.now = self.now.max(at);
            self.member.tick(self.now);
            let actions = self.actions();
            if !actions.is_empty() {
                return format!("{}: {actions}", (self.now - began).as_millis());
            }
        }
        "nothing".to_owned()
    }

    fn actions(&mut self) -> String {
        let actions: Vec<_> = std::iter::from_fn(|| self.member.poll()).collect();
        Vec::from_iter(actions.into_iter().filter_map(|action| self.describe(action))).join(", ")
    }

    /// The simulation checks that fetches are stopped, so that action is left out here.
    fn describe(&mut self, action: Action) -> Option<String> {
        Some(match action {
            Action::StopFetching(_) => return None,
            Action::Locate(queries) => {
                self.queries = queries;
                "locate".to_owned()
            }
            Action::RunHook { serial, hook, partitions } => {
                (self.hook, self.hooked) = (serial, partitions);
                format!("{hook:?} hook")
            }
            Action::Assign(_) => "assign".to_owned(),
            Action::Fetch(fetches) => {
                let from = Vec::from_iter(fetches.iter().map(|fetch| fetch.from.offset));
                self.fetches = fetches;
                format!("fetch {from:?}")
            }
            Action::Commit { to, commits, limit } => {
                let verb = if to == Destination::Store { "save" } else { "commit" };
                let describe = |Commit { checkpoint, .. }: &Commit| {
                    let spans =
                        checkpoint.finished.iter().map(|s| format!("+{:?}", s.start..s.end));
                    format!(" {}{}", checkpoint.offset, String::from_iter(spans))
                };
                let within = if limit == 4096 { String::new() } else { format!(" within {limit}") };
                self.commits = commits;
                format!("{verb}{}{within}", String::from_iter(self.commits.iter().map(describe)))
            }
            Action::Report { requests, result, .. } => {
                format!("{} {requests:?}", if result.is_ok() { "ok" } else { "failed" })
            }
            Action::Unassign(_) => "unassign".to_owned(),
            Action::Close(by) => format!("close within {}", (by - self.now).as_millis()),
            Action::Notify(Notice::Reset(_, reset)) => format!("{reset:?}"),
            Action::Notify(Notice::CheckpointIgnored(_, why)) => format!("{why:?}"),
            Action::Notify(Notice::Reloading(_)) => "reloading".to_owned(),
            Action::Notify(notice) => format!("{notice:?}"),
            Action::Fail(Fault::OutOfRange(_, reset)) => format!("fail {reset:?}"),
            Action::Fail(fault) => format!("fail {fault:?}"),
            other => format!("{other:?}"),
        })
    }
}
