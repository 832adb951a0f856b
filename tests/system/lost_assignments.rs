//! Under `group.protocol=consumer`, the broker sends an assignment once, in a heartbeat's answer.

use lowmark::State;
use lowmark_testkit::{
    Hold, Member, Running, Scenario, Traffic, on_counted_kafka, until, until_eq,
};

use crate::helpers::*;

on_counted_kafka!(a_revoke_that_timed_out_is_made_up_for, a_new_partition_that_timed_out_is_read);

fn member(s: &Scenario) -> Member {
    let member = s.bare_member().timeouts(ms(5000), ms(5000));
    member.with(|b| b.topic(&s.topic).set("group.protocol", "consumer").hook_timeout(ms(5000)))
}

/// The held answer never arrives, and each member must still come to read one partition.
fn both_read(s: &Scenario, hold: &Hold, members: [Running; 2]) {
    until(|| hold.is_reached());
    until_eq(|| members.each_ref().map(|member| member.partitions().len()), [1, 1]);
    (0..2).for_each(|partition| s.fill(partition, 3));
    (0..2).for_each(|partition| s.until_commit(partition, 6));
    members.into_iter().for_each(Running::stop);
}

fn a_revoke_that_timed_out_is_made_up_for(s: &Scenario, traffic: &Traffic) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 3));
    let first = member(s).run(succeed);
    (0..2).for_each(|partition| s.until_commit(partition, 3));
    let hold = traffic.hold_assignment();
    // Only the traffic of the default `client.id` is held.
    let second = member(s).with(|b| b.set("client.id", "second")).run(succeed);
    both_read(s, &hold, [first, second]);
    assert_eq!([s.calls(0), s.calls(1)], [all(0..6), all(0..6)]);
}

/// The partition comes when the first member has drained it, after the second has joined.
fn a_new_partition_that_timed_out_is_read(s: &Scenario, traffic: &Traffic) {
    s.create(2);
    (0..2).for_each(|partition| s.fill(partition, 3));
    let (gate, handler) = holding(|record| record.offset() == 2);
    let first = member(s).timeouts(ms(200_000), ms(5000)).with(|b| b.set("client.id", "first"));
    let first = first.run(handler);
    (0..2).for_each(|partition| s.until_commit(partition, 2));
    let second = member(s).run(succeed);
    until(|| second.control.status().is_ready());
    until_eq(|| first.control.status().state, State::Rebalancing);
    let hold = traffic.hold_assignment();
    gate.open();
    both_read(s, &hold, [first, second]);
}
