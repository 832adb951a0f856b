//! The hand-offs between the driver, the workers and the user's controls, on threads that shuttle
//! interleaves at every lock and atomic. The simulation has one thread, and cannot reach these.
//!
//! The driver sleeps until it is woken, and workers exist only when the pipeline asks for them. So a lost
//! wake-up or slot leaves every thread waiting, which shuttle reports. `LOWMARK_ORDERS` sets how many
//! orders of steps each test tries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lowmark_core::*;
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::Condvar;
use shuttle::{Config, Runner, thread};

const PARTITIONS: usize = 3;
const RECORDS: i64 = 6;
const SLAB_RECORDS: i64 = 2;

struct World {
    pipeline: Pipeline,
    began: Instant,
    batches: Option<BatchLimits>,
    is_woken: shuttle::sync::Mutex<bool>,
    woken: Condvar,
    /// This lock is no point at which shuttle changes threads.
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// Whether the driver waits only for the last record.
    is_finishing: bool,
    running_jobs: usize,
    /// The lanes with a running record.
    busy: BTreeSet<(Owner, i64)>,
    /// Each lane's finished offsets, in that order.
    finished: BTreeMap<(Owner, i64), Vec<i64>>,
    workers: Vec<thread::JoinHandle<()>>,
}

impl Executor for World {
    fn wake_driver(&self) {
        *self.is_woken.lock().unwrap() = true;
        self.woken.notify_one();
    }

    fn start_workers(self: Arc<Self>, workers: usize) {
        for _ in 0..workers {
            let world = self.clone();
            let worker = thread::spawn(move || world.work());
            self.ledger.lock().unwrap().workers.push(worker);
        }
    }
}

fn one_in(odds: u32) -> bool {
    thread_rng().gen_ratio(1, odds)
}

fn lane(ticket: &Ticket) -> (Owner, i64) {
    (ticket.owner(), ticket.attempt.offset() % 2)
}

impl World {
    fn new(batches: Option<BatchLimits>) -> Arc<Self> {
        let limits = Limits {
            quick_workers: Limits::QUICK_WORKERS,
            throttle: Some(ThrottleLimits::DEFAULT),
            order: Order::Key,
            concurrency: thread_rng().gen_range(1..4),
            memory_budget: if one_in(2) { 3 * Slab::footprint(2, 2) } else { 1 << 20 },
            rate: one_in(2).then_some(400),
            read_ahead: ReadAheadLimits {
                bytes_per_thread: 0,
                least_records: if one_in(2) { 2 } else { 256 },
            },
            parking: ParkingLimits { lanes: 0, ..ParkingLimits::DEFAULT },
            lanes: LaneRules::NONE,
        };
        let (is_woken, woken, ledger) = Default::default();
        let (pipeline, began) = (Pipeline::new(limits), Instant::now());
        let world = Arc::new(Self { pipeline, began, batches, is_woken, woken, ledger });
        world.pipeline.attach(world.clone(), 2);
        world
    }

    fn work(&self) {
        let (slots, mut slot, mut ticket) = (self.pipeline.slots(), Slot::default(), None);
        loop {
            let quick_on = one_in(2).then(|| thread_rng().gen_range(0..2));
            let mut job = match &self.batches {
                Some(limits) => slots.next_batch(&mut slot, limits, self.began).unwrap_or_default(),
                None => {
                    slots.next(&mut slot, &mut ticket, Pace { now: self.began, quick_on });
                    Vec::from_iter(ticket.take())
                }
            };
            if job.is_empty() {
                return;
            }
            let fails = one_in(5);
            self.run(&job, fails);
            let rests = one_in(4);
            if fails || rests || self.batches.is_some() {
                let retry = Settlement::RetryBatch(self.began);
                let settlements =
                    vec![if fails { retry } else { Settlement::SUCCEEDED }; job.len()];
                let _ = slots.settle_all(job, &settlements, &[]);
            } else {
                ticket = job.pop();
            }
            if rests {
                slots.rest(&mut slot, self.began);
            }
        }
    }

