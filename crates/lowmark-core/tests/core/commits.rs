//! What a member commits, and when.

use lowmark_core::*;

use crate::helpers::*;

fn refused() -> Result<(), CommitError> {
    Err(CommitError::Other("refused".into()))
}

#[test]
fn the_timer_commits_a_snapshot_and_only_news() {
    let (mut rig, started) = Rig::running(SETTINGS, 5);
    [1, 2, 4].into_iter().for_each(|index| _ = rig.finish(&started[index]));
    assert_eq!(rig.wait(), "1000: commit 0+1..3+4..5");
    // What finishes while it is in flight is not part of it.
    rig.finish(&started[0]);
    assert_eq!((rig.wait(), rig.answer(Ok(()))), ("nothing".into(), "ok []".into()));
    assert_eq!(rig.member.partitions()[0].committed, Some(0));
    assert_eq!(rig.wait(), "1000: commit 3+4..5");
    rig.answer(Ok(()));
    assert_eq!(rig.wait(), "20000: commit 3+4..5");
}

#[test]
fn a_long_interval_is_kept_through_the_refreshes() {
    let settings = Settings { commit_interval: Some(ms(40_000)), ..SETTINGS };
    let (mut rig, started) = Rig::running(settings, 1);
    rig.finish(&started[0]);
    assert_eq!(rig.wait(), "20000: commit 0");
    rig.answer(Ok(()));
    assert_eq!(rig.wait(), "20000: commit 1");
}

#[test]
fn a_failed_commit_is_repeated_as_it_was_with_a_back_off() {
    let (mut rig, started) = Rig::running(Settings { commit_interval: None, ..SETTINGS }, 3);
    rig.finish(&started[0]);
    assert_eq!(rig.tell(Event::CommitRequested(1)), "commit 1");
    rig.finish(&started[1]);
    assert_eq!(rig.answer(refused()), "failed [1]");
    assert_eq!(rig.wait(), "50: commit 1");
    rig.answer(refused());
    assert_eq!(rig.wait(), "100: commit 1");
    rig.answer(refused());
    // A request does not wait for the back-off.
    assert_eq!(rig.tell(Event::CommitRequested(2)), "commit 2");
    assert_eq!(rig.tell(Event::CommitRequested(3)), "");
    assert_eq!(rig.answer(Ok(())), "ok [2], commit 2");
    rig.answer(refused());
    assert_eq!(rig.wait(), "50: commit 2");
}

#[test]
fn a_refused_size_is_halved_and_the_request_waits() {
    let (mut rig, _) = Rig::running(SETTINGS, 1);
    rig.tell(Event::CommitRequested(1));
    assert_eq!(rig.answer(Err(CommitError::TooLarge(100))), "failed [], commit 0 within 50");
    assert_eq!(rig.answer(Err(CommitError::TooLarge(0))), "failed [1]");
}

#[test]
fn a_request_without_partitions_succeeds_unless_they_were_lost() {
    assert_eq!(Rig::new(SETTINGS).tell(Event::CommitRequested(1)), "ok [1]");
    let (mut rig, _) = Rig::running(SETTINGS, 0);
    rig.revoke(0, true);
    assert_eq!(rig.tell(Event::CommitRequested(2)), "failed [2]");
}

#[test]
fn a_snapshot_has_every_span_that_could_fit() {
    let (mut rig, started) = Rig::running(Settings { checkpoint_limit: 2, ..SETTINGS }, 20);
    started.iter().skip(1).step_by(2).for_each(|started| _ = rig.finish(started));
    assert_eq!(rig.wait().matches('+').count(), 2 * 3 + 1);
}
