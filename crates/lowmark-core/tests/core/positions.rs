//! Where an ownership starts, and resets.

use std::time::UNIX_EPOCH;

use lowmark_core::*;

use crate::helpers::*;

fn metadata(offset: i64, topic: u128, finished: &[Span]) -> String {
    let (topic_id, finished) = (Some(TopicId(topic)), finished.into());
    Checkpoint { offset, order: Order::Key, topic_id, finished }.encode(4096).text
}

fn within(start: i64, end: i64, facts: Facts) -> Facts {
    Facts { survey: Survey { bounds: LogBounds { start, end }, ..facts.survey }, ..facts }
}

#[test]
fn a_chosen_start_is_committed_at_once_with_the_leaders_epoch() {
    let time = UNIX_EPOCH + ms(5);
    for (start, at_time, asked, expected) in [
        (Start::Earliest, None, None, "assign [3]"),
        (Start::Latest, None, None, "assign [100], commit 100"),
        (Start::At(time), Some(40), Some(time), "assign [40], commit 40"),
    ] {
        let mut rig = Rig::new(Settings { start, commit_interval: None, ..SETTINGS });
        let facts = Facts { at_time, leader_epoch: 6, ..within(3, 100, facts(None)) };
        assert_eq!(rig.assign(0, facts), format!("Assign hook; {expected}"));
        assert_eq!((rig.queries[0].time, rig.fetches[0].from.unwrap().1.epoch), (asked, 6));
    }
    let mut rig = Rig::new(Settings { start: Start::Latest, ..SETTINGS });
    rig.tell(Event::Joined);
    rig.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(rig.queries[0].time, Some(SETTINGS.built_at));
}

#[test]
fn a_commit_is_checked_against_the_log() {
    let spans = [span(12, 20)];
    let commit = |metadata: &str| facts(Some((10, metadata)));
    let ours = || commit(&metadata(10, 1, &spans));
    for (facts, notice, start, kept) in [
        (ours(), "", 10, true),
        (within(10, 20, ours()), "", 10, true),
        (Facts { diverged_at: Some(10), ..ours() }, "", 10, true),
        (commit("hello"), "Foreign, ", 10, false),
        (commit(&metadata(9, 2, &spans)), "OtherOffset, ", 10, false),
        (within(0, 10, ours()), "BeyondEnd, ", 10, false),
        (within(11, 50, ours()), "Expired { from: 10, to: 11 }, ", 11, true),
        (within(2, 9, ours()), "Truncated { from: 10, to: 2 }, ", 2, false),
        (Facts { diverged_at: Some(6), ..ours() }, "Truncated { from: 10, to: 6 }, ", 6, false),
        (commit(&metadata(10, 2, &spans)), "Recreated { from: 10, to: 0 }, ", 0, false),
    ] {
        let mut rig = Rig::new(SETTINGS);
        assert_eq!(rig.assign(0, facts), format!("{notice}Assign hook; assign [{start}]"));
        let finished = rig.member.pipeline.finished(rig.fetches[0].from.unwrap().0, 9);
        assert_eq!(finished == spans, kept, "{notice}");
        assert!(rig.wait().starts_with(if start == 10 { "20000:" } else { "1000:" }), "{notice}");
    }
}

#[test]
fn the_policy_can_stop_the_member() {
    let settings = Settings { out_of_range: OutOfRange::Stop, ..SETTINGS };
    let mut rig = Rig::new(settings);
    rig.tell(Event::Assigned(vec![name(0)]));
    let actions = rig.find(Some(within(5, 9, facts(Some((3, ""))))));
    assert_eq!(actions, "fail Expired { from: 3, to: 5 }, CancelHook, close within 15000");

    let (mut rig, _) = Rig::running(settings, 2);
    rig.tell(Event::Displaced(name(0)));
    rig.wait();
    assert_eq!(rig.find(Some(within(5, 9, facts(None)))), "fail Expired { from: 2, to: 5 }");
}

