//! The stages of assignments, revokes and shutdowns, and their deadlines.

use lowmark_core::*;

use crate::helpers::*;

const MANUAL: Settings = Settings { commit_interval: None, ..SETTINGS };
const REVOKE_HOOK: &str = "Revoke { lost: false } hook";

#[test]
fn the_state_follows_the_members_life() {
    let mut rig = Rig::new(MANUAL);
    rig.tell(Event::Assigned(vec![name(0)]));
    rig.tell(Event::Joined);
    assert_eq!(rig.member.state(), State::Starting);
    rig.find(Some(facts(Some((0, "")))));
    rig.end_hook(true);
    assert_eq!((rig.member.state(), rig.member.assignment()), (State::Running, vec![name(0)]));
    rig.revoke(0, false);
    rig.tell(Event::Joined);
    assert_eq!((rig.member.state(), rig.member.is_settled()), (State::Rebalancing, false));
    rig.tell(Event::Shutdown);
    assert_eq!(rig.member.state(), State::Stopping);

    for event in [Event::Joined, Event::Assigned(Vec::new())] {
        let mut idle = Rig::new(MANUAL);
        idle.tell(event);
        assert_eq!((idle.member.state(), idle.member.is_settled()), (State::Running, true));
        idle.tell(Event::Shutdown);
        assert!(!idle.member.is_settled());
    }
}

#[test]
fn a_revoke_drains_runs_the_hook_commits_and_answers() {
    let (mut rig, started) = Rig::running(SETTINGS, 2);
    assert_eq!(rig.revoke(0, false), "");
    assert_eq!([rig.finish(&started[0]), rig.finish(&started[1])], ["", REVOKE_HOOK]);
    // The timer commits nothing that the hook may still have to save.
    rig.now += ms(2000);
    assert_eq!(rig.tell(Event::HookDone { serial: 0, ok: true }), "");
    assert_eq!(rig.end_hook(true), "commit 2");
    assert_eq!(rig.answer(Ok(())), "ok [], unassign");
}

#[test]
fn a_revoke_commits_only_its_own_partitions_and_waits_for_a_request() {
    let (mut rig, started) = Rig::running(MANUAL, 1);
    rig.finish(&started[0]);
    rig.assign(1, facts(Some((7, ""))));
    let other = rig.run(7..8);
    rig.finish(&other[0]);
    rig.revoke(1, false);
    assert_eq!([rig.end_hook(true), rig.answer(Ok(()))], ["commit 8", "ok [], unassign"]);
    rig.revoke(0, false);
    assert_eq!(rig.tell(Event::CommitRequested(1)), "commit 1");
    assert_eq!(rig.answer(Ok(())), "ok [1]");
    assert_eq!(rig.tell(Event::CommitRequested(2)), "commit 1");
    assert_eq!(rig.end_hook(true), "");
    assert_eq!(rig.answer(Ok(())), "ok [2], unassign");
}

#[test]
fn each_stage_of_a_revoke_has_its_deadline() {
    let (mut rig, started) = Rig::running(MANUAL, 3);
    rig.finish(&started[0]);
    rig.revoke(0, false);
    assert_eq!(rig.wait(), "10000: DrainTimedOut(2), Interrupt");
    assert_eq!(rig.finish(&started[1]), "");
    assert_eq!(rig.wait(), format!("500: Blocked(1), {REVOKE_HOOK}"));
    assert_eq!(rig.end_hook(true), "commit 1");
    let silence = r#"Uncommitted(Other("the broker did not answer in time"))"#;
    assert_eq!(rig.wait(), format!("5000: {silence}, unassign"));
}

#[test]
fn a_loss_aborts_at_once_and_commits_nothing() {
    let (mut rig, started) = Rig::running(MANUAL, 2);
    rig.finish(&started[0]);
    assert_eq!(rig.revoke(0, true), "Interrupt");
    assert_eq!(rig.wait(), "500: Blocked(1), Revoke { lost: true } hook");
    assert_eq!(rig.end_hook(true), "unassign");
}

