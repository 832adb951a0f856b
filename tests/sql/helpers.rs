//! Consumers and handlers that many scenarios use.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowmark::{Batching, Failure, Record, TopicPartition};
use lowmark_sql::{SqlBatchHandler, SqlHandler, SqlStore};
use lowmark_testkit::{
    AccountsDb, DatabaseProxy, Gate, Input, Member, Running, Scenario, Sql, apply_record, block_on,
    until,
};
use sqlx::Pool;
use tokio::runtime::{self, Runtime};

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) fn is_sqlite<DB: Sql>() -> bool {
    DB::NAME == "SQLite"
}

pub(crate) fn is_postgres<DB: Sql>() -> bool {
    DB::NAME == "PostgreSQL"
}

/// Creates the topic with one partition, and writes records whose keys go round from 1 to `keys`.
pub(crate) fn create(s: &Scenario, keys: i64, records: i64) {
    s.create(1);
    write(s, keys, 0..records);
}

pub(crate) fn write(s: &Scenario, keys: i64, offsets: Range<i64>) {
    s.admin.write(&s.topic, offsets.map(|n| Input::to(0).key(1 + n % keys)), &[], None).unwrap();
}

/// What [`write`] put at these offsets, for an audit.
pub(crate) fn records(
    keys: i64,
    offsets: impl IntoIterator<Item = i64>,
) -> impl Iterator<Item = (i32, i64, i64)> {
    offsets.into_iter().map(move |offset| (0, 1 + offset % keys, offset))
}

pub(crate) fn partition(s: &Scenario) -> TopicPartition {
    TopicPartition::new(&s.topic, 0)
}

/// A member that takes the partition without asking the group, so that two can have it at once.
pub(crate) fn member(s: &Scenario) -> Member {
    s.bare_member().with(|builder| builder.partitions(&s.topic, [0]))
}

/// Nothing is saved or committed after the start, as if the process had died.
pub(crate) fn member_without_commits(s: &Scenario) -> Member {
    member(s).with(|b| b.manual_commits().on_revoke(async |_| Err(Failure::from("no last commit"))))
}

pub(crate) fn drop_tables<DB: Sql>(db: &AccountsDb<DB>) {
    db.query("DROP TABLE lowmark_schema; DROP TABLE lowmark_done; DROP TABLE lowmark_offsets");
}

pub(crate) fn store_behind_proxy<DB: Sql>(
    s: &Scenario,
    db: &AccountsDb<DB>,
) -> (DatabaseProxy, SqlStore<DB>) {
    let (proxy, _runtime) = (DatabaseProxy::to(&db.url).unwrap(), s.runtime().enter());
    let store = SqlStore::new(Pool::connect_lazy(&proxy.url).unwrap());
    (proxy, store)
}

pub(crate) fn run<DB: Sql>(
    member: Member,
    store: &SqlStore<DB>,
    handler: impl SqlHandler<DB>,
) -> Running {
    member.start(|consumer| store.run(consumer, handler))
}

pub(crate) fn run_batch<DB: Sql>(
    member: Member,
    store: &SqlStore<DB>,
    size: usize,
    handler: impl SqlBatchHandler<DB>,
) -> Running {
    member.start(|consumer| store.run_batch(consumer, Batching::new(size, ms(200)), handler))
}

/// Runs only full batches, however the records are split over fetches.
pub(crate) fn run_full_batches<DB: Sql>(
    member: Member,
    store: &SqlStore<DB>,
    size: usize,
    handler: impl SqlBatchHandler<DB>,
) -> Running {
    member.start(|consumer| store.run_batch(consumer, Batching::new(size, HOUR), handler))
}

pub(crate) fn stored<DB: Sql>(s: &Scenario, db: &AccountsDb<DB>) -> Option<i64> {
    block_on(db.store(1).offsets(&s.group)).unwrap().get(&partition(s)).copied()
}

pub(crate) fn markers<DB: Sql>(db: &AccountsDb<DB>) -> Vec<Vec<i64>> {
    db.query("SELECT first_offset, last_offset FROM lowmark_done ORDER BY first_offset")
}

type Outcome = dyn Fn(&Record) -> Result<(), Failure> + Send + Sync;

/// Applies each record to its account, and then returns what `outcome` returns for it. It records
/// each call's offset and attempt.
#[derive(Clone)]
pub(crate) struct TestHandler {
    outcome: Arc<Outcome>,
    calls: Arc<Mutex<Vec<(i64, u32)>>>,
}

impl TestHandler {
    pub(crate) fn new() -> Self {
        Self::returning(|_| Ok(()))
    }

    pub(crate) fn returning(
        outcome: impl Fn(&Record) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        Self { outcome: Arc::new(outcome), calls: Arc::default() }
    }

    /// The chosen records fail, and then wait for an hour.
    pub(crate) fn stuck_on(chosen: fn(i64) -> bool) -> Self {
        Self::returning(move |record| match chosen(record.offset()) {
            true => Err(Failure::retry_after("stuck", HOUR)),
            false => Ok(()),
        })
    }

    pub(crate) fn calls(&self) -> Vec<(i64, u32)> {
        self.calls.lock().unwrap().clone()
    }

    /// The offsets of the calls, in rising order.
    pub(crate) fn offsets(&self) -> Vec<i64> {
        let mut offsets = Vec::from_iter(self.calls().into_iter().map(|(offset, _)| offset));
        offsets.sort();
        offsets
    }

    async fn apply<DB: Sql>(
        &self,
        record: &Record,
        tx: &mut DB::Connection,
    ) -> Result<(), Failure> {
        self.calls.lock().unwrap().push((record.offset(), record.attempt()));
        apply_record::<DB>(record, tx).await.and_then(|()| (self.outcome)(record))
    }
}

impl<DB: Sql> SqlHandler<DB> for TestHandler {
    async fn handle(&self, record: Record, tx: &mut DB::Connection) -> Result<(), Failure> {
        self.apply::<DB>(&record, tx).await
    }
}

impl<DB: Sql> SqlBatchHandler<DB> for TestHandler {
    async fn handle(&self, records: Vec<Record>, tx: &mut DB::Connection) -> Result<(), Failure> {
        for record in &records {
            self.apply::<DB>(record, tx).await?;
        }
        Ok(())
    }
}

/// A runtime with one thread, which a handler can stop as SIGSTOP would stop a process.
pub(crate) struct Freezer {
    pub(crate) runtime: Runtime,
    pub(crate) switch: FreezeSwitch,
}

#[derive(Clone, Default)]
pub(crate) struct FreezeSwitch {
    frozen: Arc<AtomicBool>,
    resume: Gate,
}

impl Freezer {
    pub(crate) fn new() -> Self {
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self { runtime: runtime.unwrap(), switch: FreezeSwitch::default() }
    }

    pub(crate) fn member(&self, s: &Scenario) -> Member {
        member(s).on(self.runtime.handle().clone())
    }

    pub(crate) fn until_frozen(&self) {
        until(|| self.switch.frozen.load(Ordering::Relaxed));
    }

    pub(crate) fn resume(&self) {
        self.switch.resume.open();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.resume();
    }
}

impl FreezeSwitch {
    pub(crate) fn freeze_if(&self, condition: bool) {
        if condition {
            self.frozen.store(true, Ordering::Relaxed);
            futures::executor::block_on(tokio::task::coop::unconstrained(self.resume.pass()));
        }
    }
}
