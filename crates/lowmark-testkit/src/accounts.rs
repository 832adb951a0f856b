//! A temporary database of accounts, a handler that is not idempotent, and the audit that checks
//! that each record was applied exactly once.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use lowmark::{Failure, Record};
use lowmark_sql::{SqlDatabase, SqlStore};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Connection, Pool, Row};
use tempfile::TempDir;
use tokio::runtime::{self, Runtime};
use url::Url;

/// Each partition has an account for each key from 1, and account 0 for records without a key.
const PARTITIONS: i32 = 8;
const KEYS: i64 = 40;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

/// Runs a call to a database from a test's own thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// What the tests need of each of sqlx's databases.
pub trait Sql: SqlDatabase {
    /// Runs statements, and returns their rows, whose columns must be integers.
    fn run(
        tx: &mut Self::Connection,
        sql: impl Into<String>,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Vec<i64>>>>;
}

macro_rules! sql {
    ($($database:ty),*) => {$(
        impl Sql for $database {
            fn run(
                tx: &mut Self::Connection,
                sql: impl Into<String>,
            ) -> BoxFuture<'_, sqlx::Result<Vec<Vec<i64>>>> {
                let rows = sqlx::raw_sql(AssertSqlSafe(sql.into())).fetch(tx);
                rows.map_ok(|row| (0..row.len()).map(|at| row.get_unchecked(at)).collect())
                    .try_collect()
                    .boxed()
            }
        }
    )*};
}

sql!(sqlx::Postgres, sqlx::MySql, sqlx::Sqlite);

/// A temporary database. Dropping this value removes the database.
pub struct AccountsDb<DB: Sql> {
    /// Its URL.
    pub url: String,
    location: Location,
    database: PhantomData<fn() -> DB>,
}

enum Location {
    Server { url: String, name: String },
    Folder(#[allow(dead_code, reason = "dropping it removes the file")] TempDir),
}

impl AccountsDb<sqlx::Sqlite> {
    /// An empty file.
    pub fn in_file() -> Self {
        let folder = tempfile::Builder::new().prefix("lowmark-sqlite-").tempdir().unwrap();
        let url = format!("sqlite://{}?mode=rwc", folder.path().join("accounts.db").display());
        let db = Self { url, location: Location::Folder(folder), database: PhantomData };
        db.query("PRAGMA journal_mode = WAL");
        db
    }
}

impl<DB: Sql> AccountsDb<DB> {
    /// An empty database on a server.
    pub fn on(server: &str) -> Self {
        let name = format!("lowmark_test_{:x}", fastrand::u64(..));
        block_on(run::<DB>(server, &format!("CREATE DATABASE {name}"))).unwrap();
        let mut url = Url::parse(server).unwrap();
        url.set_path(&name);
        let location = Location::Server { url: server.to_owned(), name };
        Self { url: url.into(), location, database: PhantomData }
    }

    /// Creates lowmark's tables and the accounts.
    pub fn with_tables(self) -> Self {
        block_on(self.store(1).migrate()).unwrap();
        let accounts = (0..PARTITIONS).flat_map(|p| (0..=KEYS).map(move |key| account(p, key)));
        let rows = Vec::from_iter(accounts.map(|id| format!("({id}, 0, 0, -1, 0)"))).join(", ");
        self.query(format!(
            "CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT, applied BIGINT, \
             latest BIGINT, out_of_order BIGINT); INSERT INTO accounts VALUES {rows}"
        ));
        self
    }

    /// A new pool. Its connections belong to the runtime that first uses them.
    pub fn pool(&self, connections: u32) -> Pool<DB> {
        let _runtime = RUNTIME.enter();
        PoolOptions::new().max_connections(connections).connect_lazy(&self.url).unwrap()
    }

    /// A store on a new pool.
    pub fn store(&self, connections: u32) -> SqlStore<DB> {
        SqlStore::new(self.pool(connections))
    }

    /// Runs statements on a new connection.
    #[track_caller]
    pub fn query(&self, sql: impl AsRef<str>) -> Vec<Vec<i64>> {
        block_on(run::<DB>(&self.url, sql.as_ref())).unwrap()
    }

    /// The one value of a query.
    #[track_caller]
    pub fn value(&self, sql: impl AsRef<str>) -> i64 {
        self.query(sql)[0][0]
    }

    /// How many records are applied.
    pub fn applied_count(&self) -> i64 {
        self.query("SELECT applied FROM accounts").concat().iter().sum()
    }

    /// Checks that exactly these records, given as partition, key and offset, are applied, and
    /// those of each key in this order.
    #[track_caller]
    pub fn audit(&self, records: impl IntoIterator<Item = (i32, i64, i64)>) {
        let mut expected = BTreeMap::new();
        for (partition, key, offset) in records {
            let id = account(partition, key);
            let ([_, balance, applied, out_of_order], latest) =
                expected.entry(id).or_insert(([id, 0, 0, 0], -1));
            *balance += amount(offset);
            *applied += 1;
            *out_of_order += i64::from(key > 0 && offset <= *latest);
            *latest = offset;
        }
        let columns = "id, balance, applied, out_of_order";
        let found =
            self.query(format!("SELECT {columns} FROM accounts WHERE applied > 0 ORDER BY id"));
        let expected = Vec::from_iter(expected.into_values().map(|(row, _)| row));
        assert_eq!(found, expected, "the accounts ({columns}) are not exact");
    }
}

impl<DB: Sql> Drop for AccountsDb<DB> {
    fn drop(&mut self) {
        if let Location::Server { url, name } = &self.location
            && !std::thread::panicking()
        {
            let force = if DB::NAME == "PostgreSQL" { "WITH (FORCE)" } else { "" };
            block_on(run::<DB>(url, &format!("DROP DATABASE {name} {force}"))).unwrap();
        }
    }
}

/// Adds a record's amount to the account of its key, which must be none or a number up to 40.
pub async fn apply_record<DB: Sql>(
    record: &Record,
    tx: &mut DB::Connection,
) -> Result<(), Failure> {
    let (offset, key) = (record.offset(), key_number(record.key()));
    let (id, amount) = (account(record.partition(), key), amount(offset));
    let sql = format!(
        "UPDATE accounts SET balance = balance + {amount}, applied = applied + 1, \
         out_of_order = out_of_order + CASE WHEN {key} > 0 AND latest >= {offset} THEN 1 ELSE 0 END, \
         latest = {offset} WHERE id = {id}"
    );
    Ok(DB::run(tx, sql).await.map(drop)?)
}

/// The number that a key spells, or 0 for none.
pub fn key_number(key: Option<&[u8]>) -> i64 {
    key.map_or(0, |key| str::from_utf8(key).unwrap().parse().unwrap())
}

fn account(partition: i32, key: i64) -> i64 {
    i64::from(partition) * 100 + key
}

/// The amount is a hash of the offset, so that a lost record and a repeated one cannot cancel out.
fn amount(offset: i64) -> i64 {
    crc32fast::hash(&offset.to_be_bytes()).into()
}

async fn run<DB: Sql>(url: &str, sql: &str) -> sqlx::Result<Vec<Vec<i64>>> {
    let mut connection = DB::Connection::connect(url).await?;
    let rows = DB::run(&mut connection, sql).await;
    connection.close().await.and(rows)
}
