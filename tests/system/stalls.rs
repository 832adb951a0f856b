//! The no-stall checker, on the history of a real member.

use lowmark_testkit::{Entry, Guarantee, Input, Scenario, check, on_embedded, until};

use crate::helpers::*;

on_embedded!(a_record_that_is_held_back_without_a_known_reason_is_caught);

/// The checker is not told of the delay, so it must take the first record's wait for a stall.
fn a_record_that_is_held_back_without_a_known_reason_is_caught(s: &Scenario) {
    s.create(1);
    s.write([Input::to(0), Input { timestamp: Some(1), ..Input::to(0) }]);
    let is_caught = || {
        let mut violations = check(&s.ledger.entries()).into_iter();
        violations.any(|it| it.guarantee == Guarantee::NoStall && it.details.contains("let 0 wait"))
    };
    let delayed = s.member().with(|b| b.delay(HOUR)).run(succeed);
    until(is_caught);
    delayed.stop();
    let prompt = s.member().run(succeed);
    s.until_commit(0, 2);
    prompt.stop();

    let mut without_ticks = s.ledger.entries();
    without_ticks.retain(|entry| !matches!(entry, Entry::Tick { .. }));
    assert_eq!(check(&without_ticks), []);
    s.allow_wait(HOUR);
}
