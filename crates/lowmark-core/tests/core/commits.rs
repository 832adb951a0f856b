//! What a member commits, and when.

use lowmark_core::*;

use crate::helpers::*;

fn refused() -> Result<(), CommitError> {
    Err(CommitError::Other("refused".into()))
}

#[test]
fn the_timer_commits_a_snapshot_and_only_news() {
    let (mut test, started) = TestMember::running(SETTINGS, 5);
    [1, 2, 4].into_iter().for_each(|index| _ = test.finish(&started[index]));
    assert_eq!(test.wait(), "1000: commit 0+1..3+4..5");
    // What finishes while it is in flight is not part of it.
    test.finish(&started[0]);
    assert_eq!((test.wait(), test.answer(Ok(()))), ("nothing".into(), "ok []".into()));
    assert_eq!(test.member.assignment().views()[0].committed, Some(0));
    assert_eq!(test.wait(), "1000: commit 3+4..5");
    test.answer(Ok(()));
    assert_eq!(test.wait(), "20000: commit 3+4..5");
}

#[test]
fn a_commit_that_an_older_one_may_have_replaced_is_repeated_as_it_was() {
    let (mut test, started) = TestMember::running(MANUAL, 2);
    test.finish(&started[0]);
    assert_eq!(test.tell(Event::CommitRequested(1)), "commit 1");
    test.answer(Ok(()));
    test.finish(&started[1]);
    test.member.repeat_commits(test.now);
    assert_eq!(test.wait(), "0: commit 1");
}

#[test]
fn a_long_interval_is_kept_through_the_refreshes() {
    let settings = Settings { commit_interval: Some(ms(40_000)), ..SETTINGS };
    let (mut test, started) = TestMember::running(settings, 1);
    test.finish(&started[0]);
    assert_eq!(test.wait(), "20000: commit 0");
    test.answer(Ok(()));
    assert_eq!(test.wait(), "20000: commit 1");
}

#[test]
fn a_failed_commit_is_repeated_as_it_was_with_a_back_off() {
    let (mut test, started) =
        TestMember::running(Settings { commit_interval: None, ..SETTINGS }, 3);
    test.finish(&started[0]);
    assert_eq!(test.tell(Event::CommitRequested(1)), "commit 1");
    test.finish(&started[1]);
    assert_eq!(test.answer(refused()), "failed [1]");
    assert_eq!(test.wait(), "50: commit 1");
    test.answer(refused());
    assert_eq!(test.wait(), "100: commit 1");
    test.answer(refused());
    // A request waits for the back-off too.
    assert_eq!(test.tell(Event::CommitRequested(2)), "");
    assert!(test.member.is_request_waiting(2));
    assert_eq!(test.wait(), "200: commit 2");
    assert!(!test.member.is_request_waiting(2));
    assert_eq!(test.tell(Event::CommitRequested(3)), "");
    assert_eq!(test.answer(Ok(())), "ok [2], commit 2");
    test.answer(refused());
    assert_eq!(test.wait(), "50: commit 2");
}

#[test]
fn a_refused_size_is_halved_and_the_request_waits() {
    let (mut test, _) = TestMember::running(SETTINGS, 1);
    test.tell(Event::CommitRequested(1));
    assert_eq!(test.answer(Err(CommitError::TooLarge(100))), "failed [], commit 0 within 50");
    assert_eq!(test.answer(Err(CommitError::TooLarge(0))), "failed [1]");
}

#[test]
fn a_request_without_partitions_succeeds_unless_they_were_lost() {
    assert_eq!(TestMember::new(SETTINGS).tell(Event::CommitRequested(1)), "ok [1]");
    let (mut test, _) = TestMember::running(SETTINGS, 0);
    test.revoke(0, true);
    assert_eq!(test.tell(Event::CommitRequested(2)), "failed [2]");
}

#[test]
fn a_snapshot_has_every_span_that_could_fit() {
    let (mut test, started) = TestMember::running(Settings { checkpoint_limit: 2, ..SETTINGS }, 20);
    started.iter().skip(1).step_by(2).for_each(|started| _ = test.finish(started));
    assert_eq!(test.wait().matches('+').count(), 2 * 3 + 1);
}

#[test]
fn a_refused_partition_does_not_make_the_others_back_off() {
    for (is_deleted, reports) in [(true, "ok [1]"), (false, "ok [], failed [1]")] {
        let (mut test, _) = TestMember::running(SETTINGS, 0);
        test.assign(1, found(Some((5, ""))));
        assert_eq!(test.tell(Event::CommitRequested(1)), "commit 0 5");
        let refusal = Refusal { partition: name(1), is_deleted, why: "no".into() };
        assert_eq!(test.answer(Err(CommitError::Refused(vec![refusal]))), reports);
        assert_eq!(test.tell(Event::CommitRequested(2)), "commit 0 5");
    }
}

#[test]
fn a_partition_that_counted_as_deleted_gets_its_last_commit() {
    let (mut test, started) = TestMember::running(MANUAL, 1);
    let refusal = Refusal { partition: name(0), is_deleted: true, why: "no".into() };
    let refused = Err(CommitError::Refused(vec![refusal]));
    assert_eq!(test.tell(Event::CommitRequested(1)), "commit 0");
    assert_eq!(test.answer(refused.clone()), "ok [1]");
    test.finish(&started[0]);
    test.revoke(0, false);
    assert_eq!([test.end_hook(true), test.answer(refused)], ["commit 1", "ok [], unassign"]);
}

#[test]
fn a_refusal_of_an_unnamed_topic_is_tried_again_without_a_report() {
    let (mut test, _) = TestMember::running(SETTINGS, 0);
    assert_eq!(test.tell(Event::CommitRequested(1)), "commit 0");
    assert_eq!(test.answer(Err(CommitError::SomeTopicRefused)), "commit 0");
    assert_eq!(test.answer(Ok(())), "ok [1]");
}

#[test]
fn only_the_hook_itself_can_have_its_partitions_committed() {
    let (mut test, started) = TestMember::running(SETTINGS, 1);
    test.finish(&started[0]);
    test.revoke(0, false);
    assert_eq!(test.tell(Event::CommitRequested(1)), "ok [1]");
    assert_eq!(test.tell(Event::HookRequestedCommit(2)), "commit 1");
    assert_eq!(test.answer(Err(CommitError::SomeTopicRefused)), "commit 1");
}

#[test]
fn on_revoke_hears_which_partitions_of_a_shutdown_are_lost() {
    let (mut test, started) = TestMember::running(SETTINGS, 1);
    test.assign(1, found(Some((5, ""))));
    test.tell(Event::Shutdown);
    test.revoke(1, true);
    assert_eq!(test.finish(&started[0]), "Revoke { lost: true } hook");
    assert_eq!(test.hooked, [name(1)]);
    assert_eq!(test.end_hook(true), "Revoke { lost: false } hook");
    assert_eq!(test.hooked, [name(0)]);
    assert_eq!(test.end_hook(true), "commit 1");
}

#[test]
fn a_checkpoint_that_cannot_be_cut_is_tried_again_with_a_back_off() {
    let (mut test, _) = TestMember::running(SETTINGS, 1);
    test.tell(Event::CommitRequested(1));
    test.answer(Err(CommitError::TooLarge(100)));
    assert_eq!(test.answer(Err(CommitError::TooLarge(100))), "failed [1]");
    assert_eq!(test.wait(), "50: commit 0 within 50");
}