    fn run(&self, job: &[Ticket], fails: bool) {
        let mut ledger = self.ledger.lock().unwrap();
        ledger.running_jobs += 1;
        assert!(ledger.running_jobs <= self.pipeline.limits().concurrency, "too many jobs run");
        let lanes = BTreeSet::from_iter(job.iter().map(lane));
        assert!(lanes.iter().all(|&lane| ledger.busy.insert(lane)), "a lane runs twice at once");
        drop(ledger);
        thread::yield_now();
        let mut ledger = self.ledger.lock().unwrap();
        ledger.running_jobs -= 1;
        ledger.busy.retain(|lane| !lanes.contains(lane));
        for ticket in job.iter().filter(|_| !fails) {
            ledger.finished.entry(lane(ticket)).or_default().push(ticket.attempt.offset());
        }
        let own =
            ledger.finished.iter().filter(|((owner, _), _)| lanes.iter().any(|it| it.0 == *owner));
        let may_be_last = own.map(|(_, offsets)| offsets.len()).sum::<usize>() >= RECORDS as usize;
        drop(ledger);
        // The pipeline does not wake the driver for a success, and the test must end.
        if may_be_last && self.ledger.lock().unwrap().is_finishing {
            self.wake_driver();
        }
    }

    fn own(&self, partition: usize) -> Owner {
        self.pipeline.own(TopicPartition::new("t", partition as i32), Position::at(0), Vec::new())
    }

    /// Reads an ownership's records for as long as it has room.
    fn read(&self, owner: Owner) {
        let intake = self.pipeline.intake();
        while let Some(from) = self.pipeline.progress(owner).map(|it| it.read.offset)
            && from < RECORDS
            && let Some(room) = intake.room(owner, self.began)
        {
            let mut slab = SlabBuilder::new(2, 2);
            for offset in from..from + SLAB_RECORDS {
                let key = [offset as u8 % 2];
                slab.push(RawRecord { offset, key: Some(&key), ..RawRecord::default() });
            }
            let slab = slab.build(self.pipeline.partition(owner).unwrap(), 0);
            if slab.size() > room.bytes && !room.empty {
                return intake.want_room(owner, slab.size());
            }
            intake.admit(owner, vec![slab]);
        }
    }

    /// Acts as the driver until `is_done`. It sleeps only while it has no timeout.
    fn drive(&self, now: &mut Instant, is_done: impl Fn() -> bool) {
        loop {
            self.pipeline.handle_timeout(*now);
            self.pipeline.intake().take_resumable().into_iter().for_each(|owner| self.read(owner));
            if is_done() {
                return;
            }
            match self.pipeline.timeout() {
                Some(at) => {
                    *now = at.max(*now);
                    thread::yield_now();
                }
                None => {
                    let is_woken = self.is_woken.lock().unwrap();
                    *self.woken.wait_while(is_woken, |is_woken| !*is_woken).unwrap() = false;
                }
            }
        }
    }

    /// Runs until these ownerships' records have all finished, and checks what is left.
    fn finish(&self, now: &mut Instant, owners: &[Owner]) {
        self.ledger.lock().unwrap().is_finishing = true;
        self.drive(now, || {
            let ledger = self.ledger.lock().unwrap();
            let finished = ledger.finished.iter().filter(|((owner, _), _)| owners.contains(owner));
            finished.map(|(_, offsets)| offsets.len()).sum::<usize>()
                >= owners.len() * RECORDS as usize
        });
        while let Some(worker) = self.take_worker() {
            worker.join().unwrap();
        }
        self.pipeline.verify();
        let usage = self.pipeline.usage();
        assert_eq!((usage.busy_slots, usage.memory), (0, 0));
        for &owner in owners {
            assert_eq!(self.pipeline.progress(owner).unwrap().watermark.offset, RECORDS);
            let ledger = self.ledger.lock().unwrap();
            assert_eq!([0, 1].map(|key| &*ledger.finished[&(owner, key)]), [[0, 2, 4], [1, 3, 5]]);
        }
        self.pipeline.detach();
    }

    fn take_worker(&self) -> Option<thread::JoinHandle<()>> {
        self.ledger.lock().unwrap().workers.pop()
    }
}

