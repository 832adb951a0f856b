//! The same groups on SQL stores, whose servers crash and whose connections are cut at COMMIT.
//! The sleeps are the schedule.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{
    AccountsDb, Broker, DatabaseProxy, DatabaseServer, Delivery, Engine, Gate, Scenario, Sql,
    key_number,
};
use lowmark_tests::Variant;
use rdkafka::Message;

use crate::counters::Counters;
use crate::group::{self, GroupConfig};
use crate::plan::{WORKERS, begin, variant};

const RECOVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Round<'a> {
    number: usize,
    faults_end: Instant,
    counters: &'a Counters,
}

#[test]
#[ignore = "needs Apache Kafka and the databases: run `just test-real` or `just chaos-sql`"]
fn every_balance_is_exact() {
    let (seed, length, rounds, _exclusive) = begin(60);
    let (mut random, counters) = (Rng::with_seed(seed.0), &Counters::default());
    let [mut postgres, mut mysql, mut mariadb] = thread::scope(|scope| {
        scope.spawn(lowmark_testkit::shared_brokers);
        let start = |engine| scope.spawn(move || DatabaseServer::start(engine).unwrap());
        [Engine::Postgres, Engine::MySql, Engine::MariaDb].map(start).map(|t| t.join().unwrap())
    });
    let first = random.usize(..6);
    for number in first..first + rounds {
        let round = Round { number, faults_end: Instant::now() + length / rounds as u32, counters };
        let [a, b, c, d, e] = [(); 5].map(|()| random.fork());
        thread::scope(|scope| {
            scope.spawn(|| round.on_server::<sqlx::Postgres>(&mut postgres, 0, a));
            scope.spawn(|| round.on_server::<sqlx::MySql>(&mut mysql, 2, b));
            scope.spawn(|| round.on_server::<sqlx::MySql>(&mut mariadb, 4, c));
            for (group, random) in [(6, d), (7, e)] {
                let db = AccountsDb::in_file().with_tables();
                scope.spawn(move || round.run(&db, &db.url, group, random));
            }
        });
        println!("after round {}: {:?}", number - first + 1, counters.0.lock().unwrap());
    }
}

impl Round<'_> {
    /// Runs a group with single records and one with batches.
    fn on_server<DB: Sql>(self, server: &mut DatabaseServer, first: usize, mut random: Rng) {
        let db = [(); 2].map(|()| AccountsDb::<DB>::on(&server.url()).with_tables());
        let proxies = db.each_ref().map(|db| DatabaseProxy::to(&db.url).unwrap());
        thread::scope(|scope| {
            for (index, (db, proxy)) in db.iter().zip(&proxies).enumerate() {
                let (faults, cuts) = (random.fork(), random.fork());
                scope.spawn(move || self.run(db, &proxy.url, first + index, faults));
                scope.spawn(move || self.cut(proxy, cuts));
            }
            // The last crash leaves the server time to be back for the audit.
            let mut uptime = || Duration::from_secs(random.u64(15..35));
            while let Some(uptime) =
                Some(uptime()).filter(|&c| Instant::now() + c + RECOVERY < self.faults_end)
            {
                sleep(uptime);
                server.restart().unwrap();
                self.counters.add("database crashes", 1);
            }
        });
        self.counters
            .add("connections cut at COMMIT", proxies.iter().map(DatabaseProxy::cuts).sum());
    }

    fn run<DB: Sql>(self, db: &AccountsDb<DB>, url: &str, group: usize, random: Rng) {
        // The audit checks the order of keys, which an unordered group does not keep.
        let usual = variant(self.number, group % 6);
        let variant = Variant { order: usual.order % 2, ..usual };
        Scenario::run(Broker::shared_kafka(), |s| {
            let config = GroupConfig {
                variant,
                routes: &vec![s.brokers.clone(); WORKERS],
                database: Some(url),
            };
            let partitions = group::run(s, config, random, self.faults_end, self.counters);
            let records = (0..partitions).flat_map(|p| s.admin.read(&s.topic, p).unwrap());
            let records =
                Vec::from_iter(records.map(|r| (r.partition(), key_number(r.key()), r.offset())));
            self.counters.add("records", records.len());
            db.audit(records);
            assert_eq!(db.value("SELECT count(*) FROM lowmark_done"), 0, "markers are left");
        });
    }

    fn cut(self, proxy: &DatabaseProxy, mut random: Rng) {
        while Instant::now() < self.faults_end {
            let late = Gate::default();
            let deliveries =
                [Delivery::Dropped, Delivery::Delivered, Delivery::Delayed(late.clone())];
            proxy.cut_at_commit(deliveries[random.usize(..3)].clone());
            sleep(Duration::from_millis(random.u64(..1500)));
            late.open();
            sleep(Duration::from_millis(random.u64(..3000)));
        }
    }
}
