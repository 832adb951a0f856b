//! Which of the clients' errors stop a consumer. The simulation covers losses and rejoins.

use std::time::Instant;

use lowmark_core::*;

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
