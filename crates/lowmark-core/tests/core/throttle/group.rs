//! Members with real pipelines, which share a model downstream.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_core::*;

use super::downstream::{Downstream, Kind, ROUND_TRIP, Server};
use crate::helpers::{LIMITS, TestExecutor, ms, name};

const TICK: Duration = ms(10);

/// What the handler does with a record before it calls the downstream.
#[derive(Clone, Copy)]
pub(super) enum Own {
    Good,
    FailsAtOnce(Class),
    /// It fails after a call's usual time.
    FailsLate,
    Hangs,
    /// It succeeds without a call.
    Ignored,
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) downstream: Downstream,
    pub(super) members: usize,
    pub(super) limits: Limits,
    pub(super) max_attempts: Option<u32>,
    pub(super) batch: Option<usize>,
    /// For each member: its partitions, their records together, and their keys.
    pub(super) partitions: u64,
    pub(super) records: u64,
    pub(super) keys: u64,
    /// The records that are written each second. Without it they are all there at the start.
    pub(super) traffic: Option<f64>,
    /// It gets the record's number in its member's logs, and the attempt.
    pub(super) own: fn(u64, u32, &mut Rng) -> Own,
    /// When the members are paused, and when they lose their partitions.
    pub(super) paused: Range<Duration>,
    pub(super) revoked_at: Duration,
    pub(super) seconds: u64,
    pub(super) seed: u64,
}

impl Run {
    pub(super) fn new(kind: Kind, seconds: u64) -> Self {
        Self {
            downstream: Downstream::new(kind),
            members: 1,
            limits: Limits { concurrency: 1000, ..LIMITS },
            max_attempts: Some(10),
            batch: None,
            partitions: 4,
            records: u64::MAX,
            keys: u64::MAX,
            traffic: None,
            own: |_, _, _| Own::Good,
            paused: ms(0)..ms(0),
            revoked_at: Duration::MAX,
            seconds,
            seed: std::env::var("LOWMARK_SEED").map_or(1, |seed| seed.parse().unwrap()),
        }
    }

    pub(super) fn unthrottled(&self) -> Self {
        Self { limits: Limits { throttle: None, ..self.limits }, ..self.clone() }
    }

    pub(super) fn run(&self) -> History {
        let (began, server) = (Instant::now(), Server::new(self.downstream.clone()));
        let members = Vec::from_iter((0..self.members).map(|_| Node::new(self)));
        let random = Rng::with_seed(self.seed);
        let (planned, history) = Default::default();
        let mut group = Group {
            run: self,
            began,
            now: ms(0),
            serial: 0,
            planned,
            server,
            random,
            members,
            history,
        };
        group.run();
        group.history
    }
}

/// What has happened in one second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Second {
    pub(super) calls: u64,
    pub(super) failed: u64,
    /// The records that have succeeded.
    pub(super) done: u64,
    pub(super) throttled: Option<Throttled>,
}

#[derive(Debug, Default)]
pub(super) struct History {
    pub(super) seconds: Vec<Second>,
    /// The numbers of the records that were given up.
    pub(super) given_up: Vec<u64>,
    pub(super) outages: usize,
    /// When every record was finished.
    pub(super) ended: Option<Duration>,
}

impl History {
    fn mean(&self, seconds: Range<usize>, figure: fn(&Second) -> u64) -> f64 {
        self.seconds[seconds.clone()].iter().map(figure).sum::<u64>() as f64 / seconds.len() as f64
    }

    pub(super) fn done_rate(&self, seconds: Range<usize>) -> f64 {
        self.mean(seconds, |it| it.done)
    }

    pub(super) fn call_rate(&self, seconds: Range<usize>) -> f64 {
        self.mean(seconds, |it| it.calls)
    }

    /// The part of the calls that failed.
    pub(super) fn failed(&self, seconds: Range<usize>) -> f64 {
        self.mean(seconds.clone(), |it| it.failed) / self.call_rate(seconds)
    }
}

