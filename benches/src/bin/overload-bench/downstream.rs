//! The downstreams. Each counts its own calls.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use lowmark::Failure;
use lowmark_testkit::{DatabaseServer, Engine};
use sqlx::PgPool;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgPoolOptions, Postgres};
use tokio::sync::Semaphore;
use tokio::time::sleep;

/// The calls that it serves at once at the start, and about how long each takes.
const WORKERS: u32 = 200;
const SERVICE_TIME: Duration = Duration::from_millis(50);
const REFUSAL_TIME: Duration = Duration::from_millis(2);
/// It is four fifths of the time that 1,000 calls wait in the queue.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(200);
const CALLS_PER_SECOND: f64 = 2000.0;
const CONNECTIONS: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Refuses,
    Queues,
    LimitsRate,
    FailsOneInTwenty,
    Postgres,
}

impl Kind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Refuses, Self::Queues, Self::LimitsRate, Self::FailsOneInTwenty, Self::Postgres];

    pub(crate) fn name(self) -> &'static str {
        ["Refuses", "Queues", "Limits its rate", "Also fails 1 in 20", "PostgreSQL"][self as usize]
    }

    pub(crate) fn handler_timeout(self) -> Option<Duration> {
        (self == Self::Queues).then_some(QUEUE_TIMEOUT)
    }
}

/// Totals since its start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) calls: f64,
    /// The calls that it has served for a caller who was still there. The others were refused, or timed out.
    pub(crate) served: f64,
    /// The capacity that those took, in seconds of all that it had at the start.
    pub(crate) used: f64,
}

pub(crate) struct Downstream {
    kind: Kind,
    calls: AtomicU64,
    served: AtomicU64,
    used_nanos: AtomicU64,
    workers: Arc<Semaphore>,
    /// A token bucket for one second: its rate, its tokens, and its last call.
    bucket: Mutex<(f64, f64, Instant)>,
    is_down: AtomicBool,
    database: Option<(PgPool, Mutex<DatabaseServer>)>,
    /// The connections that it has taken out of the pool.
    held: Mutex<Vec<PoolConnection<Postgres>>>,
}

impl Downstream {
    /// Call it within a runtime's context.
    pub(crate) fn start(kind: Kind) -> Result<Arc<Self>> {
        let database = (kind == Kind::Postgres).then(|| {
            let server = DatabaseServer::start(Engine::Postgres)?;
            let options = PgPoolOptions::new()
                .max_connections(CONNECTIONS)
                .acquire_timeout(Duration::from_secs(1));
            anyhow::Ok((options.connect_lazy(&server.url())?, Mutex::new(server)))
        });
        let (calls, served, used_nanos, is_down, held) = Default::default();
        Ok(Arc::new(Self {
            kind,
            calls,
            served,
            used_nanos,
            workers: Arc::new(Semaphore::new(WORKERS as usize)),
            bucket: Mutex::new((CALLS_PER_SECOND, 0.0, Instant::now())),
            is_down,
            database: database.transpose()?,
            held,
        }))
    }

    pub(crate) fn totals(&self) -> Totals {
        let [calls, served, nanos] =
            [&self.calls, &self.served, &self.used_nanos].map(|it| it.load(Relaxed) as f64);
        Totals { calls, served, used: nanos / 1e9 }
    }

    pub(crate) async fn halve(&self) -> Result<()> {
        self.bucket.lock().expect("it is not poisoned").0 /= 2.0;
        self.workers.acquire_many(WORKERS / 2).await?.forget();
        if let Some((pool, _)) = &self.database {
            // Each waits its turn in the pool's queue.
            while self.held.lock().expect("it is not poisoned").len() < CONNECTIONS as usize / 2 {
                let taken =
                    futures::future::join_all((0..CONNECTIONS / 2).map(|_| pool.acquire())).await;
                let mut held = self.held.lock().expect("it is not poisoned");
                held.extend(taken.into_iter().flatten());
                held.truncate(CONNECTIONS as usize / 2);
            }
        }
        Ok(())
    }

    /// It blocks until a database has stopped or started.
    pub(crate) fn set_down(&self, is_down: bool) -> Result<()> {
        self.is_down.store(is_down, Relaxed);
        match self.database.as_ref().map(|(_, server)| server.lock().expect("it is not poisoned")) {
            Some(mut server) if is_down => server.kill(),
            Some(mut server) => server.restart()?,
            None => {}
        }
        Ok(())
    }

    pub(crate) async fn call(self: Arc<Self>) -> Result<(), Failure> {
        self.calls.fetch_add(1, Relaxed);
        let used = match self.kind {
            Kind::Postgres => self.query().await?,
            _ if self.is_down.load(Relaxed) => return refuse("it is down".into()).await,
            Kind::Refuses | Kind::FailsOneInTwenty => match self.workers.try_acquire() {
                Ok(_worker) => serve().await / WORKERS,
                Err(_) => return refuse("it is busy".into()).await,
            },
            Kind::Queues => {
                let workers = self.workers.clone();
                // The task goes on when the caller has left.
                let task = tokio::spawn(async move {
                    let _worker = workers.acquire().await;
                    serve().await
                });
                task.await? / WORKERS
            }
            Kind::LimitsRate if self.take_token() => {
                serve().await;
                Duration::from_secs_f64(1.0 / CALLS_PER_SECOND)
            }
            Kind::LimitsRate => return refuse(Failure::defer(Duration::from_secs(1))).await,
        };
        self.served.fetch_add(1, Relaxed);
        self.used_nanos.fetch_add(used.as_nanos() as u64, Relaxed);
        if self.kind == Kind::FailsOneInTwenty && fastrand::u8(..20) == 0 {
            Err("bad luck".into())
        } else {
            Ok(())
        }
    }

    async fn query(&self) -> sqlx::Result<Duration> {
        let mut connection = self.database.as_ref().expect("it has one").0.acquire().await?;
        let began = Instant::now();
        sqlx::query("SELECT pg_sleep(0.05)").execute(&mut *connection).await?;
        Ok(began.elapsed() / CONNECTIONS)
    }

    fn take_token(&self) -> bool {
        let (rate, tokens, last) = &mut *self.bucket.lock().expect("it is not poisoned");
        *tokens = rate
            .min(*tokens + *rate * std::mem::replace(last, Instant::now()).elapsed().as_secs_f64());
        let has_one = *tokens >= 1.0;
        *tokens -= f64::from(has_one);
        has_one
    }
}

/// Returns how long it has taken.
pub(crate) async fn serve() -> Duration {
    let began = Instant::now();
    sleep(SERVICE_TIME.mul_f64(0.8 + 0.4 * fastrand::f64())).await;
    began.elapsed()
}

pub(crate) async fn refuse(failure: Failure) -> Result<(), Failure> {
    sleep(REFUSAL_TIME).await;
    Err(failure)
}
