//! A member of a test's group that writes to the test's ledger.

mod memory;
mod outputs;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use lowmark::{Batching, Builder, Consumer, Control, ErrorKind, FailedRecords, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{
    Gate, Ledger, Recorder, Sql, allowed_resident_bytes, apply_record, letter_topic,
};
use lowmark_tests::{
    DEAD_KEYS, EXIT_COMMIT_FAILED, Instruction, KillPoint, ORDERS, Protocol, Variant, WorkerConfig,
    mended_file,
};
use rustix::process::{Signal, getpid, kill_process};
use sqlx::pool::PoolOptions;
use tokio::time::sleep;

use crate::memory::MemoryWatcher;

/// The budget of a worker without a workload. It is small, so that its memory bound is tight.
const MEMORY_BUDGET: usize = 32 << 20;
const DEAD_KEYS_BUDGET: usize = 64 << 10;
/// The test's producer writes batches of at most this size.
const LARGEST_BATCH: usize = 1 << 20;

static KILL_POINT: OnceLock<KillPoint> = OnceLock::new();
/// Set in a variant with dead keys.
static MENDED_FILE: OnceLock<PathBuf> = OnceLock::new();

fn is_dead(record: &Record) -> bool {
    DEAD_KEYS.iter().any(|key| record.key() == Some(key.as_bytes()))
        && MENDED_FILE.get().is_some_and(|file| !file.exists())
}

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<ExitCode> {
    let config: WorkerConfig =
        serde_json::from_str(&std::env::args().nth(1).context("the argument is missing")?)?;
    let log = File::create(config.log_file())?;
    let filter = "lowmark=debug,librdkafka=debug";
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(log).init();
    let Variant { order, batches, quick, dead_keys, .. } = config.variant;
    if dead_keys {
        MENDED_FILE.get_or_init(|| mended_file(&config.ledger));
    }
    let recorder = Recorder::new(Ledger::open(&config.ledger)?, config.member, ORDERS[order]);
    let consumer = recorder.attach(builder(&config)).build()?;
    let (control, stdin_control) = (consumer.control(), consumer.control());
    let (budget, largest_batch) = match &config.workload {
        Some(workload) => (workload.memory_budget, workload.largest_batch),
        None => (MEMORY_BUDGET, LARGEST_BATCH),
    };
    let bound = allowed_resident_bytes(budget as u64, largest_batch as u64);
    let _memory = MemoryWatcher::start(recorder.clone(), bound);
    tokio::spawn(recorder.clone().tick(consumer.control()));
    let released = Gate::default();
    let stdin_released = released.clone();
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            match serde_json::from_str(&line).expect("each line is an instruction") {
                Instruction::KillAt(point) => _ = KILL_POINT.set(point),
                Instruction::Release => stdin_released.open(),
            }
        }
        stdin_control.shutdown();
    });

    let fails = move || fastrand::u32(..if quick { 1000 } else { 30 }) == 0;
    let result = if let Some(workload) = config.workload.filter(|it| it.output_bytes > 0) {
        outputs::run_measured(consumer, workload).await
    } else if config.variant.outputs {
        outputs::run(consumer, batches).await
    } else if let Some(workload) = config.workload {
        let handler = async move |record: Record| {
            if record.partition() < workload.held_partitions {
                released.pass().await;
            }
            if !workload.handler_time.is_zero() {
                sleep(workload.handler_time).await;
            }
            Ok(())
        };
        consumer.run(recorder.wrap(handler)).await
    } else if let Some(url) = &config.database {
        match url.split(':').next() {
            Some("sqlite") => run_on_database::<sqlx::Sqlite>(url, consumer, batches).await?,
            Some("mysql") => run_on_database::<sqlx::MySql>(url, consumer, batches).await?,
            _ => run_on_database::<sqlx::Postgres>(url, consumer, batches).await?,
        }
    } else if batches {
        let handler = async move |records: Vec<Record>| {
            work(&control, quick).await;
            let mut failed = FailedRecords::new();
            records
                .iter()
                .filter(|r| fails() || is_dead(r))
                .for_each(|record| failed.push(record, "one fault"));
            if fails() { Err(Failure::from("a fault of all")) } else { failed.into_result() }
        };
        consumer.run_batch(Batching::new(20, ms(20)), recorder.wrap(handler)).await
    } else {
        let handler = async move |record: Record| {
            work(&control, quick).await;
            if fails() || is_dead(&record) { Err(Failure::from("a passing fault")) } else { Ok(()) }
        };
        consumer.run(recorder.wrap(handler)).await
    };
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // It was asked to shut down while its coordinator was out of reach, or its group was rebalancing.
        Err(error) if error.kind() == ErrorKind::Commit => Ok(EXIT_COMMIT_FAILED.into()),
        Err(error) => Err(error).context(format!("member {} of {}", config.member, config.group)),
    }
}