#[test]
fn a_running_ownership_keeps_what_the_log_still_has() {
    let cut = |offset| Facts { diverged_at: Some(offset), ..facts(None) };
    for (facts, actions, commit) in [
        (facts(None), "refetch [8]", "1+2..4+5..8"),
        (within(20, 99, facts(None)), "Expired { from: 8, to: 20 }, refetch [20]", "1+2..4+5..20"),
        (cut(6), "Truncated { from: 8, to: 6 }, Interrupt, refetch [1]", "1+2..4+5..6"),
        (cut(5), "Truncated { from: 8, to: 5 }, Interrupt, refetch [1]", "1+2..4"),
        (cut(0), "Truncated { from: 8, to: 0 }, Interrupt, refetch [0]", "0"),
    ] {
        let (mut rig, started) = Rig::running(SETTINGS, 8);
        [0, 2, 3, 5, 6, 7].into_iter().for_each(|index| _ = rig.finish(&started[index]));
        rig.tell(Event::Displaced(name(0)));
        assert_eq!(rig.wait(), "250: locate");
        assert_eq!(rig.find(Some(facts)), actions);
        assert_eq!(rig.wait(), format!("750: commit {commit}"));
    }
}

#[test]
fn a_failed_lookup_is_repeated_and_holds_up_no_assignment() {
    let mut rig = Rig::new(SETTINGS);
    rig.tell(Event::Assigned(vec![name(0)]));
    assert_eq!([rig.find(None), rig.end_hook(true)], ["Assign hook", "assign []"]);
    assert_eq!(rig.wait(), "250: locate");
    assert_eq!(rig.find(Some(facts(Some((4, ""))))), "refetch [4]");
    assert_eq!(rig.find(Some(facts(Some((9, ""))))), "");
}

#[test]
fn a_survey_gives_lag_and_lead_and_notices_a_new_topic() {
    let mut rig = Rig::new(SETTINGS);
    rig.assign(0, facts(Some((30, ""))));
    rig.run(30..40);
    let mut survey = |start, end, id: Option<u128>| {
        let survey = Survey { bounds: LogBounds { start, end }, topic_id: id.map(TopicId) };
        rig.tell(Event::Surveyed(vec![(name(0), survey)]));
        let view = rig.member.partitions().remove(0);
        (view.lag, view.lead, rig.member.timeout().map(|at| at - rig.now))
    };
    assert_eq!(survey(10, 100, Some(1)), (Some(70), Some(20), Some(ms(1000))));
    assert_eq!(survey(0, 40, None), (Some(10), Some(30), Some(ms(1000))));
    assert_eq!(survey(33, 35, None), (Some(10), Some(0), Some(ms(1000))));
    assert_eq!(survey(0, 40, Some(2)), (Some(10), Some(30), Some(ms(250))));
}

#[test]
fn the_answer_for_an_earlier_assignment_is_ignored() {
    let mut rig = Rig::new(SETTINGS);
    rig.tell(Event::Assigned(vec![name(0)]));
    let stale = rig.queries[0].clone();
    rig.wait();
    rig.end_hook(true);
    rig.revoke(0, false);
    rig.end_hook(true);
    rig.tell(Event::Assigned(vec![name(0)]));
    assert_eq!(rig.tell(Event::Located(vec![(stale, Some(facts(None)))])), "");
}

#[test]
fn a_partition_that_gets_nothing_for_two_surveys_is_looked_up_once() {
    let (mut rig, _) = Rig::running(Settings { commit_interval: None, ..SETTINGS }, 5);
    let looks_up = |rig: &mut Rig, end| {
        rig.tell(Event::Surveyed(vec![(name(0), within(0, end, facts(None)).survey)]));
        let looks_up = rig.member.timeout() == Some(rig.now + ms(250));
        if looks_up {
            rig.wait();
            rig.find(Some(facts(None)));
        }
        looks_up
    };
    assert_eq!([5, 5, 9].map(|end| looks_up(&mut rig, end)), [false; 3]);
    rig.run(5..6);
    assert_eq!([9; 4].map(|end| looks_up(&mut rig, end)), [false, true, false, false]);
    let owner = rig.fetches[0].from.unwrap().0;
    rig.tell(Event::Assigned(Vec::new()));
    assert_eq!([9; 2].map(|end| looks_up(&mut rig, end)), [false, true]);
    rig.tell(Event::Assigned(Vec::new()));
    rig.member.pipeline.want_room(owner, 1 << 40);
    assert_eq!([9; 2].map(|end| looks_up(&mut rig, end)), [false; 2]);
}

#[test]
fn a_deferred_refetch_follows_the_rebalance() {
    let (mut rig, _) = Rig::running(SETTINGS, 5);
    rig.tell(Event::Assigned(vec![name(1)]));
    assert_eq!(rig.tell(Event::RefetchDeferred(vec![name(0)])), "");
    rig.find(Some(facts(None)));
    assert_eq!(rig.end_hook(true), "assign [0], refetch [5, 0]");
}
