//! lowmark's runs, on its default settings unless a case has rules.

use std::time::Duration;

use anyhow::Result;
use lowmark::{
    Batching, Builder, Consumer, Control, Handler, Message, Outbox, Output, Record, Status,
};
use lowmark_testkit::output_topic;

use crate::meter::{HandlerWork, Meter, RunConfig, Sample, read};
use crate::rule::Rule;

const BATCH_RECORDS: usize = 500;
const IDLE_FOR: Duration = Duration::from_secs(10);

pub(crate) fn builder(config: &RunConfig) -> Builder {
    let builder = Consumer::builder(&config.brokers, &config.group)
        .topic(&config.topic)
        .memory_budget(config.memory_budget);
    let builder = config.properties.iter().fold(builder, |b, (name, value)| b.set(name, value));
    config.slots.into_iter().fold(builder, Builder::concurrency)
}

/// Builds a static member (KIP-345), which takes over from a killed one without waiting for its
/// session to time out.
pub(crate) fn static_member(config: &RunConfig) -> Result<Consumer> {
    Ok(builder(config).set("group.instance.id", "only").build()?)
}

/// Returns the size of the handler's future. Each kind of work has a handler of its own, so that
/// the future is as small as a user's.
async fn consume(consumer: Consumer, meter: &'static Meter) -> Result<usize> {
    match meter.config.work {
        HandlerWork::Yield => {
            let handler = move |record: Record| async move {
                read(record.payload().unwrap_or_default());
                tokio::task::yield_now().await;
                meter.count(1);
                Ok(())
            };
            run(consumer, handler).await
        }
        HandlerWork::Wait => {
            let handler = move |record: Record| async move {
                meter.sleep(record.payload().unwrap_or_default()).await;
                Ok(())
            };
            run(consumer, handler).await
        }
        HandlerWork::Nothing | HandlerWork::SpinCpu | HandlerWork::MeasureLatency => {
            let handler = move |record: Record| async move {
                meter.handle_blocking(record.payload());
                Ok(())
            };
            run(consumer, handler).await
        }
    }
}

async fn run<F>(consumer: Consumer, handler: impl Handler + FnOnce(Record) -> F) -> Result<usize> {
    consumer.run(handler).await?;
    Ok(size_of::<F>())
}

pub(crate) async fn plain(meter: &'static Meter, rules: &[Rule]) -> Result<Sample> {
    let mut builder = builder(&meter.config).shutdown_on(meter.done.notified());
    for rule in rules {
        builder = rule.apply(builder);
    }
    let future_bytes = consume(builder.build()?, meter).await?;
    Ok(Sample { handler_future_bytes: Some(future_bytes), ..meter.sample()? })
}

/// An empty handler of batches.
pub(crate) async fn batches(meter: &'static Meter) -> Result<()> {
    let consumer = builder(&meter.config).shutdown_on(meter.done.notified()).build()?;
    let handler = async move |records: Vec<Record>| {
        meter.count(records.len() as u64);
        Ok(())
    };
    Ok(consumer.run_batch(Batching::new(BATCH_RECORDS, Duration::from_millis(5)), handler).await?)
}

/// Writes each record's key and value to the group's output topic.
pub(crate) async fn copy(meter: &'static Meter, output: Output) -> Result<()> {
    let consumer = builder(&meter.config).shutdown_on(meter.done.notified()).build()?;
    let topic = &*output_topic(&meter.config.group).leak();
    let handler = async move |record: Record, out: &mut Outbox| {
        meter.handle(record.payload()).await;
        let (key, value) = (record.key().unwrap_or_default(), record.payload().unwrap_or_default());
        out.send(Message::to(topic).key(key).payload(value));
        Ok(())
    };
    Ok(consumer.run_with_output(output, handler).await?)
}

/// Finishes what a killed process has left.
pub(crate) async fn restarted(meter: &'static Meter) -> Result<Sample> {
    once_caught_up(static_member(&meter.config)?, meter, Duration::ZERO).await
}

pub(crate) async fn idle(meter: &'static Meter) -> Result<Sample> {
    once_caught_up(builder(&meter.config).build()?, meter, IDLE_FOR).await
}

/// Waits until there is no lag, and then measures for `span`.
async fn once_caught_up(
    consumer: Consumer,
    meter: &'static Meter,
    span: Duration,
) -> Result<Sample> {
    let is_caught_up = |Status { partitions, .. }| {
        !partitions.is_empty() && partitions.iter().all(|partition| partition.lag == Some(0))
    };
    let watch = async |control: Control| {
        while !is_caught_up(control.status()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Partitions that catch up during the first long poll are polled more often until it ends.
        tokio::time::sleep(span / 10).await;
        let start = meter.snapshot();
        tokio::time::sleep(span).await;
        let sample = meter.between(&start, &meter.snapshot());
        control.shutdown();
        sample
    };
    Ok(tokio::try_join!(watch(consumer.control()), consume(consumer, meter))?.0)
}