#[derive(Clone, Copy)]
struct Failure(Class);

impl Classify for Failure {
    fn class(&self) -> Class {
        self.0
    }
}

struct Node {
    pipeline: Pipeline,
    executor: Arc<TestExecutor>,
    owners: Vec<Owner>,
    read: u64,
    /// The records that have started.
    started: u64,
    wake_at: Duration,
    is_in_outage: bool,
}

impl Node {
    fn new(run: &Run) -> Self {
        let pipeline = Pipeline::new(run.limits);
        let executor = TestExecutor::attach(&pipeline, 2);
        let own = |it| pipeline.own(name(it as i32), Position::at(0), Vec::new());
        let owners = (0..run.partitions).map(own).collect();
        Self {
            pipeline,
            executor,
            owners,
            read: 0,
            started: 0,
            wake_at: ms(0),
            is_in_outage: false,
        }
    }

    /// Keeps 20,000 records ahead of the handlers.
    fn read(&mut self, run: &Run, now: Duration) {
        let written = run.traffic.map_or(u64::MAX, |rate| (rate * now.as_secs_f64()) as u64);
        let end = run.records.min(written).min(self.started / 512 * 512 + 20_480);
        while self.read < end {
            let numbers = self.read..end.min(self.read + 128 * run.partitions);
            for (partition, &owner) in (0..).zip(&self.owners) {
                let mut slab = SlabBuilder::new(0, 0);
                let own =
                    Vec::from_iter(numbers.clone().filter(|it| it % run.partitions == partition));
                for &number in &own {
                    let (key, offset) =
                        ((number % run.keys).to_le_bytes(), (number / run.partitions) as i64);
                    slab.push(RawRecord {
                        offset,
                        timestamp: number as i64,
                        key: Some(&key),
                        ..RawRecord::default()
                    });
                }
                if !own.is_empty() {
                    self.pipeline
                        .intake()
                        .admit(owner, vec![slab.build(name(partition as i32), 0)]);
                }
            }
            self.read = numbers.end;
        }
    }
}

struct Running {
    member: usize,
    slot: Slot,
    job: Vec<Ticket>,
    failure: Option<Class>,
}

struct Group<'a> {
    run: &'a Run,
    began: Instant,
    now: Duration,
    serial: u64,
    planned: BTreeMap<(Duration, u64), Running>,
    server: Server,
    random: Rng,
    members: Vec<Node>,
    history: History,
}

fn number(record: &Ticket) -> u64 {
    record.attempt.record().timestamp as u64
}