#[test]
fn an_eviction_ends_a_revoke_and_nothing_else() {
    let evicted = || Err(CommitError::Evicted("unknown member".into()));
    let (mut rig, _) = Rig::running(MANUAL, 1);
    rig.tell(Event::CommitRequested(1));
    assert_eq!(rig.answer(evicted()), "failed [1]");
    rig.wait();
    rig.revoke(0, false);
    assert_eq!(rig.answer(Err(CommitError::Other("rebalancing".into()))), "failed []");
    rig.wait();
    assert_eq!(rig.answer(evicted()), "Interrupt, failed []");

    // The answer to a commit from before a loss says nothing of the present membership.
    let (mut rig, _) = Rig::running(MANUAL, 0);
    rig.tell(Event::CommitRequested(1));
    rig.revoke(0, true);
    rig.end_hook(true);
    rig.assign(0, facts(None));
    rig.run(0..1);
    rig.revoke(0, false);
    assert_eq!(rig.answer(evicted()), "failed [1]");
}

#[test]
fn a_hook_that_fails_or_hangs_stops_the_member_without_a_commit() {
    let (mut rig, started) = Rig::running(MANUAL, 1);
    rig.finish(&started[0]);
    rig.revoke(0, false);
    let failed = "fail HookFailed(Revoke { lost: false }), unassign, close within 15000";
    assert_eq!(rig.end_hook(false), failed);
    assert_eq!(rig.tell(Event::CommitRequested(1)), "");

    let mut rig = Rig::new(MANUAL);
    rig.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(rig.wait(), "10000: Assign hook");
    let late = "7000: CancelHook, fail HookTimedOut(Assign), CancelHook, close within 15000";
    assert_eq!(rig.wait(), late);
}

#[test]
fn a_shutdown_shares_the_close_timeout_among_its_last_stages() {
    let settings = Settings { close_timeout: ms(1000), ..MANUAL };
    let stop = || {
        let (mut rig, started) = Rig::running(settings, 2);
        rig.finish(&started[0]);
        rig.tell(Event::Shutdown);
        rig.now += ms(4000);
        rig.tell(Event::Shutdown);
        assert_eq!(rig.wait(), "6000: DrainTimedOut(1), Interrupt");
        assert_eq!(rig.wait(), format!("100: Blocked(1), {REVOKE_HOOK}"));
        rig
    };
    assert!(stop().wait().starts_with("400: CancelHook, fail HookTimedOut"));
    let mut rig = stop();
    assert_eq!(rig.end_hook(true), "commit 1");
    rig.answer(Err(CommitError::Other("refused".into())));
    rig.wait();
    assert_eq!(rig.wait(), r#"750: fail Uncommitted(Other("refused")), close within 100"#);
}

#[test]
fn an_abandoned_member_does_not_drain() {
    let (mut rig, started) = Rig::running(MANUAL, 1);
    assert!(rig.tell(Event::Abandon).starts_with("Interrupt"));
    assert_eq!(rig.finish(&started[0]), REVOKE_HOOK);
    assert_eq!(rig.end_hook(true), "close within 5000");
}

#[test]
fn a_loss_reaches_an_assignment_that_was_still_queued() {
    let (mut rig, _) = Rig::running(MANUAL, 0);
    rig.revoke(0, false);
    rig.tell(Event::Assigned(vec![name(1)]));
    rig.revoke(1, true);
    assert_eq!(rig.end_hook(true), "unassign, locate");
    rig.find(Some(facts(None)));
    assert_eq!(rig.end_hook(true), "assign [0], Interrupt, Revoke { lost: true } hook");
    assert_eq!(rig.end_hook(true), "unassign");
}

#[test]
fn a_loss_that_cancels_the_commit_which_the_hook_expects_is_reported() {
    let lost = r#"Uncommitted(Evicted("the partitions were lost"))"#;
    let in_hook = |event| {
        let (mut rig, started) = Rig::running(MANUAL, 1);
        rig.finish(&started[0]);
        assert_eq!(rig.tell(event), REVOKE_HOOK);
        rig
    };
    let revoke = || Event::Revoked { partitions: vec![name(0)], lost: false };
    let mut rig = in_hook(revoke());
    assert_eq!(rig.revoke(0, true), format!("Interrupt, {lost}"));
    assert_eq!(rig.revoke(0, true), "Interrupt");

    let mut rig = in_hook(Event::Shutdown);
    assert_eq!(rig.end_hook(true), "commit 1");
    assert_eq!(rig.revoke(0, true), format!("Interrupt, fail {lost}, close within 15000"));

    let (mut idle, _) = Rig::running(MANUAL, 0);
    idle.revoke(0, false);
    assert_eq!(idle.revoke(0, true), "Interrupt");
}
