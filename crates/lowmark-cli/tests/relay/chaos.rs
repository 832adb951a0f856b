//! The guarantee checkers behind an HTTP server, while relays, the service and brokers are killed.
//!
//! `LOWMARK_CHAOS_SEED` and `LOWMARK_CHAOS_SECONDS` choose the run. The sleeps are its schedule.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use fastrand::Rng;
use lowmark_testkit::{
    Broker, Cluster, Entry, Guarantee, Input, Ledger, Log, Scenario, until, until_eq,
};
use rustix::process::Signal;

use crate::helpers::*;

const PARTITIONS: i32 = 6;
const DEAD_KEY: &str = "0";

/// Writes the ledger for the relays. Each has its member's number as its URL's path.
struct Witness {
    ledger: Ledger,
    topic: String,
    logs: Mutex<HashMap<u32, BufReader<File>>>,
    calls: AtomicU64,
    is_mended: AtomicBool,
}

/// Ends a call when it is dropped, so also when its connection or the service ends.
struct Call(Ledger, Entry);

impl Drop for Call {
    fn drop(&mut self) {
        self.0.add([self.1.clone()]);
    }
}

impl Witness {
    /// A relay logs an assignment before it sends a record of it.
    fn read_assignments(&self, member: u32) {
        let mut logs = self.logs.lock().unwrap();
        let path = self.ledger.path().with_file_name(format!("member-{member}.log"));
        let log = logs.entry(member).or_insert_with(|| BufReader::new(File::open(path).unwrap()));
        for line in log.lines().map(Result::unwrap) {
            let Some((_, list)) = line.split_once(" assigned: ") else { continue };
            let numbers = list.split(['[', ']']).filter_map(|number| number.parse().ok());
            self.ledger
                .add(numbers.map(|it| Entry::Assigned { member, log: Log::new(&self.topic, it) }));
        }
    }

    async fn answer(self: Arc<Self>, request: Request) -> StatusCode {
        let member = request.uri.path()[1..].parse().unwrap();
        self.read_assignments(member);
        let (log, offset) =
            (Log::new(&self.topic, request.number("kafka-partition") as i32), request.offset());
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        self.ledger.add([Entry::Started { member, log, offset, call }]);
        let mut ending =
            Call(self.ledger.clone(), Entry::Ended { member, log, offset, call, finished: false });
        let mut random = Rng::with_seed(call);
        tokio::time::sleep(Duration::from_millis(if random.u8(..50) == 0 {
            300
        } else {
            random.u64(..10)
        }))
        .await;
        let is_dead =
            request.headers["kafka-key"] == DEAD_KEY && !self.is_mended.load(Ordering::Relaxed);
        let finished = !is_dead && random.u8(..30) > 0;
        ending.1 = Entry::Ended { member, log, offset, call, finished };
        if finished { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
    }
}

#[test]
#[ignore = "needs Apache Kafka: run `just test-real` or `just chaos-relay`"]
fn nothing_is_lost_committed_early_or_out_of_order() {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .filter(|it| !it.is_empty())
            .map(|it| it.parse::<u64>().expect(name))
    };
    let seed = setting("LOWMARK_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..1_000_000));
    let length = Duration::from_secs(setting("LOWMARK_CHAOS_SECONDS").unwrap_or(30));
    println!("seed {seed}");
    let mut cluster = Cluster::start(0).unwrap();
    Scenario::run(Broker::Kafka(cluster.brokers()), |s| {
        s.disable_checker(
            Guarantee::NoNeedlessReplay,
            "a killed service loses answers, and those records run again",
        );
        s.create(PARTITIONS);
        let (mut random, end) = (Rng::with_seed(seed), Instant::now() + length);
        let (logs, calls, is_mended) = Default::default();
        let witness = Arc::new(Witness {
            ledger: s.ledger.clone(),
            topic: s.topic.clone(),
            logs,
            calls,
            is_mended,
        });
        let answering = witness.clone();
        let mut service = Service::start(move |request| answering.clone().answer(request));
        let url = service.url.clone();
        let start = || {
            let member = s.next_member();
            let mut command =
                relay(s, &format!("{url}/{member}"), "--memory-budget 200000 --drain-timeout 2s");
            Process::start_as(s, &mut command, member)
        };
        let (mut relays, mut faults) = ([start(), start()], [0; 3]);
        let (admin, topic, writes, kills) = (&s.admin, &s.topic, random.fork(), random.fork());
        let brokers_killed = thread::scope(|scope| {
            scope.spawn(move || produce(admin, topic, writes, end));
            let killer = scope.spawn(|| kill_brokers(&mut cluster, kills, end));
            while Instant::now() < end || faults.contains(&0) {
                sleep(Duration::from_millis(random.u64(2000..7000)));
                let (fault, relay) = (random.usize(..3), &mut relays[random.usize(..2)]);
                let fault = faults.iter().position(|&count| count == 0).unwrap_or(fault);
                assert!(relay.is_running(), "{}", relay.log());
                if fault == 0 {
                    service.kill();
                    sleep(Duration::from_millis(random.u64(..2000)));
                    service.restart();
                } else {
                    relay.signal(if fault == 1 { Signal::KILL } else { Signal::TERM });
                    until(|| !relay.is_running());
                    *relay = start();
                }
                faults[fault] += 1;
            }
            killer.join().unwrap()
        });
        witness.is_mended.store(true, Ordering::Relaxed);
        let lag =
            |partition| Some(s.admin.log_end(&s.topic, partition).ok()? - s.committed(partition)?);
        until_eq(|| Vec::from_iter((0..PARTITIONS).map(lag)), [Some(0); PARTITIONS as usize]);
        let records: usize =
            (0..PARTITIONS).map(|partition| s.expect_log_contents(partition)).sum();
        println!(
            "{faults:?} services killed, relays killed and relays stopped; {brokers_killed} brokers killed; {records} records"
        );
        assert!(records > 1000 && brokers_killed > 0);
    });
}

/// A write that fails is not repeated, because the log is read back.
fn produce(admin: &lowmark_testkit::Admin, topic: &str, mut random: Rng, end: Instant) {
    while Instant::now() < end {
        let inputs =
            Vec::from_iter((0..200).map(|_| {
                Input::to(random.i32(0..PARTITIONS)).key(random.u8(..60).saturating_sub(10))
            }));
        let _ = admin.write(topic, inputs, &[], None);
        sleep(Duration::from_millis(random.u64(..600)));
    }
}

fn kill_brokers(cluster: &mut Cluster, mut random: Rng, end: Instant) -> u32 {
    let mut count = 0;
    while Instant::now() < end || count == 0 {
        sleep(Duration::from_millis(random.u64(5000..10_000)));
        let node = random.choice(&mut cluster.nodes).unwrap();
        node.kill();
        sleep(Duration::from_millis(random.u64(..3000)));
        node.restart().unwrap();
        cluster.until_healthy();
        count += 1;
    }
    count
}
