//! What `decide` makes of an attempt.

use std::time::{Duration, Instant};

use lowmark_core::*;

use crate::helpers::*;

#[derive(Clone, Copy, Debug)]
struct Failure(Class);

impl Classify for Failure {
    fn class(&self) -> Class {
        self.0
    }
}

const POLICY: Policy = Policy {
    backoff: Backoff { first: ms(10), cap: ms(100) },
    max_attempts: Some(3),
    give_up: Decision::Skip,
};

/// Three records with one key, one with another, and two without.
fn job() -> Vec<Ticket> {
    let pipeline = TestPipeline::new(Limits { order: Order::Unordered, ..LIMITS });
    let owner = fill(&pipeline, 0, Some("a"), 3);
    pipeline.admit(owner, slab(0, 0, Some("b"), 3..4));
    pipeline.admit(owner, slab(0, 0, None, 4..6));
    pipeline.start_all().iter().flat_map(|it| it.tickets.take()).collect()
}

fn naming(offsets: &[i64], class: Class) -> Failures<Failure> {
    Box::new((0..6).map(|offset| offsets.contains(&offset).then_some(Failure(class))).collect())
}

/// The decision in words, with each wait in milliseconds.
fn describe(
    job: &[Ticket],
    ended: &Ended<Failure>,
    order: Order,
    answer: Option<Decision>,
) -> String {
    let now = Instant::now();
    let word = |settlement| match settlement {
        Settlement::Finished(_) => "done".to_owned(),
        Settlement::Retry(at) => format!("retry {}", (at - now).as_millis()),
        Settlement::RetryBatch(at) => format!("retry batch {}", (at - now).as_millis()),
        Settlement::Halve(at) => format!("halve {}", (at - now).as_millis()),
        Settlement::Defer(at) => format!("defer {}", (at - now).as_millis()),
        other => format!("{other:?}"),
    };
    let circumstances =
        Circumstances { policy: &POLICY, order, trouble: Trouble::None, now, jitter: 0.0 };
    match decide(job, ended, circumstances, |_, _, proposed| Ok(answer.unwrap_or(proposed))) {
        Decided::All(settlement) => format!("all {}", word(settlement)),
        Decided::Each(all) => Vec::from_iter(all.iter().map(|it| word(it.settlement))).join(", "),
        Decided::RunAgain(_) => "again".to_owned(),
    }
}

#[test]
fn a_record_is_given_up_for_a_permanent_failure_or_its_own_last_attempt() {
    let classes = [
        Class::Retry,
        Class::RetryAfter(ms(7)),
        Class::Defer(ms(7)),
        Class::Permanent,
        Class::Fatal,
    ];
    let decisions = |attempt, own_attempt| {
        let (pipeline, now) = (TestPipeline::new(LIMITS), Instant::now());
        fill(&pipeline, 0, None, 1);
        for failure in 1..attempt {
            let how =
                if failure < own_attempt { Settlement::Retry } else { Settlement::RetryBatch };
            pipeline.start().unwrap().end(how(now));
            pipeline.handle_timeout(now);
        }
        let record = pipeline.start().unwrap().tickets.take();
        classes.map(|class| describe(&record, &Ended::Failed(Failure(class)), Order::Key, None))
    };
    assert_eq!(decisions(2, 2), ["retry 20", "retry 7", "defer 7", "Hold", "Stop"]);
    assert_eq!(decisions(3, 3), ["Hold", "Hold", "defer 7", "Hold", "Stop"]);
    assert_eq!(decisions(9, 1), ["retry 10", "retry 7", "defer 7", "Hold", "Stop"]);
}

#[test]
fn the_longest_wait_is_ten_years() {
    let never = Ended::Failed(Failure(Class::RetryAfter(Duration::MAX)));
    assert_eq!(describe(&job()[..1], &never, Order::Key, None), "retry 315360000000");
}

#[test]
fn a_batch_that_fails_as_a_whole_is_never_given_up() {
    let decided =
        |class, answer| describe(&job()[..2], &Ended::Failed(Failure(class)), Order::Key, answer);
    assert_eq!(decided(Class::Retry, None), "all retry batch 10");
    assert_eq!(decided(Class::Permanent, None), "all halve 0");
    assert_eq!(decided(Class::Retry, Some(Decision::Skip)), "all halve 10");
    assert_eq!(decided(Class::Retry, Some(Decision::DeadLetter)), "all halve 10");
    assert_eq!(decided(Class::Retry, Some(Decision::Stop)), "Stop, Stop");
}

#[test]
fn the_records_behind_a_failed_one_run_again() {
    let ended = Ended::SomeFailed(naming(&[1, 2, 4], Class::Permanent));
    let decided = |order| describe(&job(), &ended, order, None);
    assert_eq!(decided(Order::Key), "done, Hold, PutBack, done, Hold, done");
    assert_eq!(decided(Order::Partition), "done, Hold, PutBack, PutBack, PutBack, PutBack");
    assert_eq!(decided(Order::Unordered), "done, Hold, Hold, done, Hold, done");
}

#[test]
fn after_a_rollback_the_rest_runs_again_before_anything_is_settled() {
    let mut job = job();
    let failed = || Ended::SomeFailed(naming(&[1, 4], Class::Retry));
    assert_eq!(describe(&job, &failed().in_transaction(false), Order::Key, None), "all PutBack");
    let ended = failed().in_transaction(true);
    let mut run_again = |ended, expected: &[i64], again| {
        let (order, now) = (Order::Key, Instant::now());
        let circumstances =
            Circumstances { policy: &POLICY, order, trouble: Trouble::None, now, jitter: 0.0 };
        let Decided::RunAgain(rerun) = decide(&job, &ended, circumstances, |_, _, it| Ok(it))
        else {
            panic!("nothing runs again");
        };
        let offsets = rerun.begin(&mut job).iter().map(|it| it.attempt.offset());
        assert_eq!(Vec::from_iter(offsets), expected);
        rerun.end(&mut job, ended, again)
    };
    let again = Ended::RolledBack(vec![None, Some(Failure(Class::Permanent)), None].into());
    let ended = run_again(ended, &[0, 3, 5], again);
    let ended = run_again(ended, &[0, 5], Ended::Succeeded);
    assert!(job.is_sorted_by_key(|it| it.attempt.offset()));
    assert_eq!(
        describe(&job, &ended, Order::Key, None),
        "done, retry 10, PutBack, Hold, retry 10, done"
    );
}
