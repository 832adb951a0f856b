//! No record of a batch is given up, or taken as finished, for another's fault.

use lowmark::{Batching, Builder, Decision, FailedRecords, Failure, Record};
use lowmark_testkit::{Scenario, on_embedded};

use crate::helpers::*;

on_embedded!(
    the_records_behind_a_skipped_one_run_again,
    a_record_that_is_named_behind_a_failed_one_is_not_blamed,
    on_failure_gives_up_no_whole_batch,
    the_failures_of_a_whole_batch_use_up_no_records_attempts,
);

/// Runs batches that can hold all of the records, and returns those that the handler has applied.
fn apply(
    s: &Scenario,
    (records, keys): (i64, i64),
    settings: fn(Builder) -> Builder,
    handle: impl Fn(&[Record], &SharedList<i64>) -> Result<(), Failure> + Clone + Send + Sync + 'static,
) -> Vec<i64> {
    s.create(1);
    s.admin.write(&s.topic, keyed((0..records).map(|n| n % keys)), &[], None).unwrap();
    let (applied, inner) = SharedList::new();
    let handler = async move |records: Vec<Record>| handle(&records, &inner);
    let batching = Batching::new(records as usize, ms(200));
    let member = s.member().with(settings).start(|it| it.run_batch(batching, handler));
    s.until_commit(0, records);
    member.stop();
    let mut applied = applied.all();
    applied.sort();
    applied
}

fn all_but(bad: i64, records: i64) -> Vec<i64> {
    all((0..records).filter(|&offset| offset != bad))
}

/// Fails offset 4, and leaves the later records of its key. With `names_them`, it fails those too.
fn stop_at_4(
    records: &[Record],
    applied: &SharedList<i64>,
    names_them: bool,
) -> Result<(), Failure> {
    let (mut failed, mut stopped_key) = (FailedRecords::new(), None);
    for record in records {
        if record.offset() == 4 {
            failed.push(record, Failure::permanent("bad"));
            stopped_key = record.key();
        } else if record.key() != stopped_key {
            applied.push(record.offset());
        } else if names_them {
            failed.push(record, Failure::permanent("its predecessor is missing"));
        }
    }
    failed.into_result()
}

fn the_records_behind_a_skipped_one_run_again(s: &Scenario) {
    let applied = apply(s, (30, 3), Builder::skip_failed, |all, to| stop_at_4(all, to, false));
    assert_eq!(applied, all_but(4, 30));
}

fn a_record_that_is_named_behind_a_failed_one_is_not_blamed(s: &Scenario) {
    let applied = apply(s, (30, 3), Builder::skip_failed, |all, to| stop_at_4(all, to, true));
    assert_eq!(applied, all_but(4, 30));
}

fn fail_all_with_77(records: &[Record], applied: &SharedList<i64>) -> Result<(), Failure> {
    if records.iter().any(|record| record.offset() == 77) {
        return Err("a constraint is violated".into());
    }
    records.iter().for_each(|record| applied.push(record.offset()));
    Ok(())
}

fn on_failure_gives_up_no_whole_batch(s: &Scenario) {
    let settings = |builder: Builder| {
        builder.on_failure(
            |record, _, usual| if record.attempt() >= 3 { Decision::Skip } else { usual },
        )
    };
    assert_eq!(apply(s, (500, 500), settings, fail_all_with_77), all_but(77, 500));
}

/// Offset 76 shares each batch with the bad record, and then fails once by itself.
fn the_failures_of_a_whole_batch_use_up_no_records_attempts(s: &Scenario) {
    let (_, tries_alone) = SharedList::new();
    let handle = move |records: &[Record], applied: &SharedList<i64>| {
        if records.len() == 1 && records[0].offset() == 76 && tries_alone.all().is_empty() {
            tries_alone.push(());
            return Err("a timeout".into());
        }
        fail_all_with_77(records, applied)
    };
    let applied = apply(s, (128, 128), |builder| builder.max_attempts(3).skip_failed(), handle);
    assert_eq!(applied, all_but(77, 128));
}
