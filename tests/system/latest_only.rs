//! `latest_only` always comes to each key's newest state.

use lowmark::{Builder, Failure, Record};
use lowmark_core::hash_key;
use lowmark_testkit::{Input, Member, Scenario, on_embedded, until_eq};

use crate::helpers::*;

on_embedded!(
    a_good_state_runs_after_many_that_fail,
    so_it_does_when_the_lane_is_parked,
    keys_with_one_hash_do_not_supersede_each_other,
    nor_do_the_results_of_lane_by,
);

fn run_to_the_good_state(s: &Scenario, member: Member, bad_states: i64) {
    s.create(48);
    let state = |byte| Input::to(0).key("a").payload([byte; 1000]);
    s.admin.write(&s.topic, (0..bad_states).map(|_| state(0)), &[], None).unwrap();
    let (applied, inner) = SharedList::new();
    let handler = async move |record: Record| {
        if record.payload().unwrap()[0] == 0 {
            return Err(Failure::from("a bad state"));
        }
        inner.push(record.offset());
        Ok(())
    };
    let member = member.with(Builder::latest_only).start(|consumer| consumer.run(handler));
    until_eq(|| member.control.stuck().iter().any(|record| record.attempts >= 3), true);
    s.admin.write(&s.topic, [state(1)], &[], None).unwrap();
    s.until_commit(0, bad_states + 1);
    member.stop();
    assert_eq!(applied.all(), [bad_states]);
}

fn a_good_state_runs_after_many_that_fail(s: &Scenario) {
    run_to_the_good_state(s, s.member(), 200);
}

fn so_it_does_when_the_lane_is_parked(s: &Scenario) {
    run_to_the_good_state(s, s.member().memory_budget(1 << 20, 0), 1000);
}

/// XXH3 multiplies a key's second eight bytes by zero if its first eight are those of the secret.
fn colliding_key(byte: u8) -> Vec<u8> {
    [&0xb8fe_6c39_23a4_4bbe_u64.to_be_bytes()[..], &[byte; 8], &[0; 16]].concat()
}

fn run_colliding_keys(s: &Scenario, settings: fn(Builder) -> Builder) {
    assert_eq!(hash_key(&colliding_key(1)), hash_key(&colliding_key(2)));
    s.create(1);
    let inputs = [1, 1, 2, 2].map(|it| Input { key: Some(colliding_key(it)), ..Input::to(0) });
    s.admin.write(&s.topic, inputs, &[], None).unwrap();
    let (applied, inner) = SharedList::new();
    let handler = async move |record: Record| {
        inner.push(record.offset());
        Ok(())
    };
    let member = s.member().with(|builder| settings(builder).latest_only()).paused();
    let member = member.start(|consumer| consumer.run(handler));
    until_eq(|| member.partition(0, |it| Some(it.buffered)), Some(4));
    member.control.resume();
    s.until_commit(0, 4);
    member.stop();
    assert_eq!(applied.all(), [1, 3]);
}

fn keys_with_one_hash_do_not_supersede_each_other(s: &Scenario) {
    run_colliding_keys(s, |builder| builder);
}

fn nor_do_the_results_of_lane_by(s: &Scenario) {
    run_colliding_keys(s, |builder| builder.lane_by("key", |record| record.key().map(Vec::from)));
}
