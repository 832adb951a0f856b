//! Each checker catches a history that breaks its guarantee, and passes a similar one that does not.

use super::Guarantee::*;
use super::*;

const LOG: Log = Log(0, 0);

/// Offsets 0 and 1 share a lane, and 2 has its own. Member 0 owns them to begin with.
fn broken(steps: &[&str]) -> Vec<Guarantee> {
    let lanes = [Some(7), Some(7), None];
    let written = (0..).zip(lanes).map(|(offset, lane)| Entry::Written { log: LOG, offset, lane });
    let mut history: Vec<_> = written.chain([Entry::Assigned { member: 0, log: LOG }]).collect();
    for step in steps {
        let words: Vec<_> = step.split(' ').collect();
        let number = |index: usize| words[index].parse::<i64>().unwrap();
        let (log, member) = (LOG, number(1) as u32);
        let start = || Entry::Started { member, log, offset: number(2), call: number(2) as u64 };
        let end = |finished| Entry::Ended {
            member,
            log,
            offset: number(2),
            call: number(2) as u64,
            finished,
        };
        history.extend(match words[0] {
            "start" => vec![start()],
            "finish" => vec![end(true)],
            "run" => vec![start(), end(true)],
            "fail" => vec![start(), end(false)],
            "assign" => vec![Entry::Assigned { member, log }],
            "revoke" | "lose" => vec![Entry::Revoked { member, log, lost: words[0] == "lose" }],
            "idle" | "full" | "parked" => {
                let (has_free_slot, is_parking) = (words[0] != "full", words[0] == "parked");
                let tick = Entry::Tick { member, log, unfinished: 0..3, has_free_slot, is_parking };
                vec![tick; number(2) as usize]
            }
            "skip" => vec![Entry::GivenUp { member, log, offset: number(2) }],
            "allow" => vec![Entry::MayWait { ticks: number(1) as u64 }],
            "latest" => vec![Entry::LatestOnly { log }],
            "kill" => vec![Entry::Killed { member }],
            "acknowledge" => vec![Entry::CommitAcknowledged { member }],
            "commit" => {
                let finished =
                    (2..words.len()).map(|index| number(index)..number(index) + 1).collect();
                vec![Entry::Committed { log, offset: number(1), finished, lanes: Vec::new() }]
            }
            "use" => vec![Entry::Used {
                member: 0,
                what: crate::Resource::ResidentBytes,
                used: number(1) as u64,
                allowed: 10,
            }],
            other => panic!("unknown step {other}"),
        });
    }
    let mut broken: Vec<_> =
        check(&history).into_iter().map(|violation| violation.guarantee).collect();
    broken.dedup();
    broken
}

#[test]
fn no_skip() {
    assert_eq!(broken(&["fail 0 0", "run 0 2", "commit 0 2"]), []);
    assert_eq!(broken(&["fail 0 0", "run 0 2", "commit 1"]), [NoSkip]);
    assert_eq!(broken(&["fail 0 0", "start 0 2", "commit 0 2", "finish 0 2"]), [NoSkip]);
}

#[test]
fn order() {
    assert_eq!(broken(&["run 0 2", "fail 0 0", "run 0 0", "run 0 1"]), []);
    assert_eq!(broken(&["run 0 2", "fail 0 0", "run 0 1"]), [Order]);
    assert_eq!(broken(&["run 0 2", "start 0 0", "start 0 1"]), [Order]);
    let crashed = ["run 0 0", "run 0 1", "run 0 2", "lose 0", "assign 1"];
    assert_eq!(broken(&[&crashed[..], &["run 1 0", "run 1 1"]].concat()), []);
    assert_eq!(broken(&[&crashed[..], &["run 1 1", "run 1 0"]].concat()), [Order]);
}

#[test]
fn a_superseded_record_is_finished_only_with_its_successor_or_after_a_failure() {
    assert_eq!(broken(&["latest 0", "run 0 2", "run 0 1", "commit 3"]), []);
    assert_eq!(broken(&["latest 0", "run 0 2", "fail 0 1", "commit 0 2"]), []);
    assert_eq!(broken(&["latest 0", "run 0 2", "fail 0 1", "commit 1"]), [NoSkip]);
    assert_eq!(broken(&["latest 0", "run 0 2", "fail 0 0", "commit 1", "run 0 1"]), []);
    assert_eq!(broken(&["latest 0", "run 0 2", "commit 1", "run 0 1"]), [NoSkip]);
    assert_eq!(broken(&["latest 0", "run 0 2", "run 0 1", "run 0 0"]), [NoNeedlessReplay, Order]);
}

#[test]
fn no_stall() {
    assert_eq!(broken(&["start 0 0", "run 0 2"]), []);
    assert_eq!(broken(&["start 0 0"]), [NoStall]);
    assert_eq!(broken(&["run 0 0", "run 0 2"]), [NoStall]);
}

