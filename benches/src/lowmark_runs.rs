//! lowmark's runs, on its default settings unless a case has rules.

use std::time::Duration;

use anyhow::Result;
use lowmark::{
    BatchOutbox, Batching, Builder, Consumer, Control, Handler, Message, Outbox, Output, Record,
    Status,
};
use lowmark_testkit::output_topic;

use crate::meter::{HandlerWork, Meter, RunConfig, Sample, read};
use crate::rule::Rule;

const IDLE_FOR: Duration = Duration::from_secs(10);

fn builder(config: &RunConfig) -> Builder {
    let builder = Consumer::builder(&config.brokers, &config.group)
        .topic(&config.topic)
        .memory_budget(config.memory_budget);
    let builder = config.properties.iter().fold(builder, |b, (name, value)| b.set(name, value));
    config.slots.into_iter().fold(builder, Builder::concurrency)
}

/// A consumer with these rules, which stops after the last record.
pub(crate) fn builder_with(rules: &[Rule], meter: &'static Meter) -> Builder {
    let mut builder = builder(&meter.config);
    for rule in rules {
        builder = rule.apply(builder);
    }
    // A bounded run stops by itself.
    if rules.contains(&Rule::Until) { builder } else { builder.shutdown_on(meter.done.notified()) }
}

fn batching() -> Batching {
    Batching::new(500, Duration::from_millis(5))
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

pub(crate) async fn plain(builder: Builder, meter: &'static Meter) -> Result<Sample> {
    let future_bytes = consume(builder.build()?, meter).await?;
    Ok(Sample { handler_future_bytes: Some(future_bytes), ..meter.sample()? })
}

/// The work on a batch: nothing, or reading each value and awaiting once.
async fn handle_batch(records: &[Record], meter: &Meter) {
    if meter.config.work == HandlerWork::Yield {
        records.iter().filter_map(Record::payload).for_each(read);
        tokio::task::yield_now().await;
    }
    meter.count(records.len() as u64);
}

pub(crate) async fn batches(builder: Builder, meter: &'static Meter) -> Result<()> {
    let handler = async move |records: Vec<Record>| {
        handle_batch(&records, meter).await;
        Ok(())
    };
    Ok(builder.build()?.run_batch(batching(), handler).await?)
}

/// Writes each record's key and value to the group's output topic.
pub(crate) async fn copy(
    builder: Builder,
    meter: &'static Meter,
    output: Output,
    is_batched: bool,
) -> Result<()> {
    let (consumer, topic) = (builder.build()?, &*output_topic(&meter.config.group).leak());
    let copy_of =
        move |record: &Record| Message::to(topic).key(record.key()).payload(record.payload());
    let ended = if is_batched {
        let handler = async move |records: Vec<Record>, out: &mut BatchOutbox| {
            handle_batch(&records, meter).await;
            for record in &records {
                out.of(record).send(copy_of(record));
            }
            Ok(())
        };
        consumer.run_batch_with_output(output, batching(), handler).await
    } else if meter.config.work == HandlerWork::Yield {
        let handler = async move |record: Record, out: &mut Outbox| {
            meter.read_and_yield(record.payload()).await;
            out.send(copy_of(&record));
            Ok(())
        };
        consumer.run_with_output(output, handler).await
    } else {
        let handler = async move |record: Record, out: &mut Outbox| {
            meter.handle(record.payload()).await;
            out.send(copy_of(&record));
            Ok(())
        };
        consumer.run_with_output(output, handler).await
    };
    Ok(ended?)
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
