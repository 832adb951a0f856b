//! A group whose members are processes of either release, and the audit of what they have applied.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use lowmark_testkit::{AccountsDb, Broker, Engine, Guarantee, Input, Scenario, until};
use sqlx::Postgres;

pub(crate) const PARTITIONS: i32 = 6;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Release {
    Old,
    New,
}

pub(crate) struct Group<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) db: AccountsDb<Postgres>,
    offsets: &'a str,
    protocol: &'a str,
}

impl Group<'_> {
    /// Runs a test on a new topic, and on tables of version 1. `offsets` is `kafka` or `sql`.
    pub(crate) fn run(offsets: &str, protocol: &str, test: impl FnOnce(&Group<'_>)) {
        Scenario::run(Broker::shared_kafka(), |scenario| {
            scenario.disable_checker(Guarantee::NoSkip, "the members write rows, and no ledger");
            scenario.create(PARTITIONS);
            let db = AccountsDb::on(&Engine::Postgres.shared_url());
            db.query(include_str!("../sql/fixtures/format-1/postgres.sql"));
            db.query(
                "CREATE TABLE mended (); CREATE TABLE applied (serial BIGSERIAL, partition_id INT, \
                 record_offset BIGINT, record_key BYTEA, member TEXT)",
            );
            test(&Group { scenario, db, offsets, protocol });
        });
    }

    pub(crate) fn write(&self, inputs: impl IntoIterator<Item = Input>) {
        self.scenario.admin.write(&self.scenario.topic, inputs, &[], None).unwrap();
    }

    pub(crate) fn start(&self, release: Release) -> Member<'_> {
        let program = match release {
            Release::Old => std::env::var("LOWMARK_OLD_MEMBER").expect("run `just upgrade`"),
            Release::New => env!("CARGO_BIN_EXE_lowmark-upgrade-member").to_owned(),
        };
        let s = self.scenario;
        let name = format!("{release:?}-{}", s.next_member());
        let log = s.ledger.path().with_file_name(format!("{name}.log"));
        let child = Command::new(program)
            .args([
                &s.brokers,
                &s.group,
                &s.topic,
                &self.db.url,
                self.offsets,
                self.protocol,
                &name,
            ])
            .stdin(Stdio::piped())
            .stderr(File::create(&log).unwrap())
            .spawn();
        Member { child: child.unwrap(), name, log, db: &self.db }
    }

    /// Lets the dead key succeed, waits for the last commits, and checks that every record has a row.
    pub(crate) fn mend_and_finish(&self) {
        self.db.query("INSERT INTO mended DEFAULT VALUES");
        let s = self.scenario;
        let mut records = 0;
        for partition in 0..PARTITIONS {
            let end = s.admin.log_end(&s.topic, partition).unwrap();
            s.until_commit(partition, end);
            records += end;
        }
        let counts = "SELECT count(DISTINCT (partition_id, record_offset)), count(*) FROM applied";
        let [distinct, rows] = self.db.query(counts)[0][..] else { unreachable!() };
        println!("{}, {}: {records} records, {rows} rows", self.offsets, self.protocol);
        assert_eq!(distinct, records, "records are lost");
    }

    pub(crate) fn assert_once_and_in_order(&self) {
        let faults = self.db.value(
            "SELECT count(*) FROM (SELECT record_offset <= lag(record_offset) \
             OVER (PARTITION BY partition_id, record_key ORDER BY serial) AS is_fault FROM applied) AS steps \
             WHERE is_fault",
        );
        assert_eq!(faults, 0, "records were applied twice or out of order");
    }
}

/// A member's process. Dropping it kills it.
pub(crate) struct Member<'a> {
    child: Child,
    name: String,
    log: PathBuf,
    db: &'a AccountsDb<Postgres>,
}

impl Member<'_> {
    pub(crate) fn applied(&self) -> i64 {
        self.db.value(format!("SELECT count(*) FROM applied WHERE member = '{}'", self.name))
    }

    /// Shuts it down, which must succeed.
    pub(crate) fn stop(mut self) {
        self.child.stdin = None;
        until(|| self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        assert!(status.success(), "{}", fs::read_to_string(&self.log).unwrap());
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}
