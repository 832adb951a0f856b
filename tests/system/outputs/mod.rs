//! Outputs to Kafka. These scenarios judge by what a `read_committed` reader gets, so their handler
//! calls are not in the ledger.

mod faults;
mod late_requests;
mod outages;
mod readers;
mod refusals;
mod settings;
mod writing;

use lowmark::{Failure, Order, Outbox, Output, OutputHandler, Record};
use lowmark_testkit::{Input, Member, OutputAudit, Running, Scenario, letter_topic, send_outputs};

/// Writes records to each of the first partitions, with seven keys.
fn write(s: &Scenario, partitions: i32, count: i64) {
    let inputs = crate::helpers::backlog(0..partitions, count, |input, n| input.key(n % 7));
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
}

/// Creates the topics, and writes to the input.
pub(crate) fn prepare(s: &Scenario, partitions: i32, count: i64) {
    s.create(partitions);
    s.create_outputs(&[]);
    write(s, partitions, count);
}

fn with_letters(s: &Scenario) -> Member {
    s.member().with(|builder| builder.dead_letter(letter_topic(&s.topic)))
}

pub(crate) fn run(member: Member, output: Output, handler: impl OutputHandler) -> Running {
    member.start(|consumer| consumer.run_with_output(output, handler))
}

pub(crate) async fn forward(record: Record, out: &mut Outbox) -> Result<(), Failure> {
    send_outputs(&record, out);
    Ok(())
}

/// Waits until each partition is committed up to `end`, stops the members, and audits.
pub(crate) fn finish(
    s: &Scenario,
    members: impl IntoIterator<Item = Running>,
    (partitions, end): (i32, i64),
) -> OutputAudit {
    (0..partitions).for_each(|partition| s.until_commit(partition, end));
    members.into_iter().for_each(Running::stop);
    let audit = s.audit_outputs(partitions, Order::Key);
    assert_eq!(audit.records as i64, i64::from(partitions) * end);
    audit
}

/// The offsets of partition 0 that have an output, rising.
fn visible(s: &Scenario) -> Vec<i64> {
    let first =
        s.outputs().into_iter().filter(|&((partition, _), number)| (partition, number) == (0, 0));
    let mut offsets = Vec::from_iter(first.map(|((_, offset), _)| offset));
    offsets.sort();
    offsets
}

/// Those of the offsets whose records have outputs.
fn with_outputs(offsets: impl IntoIterator<Item = i64>) -> Vec<i64> {
    offsets.into_iter().filter(|offset| offset % 3 != 0).collect()
}

/// The offsets of the first 70 that are not record 8, or behind it in its lane.
fn beside_record_8() -> Vec<i64> {
    with_outputs((0..70).filter(|&offset| offset < 8 || offset % 7 != 1))
}

fn noise(bytes: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect()
}
