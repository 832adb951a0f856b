//! The stages of assignments, revokes and shutdowns, and their deadlines.

use lowmark_core::*;

use crate::helpers::*;

const REVOKE_HOOK: &str = "Revoke { lost: false } hook";

#[test]
fn the_state_follows_the_members_life() {
    let mut test = TestMember::new(MANUAL);
    test.tell(Event::Assigned(vec![name(0)]));
    test.tell(Event::Joined);
    assert_eq!(test.member.state(), State::Starting);
    test.find(Some(found(Some((0, "")))));
    test.end_hook(true);
    assert_eq!(
        (test.member.state(), test.member.assigned_names()),
        (State::Running, vec![name(0)])
    );
    test.revoke(0, false);
    test.tell(Event::Joined);
    assert_eq!((test.member.state(), test.member.is_settled()), (State::Rebalancing, false));
    test.tell(Event::Shutdown);
    assert_eq!(test.member.state(), State::Stopping);

    for event in [Event::Joined, Event::Assigned(Vec::new())] {
        let mut idle = TestMember::new(MANUAL);
        idle.tell(event);
        assert_eq!((idle.member.state(), idle.member.is_settled()), (State::Running, true));
        idle.tell(Event::Shutdown);
        assert!(!idle.member.is_settled());
    }
}

#[test]
fn a_revoke_drains_runs_the_hook_commits_and_answers() {
    let (mut test, started) = TestMember::running(SETTINGS, 2);
    assert_eq!(test.revoke(0, false), "");
    assert_eq!([test.finish(&started[0]), test.finish(&started[1])], ["", REVOKE_HOOK]);
    // The timer commits nothing that the hook may still have to save.
    test.now += ms(2000);
    assert_eq!(test.tell(Event::HookDone { serial: 0, ok: true }), "");
    assert_eq!(test.end_hook(true), "commit 2");
    assert_eq!(test.answer(Ok(())), "ok [], unassign");
}

#[test]
fn a_revoke_commits_only_its_own_partitions_and_waits_for_a_request() {
    let (mut test, started) = TestMember::running(MANUAL, 1);
    test.finish(&started[0]);
    test.assign(1, found(Some((7, ""))));
    let other = test.run(7..8);
    test.finish(&other[0]);
    test.revoke(1, false);
    assert_eq!([test.end_hook(true), test.answer(Ok(()))], ["commit 8", "ok [], unassign"]);
    test.revoke(0, false);
    assert_eq!(test.tell(Event::HookRequestedCommit(1)), "commit 1");
    assert_eq!(test.answer(Ok(())), "ok [1]");
    assert_eq!(test.tell(Event::HookRequestedCommit(2)), "commit 1");
    assert_eq!(test.end_hook(true), "");
    assert_eq!(test.answer(Ok(())), "ok [2], unassign");
}

#[test]
fn each_stage_of_a_revoke_has_its_deadline() {
    let (mut test, started) = TestMember::running(MANUAL, 3);
    test.finish(&started[0]);
    test.revoke(0, false);
    assert_eq!(test.wait(), "10000: DrainTimedOut(2), Interrupt");
    assert_eq!(test.finish(&started[1]), "");
    assert_eq!(test.wait(), format!("500: Blocked(1), {REVOKE_HOOK}"));
    assert_eq!(test.end_hook(true), "commit 1");
    let silence = r#"Uncommitted(Other("the broker did not answer in time"))"#;
    assert_eq!(test.wait(), format!("5000: {silence}, unassign"));
}

#[test]
fn a_loss_aborts_at_once_and_commits_nothing() {
    let (mut test, started) = TestMember::running(MANUAL, 2);
    test.finish(&started[0]);
    assert_eq!(test.revoke(0, true), "Interrupt");
    assert_eq!(test.wait(), "500: Blocked(1), Revoke { lost: true } hook");
    assert_eq!(test.end_hook(true), "unassign");
}

