//! Which of the clients' errors stop a consumer, and what it does about a group that keeps it waiting.
//! The simulation covers losses and rejoins.

use std::collections::BTreeSet;
use std::time::Instant;

use lowmark_core::*;

use crate::helpers::{ms, name};

fn session(member_id: &str, generation: i32) -> ClientState {
    let (member_id, generation) = (Some(member_id.to_owned()), Some(generation));
    ClientState { member_id, generation, ..ClientState::default() }
}

/// A member that has taken partition 0.
fn joined(consumer_protocol: bool, client: &ClientState, now: Instant) -> Membership {
    let mut membership = Membership::new(consumer_protocol);
    membership.assigned(vec![name(0)], client, now);
    assert_eq!(membership.answer(now), Some(Answer::Assign));
    membership
}

#[test]
fn a_refusal_stops_a_consumer_only_before_its_first_join() {
    let (client, now) = (ClientState::default(), Instant::now());
    let recoveries = |membership: &mut Membership, state| {
        [Cause::Refused, Cause::Config, Cause::Missing, Cause::Transient, Cause::Fatal]
            .map(|cause| membership.failed(&ClientError::new(cause, ""), &client, state, now))
    };
    let (stop, wait) = (Recovery::Stop, Recovery::Wait);
    let mut membership = Membership::new(false);
    assert_eq!(recoveries(&mut membership, State::Starting), [stop, stop, wait, wait, stop]);
    // A consumer of fixed partitions runs without a join.
    assert_eq!(recoveries(&mut membership, State::Running), [wait, wait, wait, wait, stop]);
    membership.assigned(Vec::new(), &client, now);
    assert_eq!(recoveries(&mut membership, State::Starting), [wait, wait, wait, wait, stop]);
}

#[test]
fn a_commit_passes_a_long_join_only_in_the_generation_of_its_assignment() {
    let start = Instant::now();
    let membership = joined(false, &session("me", 7), start);
    let generation = |client: ClientState, after| {
        let now = start + ms(after);
        membership.bypass_commit(&client, start, false, State::Running, now).map(|it| it.number)
    };
    assert_eq!(generation(session("me", 7), 499), None);
    assert_eq!(generation(session("me", 7), 500), Some(7));
    assert_eq!(generation(session("me", 8), 500), Some(7));
    assert_eq!(generation(session("my successor", 7), 500), None);
    assert_eq!(generation(ClientState { assignment_lost: true, ..session("me", 7) }, 500), None);
}

#[test]
fn a_commit_that_the_client_has_sent_is_passed_only_in_a_shutdown() {
    let (client, start) = (session("me", 7), Instant::now());
    let membership = joined(false, &client, start);
    let is_passed =
        |state| membership.bypass_commit(&client, start, true, state, start + ms(500)).is_some();
    assert_eq!([State::Running, State::Stopping].map(is_passed), [false, true]);
}

#[test]
fn a_partition_without_a_member_causes_one_rebalance_unless_it_may_be_draining() {
    let (client, start) = (session("me", 1), Instant::now());
    let needs = |membership: &mut Membership, have_commits, after| {
        membership.needs_rebalance(&[name(1)], have_commits, ms(20_000), start + ms(after))
    };
    let mut membership = joined(false, &client, start);
    assert_eq!([0, 1].map(|after| needs(&mut membership, false, after)), [Some(true), Some(false)]);

    let mut membership = joined(false, &client, start);
    assert_eq!([0, 19_999].map(|after| needs(&mut membership, true, after)), [None, None]);
    membership.assigned(Vec::new(), &session("me", 2), start + ms(19_999));
    let answers = [20_000, 39_999, 40_000].map(|after| needs(&mut membership, true, after));
    assert_eq!(answers, [None, None, Some(true)]);

    let mut eager = joined(false, &ClientState { is_eager: true, ..client }, start);
    assert_eq!(needs(&mut eager, true, 0), Some(true));
}

#[test]
fn only_a_lasting_sign_of_a_lost_assignment_replaces_the_client() {
    let start = Instant::now();
    // Each look has the partitions that the broker lists, whether the group is stable, and its time.
    let outcome = |looks: &[(&[i32], bool, u64)]| {
        let mut membership = joined(true, &session("me", 1), start);
        let mut looks_again = true;
        for &(listed, is_stable, after) in looks {
            let listed = BTreeSet::from_iter(listed.iter().copied().map(name));
            looks_again =
                membership.compare_assignment(&listed, is_stable, ms(20_000), start + ms(after));
        }
        match (looks_again, membership.is_replacing()) {
            (true, false) => "undecided",
            (false, false) => "fine",
            (false, true) => "replaced",
            (true, true) => "replaced, and still undecided",
        }
    };
    assert_eq!(outcome(&[(&[0], true, 0)]), "fine");
    assert_eq!(outcome(&[(&[0, 1], true, 0), (&[0, 1], true, 4999)]), "undecided");
    assert_eq!(outcome(&[(&[0, 1], true, 0), (&[0, 1], true, 5000)]), "replaced");
    assert_eq!(outcome(&[(&[0], false, 0), (&[0], false, 24_999)]), "undecided");
    assert_eq!(outcome(&[(&[0], false, 0), (&[0], false, 25_000)]), "replaced");
    assert_eq!(outcome(&[(&[0], false, 0), (&[0], true, 25_000)]), "fine");
    assert_eq!(outcome(&[(&[0], false, 0), (&[0, 1], true, 25_000)]), "undecided");
}
