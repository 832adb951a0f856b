//! The same groups on SQL stores, whose servers crash and whose connections are cut at COMMIT.
//! The sleeps are the schedule.

use std::collections::BTreeMap;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lowmark_testkit::{
    AccountsDb, Broker, DatabaseProxy, DatabaseServer, Delivery, Engine, Gate, Scenario, Sql,
    key_number,
};
use lowmark_tests::Variant;
use rdkafka::Message;

use crate::group::{self, GroupConfig};
use crate::plan::{WORKERS, begin, variant};
use crate::round::{Event, Round};

/// The time that a server needs to be back for the audit after its last crash.
const RECOVERY: Duration = Duration::from_secs(10);

/// The least that a round must have of each, per minute.
const RATES: [(Event, f64); 5] = [
    (Event::LaneEntrySeen, 0.3),
    (Event::DatabaseCrashed(Engine::Postgres), 1.0),
    (Event::DatabaseCrashed(Engine::MySql), 1.0),
    (Event::DatabaseCrashed(Engine::MariaDb), 1.0),
    (Event::ConnectionCutAtCommit, 20.0),
];

#[derive(Clone, Copy)]
struct SqlRound<'a> {
    number: usize,
    round: &'a Round,
}

#[test]
#[ignore = "needs Apache Kafka and the databases: run `just test-real` or `just chaos-sql`"]
fn every_balance_is_exact() {
    let (seed, length, rounds, _exclusive) = begin(60);
    let (mut random, mut totals) = (Rng::with_seed(seed.0), BTreeMap::new());
    let [mut postgres, mut mysql, mut mariadb] = thread::scope(|scope| {
        scope.spawn(lowmark_testkit::shared_brokers);
        let start = |engine| scope.spawn(move || DatabaseServer::start(engine).unwrap());
        [Engine::Postgres, Engine::MySql, Engine::MariaDb].map(start).map(|t| t.join().unwrap())
    });
    let first = random.usize(..6);
    for number in first..first + rounds {
        let round = Round::start(length / rounds as u32, &RATES);
        let sql_round = SqlRound { number, round: &round };
        let [a, b, c, d, e] = [(); 5].map(|()| random.fork());
        thread::scope(|scope| {
            scope.spawn(|| sql_round.on_server::<sqlx::Postgres>(&mut postgres, 0, a));
            scope.spawn(|| sql_round.on_server::<sqlx::MySql>(&mut mysql, 2, b));
            scope.spawn(|| sql_round.on_server::<sqlx::MySql>(&mut mariadb, 4, c));
            for (group, random) in [(6, d), (7, e)] {
                let db = AccountsDb::in_file().with_tables();
                scope.spawn(move || sql_round.run(&db, &db.url, group, random));
            }
        });
        assert!(round.counted(Event::CommitWithLanesChecked) > 0, "no lane was parked");
        round.finish(number - first + 1, &mut totals);
    }
}

impl SqlRound<'_> {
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
            let crash = Event::DatabaseCrashed(server.engine());
            loop {
                let uptime = Duration::from_secs(random.u64(15..35));
                // The groups go on while the round needs a crash, so that one may come later.
                let fits = Instant::now() + uptime + RECOVERY < self.round.planned_end;
                if !fits && !self.round.needs(crash) {
                    break;
                }
                sleep(uptime);
                server.restart().unwrap();
                self.round.count(crash, 1);
            }
        });
    }

    fn run<DB: Sql>(self, db: &AccountsDb<DB>, url: &str, group: usize, random: Rng) {
        // The audit checks the order of keys, which an unordered group does not keep.
        let usual = variant(self.number, group % 6);
        let order = usual.order % 2;
        let variant = Variant { order, dead_keys: order == 0, ..usual };
        Scenario::run(Broker::shared_kafka(), |s| {
            let config = GroupConfig {
                variant,
                routes: &vec![s.brokers.clone(); WORKERS],
                properties: &[],
                database: Some(url),
                traffic: &[],
                has_kip_890: true,
            };
            let partitions = group::run(s, config, random, self.round);
            let records = (0..partitions).flat_map(|p| s.admin.read(&s.topic, p).unwrap());
            let records =
                Vec::from_iter(records.map(|r| (r.partition(), key_number(r.key()), r.offset())));
            self.round.count(Event::RecordChecked, records.len());
            db.audit(records);
            assert_eq!(db.value("SELECT count(*) FROM lowmark_done"), 0, "markers are left");
        });
    }

    fn cut(self, proxy: &DatabaseProxy, mut random: Rng) {
        let mut counted = 0;
        while self.round.is_running() {
            let late = Gate::default();
            let deliveries =
                [Delivery::Dropped, Delivery::Delivered, Delivery::Delayed(late.clone())];
            proxy.cut_at_commit(deliveries[random.usize(..3)].clone());
            sleep(Duration::from_millis(random.u64(..1500)));
            late.open();
            sleep(Duration::from_millis(random.u64(..3000)));
            let new_cuts = proxy.cuts() - counted;
            self.round.count(Event::ConnectionCutAtCommit, new_cuts);
            counted += new_cuts;
        }
    }
}
