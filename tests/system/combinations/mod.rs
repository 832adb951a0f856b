//! Features in combination, through the public API. Each program checks one sentence: every committed
//! record either succeeded, or was given up for its own fault, or was superseded.
//!
//! `LOWMARK_SEED` draws other programs, and `LOWMARK_PROGRAM` runs only the one with that number.

mod features;
mod handler;
mod log;
mod members;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lowmark::{Decision, ErrorKind, State};
use lowmark_testkit::{Broker, Running, Scenario, until, until_eq};

use self::features::Feature::{self, *};
use self::features::{Program, draw};
use self::handler::{MAX_ATTEMPTS, PARTITIONS, Place, RECORDS, Workload};
use self::members::Deployment;
use crate::helpers::answer;

/// A program mostly waits, for its group and for back-offs.
const AT_ONCE: usize = 4;

#[test]
fn every_pair_of_features_on_the_embedded_broker() {
    run_programs(
        Broker::embedded,
        &[ExactlyOnce, Postgres, UntilTransactionEnds, UntilTime, NewTopic],
    );
}

#[test]
#[ignore = "needs Apache Kafka and PostgreSQL: run `just test-real`"]
fn every_pair_of_features_on_kafka() {
    run_programs(Broker::shared_kafka, &[]);
}

fn run_programs(broker: fn() -> Broker, without: &[Feature]) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (seed, only) = (number("LOWMARK_SEED").unwrap_or(0), number("LOWMARK_PROGRAM"));
    let programs = (0..).zip(draw(seed, without));
    let programs = Mutex::new(programs.filter(|(number, _)| only.is_none_or(|it| it == *number)));
    let (next, failed) = (|| programs.lock().unwrap().next(), Mutex::new(Vec::new()));
    let work = || {
        while let Some((number, program)) = next() {
            let scenario = || Scenario::run(broker(), |s| run(s, program));
            if let Err(panic) = catch_unwind(AssertUnwindSafe(scenario)) {
                let why = panic.downcast_ref::<String>().map_or("see above", String::as_str);
                let name = format!("LOWMARK_SEED={seed} LOWMARK_PROGRAM={number}");
                failed.lock().unwrap().push(format!("{name} {program:?}: {why}"));
            }
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "programs have failed:\n{}", failed.join("\n"));
}

fn run(s: &Scenario, program: Program) {
    let workload = Arc::new(Workload::new(program));
    let mut open_transaction = log::write(s, program, &workload);
    let deployment = Deployment::new(s, program, workload.clone());
    let mut members = vec![deployment.start()];

    if program.has(Outage) {
        until(|| members[0].has_problem("the downstream seems to be down"));
        workload.is_down.store(false, Relaxed);
    }
    let has_begun = |first: &Running| {
        let has_run = workload.history.lock().unwrap().succeeded.len() >= 2;
        has_run || has_stopped(first) || s.committed(0) > Some(0)
    };
    until(|| has_begun(&members[0]));
    if program.has(Restart) {
        check_end(members.remove(0).shut_down(), program, &workload);
    } else if program.has(Abandon) {
        members.remove(0).abandon();
    }
    if !program.has(Undisturbed) && !program.has(Outage) {
        members.push(deployment.start());
    }

    let step = || {
        if let Some(stopped) = members.iter().position(has_stopped) {
            let result = members.remove(stopped).result();
            if result.is_ok() {
                let is_done = (0..PARTITIONS).all(|it| s.committed(it) >= Some(RECORDS));
                assert!(program.is_bounded() && is_done, "a member has ended before the end");
            } else {
                check_end(result, program, &workload);
                members.push(deployment.start());
            }
        }
        if members.iter().any(|member| member.has_problem("an open transaction")) {
            open_transaction.take().into_iter().for_each(|it| it.end_transaction(true).unwrap());
        }
        if program.has(NoPolicy) {
            members.iter().for_each(|member| skip_bad_records(s, member, &workload));
        }
        let committed = Vec::from_iter((0..PARTITIONS).map(|it| s.committed(it).unwrap_or(0)));
        let succeeded = workload.history.lock().unwrap().succeeded.clone();
        let is_committed = |&(partition, offset): &Place| offset < committed[partition as usize];
        check_none_is_lost(workload.places().filter(is_committed), &succeeded, program, &workload);
        let still_to_end = if program.is_bounded() { members.len() } else { 0 };
        (Vec::from_iter(committed.iter().map(|&it| it.min(RECORDS))), still_to_end)
    };
    until_eq(step, (vec![RECORDS; PARTITIONS as usize], 0));
    members.into_iter().for_each(|member| check_end(member.shut_down(), program, &workload));
    audit(&deployment.applied(), &deployment.dead_letters(), program, &workload);
}

