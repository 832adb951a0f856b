//! The handlers of a worker whose records have exactly-once outputs.

use lowmark::{
    BatchOutbox, Batching, Consumer, Error, FailedRecords, Failure, Message, Outbox, Output, Record,
};
use lowmark_testkit::{output_topic, send_outputs};
use lowmark_tests::{OUTPUT_LIMIT, Workload};

use crate::{is_dead, ms, work};

/// Each attempt sends its outputs first, so that one that then fails would show as a duplicate.
fn send(record: &Record, out: &mut Outbox) -> Result<(), Failure> {
    send_outputs(record, out);
    match fastrand::u32(..1500) {
        _ if is_dead(record) => return Err("a dead key".into()),
        0 => out.send(noise(record, 2 * OUTPUT_LIMIT)),
        1..10 => return Err(Failure::permanent("a lasting fault")),
        10..60 => return Err("a passing fault".into()),
        _ => {}
    }
    Ok(())
}

/// An output that does not compress.
fn noise(record: &Record, bytes: usize) -> Message {
    let mut payload = vec![0; bytes];
    fastrand::fill(&mut payload);
    Message::to(output_topic(record.topic())).payload(payload)
}

/// Runs with faults that pass, faults that last, and outputs that are too large.
pub(crate) async fn run(consumer: Consumer, batches: bool) -> Result<(), Error> {
    let (control, output) =
        (consumer.control(), Output::exactly_once().set("transaction.timeout.ms", 3000));
    if !batches {
        let handler = async move |record: Record, out: &mut Outbox| {
            work(&control, false).await;
            send(&record, out)
        };
        return consumer.run_with_output(output, handler).await;
    }
    let handler = async move |records: Vec<Record>, out: &mut BatchOutbox| {
        work(&control, false).await;
        let mut failed = FailedRecords::new();
        for record in &records {
            send(record, out.of(record)).unwrap_or_else(|failure| failed.push(record, failure));
        }
        if fastrand::u32(..30) == 0 { Err("a fault of all".into()) } else { failed.into_result() }
    };
    consumer.run_batch_with_output(output, Batching::new(20, ms(20)), handler).await
}

/// Gives each record one output of the workload's size.
pub(crate) async fn run_measured(consumer: Consumer, workload: Workload) -> Result<(), Error> {
    let handler = async move |record: Record, out: &mut Outbox| {
        if !workload.handler_time.is_zero() {
            tokio::time::sleep(workload.handler_time).await;
        }
        out.send(Message::to(output_topic(record.topic())).payload(vec![7; workload.output_bytes]));
        Ok(())
    };
    consumer.run_with_output(Output::exactly_once(), handler).await
}