#[test]
fn an_eviction_ends_a_revoke_and_nothing_else() {
    let evicted = || Err(CommitError::Evicted("unknown member".into()));
    let (mut test, _) = TestMember::running(MANUAL, 1);
    test.tell(Event::CommitRequested(1));
    assert_eq!(test.answer(evicted()), "failed [1]");
    test.wait();
    test.revoke(0, false);
    assert_eq!(test.answer(Err(CommitError::Other("rebalancing".into()))), "failed []");
    test.wait();
    assert_eq!(test.answer(evicted()), "Interrupt, failed []");

    // The answer to a commit from before a loss says nothing of the present membership.
    let (mut test, _) = TestMember::running(MANUAL, 0);
    test.tell(Event::CommitRequested(1));
    test.revoke(0, true);
    test.end_hook(true);
    test.assign(0, found(None));
    test.run(0..1);
    test.revoke(0, false);
    assert_eq!(test.answer(evicted()), "failed [1]");
}

#[test]
fn a_hook_that_fails_or_hangs_stops_the_member_without_a_commit() {
    let (mut test, started) = TestMember::running(MANUAL, 1);
    test.finish(&started[0]);
    test.revoke(0, false);
    let failed = "fail HookFailed(Revoke { lost: false }), unassign, close within 15000";
    assert_eq!(test.end_hook(false), failed);
    assert_eq!(test.tell(Event::CommitRequested(1)), "");

    let mut test = TestMember::new(MANUAL);
    test.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(test.wait(), "10000: Assign hook");
    let late = "7000: CancelHook, fail HookTimedOut(Assign), CancelHook, close within 15000";
    assert_eq!(test.wait(), late);
}

#[test]
fn a_shutdown_shares_the_close_timeout_among_its_last_stages() {
    let settings = Settings { close_timeout: ms(1000), ..MANUAL };
    let stop = || {
        let (mut test, started) = TestMember::running(settings, 2);
        test.finish(&started[0]);
        test.tell(Event::Shutdown);
        test.now += ms(4000);
        test.tell(Event::Shutdown);
        assert_eq!(test.wait(), "6000: DrainTimedOut(1), Interrupt");
        assert_eq!(test.wait(), format!("100: Blocked(1), {REVOKE_HOOK}"));
        test
    };
    assert!(stop().wait().starts_with("400: CancelHook, fail HookTimedOut"));
    let mut test = stop();
    assert_eq!(test.end_hook(true), "commit 1");
    test.answer(Err(CommitError::Other("refused".into())));
    test.wait();
    assert_eq!(test.wait(), r#"750: fail Uncommitted(Other("refused")), close within 100"#);
}

#[test]
fn an_abandoned_member_does_not_drain() {
    let (mut test, started) = TestMember::running(MANUAL, 1);
    assert!(test.tell(Event::Abandon).starts_with("Interrupt"));
    assert_eq!(test.finish(&started[0]), REVOKE_HOOK);
    assert_eq!(test.end_hook(true), "close within 5000");
}

#[test]
fn a_loss_reaches_an_assignment_that_was_still_queued() {
    let (mut test, _) = TestMember::running(MANUAL, 0);
    test.revoke(0, false);
    test.tell(Event::Assigned(vec![name(1)]));
    test.revoke(1, true);
    assert_eq!(test.end_hook(true), "unassign, Assign hook");
    assert_eq!(test.end_hook(true), "assign, Revoke { lost: true } hook");
    assert_eq!(test.end_hook(true), "unassign");
}

#[test]
fn a_loss_that_cancels_the_commit_which_the_hook_expects_is_reported() {
    let lost = r#"Uncommitted(Evicted("the partitions were lost"))"#;
    let in_hook = |event| {
        let (mut test, started) = TestMember::running(MANUAL, 1);
        test.finish(&started[0]);
        assert_eq!(test.tell(event), REVOKE_HOOK);
        test
    };
    let revoke = || Event::Revoked { partitions: vec![name(0)], lost: false };
    let mut test = in_hook(revoke());
    assert_eq!(test.revoke(0, true), format!("Interrupt, {lost}"));
    assert_eq!(test.revoke(0, true), "Interrupt");

    let mut test = in_hook(Event::Shutdown);
    assert_eq!(test.end_hook(true), "commit 1");
    assert_eq!(test.revoke(0, true), format!("Interrupt, fail {lost}, close within 15000"));

    let (mut idle, _) = TestMember::running(MANUAL, 0);
    idle.revoke(0, false);
    assert_eq!(idle.revoke(0, true), "Interrupt");
}
