//! What is no record's fault, and how long it holds the other outputs up.

use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use lowmark_core::{Delivery, OutputRecord, Written};
use lowmark_wire::Purpose;

use crate::script::{Reply, Script, TIMEOUT, output, transactions};

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_waits(written: &Written, reason: &str) {
    let waits = matches!(&written.deliveries[0], Delivery::Waiting(why) if why.contains(reason));
    assert!(waits, "{written:?}");
}

/// Writes one output twice a second, as a member does. Returns how many batches were sent.
fn tries_within(script: &mut Script, time: Duration, reply: fn() -> Reply) -> u32 {
    let (end, mut tries) = (script.now + time, 0);
    while script.now < end {
        script.write(&[output("t", 1)], |_| {
            tries += 1;
            reply()
        });
        script.idle(SECOND / 2);
    }
    tries
}

#[test]
fn a_reply_that_lacks_the_topic_fails_no_record() {
    for purpose in [Purpose::Outputs, Purpose::DeadLetters, transactions(false)] {
        let mut script = Script::new(purpose);
        script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
        script.metadata_faults.push(|metadata| metadata.topics.clear());
        script.idle(5 * SECOND);
        assert_waits(&script.write(&[output("t", 1)], |_| Reply::Taken), "does not exist");
        script.idle(SECOND);
        script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
    }
}

#[test]
fn only_a_timestamp_that_the_handler_has_set_is_the_records_fault() {
    let outputs = [output("t", 1), OutputRecord { timestamp: Some(5), ..output("t", 1) }];
    let written = Script::new(Purpose::Outputs).write(&outputs, |sizes| {
        Reply::Invalid(Code::InvalidTimestamp, (0..sizes.len()).collect())
    });
    assert_waits(&written, "this machine's clock");
    assert!(matches!(written.deliveries[1], Delivery::Refused(_)), "{written:?}");
}

#[test]
fn the_outputs_for_a_leader_that_hangs_wait_after_one_timeout() {
    for purpose in [Purpose::Outputs, transactions(false)] {
        let mut script = Script::new(purpose);
        script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
        let began = script.now;
        assert_waits(&script.write(&[output("t", 1)], |_| Reply::Never), "no answer");
        assert!(script.now - began < TIMEOUT + SECOND);
    }
}

#[test]
fn tries_of_a_leader_that_hangs_take_a_third_of_the_time_until_there_is_another() {
    let mut script = Script::new(Purpose::Outputs);
    let tries = tries_within(&mut script, 29 * TIMEOUT, || Reply::Never);
    assert!((9..=11).contains(&tries), "{tries}");
    script.leader = 1;
    script.idle(5 * SECOND);
    script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
}

/// With fixed partitions, each such try makes the running records begin again.
#[test]
fn tries_that_cost_the_ownerships_are_rare() {
    let tries = |is_fixed| {
        let mut script = Script::new(transactions(is_fixed));
        tries_within(&mut script, 300 * SECOND, || Reply::Error(Code::KafkaStorageError))
    };
    assert!(tries(true) < 20 && tries(false) > 150, "{} and {}", tries(true), tries(false));
}

#[test]
fn a_write_says_what_it_waits_for() {
    let mut script = Script::new(transactions(false));
    script.write(&[output("t", 1)], |_| Reply::Throttled(5 * SECOND)).result.unwrap();
    script.coordinator_errors.push(Code::ConcurrentTransactions);
    script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
    for reason in ["short of replicas", "quota"] {
        assert!(script.waits.iter().any(|it| it.contains(reason)), "{:?}", script.waits);
    }
}

#[test]
fn a_transaction_without_outputs_ends_after_the_brokers_were_given_up() {
    for (faults, is_committed) in [(1, true), (1000, false)] {
        let mut script = Script::new(transactions(false));
        script.write(&[output("t", 1)], |_| Reply::Taken).result.unwrap();
        script.metadata_faults = vec![|it| it.error = Some(Code::RebootstrapRequired); faults];
        script.idle(5 * SECOND);
        script.idle(600 * SECOND);
        script.coordinator_errors.push(Code::NotCoordinator);
        let began = script.now;
        assert_eq!(script.write(&[], |_| Reply::Taken).result.is_ok(), is_committed);
        assert!(script.now - began <= TIMEOUT);
    }
}

#[test]
fn a_producer_that_is_never_idle_forgets_old_topics() {
    let mut script = Script::new(Purpose::Outputs);
    for day in ["monday", "tuesday"] {
        script.write(&[output(day, 1)], |_| Reply::Taken).result.unwrap();
        script.now += 600 * SECOND;
    }
    assert_eq!(script.asked.last().unwrap(), &["tuesday"]);
}

#[test]
fn a_replay_writes_nothing_behind_a_letter_that_is_refused() {
    let outputs = [output("t", 1), output("t", 1000), output("t", 1)];
    let written = Script::new(Purpose::Replay).write(&outputs, |sizes| {
        let fits = sizes.iter().all(|&size| size < 1000);
        if fits { Reply::Taken } else { Reply::Error(Code::MessageTooLarge) }
    });
    assert!(
        matches!(written.deliveries[1..], [Delivery::Refused(_), Delivery::Failed]),
        "{written:?}"
    );
}