/// Applies each record to its account, which is not idempotent, and fails some attempts afterwards.
async fn run_on_database<DB: Sql>(
    url: &str,
    consumer: Consumer,
    batches: bool,
) -> sqlx::Result<Result<(), lowmark::Error>> {
    let pool = PoolOptions::<DB>::new().max_connections(5).connect_lazy(url)?;
    let (store, control) = (SqlStore::new(pool).idle_timeout(ms(2000)), consumer.control());
    let fails = || fastrand::u32(..60) == 0;
    Ok(if batches {
        let handler = async move |records: Vec<Record>, tx: &mut DB::Connection| {
            let mut failed = FailedRecords::new();
            for record in &records {
                apply_record::<DB>(record, tx).await?;
            }
            after_writing(&control).await;
            records
                .iter()
                .filter(|r| fails() || is_dead(r))
                .for_each(|record| failed.push(record, "one fault"));
            if fails() { Err(Failure::from("a fault of all")) } else { failed.into_result() }
        };
        store.run_batch(consumer, Batching::new(20, ms(20)), handler).await
    } else {
        let handler = async move |record: Record, tx: &mut DB::Connection| {
            apply_record::<DB>(&record, tx).await?;
            after_writing(&control).await;
            if fails() || is_dead(&record) { Err(Failure::from("a passing fault")) } else { Ok(()) }
        };
        store.run(consumer, handler).await
    })
}

async fn after_writing(control: &Control) {
    match KILL_POINT.get() {
        // The kill comes from another thread, so that the transaction goes on to its COMMIT.
        Some(KillPoint::InCommit) => drop(std::thread::spawn(|| kill_self_within(1_500))),
        _ => work(control, true).await,
    }
}

fn kill_self_within(microseconds: u64) {
    std::thread::sleep(Duration::from_micros(fastrand::u64(..microseconds)));
    kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
}

fn builder(config: &WorkerConfig) -> Builder {
    let builder = Consumer::builder(&config.brokers, &config.group).topic(&config.topic);
    let builder = config.properties.iter().fold(builder, |b, (name, value)| b.set(name, value));
    if let Some(workload) = &config.workload {
        return builder
            .memory_budget(workload.memory_budget)
            .concurrency(workload.concurrency)
            .commit_interval(ms(200));
    }
    let builder = builder
        .memory_budget(if config.variant.dead_keys { DEAD_KEYS_BUDGET } else { MEMORY_BUDGET })
        .set("debug", "cgrp")
        .set("topic.metadata.refresh.interval.ms", 2000)
        .set("reconnect.backoff.max.ms", 1000)
        .concurrency(1_000)
        .rate_limit(30_000)
        .commit_interval(ms(200))
        .drain_timeout(ms(3000))
        .close_timeout(ms(3000))
        .startup_timeout(ms(120_000))
        .backoff(ms(5), ms(if config.variant.dead_keys { 500 } else { 50 }));
    let builder = match config.variant.outputs {
        true => builder.dead_letter(letter_topic(&config.topic)),
        false => builder,
    };
    let session = if config.variant.quick { 6000 } else { 3000 };
    let classic =
        |b: Builder| b.set("session.timeout.ms", session).set("heartbeat.interval.ms", 200);
    let builder = match config.variant.protocol {
        Protocol::Eager => classic(builder).set("partition.assignment.strategy", "range"),
        Protocol::Cooperative => classic(builder),
        Protocol::Consumer => builder.set("group.protocol", "consumer"),
    };
    if config.variant.static_members {
        builder.set("group.instance.id", config.instance)
    } else {
        builder
    }
}

async fn work(control: &Control, quick: bool) {
    if let Some(&kill_point) = KILL_POINT.get() {
        match kill_point {
            KillPoint::MidBatch => {}
            KillPoint::InCommit => drop(control.commit()),
            KillPoint::InDrain => control.shutdown(),
        }
        kill_self_within(if kill_point == KillPoint::InCommit { 3_000 } else { 30_000 });
    }
    match (quick, fastrand::u32(..1000)) {
        (true, 0) | (false, 0..10) => sleep(ms(500)).await,
        (true, 1..200) => sleep(ms(2)).await,
        (true, _) => {}
        (false, _) => sleep(ms(fastrand::u64(..15))).await,
    }
}