impl Group<'_> {
    fn run(&mut self) {
        self.history.seconds.resize(self.run.seconds as usize, Second::default());
        loop {
            let (wake_at, member) =
                self.members.iter().map(|it| it.wake_at).zip(0..).min().unwrap();
            let due = self.planned.first_entry().filter(|it| it.key().0 < wake_at);
            self.now = due.as_ref().map_or(wake_at, |it| it.key().0);
            if self.now.as_secs() >= self.run.seconds || self.history.ended.is_some() {
                return;
            }
            let member = match due.map(|it| it.remove()) {
                Some(running) => self.end(running),
                None => self.drive(member),
            };
            while self.members[member].executor.take_worker() {
                self.next(member, Slot::default(), Vec::new());
            }
            if self.members[member].executor.take_wakeup() {
                self.members[member].wake_at = self.now + Duration::from_micros(50);
            }
        }
    }

    fn second(&mut self) -> &mut Second {
        &mut self.history.seconds[self.now.as_secs() as usize]
    }

    fn drive(&mut self, member: usize) -> usize {
        let node = &mut self.members[member];
        node.read(self.run, self.now);
        node.pipeline.set_all_paused(self.run.paused.contains(&self.now));
        if self.run.revoked_at <= self.now {
            node.owners.drain(..).for_each(|owner| node.pipeline.release(owner));
        }
        node.pipeline.handle_timeout(self.began + self.now);
        let timeout = node.pipeline.timeout().map_or(Duration::MAX, |at| at - self.began);
        node.wake_at = timeout.clamp(self.now + Duration::from_micros(50), self.now + TICK);
        let throttled = node.pipeline.usage().throttled;
        let is_in_outage = matches!(throttled, Some(Throttled::Outage { .. }));
        self.history.outages += usize::from(is_in_outage && !node.is_in_outage);
        node.is_in_outage = is_in_outage;
        let Counters { succeeded, skipped, .. } = node.pipeline.counters();
        self.history.ended = (succeeded + skipped == self.run.records).then_some(self.now);
        self.second().throttled = throttled;
        member
    }

    /// `done` has succeeded.
    fn next(&mut self, member: usize, mut slot: Slot, mut done: Vec<Ticket>) {
        let (slots, now) = (self.members[member].pipeline.slots(), self.began + self.now);
        let job = if let Some(records) = self.run.batch {
            let settlements = vec![Settlement::SUCCEEDED; done.len()];
            if !done.is_empty() {
                let _ = slots.settle_all(done, &settlements, &[]);
            }
            slots.next_batch(
                &mut slot,
                &BatchLimits { records, bytes: usize::MAX, linger: ms(5) },
                now,
            )
        } else {
            let mut ticket = done.pop();
            slots.next(&mut slot, &mut ticket, Pace { now, quick_on: None });
            ticket.map(Vec::from)
        };
        let Some(job) = job else { return };
        self.members[member].started +=
            job.iter().filter(|it| it.attempt.number() == 1).count() as u64;
        let own = |it: &Ticket| (self.run.own)(number(it), it.attempt.number(), &mut self.random);
        let (took, failure) = match job.iter().map(own).find(|it| !matches!(it, Own::Good)) {
            Some(Own::FailsAtOnce(class)) => (ROUND_TRIP, Some(class)),
            Some(Own::Hangs) => (Duration::MAX / 2, None),
            Some(Own::Ignored) => (ROUND_TRIP, None),
            Some(_) => (self.server.service_time(&mut self.random), Some(Class::Retry)),
            None => self.server.call(self.now, &mut self.random),
        };
        self.second().calls += 1;
        self.second().failed += u64::from(failure.is_some());
        self.serial += 1;
        self.planned.insert((self.now + took, self.serial), Running { member, slot, job, failure });
    }

    fn end(&mut self, Running { member, mut slot, mut job, failure }: Running) -> usize {
        let Some(class) = failure else {
            self.second().done += job.len() as u64;
            self.next(member, slot, job);
            return member;
        };
        let (slots, ended) = (self.members[member].pipeline.slots(), Ended::Failed(Failure(class)));
        let backoff = Backoff { first: ms(100), cap: ms(30_000) };
        let circumstances = Circumstances {
            policy: &Policy {
                backoff,
                max_attempts: self.run.max_attempts,
                give_up: Decision::Skip,
            },
            order: self.run.limits.order,
            trouble: slots.trouble(),
            now: self.began + self.now,
            jitter: self.random.f64(),
        };
        let decided = decide(&job, &ended, circumstances, |_, _, proposed| Ok(proposed));
        slot.note_end(&mut job, &ended, &decided, circumstances);
        let settlements = match decided {
            Decided::All(settlement) => vec![settlement; job.len()],
            Decided::Each(verdicts) => verdicts.iter().map(|it| it.settlement).collect(),
            Decided::RunAgain(_) => unreachable!("nothing is rolled back"),
        };
        for held in slots.settle_all(job, &settlements, &[]).held {
            self.history.given_up.push(number(&held));
            slots.settle(held, Settlement::Finished(Outcome::Skipped));
        }
        self.next(member, slot, Vec::new());
        member
    }
}