/// In each history every record has run by the end.
#[test]
fn a_record_that_waits_too_long_is_a_stall_even_if_it_runs_in_the_end() {
    let behind_a_slow_lane =
        |wait| broken(&["start 0 0", wait, "finish 0 0", "run 0 1", "run 0 2"]);
    assert_eq!(behind_a_slow_lane("idle 0 120"), []);
    assert_eq!(behind_a_slow_lane("idle 0 121"), [NoStall]);
    let overtaken = |wait| broken(&["run 0 0", "run 0 2", wait, "run 0 1"]);
    assert_eq!(overtaken("idle 0 20"), []);
    assert_eq!(overtaken("idle 0 21"), [NoStall]);
    assert_eq!(overtaken("parked 0 120"), []);
    assert_eq!(overtaken("parked 0 121"), [NoStall]);

    // The only slot always goes to a later record's retry.
    let starved = ["fail 0 2", "full 0 1"].repeat(21);
    assert_eq!(broken(&[&starved[..], &["run 0 0", "run 0 1"]].concat()), [NoStall]);
}

#[test]
fn a_wait_with_a_reason_is_no_stall() {
    let passes = |steps: &[&str]| assert_eq!(broken(steps), [], "{steps:?}");
    passes(&["start 0 0", "full 0 500", "finish 0 0", "run 0 1", "run 0 2"]);
    passes(&["fail 0 0", "fail 0 2", "idle 0 500", "run 0 0", "run 0 1"]);
    passes(&["idle 0 100", "run 0 0", "idle 0 100", "run 0 1", "idle 0 100", "run 0 2"]);
    passes(&["run 0 2", "idle 0 500", "run 0 0", "run 0 1", "allow 480"]);
    passes(&["run 0 2", "fail 0 0", "skip 0 0", "idle 0 100", "run 0 1"]);
    passes(&["run 0 2", "idle 0 15", "revoke 0", "assign 1", "idle 1 110", "run 1 0", "run 1 1"]);
    // The next owner repeats a record that was not committed, and that holds its lane.
    let crashed = ["run 0 0", "lose 0", "assign 1", "fail 1 0", "run 1 2", "idle 1 500"];
    passes(&[&crashed[..], &["run 1 0", "run 1 1"]].concat());
}

#[test]
fn no_needless_replay() {
    assert_eq!(broken(&["fail 0 0", "run 0 2", "lose 0", "assign 1", "run 1 2"]), []);
    assert_eq!(
        broken(&["fail 0 0", "run 0 2", "revoke 0", "assign 1", "run 1 2"]),
        [NoNeedlessReplay]
    );
    let committed = ["fail 0 0", "run 0 2", "commit 0 2", "lose 0", "assign 1", "run 1 2"];
    assert_eq!(broken(&committed), [NoNeedlessReplay]);
    assert_eq!(broken(&["fail 0 0", "run 0 2", "run 0 2"]), [NoNeedlessReplay]);
}

#[test]
fn fenced() {
    let late = ["run 0 2", "start 0 0", "revoke 0", "assign 1", "finish 0 0"];
    assert_eq!(broken(&late), []);
    assert_eq!(broken(&[&late[..], &["commit 1"]].concat()), [Fenced]);
    assert_eq!(broken(&["run 0 0", "run 0 1", "run 0 2", "commit 3", "commit 1"]), [Fenced]);
    assert_eq!(broken(&["fail 0 0", "fail 0 2", "revoke 0", "run 0 2"]), [Fenced]);
}

#[test]
fn bounded() {
    assert_eq!(broken(&["fail 0 0", "run 0 2", "use 10"]), []);
    assert_eq!(broken(&["fail 0 0", "run 0 2", "use 11"]), [Bounded]);
}

#[test]
fn only_a_failure_during_the_handover_allows_a_replay() {
    let replay = ["assign 1", "run 1 0", "run 1 1", "run 1 2"];
    let after = |steps: &[&str]| broken(&[&["run 0 0"], steps, &replay].concat());
    assert_eq!(after(&["revoke 0", "kill 0"]), []);
    assert_eq!(after(&["revoke 0", "assign 0", "kill 0"]), [NoNeedlessReplay]);

    let ending = |steps: &[&str]| broken(&[&["run 0 0", "commit 1"][..], &replay, steps].concat());
    assert_eq!(ending(&["lose 1"]), []);
    assert_eq!(ending(&["acknowledge 1", "lose 1"]), [NoNeedlessReplay]);
}

#[test]
fn a_lane_entry_excuses_only_its_own_lane_from_its_offset_on() {
    let log = Log(0, 0);
    let written = [0, 1].map(|offset| Entry::Written { log, offset, lane: Some(7) });
    let skips = |lane, from| {
        let (finished, lanes) = (Vec::from_iter(Some(0..2)), vec![(lane, from)]);
        let history = [&written[..], &[Entry::Committed { log, offset: 0, finished, lanes }]];
        check(&history.concat()).iter().any(|violation| violation.guarantee == Guarantee::NoSkip)
    };
    assert_eq!([skips(7, 0), skips(7, 1), skips(8, 0)], [false, true, true]);
}