fn has_stopped(member: &Running) -> bool {
    member.control.status().state == State::Stopped
}

/// Only a permanent failure without a policy may fail a member. The next deployment has a fix.
fn check_end(result: Result<(), lowmark::Error>, program: Program, workload: &Workload) {
    // A bounded run says that it was shut down before its end.
    let Some(error) = result.err().filter(|it| it.kind() != ErrorKind::Stopped) else { return };
    // A member can lose its session as the other one leaves, and then says that its last commit has failed.
    if program.has(SecondMember) && error.kind() == ErrorKind::Commit {
        return;
    }
    let may_stop = program.has(NoPolicy) && (program.has(FailsForGood) || program.has(IsRefused));
    assert!(may_stop && error.kind() == ErrorKind::Handler, "a member has stopped: {error:?}");
    workload.is_fixed.store(true, Relaxed);
}

/// What an operator does about the records that would be retried for ever.
fn skip_bad_records(s: &Scenario, member: &Running, workload: &Workload) {
    for stuck in member.control.stuck() {
        let place = (stuck.partition.partition(), stuck.offset);
        if stuck.attempts >= MAX_ATTEMPTS && workload.is_bad(place) {
            workload.history.lock().unwrap().at_fault.insert(place);
            // If the member has lost the partition or has stopped, a later step finds the record again.
            _ = answer(s, member.control.resolve(stuck.partition, stuck.offset, Decision::Skip));
        }
    }
}

fn check_none_is_lost(
    committed: impl Iterator<Item = Place>,
    accounted_for: &[Place],
    program: Program,
    workload: &Workload,
) {
    let accounted_for = BTreeSet::from_iter(accounted_for);
    let at_fault = workload.history.lock().unwrap().at_fault.clone();
    let newest = BTreeMap::from_iter(workload.places().map(|it| (workload.lane(it), it)));
    let is_superseded = |it: Place| program.has(LatestOnly) && newest[&workload.lane(it)] != it;
    let is_lost =
        |it: &Place| !accounted_for.contains(it) && !at_fault.contains(it) && !is_superseded(*it);
    let lost = Vec::from_iter(committed.filter(is_lost));
    assert!(lost.is_empty(), "these records are committed, and are lost: {lost:?}");
}

/// Checks the work and the dead letters, as another program would read them.
fn audit(applied: &[Place], letters: &[Place], program: Program, workload: &Workload) {
    check_none_is_lost(workload.places(), applied, program, workload);
    let at_fault = workload.history.lock().unwrap().at_fault.clone();
    let blameless = Vec::from_iter(letters.iter().filter(|it| !at_fault.contains(it)));
    assert!(blameless.is_empty(), "these dead letters were not at fault: {blameless:?}");
    if program.has(DeadLetters) && program.has(EveryRecord) {
        let is_missing = |it: &Place| !applied.contains(it) && !letters.contains(it);
        assert_eq!(workload.places().find(is_missing), None, "a record has no dead letter");
    }
    let times = |place: Place| applied.iter().filter(|&&it| it == place).count();
    let repeated = workload.places().find(|&it| program.is_exactly_once() && times(it) > 1);
    assert_eq!(repeated, None, "a record is applied twice");
    // A record that was superseded, but not committed, may run after a restart.
    if program.has(EveryRecord) || program.is_exactly_once() {
        check_order(applied, program, workload);
    }
}

/// A lane's records first take effect in order. Outputs that were written beside a refused one are
/// written again after it, so there it is their last copies that are in order.
fn check_order(applied: &[Place], program: Program, workload: &Workload) {
    let (mut times, mut latest) = (BTreeMap::new(), BTreeMap::new());
    for (time, &place) in applied.iter().enumerate() {
        let counted = times.entry(place).or_insert(time);
        if program.has(IsRefused) {
            *counted = time;
        }
    }
    for (place, time) in times {
        let before = workload.lane(place).and_then(|lane| latest.insert(lane, time));
        assert!(before < Some(time), "{place:?} is applied before an earlier record of its lane");
    }
}
