//! A member of a test's group that writes to the test's ledger.

use std::fs::File;
use std::io;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use lowmark::{Batching, Builder, Consumer, Control, ErrorKind, FailedRecords, Failure, Record};
use lowmark_sql::SqlStore;
use lowmark_testkit::{Ledger, Recorder, Sql, apply_record};
use lowmark_tests::{Brief, Doom, EXCUSED, ORDERS, Protocol, Variant};
use rustix::process::{Signal, getpid, kill_process};
use sqlx::pool::PoolOptions;
use tokio::time::sleep;

static DOOM: OnceLock<Doom> = OnceLock::new();

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<ExitCode> {
    let brief: Brief = serde_json::from_str(&std::env::args().nth(1).context("no brief")?)?;
    let log = File::create(brief.ledger.with_file_name(format!("member-{}.log", brief.member)))?;
    let filter = "lowmark=debug,librdkafka=debug";
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(log).init();
    let Variant { order, batches, quick, .. } = brief.variant;
    let recorder = Recorder::new(Ledger::open(&brief.ledger)?, brief.member, ORDERS[order]);
    let consumer = recorder.attach(builder(&brief)).build()?;
    let (control, steered) = (consumer.control(), consumer.control());
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            DOOM.get_or_init(|| serde_json::from_str(&line).expect("a line is a doom"));
        }
        steered.shutdown();
    });

    let fails = move || fastrand::u32(..if quick { 1000 } else { 30 }) == 0;
    let result = if let Some(url) = &brief.database {
        match url.split(':').next() {
            Some("sqlite") => keep_books::<sqlx::Sqlite>(url, consumer, batches).await?,
            Some("mysql") => keep_books::<sqlx::MySql>(url, consumer, batches).await?,
            _ => keep_books::<sqlx::Postgres>(url, consumer, batches).await?,
        }
    } else if batches {
        let handler = async move |records: Vec<Record>| {
            work(&control, quick).await;
            let mut failed = FailedRecords::new();
            records.iter().filter(|_| fails()).for_each(|record| failed.push(record, "one fault"));
            if fails() { Err(Failure::from("a fault of all")) } else { failed.into_result() }
        };
        consumer.run_batch(Batching::new(20, ms(20)), recorder.wrap(handler)).await
    } else {
        let handler = async move |_: Record| {
            work(&control, quick).await;
            if fails() { Err(Failure::from("a passing fault")) } else { Ok(()) }
        };
        consumer.run(recorder.wrap(handler)).await
    };
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // It was dismissed while its coordinator was out of reach, or its group was rebalancing.
        Err(error) if error.kind() == ErrorKind::Commit => Ok(EXCUSED.into()),
        Err(error) => Err(error).context(format!("member {} of {}", brief.member, brief.group)),
    }
}

/// Posts each record to its account, which is not idempotent, and fails some attempts afterwards.
async fn keep_books<DB: Sql>(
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
            records.iter().filter(|_| fails()).for_each(|record| failed.push(record, "one fault"));
            if fails() { Err(Failure::from("a fault of all")) } else { failed.into_result() }
        };
        store.run_batch(consumer, Batching::new(20, ms(20)), handler).await
    } else {
        let handler = async move |record: Record, tx: &mut DB::Connection| {
            apply_record::<DB>(&record, tx).await?;
            after_writing(&control).await;
            if fails() { Err(Failure::from("a passing fault")) } else { Ok(()) }
        };
        store.run(consumer, handler).await
    })
}

async fn after_writing(control: &Control) {
    match DOOM.get() {
        // The kill comes from another thread, so that the transaction goes on to its COMMIT.
        Some(Doom::InCommit) => drop(std::thread::spawn(|| die_within(1_500))),
        _ => work(control, true).await,
    }
}

fn die_within(microseconds: u64) {
    std::thread::sleep(Duration::from_micros(fastrand::u64(..microseconds)));
    kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
}

fn builder(brief: &Brief) -> Builder {
    let builder = Consumer::builder(&brief.brokers, &brief.group)
        .topic(&brief.topic)
        .set("debug", "cgrp")
        .set("topic.metadata.refresh.interval.ms", 2000)
        .set("reconnect.backoff.max.ms", 1000)
        .concurrency(1_000)
        .rate_limit(30_000)
        .commit_interval(ms(200))
        .drain_timeout(ms(3000))
        .close_timeout(ms(3000))
        .startup_timeout(ms(120_000))
        // It ends a stall of the consumer protocol, which `docs/guarantees.md` describes.
        .set("max.poll.interval.ms", 25_000)
        .backoff(ms(5), ms(50));
    let session = if brief.variant.quick { 6000 } else { 3000 };
    let classic =
        |b: Builder| b.set("session.timeout.ms", session).set("heartbeat.interval.ms", 200);
    let builder = match brief.variant.protocol {
        Protocol::Eager => classic(builder).set("partition.assignment.strategy", "range"),
        Protocol::Cooperative => classic(builder),
        Protocol::Consumer => builder.set("group.protocol", "consumer"),
    };
    if brief.variant.static_members {
        builder.set("group.instance.id", brief.instance)
    } else {
        builder
    }
}

async fn work(control: &Control, quick: bool) {
    if let Some(&doom) = DOOM.get() {
        match doom {
            Doom::MidBatch => {}
            Doom::InCommit => drop(control.commit()),
            Doom::InDrain => control.shutdown(),
        }
        die_within(if doom == Doom::InCommit { 3_000 } else { 30_000 });
    }
    match (quick, fastrand::u32(..1000)) {
        (true, 0) | (false, 0..10) => sleep(ms(500)).await,
        (true, 1..200) => sleep(ms(2)).await,
        (true, _) => {}
        (false, _) => sleep(ms(fastrand::u64(..15))).await,
    }
}