/// Runs a test with single records and with batches. Half of the orders are random, and half change
/// threads at only a few points, which finds other faults.
fn explore(test: fn(&Arc<World>, Vec<Owner>)) {
    let orders = std::env::var("LOWMARK_ORDERS").map_or(1000, |orders| orders.parse().unwrap());
    let run = move || {
        let batches =
            BatchLimits { records: 3, bytes: usize::MAX, linger: Duration::from_millis(1) };
        let world = World::new(one_in(3).then_some(batches));
        let owners = Vec::from_iter((0..PARTITIONS).map(|partition| world.own(partition)));
        owners.iter().for_each(|&owner| world.read(owner));
        test(&world, owners);
    };
    Runner::new(RandomScheduler::new_from_seed(1, orders / 2), Config::new()).run(run);
    Runner::new(PctScheduler::new_from_seed(1, 3, orders / 2), Config::new()).run(run);
}

#[test]
fn every_record_finishes_once_and_in_order() {
    explore(|world, owners| world.finish(&mut world.began.clone(), &owners));
}

#[test]
fn controls_from_another_thread_leave_no_record_waiting() {
    explore(|world, owners| {
        let pipeline = world.pipeline.clone();
        let control = thread::spawn(move || {
            pipeline.set_all_paused(true);
            pipeline.set_concurrency(1);
            pipeline.retry_now();
            pipeline.set_concurrency(pipeline.limits().concurrency);
            pipeline.set_all_paused(false);
        });
        owners.iter().for_each(|&owner| world.read(owner));
        control.join().unwrap();
        world.finish(&mut world.began.clone(), &owners);
    });
}

#[test]
fn the_end_of_a_drain_wakes_the_driver_and_nothing_starts_after_it() {
    explore(|world, owners| {
        let (pipeline, mut now) = (&world.pipeline, world.began);
        while pipeline.progress(owners[0]).is_some_and(|it| it.running == 0 && it.buffered > 0) {
            pipeline.handle_timeout(now);
            now += Duration::from_millis(1);
            thread::yield_now();
        }
        pipeline.drain(owners[0]);
        *world.is_woken.lock().unwrap() = false;
        world.drive(&mut now, || pipeline.progress(owners[0]).unwrap().running == 0);
        let drained = pipeline.progress(owners[0]).unwrap();
        thread::yield_now();
        let later = pipeline.progress(owners[0]).unwrap();
        assert_eq!((later.running, later.buffered), (0, drained.buffered));
        pipeline.release(owners[0]);
        world.finish(&mut now, &owners[1..]);
    });
}

/// The new ownership takes the old one's place in the scheduler, while workers still have turns there.
#[test]
fn no_result_or_report_of_an_ownership_counts_for_the_next() {
    explore(|world, mut owners| {
        world.pipeline.release(owners[0]);
        owners[0] = world.own(0);
        world.read(owners[0]);
        world.finish(&mut world.began.clone(), &owners);
    });
}

#[test]
fn a_failed_batch_comes_back_whole() {
    let run = || {
        let world = World::new(None);
        let pipeline = Pipeline::new(Limits { rate: None, ..*world.pipeline.limits() });
        world.pipeline.detach();
        for partition in (0..2).map(|partition| TopicPartition::new("t", partition)) {
            let mut slab = SlabBuilder::new(1, 0);
            slab.push(RawRecord::default());
            let owner = pipeline.own(partition.clone(), Position::at(0), Vec::new());
            pipeline.intake().admit(owner, vec![slab.build(partition, 0)]);
        }
        let limits = BatchLimits { records: 2, bytes: usize::MAX, linger: Duration::ZERO };
        let (slots, mut slot, now) = (pipeline.slots(), Slot::default(), world.began);
        let batch = slots.next_batch(&mut slot, &limits, now).unwrap();
        let driver = thread::spawn(move || {
            (0..2).for_each(|_| pipeline.handle_timeout(now));
        });
        let _ = slots.settle_all(batch, &[Settlement::RetryBatch(now); 2], &[]);
        for _ in 0..2 {
            let again = slots.next_batch(&mut slot, &limits, now);
            assert!(again.is_none_or(|batch| batch.len() == 2));
        }
        driver.join().unwrap();
    };
    Runner::new(RandomScheduler::new_from_seed(1, 1000), Config::new()).run(run);
}
